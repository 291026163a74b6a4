"""The weight file and the input files of a command."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from recir.errors import UsageError
from recir.formats.audio import ENCODINGS, AudioSource, is_audio
from recir.formats.paths import expanded
from recir.formats.source import TensorSource
from recir.formats.stored import Shape
from recir.formats.tensors import open_tensors, stored_names
from recir.frontend import listed_names


class Files:
    def __init__(self, args: Namespace) -> None:
        self.weights = None if args.weights is None else open_tensors(args.weights)
        self.naming = {"prefix": args.prefix, "rename": dict(args.rename)}
        self.application: int = args.application
        self._inputs: dict[str, tuple[TensorSource, str]] = {}
        self.has_inputs = bool(getattr(args, "inputs", None))
        for argument in args.inputs if self.has_inputs else ():
            self._add_inputs(argument)
        self.frame: int = getattr(args, "frame", 1)
        if len({source.rate for source in self.recordings}) > 1:
            rates = ", ".join(f"{source.label} has {source.rate} Hz" for source in self.recordings)
            raise UsageError(f"the inputs must have one sample rate, but {rates}")

    @property
    def recordings(self) -> list[AudioSource]:
        return [source for source, _ in self._inputs.values() if isinstance(source, AudioSource)]

    @property
    def rate(self) -> int | None:
        return next((source.rate for source in self.recordings), None)

    def shapes(self, node: dict[str, Any], split_channels: bool = False) -> dict[str, Shape]:
        """The shapes at hand, by the names of a node that is not yet checked."""
        found = {}
        for value, (source, name) in self._matched(listed_names(node, "in")).items():
            shape = source.shape(name)
            if isinstance(source, AudioSource):
                shape = -(-shape[0] // self.frame), self.frame * (1 if split_channels else shape[1])
            found[value] = (*shape, 1) if len(shape) == 1 else shape  # a signal, and not one token
        return found | self.weight_shapes(node)

    def weight_shapes(self, node: dict[str, Any]) -> dict[str, Shape]:
        if self.weights is None:
            return {}
        stored = stored_names(listed_names(node, "weights"), self.application, **self.naming)
        return {n: self.weights.shape(s) for n, s in stored.items() if s in self.weights.names}

    def inputs(self, values: Sequence[str]) -> list[tuple[TensorSource, str]]:
        matched = self._matched(values)
        if missing := [value for value in values if value not in matched]:
            raise UsageError(
                f"--inputs lacks {', '.join(map(repr, missing))}; "
                f"it has {', '.join(map(repr, list(self._inputs)[:12])) or 'no arrays'}"
            )
        return [matched[value] for value in values]

    def _matched(self, values: Sequence[str]) -> dict[str, tuple[TensorSource, str]]:
        if len(set(values)) == len(self._inputs) == 1:  # nothing to mix up
            return dict(zip(values, self._inputs.values(), strict=False))
        return {value: self._inputs[value] for value in values if value in self._inputs}

    def _add_inputs(self, argument: str) -> None:
        value, equals, path = argument.partition("=")
        if not equals or os.path.exists(expanded(argument)):
            source = _open_input(argument)
            names = {name: name for name in source.names}
        else:
            source = _open_input(path)
            if len(source.names) != 1 and value not in source.names:
                raise UsageError(f"{path} must hold one array, or one called {value!r}")
            names = {value: value if value in source.names else next(iter(source.names))}
        for value, name in names.items():
            if value in self._inputs:
                raise UsageError(f"--inputs gives {value!r} twice")
            self._inputs[value] = source, name


def _open_input(path: str) -> TensorSource:
    if is_audio(expanded(path)):
        return AudioSource(path)
    if path.lower().endswith((".mp3", ".ogg", ".opus", ".m4a", ".aif", ".aiff", *ENCODINGS)):
        raise UsageError(f"{path} is neither WAV nor FLAC, the two audio formats that recir reads")
    return open_tensors(path)
