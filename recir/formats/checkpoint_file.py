"""The checkpoint format: safetensors, with a tag, a version and a checksummed manifest."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recir.errors import CheckpointError
from recir.formats.atomic import atomic_file
from recir.formats.paths import expanded
from recir.formats.safetensors_file import SafetensorsSource, damage_of, write_safetensors
from recir.formats.tensors import reader_for

FORMAT = "recir.checkpoint"
VERSION = 1

_DTYPES = {"float32": "F32", "float64": "F64"}
_SHORTEST_SIGNATURE = 9


@dataclass(frozen=True)
class Checkpoint:
    node: dict[str, Any]
    fingerprint: str
    flush_subnormals: bool
    dtype: str
    application: int | None = None  # None in a file without a layer
    batch: int | None = None
    weights: dict[str, np.ndarray] = field(default_factory=dict)  # in their declared shapes
    bound_shapes: dict[str, list[int]] = field(default_factory=dict)
    state: dict[str, np.ndarray] = field(default_factory=dict)


def write_checkpoint(path: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    manifest = dict(vars(checkpoint))
    arrays, entries = {}, {}
    for kind, group in (("weight", manifest.pop("weights")), ("state", manifest.pop("state"))):
        for name, array in group.items():
            arrays[f"{kind}.{name}"] = array
            entries[f"{kind}.{name}"] = {
                "kind": kind,
                "name": name,
                "node": checkpoint.fingerprint,
                "shape": array.shape,
                "sha256": _array_digest(array),
            }
    text = json.dumps({**manifest, "arrays": entries})
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "manifest": text,
        "manifest_sha256": _text_digest(text),
    }
    with atomic_file(path) as file:
        write_safetensors(file, arrays, metadata)


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    if reader_for(path) is not SafetensorsSource:
        return False
    return SafetensorsSource(path).metadata.get("format") == FORMAT


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads and verifies the whole file, through one handle, so a save may replace it meanwhile."""
    from safetensors import SafetensorError, safe_open

    if reader_for(path) is not SafetensorsSource:
        if os.path.getsize(expanded(path)) < _SHORTEST_SIGNATURE:
            raise CheckpointError(f"{path} is empty or cut off")
        raise CheckpointError(f"{path} is not a recir checkpoint: it is no safetensors file")
    try:
        with safe_open(expanded(path), framework="numpy") as file:
            return _verified(file, _manifest(file.metadata() or {}, path))
    except SafetensorError as error:
        raise CheckpointError(f"{path} is {damage_of(expanded(path), error)}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is corrupted: {error}") from error


def _manifest(metadata: dict[str, str], path: str | os.PathLike[str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(
            f"{path} is not a recir checkpoint: its metadata lacks the format tag {FORMAT!r} "
            "(a file of plain weights goes to `bind`)"
        )
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > VERSION:
        raise CheckpointError(
            f"{path} is a version {version} checkpoint, from a newer recir; "
            f"this one reads version {VERSION}"
        )
    if version != str(VERSION):
        raise ValueError(f"its version is {version!r}")
    text = metadata.get("manifest", "")
    if _text_digest(text) != metadata.get("manifest_sha256"):
        raise ValueError("its metadata does not match its checksum")
    return json.loads(text)


def _verified(file: Any, manifest: dict[str, Any]) -> Checkpoint:
    entries = manifest.pop("arrays")
    if strays := sorted(entries.keys() ^ set(file.keys())):
        raise ValueError(f"its arrays and its metadata disagree about {strays[0]!r}")
    groups: dict[str, dict[str, np.ndarray]] = {"weight": {}, "state": {}}
    for key, entry in entries.items():
        stored = file.get_slice(key)
        if (stored.get_dtype(), stored.get_shape()) != (_DTYPES[manifest["dtype"]], entry["shape"]):
            raise ValueError(f"array {key!r} does not have the type and shape that were saved")
        array = file.get_tensor(key)
        if _array_digest(array) != entry["sha256"]:
            raise ValueError(f"array {key!r} does not match its checksum")
        groups[entry["kind"]][entry["name"]] = array
    return Checkpoint(**manifest, weights=groups["weight"], state=groups["state"])


def _array_digest(array: np.ndarray) -> str:
    stored = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
    return hashlib.sha256(stored.data).hexdigest()


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
