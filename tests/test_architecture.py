import ast
from pathlib import Path

import pytest
from processes import in_another_process

import recir

PACKAGE = Path(recir.__file__).parent
# A part may import the parts before it.
LAYERS = (
    "_version errors resources lazy fpmode ir reference frontend formats schedule passes codegen "
    "runtime engine checkpoint api cells documents conformance bench tuning adapter torch dask cli "
    "__init__ __main__"
)
ORDER = LAYERS.split()
# `State.save` and `Layer.save` reach the checkpoint format, which has to make states and layers.
EXCEPTIONS = {("checkpoint", "api")}


def imports_of(path):
    package = ["recir", *path.relative_to(PACKAGE).parts[:-1]]
    for item in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(item, ast.Import):
            yield from (alias.name.split(".") for alias in item.names)
        elif isinstance(item, ast.ImportFrom):
            base = package[: len(package) + 1 - item.level] if item.level else []
            module = item.module.split(".") if item.module else []
            yield from ([*base, *module, alias.name] for alias in item.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


@pytest.fixture(scope="module")
def edges():
    return {
        (part_of(path), tuple(name)) for path in PACKAGE.rglob("*.py") for name in imports_of(path)
    }


def test_imports_point_one_way(edges):
    inner = {
        (part, name[1])
        for part, name in edges
        if name[0] == "recir" and set(name[1:2]) & set(ORDER)
    }
    upwards = {(part, used) for part, used in inner if ORDER.index(used) > ORDER.index(part)}
    assert upwards == EXCEPTIONS


def test_only_the_runtime_imports_numba_or_llvm(edges):
    assert {part for part, name in edges if name[0] in ("numba", "llvmlite")} == {"runtime"}


def test_the_reference_shares_no_code_with_the_compiler(edges):
    used = {name[1] for part, name in edges if part == "reference" and name[0] == "recir"}
    assert used <= {"reference", "ir", "fpmode", "errors"}


def test_checking_a_node_loads_nothing_heavy():
    in_another_process("""
import sys, recir
assert recir.check(recir.cells.mamba1()) == []
assert not {"numba", "llvmlite", "torch", "dask", "gguf", "rich", "matplotlib"} & set(sys.modules)
""")


def test_every_public_name_exists_and_is_documented():
    manual = (PACKAGE.parent / "docs" / "api.md").read_text(encoding="utf-8")
    classes = (recir.Recurrence, recir.Layer, recir.State)
    members = [name for kind in classes for name in vars(kind) if not name.startswith("_")]
    assert all(hasattr(recir, name) for name in recir.__all__)
    assert [name for name in (*recir.__all__, *members) if name not in manual] == []
