"""The weight file and the input files of a command."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

from recir.api.arguments import unknown_name
from recir.cli import tables
from recir.errors import MissingExtraError, UsageError
from recir.formats.arrays import as_float32
from recir.formats.audio import AudioSource, NotAudioError
from recir.formats.csv_file import Table, is_table_name
from recir.formats.paths import expanded
from recir.formats.source import TensorSource
from recir.formats.stored import Shape
from recir.formats.tensors import fill, open_tensors, reader_for, stored_names
from recir.frontends.language import listed_names
from recir.ir import Input


class Files:
    def __init__(self, args: Namespace) -> None:
        self.weights = None if args.weights is None else open_tensors(args.weights)
        self.naming: dict[str, Any] = {"prefix": args.prefix, "rename": dict(args.rename)}
        self.application: int = args.application
        self._inputs: dict[str, tuple[TensorSource, str]] = {}
        self.has_inputs = bool(args.inputs)
        for argument in args.inputs:
            self._add_inputs(argument, args)
        self._with_columns = [value for value, _ in args.columns if value]
        self._check_table_options(args)
        self.frame: int | None = args.frame
        self.hop: int | None = args.hop
        if self.hop is not None and not self.recordings:
            raise UsageError("--hop needs audio for --inputs")
        self._held: dict[str, np.ndarray] = {}
        for value, numbers in args.hold:
            if value in self._held or value in self._inputs:
                raise UsageError(f"--hold gives {value!r}, which is given already")
            self._held[value] = as_float32(numbers, f"--hold {value}").ravel()
        if len({source.rate for source in self.recordings}) > 1:
            rates = ", ".join(f"{source.label} has {source.rate} Hz" for source in self.recordings)
            raise UsageError(f"the inputs must have one sample rate, but {rates}")

    @property
    def recordings(self) -> list[AudioSource]:
        return [source for source, _ in self._inputs.values() if isinstance(source, AudioSource)]

    @property
    def tables(self) -> list[Table]:
        sources = (source for source, _ in self._inputs.values())
        return list({s.table: None for s in sources if isinstance(s, tables.Columns)})

    @property
    def rate(self) -> int | None:
        return next((source.rate for source in self.recordings), None)

    def shapes(self, node: dict[str, Any], split_channels: bool = False) -> dict[str, Shape]:
        """The shapes of the given inputs and weights, by their names in an unchecked node."""
        values = listed_names(node, "in")
        found: dict[str, Shape] = {
            v: (1, len(row)) for v, row in self._held.items() if row[1:].size
        }
        if self.tables:
            self.inputs(values)  # asks for --columns, where the lack of them leaves a size open
        for value, (source, name) in self._matched(values).items():
            shape = source.shape(name)
            if isinstance(source, AudioSource):
                frame = self.frame or self.hop or 1
                shape = -(-shape[0] // frame), frame * (1 if split_channels else shape[1])
            found[value] = (*shape, 1) if len(shape) == 1 else shape  # a signal, and not one token
        return found | self.weight_shapes(node)

    def weight_shapes(self, node: dict[str, Any]) -> dict[str, Shape]:
        if self.weights is None:
            return {}
        stored = stored_names(listed_names(node, "weights"), self.application, **self.naming)
        return {n: self.weights.shape(s) for n, s in stored.items() if s in self.weights.names}

    def weight_shape(self, tensor: str) -> Shape | None:
        """The shape of one of a node's tensors, if the weight file has it."""
        name = self.naming["prefix"] + self.naming["rename"].get(tensor, tensor)
        name = fill(name, self.application)
        return self.weights.shape(name) if self.weights and name in self.weights.names else None

    def held(self, inputs: Sequence[Input]) -> dict[int, np.ndarray]:
        """The row of each input that `--hold` gives, by its position."""
        values = [tensor.value for tensor in inputs]
        for value in self._held:
            if value not in values:
                raise unknown_name(value, "an input of the node, for --hold", values)
        found = {}
        for place, tensor in enumerate(inputs):
            if (row := self._held.get(tensor.value)) is not None:
                if len(row) not in (1, tensor.numel):
                    raise UsageError(
                        f"--hold gives {len(row)} numbers for {tensor.value!r}, which takes "
                        f"{tensor.numel}"
                    )
                found[place] = np.broadcast_to(row, tensor.numel)
        return found

    def inputs(self, values: Sequence[str]) -> dict[int, tuple[TensorSource, str]]:
        """The source of each input that is not held, by its position."""
        for value in self._with_columns:
            if value not in values:
                raise unknown_name(value, "an input of the node, for --columns", values)
        matched = self._matched(values)
        if missing := [value for value in values if value not in (*matched, *self._held)]:
            if self.tables:
                name = "" if len(set(values)) == 1 else f"{missing[0]}="
                raise UsageError(
                    f"choose the columns of the input {missing[0]!r} with --columns "
                    f"{name}COLUMN,...; {'; '.join(map(tables.offer, self.tables))}"
                )
            raise UsageError(
                f"--inputs lacks {', '.join(map(repr, missing))}; "
                f"it has {', '.join(map(repr, list(self._inputs)[:12])) or 'no arrays'}"
            )
        return {place: matched[value] for place, value in enumerate(values) if value in matched}

    def _matched(self, values: Sequence[str]) -> dict[str, tuple[TensorSource, str]]:
        values = [value for value in values if value not in self._held]
        if len(set(values)) == len(self._inputs) == 1:  # nothing to mix up
            return dict(zip(values, self._inputs.values(), strict=False))
        return {value: self._inputs[value] for value in values if value in self._inputs}

    def _add_inputs(self, argument: str, args: Namespace) -> None:
        value: str | None
        value, equals, path = argument.partition("=")
        if not equals or os.path.exists(expanded(argument)):
            value, path = None, argument
        found: list[tuple[str, TensorSource, str]]
        if is_table_name(path):
            columns = tables.table_inputs(path, value, args)
            found = [(name, source, name) for source in columns for name in source.names]
        elif value is None:
            source = _open_input(path)
            found = [(name, source, name) for name in source.names]
        else:
            source = _open_input(path)
            if len(source.names) != 1 and value not in source.names:
                raise UsageError(f"{path} must hold one array, or one called {value!r}")
            found = [(value, source, value if value in source.names else next(iter(source.names)))]
        for value, source, name in found:
            if value in self._inputs:
                raise UsageError(f"--inputs gives {value!r} twice")
            self._inputs[value] = source, name

    def _check_table_options(self, args: Namespace) -> None:
        if not self.tables and (args.columns or args.decimal or args.allow_missing):
            raise UsageError(
                "--columns, --decimal and --allow-missing need a .csv or .tsv file for --inputs"
            )
        for value in self._with_columns:
            if not isinstance(self._inputs.get(value, [None])[0], tables.Columns):
                raise UsageError(f"--columns is given for {value!r}, which no table feeds")


def _open_input(path: str) -> TensorSource:
    if os.path.isdir(expanded(path)) or reader_for(path) is not None:
        return open_tensors(path)
    try:
        return AudioSource(path)
    except (NotAudioError, MissingExtraError) as no_audio:
        try:
            return open_tensors(path)  # an index of shards, or a file that it can name
        except UsageError as error:
            why = (
                no_audio if isinstance(no_audio, MissingExtraError) else "libsndfile cannot open it"
            )
            raise UsageError(
                f"{error}; a table's name must end in .csv or .tsv; as audio, {why}"
            ) from None
