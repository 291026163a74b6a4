import importlib.util
import json
import os
import pickle
import re
import stat
import struct
import subprocess
import sys
import zipfile

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf_files import write_gguf
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

import recir
from benchmarks import silero_lstm
from recir.formats.atomic import atomic_file
from recir.formats.gguf_file import GgufSource
from recir.formats.source import MappingSource
from recir.formats.tensors import open_tensors, write_tensors

Type = gguf.GGMLQuantizationType
RNG = np.random.default_rng(0)
W, B = RNG.standard_normal((3, 32), np.float32), RNG.standard_normal(3, np.float32)
TENSORS = {"blk.0.w": W, "bias": B}
NODE = {
    "in": ["x"],
    "index": {"r": 3, "c": 32},
    "inputs": ["x[c]"],
    "weights": {"W[r,c]": "blk.{i}.w", "b[r]": "bias"},
    "update": ["h[r] = h[r] + sum(c, W[r,c] * x[c]) + b[r]"],
    "readout": "y[r] = h[r]",
}
WRITERS = {
    "safetensors": lambda path, tensors: save_file(tensors, path),
    "npz": lambda path, tensors: np.savez_compressed(path, **tensors),
    "gguf": write_gguf,
}


@pytest.fixture(scope="module")
def rec():
    return recir.compile(NODE, backend="reference")


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write(tensors):
        path = tmp_path / f"model.{request.param}"
        WRITERS[request.param](path, tensors)
        return path

    return write


def assert_bound(layer, w=W):
    name = f"blk.{layer.application}.w"
    assert set(layer.weights) == {name, "bias"}
    np.testing.assert_array_equal(layer.weights[name], w, strict=True)
    np.testing.assert_array_equal(layer.weights["bias"], B, strict=True)


def test_a_file_binds_whatever_its_name(rec, write):
    path = write({**TENSORS, "other": np.zeros(4, np.int32)})
    assert_bound(rec.bind(path))
    assert_bound(rec.bind(str(path.rename(path.with_suffix(".bin")))))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32])
def test_other_number_types_become_float32(rec, write, dtype):
    stored = (W * 9).astype(dtype)
    assert_bound(rec.bind(write({**TENSORS, "blk.0.w": stored})), stored.astype(np.float32))


def test_bf16_safetensors_need_no_torch(tmp_path):
    save_file({"w": np.array([1.5, -3], ml_dtypes.bfloat16)}, tmp_path / "w.safetensors")
    code = (
        "import sys; from recir.formats.tensors import open_tensors;"
        "print(open_tensors(sys.argv[1]).read('w').tolist(), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "w.safetensors"])
    assert output.strip() == b"[1.5, -3.0] False"


@pytest.mark.parametrize("kind", [Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q5_1])
def test_quantised_gguf_tensors_mean_their_dequantised_values(rec, tmp_path, kind):
    stored = gguf.quantize(W, kind)
    path = write_gguf(tmp_path / "q.gguf", {"blk.0.w": (stored, kind), "bias": B})
    expected = gguf.dequantize(stored, kind)
    assert 0 < np.abs(expected - W).max() < 0.5
    assert_bound(rec.bind(path), expected)


def test_gguf_blocks_that_span_256_values(tmp_path):
    stored = RNG.integers(0, 64, (2, 3, 144), np.uint8)
    source = open_tensors(write_gguf(tmp_path / "k.gguf", {"w": (stored, Type.Q4_K)}))
    assert source.shape("w") == (2, 3, 256)
    np.testing.assert_array_equal(source.read("w"), gguf.dequantize(stored, Type.Q4_K))


def test_gguf_strings_need_not_be_utf8(rec, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {**TENSORS, "@@@@": B}, strings={"key@@@@": "@@@@"})
    path.write_bytes(path.read_bytes().replace(b"@@@@", b"\xff\xfe\xc0\x80"))
    assert_bound(rec.bind(path))


def test_big_endian_gguf(rec, tmp_path):
    copies = {name: array.copy() for name, array in TENSORS.items()}
    assert_bound(rec.bind(write_gguf(tmp_path / "m.gguf", copies, endianess=gguf.GGUFEndian.BIG)))


def test_an_unknown_gguf_type_matters_only_if_it_is_needed(rec, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {**TENSORS, "novel": B})
    entry = b"novel" + struct.pack("<IQ", 1, 3)
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\xf0"))
    assert_bound(rec.bind(path))
    with pytest.raises(recir.UsageError, match=r"'novel'.*type 240"):
        rec.bind(path, rename={"bias": "novel"})


def test_a_torch_state_dict_binds(rec):
    torch = pytest.importorskip("torch")
    w = torch.nn.Parameter(torch.tensor(W).bfloat16())
    layer = rec.bind({"blk.0.w": w, "bias": torch.nn.Parameter(torch.tensor(B)), "step": 3})
    assert_bound(layer, w.detach().float().numpy())
    with pytest.raises(recir.UsageError, match="state_dict"):
        rec.bind(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (("m.blk.7.w", "m.bias"), {"prefix": "m."}),
        (("7.blk.7.w", "7.bias"), {"prefix": "{i}."}),
        (("m.w7", "m.bias"), {"prefix": "m.", "rename": {"blk.{i}.w": "w{i}"}}),
        (("w", "b"), {"rename": {"blk.7.w": "w", "blk.8.w": "v", "bias": "b"}}),
        (("BLK.7.W", "BIAS"), {"rename": str.upper}),
    ],
)
def test_prefixes_and_renamings(rec, stored, options):
    assert_bound(rec.bind(dict(zip(stored, (W, B), strict=True)), application=7, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"biass": "b"}}, "'biass' is not one of the node's"),
        ({"rename": {"bias": 3}}, "must give a name"),
        ({"rename": "bias"}, "mapping or a function"),
        ({"prefix": 3}, "prefix"),
    ],
)
def test_bad_naming_options(rec, options, message):
    with pytest.raises(recir.UsageError, match=message):
        rec.bind(TENSORS, **options)


def test_a_missing_tensor_lists_near_names(rec, write):
    with pytest.raises(recir.SpecError, match=r"'blk.0.w'.*near names: 'blk.0.v'") as raised:
        rec.bind(write({"blk.0.v": W, "bias": B}))
    assert raised.value.rule == 25
    with pytest.raises(recir.SpecError, match=r"prefix='model\.'"):
        rec.bind(write({"model.blk.0.w": W}))


def test_a_wrong_count_is_rule_34(rec, write):
    with pytest.raises(recir.SpecError, match=r"3 elements.*'bias'.*96 elements") as raised:
        rec.bind(write({"blk.0.w": W, "bias": W}))
    assert raised.value.rule == 34


def test_only_needed_tensors_are_read_and_only_after_the_checks(rec):
    class Recording(MappingSource):
        def stored(self, name):
            reads.append(name)
            return super().stored(name)

    reads = []
    with pytest.raises(recir.SpecError):
        rec.bind(Recording({"blk.0.w": W, "bias": W}))
    assert reads == []
    rec.bind(Recording({**TENSORS, "other": W}))
    assert reads == ["blk.0.w", "bias"]


@pytest.mark.parametrize(
    ("change", "tail", "message"),
    [
        ({"shape": [4]}, 0, "has 12 bytes"),
        ({"shape": [-3]}, 0, "no proper type"),
        ({"data_offsets": [4, 16]}, 4, "leave a gap"),
        ({}, 4, "4 bytes after its last tensor"),
        ({"shape": "nest"}, 0, "corrupted"),
    ],
)
def test_a_safetensors_header_that_the_formats_library_refuses(tmp_path, change, tail, message):
    entry = {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]} | change
    header = json.dumps({"a": entry}).replace('"nest"', "[" * 10**5 + "]" * 10**5).encode()
    path = tmp_path / "a.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(12 + tail))
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(recir.UsageError, match=message):
        open_tensors(path)


def test_a_gguf_file_that_is_cut_short_while_its_header_is_read(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "a.gguf", TENSORS, strings={"long": "a" * 10**5})
    read_keys = GgufSource._read_keys

    def cutting(*arguments):
        os.truncate(path, 0)
        return read_keys(*arguments)

    monkeypatch.setattr(GgufSource, "_read_keys", cutting)
    with pytest.raises(recir.UsageError, match="became shorter"):
        open_tensors(path)


def test_a_gguf_header_that_would_misplace_the_weights_is_refused(tmp_path):
    tensors = {"first": np.ones(16, np.float32), "second": np.ones(16, np.float32)}
    strings = {"key.a": "a", "key.b": "b", "general.alignmenX": "64"}
    whole = (path := write_gguf(tmp_path / "a.gguf", tensors, strings=strings)).read_bytes()
    for old, new, words in [
        (b"first\1\0\0\0\x10", b"first\1\0\0\0\x11", "'first' and 'second' overlap"),
        (b"key.b", b"key.a", "'key.a' twice"),
        (b"alignmenX", b"alignment", "its alignment"),
    ]:
        path.write_bytes(whole.replace(old, new))
        with pytest.raises(recir.UsageError, match=words):
            open_tensors(path)


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("something was unpickled",)


def test_nothing_is_unpickled(rec, tmp_path):
    objects = np.array([Bomb()] * 3)
    np.savez(tmp_path / "unneeded.npz", **TENSORS, extra=objects)
    assert_bound(rec.bind(tmp_path / "unneeded.npz"))
    np.savez(tmp_path / "needed.npz", **{**TENSORS, "bias": objects})
    (tmp_path / "old.pt").write_bytes(pickle.dumps(Bomb()))
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.writestr("new/data.pkl", pickle.dumps(Bomb()))
    for name in ("needed.npz", "old.pt", "new.pt"):
        with pytest.raises(recir.UsageError, match="is a pickle"):
            rec.bind(tmp_path / name)


def test_a_cut_off_file_is_refused_at_any_length(rec, write):
    path = write({"bias": B, "blk.0.w": W})
    whole = path.read_bytes()
    for length in range(9, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(recir.UsageError, match=r"cut.off"):
            rec.bind(path)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_binds_or_gives_a_recir_error(rec, write):
    path = write(TENSORS)
    whole, refused = path.read_bytes(), 0
    for position in range(300):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x81]) + whole[position + 1 :])
        try:
            rec.bind(path)
        except recir.RecirError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"a,b\n1,2\n", r"not a \.safetensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\x09\0\0\0", "version 9"),
    ],
)
def test_other_files_are_named_for_what_they_are(rec, tmp_path, content, message):
    if content is not None:
        (tmp_path / "model").write_bytes(content)
    with pytest.raises(recir.UsageError, match=message):
        rec.bind(tmp_path / "model")


def test_an_unreadable_number_type_is_named(rec, tmp_path):
    save_file({**TENSORS, "bias": B.astype(ml_dtypes.float8_e5m2)}, tmp_path / "m")
    with pytest.raises(recir.UsageError, match=r"'bias'.*F8_E5M2"):
        rec.bind(tmp_path / "m")


@pytest.mark.parametrize(("suffix", "read"), [("npz", np.load), ("safetensors", load_file)])
def test_written_tensors_open_in_the_formats_library(tmp_path, suffix, read):
    arrays = {"file": W.T, "empty": W[:0]}
    write_tensors(tmp_path / f"out.{suffix}", arrays)
    np.testing.assert_equal(dict(read(tmp_path / f"out.{suffix}")), arrays)


def test_an_npy_file_holds_one_tensor_named_after_it(tmp_path):
    write_tensors(tmp_path / "x.npy", {"rows": W})
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), W)
    np.testing.assert_array_equal(open_tensors(tmp_path / "x.npy").read("x"), W)
    for name, message in [("y.npy", "2 arrays"), ("y.csv", "must end in"), ("no/y.npz", "No such")]:
        with pytest.raises(recir.UsageError, match=message):
            write_tensors(tmp_path / name, TENSORS)
    assert os.listdir(tmp_path) == ["x.npy"]


def test_names_that_cannot_be_written(tmp_path):
    for name in ("__metadata__", "\ud800"):
        with pytest.raises(recir.UsageError, match="cannot hold"):
            write_tensors(tmp_path / "out.safetensors", {name: W})
    for name in ["\0.npz", "\ud800.npz"][: 2 if os.name == "posix" else 1]:
        with pytest.raises(recir.UsageError, match="expected the path"):
            write_tensors(tmp_path / name, TENSORS)
    with pytest.raises(recir.UsageError, match="no file name"):
        write_tensors(f"{tmp_path}/folder.npz/", TENSORS)
    assert os.listdir(tmp_path) == []


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_file(tmp_path / "f") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(os.name != "posix", reason="needs modes, symlinks and pipes")
def test_a_write_respects_modes_symlinks_and_pipes(tmp_path):
    plain, real, link, pipe = (tmp_path / name for name in ("plain", "real", "link", "pipe"))
    plain.touch()
    link.symlink_to(real)
    with atomic_file(link):
        pass
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in (link, pipe):
            with atomic_file(path) as file:
                file.write(b"new")
        assert reader.read() == real.read_bytes() == b"new"
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_the_silero_example_matches_torch(monkeypatch, capsys):
    if not all(map(importlib.util.find_spec, ["silero_vad", "torch"])):
        pytest.skip("needs silero-vad and torch")
    monkeypatch.setattr(silero_lstm, "PASSES", 1)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    assert silero_lstm.main() == 0
    output = capsys.readouterr().out
    assert "{'i': 128, 'j': 128, 'm': 128}" in output
    assert float(re.search(r"tokens: (\S+)", output)[1]) <= 1e-5
    assert len(re.findall(r"step on .* us", output)) == 2
