"""Comparisons: the cases, the one measuring routine, the runner, the result store and the conformance suite."""
