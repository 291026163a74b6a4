"""Passes that rewrite a program's statements, before there are loops."""
