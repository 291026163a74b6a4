"""numba's types for a `Layer` and a `State`. Each holds its Python object and a few integers."""

from __future__ import annotations

from typing import Any

from numba.core import cgutils, errors, types
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, box, models, register_model, typeof_impl, unbox

from recir.api.layer import Layer
from recir.api.state import State
from recir.njit import _bindings
from recir.runtime.jit import toolchain


class Handle(types.Type):
    facts: tuple[str, ...]
    source: str  # the function of `_bindings` that gives them

    def __init__(self, name: str) -> None:
        self._toolchain = toolchain()
        super().__init__(name)

    @property
    def key(self) -> tuple[str, str]:
        """A function that numba cached for another recir knows other tables, so it must miss."""
        return self.name, self._toolchain


class LayerType(Handle):
    """numba's type of every layer, so that one compiled function serves all nodes."""

    facts, source = ("width",), "layer_facts"

    def __init__(self) -> None:
        super().__init__("recir.Layer")


class StateType(Handle):
    facts, source = ("streams", "directory"), "state_facts"

    def __init__(self, is_batch: bool) -> None:
        self.is_batch = is_batch
        super().__init__("recir.State" + "[batch]" * is_batch)


_LAYER, _STREAM, _BATCH = LayerType(), StateType(False), StateType(True)
typeof_impl.register(Layer)(lambda layer, context: _LAYER)
typeof_impl.register(State)(lambda state, context: _STREAM if state.batch is None else _BATCH)


@register_model(LayerType)
@register_model(StateType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: Handle) -> None:
        members = [("meminfo", types.MemInfoPointer(types.voidptr)), ("object", types.voidptr)]
        super().__init__(manager, kind, members + [(name, types.int64) for name in kind.facts])


@lower_constant(LayerType)
@lower_constant(StateType)
def _refuse_global(context: Any, builder: Any, kind: Handle, value: Any) -> None:
    raise errors.TypingError(
        f"a compiled function cannot use a {kind} as a global or from a closure; pass it as an "
        "argument"
    )


def call_binding(pyapi: Any, name: str, args: list[Any]) -> Any:
    """Calls a function of `_bindings`, and gives null after an exception.

    The call goes by name and not by address, so that numba can cache the caller.
    """
    builder, result = pyapi.builder, cgutils.alloca_once(pyapi.builder, pyapi.pyobj)
    builder.store(pyapi.pyobj(None), result)
    path = pyapi.context.insert_const_string(builder.module, _bindings.__name__)
    importer = getattr(pyapi, "import_module", None) or pyapi.import_module_noblock
    module = importer(path)
    with cgutils.if_likely(builder, cgutils.is_not_null(builder, module)):
        function = pyapi.object_getattr_string(module, name)
        builder.store(pyapi.call_function_objargs(function, args), result)
        pyapi.decref(function)
        pyapi.decref(module)
    return builder.load(result)


@unbox(LayerType)
@unbox(StateType)
def _unbox(kind: Handle, given: Any, c: Any) -> NativeValue:
    builder, pyapi = c.builder, c.pyapi
    handle = cgutils.create_struct_proxy(kind)(c.context, builder)
    facts = call_binding(pyapi, kind.source, [given])
    with cgutils.if_likely(builder, cgutils.is_not_null(builder, facts)):
        for position, name in enumerate(kind.facts):
            setattr(handle, name, pyapi.long_as_longlong(pyapi.tuple_getitem(facts, position)))
        pyapi.decref(facts)
        handle.object = builder.bitcast(given, cgutils.voidptr_t)
        handle.meminfo = pyapi.nrt_meminfo_new_from_pyobject(handle.object, given)
    return NativeValue(handle._getvalue(), is_error=cgutils.is_null(builder, facts))


@box(LayerType)
@box(StateType)
def _box(kind: Handle, value: Any, c: Any) -> Any:
    handle = cgutils.create_struct_proxy(kind)(c.context, c.builder, value)
    held = c.builder.bitcast(handle.object, c.pyapi.pyobj)
    c.pyapi.incref(held)
    c.context.nrt.decref(c.builder, kind, value)
    return held
