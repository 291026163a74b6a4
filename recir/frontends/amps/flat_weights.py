"""Cuts the flat list of a .nam file's weights into tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from recir.frontends.amps.network import Network, Signal
from recir.frontends.amps.settings import Settings


class FlatWeights:
    """Layers take their tensors from it in turn. Their names start with `prefix`."""

    def __init__(self, network: Network, weights: Settings, prefix: str, version: int) -> None:
        self.network, self.prefix, self._given, self._taken = network, prefix, weights, 0
        self.version = version  # the minor one of the file
        self._numbers = weights.numbers()
        if self._numbers.ndim != 1:
            raise weights.fault("must be one list of numbers")

    def take(self, name: str, *shape: int) -> np.ndarray:
        start, self._taken = self._taken, self._taken + math.prod(shape)
        if self._taken > self._numbers.size:
            raise self._given.fault(
                f"has {self._numbers.size:,} numbers, and the configuration needs more: "
                f"they run out at {name}"
            )
        return self._numbers[start : self._taken].reshape(shape)

    def finish(self) -> None:
        if self._taken < self._numbers.size:
            raise self._given.fault(
                f"has {self._numbers.size:,} numbers, and the configuration needs {self._taken:,}"
            )

    def groups(self, given: Settings | None, *sizes: int) -> int:
        return given.divisor(*sizes) if given else 1

    def conv_of(
        self,
        name: str,
        inputs: int,
        size: int,
        has_bias: bool = True,
        groups: Settings | None = None,
        taps: int = 1,
        dilation: int = 1,
    ) -> Callable[[Signal], Signal]:
        """Takes a convolution's tensors now, for a signal that may come later."""
        weight = self.take(
            f"{name}.weight", size, inputs // self.groups(groups, inputs, size), taps
        )
        bias = self.take(f"{name}.bias", size) if has_bias else None
        return self.network.conv_of(name, weight, bias, dilation)

    def conv(self, name: str, x: Signal, *shape: Any, **named: Any) -> Signal:
        return self.conv_of(name, x.size, *shape, **named)(x)
