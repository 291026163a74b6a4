"""A bound on the stack that a call of a kernel takes in an optimised build.

Arrays and arguments are counted. What a compiler spills can only be allowed for, so the tests
measure every build that they run against the bound.
"""

from __future__ import annotations

from collections.abc import Iterator

from recir.compiler.kernel.code import Function, Instruction, arrays_of, instructions
from recir.compiler.kernel.math import wide

_FRAMES = 2048  # bytes for saved registers and alignment, with the public function's own
_PER_PARAMETER = 32  # a pointer is passed, spilled and passed on
_SPILLED = 128  # vectors of the widest type


def most_stack(kernel: Function) -> int:
    """The bound in bytes, for the kernel and all that it calls."""
    widest = max((_bytes(i) for f in _reached(kernel) for i in instructions(f.body)), default=0)
    spilled = _SPILLED * max(widest, 16)
    return _FRAMES + _PER_PARAMETER * len(kernel.parameters) + spilled + _arrays(kernel)


def _bytes(instruction: Instruction) -> int:
    """The size of its result, or of the 64-bit lanes that a function on limbs works in."""
    is_wide = instruction.op == "math" and instruction.detail in wide.FUNCTIONS
    return (8 if is_wide else 4) * instruction.result.type.lanes if instruction.result else 0


def _called(function: Function) -> list[Function]:
    calls = (i.detail for i in instructions(function.body) if i.op == "call")
    return [called for called in calls if isinstance(called, Function)]


def _reached(function: Function) -> Iterator[Function]:
    yield function
    for called in _called(function):
        yield from _reached(called)


def _arrays(function: Function) -> int:
    own = (a for a in arrays_of(function.body) if a.within is None and a not in function.parameters)
    deeper = max(map(_arrays, _called(function)), default=0)
    return deeper + sum((array.size or 0) * array.element.bytes for array in own)
