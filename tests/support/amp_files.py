"""Random amp files, each with its output as PyTorch computes it offline in float64.

A signal is `[channels, samples]`. A model draws its weights as it runs, in the order of its file.
"""

import numpy as np
import torch
import torch.nn.functional as F

FILMS = ["conv_pre", "conv_post", "input_mixin_pre", "input_mixin_post", "activation_pre"]
FILMS = [f"{place}_film" for place in (*FILMS, "activation_post", "layer1x1_post", "head1x1_post")]


class Draws:
    def __init__(self, rng):
        self.rng, self.flat = rng, []

    def __call__(self, *shape, low=-0.6, high=0.6):
        values = self.rng.uniform(low, high, shape).astype(np.float32)
        self.flat += values.ravel().tolist()
        return torch.tensor(values, dtype=torch.float64)

    def conv(self, inputs, size, bias=True, groups=1, taps=1, dilation=1):
        weight, added = self(size, inputs // groups, taps), self(size) if bias else None
        padding = (taps - 1) * dilation, 0
        return lambda x: F.conv1d(F.pad(x, padding), weight, added, 1, 0, dilation, groups)


def activation(given):
    given = {"type": given} if isinstance(given, str) else given
    slopes = given.get("negative_slopes", [given.get("negative_slope", 0.01)])
    low, high = given.get("min_val", -1), given.get("max_val", 1)

    def leaky_hard_tanh(x):
        below, above = given.get("min_slope", 0.01), given.get("max_slope", 0.01)
        return x.clamp(low, high) + below * (x - low).clamp(max=0) + above * (x - high).clamp(min=0)

    def leaky(x):
        return F.prelu(x[None], torch.tensor(slopes, dtype=x.dtype))[0]

    others = {"LeakyHardtanh": leaky_hard_tanh, "PReLU": leaky, "LeakyReLU": leaky}
    return others.get(given["type"]) or getattr(torch.nn, given["type"])()


def nam(architecture, config, x, rng, **members):
    """The file and its output. In `config`, a nested model is an architecture and its config."""
    draws, config = Draws(rng), dict(config)
    if architecture == "Sequential":
        parts, config["models"] = config["models"], []
        for part in parts:
            file, x = nam(*part, x, rng)
            config["models"].append(file)
    elif architecture == "WaveNet":
        condition = x
        if "condition_dsp" in config:
            config["condition_dsp"], condition = nam(*config["condition_dsp"], x, rng)
        x = _wavenet(config, x, condition, draws)
    else:
        x = {"LSTM": _lstm, "ConvNet": _convnet, "Linear": _linear}[architecture](config, x, draws)
    file = {"version": "0.7.0", "architecture": architecture, "config": config}
    return file | {"weights": draws.flat, "sample_rate": 48000} | members, x


def _wavenet(config, x, condition, draws):
    head = 0
    for array in config["layers"]:
        x = draws.conv(len(x), array["channels"], False)(x)
        for number in range(len(array["dilations"])):
            layer = {k: v[number] if isinstance(v, list) else v for k, v in array.items()}
            x, skip = _layer(layer, x, condition, draws)
            head = head + skip
        last = array.get("head") or {"out_channels": array["head_size"], "bias": array["head_bias"]}
        shape = last["bias"], 1, last.get("kernel_size", 1), last.get("head_dilation", 1)
        head = draws.conv(len(head), last["out_channels"], *shape)(head)
    convs, last, size = [], config.get("head") or {"kernel_sizes": []}, len(head)
    for number, taps in enumerate(last["kernel_sizes"], 1):
        out = last["out_channels" if number == len(last["kernel_sizes"]) else "channels"]
        convs, size = [*convs, draws.conv(size, out, taps=taps)], out
    head = head * draws()
    for conv in convs:
        head = conv(activation(last["activation"])(head))
    return head


def _layer(layer, x, condition, draws):
    mode = layer.get("gating_mode", "gated" if layer.get("gated") else "none")
    size = layer.get("bottleneck", len(x))
    width = size * (1 if mode == "none" else 2)
    taps = layer.get("kernel_size") or layer["kernel_sizes"]
    conv = draws.conv(len(x), width, True, layer.get("groups_input", 1), taps, layer["dilations"])
    mixin = draws.conv(len(condition), width, False, layer.get("groups_input_mixin", 1))
    back, skip = layer.get("layer1x1", {"active": True, "groups": 1}), layer.get("head1x1")
    back = back["active"] and draws.conv(size, len(x), True, back["groups"])
    sizes = len(x), width, len(condition), width, width, size, len(x), skip and skip["out_channels"]
    skip = skip and draws.conv(size, skip["out_channels"], True, skip["groups"])

    def film(key, channels):
        if key not in layer:
            return lambda value: value
        count = channels * (1 + layer[key]["shift"])
        both = draws.conv(len(condition), count, True, layer[key]["groups"])(condition)
        return lambda value: value * both[:channels] + (both[channels:] if count > channels else 0)

    films = list(map(film, FILMS, sizes))
    mixed = films[4](films[1](conv(films[0](x))) + films[3](mixin(films[2](condition))))
    z = activation(layer["activation"])(mixed[:size])
    if mode != "none":
        gate = activation(layer.get("secondary_activation", "Sigmoid"))(mixed[size:])
        z = z * gate if mode == "gated" else torch.lerp(mixed[:size], z, gate)
    z = films[5](z)
    return x + films[6](back(z)) if back else x, films[7](skip(z)) if skip else z


def _lstm(config, x, draws):
    size = config["hidden_size"]
    for _ in range(config["num_layers"]):
        weight, bias = draws(4 * size, len(x) + size), draws(4 * size)
        module = torch.nn.LSTM(len(x), size).double().requires_grad_(False)
        tensors = weight[:, : len(x)], weight[:, len(x) :], bias, 0 * bias
        module.load_state_dict(dict(zip(module.state_dict(), tensors, strict=True)))
        x = module(x.T, (draws(1, size), draws(1, size)))[0].T
    return draws.conv(size, config.get("out_channels", 1))(x)


def _convnet(config, x, draws):
    size, has_norm = config["channels"], config["batchnorm"]
    for dilation in config["dilations"]:
        x = draws.conv(len(x), size, not has_norm, config.get("groups", 1), 2, dilation)(x)
        if has_norm:
            tensors = draws(size), draws(size, low=0.1), draws(size), draws(size)
            x = F.batch_norm(x[None], *tensors, eps=draws(low=0.01).item())[0]
        x = activation(config["activation"])(x)
    return draws.conv(size, config.get("out_channels", 1))(x)


def _linear(config, x, draws):
    size, taps = config.get("out_channels", 1), config["receptive_field"]
    responses = draws(*((1, 1) if size == len(x) else (size, len(x))), taps).flip(-1)
    bias = draws(len(responses)) if config["bias"] else None
    padded = F.pad(x, (taps - 1, 0))
    if size == len(x):
        return F.conv1d(padded[:, None], responses, bias)[:, 0]
    return F.conv1d(padded, responses, bias)


def array(channels, inputs=1, **members):
    usual = {"input_size": inputs, "condition_size": 1, "channels": channels, "dilations": [1, 3]}
    usual |= {"activation": "SiLU"} | ({} if "kernel_sizes" in members else {"kernel_size": 3})
    return usual | ({} if "head" in members else {"head_size": 1, "head_bias": True}) | members


def wavenet(*arrays, **members):
    return "WaveNet", {"layers": list(arrays), "head": None, "head_scale": 0.02, **members}


LSTM = "LSTM", {"input_size": 1, "hidden_size": 3, "num_layers": 2}
_CONVNET = {"channels": 4, "dilations": [1, 2], "batchnorm": True, "activation": "Hardtanh"}
_FILMS = {
    key: {"active": True, "shift": n % 3 > 0, "groups": 1 + n % 2} for n, key in enumerate(FILMS)
}
_LEAKY = {"type": "LeakyHardtanh", "min_val": -0.1, "max_val": 0.2, "max_slope": 0.3}
MODELS = {
    "two arrays": wavenet(
        array(3, head_size=2, head_bias=False, activation="Tanh"), array(2, 3, gated=True)
    ),
    "every layer option": wavenet(
        array(
            4,
            condition_size=2,
            bottleneck=2,
            dilations=[1, 2, 5],
            kernel_sizes=[2, 1, 3],
            activation=[{"type": "PReLU", "negative_slopes": [0.1, 0.4]}, _LEAKY, "Softsign"],
            gating_mode=["blended", "gated", "none"],
            secondary_activation=["Hardswish", {"type": "LeakyReLU", "negative_slope": 0.2}, None],
            groups_input=2,
            groups_input_mixin=2,
            layer1x1={"active": True, "groups": 2},
            head1x1={"active": True, "out_channels": 6, "groups": 2},
            head={"out_channels": 1, "kernel_size": 3, "bias": True},
            **_FILMS,
        ),
        condition_dsp=wavenet(array(2, head_size=2)),
    ),
    "heads": wavenet(
        array(
            2,
            layer1x1={"active": False, "groups": 1},
            head={"out_channels": 3, "kernel_size": 2, "bias": False, "head_dilation": 4},
        ),
        head={"channels": 2, "out_channels": 1, "kernel_sizes": [1, 3], "activation": "PReLU"},
    ),
    "stereo": wavenet(array(2, 2, condition_size=2, head_size=2), in_channels=2),
    "lstm": LSTM,
    "conditioned by an lstm": wavenet(array(2), condition_dsp=LSTM),
    "convnet": ("ConvNet", _CONVNET),
    "grouped convnet": (
        "ConvNet",
        _CONVNET | {"batchnorm": False, "groups": 2, "in_channels": 2, "out_channels": 3},
    ),
    "linear": ("Linear", {"receptive_field": 9, "bias": True}),
    "sequence": (
        "Sequential",
        {
            "models": [
                wavenet(array(2, activation="ReLU")),
                ("LSTM", LSTM[1] | {"num_layers": 1}),
                ("Linear", {"receptive_field": 4, "bias": True, "out_channels": 2}),
                (
                    "Linear",
                    {"receptive_field": 3, "bias": True, "in_channels": 2, "out_channels": 2},
                ),
                ("Linear", {"receptive_field": 1, "bias": False, "in_channels": 2}),
            ]
        },
    ),
}


def capture(model, seed=0, samples=40, silence=200):
    """A file, a signal, and the output for it after some silence, both `[samples, channels]`."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (samples, model[1].get("in_channels", 1))).astype(np.float32)
    file, y = nam(*model, F.pad(torch.tensor(x.T).double(), (silence, 0)), rng)
    return file, x, y[:, silence:].T.numpy()
