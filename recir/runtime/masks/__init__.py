"""Runs with masks, resets, packed pieces or a reverse order, made of any backend's plain runs."""
