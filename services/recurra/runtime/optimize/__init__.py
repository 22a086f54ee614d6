"""Rewrites that make a stored graph faster as it is loaded."""
