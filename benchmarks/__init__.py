"""Measurements of recir's speed and accuracy; each runs as `python -m benchmarks.NAME`."""
