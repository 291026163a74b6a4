"""A whole kernel: its parameters, its scratch, and the loop over blocks of tokens."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from recir.codegen.code import Block, Names, Printer
from recir.codegen.loops import NestWriter
from recir.codegen.memory import Memory
from recir.passes.nests import Plan, walk
from recir.passes.program import Buffer, Role

HEADER = "from recir.runtime.primitives import *\n"


@dataclass(frozen=True)
class KernelSource:
    """The function takes `buffers`, then "scratch" and the rest of `extras`."""

    name: str
    text: str
    buffers: tuple[Buffer, ...]
    extras: tuple[str, ...]


def generate(plan: Plan, clocked: bool = False) -> KernelSource:
    """A kernel that is `clocked` adds up the time of each of its nests."""
    return _KernelWriter(plan, clocked).source()


class _KernelWriter:
    def __init__(self, plan: Plan, clocked: bool) -> None:
        self._plan, self._clocked, self._names = plan, clocked, Names()
        buffers = [plan.program.buffers[name] for name in plan.layouts]
        roles = list(Role)
        self._given = sorted(
            (b for b in buffers if b.role is not Role.TEMP), key=lambda b: roles.index(b.role)
        )
        self._parameters = {
            b.name: self._names.new(f"{b.role.value}_", b.source or b.name) for b in self._given
        }
        self._pointers = dict(self._parameters)
        for buffer in buffers:
            if buffer.name in plan.scratch:
                self._pointers[buffer.name] = self._names.new("tmp_", buffer.name)
            elif plan.time and buffer.role in (Role.INPUT, Role.OUTPUT):
                self._pointers[buffer.name] = self._names.new("rows_", buffer.source or buffer.name)

    def source(self) -> KernelSource:
        plan, root = self._plan, Block()
        memory = Memory(plan, self._pointers, root, self._names)
        if plan.time is None:
            self._nests(memory, root, root)
        else:
            self._sequence(memory, root, plan.time.size)
        body = Printer(root, memory.loaded, self._names).lines
        extras = ["scratch", *["clock"] * self._clocked]
        integers = ["tokens"] * bool(plan.time)
        integers += ["streams", "span"] * bool(plan.streams) + ["part", "parts"] * (plan.parts > 1)
        typed = [f"{name}: Floats" for name in (*self._parameters.values(), *extras)]
        typed += (f"{name}: int" for name in integers)
        signature = textwrap.wrap(
            ", ".join(t.replace(" ", "\0") for t in typed),
            96,
            initial_indent="    ",
            subsequent_indent="    ",
        )
        lines = ["@kernel", f"def {plan.name}(", *signature, "):"]
        lines += [*(f"    {line}" for line in self._preamble(memory, body)), *body] or ["    pass"]
        text = "\n".join(lines).replace("\0", " ") + "\n"
        return KernelSource(plan.name, text, tuple(self._given), (*extras, *integers))

    def _preamble(self, memory: Memory, body: list[str]) -> Iterable[str]:
        used = set(re.findall(r"\w+", "\n".join(body)))
        for name, start in self._plan.scratch.items():
            if self._pointers[name] in used:
                yield f"{self._pointers[name]} = advance(scratch, {start})"
        if memory.spill_lanes:
            yield f"spill = local({memory.spill_lanes})"
        if "turn" in used:
            yield "turn = next_turn(scratch)"

    def _nests(self, memory: Memory, root: Block, block: Block) -> None:
        writer = NestWriter(memory, root, self._names)
        for position, nest in enumerate(self._plan.nests):
            if self._clocked:
                block.line(f"lap(clock, {position})")
            origins = dict.fromkeys(statement.origin for statement, _ in walk([nest]))
            block.line(f"# {textwrap.shorten(', '.join(origins), 80, placeholder=' ...')}")
            writer.write(nest, [{}], block)
        if self._clocked:
            block.line(f"lap(clock, {len(self._plan.nests)})")

    def _sequence(self, memory: Memory, root: Block, size: int) -> None:
        block = root.inner(f"for start in range(0, tokens, {size}):")
        block.line(f"count = least({size}, tokens - start)")
        mirrored = self._given if self._plan.mirrored else []
        for buffer in self._given:
            if buffer.role in (Role.INPUT, Role.OUTPUT) and not mirrored:
                block.line(f"{self._pointers[buffer.name]} = {self._rows(buffer)}")
        self._mirror(mirrored, Role.STATE, root, inwards=True)
        self._mirror(mirrored, Role.INPUT, block, inwards=True)
        self._nests(memory, root, block)
        self._mirror(mirrored, Role.OUTPUT, block, inwards=False)
        root.items.append(block)
        self._mirror(mirrored, Role.STATE, root, inwards=False)

    def _width(self, buffer: Buffer) -> int:
        plan = self._plan
        assert plan.time is not None
        return buffer.numel // plan.time.size // (plan.streams.size if plan.streams else 1)

    def _rows(self, buffer: Buffer) -> str:
        return f"advance({self._parameters[buffer.name]}, start * {self._width(buffer)})"

    def _mirror(self, buffers: list[Buffer], role: Role, block: Block, inwards: bool) -> None:
        """Copies between the caller's arrays and their twins in scratch, along streams."""
        for buffer in (buffer for buffer in buffers if buffer.role is role):
            lanes, width = buffer.shape[0], self._width(buffer)
            ours = f"{self._pointers[buffer.name]}, {lanes}"
            if role is Role.STATE:
                theirs = f"{self._parameters[buffer.name]}, {self._plan.state_size}"
                length = str(self._plan.layouts[buffer.name].size // lanes)
            else:
                theirs, length = f"{self._rows(buffer)}, span * {width}", f"count * {width}"
            if inwards:
                block.line(f"transpose({ours}, {theirs}, streams, {length})")
            else:
                block.line(f"transpose({theirs}, {ours}, {length}, streams)")
