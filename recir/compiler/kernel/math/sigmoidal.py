"""tanh and erf: an odd polynomial near 0, and 1 less an exponentially small term beyond."""

from .exponential import exp_moderate
from .lanes import Lanes, polynomial

# tanh(x) / x, in x^2, for |x| < 0.625.
_TANH_NEAR = (1.0, -0.33333284, 0.13331485, -0.053742997, 0.020649062, -0.005715443)

# erf(x) / x - 1, in x^2, for |x| < 1.
_ERF_NEAR = (
    0.12837917,
    -0.37612626,
    0.11283579,
    -0.026853347,
    0.005187162,
    -0.0007997853,
    7.806903e-05,
)

# log(erfc(x)), in x - 1, for 1 <= x <= 4.
_LOG_ERFC = (-1.8496056, -2.63896, -0.8432181, -0.04104715, 0.009046319, -0.0011569681)


def sigmoid(x: Lanes) -> Lanes:
    return 1.0 / (x.like(1.0) + (-x).math("exp"))


def tanh(x: Lanes) -> Lanes:
    size = abs(x).at_most(10.0)  # the result has reached 1 by then
    near = size * polynomial(size * size, _TANH_NEAR)
    far = 1.0 - 2.0 / (exp_moderate(size + size) + 1.0)
    return _with_sign_of(x, far.replace(size < 0.625, near))


def erf(x: Lanes) -> Lanes:
    size = abs(x).at_most(4.0)  # the result has reached 1 by then
    near = size + size * polynomial(size * size, _ERF_NEAR)
    far = 1.0 - exp_moderate(polynomial(size - 1.0, _LOG_ERFC))
    return _with_sign_of(x, far.replace(size < 1.0, near))


def _with_sign_of(x: Lanes, size: Lanes) -> Lanes:
    return (size.bits() | x.sign_bit()).as_float()
