"""Passes that give each buffer its place."""
