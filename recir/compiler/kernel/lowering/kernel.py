"""A whole kernel: its parameters, its scratch, and the loop over blocks of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from recir.compiler.buffers import Role, StoredType
from recir.compiler.kernel import routines
from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.cleanups import cleanups
from recir.compiler.kernel.code import Address, Function, Kernel
from recir.compiler.kernel.integers import Int, least, less, select
from recir.compiler.kernel.lowering.iterations import Counts, Iterations
from recir.compiler.kernel.lowering.loops import NestWriter
from recir.compiler.kernel.lowering.memory import Memory
from recir.compiler.kernel.lowering.places import ROW_LIST, Accesses
from recir.compiler.kernel.signature import Parameter, Purpose, Signature
from recir.compiler.kernel.values import BF16, F16, F32, I8, INTEGER, UNBOUNDED, Array, Value
from recir.compiler.plan import Item, Plan, walk
from recir.compiler.verify.kernel import check_kernel
from recir.garbage import without_collection

_ELEMENTS = {
    StoredType.F32: F32,
    StoredType.F16: F16,
    StoredType.BF16: BF16,
    StoredType.INT8: I8,
    StoredType.QUANT: I8,
    StoredType.WORDS: F32,  # which only its bits stand for
    StoredType.SCALE: F16,
    StoredType.SUBSCALES: I8,
    StoredType.MINIMUM: F16,
    StoredType.SUBMINIMA: I8,
    StoredType.FACTORS: F32,
}
_PURPOSES = {
    Role.INPUT: Purpose.INPUT,
    Role.WEIGHT: Purpose.WEIGHT,
    Role.STATE: Purpose.STATE,
    Role.OUTPUT: Purpose.OUTPUT,
}
_ROWS = (Purpose.INPUT, Purpose.OUTPUT)


@without_collection()
def lower(plan: Plan) -> Kernel:
    kernel = [*stages(plan)][-1][1]
    check_kernel(kernel)
    return kernel


def stages(plan: Plan) -> Iterator[tuple[str, Kernel]]:
    """The kernel as it is first written, and after each clean-up."""
    signature, function = _KernelWriter(plan).kernel()
    yield "kernel", Kernel(signature, function)
    for name, cleanup in cleanups(plan.heuristics).items():
        function = replace(function, body=cleanup(function.body))
        yield name, Kernel(signature, function)


def signature_of(plan: Plan) -> Signature:
    buffers = [plan.program.buffers[name] for name in plan.layouts]
    tensors = [
        Parameter(
            purpose,
            buffer.name,
            buffer.source or buffer.name,
            buffer.shape,
            _ELEMENTS[buffer.element],
        )
        for role, purpose in _PURPOSES.items()
        for buffer in buffers
        if buffer.role is role
    ]
    extras = [Purpose.SCRATCH, *[Purpose.CLOCK] * plan.spec.clocked]
    extras += [Purpose.TOKENS] * bool(plan.tokens)
    extras += [Purpose.ROW_LIST] * plan.spec.indexed
    extras += [Purpose.STREAMS, Purpose.SPAN] * bool(plan.streams)
    extras += [Purpose.POOL] * (plan.parts > 1)
    group = plan.streams.size if plan.streams else 1
    parameters = (*tensors, *map(Parameter.extra, extras))
    return Signature(plan.name, parameters, plan.scratch_size, group, plan.private_size)


class _KernelWriter:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._builder, self._signature = plan, KernelBuilder(), signature_of(plan)
        self._parameters = {p: self._declared(p) for p in self._signature.parameters}
        self._scratch = self._extra_array(Purpose.SCRATCH)
        self._private = Array("private")
        self._clock = self._extra_array(Purpose.CLOCK) if plan.spec.clocked else None
        self._starts = {p.name: self._given(p) for p in self._signature.parameters if p.name}
        self._phases = {item: number for number, item in enumerate(plan.phases)}
        self._origins = {
            name: Array(f"{name}.origin", within=self._starts[name].array, start=layout.origin)
            for name, layout in plan.layouts.items()
            if layout.origin is not None
        }
        homes = {buffer.home for buffer in plan.program.buffers.values()}
        for name, start in plan.scratch.items():
            layout, role = plan.layouts[name], plan.program.buffers[name].role
            view = Array(
                name,
                size=layout.size,
                within=self._private if name in plan.private else self._scratch,
                start=start,
                temporary=True,
                written_once=role is not Role.STATE and name not in homes and not layout.is_reused,
            )
            self._starts[name] = Address(view, Int())

    def kernel(self) -> Kernel:
        turn, time = self._next_turn(), self._plan.tokens
        if time is None:
            self._nests(Int(1), turn)
        else:
            self._sequence(time.size, turn)
        parameters, body = tuple(self._parameters.values()), self._builder.finished()
        written = tuple(n for n, p in enumerate(self._signature.parameters) if p.is_written)
        return Kernel(self._signature, Function(self._plan.name, parameters, body, None, written))

    def _declared(self, parameter: Parameter) -> Array | Value:
        purpose = parameter.purpose
        if parameter.element is None:
            bounds = (1, self._signature.group) if purpose is Purpose.STREAMS else (0, UNBOUNDED)
            return Value(INTEGER, purpose, *bounds)
        size = self._plan.layouts[parameter.name].size if purpose is Purpose.WEIGHT else None
        is_output = purpose is Purpose.OUTPUT
        return Array(parameter.tensor or purpose, parameter.element, size, written_once=is_output)

    def _extra_array(self, purpose: Purpose) -> Array:
        return self._given(Parameter.extra(purpose)).array

    def _given(self, parameter: Parameter) -> Address:
        array = self._parameters[parameter]
        assert isinstance(array, Array)
        return Address(array, Int())

    def _number(self, purpose: Purpose) -> Int:
        value = self._parameters.get(Parameter.extra(purpose))
        return Int.of(value if isinstance(value, Value) else 1)

    def _next_turn(self) -> Int:
        """The scratch starts with a bit that each call flips, if a loop asks for it."""
        at = Address(Array("turn", within=self._scratch, temporary=True), Int())
        turn = 1 - self._builder.load_integer(at, -(2**31), 2**31 - 1) % 2
        self._builder.store_integer(at, turn)
        return turn

    def _nests(self, tokens: Int, turn: Int) -> None:
        builder, number, plan = self._builder, self._number, self._plan
        counts = Counts(tokens, number(Purpose.STREAMS), number(Purpose.POOL), turn)
        places = Accesses(builder, plan, self._starts, self._origins, number(Purpose.SPAN))
        iterations = Iterations(builder, counts, self._private)
        writer = NestWriter(builder, Memory(builder, plan, places), iterations, self._announced)
        for nest in plan.nests:
            writer.write(nest, [{}])
        for state in self._origins:
            self._move_origin(places, state, tokens)

    def _move_origin(self, places: Accesses, state: str, tokens: Int) -> None:
        builder, ring = self._builder, self._plan.program.buffers[state].ring
        assert ring is not None
        with builder.loop(0, self._number(Purpose.STREAMS), hint="stream") as stream:
            at = places.origin(state, stream)
            moved = places.moved(state, stream) + tokens * ring.places
            once = select(less(moved, ring.capacity), moved, moved - ring.capacity)
            builder.store_integer(
                at, once if moved.most < 2 * ring.capacity else moved % ring.capacity
            )

    @contextmanager
    def _announced(self, item: Item) -> Iterator[None]:
        """Names each of the plan's phases, and adds up the processor's time in it."""
        builder, number = self._builder, self._phases.get(item)
        if number is not None:
            builder.note(", ".join(dict.fromkeys(s.origin for s, _ in walk([item]))))
        if number is None or self._clock is None:
            yield
            return
        at = Address(self._clock, Int(number))
        builder.store(at, builder.load(at) - builder.value("clock", INTEGER))
        yield
        builder.store(at, builder.load(at) + builder.value("clock", INTEGER))

    def _sequence(self, size: int, turn: Int) -> None:
        builder, tokens = self._builder, self._number(Purpose.TOKENS)
        self._mirror(Purpose.STATE, True)
        with builder.loop(0, tokens, size, hint="block") as start:
            count = builder.integer(least(size, tokens - start), 1, size)
            if self._plan.spec.indexed:
                listed = self._given(Parameter.extra(Purpose.ROW_LIST))
                self._starts[ROW_LIST] = listed.after(start)
            elif not self._plan.spec.stream_lanes:
                for rows in self._signature.having(*_ROWS):
                    self._starts[rows.name] = self._given(rows).after(start * self._width(rows))
            self._mirror(Purpose.INPUT, True, start, count)
            self._nests(count, turn)
            self._mirror(Purpose.OUTPUT, False, start, count)
        self._mirror(Purpose.STATE, False)

    def _width(self, rows: Parameter) -> int:
        assert self._plan.tokens is not None
        return rows.numel // self._plan.tokens.size // self._signature.group

    def _mirror(
        self, purpose: Purpose, inwards: bool, start: Int | int = 0, count: Int | int = 1
    ) -> None:
        """Copies between the caller's arrays and their twins in scratch, along streams."""
        plan, streams = self._plan, self._number(Purpose.STREAMS)
        for parameter in self._signature.having(purpose) if plan.spec.stream_lanes else ():
            lanes, width = parameter.shape[0], self._width(parameter)
            ours, theirs = self._starts[parameter.name], self._given(parameter)
            if purpose is Purpose.STATE:
                stride, length = (
                    Int(plan.state_size),
                    Int(plan.layouts[parameter.name].size // lanes),
                )
            else:
                theirs = theirs.after(start * width)
                stride, length = self._number(Purpose.SPAN) * width, Int.of(count * width)
            if inwards:
                routines.transpose(self._builder, ours, lanes, theirs, stride, streams, length)
            else:
                routines.transpose(self._builder, theirs, stride, ours, lanes, length, streams)
