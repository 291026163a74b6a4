"""The `recir` command.

Each module in `commands` has `configure(parser)` and `run(args)`. Its docstring, `USAGE` and
`EXAMPLES` make its help, and the tests run those examples.
"""

from recir.cli.entry import main

__all__ = ["main"]
