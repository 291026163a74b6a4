"""From source to the address of machine code, by way of the memory and the disk cache."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.metadata
import mmap
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from recir._version import __version__
from recir.codegen.numba.target import Target
from recir.errors import RecirError, reference_option
from recir.fpmode import ieee_mode
from recir.runtime import cache as disk
from recir.runtime.native import abi


class MachineCode(NamedTuple):
    address: int
    digest: str
    engine: llvm.ExecutionEngine  # owns the memory


counts: Counter[str] = Counter()  # of kernels "compiled", and "loaded" from disk, by this process

_lock = threading.RLock()
_loaded: dict[str, MachineCode] = {}

if hasattr(os, "register_at_fork"):
    # A child must not inherit a half-finished compile, or the locks that it holds.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def address_of(source: str, name: str, target: Target, use_disk: bool, framed: bool = True) -> int:
    """The C entry point of the kernel `name`; see `compiler.to_llvm`."""
    key = cache_key(source, target)
    return code_for(key, lambda: source, name, target, use_disk, framed).address


def code_for(
    key: str,
    source: Callable[[], str],
    name: str,
    target: Target,
    use_disk: bool,
    framed: bool = True,
) -> MachineCode:
    """The machine code for a cache key. `source` is called only if it has to be compiled."""
    with _lock:
        if key not in _loaded:
            _check_executable_memory()
            code = (disk.read(key) or None) if use_disk else None
            counts["compiled" if code is None else "loaded"] += framed  # not the launcher
            if code is None:
                code = target.machine().emit_object(optimised(source(), name, target, framed))
                if use_disk:
                    disk.write(key, code)
            _loaded[key] = _load(code, target)
        return _loaded[key]


def discard(key: str, use_disk: bool) -> None:
    """Forgets code that has failed, so that its source is compiled anew."""
    with _lock:
        _loaded.pop(key, None)
        if use_disk:
            disk.write(key, b"")


def cache_key(source: str, target: Target) -> str:
    return hashlib.sha256(f"{toolchain()}\n{target}\n{source}".encode()).hexdigest()


def assembly(source: str, name: str, target: Target) -> str:
    with _lock:
        return target.machine().emit_assembly(optimised(source, name, target))


def optimised(source: str, name: str, target: Target, framed: bool = True) -> llvm.ModuleRef:
    from recir.codegen.numba.compiler import to_llvm

    machine = target.machine()
    with ieee_mode():
        module = llvm.parse_assembly(to_llvm(source, name, target, framed))
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=target.speed_level)
        # The plan has made these choices already.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, options)
        _disable_faulty_passes(True)
        try:
            builder.getModulePassManager().run(module, builder)
        finally:
            _disable_faulty_passes(False)
    return module


def _disable_faulty_passes(disabled: bool) -> None:
    """Sets LLVM's options for two passes. They are global, and numba's users keep the passes.

    In LLVM 22, VectorCombine can put a vector's poison flags on an unrelated scalar, and the search
    for CRC loops takes exponential time on an expression whose parts are used several times.
    """
    for name in ("vector-combine", "loop-idiom-hashrecognize"):
        llvm.set_option("recir", f"-disable-{name}={int(disabled)}")


def _check_executable_memory() -> None:
    """LLVM would not notice a refusal, and the first call would crash."""
    if sys.platform != "linux":
        return
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        rights = mmap.PROT_READ | mmap.PROT_EXEC
        refused = ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), rights)
    if refused:
        raise RecirError(
            "this process may not make memory executable, so it cannot load a compiled kernel. "
            "Lift the restriction (PR_SET_MDWE, systemd's MemoryDenyWriteExecute= or SELinux's "
            f"execmem), use {reference_option()}, or export the layer as C"
        )


def _load(code: bytes, target: Target) -> MachineCode:
    empty = llvm.parse_assembly("")
    empty.triple = target.triple
    engine = llvm.create_mcjit_compiler(empty, target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return MachineCode(
        engine.get_function_address("entry"), hashlib.sha256(code).hexdigest(), engine
    )


@cache
def toolchain() -> str:
    """Whatever turns source into code: versions, and the text of recir itself."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    versions = (
        __version__,
        importlib.metadata.version("numba"),
        llvmlite.__version__,
        sys.implementation.cache_tag,
        abi.OBJECT_HEAD,  # a free-threaded build has the same tag, and longer heads
        abi.TUPLE_HEAD,
    )
    return f"{versions} {digest.hexdigest()}"
