"""Runs recir's math functions over arrays for a chosen CPU and width, and measures their error."""

import ctypes
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numba
import numpy as np
from llvmlite import binding, ir

from recir.codegen.numba import target as cpus
from recir.codegen.numba.emitter import Emitter
from recir.codegen.numba.vectors import SplitVector
from recir.compiler.kernel.values import F32, Type

ULP_BOUNDS = {"exp": 1, "log": 1, "tanh": 2, "erf": 2, "pow": 2, "sin": 1, "cos": 1, "log1p": 2}


@dataclass(frozen=True)
class Target:
    features: frozenset[str]
    lanes: int  # four registers, as in the kernels
    triple: str = binding.get_process_triple()

    @property
    def flags(self) -> str:
        return ",".join(f"+{feature}" for feature in sorted(self.features))


def host_targets() -> dict[str, Target]:
    """The targets that this CPU can run, the fastest last."""
    targets = {"generic": Target(frozenset(), 16)}
    if platform.machine().lower() in ("x86_64", "amd64"):
        present = binding.get_host_cpu_features()
        if present.get("avx2") and present.get("fma"):
            targets["avx2"] = Target(frozenset({"avx", "avx2", "fma"}), 32)
        if present.get("avx512dq"):
            targets["avx512"] = Target(frozenset({"avx", "avx2", "fma", "avx512f", "avx512dq"}), 64)
    return targets


def _loop(name: str, target: Target, lanes: int) -> ir.Module:
    """apply(vectors, out, *arguments), for one vector or more."""
    module, size = ir.Module(), ir.IntType(64)
    pointer = ir.VectorType(ir.FloatType(), lanes).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [size] + [pointer] * (3 if name == "pow" else 2))
    function = ir.Function(module, signature, "apply")
    vectors, out, *arguments = function.args
    entry, body, done = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    ir.IRBuilder(done).ret_void()

    builder = ir.IRBuilder(body)
    at = builder.phi(size)
    values = [builder.load(builder.gep(argument, [at]), align=4) for argument in arguments]
    kind, emitter = Type(F32, lanes), Emitter(cpus.Target(target.triple, "", target.flags))
    result = emitter.instruction(
        builder, "math", [SplitVector(kind, [x]) for x in values], kind, name
    )
    builder.store(result.parts[0], builder.gep(out, [at]), align=4)
    following = builder.add(at, size(1))
    at.add_incoming(size(0), entry)
    at.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, vectors), body, done)
    return module


def _optimised(
    name: str, target: Target, lanes: int
) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(target.triple).create_target_machine(features=target.flags)
    module = binding.parse_assembly(str(_loop(name, target, lanes)))
    module.triple = target.triple
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    return module, machine


def assembly(name: str, target: Target, lanes: int) -> str:
    module, machine = _optimised(name, target, lanes)
    return machine.emit_assembly(module)


@cache
def compiled(name: str, target: Target, lanes: int) -> Callable[..., np.ndarray]:
    """The function over float32 arrays of one length."""
    engine = binding.create_mcjit_compiler(*_optimised(name, target, lanes))
    engine.finalize_object()

    def apply(*arguments: np.ndarray) -> np.ndarray:
        size = len(arguments[0])
        vectors = max(1, math.ceil(size / lanes))
        arrays = [np.ascontiguousarray(argument, np.float32) for argument in arguments]
        if size != vectors * lanes:
            arrays = [np.resize(array, vectors * lanes) for array in arrays]
        out = np.empty_like(arrays[0])
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(arrays) + 1))
        function = prototype(engine.get_function_address("apply"))
        function(vectors, *(array.ctypes.data for array in (out, *arrays)))
        return out[:size]

    return apply


@numba.vectorize
def _erf(x: float) -> float:
    return math.erf(x)


@numba.vectorize
def _pow(x: float, y: float) -> float:
    """The C library's; NumPy's takes a square root for y = 0.5."""
    return math.pow(x, y)


def expected(name: str, *arguments: np.ndarray) -> np.ndarray:
    """The function in float64, from NumPy or the C library."""
    function = {"erf": _erf, "pow": _pow}.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        return function(*(argument.astype(np.float64) for argument in arguments))


@numba.njit(error_model="numpy")
def ulp_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Errors in units of float32's spacing at `want`; infinite for a wrong sign or a wrong NaN."""
    errors = np.empty(len(got))
    overflow = 2.0**128  # stands for infinity, one step past the largest float32
    for i in range(len(got)):
        ours, true = np.float64(got[i]), np.float64(want[i])
        binade = np.int64(np.float64(true).view(np.int64) & 0x7FF0000000000000).view(np.float64)
        ulp = min(max(binade, 2.0**-126), 2.0**127) * 2.0**-23
        error = abs(min(abs(ours), overflow) - min(abs(true), overflow)) / ulp
        if math.copysign(1.0, ours) != math.copysign(1.0, true):
            error = np.inf
        if np.isnan(ours) or np.isnan(true):
            error = 0.0 if np.isnan(ours) and np.isnan(true) else np.inf
        errors[i] = error
    return errors


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    """Any NaN matches any NaN."""
    return bool(((a.view(np.uint32) == b.view(np.uint32)) | (np.isnan(a) & np.isnan(b))).all())


def power_samples(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """4 * count pairs for pow, most with a result that is neither 0, 1, infinity nor NaN."""

    def any_bits(limit: int) -> np.ndarray:
        return rng.integers(0, limit, count, dtype=np.uint32).view(np.float32)

    near_one = (1 + rng.uniform(-0.5, 0.5, count) * 2 ** rng.uniform(-23, 0, count)).astype("f4")
    bases = np.concatenate([any_bits(0x7F800000), near_one])
    with np.errstate(all="ignore"):
        exponents = (rng.uniform(-152, 130, 2 * count) / np.log2(bases)).astype("f4")
    signed, whole = rng.normal(0, 4, count).astype("f4"), rng.integers(-40, 40, count).astype("f4")
    return (
        np.concatenate([bases, signed, any_bits(2**32)]),
        np.concatenate([exponents, whole, any_bits(2**32)]),
    )
