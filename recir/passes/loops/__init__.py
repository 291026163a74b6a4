"""Passes that build and mark the loop nests."""
