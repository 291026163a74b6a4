"""Compiles, caches, checks and calls kernels, or the reference interpreter in their place."""
