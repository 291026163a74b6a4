"""Readers and writers of arrays and files."""
