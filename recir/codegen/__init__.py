"""The two printers of the kernel IR."""
