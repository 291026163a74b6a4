"""Turns generated source into machine code and calls it. Only this package imports numba or LLVM."""
