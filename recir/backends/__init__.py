"""Printers of the kernel IR, and what each needs to run."""
