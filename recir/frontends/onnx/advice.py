"""Finds the keywords that a graph needs, and refuses a call that lacks them with the whole call."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any

import onnx

from recir.api.arguments import whole_number
from recir.errors import UsageError, worded
from recir.frontends.onnx import importer
from recir.frontends.onnx.data_flow import nodes_in
from recir.frontends.onnx.interface import Dims, OpenSize, declared_shape, interface_of
from recir.frontends.onnx.ops.windows import POOLS
from recir.frontends.onnx.pairing import CELLS, state_pairs
from recir.frontends.onnx.sequences.clock import Reach
from recir.frontends.onnx.stored import Lowered

Keywords = dict[str, Any]

_BATCH = re.compile(r"batch|^(b|n|bs)$", re.I)
_TIME = re.compile(r"time|seq|len|frame|step|sample|token|^(t|s|l)$", re.I)
_SLIDING = re.compile("Conv|Cum|STFT")
_FLAGS = {"state": "--state", "time": "--time", "shapes": "--shape", "constants": "--constant"}


def imported(
    model: onnx.ModelProto, given: Keywords, path: str | None, on_node: Callable[[], None]
) -> Lowered:
    """Imports a graph, but refuses one that would lose its memory, unless `state={}` says so."""
    given = {key: value for key, value in given.items() if value is not None}
    if not whole_number(given.get("latency", 0), "latency", 0):
        given.pop("latency", None)
    interface, reason = None, ""
    try:
        interface = interface_of(model.graph, **given)
    except OpenSize as fault:
        reason = str(fault)
    is_unspecified = "state" not in given and not given.get("time")
    found = suggested(model, given) if is_unspecified or reason else given
    if is_unspecified and found.get("state") != {}:
        if "state" not in found and "time" not in found:
            raise _memoryless()
        kind = "some outputs feed back into inputs" if found.get("state") else "it runs along time"
        advice = _whole_call(found, path, model.graph)
        raise UsageError(f"the graph has memory: {kind}. {advice}. {_stateless_hint()}")
    if interface is None:
        raise UsageError(f"{reason}. {_whole_call(found, path, model.graph)}")
    node, weights = importer.imported(model, interface, on_node)
    # The states that only delay the rows bear the names of the outputs.
    kept = {update.label or update.target.name for update in node.updates}
    is_stateless = kept <= (set(interface.outputs) if interface.latency else set())
    if "state" not in given and given.get("time") and is_stateless:
        others = {key: value for key, value in given.items() if key != "time"}
        if (found := suggested(model, others)).get("time") not in (None, given["time"]):
            advice = _whole_call(found, path, model.graph)
            raise UsageError(
                f"no op reads earlier tokens along that time axis. {advice}. {_stateless_hint()}"
            )
        if _has(model, CELLS.search):
            raise _memoryless()
    return node, weights


def _stateless_hint() -> str:
    return "If each token is to start afresh, give " + worded("state={}", "--state none")


def _memoryless() -> UsageError:
    time, state = worded("time=", "--time"), worded("state=", "--state")
    return UsageError(
        "the graph has a recurrent op, but would remember nothing: give the axis that it runs "
        f"along in {time}, or the outputs that feed back into inputs in {state}. "
        + _stateless_hint()
    )


def suggested(model: onnx.ModelProto, given: Keywords) -> Keywords:
    """The keywords that are given, and those that follow from them and from the file."""
    graph, found = model.graph, dict(given)
    inputs = [value for value in graph.input if value.name not in given.get("constants", ())]
    stored = {tensor.name for tensor in graph.initializer}
    if "state" not in given and not given.get("time"):
        fed = {value.name: declared_shape(value) for value in inputs if value.name not in stored}
        if pairs := state_pairs(graph, inputs, stored):
            found["state"] = pairs
        elif axes := _time_axes(model, given, fed):
            found["time"] = axes
        elif not _has(model, CELLS.search):
            found["state"] = {}
    if found.get("time") and (least := _trial(model, found).latency) > given.get("latency", 0):
        found["latency"] = least
    found.pop("shapes", None)
    if shapes := _shapes(graph, found | {"shapes": given.get("shapes")}):
        found["shapes"] = shapes
    return found


def _has(model: onnx.ModelProto, is_wanted: Callable[[str], object]) -> bool:
    return any(is_wanted(node.op_type) for node in nodes_in(model.graph))


def _time_axes(
    model: onnx.ModelProto, given: Keywords, fed: dict[str, Dims | None]
) -> dict[str, int]:
    """Tries to import the graph along each axis, and sees whether an op reads earlier tokens."""
    is_recurrent = _has(model, lambda op: CELLS.search(op) or op in ("Scan", "Loop"))
    if not is_recurrent and not _has(model, lambda op: _SLIDING.search(op) or op in POOLS):
        return {}
    best: tuple[Any, ...] = ()
    for size, axes in _axis_groups(fed):
        if isinstance(size, int) and not is_recurrent:
            continue
        reach, is_complete, _ = _trial(model, given | {"time": axes})
        is_open, is_named = isinstance(size, str), bool(_TIME.search(str(size)))
        # A walk that stops early may not have come to the op that matters.
        is_likely = is_open and is_named and not is_complete and not _BATCH.search(str(size))
        if reach >= (Reach.HISTORY if is_open else Reach.RECURRENCE) or is_likely:
            best = max(best, ((reach, is_complete, is_named), axes), key=lambda each: each[:1])
    return best[1] if best else {}


def _trial(model: onnx.ModelProto, keywords: Keywords) -> importer.Trial:
    """Sizes that only the user can know are taken to be 1."""
    shapes = _shapes(model.graph, keywords, unknown=1)
    try:
        return importer.trial(model, interface_of(model.graph, **keywords | {"shapes": shapes}))
    except UsageError:
        return importer.Trial(Reach.NONE, False)


def _axis_groups(fed: dict[str, Dims | None]) -> Iterator[tuple[int | str, dict[str, int]]]:
    """Each axis of an input, together with those of the others that seem to be the same one."""
    groups: dict[tuple[Any, ...], dict[str, int]] = {}
    for name, dims in fed.items():
        for axis, size in enumerate(dims or ()):
            is_named = isinstance(size, str) and size and not re.match(r"unk__|.*_dynamic_ax", size)
            kind = size if isinstance(size, int) or is_named else ""
            key = (size,) if is_named else (kind, axis, len(dims or ()))
            groups.setdefault(key, {}).setdefault(name, axis)
    return ((key[0], axes) for key, axes in groups.items())


def _shapes(graph: onnx.GraphProto, keywords: Keywords, unknown: int | None = None) -> Keywords:
    """A shape for each input with open sizes. A batch is 1, and so is time in a step graph."""
    pairs, axes, found = (keywords.get(key) or {} for key in ("state", "time", "shapes"))
    skipped = {*keywords.get("constants", ()), *(t.name for t in graph.initializer)} - {*pairs}
    updates = {output.name: declared_shape(output) for output in graph.output}
    declared = {v.name: declared_shape(v) or [] for v in graph.input if v.name not in skipped}
    named = {
        size: length
        for name, dims in declared.items()
        for size, length in zip(dims, found.get(name, ()), strict=False)
        if isinstance(size, str) and size and length not in (None, -1)
    }
    # A state has its batch anywhere, and the other inputs have it first or after time.
    batches = {
        dims[first]
        for name, dims in declared.items()
        if name not in pairs and len(dims) > 1 + (first := int(axes.get(name) in (0, -len(dims))))
    }

    def size_of(name: str, axis: int, size: int | str) -> int | None:
        dims, update = declared[name], updates.get(pairs.get(name, "")) or []
        if name in axes and axis == axes[name] % len(dims):
            return None
        if isinstance(size, int) or size in named:
            return named.get(size, size)  # type: ignore[arg-type, return-value]
        if len(update) == len(dims) and isinstance(fixed := update[axis], int):
            return fixed
        is_inner = name not in pairs and len(dims) > 2 and axis < len(dims) - 1
        is_batch = size in batches and (size or name in pairs or axis < len(dims) - 1)
        is_step = bool(pairs) and is_inner and (not size or _TIME.search(size) or "unk__" in size)
        return 1 if is_batch or is_step or _BATCH.search(size) else unknown

    def is_settled(name: str) -> bool:
        time = axes[name] % len(declared[name]) if name in axes else None
        return all(isinstance(n, int) or k == time for k, n in enumerate(declared[name]))

    return {
        name: tuple(size_of(name, axis, size) for axis, size in enumerate(dims))
        for name, dims in declared.items()
        if not is_settled(name)
    } | {n: found[n] for n in declared if n in found and not _open_axes(found[n], axes.get(n))}


def _open_axes(shape: Any, time: int | None) -> list[int]:
    skipped = None if time is None else time % len(shape)
    return [axis for axis, size in enumerate(shape) if size in (None, -1) and axis != skipped]


def _whole_call(keywords: Keywords, path: str | None, graph: onnx.GraphProto) -> str:
    """The call or the flags, with `?` for each size that only the user can know."""
    axes, shapes = keywords.get("time") or {}, keywords.get("shapes", {})
    missing = {name: _open_axes(shape, axes.get(name)) for name, shape in shapes.items()}
    marked = {
        name: tuple(... if axis in missing[name] else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }
    keywords = keywords | ({"shapes": marked} if marked else {})
    arguments = [f"{key}={value!r}".replace("Ellipsis", "?") for key, value in keywords.items()]
    flags = ["--state none"] * (keywords.get("state") == {})
    flags += (f"--output {shlex.quote(name)}" for name in keywords.get("outputs", ()))
    flags += [f"--latency {keywords['latency']}"] if "latency" in keywords else []
    for key, flag in _FLAGS.items():
        for name, value in keywords.get(key, {}).items():
            sizes = value if key == "shapes" else [value]
            text = ",".join("?" if n is ... else "1" if n is None else str(n) for n in sizes)
            flags.append(f"{flag} {shlex.quote(f'{name}={text}')}")
    unknown = [
        f"axis {axis} of {name!r}" for name, open_axes in missing.items() for axis in open_axes
    ]
    specified = {*keywords.get("constants", ()), *keywords.get("state", ())}
    specified |= {tensor.name for tensor in graph.initializer}
    settings = [v.name for v in graph.input if declared_shape(v) == [] and v.name not in specified]
    call = f"recir.onnx.load({', '.join([repr(path) if path else 'model', *arguments])})"
    sentences = [worded(f"Call {call}", f"Give the options {' '.join(flags)}")]
    if unknown:
        sentences.append(f"Only you can know the size of {' and '.join(unknown)}")
    if settings:
        names = " or ".join(map(repr, settings))
        option = worded("in constants=", "with --constant NAME=VALUE")
        sentences.append(f"If {names} never changes, give it {option}")
    return ". ".join(sentences)
