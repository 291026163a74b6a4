"""Distributions for example data. Each is a function of a random generator and a shape."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

Shape = tuple[int, ...]
Draw = Callable[[Generator, Shape], np.ndarray]

# The coefficients of a higher order, rounded to f32, can put a pole outside the unit circle.
_HIGHEST_STABLE_ORDER = 6


def normal(mean: float = 0.0, std: float = 1.0) -> Draw:
    return lambda rng, shape: mean + std * rng.standard_normal(shape, np.float32)


def uniform(low: float, high: float) -> Draw:
    return lambda rng, shape: low + (high - low) * rng.random(shape, np.float32)


def log_uniform(low: float, high: float, sign: int = 1) -> Draw:
    exponent = uniform(float(np.log(low)), float(np.log(high)))
    return lambda rng, shape: sign * np.exp(exponent(rng, shape))


def fan_in(axis: int) -> Draw:
    """Scaled so that a sum over `axis` keeps its input's variance."""
    return lambda rng, shape: normal(std=shape[axis] ** -0.5)(rng, shape)


def unit(rng: Generator, shape: Shape) -> np.ndarray:
    """Vectors of length 1 along the last axis."""
    values = rng.standard_normal(shape)
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def orthogonal(gain: float) -> Draw:
    return lambda rng, shape: gain * np.linalg.qr(rng.standard_normal(shape)).Q


def positive_definite(scale: float) -> Draw:
    def draw(rng: Generator, shape: Shape) -> np.ndarray:
        root = rng.standard_normal(shape)
        return scale * (np.eye(shape[0]) + root @ root.T / shape[0])

    return draw


def stable_poles(rng: Generator, shape: Shape) -> np.ndarray:
    """Complex numbers just inside the unit circle, as (re, im) along the last axis."""
    modulus, phase = rng.uniform(0.9, 0.999, shape[:-1]), rng.uniform(0, np.pi, shape[:-1])
    return np.stack([modulus * np.cos(phase), modulus * np.sin(phase)], axis=-1)


def low_pass_sections(rng: Generator, shape: Shape) -> np.ndarray:
    """Rows (b0, b1, b2, 1, a1, a2) of second-order Butterworth filters."""
    return np.stack([butterworth(2, cut).ravel() for cut in rng.uniform(0.05, 0.6, shape[0])])


def low_pass_polynomials(rng: Generator, shape: Shape) -> np.ndarray:
    """Rows b and a of one Butterworth filter, padded with zeros past the highest stable order."""
    order = min(shape[1] - 1, _HIGHEST_STABLE_ORDER)
    rows = np.zeros(shape)
    rows[:, : order + 1] = butterworth(order, rng.uniform(0.2, 0.6))
    return rows


def butterworth(order: int, cutoff: float) -> np.ndarray:
    """Rows b and a of a low-pass, by the bilinear transform; `cutoff` is a fraction of Nyquist."""
    angles = np.pi * (2 * np.arange(order) + order + 1) / (2 * order)
    analog_poles = np.tan(np.pi * cutoff / 2) * np.exp(1j * angles)
    a = np.poly((1 + analog_poles) / (1 - analog_poles)).real
    b = np.poly(-np.ones(order))
    return np.stack([b * a.sum() / b.sum(), a])


LOG_DECAY = log_uniform(0.001, 0.5, sign=-1)
RATE = uniform(0.05, 0.95)
