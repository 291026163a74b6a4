"""All that the fuzzer knows of recir's insides."""

import contextlib
import dataclasses
import functools
import math
from unittest import mock

import numpy as np

import recir
from recir import ir
from recir.codegen.numba import memory
from recir.codegen.numba.target import Target, host
from recir.compiler import heuristics
from recir.frontends import language
from recir.reference import primitives
from recir.runtime.check.expected import FUNCTIONS

ALLOCATOR = "recir.formats.arrays._on_cache_line"
# Values at which small nodes take the paths that are meant for large ones.
THRESHOLDS = {
    "recir.runtime.sequences._WORTH_A_THREAD": (1,),
    "recir.runtime.sequences._PIECE": (10**5, 10**9),
    "recir.compiler.autodiff.sums._MANY": (1, 16),
    "recir.compiler.autodiff.sums._MOST_TRIES": (0, 4, 64),
    "recir.runtime.masks.native._GATHERED": (0, 2**13),
    "recir.runtime.masks.native._CALL": (0, 250),
    "recir.runtime.masks.native._GATING": (-(10**9), 10**9),
}
HEURISTICS = {
    "longest_function": (20,),
    "outlined_length": (12, 40),
    "alternate_trip": (2,),
    "thread_work": (1, 30),
    "inline_size": (4,),
    "multibuffer_size": (2,),
    "history_tokens": (2,),
    "history_block": (8, 32),
    "partition_size": (1,),
    "pad_reuse": (1,),
    "jam_work": (1,),
    "split_work": (0.01,),
    "widen_tokens": (1,),
    "fusion_window": (5,),
    "cached_scratch": (256, 2**16),
}
CACHES = ((256, 2**19, 2**25), (64, 256, 2**25), (64, 2**13, 2**14))  # bytes
# CPUs to plan for. The code is for this one, less the features that each lacks.
MACHINES = {
    "this": {},
    "sse2": {"without": ("avx", "sse3", "ssse3", "sse4", "fma", "f16c", "vaes", "vpclmul")},
    "avx": {"without": ("avx2", "avx512", "avxvnni", "avx10", "f16c", "vaes", "vpclmul")},
    "avx512": {"vector_width": 16, "register_file": 32, "stores_masked": True},
    "wide": {"vector_width": 16, "register_file": 32},
    "neon": {"vector_width": 4, "register_file": 32},
}


@contextlib.contextmanager
def patched(values):
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(mock.patch(name, value))
        yield


def with_random_heuristics(rng):
    """Small nodes reach the thresholds, and the other heuristics are halved, kept or doubled."""
    scaled = {
        name: type(value)(value * rng.choice((0.5, 1, 2)))
        for name, value in heuristics.DEFAULTS._asdict().items()
    }
    lowered = {name: rng.choice(values) for name, values in HEURISTICS.items()}
    return mock.patch.object(heuristics, "DEFAULTS", heuristics.Heuristics(**scaled | lowered))


@contextlib.contextmanager
def on_machine(name, optimised, caches=None):
    """Kernels are planned for one of `MACHINES`, and perhaps run as recir wrote them."""
    facts, target = dict(MACHINES[name]), host()
    fields = dataclasses.asdict(target) | {"speed_level": 2 * optimised}
    fields["caches"] = caches or Target.caches  # not the host's, so that a seed fails anywhere
    if (lacking := facts.pop("without", None)) and target.is_x86:
        kept = (f"+{feature}" for feature in target.features if not feature.startswith(lacking))
        fields |= {"cpu": "x86-64", "feature_flags": ",".join(sorted(kept))}

    def load_part(builder, _, *operands, real=memory.load_part):
        """It avoids a fault of LLVM's back end, which knows the registers' true width."""
        return real(builder, Target(**fields), *operands)

    with (
        mock.patch("recir.runtime.kernels.host", lambda: type(name, (Target,), facts)(**fields)),
        mock.patch.object(memory, "load_part", load_part),
    ):
        yield


def with_recirs_functions():
    """Makes the reference round exp and its kin as the kernels do, so that all bits compare."""

    def apply(name, exact, *operands):
        return (FUNCTIONS[name] if operands[0].dtype == np.float32 else exact)(*operands)

    values = primitives.VALUES
    return mock.patch.dict(
        values, {name: functools.partial(apply, name, values[name]) for name in ir.ROUNDING_OPS}
    )


def warm_up():
    """Has numba load and type what most kernels need."""
    rec = recir.compile(recir.cells.gru(input_size=19, hidden_size=19), cache=False)
    layer = rec.bind({weight.tensor: np.zeros(weight.shape) for weight in rec.weights})
    layer.step(layer.init(), np.zeros(19))
    rows, _, pullback = layer.vjp(layer.init(batch=2), np.zeros((2, 3, 19)))
    pullback(rows)


def work(node):
    """About the operations in one token."""
    return sum(
        math.prod(index.size for index in expr.free)
        for assignment in language.build(node).assignments
        for expr in ir.postorder(assignment.body)
    ) + sum(tensor.numel for tensor in language.build(node).tensors.values())
