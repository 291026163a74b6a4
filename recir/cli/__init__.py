"""The `recir` command. Each module in `commands` has `configure(parser)` and `run(args)`."""

from recir.cli.entry import main

__all__ = ["main"]
