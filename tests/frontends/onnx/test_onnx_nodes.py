"""A sample of ONNX's backend node tests; `python tests/support/onnx_nodes.py` runs them all."""

import re
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("onnx")

import onnx_nodes

from recir.frontends.onnx.call import LOWERINGS

MODULES = """argmax averagepool batch_normalization clip conv convtranspose cumsum einsum gather
    gemm gru instance_normalization
    layernormalization lstm matmul maxpool pad prelu reducemean reshape rnn
    scan scatternd slice softmax split transpose where"""


def test_a_sample_of_the_standards_cases():
    passed = Counter()
    for case in onnx_nodes.cases_of(MODULES.split()):
        if "_expanded" not in case.name and "_large" not in case.name:
            try:
                onnx_nodes.check(case)
            except onnx_nodes.Skip:
                continue
            passed[onnx_nodes.op_of(case)] += 1
    assert len(passed) >= len(MODULES.split())


def test_the_docs_list_each_op_that_has_a_lowering():
    page = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text(encoding="utf-8")
    assert not set(LOWERINGS) - set(re.findall(r"\w+", page.partition("\n## Ops\n")[2]))
