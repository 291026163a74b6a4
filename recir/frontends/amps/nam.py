"""The architectures of Neural Amp Modeler's engine."""

from __future__ import annotations

import re

from recir.frontends.amps.activations import activated
from recir.frontends.amps.flat_weights import FlatWeights
from recir.frontends.amps.network import Network, Signal
from recir.frontends.amps.recurrent import lstm
from recir.frontends.amps.settings import Settings
from recir.frontends.amps.wavenet import wavenet
from recir.ir import Subscript

_VERSIONS = re.compile(r"0\.([567])\.\d+\S*")
_NORM = "mean", "variance", "weight", "bias"
_ARCHITECTURES = ("ConvNet", "Linear", "LSTM", "Sequential", "SlimmableContainer", "WaveNet")


def read(model: Settings, slim: float) -> Network:
    network = Network(warms_up=True)
    network.output(_model(network, model, None, "", slim))
    return network


def _model(network: Network, model: Settings, x: Signal | None, prefix: str, slim: float) -> Signal:
    """The first model that is read declares the input."""
    kind = model["architecture"].choice(_ARCHITECTURES)
    model.only("version", "architecture", "config", "weights", "sample_rate", "metadata", "notes")
    if not (version := _VERSIONS.fullmatch(str(model["version"].value))):
        raise model["version"].fault(f"is {model['version'].value!r:.40}; recir reads 0.5 to 0.7")
    if rate := model.get("sample_rate", None).rate():
        if network.rate not in (None, rate):
            raise model["sample_rate"].fault(f"is {rate}, but another part has {network.rate} Hz")
        network.rate = rate
    config, flat = (
        model["config"],
        FlatWeights(network, model.get("weights", []), prefix, int(version[1])),
    )
    if kind == "SlimmableContainer":
        x = _model(network, _submodel(config, slim), x, prefix, slim)
    elif kind == "Sequential":
        for number, part in enumerate(config.only("models")["models"].items()):
            x = _model(network, part, x, f"{prefix}models.{number}.", slim)
    else:
        usual = config.get("input_size", 1).value if kind == "LSTM" else 1
        channels = config.get("in_channels", usual)
        x = x or network.input(channels.size())
        channels.expect(x.size, "what comes in has a size of")
        if kind != "WaveNet":
            x = {"ConvNet": _convnet, "Linear": _linear, "LSTM": _lstm}[kind](flat, config, x)
        elif "condition_dsp" in config:
            condition = _model(network, config["condition_dsp"], x, f"{prefix}condition.", 1)
            x = wavenet(flat, config, x, condition, slim)
        else:
            x = wavenet(flat, config, x, x, slim)
    flat.finish()
    assert x is not None
    return x


def _submodel(config: Settings, slim: float) -> Settings:
    entries = [e.only("max_value", "model") for e in config.only("submodels")["submodels"].items()]
    for entry in entries:
        entry["max_value"].numbers(())
    return next((e for e in entries if slim < e["max_value"].value), entries[-1])["model"]


def _lstm(flat: FlatWeights, config: Settings, x: Signal) -> Signal:
    config.only("input_size", "hidden_size", "num_layers", "in_channels", "out_channels")
    config["input_size"].expect(x.size, "in_channels is")
    size, count = config["hidden_size"].size(), config["num_layers"].size()
    for name in (f"{flat.prefix}layers.{number}" for number in range(count)):
        shapes = {
            "weight": (4 * size, x.size + size),
            "bias": (4 * size,),
            "h": (size,),
            "c": (size,),
        }
        tensors = {key: flat.take(f"{name}.{key}", *shape) for key, shape in shapes.items()}
        x = lstm(flat.network, name, x, tensors)
    return flat.conv(f"{flat.prefix}head", x, config.get("out_channels", 1).size())


def _convnet(flat: FlatWeights, config: Settings, x: Signal) -> Signal:
    keys = "channels", "dilations", "batchnorm", "activation", "groups"
    config.only(*keys, "in_channels", "out_channels")
    size, has_norm = config["channels"].size(), config["batchnorm"].flag()
    for number, dilation in enumerate(config["dilations"].items()):
        name, groups = f"{flat.prefix}blocks.{number}", config.get("groups", 1)
        x = flat.conv(f"{name}.conv", x, size, not has_norm, groups, 2, dilation.size())
        if has_norm:
            shapes: dict[str, tuple[int, ...]] = dict.fromkeys(_NORM, (size,))
            shapes["epsilon"] = ()
            tensors = {
                key: flat.take(f"{name}.norm.{key}", *shape) for key, shape in shapes.items()
            }
            x = flat.network.normalised(f"{name}.norm", x, tensors)
        x = activated(flat.network, f"{name}.activation", config["activation"], x)
    return flat.conv(f"{flat.prefix}head", x, config.get("out_channels", 1).size())


def _linear(flat: FlatWeights, config: Settings, x: Signal) -> Signal:
    """Impulse responses. Equal numbers of channels share one, and otherwise each has its own."""
    config.only("receptive_field", "bias", "in_channels", "out_channels", "implementation")
    taps, size = config["receptive_field"].size(), config.get("out_channels", 1).size()
    if size != x.size and min(size, x.size) > 1:
        raise config.fault(f"maps {x.size} channels to {size}; one side must have 1, or both alike")
    count, width = (1, 1) if size == x.size else (size, x.size)
    network, names = flat.network, [flat.prefix + key for key in ("weight", "bias")]
    kernel, bias = network.weight(names[0], flat.take(names[0], count, width, taps)), None
    if config["bias"].flag():
        bias = network.slopes(names[1], flat.take(names[1], count))
    return network.conv(
        f"{flat.prefix}filtered",
        x,
        lambda c, j, tap: kernel(Subscript(c).modulo(count), j, tap.times(-1).plus(taps - 1)),
        (size, width, taps),
        bias,
    )
