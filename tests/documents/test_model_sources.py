"""Hugging Face folders and llama.cpp's files, against the logits of transformers."""

import json
import shutil

import numpy as np
import pytest
from command_line import cli
from model_files import write_converted, write_model
from safetensors.numpy import load_file, save_file

import recir

IDS = [5, 0, 39, 17, 17, 2, 8, 30, 1]
SIZES = {"vocab_size": 40, "hidden_size": 32, "state_size": 4, "num_hidden_layers": 2}
HEADS = {"num_heads": 4, "head_dim": 16, "chunk_size": 4}
BIASES = {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3, "layer_norm_epsilon": 0.01}


def random_model(family, **settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**SIZES, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    for parameter in model.parameters():  # many start as ones or zeros
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def assert_gives_the_logits_of(theirs, path, tolerance=1e-4, backend="reference"):
    expected = theirs.float()(pytest.importorskip("torch").tensor([IDS])).logits[0].numpy()
    model = recir.load_model(path, backend=backend)
    np.testing.assert_allclose(model.run(model.init(), IDS), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mamba", {}),
        ("Mamba", {"conv_kernel": 1}),
        ("Mamba", {**BIASES, "tie_word_embeddings": False, "time_step_rank": 3, "expand": 3}),
        ("Mamba2", {**HEADS, "n_groups": 1, "tie_word_embeddings": True}),
        ("Mamba2", {**HEADS, **BIASES, "n_groups": 2, "time_step_limit": (0.01, 0.03)}),
    ],
)
def test_a_folder(tmp_path, family, settings):
    theirs = random_model(family, **settings)
    theirs.save_pretrained(tmp_path)
    assert_gives_the_logits_of(theirs, tmp_path)


def test_a_sharded_bfloat16_folder_by_any_of_its_files(tmp_path):
    theirs = random_model("Mamba2", **HEADS, n_groups=2).bfloat16()
    theirs.save_pretrained(tmp_path, max_shard_size="12KB")
    assert_gives_the_logits_of(theirs, tmp_path, backend="numba")
    shard = sorted(tmp_path.glob("model-*"))[1]
    for name in ("config.json", "model.safetensors.index.json", shard.name):
        assert_gives_the_logits_of(theirs, str(tmp_path / name))
    assert cli("check", tmp_path).out.endswith(": ok\n")
    shard.unlink()
    with pytest.raises(recir.UsageError, match=shard.name):
        recir.load_model(tmp_path)


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    theirs = random_model("Mamba")
    theirs.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("backbone.embeddings.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_gives_the_logits_of(theirs, tmp_path)


def test_a_folder_as_older_versions_saved_it(tmp_path):
    """A bare Infinity, no key that has its default, and no head."""
    theirs = random_model("Mamba2", **HEADS, n_groups=1, tie_word_embeddings=True)
    theirs.backbone.save_pretrained(tmp_path)
    config = {"model_type": "mamba2", "n_groups": 1, "tie_word_embeddings": True, **SIZES, **HEADS}
    (tmp_path / "config.json").write_text(json.dumps(config | {"time_step_limit": [0.0, np.inf]}))
    assert_gives_the_logits_of(theirs, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("Mamba", {}), ("FalconMamba", {"mixer_rms_eps": 1e-5}), ("Mamba2", {**HEADS, "n_groups": 2})],
)
def test_a_converted_gguf_file(tmp_path, family, settings):
    theirs = random_model(family, **settings)
    assert_gives_the_logits_of(theirs, write_converted(tmp_path / "m.gguf", theirs))


@pytest.mark.parametrize(
    ("edits", "unread"),
    [
        ({"num_hidden_layers": 1}, r"backbone\.layers\.1\."),
        ({"use_bias": False}, r"in_proj\.bias"),
        ({"use_conv_bias": False}, r"conv1d\.bias"),
    ],
)
def test_tensors_that_the_config_leaves_out_are_refused(tmp_path, edits, unread):
    random_model("Mamba", use_bias=True).save_pretrained(tmp_path)
    edit_config(tmp_path, **edits)
    with pytest.raises(recir.UsageError, match=unread):
        recir.load_model(tmp_path)


def edit_config(folder, **edits):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))


def test_the_config_may_name_the_weight_file(tmp_path):
    save_torch = pytest.importorskip("safetensors.torch").save_file
    theirs = random_model("Mamba", tie_word_embeddings=False)
    theirs.save_pretrained(tmp_path)
    theirs.lm_head.weight *= 2
    other_module = {"v_head.weight": theirs.lm_head.weight.clone()}
    save_torch(theirs.state_dict() | other_module, tmp_path / "tuned.safetensors")
    edit_config(tmp_path, transformers_weights="tuned.safetensors")
    assert_gives_the_logits_of(theirs, tmp_path)
    for name, words in [("absent.safetensors", "absent"), ("../tuned.safetensors", "its folder")]:
        edit_config(tmp_path, transformers_weights=name)
        with pytest.raises(recir.UsageError, match=words):
            recir.load_model(tmp_path)


def test_an_adapter_is_not_left_out(tmp_path):
    random_model("Mamba").save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(recir.LimitError, match="without that adapter"):
        recir.load_model(tmp_path)


@pytest.mark.parametrize(
    "extra", ["blk.0.ssm_in.scale", "blk.1.ssm_out.bias", "blk.2.ssm_d", "blk.0.ssm_norm.weight"]
)
def test_a_gguf_tensor_that_would_not_be_read_is_refused(tmp_path, extra):
    path = write_converted(
        tmp_path / "m.gguf", random_model("Mamba"), more={extra: np.ones(1, "f4")}
    )
    with pytest.raises(recir.UsageError, match=extra):
        recir.load_model(path)


def test_a_quantised_file_means_its_dequantised_values(tmp_path):
    gguf = pytest.importorskip("gguf")
    path = write_converted(tmp_path / "m.gguf", random_model("Mamba"), "Q8_0")
    widened = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors
    }
    narrow = recir.load_model(path)
    wide = recir.load_model(narrow.document, widened)
    assert np.array_equal(narrow.prefill(narrow.init(), IDS), wide.prefill(wide.init(), IDS))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert"}, '"bert"; recir opens .*llama'),
        ({"d_model": 768, "n_layer": 24}, "mamba_ssm"),
        ({"model_type": "mamba", "hidden_act": "gelu"}, "gelu"),
        ({"model_type": "mamba", "quantization_config": {}}, "quantization_config"),
        ({"model_type": "mamba", "hidden_size": "768"}, "hidden_size in .* positive integer"),
        ({"model_type": "mamba2", "n_groups": 3}, "128 heads in 3 groups"),
        ({"model_type": "mamba2", "time_step_limit": [1]}, "time_step_limit"),
        ({"model_type": "mamba"}, "rule 25"),
        ([], "JSON object"),
    ],
)
def test_a_folder_that_will_not_do(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.savez(tmp_path / "weights.npz", **{"backbone.norm_f.weight": np.ones(2)})
    with pytest.raises(recir.RecirError, match=words):
        recir.load_model(tmp_path)


def test_files_that_will_not_do(tmp_path):
    embedding = {"token_embd.weight": np.ones((2, 2), np.float32)}
    with pytest.raises(recir.LimitError, match='architecture "rwkv6"'):
        recir.load_model(write_model(tmp_path / "a.gguf", "rwkv6", {}, embedding))
    with pytest.raises(recir.UsageError, match=r"mamba\.embedding_length in .* is missing"):
        recir.load_model(write_model(tmp_path / "b.gguf", "mamba", {}, embedding))
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x02")
    with pytest.raises(recir.UsageError, match="pickle"):
        recir.load_model(tmp_path)
