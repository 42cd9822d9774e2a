"""Losses, and fitting conditional random fields with any gradient method."""
