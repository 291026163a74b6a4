"""Instructions, the blocks that hold them, and functions. None is changed once it is made.

In the table, `x`, `y` and `mask` are values, constants or `Int`s; `at` is an `Address`; `start`,
`stop` and `test` are `Int`s. Wherever a vector is wanted, a scalar stands for itself in every
lane, but for "shuffle". Nothing is fused or reordered, and integers wrap round.

| op | args | detail | Result |
|---|---|---|---|
| add sub mul | x, y | | |
| div | x, y | | For integers it rounds towards 0, and `y` is not 0 or -1 |
| neg abs sqrt | x | | Floats |
| and or xor | x, y | | Integers or bools |
| not | x | | Integers or bools |
| shl shr | x, y | | `y` is less than the width; shr keeps the sign |
| lt le eq | x, y | | Bools, false on NaN |
| select | mask, x, y | | |
| all | mask | | One bool |
| convert | x | | To the result's element. A float that becomes an integer fits, and is cut |
| bitcast | x | | |
| copy | x | | `x`, in every lane if it is a scalar |
| fence | x | | The float32 `x`, which no compiler may then know to be `x` |
| series | | the lanes | Integer constants |
| shuffle | x, ... | picks | Each pick numbers a lane of the operands laid end to end |
| lookup | x | 16 floats | `detail[x & 15]` |
| dot | x, y, z | | The sum of four products in each i32; see below |
| math | x, ... | a name | Lane by lane; `math.define` gives the function at any length |
| load | at | | Neighbouring elements, aligned only as one element is |
| load_part | at, start, stop | loose | The lanes from `start` to before `stop`; see below |
| gather | at, x, mask | | The elements `x` (i32) after `at`; +0 and no access outside the mask |
| store | at, x | lanes | |
| store_part | at, x, start, stop | lanes | |
| prefetch | at | elements | A hint; the memory need not exist |
| declare assign | variable, x | | A variable lives to the end of the block that declares it |
| accumulate | variable, x | | Assigns `variable + x` |
| read | variable | | |
| call | any | a `Routine` or `Function` | An `Address` is passed for each array parameter |
| share | those of a `Shared`, any | a `Function` | A `Shared`, once its body is a function |
| note | | text | A comment, which may hold any characters |

The other lanes of a part touch no memory. A load makes them +0, or if it is loose, anything. Its
`start` and `stop` fit an int32.

A "dot" multiplies the unsigned bytes 0 and 2 of `x` with the signed 16-bit halves of `y`, and the
bytes 1 and 3 with those of `z`.

Only the JIT has "share", and "clock", whose result is the processor's counter.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.signature import Signature
from recir.compiler.kernel.values import Array, Constant, Value, Variable

ARITHMETIC = frozenset(["add", "sub", "mul", "div", "neg", "abs", "sqrt"])
BITWISE = frozenset(["and", "or", "xor", "not", "shl", "shr"])
COMPARISONS = frozenset(["lt", "le", "eq"])
PURE = (
    ARITHMETIC
    | BITWISE
    | COMPARISONS
    | {"select", "all", "convert", "bitcast", "copy", "fence"}
    | {"series", "shuffle", "lookup", "dot", "math"}
)
LOADS = frozenset(["load", "load_part", "gather"])
STORES = frozenset(["store", "store_part"])
ASSIGNMENTS = frozenset(["declare", "assign", "accumulate"])


class Address(NamedTuple):
    array: Array
    at: Int  # in elements

    def after(self, elements: Int | int) -> Address:
        return Address(self.array, self.at + elements)


Operand = Value | Constant | Int


class Instruction(NamedTuple):
    op: str
    args: tuple[Any, ...]  # operands, addresses and variables
    result: Value | None = None
    detail: Any = None


class For(NamedTuple):
    """Counts upwards by one, to before `stop`. It may take no trip."""

    counter: Value
    start: Int
    stop: Int
    body: Block


class If(NamedTuple):
    test: Int
    body: Block
    otherwise: Block = ()
    likely: bool = False


class Shared(NamedTuple):
    """Threads run `body` for ranges of trips, which together are each of the `trips` once.

    It sees integers and arrays from outside, and no other values.
    """

    given: tuple[Value, Value, Array]  # the first trip, their end, and the thread's own memory
    pool: Int
    trips: Int
    parts: Int  # the most threads that are worth it
    backwards: Int  # whether a thread takes its last trips first
    unbroken: Int  # whether it takes them all at once
    body: Block

    @property
    def operands(self) -> tuple[Int, ...]:
        return self.pool, self.trips, self.parts, self.backwards, self.unbroken


SHARE_SHIFT = 2  # a "share" has so many more arguments than its function has parameters


Item = Instruction | For | If | Shared
Block = tuple[Item, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """A body that sees only its parameters. An array that it writes overlaps no other."""

    name: str
    parameters: tuple[Array | Value, ...]
    body: Block
    result: Operand | None = None
    written: tuple[int, ...] = ()  # the positions of the arrays that it stores to
    inline: bool = True


class Routine(NamedTuple):
    """A function of the library, which `routines.define` writes for a width of register."""

    name: str
    settings: tuple[int | None, ...]
    written: tuple[int, ...] = ()


class Kernel(NamedTuple):
    """`signature.parameters` describes `function.parameters`, one for one."""

    signature: Signature
    function: Function


def blocks_of(item: For | If | Shared) -> tuple[Block, ...]:
    return (item.body, item.otherwise) if isinstance(item, If) else (item.body,)


def with_blocks(item: For | If | Shared, blocks: list[Block]) -> Item:
    if isinstance(item, If):
        return item._replace(body=blocks[0], otherwise=blocks[1])
    return item._replace(body=blocks[0])


def operands_of(item: Item) -> tuple[Any, ...]:
    """An item's own operands, without those of the items in its blocks."""
    if isinstance(item, Instruction):
        return item.args
    if isinstance(item, For):
        return item.start, item.stop
    return (item.test,) if isinstance(item, If) else item.operands


def values_of(item: Item) -> list[Value]:
    """The values in its operands, once for each use."""
    found: list[Value] = []
    for arg in operands_of(item):
        if isinstance(arg, Value):
            found.append(arg)
        elif isinstance(arg, Address):
            found += arg.at.values
        elif isinstance(arg, Int):
            found += arg.values
    return found


def walk(block: Block) -> Iterator[Item]:
    """Each item at any depth, in the order written."""
    stack = list(reversed(block))
    while stack:
        item = stack.pop()
        yield item
        if not isinstance(item, Instruction):
            for inner in reversed(blocks_of(item)):
                stack += reversed(inner)


def instructions(block: Block) -> Iterator[Instruction]:
    return (item for item in walk(block) if isinstance(item, Instruction))


def arrays_of(block: Block) -> list[Array]:
    """The arrays that a block addresses, in order of first use."""
    args = (arg for instruction in instructions(block) for arg in instruction.args)
    return list(dict.fromkeys(arg.array for arg in args if isinstance(arg, Address)))


def written_by(instruction: Instruction) -> list[Array | Variable]:
    op, args = instruction.op, instruction.args
    if op in STORES:
        return [args[0].array]
    if op == "call":
        return [args[position].array for position in instruction.detail.written]
    if op == "share":
        given = args[SHARE_SHIFT:]
        return [given[position].array for position in instruction.detail.written if position > 2]
    return [args[0]] if op in ASSIGNMENTS else []


def read_by(instruction: Instruction) -> list[Array | Variable]:
    op, args = instruction.op, instruction.args
    if op in LOADS or op in ("call", "share"):
        return [arg.array for arg in args if isinstance(arg, Address)]
    return [args[0]] if op == "read" else []
