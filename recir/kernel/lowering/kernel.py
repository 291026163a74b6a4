"""A whole kernel: its parameters, its scratch, and the loop over blocks of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from recir.kernel import routines
from recir.kernel.builder import Builder
from recir.kernel.cleanups import CLEANUPS
from recir.kernel.code import Address, Function, Kernel
from recir.kernel.integers import Int, least
from recir.kernel.lowering.loops import Counts, NestWriter
from recir.kernel.lowering.memory import Memory
from recir.kernel.signature import Parameter, Purpose, Signature
from recir.kernel.values import INTEGER, UNBOUNDED, Array, Value
from recir.passes.nests import Plan, walk
from recir.passes.program import Role

_PURPOSES = {
    Role.INPUT: Purpose.INPUT,
    Role.WEIGHT: Purpose.WEIGHT,
    Role.STATE: Purpose.STATE,
    Role.OUTPUT: Purpose.OUTPUT,
}
_ROWS = (Purpose.INPUT, Purpose.OUTPUT)


def lower(plan: Plan, clocked: bool = False) -> Kernel:
    """A kernel that is `clocked` adds up the time of each of its nests."""
    return [*stages(plan, clocked)][-1][1]


def stages(plan: Plan, clocked: bool = False) -> Iterator[tuple[str, Kernel]]:
    """The kernel as it is first written, and after each clean-up."""
    signature, function = _KernelWriter(plan, clocked).kernel()
    yield "kernel", Kernel(signature, function)
    for name, cleanup in CLEANUPS.items():
        function = replace(function, body=cleanup(function.body))
        yield name, Kernel(signature, function)


def _signature(plan: Plan, clocked: bool) -> Signature:
    buffers = [plan.program.buffers[name] for name in plan.layouts]
    tensors = [
        Parameter(purpose, buffer.name, buffer.source or buffer.name, buffer.shape)
        for role, purpose in _PURPOSES.items()
        for buffer in buffers
        if buffer.role is role
    ]
    extras = [Purpose.SCRATCH, *[Purpose.CLOCK] * clocked, *[Purpose.TOKENS] * bool(plan.time)]
    extras += [Purpose.STREAMS, Purpose.SPAN] * bool(plan.streams)
    extras += [Purpose.PART, Purpose.PARTS] * (plan.parts > 1)
    group = plan.streams.size if plan.streams else 1
    return Signature(plan.name, (*tensors, *map(Parameter.extra, extras)), plan.scratch_size, group)


class _KernelWriter:
    def __init__(self, plan: Plan, clocked: bool) -> None:
        self._plan, self._builder, self._signature = plan, Builder(), _signature(plan, clocked)
        self._parameters = {p: self._declared(p) for p in self._signature.parameters}
        self._scratch = self._extra_array(Purpose.SCRATCH)
        self._clock = self._extra_array(Purpose.CLOCK) if clocked else None
        self._starts = {p.name: self._given(p) for p in self._signature.parameters if p.name}
        for name, start in plan.scratch.items():
            is_state = plan.program.buffers[name].role is Role.STATE
            size = plan.layouts[name].size
            view = Array(
                name,
                size=size,
                within=self._scratch,
                start=start,
                temporary=True,
                written_once=not is_state,
            )
            self._starts[name] = Address(view, Int())

    def kernel(self) -> Kernel:
        turn, time = self._next_turn(), self._plan.time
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
            bounds = {Purpose.STREAMS: (1, self._signature.group), Purpose.PARTS: (1, UNBOUNDED)}
            return Value(INTEGER, purpose, *bounds.get(purpose, (0, UNBOUNDED)))
        size = self._plan.layouts[parameter.name].size if purpose is Purpose.WEIGHT else None
        is_output = purpose is Purpose.OUTPUT
        return Array(parameter.tensor or purpose, parameter.element, size, written_once=is_output)

    def _extra_array(self, purpose: Purpose) -> Array:
        return self._given(Parameter.extra(purpose)).array

    def _given(self, parameter: Parameter) -> Address:
        array = self._parameters[parameter]
        assert isinstance(array, Array)
        return Address(array, Int())

    def _number(self, purpose: Purpose, default: int = 1) -> Int:
        value = self._parameters.get(Parameter.extra(purpose))
        return Int.of(value if isinstance(value, Value) else default)

    def _next_turn(self) -> Int:
        """The scratch starts with a bit that each call flips, if a loop asks for it."""
        at = Address(Array("turn", within=self._scratch, temporary=True), Int())
        turn = 1 - self._builder.load_integer(at, -(2**31), 2**31 - 1) % 2
        self._builder.store_integer(at, turn)
        return turn

    def _nests(self, tokens: Int, turn: Int) -> None:
        builder, number = self._builder, self._number
        counts = Counts(
            tokens, number(Purpose.STREAMS), number(Purpose.PART, 0), number(Purpose.PARTS), turn
        )
        memory = Memory(builder, self._plan, self._starts, number(Purpose.SPAN))
        writer = NestWriter(builder, memory, counts)
        for position, nest in enumerate(self._plan.nests):
            self._lap(position)
            builder.note(", ".join(dict.fromkeys(s.origin for s, _ in walk([nest]))))
            writer.write(nest, [{}])
        self._lap(len(self._plan.nests))

    def _lap(self, number: int) -> None:
        """Adds the processor's time to a counter, so that differences are durations."""
        if self._clock is not None:
            builder, at = self._builder, Address(self._clock, Int(number))
            builder.store(at, builder.value("clock", INTEGER) + builder.load(at))

    def _sequence(self, size: int, turn: Int) -> None:
        builder, tokens = self._builder, self._number(Purpose.TOKENS)
        self._mirror(Purpose.STATE, True)
        with builder.loop(0, tokens, size, hint="block") as start:
            count = builder.integer(least(size, tokens - start), 1, size)
            if not self._plan.mirrored:
                for rows in self._signature.having(*_ROWS):
                    self._starts[rows.name] = self._given(rows).after(start * self._width(rows))
            self._mirror(Purpose.INPUT, True, start, count)
            self._nests(count, turn)
            self._mirror(Purpose.OUTPUT, False, start, count)
        self._mirror(Purpose.STATE, False)

    def _width(self, rows: Parameter) -> int:
        assert self._plan.time is not None
        return rows.numel // self._plan.time.size // self._signature.group

    def _mirror(
        self, purpose: Purpose, inwards: bool, start: Int | int = 0, count: Int | int = 1
    ) -> None:
        """Copies between the caller's arrays and their twins in scratch, along streams."""
        plan, streams = self._plan, self._number(Purpose.STREAMS)
        for parameter in self._signature.having(purpose) if plan.mirrored else ():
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
