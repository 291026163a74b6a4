"""The kernel IR as one C file for every CPU. It decides nothing."""
