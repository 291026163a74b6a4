import argparse
import dataclasses
import gc
import json
import sys
import time
from collections import Counter

from . import internals
from .case import Case, random_case
from .families import FAMILIES
from .features import FEATURES
from .runner import CHECKS, check, fault_of
from .shrink import shrink


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description="Hunts for miscompiles.")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=100, help="the number of seeds")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=[])
    parser.add_argument("--check", nargs="+", choices=CHECKS, default=[])
    parser.add_argument(
        "--optimised", action="store_true", help="run LLVM's optimiser on every seed, not 9 in 10"
    )
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--shrink", action="store_true", help="make each failure small")
    parser.add_argument(
        "--replay",
        type=argparse.FileType(),
        metavar="FILE",
        help="run a printed case in this process, with a traceback; - is standard input",
    )
    options = parser.parse_args()
    if options.replay:
        return check(Case(**json.load(options.replay)))
    internals.warm_up()  # once, for all the children
    gc.freeze()
    deadline, tried, failed = time.monotonic() + options.seconds, 0, 0
    reached = Counter()
    while tried < options.count and time.monotonic() < deadline:
        case = random_case(options.first + tried, options.family, options.check)
        case = dataclasses.replace(case, optimised=case.optimised or options.optimised)
        tried += 1
        if fault := fault_of(case, reached):
            failed += 1
            if options.shrink:
                case, fault = shrink(case, fault, fault_of)
            print(f"seed {case.seed}, {case.family}: {fault}")
            print(f"  {json.dumps(dataclasses.asdict(case))}", flush=True)
    print("seeds with", ", ".join(f"{name}: {reached[name]}" for name in FEATURES))
    print(f"{failed} of {tried} seeds failed")
    return bool(failed)


sys.exit(main())
