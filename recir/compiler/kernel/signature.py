"""What a kernel takes. The launcher's table, a C header and the `@njit` binding follow from it."""

from __future__ import annotations

import math
from enum import StrEnum
from typing import NamedTuple

from recir.compiler.kernel.values import F32, I64, Element


class Purpose(StrEnum):
    # Arrays that stand for a tensor.
    INPUT = "input"
    WEIGHT = "weight"
    STATE = "state"
    OUTPUT = "output"
    # Other arrays.
    SCRATCH = "scratch"
    CLOCK = "clock"  # an int64 for each phase of the plan
    ROW_LIST = "row_list"  # the int64 number of each token's row, and one more
    # Integers.
    TOKENS = "tokens"
    STREAMS = "streams"  # in this group
    SPAN = "span"  # the tokens from one stream's rows to the next one's
    POOL = "pool"  # the address through which threads share a loop


class Parameter(NamedTuple):
    purpose: Purpose
    name: str = ""  # of its buffer in the plan
    tensor: str = ""  # what it stands for outside the kernel
    shape: tuple[int, ...] = ()  # the buffer's, with any axes for streams and tokens
    element: Element | None = F32  # None for an int64 that is passed by value

    @classmethod
    def extra(cls, purpose: Purpose) -> Parameter:
        """One that stands for no tensor."""
        element = {Purpose.SCRATCH: F32, Purpose.CLOCK: I64, Purpose.ROW_LIST: I64}.get(purpose)
        return cls(purpose, element=element)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_written(self) -> bool:
        read = (Purpose.INPUT, Purpose.WEIGHT, Purpose.ROW_LIST)
        return self.element is not None and self.purpose not in read


class Signature(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    scratch_size: int = 0  # in floats, which start as zeros
    group: int = 1  # the most streams that one call takes
    private_size: int = 0  # in floats, for each thread of a pool

    def having(self, *purposes: Purpose) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.purpose in purposes]
