"""The asv suite. The scripts in `scripts/` run by themselves."""
