import json
import pickle
import tracemalloc
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from fuzz.data import same_bits
from gguf_files import QUANTS, random_blocks, write_gguf
from nodes import product_node
from safetensors.numpy import save_file

import recir
from recir.formats.stored import RAW_DTYPES, as_stored, of_planes, stack, widen
from recir.formats.tensors import open_tensors

Type = gguf.GGMLQuantizationType
W = np.random.default_rng(0).standard_normal((6, 64), np.float32)
NUMPY_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
PARTS = {"weight": W[:, :4].copy(), "bias": W[:, 5].copy()}


def assert_holds(tensor, kind, expected):
    assert (tensor.type, tensor.shape) == (kind, expected.shape)
    np.testing.assert_array_equal(tensor.values(), expected, strict=True)
    np.testing.assert_array_equal(np.asarray(tensor), expected, strict=True)
    for start, stop in [(0, None), (1, 2), (1, 99), (2, 2)]:
        rows = tensor.rows(start, stop)
        assert rows.dtype == RAW_DTYPES[kind] and rows.flags.c_contiguous
        np.testing.assert_array_equal(widen(rows, kind), expected[start:stop], strict=True)


def in_gguf(folder, name):
    raw = gguf.quantize(W, Type[name])
    path = write_gguf(folder / f"{name}.gguf", {"pad": W, "w": (raw, Type[name])})
    return open_tensors(path).stored("w"), gguf.dequantize(raw, Type[name])


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_1"])
def test_a_gguf_tensor_keeps_its_type_in_any_shape_that_keeps_its_blocks(tmp_path, name):
    tensor, expected = in_gguf(tmp_path, name)
    assert_holds(tensor, name, expected)
    odd = tensor.reshape((32, 12))
    assert_holds(odd, "F32" if name in QUANTS else name, expected.reshape(32, 12))
    assert_holds(odd.reshape((3, 4, 32)), name, expected.reshape(3, 4, 32))


@pytest.mark.parametrize("name", [*QUANTS, "IQ4_NL"])
def test_any_quantised_block_keeps_its_bits(tmp_path, name):
    size = gguf.GGML_QUANT_SIZES[Type[name]][1]
    raw = np.random.default_rng(0).integers(256, size=(64, 3 * size), dtype=np.uint8)
    raw[:4, :2] = np.array([[0.0], [-0.0], [6e-8], [-65504]], "<f2").view(np.uint8)
    tensor = open_tensors(write_gguf(tmp_path / "w.gguf", {"w": (raw, Type[name])})).stored("w")
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(raw, Type[name])
    assert tensor.type == name.replace("IQ4_NL", "Q8_0")
    planes = tensor.planes()
    for each in tensor, of_planes(tensor.shape, tensor.type, planes):
        same_bits(each.values(), expected)
        same_bits(each.reshape((each.size // 12, 12)).rows(5, 70).ravel(), expected.ravel()[60:840])
    most = {"Q2_K": 1.2, "IQ4_NL": 2}.get(name, 1.11)
    assert sum(plane.nbytes for plane in planes.values()) <= most * raw.nbytes


@pytest.mark.parametrize(
    ("names", "common"),
    [
        (["Q4_K", "Q6_K"], "Q6_KM"),
        (["Q4_K", "Q5_K"], "Q5_K"),
        (["Q2_K", "Q3_K"], "Q3_KM"),
        (["Q3_K", "Q4_K"], "Q5_KM"),
        (["Q4_0", "Q4_1"], "Q5_M"),
        (["Q5_0", "Q8_0"], "Q8_0"),
        (["Q5_1", "Q8_0"], "Q8_M"),
        (["Q4_K", "Q8_0"], "F32"),
    ],
)
def test_a_stack_of_quantised_types_takes_the_smallest_that_holds_them(tmp_path, names, common):
    given = {name: random_blocks(np.random.default_rng(0), name, (40, 512)) for name in names}
    source = open_tensors(write_gguf(tmp_path / "w.gguf", given))
    both = stack([source.stored(name) for name in names])
    expected = np.stack([gguf.dequantize(*given[name]) for name in names])
    assert both.type == common
    same_bits(both.values(), expected)
    layer = recir.compile(product_node(80, 512)).bind({"W": both.reshape((80, 512))})
    same_bits(layer.weights["W"], expected.reshape(80, 512))


@pytest.mark.parametrize("kind", [*NUMPY_TYPES, "F64"])
def test_files_and_arrays_keep_their_type(tmp_path, kind):
    array = W.astype(NUMPY_TYPES.get(kind, np.float64))
    save_file({"pad": W, "w": array}, tmp_path / "w.safetensors")
    if kind != "BF16":
        np.savez_compressed(tmp_path / "w.npz", w=array)
        np.save(tmp_path / "w.npy", array)
        np.save(tmp_path / "w.fortran.npy", np.asfortranarray(array))
    sources = [*tmp_path.iterdir(), {"w": array}, {"w": np.asfortranarray(array)}]
    for source in map(open_tensors, sources):
        tensor = source.stored(max(source.names))
        assert_holds(tensor, kind.replace("F64", "F32"), array.astype(np.float32))


@pytest.mark.parametrize("kind", NUMPY_TYPES)
def test_arrays_are_not_copied(kind):
    array = W.astype(NUMPY_TYPES[kind])
    assert np.shares_memory(as_stored(array, "w").rows(1, 3), array)
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(torch.tensor(W).to(getattr(torch, array.dtype.name)))
    assert as_stored(parameter, "w").rows().ctypes.data == parameter.data_ptr()
    assert_holds(as_stored(parameter.T, "w"), kind, array.astype(np.float32).T)


def test_a_stack_keeps_a_common_type_and_widens_mixed_ones(tmp_path):
    (q8, q8_values), (half, half_values) = in_gguf(tmp_path, "Q8_0"), in_gguf(tmp_path, "F16")
    assert_holds(stack([q8, q8, q8]), "Q8_0", np.stack([q8_values] * 3))
    mixed, expected = stack([q8, half, q8]), np.stack([q8_values, half_values, q8_values])
    assert_holds(mixed, "F32", expected)
    assert_holds(mixed.reshape((4, 288)), "F32", expected.reshape(4, 288))
    with pytest.raises(recir.UsageError, match="cannot stack"):
        stack([q8, half.reshape((64, 6))])


def test_a_q8_0_tensor_that_release_0_1_0_pickled_opens():
    tensor = pickle.loads(
        (Path(__file__).parents[1] / "data/q8_0_tensor_0.1.0.pickle").read_bytes()
    )
    codes = gguf.quants.np_roundf((np.arange(128) % 13 - 6) * 127 / 6).astype(np.float32)
    assert_holds(tensor, "Q8_0", codes.reshape(2, 64) / 128)


def test_pieces_cover_a_file_without_holding_it(tmp_path):
    array = np.arange(2**23, dtype=np.float32).reshape(-1, 512)
    save_file({"w": array}, tmp_path / "w.safetensors")
    tensor, seen = open_tensors(tmp_path / "w.safetensors").stored("w"), 0
    tracemalloc.start()
    for start, rows in tensor.pieces(multiple=24):
        assert start == seen and start % 24 == 0
        seen += len(rows)
        assert np.array_equal(rows, array[start:seen])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen == len(array) and peak < array.nbytes / 3


def test_a_file_that_was_replaced_is_not_read(tmp_path):
    save_file({"w": W}, tmp_path / "w")
    tensor = open_tensors(tmp_path / "w").stored("w")
    save_file({"a": W, "w": W}, tmp_path / "w")
    with pytest.raises(recir.UsageError, match="has changed"):
        tensor.values()


@pytest.fixture(scope="module")
def rec():
    return recir.compile(recir.cells.conv1d_causal(channels=6), backend="reference")


def test_a_mapping_may_hold_stored_tensors(rec):
    layer = rec.bind({name: as_stored(array, name) for name, array in PARTS.items()})
    np.testing.assert_equal(dict(layer.weights), PARTS)


def write_shards(folder, suffix):
    if suffix == "gguf":
        writer = gguf.GGUFWriter(folder / "model.gguf", "test", split_max_tensors=1)
        writer.add_array("widths", [3, 4])
        for name, array in PARTS.items():
            writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    else:
        for number, name in enumerate(PARTS, 1):
            save_file({name: PARTS[name]}, folder / f"model-0000{number}-of-00002.safetensors")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_any_shard_or_the_folder_stands_for_the_model(rec, tmp_path, suffix):
    first, second = write_shards(tmp_path, suffix)
    for path in (first, second, tmp_path):
        np.testing.assert_equal(dict(rec.bind(path).weights), PARTS)
    if suffix == "gguf":
        assert open_tensors(second).metadata["widths"] == [3, 4]
    second.unlink()
    np.testing.assert_array_equal(open_tensors(first).read("weight"), PARTS["weight"])
    for path in (first, tmp_path):
        with pytest.raises(recir.UsageError, match=f"one of 2 shards.*{second.name}"):
            rec.bind(path)


def test_numbered_files_that_repeat_a_name_are_each_on_their_own(tmp_path):
    for number in (1, 2):
        save_file({"w": number * W}, tmp_path / f"part-{number}-of-2.safetensors")
    np.testing.assert_array_equal(open_tensors(tmp_path / "part-1-of-2.safetensors").read("w"), W)
    with pytest.raises(recir.UsageError, match="'w' is in both"):
        open_tensors(tmp_path)


def test_an_index_names_the_shards(rec, tmp_path):
    save_file({"weight": PARTS["weight"], "bias": W}, tmp_path / "a.safetensors")
    save_file({"bias": PARTS["bias"]}, tmp_path / "b.safetensors")
    with pytest.raises(recir.UsageError, match="several models"):
        rec.bind(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    files = {"bias": "b.safetensors", "weight": "a.safetensors"}
    index.write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    for path in (index, tmp_path):
        np.testing.assert_equal(dict(rec.bind(path).weights), PARTS)
    for shard, message in [
        ("b.safetensors", "which lacks it"),
        ("c.safetensors", "No such file"),
        ("../a.safetensors", "outside its folder"),
        (3, "must map"),
    ]:
        index.write_text(json.dumps({"weight_map": {**files, "weight": shard}}))
        with pytest.raises(recir.UsageError, match=message):
            rec.bind(index)


def test_a_state_does_not_replace_narrow_weights_under_a_damaged_manifest(tmp_path):
    node = {"in": ["x"], "index": {"o": 512, "i": 512}, "inputs": ["x[i]"]}
    node |= {"weights": {"W[o,i]": "W"}, "update": ["h[o] = sum(i, W[o,i] * x[i])"]}
    weights = write_gguf(
        tmp_path / "w.gguf", {"W": random_blocks(np.random.default_rng(0), "Q8_0", (512, 512))}
    )
    layer = recir.compile(node | {"readout": "y[o] = h[o]"}).bind(weights)
    layer.save(path := tmp_path / "layer")
    damaged = path.read_bytes().replace(b"flush_subnormals", b"flush_subnormalz")
    path.write_bytes(damaged)
    assert b'"codes.W"' in damaged
    with pytest.raises(recir.CheckpointError, match="corrupted"):
        layer.init().save(path)
    assert path.read_bytes() == damaged
