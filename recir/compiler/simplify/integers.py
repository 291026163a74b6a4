"""Type legalisation: rewrites a node's integers as floats, so that no later pass needs types.

An integer whose range is known to be narrow, such as an index or a predicate, is one float, and
float arithmetic on it is exact. A sum or a product that fits 32 bits is a word, whose bits the
`word_` functions take for an int32. Any other is three limbs, which the `wide_` functions join in
64-bit lanes.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from recir import ir
from recir.compiler.limbs import limb_names, limbs_of
from recir.compiler.simplify.word_sums import WordSum, byte_product
from recir.ir import Const, Expr, Op

_EXACT = 2**24  # a float32 holds every integer below this in size
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_LEAST_TERMS = 8  # for a sum of products to be worth packing
_ZERO, _ONE = Const.of(0), Const.of(1)
_MONOTONIC = {  # in each operand, so the extremes lie at the corners
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
}
_where, _sub = partial(Op, "where"), partial(Op, "sub")


class _Integer(NamedTuple):
    """An integer from `low` to `high`: one float if that range is narrow, a word, or limbs."""

    parts: tuple[Expr, ...]
    low: int = _LOWEST
    high: int = _HIGHEST
    is_word: bool = False

    @property
    def is_narrow(self) -> bool:
        return len(self.parts) == 1 and not self.is_word

    @property
    def word(self) -> Expr:
        """The value as a word. It must be a word already, or narrow."""
        return self.parts[0] if self.is_word else Op("word", *self.parts)

    @property
    def limbs(self) -> tuple[Expr, ...]:
        if self.low == self.high:
            return tuple(map(Const.of, limbs_of(self.low)))
        if len(self.parts) > 1:
            return self.parts
        return _limbs("word_limb" if self.is_word else "wide_int", *self.parts)

    @property
    def rounded(self) -> Expr:
        """The nearest float, but that a zero may have either sign."""
        if self.is_narrow:
            return self.parts[0]
        return Op("word_float" if self.is_word else "wide_float", *self.parts)


def legalised(node: ir.Node) -> ir.Node:
    """The node without integer tensors or operations. Each integer state is three limbs."""
    if not any(map(_involves_integers, node.expressions)) and not node.integers:
        return node
    legaliser = _Legaliser(node)
    lets = tuple(legaliser.assignments(node.lets))
    init, updates, parts, (readout,) = (
        tuple(legaliser.assignments(section))
        for section in (node.init, node.updates, node.parts, [node.readout])
    )
    return replace(node, init=init, lets=lets, updates=updates, parts=parts, readout=readout)


def _involves_integers(expr: Expr) -> bool:
    return isinstance(expr, ir.Integer) or (isinstance(expr, Op) and expr.name in ir.INTEGER_OPS)


class _Legaliser:
    def __init__(self, node: ir.Node) -> None:
        self._integers = node.integers
        self._single: dict[str, _Integer] = {}  # the lets that are one float or one word
        self._static = {weight.name for weight in node.weights}  # and the lets on those alone
        # What an inner recurrence carries is read before its range is known.
        carried = (let for let in node.lets if ir.HIDDEN in let.target.name)
        self._wide = {read.tensor for let in carried for read in ir.reads_of(let.body)}
        self._wide |= {state.name for state in node.states}

    def assignments(self, section: Iterable[ir.Assignment]) -> Iterator[ir.Assignment]:
        for assignment in section:
            done: dict[Expr, Expr | _Integer] = {}
            for expr in ir.postorder(assignment.body):
                product = self._byte_product(expr, done)
                done[expr] = product or self._legal(expr, [done[arg] for arg in expr.args])
            target, value = assignment.target, done[assignment.body]
            if self._is_static(assignment.body) and target.name not in self._wide:
                self._static.add(target.name)
            if not isinstance(value, _Integer):
                yield replace(assignment, body=value)
                continue
            names, bodies = limb_names(target.name), value.limbs
            is_single = len(value.parts) == 1 and ir.HIDDEN not in target.name
            if is_single and target.name not in self._wide:
                ends = min(value.low, 0), max(value.high, 0)  # a read may be out of range
                self._single[target.name] = _Integer((), *ends, value.is_word)
                names, bodies = [target.name], value.parts
            for name, body in zip(names, bodies, strict=True):
                yield replace(assignment, target=ir.Tensor(name, target.indices), body=body)

    def _is_static(self, expr: Expr) -> bool:
        return all(read.tensor in self._static for read in ir.reads_of(expr))

    def _byte_product(self, expr: Expr, done: dict[Expr, Expr | _Integer]) -> _Integer | None:
        """A long sum of products of 8 and 16 bits, if packing a factor serves several results."""
        if not isinstance(expr, ir.Sum) or expr.index.size < _LEAST_TERMS:
            return None
        index, term, whole = expr.index, expr.body, done[expr.body]
        if not (isinstance(term, Op) and term.name == "mul" and isinstance(whole, _Integer)):
            return None
        low, high = whole.low * index.size, whole.high * index.size
        for factor in term.args:
            is_shared = factor.free < term.free or self._is_static(factor)
            is_plain = not any(isinstance(e, ir.Reduction) for e in ir.postorder(factor))
            if not (is_shared and is_plain and index in factor.free):
                return None
        pair = [done[factor] for factor in sorted(term.args, key=self._is_static, reverse=True)]
        for codes, values in pair, pair[::-1]:
            assert isinstance(codes, _Integer) and isinstance(values, _Integer)
            least = 0 if codes.low >= 0 and codes.high < 2**8 else codes.low
            fits = codes.high - least < 2**8 and values.low >= -(2**15) and values.high < 2**15
            if fits and codes.is_narrow and values.is_narrow and _fits_word(low, high):
                total = byte_product(index, _sub(codes.rounded, Const.of(least)), values.rounded)
                if least:
                    plain = byte_product(index, _ONE, values.rounded)
                    total = Op("word_add", total, Op("word_mul", _constant(least).word, plain))
                return _Integer((total,), low, high, is_word=True)
        return None

    def _legal(self, expr: Expr, args: list[Expr | _Integer]) -> Expr | _Integer:
        integers = [arg for arg in args if isinstance(arg, _Integer)]
        floats = tuple(arg for arg in args if not isinstance(arg, _Integer))
        if isinstance(expr, ir.Integer):
            return _constant(expr.value)
        if isinstance(expr, ir.Read) and expr.tensor in self._integers:
            read = expr.with_args(floats)
            assert isinstance(read, ir.Read)
            if expr.tensor in self._single:
                return self._single[expr.tensor]._replace(parts=(read,))
            return _Integer(tuple(ir.Read(n, read.subscripts) for n in limb_names(expr.tensor)))
        if isinstance(expr, ir.Reduction) and integers:
            return _reduction(expr, integers[0])
        if isinstance(expr, Op) and expr.name == "where":
            return _select(*args)
        if isinstance(expr, Op) and integers:
            return _operation(expr.name, *integers)
        if isinstance(expr, Op) and expr.name in ir.INTEGER_OPS:
            return _from_floats(expr.name, *floats)
        return expr.with_args(floats)


def _is_narrow(low: int, high: int) -> bool:
    return low > -_EXACT and high < _EXACT


def _fits_word(low: int, high: int) -> bool:
    return low >= -(2**31) and high < 2**31


def _constant(value: int) -> _Integer:
    parts = [value] if _is_narrow(value, value) else limbs_of(value)
    return _Integer(tuple(map(Const.of, parts)), value, value)


def _limbs(function: str, *operands: Expr) -> tuple[Expr, ...]:
    return tuple(Op(function, Const.of(number), *operands) for number in range(3))


def _ranged(limbs: tuple[Expr, ...], low: int, high: int) -> _Integer:
    if low < _LOWEST or high > _HIGHEST:  # it may wrap round
        return _Integer(limbs)
    return _Integer((Op("wide_float", *limbs),) if _is_narrow(low, high) else limbs, low, high)


def _truth(test: Expr, holds: bool = True) -> _Integer:
    """1 where the test is positive, or if not `holds`, where it is not."""
    return _Integer((_where(test, *((_ONE, _ZERO) if holds else (_ZERO, _ONE))),), 0, 1)


def _from_floats(name: str, *args: Expr) -> _Integer:
    a, b = args[0], args[-1]
    if name == "less":
        return _truth(_sub(b, a))
    if name == "equal":
        return _truth(Op("mul", Op("atleast", a, b), Op("atleast", b, a)))
    if isinstance(a, ir.IndexValue) or (isinstance(a, ir.Extreme) and a.name == "argmax"):
        return _Integer((a,), 0, a.index.size - 1)
    if (ends := _clamp_of(a)) and _is_narrow(*ends):
        return _Integer((Op("truncate", a),), *ends)
    return _Integer(_limbs("wide_int", a))


def _clamp_of(expr: Expr) -> tuple[int, int] | None:
    """The whole parts of the constants in `max(min(x, high), low)`, which is `high` for a NaN."""
    ends = []
    for name in ("max", "min"):
        if not isinstance(expr, Op) or expr.name != name:
            return None
        expr, end = expr.args
        is_negated = isinstance(end, Op) and end.name == "neg"
        size = end.args[0] if is_negated else end
        if not isinstance(size, Const) or not abs(size.value) < _EXACT:
            return None
        ends.append(int(-size.value if is_negated else size.value))
    return ends[0], max(ends)


def _select(test: Expr | _Integer, a: Expr | _Integer, b: Expr | _Integer) -> Expr | _Integer:
    test = test.rounded if isinstance(test, _Integer) else test
    if isinstance(test, Op) and test.name == "where" and {*test.args[1:]} == {_ONE, _ZERO}:
        # The passes that look for tests on an index then see through a predicate.
        test, a, b = test.args[0], *((a, b) if test.args[1] is _ONE else (b, a))
    if not isinstance(a, _Integer):
        assert not isinstance(b, _Integer)
        return _where(test, a, b)
    assert isinstance(b, _Integer)
    pairs = (a.parts, b.parts) if a.is_narrow and b.is_narrow else (a.limbs, b.limbs)
    parts = tuple(_where(test, x, y) for x, y in zip(*pairs, strict=True))
    return _Integer(parts, min(a.low, b.low), max(a.high, b.high))


def _operation(name: str, *args: _Integer) -> Expr | _Integer:
    a, b = args[0], args[-1]
    match name:
        case "float":
            return Op("add", a.rounded, _ZERO) if a.is_narrow else a.rounded
        case "less" | "equal":
            return _comparison(name, a, b)
        case "neg":
            return _arithmetic("sub", _constant(0), a)
        case "abs":
            return _select(_comparison("less", a, _constant(0)), _operation("neg", a), a)
        case "max" | "min":
            extreme = max if name == "max" else min
            found = _select(_comparison("less", a, b), *((b, a) if name == "max" else (a, b)))
            assert isinstance(found, _Integer)
            low, high = extreme(a.low, b.low), extreme(a.high, b.high)
            is_narrow = found.is_narrow
            return (
                _Integer(found.parts, low, high) if is_narrow else _ranged(found.parts, low, high)
            )
    return _arithmetic(name, a, b)


def _comparison(name: str, a: _Integer, b: _Integer) -> _Integer:
    # Rounding keeps the order between a narrow integer and any other.
    if a.is_narrow or b.is_narrow:
        if name == "less":
            return _truth(_sub(b.rounded, a.rounded))
        return _truth(Op("distance", a.rounded, b.rounded), holds=False)
    if name == "less":
        return _Integer((Op("wide_less", *a.limbs, *b.limbs),), 0, 1)
    apart = (Op("distance", x, y) for x, y in zip(a.limbs, b.limbs, strict=True))
    return _truth(reduce(partial(Op, "add"), apart), holds=False)


def _arithmetic(name: str, a: _Integer, b: _Integer) -> _Integer:
    low, high = range_of(name, (a.low, a.high), (b.low, b.high))
    if a.is_narrow and b.is_narrow and _is_narrow(low, high):
        if name in ("add", "sub", "mul"):
            return _Integer((Op(name, a.rounded, b.rounded),), low, high)
        # Below 2^23, no quotient is so near the next whole number that it rounds to it.
        if name in ("div", "mod") and b.low > 0 and max(-a.low, a.high, b.high) < _EXACT // 2:
            quotient = Op("floor", Op("div", a.rounded, b.rounded))
            rest = _sub(a.rounded, Op("mul", quotient, b.rounded))
            return _Integer((quotient if name == "div" else rest,), low, high)
    is_single = len(a.parts) == len(b.parts) == 1
    if name in ("add", "sub", "mul") and is_single and _fits_word(low, high):
        return _Integer((Op(f"word_{name}", a.word, b.word),), low, high, is_word=True)
    return _ranged(_limbs(f"wide_{name}", *a.limbs, *b.limbs), low, high)


def range_of(name: str, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    """The least and the greatest result of arithmetic on operands in these ranges, unwrapped."""
    if name in ("add", "sub", "mul") or (name == "div" and b[0] > 0):
        ends = [_MONOTONIC[name](x, y) for x in a for y in b]
        return min(ends), max(ends)
    if name == "mod":
        return min(0, b[0] + 1), max(0, b[1] - 1)
    if name == "bitand" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if name == "div":
        return _LOWEST, _HIGHEST
    power = 2 ** max(a[1], b[1], ~a[0], ~b[0]).bit_length()
    return -power * (min(a[0], b[0]) < 0), power - 1


def _reduction(expr: ir.Reduction, term: _Integer) -> Expr | _Integer:
    index = expr.index
    if expr.name == "sum":
        return _sum(index, term)
    if term.is_narrow:
        found = ir.Extreme(expr.name, index, term.rounded)
        return found if expr.name == "argmax" else term._replace(parts=(found,))
    # From the high limb down, among the terms that are level so far.
    name = "minof" if expr.name == "minof" else "maxof"
    beaten = Const.of(_EXACT if name == "minof" else -_EXACT)
    limbs: list[Expr] = []
    behind: Expr = _ZERO
    for limb in reversed(term.limbs):
        field = _where(behind, beaten, limb)
        limbs.insert(0, ir.Extreme(name, index, field))
        behind = Op("distance", field, limbs[0])
    if expr.name == "argmax":
        return ir.Extreme("argmax", index, Op("neg", behind))
    return term._replace(parts=tuple(limbs), is_word=False)


def _sum(index: ir.Index, term: _Integer) -> _Integer:
    """An integer sum. A wide one is taken in digits so short that a float sum of each is exact."""
    low, high = term.low * index.size, term.high * index.size
    if term.is_narrow and _is_narrow(low, high):
        return _Integer((ir.Sum(index, term.rounded),), low, high)
    if len(term.parts) == 1 and _fits_word(low, high):
        return _Integer((WordSum(index, term.word),), low, high, is_word=True)
    bits = max(1, 24 - index.size.bit_length())
    total, mask = _constant(0), _constant(2**bits - 1)
    for shift in range(0, term.high.bit_length() if term.low >= 0 else 64, bits):
        weight = _constant(2**shift if shift < 63 else _LOWEST)
        shifted = (
            _arithmetic("div", term, weight)
            if shift < 63
            else _comparison("less", term, _constant(0))
        )
        digits = _arithmetic("bitand", shifted, mask).rounded
        part = _Integer(_limbs("wide_int", ir.Sum(index, digits)))
        total = _arithmetic("add", total, _arithmetic("mul", part, weight))
    return _ranged(total.limbs, low, high)
