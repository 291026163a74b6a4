"""Measures histories, large products, narrow weights, threads, batches and compile times."""

import argparse
import sys

from ..measuring import WrongResult, cpu_name
from ..yardstick.report import table_text
from .growth import batches, compiles
from .histories import delay, wavenet
from .products import lstm_batch, mamba_prefill, mamba_step, narrow, stack, threads

TABLES = {
    table.__name__: table
    for table in (
        *(delay, wavenet),
        *(lstm_batch, mamba_prefill, mamba_step, narrow, stack, threads),
        *(batches, compiles),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.targets",
        description=__doc__,
        epilog="tables:" + "".join(f"\n  {name:15}{t.__doc__}" for name, t in TABLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("tables", nargs="*", help="default: all")
    parser.add_argument("--markdown", action="store_true", help="print Markdown tables")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"unknown tables: {', '.join(sorted(unknown))}; --help lists the known ones")
    for name in args.tables or TABLES:
        try:
            rows = TABLES[name]()
        except WrongResult as error:
            sys.exit(f"wrong result: {error}")
        print(f"{name}: {TABLES[name].__doc__}\n\n{table_text(rows, args.markdown)}\n", flush=True)
    print(f"CPU: {cpu_name()}")


if __name__ == "__main__":
    main()
