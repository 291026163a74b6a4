"""The weight file and the input files of a command."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

from recir.errors import UsageError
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

    def shapes(self, node: dict[str, Any]) -> dict[str, Shape]:
        """The shapes at hand, by the names of a node that is not yet checked."""
        found = {
            value: source.shape(name)
            for value, (source, name) in self._matched(listed_names(node, "in")).items()
        }
        if self.weights is not None:
            stored = stored_names(listed_names(node, "weights"), self.application, **self.naming)
            held = self.weights.names
            found |= {name: self.weights.shape(s) for name, s in stored.items() if s in held}
        return found

    def read_inputs(self, values: Sequence[str]) -> list[np.ndarray]:
        matched = self._matched(values)
        if missing := [value for value in values if value not in matched]:
            raise UsageError(
                f"--inputs lacks {', '.join(map(repr, missing))}; "
                f"it has {', '.join(map(repr, list(self._inputs)[:12])) or 'no arrays'}"
            )
        return [source.read(name) for source, name in map(matched.__getitem__, values)]

    def _matched(self, values: Sequence[str]) -> dict[str, tuple[TensorSource, str]]:
        if len(set(values)) == len(self._inputs) == 1:  # nothing to mix up
            return dict(zip(values, self._inputs.values(), strict=False))
        return {value: self._inputs[value] for value in values if value in self._inputs}

    def _add_inputs(self, argument: str) -> None:
        value, equals, path = argument.partition("=")
        if not equals or os.path.exists(argument):
            source = open_tensors(argument)
            names = {name: name for name in source.names}
        else:
            source = open_tensors(path)
            if len(source.names) != 1 and value not in source.names:
                raise UsageError(f"{path} must hold one array, or one called {value!r}")
            names = {value: value if value in source.names else next(iter(source.names))}
        for value, name in names.items():
            if value in self._inputs:
                raise UsageError(f"--inputs gives {value!r} twice")
            self._inputs[value] = source, name
