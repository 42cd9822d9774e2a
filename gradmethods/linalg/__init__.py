"""Sparse symmetric linear algebra. Knows nothing of models."""
