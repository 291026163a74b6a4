"""Runs on ragged sequences: those with masks, resets, offsets or a reverse order."""
