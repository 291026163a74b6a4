"""How many tokens a model's state makes room for."""

from __future__ import annotations

from collections import Counter
from typing import Any

from recir.api.arguments import whole_number
from recir.documents.lowering.attention import cache_rows
from recir.documents.outline import MAX_POSITIONS
from recir.documents.signatures import KV_OPS, entries_of, kv_sizes
from recir.documents.steps import Unrolled
from recir.errors import LimitError, UsageError, worded
from recir.frontends.language.limits import MAX_INDEX_SIZE, MAX_TENSOR_SIZE

_USUAL_ROWS = 8192


def most_tokens(document: dict[str, Any]) -> int:
    """The longest sequence that the document allows."""
    slots = document["block"].get("state", [])
    lengths = (n for slot in slots if slot["kind"] == "kv" for n in entries_of(slot["max_len"]))
    return min(document["model"]["ctx"], MAX_POSITIONS - 1, *lengths)


def switching_lengths(unrolled: Unrolled) -> list[int]:
    """The lengths past which a `rope` takes its long factors, in ascending order."""
    sections = (unrolled.embed, *unrolled.applications, unrolled.head)
    found = {step.attributes.get("freq_factors.original_ctx") for each in sections for step in each}
    return sorted(length for length in found if isinstance(length, int))


def capacity(document: dict[str, Any], unrolled: Unrolled, wanted: Any) -> int:
    """The model's ctx: `wanted`, or by default its own limit, reduced until its caches fit."""
    most = most_tokens(document)
    if wanted is None:
        ctx = min([most, *switching_lengths(unrolled)])
        if _fits(unrolled, ctx, _USUAL_ROWS):
            return ctx
        ctx = min(ctx, _USUAL_ROWS)
        while ctx > 1 and not _fits(unrolled, ctx):
            ctx //= 2
        return ctx
    if (ctx := whole_number(wanted, "ctx", 1)) > most:
        option = worded("ctx", "--ctx")
        raise UsageError(f"{option} is {ctx}, and the model takes at most {most} tokens")
    if not _fits(unrolled, ctx):
        raise LimitError(
            f"with a ctx of {ctx}, the keys of all layers would pass recir's limit of "
            f"{MAX_TENSOR_SIZE:,} elements"
        )
    return ctx


def _fits(unrolled: Unrolled, ctx: int, most_rows: int = MAX_INDEX_SIZE) -> bool:
    elements: Counter[str] = Counter()
    for step in (step for steps in unrolled.applications for step in steps):
        if (op := step.node.raw["op"]) in KV_OPS:
            sizes = kv_sizes(op, step.attributes)
            if (rows := cache_rows(sizes["window"], sizes["sinks"], ctx)) > most_rows:
                return False
            elements[step.node.place] += rows * sizes["kv_heads"] * sizes["head_dim"]
    return max(elements.values(), default=0) <= MAX_TENSOR_SIZE
