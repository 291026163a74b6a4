"""Each family as a folder and as a GGUF file, against the logits of transformers."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from families import IDS, MODELS, convert, logits_of, random_model, write_rwkv7
from model_files import write_model
from mutate_model_files import contents, outcome
from safetensors.numpy import load_file, save_file

import recir
from recir.formats.gguf_file import GgufSource


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a model's folder and its logits."""
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    made = {}

    def save(name):
        if name not in made:
            (model := random_model(name)).save_pretrained(folder := tmp_path_factory.mktemp(name))
            made[name] = folder, logits_of(model)
        return made[name]

    return save


def assert_gives(expected, path, weights=None):
    model = recir.load_model(path, weights, backend="reference")
    np.testing.assert_allclose(model.run(model.init(), IDS), expected, atol=1e-4, rtol=0)


def edited(folder, target, **edits):
    config = json.loads((folder / "config.json").read_text()) | edits
    (target / "config.json").write_text(json.dumps(config))
    save_file(load_file(folder / "model.safetensors"), target / "model.safetensors")
    return target


@pytest.mark.parametrize("name", MODELS)
def test_a_family(saved, tmp_path, name):
    folder, expected = saved(name)
    assert_gives(expected, folder)
    if architecture := MODELS[name][2]:
        assert_gives(expected, convert(folder, architecture, tmp_path / "m.gguf"))


def test_rwkv7_gives_the_logits_that_llama_cpp_gave(tmp_path):
    expected = np.load(Path(__file__).parents[1] / "data" / "rwkv7_logits.npy")
    write_rwkv7(tmp_path)
    assert_gives(expected, tmp_path)
    assert_gives(expected, convert(tmp_path, "rwkv7", tmp_path / "m.gguf"))


@pytest.mark.parametrize("name", ["granite", "jamba"])
def test_experts_as_transformers_holds_them_in_memory(saved, name):
    folder, expected = saved(name)
    assert_gives(expected, folder, random_model(name).state_dict())


def test_a_config_of_transformers_4(saved, tmp_path):
    folder, expected = saved("llama3")
    scaling = dict(MODELS["llama3"][1]["rope_parameters"])
    older = {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta"), "head_dim": None}
    assert_gives(expected, edited(folder, tmp_path, **older, rope_scaling=scaling))


def test_an_original_context_beside_the_rope_settings_comes_first(saved, tmp_path):
    import transformers

    folder = edited(saved("qwen3")[0], tmp_path, original_max_position_embeddings=48)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    assert_gives(logits_of(theirs), folder)


def test_a_gguf_file_beside_a_config(saved, tmp_path):
    folder, expected = saved("llama")
    convert(edited(folder, tmp_path), "llama", tmp_path / "m.gguf")
    (tmp_path / "model.safetensors").unlink()
    assert_gives(expected, tmp_path)


def test_the_slots_of_a_hybrid_are_listed_by_application(saved):
    model = recir.load_model(saved("jamba")[0], backend="reference")
    assert [list(each) for each in model.slots(model.init())["ssm"]] == [["s"], [], ["s"], ["s"]]


def test_rotated_weights_are_refused(saved, tmp_path):
    keys, tensors = contents(convert(saved("llama")[0], "llama", tmp_path / "m.gguf"))
    keys["prism.hadamard.version"] = 1
    path = write_model(tmp_path / "m.gguf", keys.pop("general.architecture"), keys, tensors)
    with pytest.raises(recir.LimitError, match="hadamard"):
        recir.load_model(path)


def test_damaged_settings_give_a_result_or_a_recir_error(saved):
    pytest.importorskip("tokenizers"), pytest.importorskip("jinja2")
    outcomes = {outcome(seed, names=["llama3", "granite"]) for seed in range(25)}
    assert outcomes >= {"ran", "UsageError"}


def test_the_text_model_inside_one_that_takes_images(saved, tmp_path):
    folder, expected = saved("qwen35")
    config = {
        "model_type": "qwen3_5",
        "text_config": json.loads((folder / "config.json").read_text()),
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {
        name.replace("language_model.", "").replace("model.", "model.language_model."): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    others = dict.fromkeys(("model.visual.pos_embed.weight", "mtp.fc.weight"), np.ones(2, "f4"))
    assert_gives(expected, tmp_path, tensors | others)


@pytest.mark.parametrize(
    ("name", "edits", "words"),
    [
        ("llama", {"hidden_act": "gelu"}, 'hidden_act "gelu"'),
        ("llama", {"sliding_window": 4}, "sliding_window 4"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'type "dynamic"'),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ("qwen3", {"original_max_position_embeddings": 2}, "original_context_length"),
        ("llama", {"num_hidden_layers": 1}, r"model\.layers\.1\."),
        ("llama", {"num_hidden_layers": 10**12}, "limit"),
        ("llama", {"num_key_value_heads": 3}, "kv_heads"),
        ("llama", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("llama3", {"mlp_bias": False}, r"down_proj\.bias"),
        ("lfm2", {"layer_types": ["conv"] * 4 + ["sliding_attention"]}, "layer_types"),
        ("lfm2", {"layer_types": ["conv"] * 5}, r"layers\.1\.self_attn"),
        ("jamba", {"num_experts": 3}, "rule 37"),
        ("granite", {"num_local_experts": 0}, "block_sparse_moe"),
        ("falcon_h1", {"ssm_multipliers": [1, 2]}, "ssm_multipliers"),
        ("falcon_h1", {"mamba_rms_norm": False}, r"mamba\.norm\.weight"),
    ],
)
def test_a_folder_is_refused_by_name(saved, tmp_path, name, edits, words):
    with pytest.raises(recir.RecirError, match=words):
        recir.load_model(edited(saved(name)[0], tmp_path, **edits))


def rewritten(path, keys=(), tensors=(), fused=()):
    """`fused` gives the stems that are joined, by their stem together."""
    file = GgufSource(path)
    architecture = file.metadata.pop("general.architecture")
    keys = file.metadata | {f"{architecture}.{key}": value for key, value in dict(keys).items()}
    tensors = {name: file.read(name) for name in file.names} | dict(tensors)
    for layer, (whole, parts) in itertools.product(range(4), dict(fused).items()):
        if all(f"blk.{layer}.{part}.weight" in tensors for part in parts):
            joined = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(joined, -2)
    return write_model(path.with_name("edited.gguf"), architecture, keys, tensors)


@pytest.mark.parametrize(
    ("keys", "tensor", "words"),
    [
        ({"attention.causal": False}, None, "llama.attention.causal"),
        ({"rope.scaling.type": "longrope"}, None, "longrope"),
        ({"attention.value_length": 4}, None, "value_length"),
        ({"attention.head_count_kv": [2, 4]}, None, "head_count_kv"),
        ({"logit_scale": 0.5}, None, "logit_scale"),
        ({}, "blk.0.attn_q_norm.weight", "attn_q_norm"),
        ({}, "blk.1.attn_q.bias", r"blk\.1\.attn_q\.bias"),
    ],
)
def test_a_gguf_file_is_refused_by_name(saved, tmp_path, keys, tensor, words):
    path = convert(saved("llama")[0], "llama", tmp_path / "m.gguf")
    with pytest.raises(recir.RecirError, match=words):
        recir.load_model(rewritten(path, keys, {tensor: np.ones(8, "f4")} if tensor else {}))


@pytest.mark.parametrize("name", ["qwen35", "jamba"])
def test_projections_that_the_converter_has_joined(saved, tmp_path, name):
    folder, expected = saved(name)
    fused = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    assert_gives(expected, rewritten(convert(folder, name, tmp_path / "m.gguf"), fused=fused))


def test_a_window_in_a_gguf_file(saved, tmp_path):
    """It is Mistral's in a Llama, and Qwen3's would be for some layers alone."""
    import transformers

    folder, keys = saved("llama")[0], {"attention.sliding_window": 3}
    theirs = transformers.MistralForCausalLM.from_pretrained(folder, sliding_window=3)
    path = rewritten(convert(folder, "llama", tmp_path / "m.gguf"), keys)
    assert_gives(logits_of(theirs.requires_grad_(False)), path)
    with pytest.raises(recir.LimitError, match="sliding_window"):
        recir.load_model(rewritten(convert(saved("qwen3")[0], "qwen3", tmp_path / "q.gguf"), keys))


def test_shards_that_are_links_as_in_the_hubs_cache(saved, tmp_path):
    random_model("llama").save_pretrained(blobs := tmp_path / "blobs", max_shard_size="20KB")
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    assert_gives(saved("llama")[1], snapshot)


def test_the_layers_that_draft_further_tokens_are_left_out(saved, tmp_path):
    folder, expected = saved("qwen35")
    path, keys = convert(folder, "qwen35", tmp_path / "m.gguf"), {"nextn_predict_layers": 1}
    draft = {"blk.4.nextn.enorm.weight": np.ones(32, "f4")}
    assert_gives(expected, rewritten(path, keys | {"block_count": 5}, draft))
