import dataclasses
import itertools
import operator
import random
from functools import partial, reduce

import llvmlite.binding as llvm
import numpy as np
import pytest
from kernel_code import Sketch

from recir.codegen.numba.target import Target, host
from recir.compiler.heuristics import Heuristics
from recir.compiler.kernel import integers, math, routines
from recir.compiler.kernel.cleanups import cleanups
from recir.compiler.kernel.code import Address, Instruction, instructions
from recir.compiler.kernel.dump import dump
from recir.compiler.kernel.integers import Int, equal, inside, less
from recir.compiler.kernel.values import (
    BF16,
    F16,
    F32,
    I8,
    I32,
    I64,
    INTEGER,
    Array,
    Constant,
    Type,
    Value,
)
from recir.compiler.verify.kernel import check
from recir.errors import CompilerError
from recir.runtime import jit

BASELINE = dataclasses.replace(host(), cpu="generic", feature_flags="")
TARGETS = pytest.mark.parametrize("target", [host(), BASELINE], ids=["host", "baseline"])
INTEGER_OPS = [
    *((op, op) for op in (operator.add, operator.sub, operator.mul)),
    (integers.least, min),
    (integers.greatest, max),
    (less, operator.lt),
    (equal, operator.eq),
    (lambda a, b: inside(a, 7) + b, lambda a, b: (0 <= a < 7) + b),
    (lambda a, b: integers.select(a, b * 4, 8), lambda a, b: b * 4 if a else 8),
]


def random_form(rng, leaves, depth):
    """An `Int`, and its values at each point."""
    if not depth:
        (form, values), scale, shift = (
            rng.choice(leaves),
            rng.choice([1, -1, 4, 6]),
            rng.randint(-9, 9),
        )
        return form * scale + shift, [value * scale + shift for value in values]
    a, xs = random_form(rng, leaves, depth - 1)
    if rng.random() < 0.4:
        op, by = rng.choice([operator.floordiv, operator.mod]), rng.choice([1, 2, 3, 4, 8, 12])
        return op(a, by), [op(x, by) for x in xs]
    (b, ys), (ours, python) = (
        random_form(rng, leaves, rng.randrange(depth)),
        rng.choice(INTEGER_OPS),
    )
    return ours(a, b), [int(python(x, y)) for x, y in zip(xs, ys, strict=True)]


def ops_of(sketch):
    return [item.op for item in instructions(sketch.function().body)]


def test_integer_forms_keep_their_values_and_ranges():
    rng, sketch = random.Random(0), Sketch()
    out, a, b = sketch.array(I64), sketch.number(-3, 4), sketch.number(0, 5)
    points = list(itertools.product(range(-3, 5), range(6)))
    leaves = list(zip((a, b), zip(*points, strict=True), strict=True))
    forms = [random_form(rng, leaves, 3) for _ in range(400)]
    for form, values in forms:
        assert form.least <= min(values) and max(values) <= form.most
        for (x, y), value in list(zip(points, values, strict=True))[::5]:
            assert form.replaced({a.values[0]: x, b.values[0]: y}).known == value
    for position, (form, _) in enumerate(forms[:60]):
        sketch.store(out.after(position), form)
    run, got = sketch.compiled(), np.zeros((len(points), 60), np.int64)
    for row, point in zip(got, points, strict=True):
        run(row, *point)
    assert got.T.tolist() == [values for _, values in forms[:60]]


def test_divisions_and_range_tests_fold():
    sketch = Sketch()
    a, b = sketch.number(0, 9), sketch.number(0, 31)
    assert ((32 * a + b) // 32, (32 * a + b) % 32) == (a, b)
    assert [inside(x, 320).known for x in (32 * a + b, a - 10, a - 1)] == [1, 0, None]
    assert integers.least(16 * a, 48).is_multiple_of(16)


@TARGETS
@pytest.mark.parametrize("lanes", [16, 32])
def test_a_part_leaves_out_whole_registers_whichever_bound_is_known(target, lanes):
    sketch, edges = Sketch(), (0, 3, 8, 16, 23)
    loaded, stored, source, number = *(sketch.array() for _ in range(3)), sketch.number(0, 40)
    forms = [(edge, number) for edge in edges] + [(number, edge) for edge in edges]
    forms += [(a, integers.select(less(number, 9), b, 0)) for a in edges for b in edges if a < b]
    forms += itertools.combinations((*edges, 31), 2)
    for row, (start, stop) in enumerate(forms * 2):
        sketch.store(loaded.after(row * lanes), sketch.load(source, lanes, start, stop), lanes)
        sketch.store(stored.after(row * lanes), sketch.load(source, lanes), lanes, start, stop)
    run, values = sketch.compiled(target=target), np.arange(1, lanes + 1, dtype="f4")
    for given in (0, 5, 8, 16, 40):
        got = np.zeros((2, 2 * len(forms), lanes), "f4")
        run(*got, values, given)
        bounds = [[Int.of(n).replaced({number.values[0]: given}).known for n in f] for f in forms]
        want = [[x * (a <= k < b) for k, x in enumerate(values)] for a, b in bounds * 2]
        assert got.tolist() == [want, want]


@TARGETS
def test_stored_types_widen_exactly_and_call_no_library(target):
    sketch = Sketch()
    out, sources = sketch.array(), [sketch.array(element) for element in (F16, BF16, I8)]
    with sketch.loop(0, 2**16, 16) as at:
        for row, source in enumerate(sources):
            sketch.store(out.after(row * 2**16 + at), sketch.load(source.after(at), 16), 16)
    bits, got = np.arange(2**16, dtype=np.uint16), np.zeros((3, 2**16), "f4")
    sketch.compiled(target=target)(got, bits, bits, bits.astype("i1"))
    want = np.float32([bits.view("f2"), (bits.astype("u4") << 16).view("f4"), bits.astype("i1")])
    assert np.array_equal(np.isnan(got), np.isnan(want))
    assert np.array_equal(got.view("u4")[~np.isnan(want)], want.view("u4")[~np.isnan(want)])
    assert "__extend" not in jit.assembly(sketch.source(), "sketch", target)


@TARGETS
def test_strides_masks_and_gathers(target):
    sketch, strides = Sketch(), [-9, -2, -1, 0, 1, 3, 11]
    out, source, start, stop = sketch.array(), sketch.array(), sketch.number(), sketch.number()
    for row, stride in enumerate(strides):
        lanes = routines.load_strided(sketch, source.after(100), stride, 12, 10)
        sketch.store(out.after(12 * row), lanes, 12, 0, 10)
    sketch.store(out.after(84), sketch.load(source, 12, start, stop), 12)
    sketch.store(out.after(96), Constant.of(5.0), 12, start, stop)
    offsets = sketch.math("floor_index", sketch.load(source.after(200), 12))
    mask = sketch.apply("le", Constant.of(0, I32), offsets)
    sketch.store(out.after(108), sketch.gather(source, offsets, mask), 12)
    data, got = np.arange(1, 213, dtype="f4"), np.full((10, 12), -1, "f4")
    data[200:] = [0, -0.0, 0.9, 7.5, 199, -1e-9, -3, np.nan, np.inf, -np.inf, 3e9, 2]
    sketch.compiled(target=target)(got, data, 3, 7)
    assert got[:7].tolist() == [[101 + k * s for k in range(10)] + [-1, -1] for s in strides]
    assert got[7].tolist() == [0, 0, 0, 4, 5, 6, 7, 0, 0, 0, 0, 0]
    assert got[8].tolist() == [-1] * 3 + [5] * 4 + [-1] * 5
    assert got[9].tolist() == [1, 1, 1, 8, 200, 0, 0, 0, 0, 0, 0, 3]


@pytest.mark.parametrize("reverse", [False, True])
def test_loops_with_dynamic_bounds_carry_variables_and_store_integers(reverse):
    sketch = Sketch()
    out, start, stop = sketch.array(), sketch.number(0, 99), sketch.number(0, 99)
    digits = sketch.variable(sketch.load_integer(out, 0, 9))
    with sketch.loop(start, stop, 3, reverse=reverse) as at:
        sketch.assign(digits, sketch.read(digits) * 10 + at)
    sketch.store_integer(out, sketch.read(digits))
    run = sketch.compiled()
    for bounds in [(1, 8), (1, 7), (5, 5), (7, 2)]:
        run(got := np.int32([9]), *bounds)
        assert str(got[0]) == "9" + "".join(map(str, range(*bounds, 3)[:: 1 - 2 * reverse]))


@pytest.mark.parametrize(
    ("triple", "counter"),
    [("x86_64-unknown-linux-gnu", "rdtsc"), ("aarch64-unknown-linux-gnu", "CNTVCT_EL0")],
)
def test_the_clock_is_a_counter_that_any_process_may_read(triple, counter):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    sketch = Sketch()
    sketch.store(sketch.array(I64), sketch.value("clock", INTEGER))
    assert counter in jit.assembly(sketch.source(), "sketch", Target(triple, "generic", ""))


def random_memory_traffic(rng, sketch, arrays, counters, depth):
    def place():
        return rng.choice(arrays).after(rng.choice(counters) + rng.choice([0, 0, 2, 4]))

    for _ in range(rng.randint(2, 5)):
        if depth and rng.random() < 0.3:
            with sketch.loop(0, rng.choice([2, counters[1]])) as counter:
                random_memory_traffic(rng, sketch, arrays, [*counters, counter], depth - 1)
        elif depth and rng.random() < 0.2:
            with sketch.when(less(rng.choice(counters), 1)):
                random_memory_traffic(rng, sketch, arrays, counters, depth - 1)
        else:
            lanes, stop = rng.choice([1, 4]), rng.choice([None, None, 3])
            a, b = (sketch.load(place(), rng.choice([1, lanes]), 0, n) for n in (stop, None))
            sketch.store(place(), sketch.apply("sub", a, b), lanes, 0, rng.choice([None, 3]))


@pytest.mark.parametrize("seed", range(4))
def test_cleanups_change_no_result_where_addresses_may_meet(seed):
    rng, sketch = random.Random(seed), Sketch()
    first, second, shift = sketch.array(), sketch.array(size=12), sketch.number(0, 3)
    temporary = Address(Array("t", within=sketch.array().array, temporary=True), Int())
    for _ in range(5):
        random_memory_traffic(rng, sketch, [first, second, temporary], [Int(0), shift], 2)
    plain, cleaned = sketch.compiled(cleanups=()), sketch.compiled()
    assert ops_of(sketch).count("load") < sketch.source(()).count("load(")
    for number in range(4):
        want = np.random.default_rng(seed).random((3, 12), "f4")
        got = want.copy()
        plain(want[0], want[1], number, want[2])
        cleaned(got[0], got[1], number, got[2])
        assert np.array_equal(got[:2], want[:2])


@pytest.mark.parametrize("longest", [40, 100])  # a formula through the stack; 41 arguments
def test_a_long_kernel_is_cut_into_functions_that_give_the_same(longest):
    rng, sketch = random.Random(0), Sketch()
    sketch.cleanups = cleanups(Heuristics(longest_function=longest, outlined_length=30))
    arrays, shift = [sketch.array(), sketch.array()], sketch.number(0, 3)
    wide = [sketch.array() for _ in range(40)]
    with sketch.loop(0, 2) as trip:
        origin = sketch.integer(integers.least(shift, trip), 0, 1)
        for _ in range(4):
            random_memory_traffic(rng, sketch, arrays, [origin, shift], 1)
        sketch.store(arrays[0], reduce(partial(sketch.apply, "add"), map(sketch.load, wide)))
    assert ops_of(sketch).count("call") > 3
    want = np.random.default_rng(0).random((42, 12), "f4")
    got = want.copy()
    sketch.compiled(cleanups=())(*want[:2], 2, *want[2:])
    sketch.compiled()(*got[:2], 2, *got[2:])
    assert np.array_equal(got, want)


def test_cleanups_hoist_share_forward_and_drop():
    sketch = Sketch()
    out, x = sketch.array(), sketch.array()
    held = Address(Array("held", size=4, temporary=True), Int())
    with sketch.loop(0, 8) as at:
        square = sketch.apply("mul", sketch.load(x, 4), sketch.load(x, 4))
        sketch.math("exp", square)
        sketch.store(held, square, 4)
        sketch.store(out.after(4 * at), sketch.load(held, 4), 4)
    assert dump(sketch.function()).splitlines()[1:] == [
        "  v_1: f32x4 = load a_2[0]",
        "  v_2: f32x4 = mul v_1, v_1",
        "  for i_1 from 0 to 8:",
        "    store a_1[i_1 * 4], v_2 {4}",
    ]


def test_a_part_of_a_stored_vector_is_a_shuffle_until_it_is_overwritten():
    sketch = Sketch()
    out, x = sketch.array(), sketch.array()
    held = Address(Array("held", size=12, temporary=True), Int())
    sketch.store(held, sketch.load(x, 8), 8)
    sketch.store(out, sketch.load(held.after(2), 4), 4)
    sketch.store(out.after(4), sketch.load(held.after(5), 4, 0, 3, loose=True), 4, 0, 3)
    sketch.store(held.after(3), Constant.of(0.0))
    sketch.store(out.after(7), sketch.load(held.after(1), 4), 4)
    sketch.compiled()(found := np.zeros(11, "f4"), np.arange(8, dtype="f4"))
    assert found.tolist() == [2, 3, 4, 5, 5, 6, 7, 1, 2, 0, 4]
    assert ops_of(sketch).count("shuffle") == 2


def test_a_load_stays_in_a_loop_that_may_not_run_unless_it_cannot_fault():
    for size, outside in [(None, 0), (4, 1)]:
        sketch = Sketch()
        out, x = sketch.array(), sketch.array(size=size)
        with sketch.loop(0, sketch.number(0, 9)) as at:
            sketch.store(out.after(4 * at), sketch.load(x, 4), 4)
        assert sum(isinstance(item, Instruction) for item in sketch.function().body) == outside


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda s, x: s.apply("add", s.load(x, 4), s.load(x, 8)), "add: its types"),
        (lambda s, x: s.apply("mul", s.load(x), Constant.of(1, I32)), "mul: its types"),
        (lambda s, x: s.store(x, s.load(x, 8), 4), "store: its types"),
        (lambda s, x: s.shuffle([s.load(x, 4)], [4]), "shuffle: its types"),
        (lambda s, x: s.math("exp", s.load(x), s.load(x)), "math: its types"),
        (lambda s, x: s.apply("sqrt", s.series([1, 2])), "wrong kind"),
        (lambda s, x: s.store(x, Value(Type(F32), "stray")), "stray is out of scope"),
        (lambda s, x: s.store(s.array(F16), s.load(x)), "read-only"),
        (lambda s, x: s.load(Address(Array("lost"), Int())), "lost is unknown"),
        (lambda s, x: s.load(s.array(size=3), 4), "may reach outside"),
    ],
)
def test_the_checker_names_each_fault(fault, message):
    sketch = Sketch()
    fault(sketch, sketch.array())
    with pytest.raises(CompilerError, match=message):
        sketch.function(())


@pytest.mark.parametrize("width", [4, 16])
def test_the_library_is_well_typed(width):
    for name, lanes in itertools.product(math.FUNCTIONS, (1, 24)):
        check(math.define(name, lanes, width))
    for sizes in [(None,) * 4, (40, 3, 21, 3), (3, 40, 3, 21), (40, 24, 33, 19)]:
        check(routines.define(routines.Routine("transpose", sizes), width))
