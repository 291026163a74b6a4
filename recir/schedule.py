"""Every choice that the compiler makes for speed. None of them changes a bit of a result."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recir.errors import UsageError
from recir.formats.atomic import atomic_file
from recir.frontends.language import parse_json, read_json

_FORMAT = "recir-schedule"
_VERSION = 1

_NUMBERS = {
    "vector_width": (1, 2, 4, 8, 16),
    "registers": range(1, 9),
    "unroll": range(1, 17),
    "jam": range(1, 9),
    "time_block": range(1, 257),
}
_SWITCHES = ("fuse", "inline", "in_place", "alternate", "tile_time", "batch_lanes")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A field that is None is left to the compiler's rule for the node and the CPU."""

    lane: str | None = None  # the index that fills the vectors, wherever it is free
    vector_width: int | None = None  # float32 lanes in one register
    registers: int | None = None  # registers in one vector
    unroll: int | None = None  # loops up to this size are written out
    jam: int | None = None  # tokens or streams that share each load of a weight
    time_block: int | None = None  # tokens that `run` takes at once
    fuse: bool | None = None  # whether assignments share loops
    inline: bool | None = None  # whether large, cheap lets are recomputed rather than stored
    in_place: bool | None = None  # whether updates overwrite the state where that is safe
    alternate: bool | None = None  # whether every other token walks large tensors backwards
    tile_time: bool | None = None  # whether `run` takes a block of tokens on a part of the state
    batch_lanes: bool | None = None  # whether a batch fills the vectors with its streams
    node: str | None = None  # the fingerprint of the only node that it is meant for

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value is None:
                continue
            if name in _NUMBERS:
                allowed = _NUMBERS[name]
                if type(value) is not int or value not in allowed:
                    span = isinstance(allowed, range)
                    choices = f"from 1 to {allowed[-1]}" if span else f"in {allowed}"
                    raise UsageError(f"a schedule's {name} is an integer {choices}, not {value!r}")
            elif not isinstance(value, bool if name in _SWITCHES else str):
                kind = "true or false" if name in _SWITCHES else "a string"
                raise UsageError(f"a schedule's {name} is {kind}, not {value!r}")

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": _VERSION, **self._choices()}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Schedule:
        if not isinstance(text, str | bytes | bytearray):
            raise UsageError(f"expected JSON text, not {type(text).__name__}")
        return cls._from_members(parse_json(text))

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_file(path) as file:
            file.write(f"{self.to_json()}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Schedule:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"expected the path of a file, not {type(path).__name__}")
        return cls._from_members(read_json(Path(path)))

    @classmethod
    def _from_members(cls, members: Any) -> Schedule:
        if not isinstance(members, dict) or members.get("format") != _FORMAT:
            raise UsageError(f'this is not a schedule: it lacks "format": "{_FORMAT}"')
        version = members.get("version")
        if type(version) is not int:
            raise UsageError(f"a schedule's version is an integer, such as 1, not {version!r}")
        if version != _VERSION:
            raise UsageError(
                f"the schedule has format version {version!r}, and this recir reads version "
                f"{_VERSION}; a newer file needs a newer recir"
            )
        known = {field.name for field in dataclasses.fields(cls)}
        for key in members:
            if key not in {*known, "format", "version"} and not key.startswith("_"):
                raise UsageError(f"a schedule has no field {key!r}")
        return cls(**{key: value for key, value in members.items() if key in known})

    def _choices(self) -> dict[str, Any]:
        return {name: v for name, v in dataclasses.asdict(self).items() if v is not None}

    def __repr__(self) -> str:
        return f"Schedule({', '.join(f'{k}={v!r}' for k, v in self._choices().items())})"
