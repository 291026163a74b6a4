"""Opening and writing tensor files, and picking a node's weights out of one."""

from __future__ import annotations

import difflib
import math
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recir import ir
from recir.errors import Diagnostic, SpecError, UsageError, violation, worded
from recir.formats.atomic import atomic_file
from recir.formats.gguf_file import GgufSource, open_gguf
from recir.formats.leftovers import lacks_only_biases, leftovers
from recir.formats.numpy_files import (
    NpySource,
    NpzSource,
    check_npz_name,
    pickle_refusal,
    write_npz,
)
from recir.formats.paths import expanded
from recir.formats.safetensors_file import (
    SafetensorsSource,
    check_safetensors_name,
    write_safetensors,
)
from recir.formats.shards import ShardedSource, indexed_shards, numbered_shards, weights_in
from recir.formats.source import FileSource, MappingSource, TensorSource, first_bytes
from recir.formats.stored import StoredTensor

Rename = Mapping[str, str] | Callable[[str], str | None] | None


def open_tensors(source: Any) -> TensorSource:
    """The tensors of a mapping, a file, an index of shards or a folder.

    None has no tensors, and an open source is kept.
    """
    if isinstance(source, TensorSource):
        return source
    if source is None or isinstance(source, Mapping):
        return MappingSource({} if source is None else source)
    if not isinstance(source, str | os.PathLike):
        hint = "; pass its state_dict()" if hasattr(source, "state_dict") else ""
        raise UsageError(
            "tensors come from a mapping by name or from the path of a .safetensors, .npz or .gguf "
            f"file, not from {type(source).__name__}{hint}"
        )
    path = os.fsdecode(expanded(source))
    if os.path.isdir(path):
        whole = open_tensors(weights_in(path))
        whole.require_whole()
        return whole
    reader = reader_for(path)
    if reader is GgufSource:
        return open_gguf(path)
    if reader is SafetensorsSource:
        shards, gap = numbered_shards(path, _open_file)
        return shards[0] if len(shards) == 1 and not gap else ShardedSource(path, shards, gap)
    return (reader is None and indexed_shards(path, _open_file)) or _open_file(path)


def _open_file(path: str) -> FileSource:
    reader = reader_for(path)
    if reader is not None:
        return reader(path)
    start = first_bytes(path)
    if start.startswith(b"\x80"):
        raise pickle_refusal(path)
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer; `git lfs pull` gets the file")
    cause = "is not a .safetensors, .npz, .npy or .gguf file" if start else "is empty"
    raise UsageError(f"{path} {cause}")


def reader_for(path: str | os.PathLike[str]) -> type[FileSource] | None:
    """The class that opens a file, chosen by its content and not by its name."""
    start = first_bytes(path)
    if start.startswith(b"GGUF"):
        return GgufSource
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return NpzSource
    if start.startswith(b"\x93NUMPY"):
        return NpySource
    if start[4:9] == b"\0\0\0\0{":  # the top of the header's length, then its JSON
        return SafetensorsSource
    return None


def write_tensors(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz, a .safetensors or, for one array, an .npy file, atomically."""
    suffix = writable_suffix(path, arrays)
    with atomic_file(path) as file:
        if suffix == ".safetensors":
            write_safetensors(file, arrays)
        elif suffix == ".npz":
            write_npz(file, arrays)
        else:
            (array,) = arrays.values()
            np.save(file, array, allow_pickle=False)


def writable_suffix(
    path: str | os.PathLike[str], names: Collection[str], others: Collection[str] = ()
) -> str:
    """The suffix that picks the format of `write_tensors`, for a check before any long work.

    `others` are the suffixes that the caller writes itself, for the message.
    """
    suffix = Path(path).suffix.lower()
    checks = {".npz": check_npz_name, ".safetensors": check_safetensors_name}
    if suffix in checks:
        for name in names:
            checks[suffix](name)
    elif suffix != ".npy":
        known = ", ".join([*others, *checks])
        raise UsageError(f"cannot write {path}: its name must end in {known} or .npy")
    elif len(names) != 1:
        raise UsageError(
            f"cannot write {len(names)} arrays to {path}: use .npz or .safetensors for several"
        )
    return suffix


def select_weights(
    node: ir.Node, source: Any, application: int = 0, prefix: str = "", rename: Rename = None
) -> dict[str, np.ndarray]:
    """The float32 values of `select_stored`."""
    tensors = select_stored(node, source, application, prefix, rename)
    return {name: tensor.values() for name, tensor in tensors.items()}


def select_stored(
    node: ir.Node, source: Any, application: int = 0, prefix: str = "", rename: Rename = None
) -> dict[str, StoredTensor]:
    """The node's tensors in their stored types and shapes, by its own names with `{i}` filled in.

    No values are read until every tensor is known to be there with the right count.
    """
    tensors = open_tensors(source)
    stored = stored_names([w.tensor for w in node.weights], application, prefix, rename)
    for weight in node.weights:
        fault = weight_fault(weight, tensors, stored[fill(weight.tensor, application)])
        if fault is not None:
            raise SpecError(_advised(fault, node, tensors, stored, application))
    return {name: tensors.stored(stored_name) for name, stored_name in stored.items()}


def stored_names(
    tensors: list[str], application: int = 0, prefix: str = "", rename: Rename = None
) -> dict[str, str]:
    """Each of a node's tensor names, `{i}` filled in, to the name that it is stored under."""
    if not isinstance(prefix, str):
        raise UsageError(f"prefix must be a string, got {prefix!r}")
    if isinstance(rename, Mapping):
        _check_renamed(rename, tensors)
    elif rename is not None and not callable(rename):
        raise UsageError(f"rename must be a mapping or a function, got {type(rename).__name__}")
    names = {}
    for tensor in tensors:
        name = fill(tensor, application)
        if isinstance(rename, Mapping):
            renamed = rename.get(name, rename.get(tensor))
        else:
            renamed = None if rename is None else rename(name)
        if not isinstance(renamed, str | None):
            raise UsageError(f"rename must give a name for {name!r}, got {renamed!r:.60}")
        names[name] = fill(prefix + (name if renamed is None else renamed), application)
    return names


def weight_fault(weight: ir.Weight, source: TensorSource, name: str) -> Diagnostic | None:
    """Rule 25 or 34, if the stored tensor `name` cannot be this weight."""
    if name not in source.names:
        source.require_whole()
        text = f"{weight} needs tensor {name!r}, which {source.label} lacks"
        return violation(25, f"{text}; {near_names(name, source)}", "weights")
    shape = source.shape(name)
    if math.prod(shape) == weight.numel:
        return None
    return violation(
        34,
        f"{weight} is {list(weight.shape)}, {weight.numel} elements, but tensor {name!r} of "
        f"{source.label} is {list(shape)}, {math.prod(shape)} elements",
        "weights",
    )


def fill(tensor: str, number: int) -> str:
    return tensor.replace("{i}", str(number))


def _advised(
    fault: Diagnostic, node: ir.Node, source: TensorSource, stored: dict[str, str], number: int
) -> Diagnostic:
    """Adds the option that the tensors call for, where their names tell."""
    missing = [name for name in stored.values() if name not in source.names]
    if missing and lacks_only_biases(missing):
        option = worded("bias=False", "--set bias=false")
        advice: str | None = f"for a model without biases, give the cell {option}"
    else:
        spelt = {weight.tensor: stored[fill(weight.tensor, number)] for weight in node.weights}
        advice = leftovers(spelt, source.names)
    return fault if advice is None else replace(fault, message=f"{fault.message}; {advice}")


def _check_renamed(rename: Mapping[str, str], tensors: list[str]) -> None:
    """A misspelt key would otherwise bind the tensor that it was meant to replace."""
    patterns = [re.escape(tensor).replace(r"\{i\}", r"(\{i\}|\d+)") for tensor in tensors]
    for key in rename:
        if not any(re.fullmatch(pattern, str(key)) for pattern in patterns):
            option = worded("rename", "--rename")
            raise UsageError(
                f"{option} maps the node's tensor names to stored ones, and {key!r} is not one of "
                f"the node's: {', '.join(map(repr, tensors)) or 'it has none'}"
            )


def near_names(name: str, source: TensorSource) -> str:
    prefixed = [other for other in source.names if other.endswith((f".{name}", f"/{name}"))]
    if prefixed:
        prefix = prefixed[0].removesuffix(name)
        option = worded(f"prefix={prefix!r}", f"--prefix {shlex.quote(prefix)}")
        return f"near names: {_listed(prefixed)} (is {option} missing?)"
    close = difflib.get_close_matches(name, source.names, n=3, cutoff=0.5)
    if close:
        return f"near names: {_listed(close)}"
    return f"it has {_listed(list(source.names)) or 'no tensors'}"


def _listed(names: list[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
