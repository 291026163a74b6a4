"""Hunts for miscompiles: `python -m tests.fuzz --help`.

A seed makes a node from one of the `families`, a schedule and data. The `checks` call the compiled
node in every way that a user can, with each array against an unreadable page, and want the bits of
the reference interpreter.
"""

import sys
from pathlib import Path

_TESTS = Path(__file__).parents[1]
sys.path += str(_TESTS), str(_TESTS / "support")  # as under pytest
