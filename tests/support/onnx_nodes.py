"""ONNX's own backend node tests, on recir.

    python tests/support/onnx_nodes.py [PATTERN] [--backend numba] [--verbose]

Operands are the layer's inputs, but for those that set a size, which are given as constants. A case
with floats and integers is also run with the integers as constants. A case is skipped only for a
reason that the case itself or recir's own refusal gives; any other error is a failure.
"""

import argparse
import importlib
import re
import sys
import warnings
from collections import Counter, defaultdict

import numpy as np
import onnx
from nodes import assert_prints_back
from onnx.backend.test.case import node as generators

import recir
import recir.onnx
from recir.api.internal import core_of

# Floats that set a size.
STEERING = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (1,), "Range": (0, 1, 2)}
KNOWN = {
    "test_log1p_near_negative_one_float64": "an operand that float32 cannot tell from -1",
    "test_scan_sum": "the Scan of opset 8",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case divides by positions beyond the padding, which ONNX Runtime and recir do not"
    ),
}
UNSUPPORTED = "the graph uses what recir does not support: "


class Skip(Exception):
    pass


def cases_of(modules=None):
    """Making all cases takes a minute, so the quick tests name a few of their modules."""
    with warnings.catch_warnings(action="ignore"):
        if modules is None:
            return generators.collect_testcases(None)
        for module in modules:
            importlib.import_module(f"{generators.__name__}.{module}")
    return list(generators._NodeTestCases)


def op_of(case):
    """A case whose function has been written out counts under no op of its own."""
    return case.model.graph.node[0].op_type if "_expanded" not in case.name else "(expanded)"


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value)


def narrowed(case, given):
    """Some ops have cases in float64 alone, so a case all in that type is run in float32."""
    floats = {array.dtype.name for array in given if array.dtype.kind not in "biu"}
    if floats != {"float64"} or len(case.model.graph.node) > 1 or "Cast" in op_of(case):
        return given
    for value in case.model.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return [array.astype(np.float32) if array.dtype == float else array for array in given]


def splits(case, given):
    """Ways to part the operands into inputs and constants, by name. The first must not fail."""
    graph = case.model.graph
    first = graph.node[0]
    steering = [name for k, name in enumerate(first.input) if k in STEERING.get(first.op_type, ())]
    named = {value.name: array for value, array in zip(graph.input, given, strict=True)}
    able = [
        n for n, array in named.items() if is_float32(array) and array.size and n not in steering
    ]
    floats = [name for name in able if named[name].dtype.kind not in "biu"]
    for fed in dict.fromkeys(
        map(tuple, filter(None, [floats or [n for n in able if n == graph.input[0].name], able]))
    ):
        yield {n: named[n] for n in fed}, {n: x for n, x in named.items() if n not in fed}


def is_float32(array):
    """Whether a row can hold it."""
    if array.dtype.kind in "iu":
        return all(abs(int(number)) <= 2**24 for number in array.flat)
    return array.dtype.name in ("float32", "float16", "bfloat16", "bool")


def check(case, backend="reference"):
    """Raises Skip, or fails."""
    graph = case.model.graph
    if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
        raise Skip("a sequence or an optional as an input or an output")
    if case.name in KNOWN:
        raise Skip(KNOWN[case.name])
    for given, wanted in case.data_sets:
        given, wanted = list(map(as_array, given)), [w for w in map(as_array, wanted) if w.size]
        ways = list(splits(case, narrowed(case, given)))
        if not ways:
            raise Skip("no operand that has elements and that a row can hold")
        if not wanted:
            raise Skip("only empty outputs")
        compare(loaded(case, *ways[0], backend), ways[0][0], case, given, wanted)
        for fed, constants in ways[1:]:
            try:
                layer = loaded(case, fed, constants, backend)
            except (Skip, recir.UsageError):  # some of the integers set a size
                continue
            compare(layer, fed, case, given, wanted)


def loaded(case, fed, constants, backend):
    shapes = {name: array.shape for name, array in fed.items()}
    try:
        return recir.onnx.load(
            case.model, state={}, shapes=shapes, constants=constants, backend=backend, cache=False
        )
    except recir.UsageError as error:
        if not str(error).startswith(UNSUPPORTED):
            raise
        first = re.sub(r" \(\d+\).*", "", str(error).removeprefix(UNSUPPORTED))
        raise Skip(f"not supported: {first}") from None


def compare(layer, fed, case, given, wanted):
    assert_prints_back(core_of(layer).written)
    try:
        row = layer.step(layer.init(), *(a.astype(np.float32).ravel() for a in fed.values()))
    except recir.UsageError as error:
        if "cannot hold" in str(error) and not all(map(is_float32, wanted)):
            raise Skip("an integer result that a row cannot hold") from None
        raise
    assert [part.shape for part in layer.recurrence.outputs] == [w.shape for w in wanted]
    for got, want in zip(np.split(row, np.cumsum([w.size for w in wanted])), wanted, strict=False):
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want.ravel())
            continue
        # recir keeps float32 where the case rounds each step to 16 bits.
        coarsest = {array.dtype.name for array in (*given, want)}
        slack = 2**-6 if "bfloat16" in coarsest else 2**-9 if "float16" in coarsest else 0
        want = want.astype(np.float32).ravel()
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        atol = max(case.atol, (slack + 2**-22) * largest)
        np.testing.assert_allclose(got, want, max(case.rtol, slack), atol)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--backend", default="reference")
    parser.add_argument("--verbose", action="store_true", help="name each skipped case")
    args = parser.parse_args()
    passed, skipped, failed = Counter(), defaultdict(list), 0
    for case in cases_of():
        if not re.search(args.pattern, case.name):
            continue
        try:
            check(case, args.backend)
            passed[op_of(case)] += 1
        except Skip as reason:
            skipped[str(reason)].append(case.name)
        except Exception as error:
            failed += 1
            print(
                f"FAILED {case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            )
    print("Passed:", ", ".join(f"{op} {count}" for op, count in sorted(passed.items())))
    for reason, names in sorted(skipped.items()):
        print(f"{len(names):5} skipped, {reason}", *(names if args.verbose else ()))
    total = sum(map(len, skipped.values()))
    print(f"onnx {onnx.__version__}: {passed.total()} passed, {total} skipped, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
