import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import recir
from recir import CheckpointError
from recir.formats import checkpoint_file

DATA = Path(__file__).parents[1] / "data"
NODE = {
    "in": ["x"],
    "index": {"i": 2, "j": 3},
    "inputs": ["x[j]"],
    "weights": {"W[i,j]": "blk.{i}.w"},
    "init": ["n[j] = 1"],
    "update": ["S[i,j] = S[i,j] / 2 + W[i,j] * x[j]", "n[j] = n[j] + x[j]"],
    "readout": "y[i] = sum(j, S[i,j] * n[j])",
}
W = np.arange(1, 7, dtype=np.float32)
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


def layer_of(node=NODE, **options):
    return recir.compile(node, **({"backend": "reference"} | options)).bind({"blk.2.w": W}, 2)


def advanced(layer, batch=None):
    state = layer.init(batch=batch)
    shape = (5, 3) if batch is None else (batch, 5, 3)
    layer.run(state, np.random.default_rng(0).standard_normal(shape))
    return state


def bits(state):
    return {name: (array.shape, array.tobytes()) for name, array in state.to_dict().items()}


def refused(state, path, message, strict=True):
    before = bits(state)
    with pytest.raises(CheckpointError, match=message):
        state.load(path, strict=strict)
    assert bits(state) == before


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def layer():
    return layer_of()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("batch", [None, 1, 3])
def test_a_state_comes_back_bit_for_bit(layer, path, batch):
    state = layer.init({"S": [[np.nan, -0.0, 1e-42], [np.inf, 1, 2]]}, batch=batch)
    state.save(path)
    other = advanced(layer, batch)
    assert other.load(path) == (["S", "n"], [], [])
    assert bits(other) == bits(state)


@pytest.mark.parametrize("batch", [None, 1, 3])
def test_a_layer_comes_back_with_its_state(layer, path, batch):
    state = advanced(layer, batch)
    layer.save(path, state)
    loaded, resumed = recir.load_checkpoint(path, backend="reference")
    assert (loaded.application, loaded.recurrence.node, resumed.batch) == (2, NODE, batch)
    np.testing.assert_array_equal(loaded.weights["blk.2.w"], W, strict=True)
    fresh = layer.init(batch=batch)
    assert fresh.load(path).unused == []
    assert bits(resumed) == bits(fresh) == bits(state)


def test_a_file_without_a_state_or_without_a_layer(layer, path):
    layer.save(path)
    assert recir.load_checkpoint(path, backend="reference")[1] is None
    refused(layer.init(), path, "lacks the state 'S'")
    path.unlink()
    layer.init().save(path)
    with pytest.raises(CheckpointError, match="no layer"):
        recir.load_checkpoint(path)


def test_the_file_is_plain_safetensors_in_logical_shapes(layer, path):
    state = advanced(layer)
    layer.save(path, state)
    expected = {f"state.{name}": array for name, array in state.to_dict().items()}
    np.testing.assert_equal(load_file(path), expected | {"weight.blk.2.w": W.reshape(2, 3)})
    metadata = metadata_of(path)
    assert (metadata["format"], metadata["version"]) == ("recir.checkpoint", "1")
    manifest = json.loads(metadata["manifest"])
    assert {(a["kind"], a["name"], a["node"]) for a in manifest["arrays"].values()} == {
        (kind, name, manifest["fingerprint"])
        for kind, name in [("weight", "blk.2.w"), ("state", "S"), ("state", "n")]
    }


def test_another_node_with_the_same_shapes_is_refused(layer, path):
    advanced(layer).save(path)
    other = layer_of(NODE | {"readout": "y[i] = sum(j, S[i,j] + n[j])"})
    refused(other.init(), path, "'S'.*another node")
    assert other.init().load(path, strict=False).applied == ["S", "n"]
    with pytest.raises(recir.UsageError, match="another recurrence"):
        layer.save(path, other.init())


def test_prose_whitespace_and_member_order_make_no_other_node(layer, path):
    advanced(layer).save(path)
    respelled = {"_note": "new", "index": {"j": 3, "i": 2}, "init": ["n[ j ]=1"]}
    state = layer_of(NODE | respelled).init()
    state.load(path)
    assert bits(state) == bits(advanced(layer))


def test_a_partial_match_is_refused_or_reported(layer, path):
    saved = advanced(layer)
    saved.save(path)
    changed = {"update": ["n[j] = n[j] + x[j] * W[0,j]", "m[i] = 7"], "readout": "y[i] = m[i]"}
    state = layer_of(NODE | changed).init({"m": [3, 4]})
    refused(state, path, "lacks the state 'm'.*'S' is not in this node")
    assert state.load(path, strict=False) == (["n"], ["m"], ["S"])
    np.testing.assert_equal(state.to_dict(), {"n": saved.to_dict()["n"], "m": [3, 4]})

    transposed = {"update": ["S[j,i] = W[i,j]", NODE["update"][1]], "readout": "y[j] = S[j,0]"}
    state = layer_of(NODE | transposed).init()
    refused(state, path, r"'S' is \[2, 3\], and this node's is \[3, 2\]")
    assert state.load(path, strict=False) == (["n"], ["S"], ["S"])


@pytest.mark.parametrize("saved_batch", [None, 1])
@pytest.mark.parametrize("batch", [None, 2, 3])
def test_a_single_stream_loads_into_any_batch(layer, path, saved_batch, batch):
    advanced(layer, saved_batch).save(path)
    state = layer.init(batch=batch)
    state.load(path)
    assert bits(state) == bits(layer.init(advanced(layer).to_dict(), batch=batch))


@pytest.mark.parametrize("batch", [None, 3])
def test_a_batch_loads_only_into_its_own_size(layer, path, batch):
    advanced(layer, 2).save(path)
    refused(layer.init(batch=batch), path, "'S' has 2 streams")


def test_foreign_and_newer_files(layer, path):
    state = advanced(layer)
    path.write_text(json.dumps(NODE))
    refused(state, path, "not a recir checkpoint")
    save_file(state.to_dict(), path)
    refused(state, path, "not a recir checkpoint", strict=False)
    state.save(path)
    save_file(load_file(path), path, metadata_of(path) | {"version": "3"})
    refused(state, path, "version 3.*newer")
    with pytest.raises(recir.UsageError, match="No such file"):
        state.load(path.with_name("absent"))


def test_a_file_of_version_1_has_no_trimmed_state(path):
    wide = NODE | {"dialect": "recir-2", "index": {"i": 2, "j": 3, "k": 5000}}
    state = layer_of(wide | {"update": [*NODE["update"], "past[k] = past[k - 1]"]}).init()
    state.save(path)
    assert load_file(path)["state.past"].size < 5000 and state.load(path).missing == []
    save_file(load_file(path), path, metadata_of(path) | {"version": "1"})
    refused(state, path, "corrupted: array 'state.past'")


def test_a_file_cut_off_anywhere(layer, path):
    layer.save(path, advanced(layer))
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:length])
        refused(layer.init(), path, "cut off")


def test_no_flipped_bit_goes_unnoticed(layer, path):
    layer.save(path, advanced(layer))
    whole, state = path.read_bytes(), layer.init()
    for position in [*range(8), *range(8, len(whole), 7), len(whole) - 1]:
        flipped = whole[position] ^ 1 << position % 8
        path.write_bytes(whole[:position] + bytes([flipped]) + whole[position + 1 :])
        refused(state, path, "corrupted|cut off|not a recir checkpoint|newer", strict=False)
    refused(state, path, r"corrupted: array 'weight\.blk\.2\.w'")


def test_float64_stays_float64(path):
    layer = layer_of(dtype="float64")
    layer.save(path, advanced(layer))
    assert bits(recir.load_checkpoint(path)[1]) == bits(advanced(layer))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_state_saved_over_a_layer_joins_it(layer, path, dtype):
    layer_of(dtype=dtype).save(path)
    other_weights = layer.recurrence.bind({"blk.0.w": -W})
    advanced(other_weights, 3).save(path)
    loaded, state = recir.load_checkpoint(path, backend="reference")
    assert (loaded.application, loaded.weights["blk.2.w"].tolist()) == (2, W.tolist())
    np.testing.assert_equal(state.to_dict(), advanced(other_weights, 3).to_dict())


def test_a_state_does_not_replace_a_layer_that_it_cannot_join(layer, path):
    layer.save(path)
    before = path.read_bytes()
    for other, words in [
        (layer_of(NODE | {"init": ["n[j] = 2"]}), "another node"),
        (layer_of(dtype="float64"), "float32 layer"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            other.init().save(path)
    assert path.read_bytes() == before
    save_file(load_file(path), path, metadata_of(path) | {"version": "3"})
    with pytest.raises(CheckpointError, match="newer"):
        layer.init().save(path)


def test_a_file_that_is_cut_short_while_it_loads(layer, path, monkeypatch):
    layer.save(path, layer.init(batch=10_000))
    digest = checkpoint_file._text_digest

    def cutting(text):
        os.truncate(path, 0)
        return digest(text)

    monkeypatch.setattr(checkpoint_file, "_text_digest", cutting)
    with pytest.raises(CheckpointError, match="cut off"):
        recir.load_checkpoint(path)


@pytest.mark.parametrize("depth", [300, 900, 100_000])
def test_a_manifest_that_nests_deeply(layer, path, depth):
    layer.save(path)
    metadata, nest = metadata_of(path), "[" * depth + "]" * depth
    text = metadata["manifest"].replace('"node": {', f'"node": {{"_about": {nest}, ', 1)
    metadata |= {"manifest": text, "manifest_sha256": hashlib.sha256(text.encode()).hexdigest()}
    save_file(load_file(path), path, metadata)
    with pytest.raises(recir.RecirError, match="nests"):
        recir.load_checkpoint(path)


def test_flush_subnormals_is_remembered(path):
    layer_of(backend="numba", flush_subnormals=True).save(path)
    assert recir.load_checkpoint(path)[0].recurrence.flush_subnormals
    assert recir.load_checkpoint(path, flush_subnormals=False)[0].recurrence.exact


def test_a_state_moves_between_backends(layer, path):
    advanced(layer, 3).save(path)
    state = layer_of(backend="numba").init(batch=3)
    state.load(path)
    assert bits(state) == bits(advanced(layer, 3))


def test_version_1_files_still_open(layer):
    """Both were saved after one token, x = (1, 2, 3)."""
    expected = {"S": W.reshape(2, 3) * [1, 2, 3], "n": [2, 3, 4]}
    state = layer.init()
    state.load(DATA / "state_v1.safetensors")
    np.testing.assert_equal(state.to_dict(), expected)
    loaded, state = recir.load_checkpoint(DATA / "layer_v1.safetensors", backend="reference")
    np.testing.assert_equal(state.to_dict(), expected)
    assert loaded.step(state, [0, 0, 0]).tolist() == [25, 55]


RESUME = """
import sys, numpy as np, recir
layer, state = recir.load_checkpoint(sys.argv[1])
rows = layer.run(state, *np.load(sys.argv[2]).values())
print(rows.tobytes().hex(), state.to_dict()["S"].tobytes().hex())
"""


def test_a_run_resumed_in_another_process_has_the_same_bits(path, tmp_path):
    sizes = {"heads": 3, "head_size": 20, "state_size": 5}
    weights, inputs = recir.cells.example_data("mamba2", tokens=12, **sizes)
    layer = recir.compile(recir.cells.mamba2(**sizes)).bind(weights)
    unbroken, state = layer.init(), layer.init()
    rows = layer.run(unbroken, *inputs)
    layer.run(state, *(x[:5] for x in inputs))
    layer.save(path, state)
    np.savez(tmp_path / "rest.npz", *(x[5:] for x in inputs))
    result = python(RESUME, path, tmp_path / "rest.npz")
    expected = [rows[5:].tobytes().hex(), unbroken.to_dict()["S"].tobytes().hex()]
    assert result.stdout.split() == expected, result.stderr


# A limit on file size stops a write half way: with an error if its signal is ignored, as on a full
# disk, and otherwise by killing the process on the spot.
SAVE_WITHOUT_ROOM = """
import resource, signal, sys, recir
layer, _ = recir.load_checkpoint(sys.argv[1], backend="reference")
state = layer.init(batch=1000)
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
layer.save(sys.argv[1], state)
"""


@posix
def test_a_full_disk_leaves_the_old_file_whole(layer, path):
    layer.save(path)
    old = path.read_bytes()
    assert "UsageError: cannot write" in python(SAVE_WITHOUT_ROOM, path, "SIG_IGN").stderr
    assert [file.read_bytes() for file in path.parent.iterdir()] == [old]


@posix
def test_a_kill_in_mid_write_leaves_the_old_file_whole(layer, path):
    layer.save(path)
    old = path.read_bytes()
    assert python(SAVE_WITHOUT_ROOM, path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert path.read_bytes() == old
    assert [file.stat().st_size for file in path.parent.glob(".*.tmp")] == [5000]
