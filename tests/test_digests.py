"""The bits of the first release. `python tests/digests.py` checks more ways and sizes."""

import digests
import numpy as np
import pytest

SMALL = [name for name in digests.CASES if name.startswith("small/")]


@pytest.mark.parametrize("name", SMALL)
def test_rows_keep_their_bits(name):
    case = digests.CASES[name]
    assert digests.digest(digests.run(*digests.layer_and_inputs(case))) == case["rows"]


def test_a_digest_tells_zeros_apart_but_not_nans():
    zero, negative_zero, nan, negative_nan = (
        digests.digest([np.float32([value])]) for value in (0.0, -0.0, np.nan, -np.nan)
    )
    assert zero != negative_zero and nan == negative_nan
