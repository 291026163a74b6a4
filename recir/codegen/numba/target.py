"""The CPU that kernels are compiled for: this one, unless numba's variables name another."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    feature_flags: str
    speed_level: int = 2  # of LLVM's optimiser

    @cached_property
    def features(self) -> frozenset[str]:
        return frozenset(flag[1:] for flag in self.feature_flags.split(",") if flag.startswith("+"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def widens_halves(self) -> bool:
        """Whether it has an instruction for that; without one, LLVM would call a library."""
        return not self.is_x86 or {"f16c", "avx"} <= self.features

    @property
    def stores_masked(self) -> bool:
        """Whether a store under a mask is cheap. AVX's takes a dozen cycles on AMD's cores."""
        return "avx512f" in self.features

    @property
    def vector_width(self) -> int:
        """float32 lanes in a register."""
        return 16 if "avx512f" in self.features else 8 if "avx" in self.features else 4

    @property
    def register_file(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    def machine(self) -> llvm.TargetMachine:
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu,
            features=self.feature_flags,
            opt=self.speed_level,
            reloc="static" if self.is_x86 else "default",
            codemodel="jitdefault",
            jit=True,
        )


@cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = os.environ.get("NUMBA_CPU_NAME")
    flags = os.environ.get("NUMBA_CPU_FEATURES")
    if flags is None:
        flags = "" if cpu == "generic" else _host_features()
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        flags = flags.replace("+avx", "-avx").replace("+fma", "-fma").replace("+f16c", "-f16c")
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), flags)


def _host_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask every system
        return ""
