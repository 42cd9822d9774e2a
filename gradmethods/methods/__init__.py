"""From ∂L/∂μ to dL/dθ: the interface, and one file for each method."""
