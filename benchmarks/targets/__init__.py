"""Corners where a compiler is often slow, each measured against a bound within one run."""
