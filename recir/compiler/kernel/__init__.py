"""The typed kernel IR, which every back end prints. `code` defines it."""
