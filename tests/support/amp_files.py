"""Random amp files, each with its output as PyTorch computes it offline in float64.

A signal is `[channels, samples]`, and has been constant before its start. A model draws its weights
as it runs, in the order of its file, unless it has some.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

FILMS = ["conv_pre", "conv_post", "input_mixin_pre", "input_mixin_post", "activation_pre"]
FILMS = [f"{place}_film" for place in (*FILMS, "activation_post", "layer1x1_post", "head1x1_post")]


class Draws:
    def __init__(self, rng, given=None):
        self.rng, self.given, self.flat = rng, given, []

    def __call__(self, *shape, low=-0.6, high=0.6):
        if self.given is None:
            values = self.rng.uniform(low, high, shape).astype(np.float32)
        else:
            values = np.float32(self.given[len(self.flat) :][: math.prod(shape)]).reshape(shape)
        self.flat += values.ravel().tolist()
        return torch.tensor(values, dtype=torch.float64)

    def conv(self, inputs, size, bias=True, groups=1, taps=1, dilation=1):
        weight, added = self(size, inputs // groups, taps), self(size) if bias else None
        padding = (taps - 1) * dilation, 0
        return lambda x: F.conv1d(
            F.pad(x, padding, "replicate"), weight, added, 1, 0, dilation, groups
        )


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
    elif "condition_dsp" in config:
        config["condition_dsp"], condition = nam(*config["condition_dsp"], x, rng)
        x = _wavenet(config, x, draws, condition)
    else:
        x = _ARCHITECTURES[architecture](config, x, draws)
    file = {"version": "0.7.0", "architecture": architecture, "config": config}
    return file | {"weights": draws.flat, "sample_rate": 48000} | members, x


def played(file, x):
    """The output of a file of either kind, which may not have a member that is null."""
    if "architecture" not in file:
        for layer in file["layers"]:
            x = _keras_layer(layer, x)
        return x
    architecture, config = file["architecture"], file["config"]
    draws = Draws(None, file.get("weights", []))
    if architecture == "SlimmableContainer":
        larger = [each for each in config["submodels"] if each["max_value"] > 1]
        x = played([*larger, config["submodels"][-1]][0]["model"], x)
    elif architecture == "Sequential":
        for part in config["models"]:
            x = played(part, x)
    elif "condition_dsp" in config:
        x = _wavenet(config, x, draws, played(config["condition_dsp"], x))
    else:
        x = _ARCHITECTURES[architecture](config, x, draws)
    assert len(draws.flat) == len(draws.given)
    return x


def _wavenet(config, x, draws, condition=None):
    head, condition = 0, x if condition is None else condition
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
    back, skip = layer.get("layer1x1", {"active": True}), layer.get("head1x1")
    skip = skip and skip["active"] and skip
    back = back["active"] and draws.conv(size, len(x), True, back.get("groups", 1))
    sizes = len(x), width, len(condition), width, width, size, len(x), skip and skip["out_channels"]
    skip = skip and draws.conv(size, skip["out_channels"], True, skip.get("groups", 1))

    def film(key, channels):
        if (given := layer.get(key, False)) is False or not given.get("active", True):
            return lambda value: value
        count = channels * (1 + given.get("shift", True))
        both = draws.conv(len(condition), count, True, given.get("groups", 1))(condition)
        return lambda value: value * both[:channels] + (both[channels:] if count > channels else 0)

    films = list(map(film, FILMS, sizes))
    mixed = films[4](films[1](conv(films[0](x))) + films[3](mixin(films[2](condition))))
    z = activation(layer["activation"])(mixed[:size])
    if mode != "none":
        secondary = "gating_mode" in layer and layer.get("secondary_activation")
        gate = activation(secondary or "Sigmoid")(mixed[size:])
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
            x = _normalised(x, draws(low=0.01), *tensors)
        x = activation(config["activation"])(x)
    return draws.conv(size, config.get("out_channels", 1))(x)


def _linear(config, x, draws):
    size, taps = config.get("out_channels", 1), config["receptive_field"]
    responses = draws(*((1, 1) if size == len(x) else (size, len(x))), taps).flip(-1)
    bias = draws(len(responses)) if config["bias"] else None
    padded = F.pad(x, (taps - 1, 0), "replicate")
    if size == len(x):
        return F.conv1d(padded[:, None], responses, bias)[:, 0]
    return F.conv1d(padded, responses, bias)


_ARCHITECTURES = {"WaveNet": _wavenet, "LSTM": _lstm, "ConvNet": _convnet, "Linear": _linear}
_KERAS_ACTIVATIONS = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "relu": F.relu, "elu": F.elu}
_KERAS_ACTIVATIONS |= {"softmax": lambda x: x.softmax(0), "": lambda x: x, "linear": lambda x: x}


def _keras_layer(layer, x):
    """RTNeural's layers start from zeros. A 2-D signal holds each feature's filters in turn."""
    kind, tensors = layer["type"], [torch.tensor(w).double() for w in layer.get("weights", [])]
    number = {
        key: value[-1] if isinstance(value, list) and value else value
        for key, value in layer.items()
    }
    if kind in ("gru", "lstm"):
        return _keras_recurrence(kind, *tensors, x)
    if kind == "prelu":
        x = torch.where(x > 0, x, x * tensors[0].reshape(-1, 1))
    elif kind.startswith("batchnorm"):
        *affine, mean, variance = (each.repeat(len(x) // len(each)) for each in tensors)
        x = _normalised(x, layer["epsilon"], mean, variance, *affine)
    elif kind == "conv2d":
        (taps, span, width, _), stride = tensors[0].shape, number["strides"]
        planes = x.reshape(-1, width, x.shape[1]).permute(1, 2, 0)
        features = planes.shape[2]
        more = max((features - 1) // stride * stride + span - features, 0) * (
            layer["padding"] == "same"
        )
        padded = F.pad(planes, (more // 2, more - more // 2, (taps - 1) * number["dilation"], 0))
        steps = {"stride": (1, stride), "dilation": (number["dilation"], 1)}
        x = F.conv2d(padded, tensors[0].permute(3, 2, 0, 1), *tensors[1:], **steps)
        x = x.permute(2, 0, 1).flatten(0, 1)
    elif kind != "activation":
        kernel = (tensors[0] if kind == "conv1d" else tensors[0][None]).permute(2, 1, 0)
        steps = {"dilation": number.get("dilation", 1), "groups": layer.get("groups", 1)}
        padded = F.pad(x, ((kernel.shape[2] - 1) * steps["dilation"], 0))
        x = F.conv1d(padded, kernel, *tensors[1:], **steps)
    return _KERAS_ACTIVATIONS[layer.get("activation", "")](x)


def _normalised(x, epsilon, mean, variance, gain=1, shift=0):
    return ((x.T - mean) / (variance + epsilon).sqrt() * gain + shift).T


def _keras_recurrence(kind, kernel, recurrent, bias, x):
    module = getattr(torch.nn, kind.upper())(len(x), len(recurrent)).double().requires_grad_(False)
    tensors = [kernel.T, recurrent.T, *(bias if kind == "gru" else (bias, 0 * bias))]
    if kind == "gru":  # Keras has z before r
        tensors = [torch.cat([each.chunk(3)[n] for n in (1, 0, 2)]) for each in tensors]
    module.load_state_dict(dict(zip(module.state_dict(), tensors, strict=True)))
    return module(x.T)[0].T


def keras_file(name, seed=0):
    """One of `KERAS_MODELS`, with random weights."""
    rng, (inputs, *layers) = np.random.default_rng(seed), KERAS_MODELS[name]
    made = [
        {"type": kind, "activation": "", "shape": [None, None, *shape], **members}
        | {
            "weights": [
                rng.uniform(-0.6 * ("norm" not in kind), 0.6, size).tolist() for size in sizes
            ]
        }
        for kind, shape, sizes, members in layers
    ]
    return {"in_shape": [None, None, *inputs], "layers": made}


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


_CONV2D = {"kernel_size_time": 2, "kernel_size_feature": 4, "dilation": 3, "strides": 2}
_CONV2D |= {"num_filters_in": 2, "num_features_in": 7, "num_filters_out": 3, "activation": "relu"}
# The shape of the input, and each layer's type, shape, shapes of weights and other members.
KERAS_MODELS = {
    "recurrent": [
        [2],
        ("gru", [4], [(2, 12), (4, 12), (2, 12)], {"activation": "tanh"}),
        ("lstm", [3], [(4, 12), (3, 12), 12], {"activation": "tanh"}),
        ("dense", [2], [(3, 2), 2], {"activation": "sigmoid"}),
    ],
    "convolutions": [
        [4],
        ("conv1d", [4], [(3, 2, 4), 4], {"kernel_size": [3], "dilation": [2], "groups": 2}),
        ("activation", [4], [], {"activation": "elu"}),
        ("batchnorm", [4], [4] * 4, {"epsilon": 0.1}),
        ("prelu", [4], [(1, 4)], {}),
        ("dense", [4], [(4, 4)], {"activation": "softmax"}),
    ],
    **{
        padding: [
            [7, 2],
            ("conv2d", [n, 3], [(2, 4, 2, 3), 3], _CONV2D | {"padding": padding}),
            (
                "batchnorm2d",
                [n, 3],
                [3, 3],
                {"epsilon": 1, "num_filters_in": 3, "num_features_in": n},
            ),
        ]
        for padding, n in (("valid", 2), ("same", 4))
    },
}


def capture(model, seed=0, samples=40, silence=200):
    """A file, a signal, and the output for it after some silence, both `[samples, channels]`."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (samples, model[1].get("in_channels", 1))).astype(np.float32)
    file, y = nam(*model, F.pad(torch.tensor(x.T).double(), (silence, 0)), rng)
    return file, x, y[:, silence:].T.numpy()
