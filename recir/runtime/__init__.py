"""Turns generated source into machine code and calls it. Nothing else imports numba or LLVM."""
