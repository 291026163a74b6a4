"""The kernel's side of a shared loop: it lays out a request and hands that to its pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from recir.codegen.numba import work_queue
from recir.codegen.numba.extension import Site
from recir.codegen.numba.vectors import FLOAT, INT, advance, on_stack


def share(site: Site, function: Any, values: Sequence[ir.Value]) -> None:
    builder, operands, given = (
        site.builder,
        values[: work_queue.FUNCTION],
        values[work_queue.FUNCTION :],
    )
    entry = _entry(site, function, [value.type for value in given])
    # Whole lines, since other threads read it while this one uses its stack.
    request = on_stack(builder, INT, -(-(work_queue.ARGUMENTS + len(given)) // 8) * 8)
    request.align = 64
    for place, value in enumerate([*operands, entry, INT(0), *given]):
        word = value if value.type == INT else builder.ptrtoint(value, INT)
        builder.store(word, advance(builder, request, place))
    pool = builder.inttoptr(operands[work_queue.POOL], INT.as_pointer())
    kind = ir.FunctionType(INT, [INT.as_pointer(), INT]).as_pointer()
    work = builder.inttoptr(builder.load(advance(builder, pool, work_queue.SHARE)), kind)
    builder.call(work, [request, INT(0)])


def _entry(site: Site, function: Any, kinds: Sequence[ir.Type]) -> ir.Function:
    """Calls `function` with the arguments that a request holds."""
    module = site.builder.module
    kind = ir.FunctionType(INT, [INT.as_pointer(), INT, INT, FLOAT.as_pointer()])
    entry = ir.Function(module, kind, module.get_unique_name("for_threads"))
    entry.linkage = "internal"
    builder, (request, *args) = ir.IRBuilder(entry.append_basic_block()), entry.args
    for place, wanted in enumerate(kinds, work_queue.ARGUMENTS):
        word = builder.load(advance(builder, request, place))
        args.append(word if wanted == INT else builder.inttoptr(word, wanted))
    builder.ret(site.module.call(builder, function, args))
    return entry
