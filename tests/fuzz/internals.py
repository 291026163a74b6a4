"""All that the fuzzer knows of recir's insides."""

import contextlib
import functools
import math
import pkgutil
from unittest import mock

import llvmlite.binding as llvm
import numpy as np

import recir
from recir import frontend, ir
from recir.reference import primitives

ALLOCATOR = "recir.formats.arrays._on_cache_line"
# Values at which small nodes take the paths that are meant for large ones.
THRESHOLDS = {
    "recir.engine.sequences._WORTH_A_THREAD": (1,),
    "recir.engine.sequences._PIECE": (10**5, 10**9),
    "recir.kernel.cleanups.sections.LONGEST_WHOLE": (20,),
    "recir.kernel.cleanups.sections.SECTION": (12, 40),
    "recir.passes.loops.alternate._PIECE": (2,),
    "recir.passes.loops.threads._PART": (1, 30),
    "recir.passes.gradient.sums._MANY": (1, 16),
    "recir.passes.gradient.sums._MOST_TRIES": (0, 4, 64),
    "recir.passes.statements.inline._LARGE": (4,),
    "recir.passes.statements.rotate._LARGE": (2,),
    "recir.passes.statements.history._SHORTEST": (2,),
    "recir.passes.statements.history._LONG_BLOCK": (8, 32),
    "recir.passes.statements.pieces._WORTH_A_PIECE": (1,),
    "recir.passes.statements.chop.LONGEST": (4,),
    "recir.passes.statements.pad._REUSE": (1,),
    "recir.passes.loops.jam._LEAST_WORK": (1,),
    "recir.passes.loops.peel._WORTH_A_COPY": (0.01,),
    "recir.passes.loops.widen._LEAST_TOKENS": (1,),
    "recir.passes.loops.fusion._STRETCH": (5,),
    "recir.engine.kernels._CACHES": ((64, 2**17), (16, 64), (16, 2**11)),
    "recir.passes.planner._CACHED_SCRATCH": (256, 2**16),
}
_OF_DIALECT = ("sin", "cos", "log1p")
_FORMULAS = {
    **{name: f"{name}(a[i])" for name in ("exp", "log", "tanh", "erf", "sigmoid")},
    **{name: f"{name}(a[i])" for name in _OF_DIALECT},
    "pow": "a[i] ^ b[i]",
}
_ROW = 16


def missing():
    """The names above that recir no longer has."""
    found = []
    for name in (ALLOCATOR, *THRESHOLDS):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            found.append(name)
    return found


@contextlib.contextmanager
def patched(values):
    with contextlib.ExitStack() as stack:
        for name in values.keys() - missing():
            stack.enter_context(mock.patch(name, values[name]))
        yield


@contextlib.contextmanager
def without_optimiser():
    """Kernels run as recir wrote them."""
    tuning, machine = llvm.create_pipeline_tuning_options, llvm.Target.create_target_machine
    with (
        mock.patch.object(llvm, "create_pipeline_tuning_options", lambda **_: tuning(0)),
        mock.patch.object(
            llvm.Target, "create_target_machine", lambda t, **o: machine(t, **o | {"opt": 0})
        ),
    ):
        yield


def with_recirs_functions():
    """Makes the reference round exp and its kin as the kernels do, so that all bits compare.

    Each function comes from a node that does nothing else, and has its own tests.
    """
    return mock.patch.dict(
        primitives.VALUES,
        {name: functools.partial(_apply, name, primitives.VALUES[name]) for name in _FORMULAS},
    )


def warm_up():
    """Compiles the functions, and has numba load and type what most kernels need."""
    for name in _FORMULAS:
        _apply(name, None, np.float32(1))
    rec = recir.compile(recir.cells.gru(input_size=19, hidden_size=19), cache=False)
    layer = rec.bind({weight.tensor: np.zeros(weight.shape) for weight in rec.weights})
    layer.step(layer.init(), np.zeros(19))
    rows, _, pullback = layer.vjp(layer.init(batch=2), np.zeros((2, 3, 19)))
    pullback(rows)


def work(node):
    """About the operations in one token."""
    return sum(
        math.prod(index.size for index in expr.free)
        for assignment in frontend.build(node).assignments
        for expr in ir.postorder(assignment.body)
    ) + sum(tensor.numel for tensor in frontend.build(node).tensors.values())


def _apply(name, exact, *operands):
    if operands[0].dtype != np.float32:
        return exact(*operands)
    a, b = np.broadcast_arrays(operands[0], operands[-1])
    layer, rows = _layer(name), (-(-a.size // _ROW), _ROW)
    found = layer.run(layer.init(), np.resize(a, rows), np.resize(b, rows))
    return found.ravel()[: a.size].reshape(a.shape)


@functools.cache
def _layer(name):
    node = {
        "in": ["a", "b"],
        "index": {"i": _ROW},
        "inputs": ["a[i]", "b[i]"],
        "update": ["h[i] = b[i]"],
        "readout": f"y[i] = {_FORMULAS[name]}",
    }
    return recir.compile(node | ({"dialect": "recir-1"} if name in _OF_DIALECT else {})).bind()
