"""Tokenizers, chat templates, hub names, and text on the command line."""

import fnmatch
import io
import itertools
import json
import os
import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, cli
from model_files import write_document, write_model
from plain_documents import run_document
from sample_documents import small
from text_models import SMOLLM2, TEMPLATE, assert_restored_elsewhere, byte_tokenizer, write_stand_in

import recir
from recir.documents.text import decoded_pieces

pytest.importorskip("tokenizers"), pytest.importorskip("jinja2")

HELLO = [{"role": "user", "content": "the é"}]


def load(path, **options):
    return recir.load_model(path, backend="reference", **options)


@pytest.fixture
def folder(tmp_path):
    return write_stand_in(tmp_path / "model", max_position_embeddings=80)


def test_a_text_is_restored_under_another_instruction_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_in(tmp_path / SMOLLM2)
    assert_restored_elsewhere()


def test_the_text_of_a_folder_travels_with_the_model(folder, tmp_path):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 1]}')
    loaded = load(folder)
    shutil.rmtree(folder)
    loaded.save(tmp_path / "saved")
    for model in loaded, load(tmp_path / "saved"), pickle.loads(pickle.dumps(loaded)):
        assert model.end_ids == (7, 1)
        assert (
            model.chat_ids(HELLO) == byte_tokenizer().encode("<s>user: the é</s><s>assistant:").ids
        )


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "loader"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "fails"),
        ("rwkv-world", "no chat template"),
    ],
)
def test_a_template_runs_in_a_sandbox(folder, template, words):
    (folder / "chat_template.jinja").write_text(template + "{{ messages }}" * ("{" in template))
    with pytest.raises(recir.UsageError, match=words):
        load(folder).chat_ids(HELLO)


def test_a_template_has_the_tags_and_filters_of_transformers(folder):
    template = "  {% generation %}\n{{ (tools + messages) | tojson }}{% endgeneration %}{{ mood }}"
    (folder / "chat_template.jinja").write_text(template)
    model = load(folder)
    assert model.tokenizer.decode(model.chat_ids([], tools=["<é>"], mood=1)) == '["<é>"]1'


def test_a_faulty_tokenizer_harms_nothing_but_text(folder, tmp_path):
    good = shutil.move(folder / "tokenizer.json", tmp_path / "other.json")
    for content, words in (None, "has no tokenizer.json"), ("{", "cannot be read"):
        if content:
            (folder / "tokenizer.json").write_text(content)
        model = load(folder)
        assert len(model.generate(model.init(), [5], 2)) == 2
        with pytest.raises(recir.UsageError, match=words):
            model.chat_ids(HELLO)
    assert load(folder, tokenizer=good).chat_ids(HELLO)[0] == 0


def with_vocabulary(path, more=(), **keys):
    document, tensors = small()
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys |= {"paperkiln.ir": json.dumps(document), "paperkiln.ir_version": 1}
    keys |= {"tokenizer.chat_template": TEMPLATE, **dict(more)}
    model = load(write_model(path, "paperkiln", keys, tensors))
    path.unlink()
    return model


def test_a_gguf_file_has_its_own_byte_level_tokenizer(tmp_path):
    theirs = byte_tokenizer()
    tokens = list(map(theirs.id_to_token, range(260)))
    keys = {"model": "gpt2", "tokens": tokens, "merges": ["t h", "th e"], "eos_token_id": 1}
    keys |= {"token_type": [3, 3] + [1] * 258, "bos_token_id": 0, "eot_token_id": 9}
    model = with_vocabulary(tmp_path / "a.gguf", **keys, pre="llama-bpe")
    assert model.end_ids == (1, 9)
    assert model.tokenizer.encode("the é").ids == [0, *theirs.encode("the é").ids]
    assert model.chat_ids(HELLO) == theirs.encode("<s>user: the é</s><s>assistant:").ids
    with pytest.raises(recir.UsageError, match=r'"tekken".*tokenizer='):
        with_vocabulary(tmp_path / "b.gguf", **keys, pre="tekken").chat_ids(HELLO)


def test_the_other_text_settings_of_a_gguf_file(tmp_path):
    tokens = ["<|im_end|>", "<|endoftext|>", "</s>", "Ã", "©", "1", "2"]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": [3, 3] + [1] * 5}
    keys |= {"eos_token_id": 0, "add_eos_token": True, "normalizer.nfc": True}
    templates = {"tokenizer.chat_template.tool_use": "{{ (tools + messages) | length }}"}
    model = with_vocabulary(tmp_path / "m.gguf", templates, **keys)
    assert model.end_ids == (0, 1)
    assert model.tokenizer.encode("e\u0301").ids == [3, 4, 0]
    assert model.chat_ids(HELLO, tools=[{}]) == [6]
    with pytest.raises(recir.UsageError, match="lowercase"):
        with_vocabulary(tmp_path / "m.gguf", **keys | {"normalizer.lowercase": True}).chat_ids(
            HELLO
        )


def test_streamed_text_loses_nothing_and_cuts_no_character(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "▁a", *(f"<0x{n:02X}>" for n in range(256))]
    keys = {"model": "llama", "tokens": tokens, "scores": [0.0] * 261}
    keys["token_type"] = [2, 3, 3, 1, 1] + [6] * 256
    pieces = with_vocabulary(tmp_path / "m.gguf", **keys).tokenizer
    rng = random.Random(0)
    for tokenizer, _ in itertools.product((pieces, byte_tokenizer()), range(100)):
        start, rest = ("".join(rng.choices([" a", " ", "é", "日", "🙂"], k=4)) for _ in range(2))
        before, whole = (tokenizer.encode(text).ids for text in (start + ".", f"{start}.{rest}"))
        assert "".join(decoded_pieces(tokenizer, before, whole[len(before) :])) == rest
    newline, lead = 5 + 0x0A, 5 + 0xE6  # the text ends, or goes on, inside a character
    assert list(decoded_pieces(pieces, [4], [1, 4, lead])) == [" a", "\ufffd"]
    assert "".join(decoded_pieces(pieces, [4], [newline, lead, 4])) == "\n\ufffd a"


_COUNTING = "{{ messages | length }}"
_NAMED = [{"name": name, "template": name + _COUNTING} for name in ("default", "tool_use")]


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"chat_template": _NAMED}, {}),
        ({}, {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": _COUNTING}),
        ({"eos_token": "<s>"}, {"special_tokens_map.json": '{"eos_token": "</s>"}'}),
        ({"added_tokens_decoder": {"260": {"content": "user:", "special": True}}}, {}),
        ({"additional_special_tokens": ["user:"]}, {}),
        (
            {"chat_template": _COUNTING + "{{ mask_token }}{{ image_token }}"}
            | {"mask_token": "</s>", "extra_special_tokens": {"image_token": "<s>"}},
            {},
        ),
    ],
)
def test_a_chat_has_the_ids_that_transformers_gives(folder, config, files):
    transformers = pytest.importorskip("transformers")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE} | config
    for name, text in (files | {"tokenizer_config.json": json.dumps(config)}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    theirs, tools = transformers.AutoTokenizer.from_pretrained(folder), [{"name": "add"}]
    expected = theirs.apply_chat_template(HELLO, tools, add_generation_prompt=True)["input_ids"]
    assert load(folder).chat_ids(HELLO, tools=tools) == expected


@pytest.mark.parametrize("messages", ["the", HELLO[0], [HELLO], [{"content": "the"}]])
def test_what_is_no_list_of_messages_is_refused(folder, messages):
    with pytest.raises(recir.UsageError, match="messages must be a list"):
        load(folder).chat_ids(messages)


def test_a_text_ends_at_the_tokenizers_end_token_too(folder):
    assert load(write_stand_in(folder, eos_token_id=7)).end_ids == (7, 1)
    with pytest.raises(recir.UsageError, match="eos_token_id"):
        load(write_stand_in(folder, eos_token_id=["7"]))


def test_a_saved_model_has_no_path_of_its_source(tmp_path):
    model = load(write_document(tmp_path / "private.gguf", *small()))
    model.save(tmp_path / "saved")
    assert b"private" not in (tmp_path / "saved").read_bytes() + pickle.dumps(model)


def test_a_saved_model_of_checkpoint_version_2():
    model = load(Path(__file__).parents[1] / "data" / "model_v2.safetensors")
    assert model.end_ids == (1,)
    assert model.chat_ids(HELLO) == byte_tokenizer().encode("<s>user: the é</s><s>assistant:").ids
    expected = run_document(*small(), [3, 1, 4])[0]
    np.testing.assert_allclose(model.run(model.init(), [3, 1, 4]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "text", "ids"),
    [
        (  # "bc" has the better score, so "ab" is never made
            {"model": "llama", "tokens": ["<unk>", "<s>", "<0x21>", *"▁abc", "ab", "bc", "▁a"]}
            | {"scores": [0.0] * 7 + [-2.0, -1.0, -3.0], "token_type": [2, 3, 6] + [1] * 7}
            | {"bos_token_id": 1},
            "abc! ab",
            [1, 9, 8, 2, 3, 7],
        ),
        (
            {"model": "rwkv", "tokens": ["<s>", *"ab.", "\\n", "ab", "ab\\n\\n", "\\xc3", "\\xa9."]}
            | {"token_type": [3] + [1] * 8},
            "ab\nab\n\né.",
            [5, 4, 6, 7, 8],
        ),
    ],
)
def test_the_other_vocabularies_of_a_gguf_file(tmp_path, keys, text, ids):
    tokenizer = with_vocabulary(tmp_path / "m.gguf", **keys).tokenizer
    assert tokenizer.encode(text).ids == ids and tokenizer.decode(ids) == text


@pytest.fixture
def requests():
    return []


@pytest.fixture
def hub(folder, requests, tmp_path, monkeypatch):
    """Serves `folder` as owner/name, and gives the folder that it downloads to."""
    client, cache = pytest.importorskip("huggingface_hub"), tmp_path / "commit"
    (folder / "modeling.py").write_text("")
    cache.mkdir()

    def download(repo, revision, allow_patterns):
        requests.append(repo)
        if repo != "owner/name":
            raise OSError("404 for that repository")
        for file in folder.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(client, "snapshot_download", download)
    monkeypatch.setattr(client, "list_repo_files", lambda repo, revision: os.listdir(folder))
    monkeypatch.chdir(tmp_path)
    return cache


def test_a_hub_name_brings_data_and_no_code(hub, capsys):
    assert load("owner/name", progress=True).end_ids == (1,)
    assert "Compiling" in capsys.readouterr().err
    assert cli("check", "owner/name").out == "owner/name: ok\n"
    assert not list(hub.glob("*.py"))
    with pytest.raises(recir.UsageError, match=r"no file owner/other, and .* 404"):
        load("owner/other")


@pytest.mark.parametrize(
    "path",
    [
        *("secret/absent", "./owner/name", "owner/name/deeper", Path("owner/name")),
        *("owner/name.gguf", "owner/name.ckpt", "owner/name.tar.gz", "owner/name/file.gguf"),
        *("secrte/plan", "above/plan", "models/plan", "Checkpoints/plan"),
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, requests, folder, monkeypatch, path):
    for each in "above/plan", "work/secret/plan":
        Path(each).mkdir(parents=True)
    monkeypatch.chdir("work")
    for arguments in {"path": path}, {"path": folder, "tokenizer": path}:
        with pytest.raises(recir.UsageError):
            load(**arguments)
    if isinstance(path, str):
        assert cli("check", path).code == 1
    assert not requests


def test_the_scheme_makes_anything_a_hub_name(hub, requests, folder):
    Path("owner").mkdir()
    assert load("hf://owner/name").vocab == 260
    (folder / "model.safetensors").unlink(), (hub / "model.safetensors").unlink()
    write_document(folder / "m.gguf", *small())
    with pytest.raises(recir.UsageError, match=r"as hf://owner/name/m\.gguf"):
        load("hf://owner/name")
    assert load("hf://owner/name/m.gguf").document == small()[0]
    with pytest.raises(recir.UsageError, match="404"):
        load("Qwen/Qwen3-0.6B")
    assert set(requests) == {"owner/name", "Qwen/Qwen3-0.6B"}


def test_another_family_is_not_downloaded(hub, folder):
    write_stand_in(folder, model_type="bert")
    with pytest.raises(recir.LimitError, match="bert"):
        load("owner/name")
    assert not list(hub.glob("*.safetensors"))


def test_the_command_prints_text(folder, monkeypatch):
    model, command = load(folder), ("generate", folder, *REFERENCE, "-n", 12)
    made = model.generate(model.init(), model.tokenizer.encode("the é").ids, 12)
    found = cli(*command, "--prompt", "the é", "--json").json()
    assert found == {"ids": made, "text": model.tokenizer.decode(made)}
    printed = cli(*command, "--prompt", "the é")
    assert printed == (0, recir.formats.text.printable(found["text"]) + "\n", "")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("the é".encode("utf-8-sig"))))
    assert cli(*command, "--prompt", "-") == printed
    reply = model.generate(model.init(), model.chat_ids(HELLO), 12)
    write_stand_in(folder, eos_token_id=reply[3], max_position_embeddings=80)
    chat = (*command, "--chat", "--prompt", "the é", "--json")
    assert cli(*chat).json()["ids"] == reply[: reply.index(reply[3]) + 1]
    assert cli(*chat, "--no-stop").json()["ids"] == reply


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--ids", 1, "--chat"], "--prompt"),
        (["--prompt", "a", "--system", "b"], "--chat"),
        (["--prompt", ""], "at least one"),
        (["--prompt", "\udcff"], "not valid text"),
        (["--prompt", "abcdef", "--ctx", 5], "ctx is 5"),
        (["--prompt", "a", "--tokenizer", "absent.json"], "absent.json"),
    ],
)
def test_the_command_refuses(folder, arguments, words):
    result = cli("generate", folder, *REFERENCE, *arguments)
    assert (result.code, result.out) == (1, "") and words in result.err
