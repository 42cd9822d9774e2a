"""Turns a table of results into findings, figures and pages. Runs nothing."""
