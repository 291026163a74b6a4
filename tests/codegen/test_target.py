"""The cache sizes of the CPU, and what depends on them."""

from dataclasses import replace

import recir
from recir.api.internal import bound_of
from recir.codegen.numba.target import Target, data_caches, host
from recir.runtime import kernels


def test_the_data_caches_are_read_and_what_is_missing_keeps_its_usual_size(tmp_path):
    caches = [("Data", 1, "48K"), ("Instruction", 1, "64K"), ("Unified", 2, "2048K"), ("", 3, "")]
    for number, facts in enumerate(caches):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, fact in zip(("type", "level", "size"), facts, strict=True):
            (folder / name).write_text(f"{fact}\n")
    assert data_caches(tmp_path) == (48 * 2**10, 2 * 2**20, Target.caches[2])
    assert data_caches(tmp_path / "none") == Target.caches


def test_a_plan_on_disk_is_not_taken_for_other_caches(monkeypatch):
    node, (weights, _) = recir.cells.lstm(), recir.cells.example_data("lstm")
    blocks = []
    for second in (2**16, 2**26):
        target = replace(host(), caches=(2**15, second, 2**27))
        monkeypatch.setattr(kernels, "host", lambda target=target: target)
        blocks.append(bound_of(recir.compile(node).bind(weights)).kernels.run.interface.tokens)
    assert blocks[0] > blocks[1]
