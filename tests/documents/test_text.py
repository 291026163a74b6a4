"""Tokenizers, chat templates, hub names, and text on the command line."""

import fnmatch
import io
import json
import pickle
import shutil
import sys

import pytest
from command_line import REFERENCE, cli
from model_files import write_model
from sample_documents import small
from text_models import SMOLLM2, TEMPLATE, assert_restored_elsewhere, byte_tokenizer, write_stand_in

import recir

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
    load(folder).save(tmp_path / "saved")
    pickled = pickle.dumps(load(folder))
    shutil.rmtree(folder)
    for model in load(tmp_path / "saved"), pickle.loads(pickled):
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


def with_vocabulary(path, **keys):
    document, tensors = small()
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys |= {"paperkiln.ir": json.dumps(document), "paperkiln.ir_version": 1}
    return load(
        write_model(path, "paperkiln", keys | {"tokenizer.chat_template": TEMPLATE}, tensors)
    )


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
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as owner/name, and gives the folder that it downloads to."""
    client, cache = pytest.importorskip("huggingface_hub"), tmp_path / "commit"
    (folder / "modeling.py").write_text("")
    cache.mkdir()

    def download(repo, revision, allow_patterns):
        if repo != "owner/name":
            raise OSError("404 for that repository")
        for file in folder.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(client, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return cache


def test_a_hub_name_brings_data_and_no_code(hub, capsys):
    assert load("owner/name", progress=True).end_ids == (1,)
    assert "Compiling" in capsys.readouterr().err
    assert cli("check", "owner/name").out == "owner/name: ok\n"
    assert not list(hub.glob("*.py"))
    with pytest.raises(recir.UsageError, match=r"no file owner/other, and .* 404"):
        load("owner/other")


def test_neither_a_mistyped_path_nor_another_family_is_downloaded(hub, folder):
    for path in ("model/absent", "owner/name.gguf", "./owner/name", "owner/name/deeper"):
        with pytest.raises(recir.UsageError) as caught:
            load(path)
        assert "hub" not in str(caught.value).replace(str(hub.parent), "")
    write_stand_in(folder, model_type="bert")
    with pytest.raises(recir.LimitError, match="bert"):
        load("owner/name")
    assert not list(hub.glob("*.safetensors"))


def test_the_command_prints_text(folder, monkeypatch):
    model, command = load(folder), ("generate", folder, *REFERENCE, "-n", 12)
    made = model.generate(model.init(), model.tokenizer.encode("the é").ids, 12)
    found = cli(*command, "--prompt", "the é", "--json").json()
    assert found == {"ids": made, "text": model.tokenizer.decode(made).rstrip("\ufffd")}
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
