"""Times recir and its peers, in microseconds per token, after checking each one's result."""

import argparse
import importlib.util
import sys
from pathlib import Path

from ..measuring import WrongResult
from . import report
from .peers import PEERS
from .timing import measure
from .workloads import workloads


def _parse() -> argparse.Namespace:
    peers = "".join(f"\n  {name:15}{peer.summary}" for name, peer in PEERS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.yardstick",
        description=__doc__,
        epilog=f"workloads:\n  {' '.join(workloads())}\n\npeers:{peers}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="any mix of workloads and peers (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="passes over the table (default: 3)")
    parser.add_argument("--core", type=int, help="the core to run on (default: the last)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="also draw them here")
    parser.add_argument("--markdown", action="store_true", help="print Markdown tables")
    args = parser.parse_args()
    if unknown := set(args.names) - {*workloads(), *PEERS}:
        parser.error(f"unknown names: {' '.join(sorted(unknown))}; --help lists the known ones")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    for path in (args.json, args.chart):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return args


def main() -> int:
    args = _parse()
    names = [name for name in workloads() if name in args.names] or list(workloads())
    peers = [name for name in PEERS if name in args.names]
    peers = peers or [name for name, peer in PEERS.items() if peer.by_default]
    try:
        results = measure(names, peers, args.rounds, args.core)
    except WrongResult as error:
        sys.exit(f"wrong result: {error}")
    print(report.as_text(results, args.markdown))
    if not results.microseconds:
        sys.exit("nothing ran: no peer that is present has these workloads")
    if args.json:
        args.json.write_text(report.as_json(results))
    if args.chart:
        from .chart import draw

        draw(results, args.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
