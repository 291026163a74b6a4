"""Searching for a node's fastest schedule."""

from recir.tools.tuning.tuner import tune

__all__ = ["tune"]
