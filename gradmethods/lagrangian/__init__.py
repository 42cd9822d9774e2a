"""The linear systems behind dμ/dθ, built from marginals and counting numbers."""
