"""One module a command, named after it less a trailing underscore. Its docstring is its help."""
