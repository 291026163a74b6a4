"""Fourier transforms, and resampling as a product with constants."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import OpCall, UnsupportedOp, axis_of, lowers
from recir.frontends.onnx.ops.windows import gathered
from recir.frontends.onnx.program import A, B, Value, constant
from recir.ir.fourier import transform

_TAPS = {"linear": 2, "cubic": 4}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _transformed(builder: ArrayBuilder, x: Value, length: int, kind: str) -> Value:
    """The DFT of `[..., term, part]` as `[..., result, part]`, with real and imaginary parts."""
    node = transform(kind, length, x.shape[-2:] if x.size else (1, 1))
    shape = (*x.shape[:-2], node.readout.target.shape[0], 1 if kind == "irfft" else 2)
    if not x.size:
        return np.zeros(shape, np.int64)
    rows = x.reshape(-1, *x.shape[-2:])
    return builder.inlined(node, {"x": rows}, len(rows))["y"].reshape(shape)


def _forward(builder: ArrayBuilder, x: Value, length: int, is_onesided: bool) -> Value:
    found = _transformed(builder, x, length, "rfft" if is_onesided and x.shape[-1] == 1 else "fft")
    return found[..., : length // 2 + 1, :] if is_onesided else found


def transformed_axis(call: OpCall) -> int:
    (axis,) = call.integers("axis", 2) or [-2]
    return axis_of(axis, len(call.operands[0].shape))


@lowers("DFT")
def _dft(call: OpCall) -> Value:
    axis, half = transformed_axis(call), call.attributes["onesided"]
    x = np.moveaxis(call.value(0), axis, -2)
    to_real = half and call.attributes["inverse"]
    (length,) = call.integers("length", 1) or [2 * (x.shape[-2] - 1) if to_real else x.shape[-2]]
    x = x[..., : length // 2 + 1 if to_real else length, :]
    if not call.attributes["inverse"]:
        return np.moveaxis(_forward(call.builder, x, length, half), -2, axis)
    return np.moveaxis(_transformed(call.builder, x, length, "irfft" if half else "ifft"), -2, axis)


@lowers("STFT")
def _stft(call: OpCall) -> Value:
    builder, window = call.builder, call.optional(2)
    (step,) = call.integers("step", 1) or [1]
    (length,) = call.integers("length", 3) or call.value(2).shape
    starts = np.arange(0, call.value(0).shape[1] - length + 1, step)
    builder.program.afford((len(starts), length))

    def frames_of(x: Value) -> Value:
        taps = [starts[:, None] + np.arange(length)]
        return np.moveaxis(
            gathered(builder, x.reshape(*x.shape[:2], -1).swapaxes(1, 2), taps), 1, -1
        )

    frames = builder.viewed(call.value(0), frames_of, 2, [1])
    if window is not None:
        frames = builder.map(A * B, frames, window[:, None])
    return _forward(builder, frames, length, call.attributes["onesided"])


def resized_axes(call: OpCall) -> dict[int, np.ndarray]:
    """The scale or the size of each axis that may change."""
    if call.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnsupportedOp("with tf_crop_and_resize")  # it changes axes that keep their size
    shape = call.operands[0].shape
    given = [call.fixed(place) for place in ((1,) if call.opset < 11 else (2, 3))]
    (wanted,) = (numbers for numbers in given if numbers is not None and numbers.size)
    axes = [axis_of(axis, len(shape)) for axis in call.attributes.get("axes", range(len(shape)))]
    return {
        axis: number
        for axis, number in zip(axes, wanted.reshape(-1, 1), strict=True)
        if number != (shape[axis] if wanted.dtype.kind == "i" else 1)
    }


def _coordinates(call: OpCall, size: int, wanted: np.ndarray) -> np.ndarray:
    """Where each result lies in the input, along one axis."""
    mode = call.attributes.get("coordinate_transformation_mode", "asymmetric")
    if wanted.dtype.kind == "i":
        length = count = wanted.item()
    else:
        length, count = size * wanted.item(), int((np.float32(size) * wanted).item())
    results = np.arange(count)

    def scaled(x: np.ndarray) -> np.ndarray:
        """Exact for a size. A float32 scale is rounded, as 1/3 is, so the quotient is too."""
        is_rounded = wanted.dtype.kind != "i" and call.attributes["mode"] == "nearest"
        return (constant(x) / wanted).astype(float) if is_rounded else x * size / length

    centred = scaled(results + 0.5) - 0.5
    coordinates = {
        "asymmetric": scaled(results),
        "half_pixel": centred,
        "half_pixel_symmetric": scaled(results - (count - 1) / 2) + (size - 1) / 2,
        "pytorch_half_pixel": centred if count > 1 else 0.0 * results,
        "tf_half_pixel_for_nn": scaled(results + 0.5),
        "align_corners": results * (size - 1) / max(count - 1, 1),
    }
    if mode not in coordinates:
        raise UnsupportedOp(f"with {mode}")
    return coordinates[mode]


def _nearest(call: OpCall, size: int, wanted: np.ndarray) -> np.ndarray:
    early = "floor" if wanted >= 1 else "ceil"  # before opset 11
    rounded = _ROUNDINGS[call.attributes.get("nearest_mode", early)]
    return rounded(_coordinates(call, size, wanted)).clip(0, size - 1).astype(int)


def _interpolation(call: OpCall, size: int, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions and weights of each result. The position -1 has no weight."""
    at, count = _coordinates(call, size, wanted)[:, None], _TAPS[call.attributes["mode"]]
    near = np.floor(at).astype(int) + np.arange(count) + 1 - count // 2
    d, a = abs(near - at), call.attributes.get("cubic_coeff_a", 0)
    cubic = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    shares, clamped = cubic if count == 4 else 1 - d, near.clip(0, size - 1)
    if call.attributes.get("exclude_outside"):
        shares = shares * (near == clamped)
        shares /= shares.sum(1, keepdims=True)
    # Neighbours beyond an end are the element at that end, which gets one column.
    taps, weights = np.full(near.shape, -1), np.zeros(near.shape)
    places = np.arange(len(near))[:, None], clamped % count
    taps[places] = clamped
    np.add.at(weights, places, shares)
    return np.where(abs(weights) > 1e-9, taps, -1), weights


def resampling(call: OpCall, size: int, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions and weights of each result along one axis. The position -1 has no weight."""
    given = call.attributes
    if given.get("antialias") or given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedOp("with antialias or a kept aspect ratio")
    if given["mode"] != "nearest":
        return _interpolation(call, size, wanted)
    taps = _nearest(call, size, wanted)[:, None]
    return taps, np.ones(taps.shape)


@lowers("Resize", "Upsample")
def _resize(call: OpCall) -> Value:
    builder, x = call.builder, call.value(0)
    for axis, wanted in resized_axes(call).items():
        taps, weights = resampling(call, x.shape[axis], wanted)
        line = gathered(builder, np.moveaxis(x, axis, -1), [taps])
        is_nearest = call.attributes["mode"] == "nearest"
        line = line[..., 0] if is_nearest else builder.dot(constant(weights), line)
        x = np.moveaxis(line, -1, axis)
    return x
