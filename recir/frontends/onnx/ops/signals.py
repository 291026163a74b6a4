"""Fourier transforms and resampling, as products with constants."""

from __future__ import annotations

import numpy as np
import onnx

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import Call, Unsupported, axis_of, lowers
from recir.frontends.onnx.library import evaluated
from recir.frontends.onnx.ops.windows import gathered
from recir.frontends.onnx.program import A, B, Value, constant, is_constant

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def _rotations(builder: ArrayBuilder, results: int, terms: int, length: int) -> np.ndarray:
    builder.program.afford((results, terms, 4))
    turns = np.outer(np.arange(results), np.arange(terms)) % length / length
    # Rounding makes the quarter turns exact.
    return np.exp(-2j * np.pi * turns).round(15)


def _transformed(builder: ArrayBuilder, x: Value, basis: np.ndarray) -> Value:
    """From `[..., term, part]` to `[..., result, part]`; the parts are real and imaginary."""
    blocks = np.array([[basis.real, -basis.imag], [basis.imag, basis.real]])
    matrix = constant(blocks.transpose(0, 2, 3, 1)[..., : x.shape[-1]])
    return builder.dot(matrix, x[..., None, None, :, :], 2).swapaxes(-1, -2)


def transformed_axis(call: Call) -> int:
    (axis,) = call.integers("axis", 2) or [-2]
    return axis_of(axis, len(call.operands[0].shape))


@lowers("DFT")
def _dft(call: Call) -> Value:
    axis, half = transformed_axis(call), call.attributes["onesided"]
    x = np.moveaxis(call.value(0), axis, -2)
    to_real = half and call.attributes["inverse"]
    (length,) = call.integers("length", 1) or [2 * (x.shape[-2] - 1) if to_real else x.shape[-2]]
    x = x[..., : length // 2 + 1 if to_real else length, :]
    results = length // 2 + 1 if half and not to_real else length
    basis = _rotations(call.builder, results, x.shape[-2], length)
    if call.attributes["inverse"]:
        basis = basis.conj() / length
    if not to_real:
        return np.moveaxis(_transformed(call.builder, x, basis), -2, axis)
    basis *= np.where(2 * np.arange(x.shape[-2]) % length, 2, 1)  # each stands for its mirror too
    matrix = constant(np.stack([basis.real, -basis.imag], -1)[..., : x.shape[-1]])
    return np.moveaxis(call.builder.dot(matrix, x[..., None, :, :], 2)[..., None], -2, axis)


@lowers("STFT")
def _stft(call: Call) -> Value:
    builder, window = call.builder, call.optional(2)
    (step,) = call.integers("step", 1) or [1]
    (length,) = call.integers("length", 3) or call.value(2).shape
    results = length // 2 + 1 if call.attributes["onesided"] else length
    basis = _rotations(builder, results, length, length)
    starts = np.arange(0, call.value(0).shape[1] - length + 1, step)
    builder.program.afford((len(starts), length))

    def frames_of(x: Value) -> Value:
        taps = [starts[:, None] + np.arange(length)]
        return np.moveaxis(
            gathered(builder, x.reshape(*x.shape[:2], -1).swapaxes(1, 2), taps), 1, -1
        )

    frames = builder.viewed(call.value(0), frames_of, 2, [1])
    if window is not None and is_constant(window):
        basis *= window
    elif window is not None:
        frames = builder.map(A * B, frames, window[:, None])
    return _transformed(builder, frames, basis)


def resized_axes(call: Call) -> dict[int, np.ndarray]:
    """The scale or the size of each axis that may change."""
    shape = call.operands[0].shape
    given = [call.fixed(place) for place in ((1,) if call.opset < 11 else (2, 3))]
    (wanted,) = (numbers for numbers in given if numbers is not None and numbers.size)
    axes = [axis_of(axis, len(shape)) for axis in call.attributes.get("axes", range(len(shape)))]
    return {
        axis: number
        for axis, number in zip(axes, wanted.reshape(-1, 1), strict=True)
        if number != (shape[axis] if wanted.dtype.kind == "i" else 1)
    }


def _resampler(call: Call, size: int, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions and weights of each result along one axis, found by resizing combs."""
    settings = {k: v for k, v in call.attributes.items() if k != "axes"}
    if call.opset < 11:
        rounding = "floor" if wanted >= 1 else "ceil"
        settings |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    node = onnx.helper.make_node("Resize", [], ["resized"], **settings)
    steering = [None, None, wanted] if wanted.dtype.kind == "i" else [None, wanted]
    count, positions = _TAPS[settings["mode"]], np.arange(size, dtype=float)

    def resized(line: np.ndarray) -> np.ndarray:
        return evaluated(node, max(call.opset, 13), [line, *steering])[0]

    combs = [(positions % count == tooth).astype(float) for tooth in range(count)]
    weights = np.stack([resized(comb) for comb in combs], 1)
    moments = np.stack([resized(comb * positions) for comb in combs], 1)
    taps = np.divide(moments, weights, out=np.full(weights.shape, -1.0), where=abs(weights) > 1e-9)
    return taps.round().astype(int), weights


@lowers("Resize", "Upsample")
def _resize(call: Call) -> Value:
    builder, given, x = call.builder, call.attributes, call.value(0)
    if given.get("antialias") or given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("with antialias or a kept aspect ratio")
    if given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unsupported("with tf_crop_and_resize")
    for axis, wanted in resized_axes(call).items():
        taps, weights = _resampler(call, x.shape[axis], wanted)
        near = gathered(builder, np.moveaxis(x, axis, -1), [taps])
        line = near[..., 0] if given["mode"] == "nearest" else builder.dot(constant(weights), near)
        x = np.moveaxis(line, -1, axis)
    return x
