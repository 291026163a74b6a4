"""Show or clear the disk cache of compiled kernels."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping

from recir.cli import options, output

_MIB = 2**20

USAGE = "[show | clear] [options]"
EXAMPLES = """\
# Show the cache's folder and size, and then empty it.
recir cache
recir cache clear
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=("show", "clear"), default="show", help="default: show"
    )
    options.add_json(parser)


def run(args: Namespace) -> int:
    from recir.runtime import cache

    def in_words(counts: Mapping[str, int]) -> str:
        return ", ".join(output.counted(counts[kind], kind) for kind in cache.KINDS)

    removed = cache.clear() if args.action == "clear" else None
    folder, (counts, size), limit = cache.folder(), cache.usage(), cache.limit()
    if args.json:
        usage = {"folder": str(folder), "entries": counts.total(), "bytes": size, "limit": limit}
        usage |= {f"{kind}s": counts[kind] for kind in cache.KINDS} | {"shared": cache.is_shared()}
        output.print_json(usage if removed is None else usage | {"removed": removed.total()})
    elif removed is not None:
        print(f"{folder}: removed {in_words(removed)}")
    else:
        print(f"{folder}: {in_words(counts)}, {size / _MIB:.1f} MiB of {limit / _MIB:g} MiB")
    if cache.is_shared():
        output.note(
            f"warning: other users can write to {folder}, so the cache is not used; "
            "run `chmod go-w` on it, or set RECIR_CACHE_DIR to a folder of your own"
        )
    return 0
