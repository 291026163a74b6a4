"""The facts about a processor that the passes use, and the cost of work on it.

A cost is a count of instructions, or of the cycles' worth of them that something takes. No cost
decides the order of a sum.
"""

from __future__ import annotations

from dataclasses import dataclass

from recir.compiler.heuristics import DEFAULTS, Heuristics
from recir.ir import ROUNDING_OPS, Expr, Op

LINE = 16  # floats in a cache line
NARROW = 4  # a side or a stride up to this long is dealt with by shuffles alone
MOST_LANES = 192  # of any vector

_TILE = 8  # vectors: the sums of six tokens, and their operands
_OP_COSTS = {**dict.fromkeys(ROUNDING_OPS, 20), "pow": 80, "div": 8, "sqrt": 8, "detach": 0}
_OP_COSTS["word_dot"] = 3  # and two to unpack the bytes, which a tile shares


@dataclass(frozen=True)
class Machine:
    vector_width: int = 16  # floats in a register
    register_file: int = 32
    first_level: int = 2**13  # floats that each cache holds
    second_level: int = 2**17
    third_level: int = 2**23
    heuristics: Heuristics = DEFAULTS
    operations: float = 3.5  # that a cycle can start
    loads: float = 2
    latency: float = 4  # cycles from one addition to the next that needs it
    # Whether a vector may be shorter than a fold's partial sums, which rules out gradients.
    short_vectors: bool = False

    def registers(self, lanes: int) -> int:
        return -(-lanes // self.vector_width)

    def halves_tiles(self, registers: int) -> bool:
        """Whether a product's tile has room only for half vectors of that many registers."""
        return _TILE * registers > self.register_file and registers % 2 == 0

    def load_cost(self, footprint: int) -> float:
        """The cost of a vector from a tensor of that many elements; 1 from the first cache."""
        return 1 if footprint <= self.first_level else 3

    def transpose_cost(self, rows: int, columns: int) -> float:
        """The cost of transposing rows of `columns` neighbours into `columns` lines of `rows`."""
        width = self.vector_width
        each = 2 * width.bit_length()  # a load, a store and the shuffles, for one register
        lines = columns if columns <= NARROW else self.registers(columns) * width
        return self.registers(rows) * lines * each

    def gather_cost(self, lanes: int, stride: int | None) -> float:
        """The cost of a vector whose elements lie `stride` apart in memory, or anyhow."""
        if stride is not None and abs(stride) <= NARROW:
            return self.registers(lanes) * (2 * abs(stride) - 1 + (stride != 1))
        return 4 * lanes + 40

    def cycles(self, operations: float, loads: float, chained: bool) -> float:
        """The cycles of one trip of a loop. If `chained`, it adds to what the trip before left."""
        bounds = (operations / self.operations, loads / self.loads, self.latency * chained)
        return max(bounds) + sum(bounds[:2]) / 8 + 0.25


def op_cost(expr: Expr) -> int:
    return _OP_COSTS.get(expr.name, 1) if isinstance(expr, Op) else 0


def whole_lines(size: int) -> int:
    return -(-size // LINE) * LINE
