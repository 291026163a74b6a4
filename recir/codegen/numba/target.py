"""The CPU that kernels are compiled for: this one, unless numba's variables name another."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import llvmlite.binding as llvm

_USUAL_CACHES = (2**15, 2**19, 2**25)  # bytes in each level, where the CPU cannot be asked
_CACHE_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    feature_flags: str
    speed_level: int = 2  # of LLVM's optimiser
    caches: tuple[int, ...] = _USUAL_CACHES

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
    caches = _USUAL_CACHES if cpu else data_caches(_CACHE_FOLDER)
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), flags, caches=caches)


def data_caches(folder: Path) -> tuple[int, ...]:
    """The bytes in each level as Linux reports them. `sysconf` adds up a socket's last caches."""
    sizes = dict(enumerate(_USUAL_CACHES, 1))
    for each in folder.glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((each / name).read_text() for name in ("type", "level", "size"))
            if kind.strip() != "Instruction" and (kibibytes := int(size.strip().removesuffix("K"))):
                sizes[int(level)] = 1024 * kibibytes
    return sizes[1], sizes[2], sizes[3]


def _host_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask every system
        return ""
