"""Passes that choose the vectors and loops of a program."""
