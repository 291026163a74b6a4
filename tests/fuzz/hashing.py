"""A second oracle: each value is the hash of the expression that made it, in a NaN's payload.

Equal hashes mean equal results for all floats, also where a `max` or a rounding would hide a fault.
Loads, stores, shuffles, rings and threads only move bits, so those are the real ones. An operation
on plain numbers, such as an index test, computes as usual.
"""

import contextlib
import functools
import zlib
from unittest import mock

import numpy as np

from recir import ir
from recir.codegen.numba import emitter
from recir.compiler.kernel import math
from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import ARITHMETIC, Function
from recir.compiler.kernel.math.evaluate import interpret
from recir.compiler.kernel.math.lanes import Lanes
from recir.compiler.kernel.values import F32, Type, Value
from recir.reference import forward, primitives
from recir.runtime import jit
from recir.runtime.check import Checker

from . import data

_NAN, _PAYLOAD = 0x7FC00000, 0x3FFFFF
_ORDERED = ("lt", "atleast")  # these compare hashes as numbers


def draw(rng, shape):
    return (rng.integers(1, _PAYLOAD, shape, np.uint32) | np.uint32(_NAN)).view(np.float32)


def _number(x, mask=_PAYLOAD, less=0):
    return ((x.bits() & mask) - less).convert(F32).replace(x.equals(x), x)


def _real(name, *args):
    builder = args[0].builder
    make = builder.math if name in math.FUNCTIONS else builder.apply
    return args[0].wrap(make(name, *(x.value for x in args)))


def _hashed(name, *args):
    if name == "rank":
        return _number(*args)
    if name in ("row", "floor_index"):  # from -1 to 6
        row = _number(*args, 7, 1)
        return row if name == "row" else _real(name, row)
    if name in _ORDERED:
        return _real(name, *map(_number, args))
    digest = args[0].bits().like(zlib.crc32(name.encode()) & _PAYLOAD)
    for x in args:
        key = (x.bits() & _PAYLOAD).replace(x.equals(x), x.bits() * 0x61C88647 >> 10)
        digest = (digest + key) * 0x2C9277B5 & _PAYLOAD
        digest ^= digest >> 11
    deciding = args[:1] if name == "where" else args
    is_plain = functools.reduce(Lanes.__and__, (x.equals(x) for x in deciding))
    return (digest | _NAN).as_float().replace(is_plain, _real(name, *args))


@functools.cache
def _function(name, arity, lanes):
    """Both sides run this one definition."""
    builder, parameters = KernelBuilder(), tuple(Value(Type(F32, lanes)) for _ in range(arity))
    result = _hashed(name, *(Lanes(builder, lanes, x) for x in parameters))
    return Function(name, parameters, builder.finished(), result.value)


def _apply(name, *args):
    return interpret(_function(name, len(args), 1), *args)


def _added(total, terms, is_ours=False):
    return functools.reduce(functools.partial(_apply, "add"), terms, total)


def _extreme(scope, expr, block):
    terms = np.concatenate([run for _, run in scope.terms(expr, block)])
    best = np.argmin if expr.name == "minof" else np.argmax
    place = best(_apply("rank", terms), axis=0, keepdims=True)
    return np.take_along_axis(terms, place, 0)[0, ...], place[0]


def _read(scope, read, block, values, real=forward.Scope._read):
    return real(scope, read, block, {arg: _apply("row", values[arg]) for arg in read.args})


def _parts(self, builder, op, args, made, detail, real=emitter.Emitter._parts):
    name = detail if op == "math" else op
    is_ours = name in (*ARITHMETIC, *ir.ARITY, "lt", "floor_index")
    if not is_ours or emitter._type_of(args[0]).element is not F32 or vars(self).get("is_inside"):
        return real(self, builder, op, args, made, detail)
    self.is_inside, kind = True, Type(F32, made.lanes)
    given = [emitter.SplitVector(kind, emitter.parts_of(builder, x, made.lanes)) for x in args]
    result = emitter._Body(self, builder, _function(name, len(args), made.lanes), given).result()
    self.is_inside = False
    return result.parts


def _identity(values):
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), bits | 0xFFC00000, bits)


@contextlib.contextmanager
def hashing():
    """Kernels and the reference compute hashes, and NaNs with other payloads differ."""
    functions = {n: functools.partial(_apply, n) for n in primitives.VALUES if n != "detach"}
    toolchain = f"{jit.toolchain()} with hashes"
    with (
        mock.patch.dict(primitives.VALUES, functions),
        mock.patch.object(forward, "added", _added),
        mock.patch.multiple(forward.Scope, extreme=_extreme, _read=_read),
        mock.patch.object(emitter.Emitter, "_parts", _parts),
        mock.patch.object(jit, "toolchain", lambda: toolchain),
        mock.patch.object(Checker, "_try", lambda *_: None),  # it expects numbers
        mock.patch.object(data, "identity", _identity),
    ):
        yield
