"""The bundled conformance cases, and their way of comparing."""

import json

import numpy as np
import pytest

from recir.resources import data_folder


def cases(*files):
    found = (json.loads((data_folder("spec_cases") / file).read_text()) for file in files)
    return [pytest.param(case, id=case["name"]) for file in found for case in file["cases"]]


def assert_matches(actual, expected, tol=None):
    """Bit for bit, or within the spec's tolerance."""
    assert actual.shape == expected.shape
    if tol is None:
        bits = [np.where(np.isnan(x), 0xFFFFFFFF, x.view("u4")) for x in (actual, expected)]
        np.testing.assert_array_equal(*bits)
    else:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * scale)
