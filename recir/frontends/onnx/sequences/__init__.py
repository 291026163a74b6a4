"""Graphs with a time axis: each tensor is cut down to one frame, and the state is derived."""
