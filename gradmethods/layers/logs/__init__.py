"""Log-marginals, with their gradients, however small the marginals are."""
