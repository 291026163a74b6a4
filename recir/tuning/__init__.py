"""Searching for a node's fastest schedule."""

from recir.tuning.tuner import tune

__all__ = ["tune"]
