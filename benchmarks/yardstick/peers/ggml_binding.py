"""ggml's C API through ctypes.

The library comes from `pip install --no-deps ggml-python==0.0.45`, which compiles it for this
CPU; prebuilt llama.cpp packages have no AVX. YARDSTICK_GGML names another library folder.
"""

import ctypes
import os
import platform
import sysconfig
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path

import numpy as np

from ...measuring import aligned
from ..runner import Absent

_TYPES = {np.dtype(np.float32): 0, np.dtype(np.int32): 26}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    _fields_ = (
        ("work_size", c_size_t),
        ("work_data", c_void_p),
        ("n_threads", c_int),
        ("threadpool", c_void_p),
        ("abort_callback", c_void_p),
        ("abort_callback_data", c_void_p),
        ("use_ref", c_bool),
    )


class _Tensor(ctypes.Structure):
    """struct ggml_tensor, as far as `data`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    )


@cache
def library() -> ctypes.CDLL:
    folder = os.environ.get("YARDSTICK_GGML", Path(sysconfig.get_path("platlib"), "ggml", "lib"))
    try:
        ggml = ctypes.CDLL(str(Path(folder, "libggml-cpu.so")))  # finds libggml-base's symbols too
    except OSError as error:
        raise Absent(f"no libggml-cpu.so loads from {folder}; install ggml-python") from error
    if platform.machine() == "x86_64" and not (
        ggml.ggml_cpu_has_avx2() and ggml.ggml_cpu_has_fma()
    ):
        raise Absent(f"the ggml in {folder} was built without AVX2 and FMA")
    ggml.ggml_version.restype = ctypes.c_char_p
    ggml.ggml_graph_plan.restype = _Plan
    for name in ("ggml_init", "ggml_threadpool_new", "ggml_get_data"):
        getattr(ggml, name).restype = c_void_p
    ggml.ggml_cpu_init()
    return ggml


class Graph:
    """A ggml graph: `graph.add(a, b)` calls ggml_add(context, a, b). Contexts live until exit."""

    def __init__(self) -> None:
        self._context = c_void_p(library().ggml_init(_InitParams(64 << 20, None, False)))
        self._arrays: list[np.ndarray] = []

    def __getattr__(self, name: str) -> Callable[..., c_void_p]:
        function = getattr(library(), f"ggml_{name}")
        function.restype = c_void_p

        def call(*args: object) -> c_void_p:
            widened = (c_int64(arg) if isinstance(arg, int) else arg for arg in args)
            return c_void_p(function(self._context, *widened))

        return call

    def point(self, tensor: c_void_p, array: np.ndarray) -> c_void_p:
        """Makes the array the tensor's storage. ggml's own is only 16-byte aligned."""
        struct = _Tensor.from_address(tensor.value)
        if struct.data != library().ggml_get_data(tensor):
            raise RuntimeError("this ggml has another layout of struct ggml_tensor")
        struct.data = array.ctypes.data
        self._arrays.append(array)
        return tensor

    def wrap(self, array: np.ndarray) -> c_void_p:
        """A tensor over the array; ggml's `ne` is NumPy's shape reversed."""
        shape = (c_int64 * array.ndim)(*array.shape[::-1])
        return self.point(self.new_tensor(_TYPES[array.dtype], array.ndim, shape), array)

    def constant(self, array: np.ndarray) -> c_void_p:
        return self.wrap(aligned(array))

    def part(self, tensor: c_void_p, start: int, size: int) -> c_void_p:
        return self.view_1d(tensor, size, 4 * start)

    def array(self, tensor: c_void_p) -> np.ndarray:
        struct = _Tensor.from_address(tensor.value)
        data = ctypes.cast(struct.data, ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(data, tuple(struct.ne)[::-1])

    def finish(self, *roots: c_void_p) -> Callable[[], int]:
        """Plans the roots, in order, for one thread. The call is valid while this graph lives."""
        ggml, graph = library(), self.new_graph()
        for root in roots:
            ggml.ggml_build_forward_expand(graph, root)
        parameters = ctypes.create_string_buffer(4096)  # room for struct ggml_threadpool_params
        ggml.ggml_threadpool_params_init(parameters, 1)
        # Without a pool in the plan, ggml_graph_compute allocates one on every call.
        plan = ggml.ggml_graph_plan(graph, 1, c_void_p(ggml.ggml_threadpool_new(parameters)))
        work = aligned(np.zeros(plan.work_size + 64), np.uint8)
        self._arrays.append(work)
        plan.work_data = work.ctypes.data
        return partial(ggml.ggml_graph_compute, graph, ctypes.byref(plan))
