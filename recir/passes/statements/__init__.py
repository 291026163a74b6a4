"""Passes on a list of statements."""
