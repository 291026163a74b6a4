"""Lets a `Layer` and its `State` be arguments of a function that numba compiles."""

import importlib

__all__ = ["register"]


def register() -> None:
    """numba calls this through its entry point, if recir is installed as a package."""
    importlib.import_module("recir.njit._methods")
