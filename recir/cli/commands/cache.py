"""Show or clear the cache of compiled kernels."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from recir.cli import options, output

_MIB = 2**20


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    options.add_json(parser)


def run(args: Namespace) -> int:
    from recir.backends.numba import cache

    removed = {"removed": cache.clear()} if args.action == "clear" else {}
    folder, (entries, size), limit = cache.folder(), cache.usage(), cache.limit()
    if args.json:
        usage = {"folder": str(folder), "entries": entries, "bytes": size, "limit": limit}
        output.print_json(usage | removed)
    elif removed:
        print(f"{folder}: removed {output.counted(removed['removed'], 'kernel')}")
    else:
        used = f"{size / _MIB:.1f} MiB of {limit / _MIB:g} MiB"
        print(f"{folder}: {output.counted(entries, 'kernel')}, {used}")
    return 0
