"""A fixed number of sweeps, and their exact reverse."""
