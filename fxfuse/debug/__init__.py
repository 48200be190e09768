"""Checks of results: `verify=True`, its bounds, and the numerics test."""
