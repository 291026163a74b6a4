"""Single ops against ONNX Runtime and NumPy: special values, random attributes and old opsets."""

import itertools
import random

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import ml_dtypes
import onnx
from numpy.testing import assert_allclose, assert_array_equal
from onnx_graphs import graph, noise, session_of

import recir.onnx

SPECIAL = np.float32([np.nan, np.inf, 0, 1e-30, 0.3, 0.5, 1, 1.5, 2.5, 7, 60, 2**23 + 1, 3e38])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL[1:]])
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Log Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Tanh ThresholdedRelu"""
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Pow Sub"


def model_of(body, inputs, opset=17, **stored):
    declared = ", ".join(f"float{list(x.shape)} {name}" for name, x in inputs.items())
    return graph(f"({declared}) => (y) {{ {body} }}", opset, **stored)


def row_of(model, inputs, backend="reference"):
    layer = recir.onnx.load(model, state={}, backend=backend, cache=False)
    return layer.step(layer.init(), *(x.ravel() for x in inputs.values()))


def check(body, inputs, opset=17, **stored):
    model = model_of(body, inputs, opset, **stored)
    wanted = session_of(model).run(None, inputs)[0].astype(np.float32).ravel()
    assert_allclose(row_of(model, inputs), wanted, 1e-4, 1e-5, err_msg=body)


@pytest.mark.parametrize("op", UNARY.split())
def test_special_values_of_one_operand(op):
    check(f"y = {op}(x)", {"x": SPECIAL})


@pytest.mark.parametrize("op", BINARY.split())
def test_special_values_of_two_operands(op):
    x, z = np.meshgrid(SPECIAL, SPECIAL)
    check(f"y = {op}(x, z)", {"x": x, "z": z})


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = ReduceMax<axes = [2]>(x)", lambda x: x.max(2)),
        ("y = ReduceMin<axes = [2]>(x)", lambda x: x.min(2)),
        ("y = GlobalMaxPool(x)", lambda x: x.max(2)),
        ("y = MaxPool<kernel_shape = [4], pads = [1, 0]>(x)", lambda x: x.max(2)),
        ("y = PRelu(x, high)", lambda x: x),
        ("y = Clip(x, low, high)", lambda x: x.clip(0, 1)),
    ],
)
def test_an_extreme_keeps_nan_wherever_it_is(body, wanted):
    x = np.float32([list(itertools.permutations([np.nan, -np.inf, 2, 0.5], 3))])
    model = model_of(body, {"x": x}, low=np.float32(0), high=np.float32(1))
    assert_array_equal(row_of(model, {"x": x}), wanted(x).ravel())


def any_floats(count, seed=0):
    return np.random.default_rng(seed).integers(2**32, size=count, dtype=np.uint32).view(np.float32)


def assert_same_bits(found, wanted):
    assert_array_equal(found, wanted)
    assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (found, wanted)))


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("divisor", [None, 0.1, -1e-42, 3e38])
def test_fmod_is_exact(divisor, backend):
    pairs = zip(np.meshgrid(SPECIAL, SPECIAL), (any_floats(999), any_floats(999, 1)), strict=True)
    x, z = (np.concatenate([special.ravel(), drawn]) for special, drawn in pairs)
    stored = {} if divisor is None else {"z": (z := np.float32(divisor))}
    inputs = {"x": x} if stored else {"x": x, "z": z}
    found = row_of(model_of("y = Mod<fmod = 1>(x, z)", inputs, **stored), inputs, backend)
    with np.errstate(invalid="ignore"):
        assert_same_bits(found, np.fmod(x, z))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_cast_to_16_bits_rounds_to_even(dtype):
    """The inputs are each value of the type, each tie, and the neighbours of that."""
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(float)
        ties = np.float32([*(every[1:] + every[:-1]) / 2, 65520, 2.0**128 - 2.0**119])
        x = np.hstack(
            [every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), any_floats(999)]
        )
        inputs = {"x": x.astype(np.float32)}
        wanted = inputs["x"].astype(dtype).astype(np.float32)
    body = f"h = Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(x)"
    assert_same_bits(row_of(model_of(f"{body}  y = Cast<to = 1>(h)", inputs), inputs), wanted)


def test_nearest_resize_to_a_size_is_exact():
    settings = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
    for size, count in (20, 44), (21, 49), (28, 18), (30, 22):
        inputs = {"x": np.arange(size, dtype=np.float32)}
        model = model_of(f"y = Resize<{settings}>(x, , , count)", inputs, count=[count])
        assert_array_equal(row_of(model, inputs), np.arange(count) * size // count)


@pytest.mark.parametrize("seed", range(4))
def test_resize_with_random_attributes(seed):
    rng = random.Random(seed)
    for _ in range(25):
        x = noise(np.random.default_rng(seed), (1, 1, 4, rng.choice([4, 8, 12])))
        mode, opset = rng.choice(["nearest", "linear", "cubic"]), rng.choice([10, 11, 13, 19])
        scales = np.float32([1, 1, rng.choice([1, 2, 0.25]), rng.choice([0.5, 0.75, 1.5, 2, 3])])
        if opset == 10:
            body = f'y = Resize<mode = "{mode.replace("cubic", "linear")}">(x, scales)'
        else:
            placements = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
            placements += {11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}.get(
                opset, []
            )
            rounding = rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
            body = f"""y = Resize<mode = "{mode}", nearest_mode = "{rounding}",
                coordinate_transformation_mode = "{rng.choice(placements)}",
                cubic_coeff_a = {rng.choice([-0.5, -0.75])},
                exclude_outside = {int(mode == "cubic" and rng.random() < 0.5)}>(x, roi, scales)"""
        check(body, {"x": x}, opset, scales=scales, roi=np.float32([]))


def test_slices_from_and_to_any_place():
    x, places = np.arange(5, dtype=np.float32), [-20, -6, -5, -1, 0, 4, 5, 20]
    for start, end, step in itertools.product(places, places, [-2, 1]):
        body = "a = Slice(x, s, e, z, t)  b = Slice(c, s, e, z, t)  y = Concat<axis = 0>(a, x, b)"
        check(body, {"x": x}, c=x + 9, s=[start], e=[end], z=[0], t=[step])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_an_op_on_constants_has_the_meaning_of_its_opset(op, opset, dtype):
    c = noise(np.random.default_rng(0), (2, 3, 2)).astype(dtype)
    inputs = {"x": np.float32([0])}
    model = model_of(f"s = {op}(c)  f = Cast<to = 1>(s)  y = Add(x, f)", inputs, opset, c=c)
    assert_allclose(row_of(model, inputs), session_of(model).run(None, inputs)[0].ravel(), 2e-3)


@pytest.mark.parametrize("opset", [10, 13, 19, 21])
def test_quantised_weights(opset):
    inputs, q = {"x": np.float32([[1, 2, 3, 4]])}, np.int8([[10, -20, 30, 127], [-128, 0, 1, 2]])
    ways = [("", np.float32(0.1), np.int8(3))]
    ways += [("<axis = 0>", np.float32([0.1, 2]), np.int8([3, -1]))] * (opset >= 13)
    ways += [("<block_size = 2>", np.float32([[1, 2], [3, 4]]), q[:, :2])] * (opset >= 21)
    for attributes, scale, zero in ways:
        body = f"w = DequantizeLinear{attributes}(q, scale, zero)  y = Mul(x, w)"
        check(body, inputs, opset, q=q, scale=scale, zero=zero)


@pytest.mark.parametrize(
    ("body", "opsets"),
    [
        ("y = Softmax(x)", [11, 13]),
        ("y = LogSoftmax<axis = 1>(x)", [11, 13]),
        ("y = Hardmax<axis = 1>(x)", [11, 13]),
        ("y = Clip<min = -0.2, max = 0.3>(x)", [9]),
        ("y = Clip(x, , high)", [11, 13]),
        ("y = Pad<pads = [0, 1, 2, 0, 0, 1], value = 3.0>(x)", [9]),
        ("y = Pad(x, pads, high)", [11, 19]),
        ("y = ReduceSum<axes = [1]>(x)", [11]),
        ("y = ReduceSum(x, axes)", [13]),
        ("y = ReduceMax<axes = [1]>(x)", [13]),
        ("y = ReduceMax(x, axes)", [18, 20]),
        ("y = Slice<starts = [1], ends = [9], axes = [2]>(x)", [9]),
        ("y, z = Split<axis = 2, split = [1, 3]>(x)", [11]),
        ("y, z = Split<axis = 1, num_outputs = 2>(x)", [18]),
        ("y = Upsample(x, scales)", [9]),
    ],
)
def test_ops_whose_form_changes_with_the_opset(body, opsets):
    stored = {"high": np.float32(0.3), "pads": [0, 1, 2, 0, 0, 1], "axes": [1]}
    for opset in opsets:
        x = noise(np.random.default_rng(0), (2, 3, 4))
        check(body, {"x": x}, opset, scales=np.float32([1, 1, 2.5]), **stored)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("output", ["y, i", "v, y"])
def test_top_k_takes_the_first_of_equals(output, largest):
    x = np.float32([[1, -np.inf, 3, 1, 3], [-np.inf, -np.inf, 0, np.inf, np.inf]]).T
    check(f"{output} = TopK<axis = 0, largest = {largest}>(x, k)", {"x": x}, k=[4])


def test_elements_are_gathered_at_indices_known_at_run_time():
    inputs = {"x": noise(np.random.default_rng(0), (3, 4)), "z": np.float32([[-3, 2], [0, -1]])}
    for axis in 0, 1:
        check(f"i = Cast<to = 7>(z)  y = GatherElements<axis = {axis}>(x, i)", inputs)


def test_a_signal_of_rank_2():
    x = noise(np.random.default_rng(0), (1, 16))
    model = model_of("y = STFT(x, hop, , size)", {"x": x}, hop=8, size=8)
    spectra = np.fft.rfft(x.reshape(2, 8))
    wanted = np.stack([spectra.real, spectra.imag], -1)
    assert_allclose(row_of(model, {"x": x}), wanted.ravel(), atol=1e-5)


def test_samples_of_16_bits_and_sparse_weights():
    model = graph("(int16[3] x) => (y) { r = Transpose(x)  f = Cast<to = 1>(r)  y = Mul(f, w) }")
    parts = (onnx.numpy_helper.from_array(a, "w") for a in (np.float32([2, 3]), np.int64([0, 2])))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    assert row_of(model, {"x": np.int16([-32768, 5, 7])}).tolist() == [-65536, 0, 21]


@pytest.mark.parametrize("op", ["Conv<{}>(x, w)", "MaxPool<kernel_shape = [3], {}>(x)"])
def test_an_empty_auto_pad_leaves_the_pads(op):
    x = noise(np.random.default_rng(0), (1, 2, 5))
    check("y = " + op.format('auto_pad = "", pads = [2, 1]'), {"x": x}, w=(2, 2, 3))


@pytest.mark.parametrize("axes", [[2, 1], [3, 0], [-1, 1]])
@pytest.mark.parametrize("operand", ["x", "c"])
@pytest.mark.parametrize("opset", [9, 11])
def test_axes_in_any_order(axes, operand, opset):
    body = f"""u = Unsqueeze<axes = {axes}>({operand})  s = Squeeze<axes = {axes}>(u)
               p = Shape(u)  q = Shape(s)  y = Concat<axis = 0>(p, q)"""
    check(body, {"x": np.ones((2, 3), np.float32)}, opset, c=np.ones((2, 3), np.int64))


@pytest.mark.parametrize(
    "body",
    [
        "c = Cast<to = 3>(x)  f = DequantizeLinear(c, s)  y = QuantizeLinear(f, s)",
        """c = Cast<to = 2>(m)  a = Constant<value = uint8 {3}>()  b = Constant<value = int8 {3}>()
           f = DequantizeLinear(c, s, a)  y = QuantizeLinear(f, s, b)""",
    ],
)
def test_requantising_to_another_type_saturates(body):
    check(body, {"x": np.float32([-5, 0, 5]), "m": np.float32([200, 0, 5])}, s=np.float32(0.5))


@pytest.mark.parametrize("operand", ["x", "c"])
def test_one_hot_truncates_its_indices(operand):
    x, stored = (
        np.float32([-2.5, -1, -0.5, 0.5, 2.5]),
        {"n": np.float32(3), "v": np.float32([2, 5])},
    )
    check(f"y = OneHot({operand}, n, v)", {"x": x}, c=x, **stored)


@pytest.mark.parametrize(("rounding", "wanted"), [("ceil", [0, 1, 2, 2]), ("floor", [0, 0, 1, 2])])
def test_a_symmetric_resize_is_exact_at_whole_positions(rounding, wanted):
    """The positions are 0, 2/3, 4/3 and 2."""
    settings = 'coordinate_transformation_mode = "half_pixel_symmetric", '
    settings += f'nearest_mode = "{rounding}"'
    inputs = {"x": np.float32([0, 1, 2])}
    model = model_of(f"y = Resize<{settings}>(x, , s)", inputs, 19, s=np.float32([1.5]))
    assert row_of(model, inputs).tolist() == wanted


def test_a_group_norm_of_opset_18_has_a_scale_for_each_group():
    x = noise(np.random.default_rng(0), (1, 4, 3))
    check("y = GroupNormalization<num_groups = 2>(x, w, b)", {"x": x}, 18, w=(2,), b=(2,))
