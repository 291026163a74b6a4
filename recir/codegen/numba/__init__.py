"""Prints a kernel as numba source, compiles that, and calls the machine code."""
