"""The rules that a whole model keeps, beyond those of its recurrences."""
