"""The command line of a script that tries seeds, each under a cap on time and memory."""

import argparse
import signal
import time
import traceback
from collections import Counter

SECONDS, BYTES = 20, 4 << 30


def _out_of_time(*_):
    raise KeyboardInterrupt(f"over {SECONDS} s")  # which no `except Exception` swallows


def run_seeds(outcome, description):
    """Counts what `outcome(seed, backend)` returns, and gives the exit code."""
    import resource

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--backend", default="reference")
    args, counts, longest = parser.parse_args(), Counter(), 0.0
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    signal.signal(signal.SIGPROF, _out_of_time)
    for seed in range(args.first, args.last):
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            counts[outcome(seed, args.backend)] += 1
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and not error.args:
                raise
            counts["FAILED"] += 1
            print(f"seed {seed}:", traceback.format_exc(limit=-2), flush=True)
        longest = max(longest, time.process_time() - began)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(dict(counts), f"longest {longest:.2f} s")
    return int("FAILED" in counts)
