import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, cli, saved

import recir

torch = pytest.importorskip("torch")

import mutate_amps  # noqa: E402
from amp_files import KERAS_MODELS, LSTM, MODELS, array, capture, keras_file, played, wavenet  # noqa: E402


def load(file, **options):
    return recir.amp.load(file, backend="reference", **options)


def assert_gives(layer, x, expected):
    np.testing.assert_allclose(layer.run(layer.init(), x), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_starts_warmed_up_and_gives_its_offline_output(name):
    file, x, expected = capture(MODELS[name])
    assert np.ptp(expected, axis=0).min() > 1e-4
    assert_gives(load(file), x, expected)


@pytest.mark.parametrize("name", ["heads", "lstm", "convnet"])
def test_a_second_capture_binds_to_the_first_ones_node(name):
    first, (file, x, expected) = load(capture(MODELS[name])[0]), capture(MODELS[name], seed=1)
    second = load(file)
    assert first.recurrence.node == second.recurrence.node
    assert_gives(first.recurrence.bind(second.weights), x, expected)


def test_a_wavenet_is_at_rest_whatever_weights_are_bound():
    layer = load(capture(MODELS["two arrays"])[0])
    other = layer.recurrence.bind({name: 1.5 * each for name, each in layer.weights.items()})
    rows = other.run(other.init(), np.zeros(50))
    assert rows[0] and (rows == rows[0]).all()


def test_the_tensors_are_the_files_numbers_in_order():
    file = capture(MODELS["two arrays"])[0]
    layer = load(file)
    tensors = [layer.weights[weight.tensor].ravel() for weight in layer.recurrence.weights]
    assert np.concatenate(tensors).tolist() == file["weights"]


def test_tanh_is_near_and_keeps_a_nan():
    file = {"in_shape": [1], "layers": [{"type": "activation", "activation": "tanh", "shape": [1]}]}
    layer, x = recir.amp.load(file), np.float32([*np.linspace(-12, 12, 100001), np.inf, np.nan])
    np.testing.assert_allclose(layer.run(layer.init(), x)[:, 0], np.tanh(x, dtype=float), 0, 3.3e-7)


def test_an_old_file_has_the_film_after_layer1x1_only_where_it_blends():
    film = {"active": True, "shift": False, "groups": 1}
    file, x, _ = capture(
        wavenet(array(1, layer1x1_post_film=film, kernel_size=1, dilations=[1, 1]))
    )
    neutral = copy.deepcopy(file)
    neutral["weights"][6:8] = 0, 1  # the first layer's FiLM
    old, plain, new = load(file | {"version": "0.6.0"}), load(neutral), load(file)
    assert_gives(old, x, expected := plain.run(plain.init(), x))
    assert np.abs(new.run(new.init(), x) - expected).max() > 1e-4


@pytest.mark.parametrize(("slim", "chosen"), [(0, 0), (0.49, 0), (0.5, 1), (1, 1)])
def test_slim_picks_a_containers_model(slim, chosen):
    captures = [capture(MODELS[name]) for name in ("linear", "convnet")]
    models = [{"max_value": top, "model": c[0]} for top, c in zip((0.5, 1), captures, strict=True)]
    file = {"version": "0.7.0", "architecture": "SlimmableContainer", "weights": []}
    assert_gives(load(file | {"config": {"submodels": models}}, slim=slim), *captures[chosen][1:])


def test_a_slimmed_wavenet_is_the_first_channels_of_the_full_one():
    def model(first, second, **members):
        return wavenet(array(first, head_size=second, **members), array(second, first, **members))

    small, x, expected = capture(model(2, 2))
    file = capture(model(4, 4, slimmable={"method": "slice_channels_uniform"}), seed=1)[0]
    full = {name: tensor.copy() for name, tensor in load(file).weights.items()}
    for name, tensor in load(small).weights.items():
        full[name][tuple(map(slice, tensor.shape))] = tensor
    file["weights"] = np.concatenate([each.ravel() for each in full.values()]).tolist()
    assert_gives(load(file, slim=0.3), x, expected)


@pytest.mark.parametrize("name", KERAS_MODELS)
def test_rtneurals_layers_start_from_zeros(name):
    torch.manual_seed(0)
    file, x = keras_file(name), torch.randn(30, math.prod(KERAS_MODELS[name][0]))
    assert_gives(load(file), x, played(file, x.T.double()).T)


def test_damaged_files():
    assert {mutate_amps.outcome(seed) for seed in range(40)} >= {"ran", "UsageError"}


@pytest.mark.parametrize(
    ("place", "value", "text"),
    [
        ("architecture", "CatLSTM", 'architecture is "CatLSTM", which is unknown'),
        ("version", "0.4.0", "recir reads 0.5 to 0.7"),
        ("gain", 2, 'the model has the unknown key "gain"'),
        ("sample_rate", 48, "sample_rate must be a sample rate"),
        ("config.layers.0.dilation", [1], r'layers\[0\] has the unknown key "dilation"; did you'),
        ("config.layers.1.activation", "GELU", 'activation is "GELU"'),
        ("config.layers.1.activation", {"type": "Tanh", "alpha": 1}, 'unknown key "alpha"'),
        ("config.layers.1.activation", {"type": "Hardtanh", "max_val": 2}, "max_val is not 1"),
        ("config.layers.0.groups_input", 2, "is 2, which must divide 3 and 3"),
        ("config.layers.0.dilations", [1, 0], r"dilations\[1\] must be a whole number from 1"),
        ("config.layers.0.head1x1_post_film", {}, "the convolution before it is not"),
        ("config.layers.1.input_size", 2, "is 2, but what comes in has a size of 3"),
        ("config.layers.1.channels", None, 'has no "channels"'),
        ("weights", [0] * 5, "has 5 numbers.*run out at layers.0.0.conv.weight"),
        ("weights", [0] * 999, "has 999 numbers, and the configuration needs 1"),
        ("weights.3", math.nan, "not a finite float32"),
        ("weights.3", "1", "numbers alone"),
    ],
)
def test_a_refusal_names_the_place(place, value, text):
    file = owner = copy.deepcopy(capture(MODELS["two arrays"])[0])
    *path, last = (int(key) if key.isdigit() else key for key in place.split("."))
    for key in path:
        owner = owner[key]
    owner[last] = value
    with pytest.raises(recir.UsageError, match=text):
        load(file)


@pytest.mark.parametrize(
    ("layer", "members", "text"),
    [
        ({"type": "unknown"}, {}, 'type is "unknown"'),
        ({"strides": 2}, {}, 'unknown key "strides"'),
        ({"activation": "gelu"}, {}, 'activation is "gelu"'),
        ({"weights": [[[1, 2]]]}, {}, r"has the shape \[1, 2\], where \[1, 1\] is needed"),
        ({}, {"in_skip": 1}, 'unknown key "in_skip"'),
    ],
)
def test_rtneural_refusals(layer, members, text):
    dense = {"type": "dense", "shape": [None, 1], "weights": [[[2]]]}
    with pytest.raises(recir.UsageError, match=text):
        load({"in_shape": [None, 1], "layers": [dense | layer], **members})


def test_the_commands_take_an_amp_and_keep_its_rate(tmp_path, monkeypatch):
    soundfile = pytest.importorskip("soundfile")
    monkeypatch.chdir(tmp_path)
    file, x, expected = capture(LSTM)
    saved("amp.nam", file)
    assert cli("check", "amp.nam").code == cli("import", "amp.nam").code == 0
    for name in ("amp.nam", "amp.recir.safetensors"):
        soundfile.write("dry.wav", x, 48000, "FLOAT")
        assert cli("run", name, "--inputs", "dry.wav", "-o", "wet.wav", *REFERENCE).code == 0
        np.testing.assert_allclose(soundfile.read("wet.wav")[0], expected[:, 0], atol=2e-6)
        soundfile.write("dry.wav", x, 44100)
        assert "set up for 48000 Hz" in cli("run", name, "--inputs", "dry.wav", *REFERENCE).err
    Path("empty.nam").write_text(json.dumps({}))
    assert "empty.nam is no amp model" in cli("explain", "empty.nam").err


def test_warming_up_leaves_nothing_in_the_cache_if_that_is_off(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIR_CACHE_DIR", str(tmp_path / "cache"))
    file = capture(("LSTM", LSTM[1] | {"hidden_size": 1, "num_layers": 1}))[0]
    path = saved(tmp_path / "amp.nam", file)
    assert cli("run", path, "--tokens", 1, "--no-cache", *REFERENCE).code == 0
    assert not (tmp_path / "cache").exists()


def test_a_slimmable_array_may_list_its_sizes():
    def channels(slim, **options):
        slimmable = {"method": "slice_channels_uniform", "kwargs": options}
        layer = load(capture(wavenet(array(4, slimmable=slimmable)))[0], slim=slim)
        return len(layer.weights["layers.0.rechannel.weight"])

    assert [channels(0.3), channels(0.3, allowed_channels=[3, 4])] == [2, 3]
    with pytest.raises(recir.UsageError, match="must ascend"):
        channels(1, allowed_channels=[2, 3])
