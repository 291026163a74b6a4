"""Which of the compiler's devices the kernels of a case used, so that none goes untried unseen."""

import contextlib
from unittest import mock

from recir.compiler.buffers import StoredType
from recir.compiler.kernel.lowering import kernel
from recir.compiler.plan import Order, walk
from recir.compiler.program import Kind, Tokens

_OF_LOOPS = {
    "jam": lambda loop: loop.jam > 1,
    "narrowed": lambda loop: loop.is_vector and loop.width < loop.step,
    "peel": lambda loop: len(loop.ranges) > 2 and not (loop.is_dynamic or loop.is_unrolled),
    "strip": lambda loop: not loop.is_vector and loop.width < loop.step,
    "merged": lambda loop: loop.merged,
    "alternate": lambda loop: loop.order is Order.ALTERNATING,
    "threads": lambda loop: loop.sharing,
    "prefetch": lambda loop: loop.prefetches,
    "token lanes": lambda loop: loop.is_vector and isinstance(loop.along, Tokens),
}
_OF_BUFFERS = {
    "history": lambda buffer: buffer.ring and buffer.ring.axis is not None,
    "slots": lambda buffer: buffer.ring and buffer.ring.axis is None,
    "pieces": lambda buffer: buffer.box and buffer.box.tensor != buffer.name,
    "F16": lambda buffer: buffer.element is StoredType.F16,
    "BF16": lambda buffer: buffer.element is StoredType.BF16,
    "Q8_0": lambda buffer: buffer.element is StoredType.QUANT,
    "words": lambda buffer: buffer.element is StoredType.WORDS,
    "subscales": lambda buffer: buffer.element is StoredType.SUBSCALES,
}
_OF_PLANS = {
    "half panels": lambda plan: any(
        0 < layout.block < plan.choices.blocks(layout.shape[layout.blocked]).width
        for name, layout in plan.layouts.items()
        if plan.program.buffers[name].source and layout.block
    ),
    "widened panels": lambda plan: any(
        s.over is None
        and s.body.args
        and plan.program.tokens
        and plan.program.tokens not in s.loops
        for s in plan.program.statements
        if any(plan.program.buffers[read.tensor].element is StoredType.SCALE for read in s.reads)
    ),
    "stream lanes": lambda plan: plan.spec.stream_lanes,
    "stream groups": lambda plan: plan.spec.streams and not plan.spec.stream_lanes,
    "scan gradient": lambda plan: any(
        s.scans and s.origin == "gradient" for s, _ in walk(plan.nests)
    ),
}
FEATURES = (*_OF_LOOPS, *_OF_BUFFERS, *_OF_PLANS, *(kind.value for kind in Kind))


@contextlib.contextmanager
def recorded():
    """Gives a set, which gains the features of each plan that is lowered."""
    found, stages = set(), kernel.stages

    def watched(plan, *rest):
        found.update(_features_of(plan))
        return stages(plan, *rest)

    with mock.patch.object(kernel, "stages", watched):
        yield found


def _features_of(plan):
    loops = {loop for _, path in walk(plan.nests) for loop in path}
    buffers = plan.program.buffers.values()
    for tests, things in (_OF_LOOPS, loops), (_OF_BUFFERS, buffers), (_OF_PLANS, [plan]):
        yield from (name for name, test in tests.items() if any(map(test, things)))
    yield from (statement.kind.value for statement in plan.program.statements)
