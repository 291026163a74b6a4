import ast
import graphlib
import re
from functools import cache
from pathlib import Path

import pytest
from processes import in_another_process

import recir

PACKAGE = Path(recir.__file__).parent
# A part may import the parts before it.
LAYERS = (
    "_version errors inputs resources lazy garbage fpmode ir reference frontends.language formats "
    "schedule compiler codegen runtime codegen.c.export api progress checkpoint chaining cells "
    "njit documents tools frontends.onnx onnx frontends.amps amp frontends "
    "torch dask cli __init__ __main__"
)
ORDER = LAYERS.split()


@cache
def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imports_of(path):
    package = ["recir", *path.relative_to(PACKAGE).parts[:-1]]
    for item in ast.walk(tree_of(path)):
        if isinstance(item, ast.Import):
            yield from (alias.name.split(".") for alias in item.names)
        elif isinstance(item, ast.ImportFrom):
            base = package[: len(package) + 1 - item.level] if item.level else []
            module = item.module.split(".") if item.module else []
            yield from ([*base, *module, alias.name] for alias in item.names)


def part_named(names):
    """The longest of the parts that a module's name, less `recir`, starts with."""
    prefixes = (".".join(names[:length]) for length in range(len(names), 0, -1))
    return next((prefix for prefix in prefixes if prefix in ORDER), None)


def part_of(path):
    return part_named(path.relative_to(PACKAGE).with_suffix("").parts)


@pytest.fixture(scope="module")
def edges():
    return {
        (part_of(path), tuple(name)) for path in PACKAGE.rglob("*.py") for name in imports_of(path)
    }


def test_imports_point_one_way(edges):
    inner = {(part, part_named(name[1:])) for part, name in edges if name[0] == "recir"}
    upwards = {
        (part, used) for part, used in inner if used and ORDER.index(used) > ORDER.index(part)
    }
    assert not upwards


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def test_no_modules_import_in_a_circle():
    """Imports inside functions and for type checking count too."""
    modules = {module_of(path): path for path in PACKAGE.rglob("*.py")}
    graph = {}
    for module, path in modules.items():
        named = (".".join(n if ".".join(n) in modules else n[:-1]) for n in imports_of(path))
        graph[module] = {n for n in named if n in modules}
    graphlib.TopologicalSorter(graph).prepare()  # raises with the circle


def test_features_leave_the_private_fields_of_the_api_alone():
    classes = (recir.Recurrence, recir.Layer, recir.State)
    private = {name for kind in classes for name in dir(kind) if re.fullmatch(r"_[a-z]\w*", name)}
    found = [
        f"{path.relative_to(PACKAGE)}: {ast.unparse(item)}"
        for path in PACKAGE.rglob("*.py")
        if part_of(path) != "api"
        for item in ast.walk(tree_of(path))
        if isinstance(item, ast.Attribute)
        and item.attr in private
        and ast.unparse(item.value) not in ("self", "cls", "super()")
    ]
    assert found == []


def test_only_the_jit_imports_numba_or_llvm(edges):
    parts = {part for part, name in edges if name[0] in ("numba", "llvmlite")}
    assert parts <= {"codegen", "runtime", "njit"}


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
    members = [name for kind in classes for name in dir(kind) if not name.startswith("_")]
    assert all(hasattr(recir, name) for name in recir.__all__)
    assert [name for name in (*recir.__all__, *members) if name not in manual] == []
