"""Arrays between canaries, which show a kernel's stray write and keep it from doing harm."""

from __future__ import annotations

import math

import numpy as np

from recir.errors import CompilerError
from recir.formats.arrays import aligned_empty, sparse_zeros

# Whatever a kernel should not read holds this. A zero or a NaN would often go unnoticed.
JUNK = np.float32(0.7390851)
_MARGIN = 1024  # floats on each side


class Padded:
    """An array of junk, or of zeros that take no memory, with junk on each side."""

    def __init__(self, shape: tuple[int, ...], is_sparse: bool = False) -> None:
        size = math.prod(shape) + 2 * _MARGIN
        whole = sparse_zeros((size,)) if is_sparse else aligned_empty(size)
        whole[: _MARGIN if is_sparse else size] = whole[-_MARGIN:] = JUNK
        self.array = whole[_MARGIN:-_MARGIN].reshape(shape)
        self.margins = whole[:_MARGIN], whole[-_MARGIN:]


def require_intact(*arrays: Padded) -> None:
    if any((margin != JUNK).any() for padded in arrays for margin in padded.margins):
        raise CompilerError("it writes outside its arrays")
