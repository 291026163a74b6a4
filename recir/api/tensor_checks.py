"""The checks that a precondition can name. Each returns what is wrong, in words, or None."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_LARGEST_MATRIX = 512  # the time to find eigenvalues grows with the cube
_MOST_SECTIONS = 128
_SQUARINGS = 16
_SLACK = 1e-5  # for a matrix or a pole that is meant to lie on the boundary
_DRIFT = 2.0**-12  # a repeated eigenvalue moves by a root of the rounding


def _rounding(values: np.ndarray) -> float:
    """The relative error of one operation in the type that the layer computes in."""
    return float(np.finfo(values.dtype).epsneg)


def _smallest(values: np.ndarray) -> float:
    return float(np.finfo(values.dtype).smallest_normal)


def _within(values: np.ndarray, low: float = -np.inf, high: float = np.inf) -> str | None:
    outside = values[(values < low) | (values > high)]
    if not outside.size:
        return None
    if low == high:
        return f"has {outside[0]!s} where {low:g} is expected"
    bound = f"below {low:g}" if outside[0] < low else f"above {high:g}"
    return f"has {outside[0]!s}, which is {bound}"


def _positive(values: np.ndarray) -> str | None:
    return f"has {values.min()!s}, which is not positive" if (values <= 0).any() else None


def _nonzero(values: np.ndarray) -> str | None:
    return None if values.all() else "has 0 where it must not"


def _not_tiny(values: np.ndarray, least: float) -> str | None:
    """Finds a positive value below `least`, a bound that is smaller in the float64 mode."""
    least *= _rounding(values) * 2**24
    tiny = values[(values > 0) & (values < least)]
    return f"has {tiny[0]!s}, which is between 0 and {least:g}" if tiny.size else None


def _not_all_negative(values: np.ndarray, fewest: int = 1) -> str | None:
    return "is negative throughout" if values.size >= fewest and (values < 0).all() else None


def _covariance(matrix: np.ndarray) -> str | None:
    slack = _SLACK * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > slack:
        return "is not symmetric"
    if np.linalg.eigvalsh(matrix.astype(float))[0] < -slack:
        return "has a negative eigenvalue"
    return None


def _innovation(
    prior: np.ndarray, design: np.ndarray, drift: np.ndarray, noise: np.ndarray, error: float
) -> str | None:
    """Whether the layer can invert a Kalman filter's H P H' + R, given P0, H, Q and R."""
    design, rounding, smallest = design.astype(float), _rounding(prior), _smallest(prior)
    both = design @ design.T + noise
    if abs(np.linalg.det(both)) <= rounding**2 * both.diagonal().prod():
        return "meets an H and an R that are singular together: give each measurement some noise"
    first = (design @ prior @ design.T).diagonal()
    later = (design @ drift @ design.T + noise).diagonal()
    if 0 < later.prod() < smallest or (first + later).prod() > 1 / smallest:
        return "and the other covariances are too far from 1: change the units"
    if (ratio := (first / later)[later > 0].max(initial=0)) * rounding > error:
        return f"is {ratio:.1g} times the noise, which rounding then hides: start less diffusely"
    return None


def _stable_poles(pairs: np.ndarray) -> str | None:
    return _growth(np.hypot(pairs[..., 0], pairs[..., 1]).max(), 1 + _SLACK, "a pole")


def _stable_matrix(matrix: np.ndarray) -> str | None:
    # Each power's norm bounds the eigenvalues, and the bound tends to the largest of them.
    is_large, power, log_bound = len(matrix) > _LARGEST_MATRIX, matrix, 0.0
    for squarings in range(1 + _SQUARINGS):
        norm = np.linalg.norm(power)
        log_bound += np.log(float(norm)) / 2**squarings
        if not log_bound > np.log1p(_DRIFT) * is_large:
            return None
        power = power / norm
        power = power @ power
    largest = (
        np.exp(log_bound) if is_large else np.abs(np.linalg.eigvals(matrix.astype(float))).max()
    )
    return _growth(largest, 1 + _DRIFT, "an eigenvalue")


def _stable_denominators(rows: np.ndarray, error: float = np.inf) -> str | None:
    """Each row is a filter's a. Rounding it may change the response by the share `error`."""
    order, dtype = int(max(np.flatnonzero(rows.any(axis=0)), default=0)), rows.dtype
    # Unless a0 is a power of two, it and the division by it are rounded too.
    rounding = _rounding(rows) * np.where(np.abs(np.frexp(rows[:, 0])[0]) == 0.5, 1, 3)
    rows = (rows[:, : order + 1] / rows[:, :1]).astype(float)
    finite = np.isfinite(rows).all(axis=1)
    rows, rounding = rows[finite], rounding[finite]
    if not order or not len(rows):
        return None
    if order > _LARGEST_MATRIX:
        is_damped = np.abs(rows[:, 1:]).sum(axis=1).max() <= 1  # as a comb filter is
        return None if is_damped else f"has the order {order}, too high to be shown stable"
    companions = np.tile(np.eye(order, k=-1), (len(rows), 1, 1))
    companions[:, 0] = -rows[:, 1:]
    poles = np.linalg.eigvals(companions)
    # An integrator or an oscillator has all its poles on the circle by design: their product is 1.
    last = rows[np.arange(len(rows)), order - (rows[:, ::-1] != 0).argmax(axis=1)]
    lossy = np.abs(last) != 1
    fault = _growth(np.abs(poles[lossy]).max(initial=0), 1, "a pole")
    if fault := fault or _growth(np.abs(poles).max(), 1 + _SLACK**0.5, "a pole"):
        return f"{fault} in {dtype}"
    # The denominator is least beside its poles.
    beside = np.exp(1j * np.angle(poles[lossy]))
    least = np.abs(beside[:, :, None] - poles[lossy][:, None, :]).prod(axis=2).min(axis=1)
    shares = rounding[lossy] * np.abs(rows[lossy]).sum(axis=1) / least
    if shares.max(initial=0) <= error:
        return None
    return (
        f"has poles so near the unit circle that {dtype} can change the response by "
        f"{min(shares.max(), 1):.0%}"
    )


def _quiet_cascade(sections: np.ndarray, error: float) -> str | None:
    """Later sections may amplify an earlier one's rounding to the share `error` of the output."""
    if len(sections) > _MOST_SECTIONS:
        return None
    dtype, rounding, smallest = sections.dtype, _rounding(sections), _smallest(sections)
    sections = (sections / sections[:, 3:4]).astype(float)
    poles = np.concatenate([np.roots(row[3:]) for row in sections])
    if not np.abs(poles).max() < 1:
        return None
    # A response changes fastest beside a pole, within its distance from the circle.
    beside = np.abs(np.angle(poles)) + np.linspace(-4, 4, 17)[:, None] * (1 - np.abs(poles))
    angles = np.unique(np.clip(np.append(beside, np.linspace(0, np.pi, 129)), 0, np.pi))
    delays = np.exp(-1j * np.outer(range(3), angles))
    below = np.abs(sections[:, 3:] @ delays) ** 2
    gains = np.abs(sections[:, :3] @ delays) ** 2 / below
    after = np.cumprod(np.vstack([np.ones_like(angles), gains[:0:-1]]), axis=0)[::-1] / below
    widths = np.gradient(angles) / np.pi
    powers = np.cumprod(gains, axis=0) @ widths
    if powers.min() < (smallest * rounding / error) ** 2:
        return f"has a gain that is too small for {dtype}"
    share = rounding * np.sqrt(powers @ (after @ widths) / powers[-1])
    return f"amplifies rounding to {min(share, 1):.0%} of the output" if share > error else None


def _growth(modulus: float, most: float, what: str) -> str | None:
    return f"is unstable: it has {what} of modulus {modulus:.7g}" if modulus > most else None


CHECKS: dict[str, Callable[..., str | None]] = {
    "within": _within,
    "positive": _positive,
    "nonzero": _nonzero,
    "not_tiny": _not_tiny,
    "not_all_negative": _not_all_negative,
    "covariance": _covariance,
    "innovation": _innovation,
    "stable_poles": _stable_poles,
    "stable_matrix": _stable_matrix,
    "stable_denominators": _stable_denominators,
    "quiet_cascade": _quiet_cascade,
}
