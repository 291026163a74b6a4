"""The layers of RTNeural's JSON. Their weights are laid out as Keras holds them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from recir.frontends.amps.activations import leaky, rectified
from recir.frontends.amps.network import Network, Signal
from recir.frontends.amps.rational import tanh
from recir.frontends.amps.recurrent import gru, lstm
from recir.frontends.amps.settings import Settings
from recir.ir.functions import exp, sigmoid, where

_ACTIVATIONS = {
    "elu": lambda x: where(x, x, exp(x) - 1),
    "relu": rectified,
    "sigmoid": sigmoid,
    "tanh": tanh,
}
_FEATURES = "num_filters_in", "num_features_in"


def read(model: Settings) -> Network:
    model.only("in_shape", "layers", "sample_rate", "samplerate", "metadata")
    network = Network(warms_up=False)
    network.rate = model.get("sample_rate" if "sample_rate" in model else "samplerate", None).rate()
    x = network.input(_size(model["in_shape"]))
    for number, layer in enumerate(model["layers"].items()):
        name, kind = f"layers.{number}", layer["type"].choice(_LAYERS)
        make, keys = _LAYERS[kind]
        layer.only("type", "name", "activation", "shape", "weights", *keys)
        x = make(network, name, layer, x)
        if x.size != _size(layer["shape"]):
            raise layer["shape"].fault(f"is {layer['shape'].value}, but the layer gives {x.size}")
        if kind in ("gru", "lstm"):  # that is the activation inside it
            layer.get("activation", "").choice(["", "tanh"])
        else:
            x = _activated(network, f"{name}.activation", layer.get("activation", ""), x)
    network.output(x)
    return network


def _size(shape: Settings) -> int:
    """The last axis, or with four axes the features times the filters."""
    axes = shape.items()
    return math.prod(axis.size() for axis in axes[-2 if len(axes) == 4 else -1 :])


def _number(given: Settings) -> int:
    """Keras writes some sizes in a list."""
    return (given.items()[-1] if isinstance(given.value, list) else given).size()


def _activated(network: Network, name: str, given: Settings, x: Signal) -> Signal:
    kind = given.choice(["", "linear", *_ACTIVATIONS, "softmax"])
    if kind != "softmax":
        return network.map(name, _ACTIVATIONS[kind], x) if kind in _ACTIVATIONS else x
    largest = network.reduced(f"{name}.largest", x, "maxof")
    x = network.map(f"{name}.powers", lambda value, top: exp(value - top), x, largest)
    return network.map(name, operator.truediv, x, network.reduced(f"{name}.total", x, "sum"))


def _kernel_and_bias(layer: Settings, *shape: int) -> tuple[np.ndarray, np.ndarray | None]:
    tensors = layer["weights"].items()
    kernel, *bias = layer["weights"].items(min(2, len(tensors)))
    return kernel.numbers(shape), bias[0].numbers(shape[-1:]) if bias else None


def _dense(network: Network, name: str, layer: Settings, x: Signal) -> Signal:
    kernel, bias = _kernel_and_bias(layer, x.size, _size(layer["shape"]))
    return network.conv_of(name, kernel.T[:, :, None], bias)(x)


def _conv1d(network: Network, name: str, layer: Settings, x: Signal) -> Signal:
    size, taps = _size(layer["shape"]), _number(layer["kernel_size"])
    width = x.size // layer.get("groups", 1).divisor(x.size, size)
    kernel, bias = _kernel_and_bias(layer, taps, width, size)
    return network.conv_of(name, kernel.T, bias, _number(layer["dilation"]))(x)


def _conv2d(network: Network, name: str, layer: Settings, x: Signal) -> Signal:
    width, features, size, taps, span, dilation, stride = (
        _number(layer[key]) for key in _LAYERS["conv2d"][1][:-1]
    )
    if width * features != x.size:
        raise layer.fault(f"takes {features} x {width} values, but {x.size} come in")
    is_valid = layer["padding"].choice(["valid", "same"]) == "valid"
    count = (features - (span if is_valid else 1)) // stride + 1
    if count < 1:
        raise layer.fault(f"has a kernel of {span} features, but {features} come in")
    padding = 0 if is_valid else max(0, (count - 1) * stride + span - features) // 2
    kernel, bias = _kernel_and_bias(layer, taps, span, width, size)
    bias = np.zeros(size, np.float32) if bias is None else bias
    weight = kernel.transpose(3, 2, 0, 1)
    return network.conv2d(name, x, weight, bias, dilation, stride, padding, count)


def _recurrent(layer: Settings, x: Signal, gates: int) -> tuple[np.ndarray, Settings]:
    """One matrix for the input and the state, and the bias."""
    (kernel, recurrent, bias), size = layer["weights"].items(3), _size(layer["shape"])
    halves = kernel.numbers((x.size, gates * size)), recurrent.numbers((size, gates * size))
    return np.vstack(halves).T, bias


def _lstm(network: Network, name: str, layer: Settings, x: Signal) -> Signal:
    weight, bias = _recurrent(layer, x, 4)
    return lstm(network, name, x, {"weight": weight, "bias": bias.numbers((len(weight),))})


def _gru(network: Network, name: str, layer: Settings, x: Signal) -> Signal:
    weight, bias = _recurrent(layer, x, 3)
    return gru(network, name, x, weight, bias.numbers((2, len(weight))))


def _prelu(network: Network, name: str, layer: Settings, x: Signal) -> Signal:
    shapes = [(*lead, size) for lead in ((1,), ()) for size in (x.size, 1)]
    slopes = network.slopes(f"{name}.weight", layer["weights"].items(1)[0].numbers(*shapes))
    return network.let(name, x.size, lambda c, read: leaky(read(c), slopes(c)), x)


def _batchnorm(network: Network, name: str, layer: Settings, x: Signal) -> Signal:
    size = _number(layer.get("num_filters_in", x.size))
    if size * _number(layer.get("num_features_in", 1)) != x.size:
        raise layer.fault(f"has other filters and features than the {x.size} values that come in")
    keys = ["weight", "bias", "mean", "variance"][2 * (len(layer["weights"].items()) == 2) :]
    pairs = zip(keys, layer["weights"].items(len(keys)), strict=True)
    tensors = {key: given.numbers((size,)) for key, given in pairs}
    return network.normalised(name, x, tensors | {"epsilon": layer["epsilon"].numbers(())})


def _activation(network: Network, name: str, layer: Settings, x: Signal) -> Signal:
    layer.get("weights", []).items(0, least=0)
    return x


_CONV2D = "num_filters_out", "kernel_size_time", "kernel_size_feature", "dilation", "strides"
# What makes each type of layer, and the keys that it has beside the usual ones.
_LAYERS: dict[str, tuple[Callable[..., Signal], tuple[str, ...]]] = {
    "activation": (_activation, ()),
    "batchnorm": (_batchnorm, ("epsilon",)),
    "batchnorm2d": (_batchnorm, ("epsilon", *_FEATURES)),
    "conv1d": (_conv1d, ("kernel_size", "dilation", "groups")),
    "conv2d": (_conv2d, (*_FEATURES, *_CONV2D, "padding")),
    "dense": (_dense, ()),
    "gru": (_gru, ()),
    "lstm": (_lstm, ()),
    "prelu": (_prelu, ()),
    "time-distributed-dense": (_dense, ()),
}
