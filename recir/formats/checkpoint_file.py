"""The checkpoint format: safetensors, with a tag, a version and a checksummed manifest."""

from __future__ import annotations

import hashlib
import json
import math
import operator
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from recir import inputs
from recir.errors import CheckpointError, SpecError, UsageError, worded
from recir.formats.arrays import trimmed, untrimmed
from recir.formats.atomic import atomic_file, writable_path
from recir.formats.paths import expanded
from recir.formats.safetensors_file import (
    DamageError,
    Entry,
    SafetensorsSource,
    read_array,
    read_header,
    write_safetensors,
)
from recir.formats.source import unreadable
from recir.formats.stored import StoredTensor, of_planes
from recir.formats.tensors import reader_for
from recir.frontends import language
from recir.ir import SECOND_DIALECT, with_fault_state

FORMAT = "recir.checkpoint"
VERSION = 2  # for the second dialect and for narrow weights; other files are still of version 1

_DTYPES = {"float32": "F32", "float64": "F64"}
_SHORTEST_SIGNATURE = 9
_MOST_ELEMENTS = 2**32  # of a batch's state


@dataclass(frozen=True)
class Checkpoint:
    node: dict[str, Any]
    fingerprint: str
    flush_subnormals: bool
    dtype: str
    application: int | None = None  # None in a file without a layer
    batch: int | None = None
    # In their declared shapes. An array has the checkpoint's `dtype`.
    weights: dict[str, np.ndarray | StoredTensor] = field(default_factory=dict)
    bound_shapes: dict[str, list[int]] = field(default_factory=dict)
    state: dict[str, np.ndarray] = field(default_factory=dict)


def write_checkpoint(path: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Writes the file atomically. A state that is saved over a layer joins that layer."""
    if checkpoint.application is None and (layer := layer_in(path, checkpoint.fingerprint)):
        if (layer.dtype, checkpoint.dtype) == ("float32", "float64"):
            raise CheckpointError(
                f"{path} holds a float32 layer, so it cannot take a float64 state"
            )
        state = {
            n: x if x.dtype.kind == "i" else x.astype(layer.dtype)
            for n, x in checkpoint.state.items()
        }
        checkpoint = replace(layer, batch=checkpoint.batch, state=state)
    manifest = dict(vars(checkpoint))
    arrays, entries = {}, {}
    is_narrow = any(isinstance(weight, StoredTensor) for weight in checkpoint.weights.values())
    version = VERSION if is_narrow or checkpoint.node.get("dialect") == SECOND_DIALECT else 1
    for kind, group in (("weight", manifest.pop("weights")), ("state", manifest.pop("state"))):
        for name, tensor in group.items():
            entry = {"kind": kind, "name": name, "node": checkpoint.fingerprint}
            if isinstance(tensor, StoredTensor):
                planes, entry["type"] = tensor.planes(), tensor.type
            else:
                planes = {kind: trimmed(tensor) if version > 1 and kind == "state" else tensor}
            for plane, array in planes.items():
                key, digest = f"{plane}.{name}", _array_digest(array)
                arrays[key], entries[key] = array, entry | {"shape": tensor.shape, "sha256": digest}
    text = json.dumps({**manifest, "arrays": entries})
    metadata = {
        "format": FORMAT,
        "version": str(version),
        "manifest": text,
        "manifest_sha256": _text_digest(text),
    }
    with atomic_file(path) as file:
        write_safetensors(file, arrays, metadata)


@inputs.unnoted()
def layer_in(path: str | os.PathLike[str], fingerprint: str) -> Checkpoint | None:
    """The layer that a file must keep when it takes a state of the node with this fingerprint.

    It is None if the file has no layer, and an error if the layer is another node's.
    """
    has_layer = False
    if os.path.isfile(path := writable_path(path)):
        with suppress(UsageError, CheckpointError, ValueError, AttributeError):
            if is_checkpoint(path):
                file = SafetensorsSource(path)
                # Weights are kept even if the manifest is damaged or newer; reading then raises.
                has_layer = not all(name.startswith("state.") for name in file.names)
                has_layer |= _manifest(file.metadata, path).get("application") is not None
    if not has_layer:
        return None
    saved = read_checkpoint(path)
    with suppress(SpecError):
        # The recir that wrote the file may have computed fingerprints in another way.
        if fingerprint in (
            saved.fingerprint,
            language.fingerprint(with_fault_state(language.build(saved.node))),
        ):
            return saved
    raise CheckpointError(
        f"{path} holds the layer of another node, whose weights a state would replace; "
        "save the state under another name"
    )


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    if reader_for(path) is not SafetensorsSource:
        return False
    return SafetensorsSource(path).metadata.get("format") == FORMAT


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads and verifies the whole file, through one handle, so a save may replace it meanwhile."""
    if reader_for(path) is not SafetensorsSource:
        if os.path.getsize(expanded(path)) < _SHORTEST_SIGNATURE:
            raise CheckpointError(f"{path} is empty or cut off")
        raise CheckpointError(f"{path} is not a recir checkpoint: it is no safetensors file")
    try:
        with open(expanded(path), "rb") as file:
            header = read_header(file)
            manifest = _manifest(header.metadata, path)
            return _verified(file, header.entries, manifest, int(header.metadata["version"]))
    except OSError as error:
        raise unreadable(path, error) from error
    except DamageError as damage:
        raise CheckpointError(f"{path} is {damage}") from damage
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is corrupted: {error}") from error


def _manifest(metadata: dict[str, str], path: str | os.PathLike[str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(
            f"{path} is not a recir checkpoint: its metadata lacks the format tag {FORMAT!r} "
            f"(a file of plain weights goes to {worded('`bind`', '--weights')})"
        )
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > VERSION:
        raise CheckpointError(
            f"{path} is a version {version} checkpoint, from a newer recir; "
            f"this one reads up to version {VERSION}"
        )
    if version not in ("1", "2"):
        raise ValueError(f"its version is {version!r}")
    text = metadata.get("manifest", "")
    if _text_digest(text) != metadata.get("manifest_sha256"):
        raise ValueError("its metadata does not match its checksum")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("its manifest nests too deeply") from None


def _verified(
    file: IO[bytes], stored: dict[str, Entry], manifest: dict[str, Any], version: int
) -> Checkpoint:
    entries = manifest.pop("arrays")
    if strays := sorted(entries.keys() ^ stored.keys()):
        raise ValueError(f"its arrays and its metadata disagree about {strays[0]!r}")
    groups: dict[str, dict[str, Any]] = {"weight": {}, "state": {}}
    narrow: dict[tuple[str, tuple[int, ...], str], dict[str, np.ndarray]] = {}
    for key, entry in entries.items():
        shape, held = entry["shape"], list(stored[key].shape)
        # Version 1 has only whole arrays of floats.
        is_state = version > 1 and entry["kind"] == "state"
        is_plane = version > 1 and "type" in entry and not is_state
        is_trimmed = is_state and all(map(operator.le, held, shape)) and len(held) == len(shape)
        fits = held == shape or (is_trimmed and math.prod(shape) <= _MOST_ELEMENTS)
        types = (_DTYPES[manifest["dtype"]], *["I64"] * is_state)
        if not is_plane and not (fits and stored[key].type in types):
            raise ValueError(f"array {key!r} does not have the type and shape that were saved")
        array = read_array(file, stored[key])
        if _array_digest(array) != entry["sha256"]:
            raise ValueError(f"array {key!r} does not match its checksum")
        if is_plane:
            planes = narrow.setdefault((entry["name"], tuple(shape), entry["type"]), {})
            planes[key.partition(".")[0]] = array
            continue
        groups[entry["kind"]][entry["name"]] = untrimmed(array, tuple(shape))
    for (name, shape, stored_type), planes in narrow.items():
        groups["weight"][name] = of_planes(shape, stored_type, planes)
    return Checkpoint(**manifest, weights=groups["weight"], state=groups["state"])


def _array_digest(array: np.ndarray) -> str:
    stored = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
    return hashlib.sha256(stored.data).hexdigest()


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
