"""Neural Amp Modeler's WaveNet, with its gates, FiLMs, groups, heads and slimmable channels."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from recir.frontends.amps.activations import activated
from recir.frontends.amps.flat_weights import FlatWeights
from recir.frontends.amps.network import Network, Signal
from recir.frontends.amps.settings import Settings

_FILMS = (
    *("conv_pre_film", "conv_post_film", "input_mixin_pre_film", "input_mixin_post_film"),
    *("activation_pre_film", "activation_post_film", "layer1x1_post_film", "head1x1_post_film"),
)
_KEYS = (
    *("input_size", "condition_size", "channels", "bottleneck", "dilations", "kernel_size"),
    *("kernel_sizes", "activation", "gated", "gating_mode", "secondary_activation", "head"),
    *("head_size", "head_bias", "groups_input", "groups_input_mixin", "layer1x1", "head1x1"),
    *("slimmable", *_FILMS),
)


class _Layer(NamedTuple):
    name: str
    taps: int
    dilation: int
    activation: Settings
    gating: str
    secondary: Settings


def wavenet(
    flat: FlatWeights, config: Settings, x: Signal, condition: Signal, slim: float
) -> Signal:
    config.only("layers", "head", "head_scale", "in_channels", "condition_dsp")
    arrays = [array.only(*_KEYS) for array in config["layers"].items()]
    channels = [_slim_channels(array, slim) for array in arrays]
    if channels != [array["channels"].size() for array in arrays]:
        flat, arrays = _SlimWeights(flat, config, x, condition), _slimmed(arrays, channels)
    network, head = flat.network, None
    for number, array in enumerate(arrays):
        x, head = _array(flat, f"{flat.prefix}layers.{number}", array, x, condition, head)
    assert head is not None
    # The scale comes before the last head, and its number after that head's.
    steps = _final_head(flat, config["head"], head.size) if "head" in config else []
    scale = network.weight(f"{flat.prefix}head_scale", flat.take(f"{flat.prefix}head_scale"))
    head = network.map(f"{flat.prefix}scaled", lambda value: scale() * value, head)
    return functools.reduce(lambda signal, step: step(signal), steps, head)


def _array(
    flat: FlatWeights,
    name: str,
    array: Settings,
    x: Signal,
    condition: Signal,
    skips: Signal | None,
) -> tuple[Signal, Signal]:
    """The input of the next array, and what its head starts from."""
    array["input_size"].expect(x.size, "what comes in has a size of")
    array["condition_size"].expect(condition.size, "the condition has a size of")
    x = flat.conv(f"{name}.rechannel", x, array["channels"].size(), False)
    for layer in _layers(name, array):
        x, skip = _layer(flat, layer, array, x, condition)
        if skips is not None and skips.size != skip.size:
            raise array.fault(f"adds {skip.size} channels to a head that has {skips.size}")
        skips = (
            flat.network.map(f"{layer.name}.skips", operator.add, skips, skip) if skips else skip
        )
    assert skips is not None
    if "head" not in array:
        size, has_bias = array["head_size"].size(), array["head_bias"].flag()
        return x, flat.conv(f"{name}.head", skips, size, has_bias)
    head = array["head"].only("out_channels", "kernel_size", "bias", "head_dilation")
    size, taps = head["out_channels"].size(), head["kernel_size"].size()
    dilation = head.get("head_dilation", 1).size()
    return x, flat.conv(f"{name}.head", skips, size, head["bias"].flag(), None, taps, dilation)


def _layers(name: str, array: Settings) -> list[_Layer]:
    dilations = [each.size() for each in array["dilations"].items()]
    count = len(dilations)
    if "kernel_size" in array and "kernel_sizes" in array:
        raise array.fault('has both "kernel_size" and "kernel_sizes"')
    kernels = array["kernel_sizes"].items(count) if "kernel_sizes" in array else None
    taps = [each.size() for each in kernels or [array["kernel_size"]] * count]
    modes = array.get("gating_mode", "gated" if array.get("gated", False).flag() else "none")
    gatings = [mode.choice(("none", "gated", "blended")) for mode in modes.each(count)]
    secondary = array.get("secondary_activation", "Sigmoid")
    if "gating_mode" not in array:
        secondary = secondary.replaced("Sigmoid")
    names = [f"{name}.{number}" for number in range(count)]
    columns = taps, dilations, array["activation"].each(count), gatings, secondary.each(count)
    return list(map(_Layer, names, *columns))


def _layer(
    flat: FlatWeights, layer: _Layer, array: Settings, x: Signal, condition: Signal
) -> tuple[Signal, Signal]:
    """The input of the next layer, and what it adds to the head."""
    network, name, size = flat.network, layer.name, array.get("bottleneck", x.size).size()
    width = size if layer.gating == "none" else 2 * size
    residual = array.get("layer1x1", {"active": True}).only("active", "groups")
    skip = array.get("head1x1", {"active": False}).only("active", "out_channels", "groups")
    # The file has a layer's convolutions before its FiLMs, some of which they read.
    convs: dict[str, Callable[[Signal], Signal]] = {}
    groups = array.get("groups_input", 1), array.get("groups_input_mixin", 1)
    convs["conv"] = flat.conv_of(
        f"{name}.conv", x.size, width, True, groups[0], layer.taps, layer.dilation
    )
    convs["input_mixin"] = flat.conv_of(
        f"{name}.input_mixin", condition.size, width, False, groups[1]
    )
    sizes = [x.size, width, condition.size, width, width, size, 0, 0]
    if residual["active"].flag():
        sizes[6] = x.size
        convs["layer1x1"] = flat.conv_of(
            f"{name}.layer1x1", size, x.size, True, residual.get("groups", 1)
        )
    elif size != x.size:
        raise array["bottleneck"].fault("must equal the channels, since layer1x1 is not active")
    if skip["active"].flag():
        sizes[7] = skip["out_channels"].size()
        convs["head1x1"] = flat.conv_of(
            f"{name}.head1x1", size, sizes[7], True, skip.get("groups", 1)
        )
    films = {
        key: _film(flat, f"{name}.{key}", array.get(key, False), condition, channels)
        for key, channels in zip(_FILMS, sizes, strict=True)
    }
    # The engines for files before version 0.7 left this FiLM out of a layer that does not blend.
    if flat.version < 7 and layer.gating != "blended":
        films["layer1x1_post_film"] = lambda signal: signal

    def through(key: str, signal: Signal) -> Signal:
        signal = films[f"{key}_pre_film"](signal) if f"{key}_pre_film" in films else signal
        return films[f"{key}_post_film"](convs[key](signal))

    convs["activation"] = functools.partial(_gated, network, layer)
    mixed = through("conv", x), through("input_mixin", condition)
    z = through("activation", network.map(f"{name}.mixed", operator.add, *mixed))
    if "layer1x1" in convs:
        x = network.map(name, operator.add, x, through("layer1x1", z))
    return x, through("head1x1", z) if "head1x1" in convs else z


def _film(
    flat: FlatWeights, name: str, given: Settings, condition: Signal, size: int
) -> Callable[[Signal], Signal]:
    """Feature-wise linear modulation: the condition gives a scale, and perhaps a shift."""
    if (
        given.value is False
        or not given.only("active", "shift", "groups").get("active", True).flag()
    ):
        return lambda x: x
    if not size:
        raise given.fault("is active, but the convolution before it is not")
    count = 1 + given.get("shift", True).flag()
    both = flat.conv(name, condition, count * size, True, given.get("groups", 1))
    parts = [both.part(n * size, size) for n in range(count)]
    return lambda x: flat.network.map(
        f"{name}.out", lambda value, scale, *shift: sum(shift, value * scale), x, *parts
    )


def _gated(network: Network, layer: _Layer, z: Signal) -> Signal:
    name, size = layer.name, z.size // 2
    if layer.gating == "none":
        return activated(network, f"{name}.activation", layer.activation, z)
    first = z.part(0, size)
    value = activated(network, f"{name}.activation", layer.activation, first)
    gate = activated(network, f"{name}.secondary_activation", layer.secondary, z.part(size, size))
    if layer.gating == "gated":
        return network.map(f"{name}.gated", operator.mul, value, gate)
    return network.map(f"{name}.blended", lambda a, g, b: g * a + (1 - g) * b, value, gate, first)


def _final_head(flat: FlatWeights, head: Settings, inputs: int) -> list[Callable[[Signal], Signal]]:
    head.only("in_channels", "channels", "out_channels", "kernel_sizes", "activation")
    head.get("in_channels", inputs).expect(inputs, "the last array gives")
    kernels = head["kernel_sizes"].items()
    steps: list[Callable[[Signal], Signal]] = []
    for number, taps in enumerate(kernels):
        name = f"{flat.prefix}head.{number}"
        size = head["out_channels" if taps is kernels[-1] else "channels"].size()
        steps += (
            functools.partial(activated, flat.network, f"{name}.activation", head["activation"]),
            flat.conv_of(name, inputs, size, taps=taps.size()),
        )
        inputs = size
    return steps


def _slim_channels(array: Settings, slim: float) -> int:
    channels, given = array["channels"].size(), array.get("slimmable", {}).only("method", "kwargs")
    if not given.get("method", "").value:
        return channels
    given["method"].choice(["slice_channels_uniform"])
    allowed: Sequence[int] = range(1, channels + 1)
    if "allowed_channels" in (options := given.get("kwargs", {})):
        listed = options["allowed_channels"]
        allowed = [each.size() for each in listed.items()]
        if allowed != sorted(set(allowed)) or allowed[-1] != channels:
            raise listed.fault(f"must ascend, and end with the array's {channels} channels")
    return allowed[min(math.floor(slim * len(allowed)), len(allowed) - 1)]


def _slimmed(arrays: list[Settings], channels: list[int]) -> list[Settings]:
    found = []
    for number, (array, size) in enumerate(zip(arrays, channels, strict=True)):
        full = array["channels"].size()
        narrow = max(1, array.get("bottleneck", full).size() * size // full)
        members = array.value | {"channels": size, "bottleneck": narrow}
        if number:
            members["input_size"] = channels[number - 1]
        if number + 1 < len(arrays):
            members["head_size"] = channels[number + 1]
            if "head" in array:
                members["head"] = members["head"] | {"out_channels": channels[number + 1]}
        found.append(array.replaced(members))
    return found


class _SlimWeights(FlatWeights):
    """Gives the first rows and columns of each tensor of the full model."""

    def __init__(self, flat: FlatWeights, config: Settings, x: Signal, condition: Signal) -> None:
        self.network, self.prefix, full = flat.network, flat.prefix, Network(warms_up=True)
        self.version, flat.network = flat.version, full
        wavenet(flat, config, x, condition, 1)
        self._full = full.weights

    def take(self, name: str, *shape: int) -> np.ndarray:
        return np.asarray(self._full[name][tuple(map(slice, shape))])

    def groups(self, given: Settings | None, *sizes: int) -> int:
        if given and given.size() > 1:
            raise given.fault("is above 1, so the model cannot be slimmed")
        return 1
