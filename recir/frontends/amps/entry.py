"""Opens an amp's file as a layer."""

from __future__ import annotations

import os
from numbers import Real
from typing import Any

import numpy as np

from recir import ir
from recir.api.entry import compile
from recir.api.layer import Layer
from recir.errors import UsageError
from recir.formats import warm_up
from recir.frontends import language
from recir.frontends.amps import nam, rtneural
from recir.frontends.amps.network import Network
from recir.frontends.amps.settings import Settings


def load(path: Any, *, slim: float = 1.0, **options: Any) -> Layer:
    """A layer that runs a `.nam` file or RTNeural's JSON, a sample a token.

    `slim`, from 0 to 1, picks the size of a slimmable model. `options` are those of
    `recir.compile`.
    """
    if isinstance(slim, bool) or not isinstance(slim, Real) or not 0 <= float(slim) <= 1:
        raise UsageError(f"slim must be a number from 0 to 1, not {slim!r}")
    raw = language.read_json(path)
    is_file = isinstance(path, os.PathLike) or (isinstance(path, str) and os.path.isfile(path))
    title = os.fspath(path) if is_file else "the model"
    node, weights = lower(raw, title, float(slim), options.get("cache", True))
    return compile(node, **options).bind(weights)


def is_amp(raw: Any) -> bool:
    """Whether parsed JSON is meant as an amp, and not as a node or a document."""
    keys = raw.keys() if isinstance(raw, dict) else set()
    return bool(keys & {"architecture", "in_shape"}) and not keys & {"readout", "ir_version"}


def lower(
    raw: Any, title: str, slim: float = 1.0, cache: bool = True
) -> tuple[ir.Node, dict[str, np.ndarray]]:
    """The node and its weights. `title` names the file in messages."""
    if not is_amp(raw):
        raise UsageError(
            f'{title} is no amp model: a .nam file has an "architecture", '
            'and one of RTNeural has an "in_shape" and "layers"'
        )
    settings = Settings(raw, title)
    network = nam.read(settings, slim) if "architecture" in raw else rtneural.read(settings)
    node = network.node()
    return node, network.weights | _warmed_up(network, node, cache)


def _warmed_up(network: Network, node: ir.Node, cache: bool) -> dict[str, np.ndarray]:
    """The starts of the recurrent layers, after the half second of silence that the engine plays.

    No formula of the weights gives those. The compiled kernel does, so that the bits are the same
    whatever options the layer gets.
    """
    if not network.starts:
        return {}
    layer = compile(node, cache=cache).bind(network.weights)
    state, (width,) = layer.init(), layer.recurrence.input_widths
    layer.run(state, np.zeros((network.silence, width), np.float32))
    reached = state.to_dict()
    return {warm_up.PREFIX + tensor: reached[name] for name, tensor in network.starts.items()}
