"""From θ to marginals."""
