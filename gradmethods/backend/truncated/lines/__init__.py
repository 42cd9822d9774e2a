"""Truncated sweeps along the rows and columns of a grid, on probabilities."""
