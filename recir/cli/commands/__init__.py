"""One module a command. Its docstring is its help."""
