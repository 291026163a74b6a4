"""One model's tensors in several files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TypeVar

from recir.errors import UsageError
from recir.formats.source import TensorSource, unreadable
from recir.formats.stored import Shape, StoredTensor
from recir.frontends.language.decoding import decoded

Source = TypeVar("Source", bound=TensorSource)

_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})(?:\..*)?)")
_LONGEST_INDEX = 10**8
_MOST_SHARDS = 10**4


class ShardedSource(TensorSource):
    def __init__(self, label: str, shards: Iterable[TensorSource], gap: str | None = None) -> None:
        self.label, self.gap = label, gap
        self._holders = {name: shard for shard in shards for name in shard.names}

    @property
    def names(self) -> Collection[str]:
        return self._holders.keys()

    def shape(self, name: str) -> Shape:
        return self._holders[name].shape(name)

    def stored(self, name: str) -> StoredTensor:
        return self._holders[name].stored(name)


def numbered_shards(
    path: str, open_file: Callable[[str], Source]
) -> tuple[list[Source], str | None]:
    """A file and, if it is named like `model-00002-of-00003.gguf`, the others of its set, in order.

    A shard is of use alone, so the first that will not open is returned as a gap, in words.
    Files that repeat a name, as pieces of a sequence do, are no set.
    """
    given = open_file(path)
    folder, name = os.path.split(path)
    match = _NUMBERED.fullmatch(name)
    if match is None or not int(match[2]) <= int(match[4]) <= _MOST_SHARDS:
        return [given], None
    shards, gap = [], None
    siblings = [f"{match[1]}{n:0{len(match[2])}}{match[3]}" for n in range(int(match[4]) + 1)]
    # Some sets count from 0, and end at the number in their name or just before it.
    from_zero, to_last = (os.path.exists(os.path.join(folder, siblings[n])) for n in (0, -1))
    siblings = siblings[1:] if not from_zero else siblings if to_last else siblings[:-1]
    for sibling in siblings:
        try:
            shards.append(given if sibling == name else open_file(os.path.join(folder, sibling)))
        except UsageError as error:
            gap = gap or f"{path} is one of {len(siblings)} shards, and {error}"
    holders: dict[str, Source] = {}
    for shard in shards:
        for tensor in shard.names:
            if (other := holders.setdefault(tensor, shard)) is not shard:
                return [given], f"tensor {tensor!r} is in both {other.label} and {shard.label}"
    return shards, gap


def indexed_shards(path: str, open_file: Callable[[str], TensorSource]) -> ShardedSource | None:
    """The tensors of an index such as `model.safetensors.index.json`; None if it is no index."""
    try:
        with open(path, "rb") as file:
            text = file.read(_LONGEST_INDEX) if b"{" in file.peek() else b""
        files = json.loads(decoded(text))["weight_map"]
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        if path.endswith(".index.json"):
            raise UsageError(f"{path} is not JSON with a weight_map: {error}") from error
        return None
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise UsageError(f"the weight_map of {path} must map tensor names to file names")
    shards = {}
    for name in dict.fromkeys(files.values()):
        if not _is_inside(name):
            raise UsageError(f"{path} lists the shard {name!r}, which is outside its folder")
        try:
            shards[name] = open_file(os.path.join(os.path.dirname(path), name))
        except UsageError as error:
            raise UsageError(f"{path} lists the shard {name!r}, but {error}") from error
    source = ShardedSource(path, shards.values())
    for tensor, name in files.items():
        if tensor not in shards[name].names:
            raise UsageError(f"{path} puts tensor {tensor!r} in {name}, which lacks it")
        source._holders[tensor] = shards[name]  # if several have it, this copy counts
    return source


def weights_in(folder: str) -> str:
    """The index, the file or the first shard that stands for the model in a folder."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise unreadable(folder, error) from error
    if (named := _named_in_config(folder)) is not None:
        return os.path.join(folder, named)
    # The order in which transformers looks, and then whatever single model is there.
    for usual in ("model.safetensors", "model.safetensors.index.json"):
        if usual in names:
            return os.path.join(folder, usual)
    for suffix in (".safetensors.index.json", ".safetensors", ".gguf", ".npz"):
        files = [name for name in names if name.lower().endswith(suffix)]
        sets = {m.group(1, 3) if (m := _NUMBERED.fullmatch(name)) else name for name in files}
        if len(sets) > 1:
            raise UsageError(f"{folder} holds several models; name one of {', '.join(files[:8])}")
        if files:
            return os.path.join(folder, files[0])
    pickles = [name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]
    hint = f"; {pickles[0]} may be a pickle, which is never loaded" if pickles else ""
    raise UsageError(f"{folder} is a folder with no .safetensors, .gguf or .npz file{hint}")


def _named_in_config(folder: str) -> str | None:
    """The weight file that a config.json of transformers names in place of the usual one."""
    config = Path(folder, "config.json")
    try:
        name = json.loads(decoded(config.read_bytes()))["transformers_weights"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    if name is None or (isinstance(name, str) and _is_inside(name)):
        return name
    raise UsageError(f"transformers_weights in {config} must name a file in its folder")


def _is_inside(name: str) -> bool:
    return bool(Path(name).parts) and not Path(name).anchor and ".." not in Path(name).parts
