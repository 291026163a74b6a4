"""What each pass does to a program. `test_agreement` shows that none of it changes a result."""

import itertools

import pytest
from nodes import node_of, product_node

import recir
from recir.compiler.analysis.dependence import sequential_groups
from recir.compiler.buffers import Role, StoredType
from recir.compiler.choices import Choices
from recir.compiler.heuristics import DEFAULTS
from recir.compiler.machine import Machine
from recir.compiler.plan import Loop, Order, Range, walk
from recir.compiler.planner import Planner
from recir.compiler.program import Kind, Streams
from recir.compiler.schedule.axes import add_tokens
from recir.compiler.simplify.align import align
from recir.compiler.simplify.dead import drop_dead
from recir.compiler.simplify.hoist import hoist
from recir.compiler.simplify.inline import inline
from recir.compiler.simplify.lower import token_program
from recir.compiler.simplify.merge import merge_indices
from recir.compiler.simplify.split import split
from recir.compiler.state.expansion import record_states
from recir.compiler.state.in_place import place_states
from recir.frontends import language
from recir.ir import Sum, postorder
from recir.ir.text import spell

TIME = "#t"
FEW_REGISTERS = Machine(vector_width=8, register_file=16)


def program_of(raw):
    return token_program(language.build(raw))


def vector_node(update, readout="y[i] = s[i]", **sections):
    return node_of({"i": 200, "j": 200}, ["x[i]"], update, readout, **sections)


def planner_of(cell, **choices):
    raw = recir.cells.get(cell) if isinstance(cell, str) else cell
    return Planner(language.build(raw), Choices(**choices))


def bodies(program):
    return {statement.name: spell(statement.body) for statement in program.statements}


def loops_around(plan, name):
    (path,) = (path for statement, path in walk(plan.nests) if statement.name == name)
    return path


def loop_names(plan, name):
    return [loop.along.name for loop in loops_around(plan, name)]


def test_lowering_decides_what_is_known():
    raw = node_of({"i": 4, "o": 1}, ["x[i]"], ["s[i] = x[i + 4] + sum(o, x[o] * o)"], "y[i] = s[i]")
    assert bodies(program_of(raw)) == {"s'": "0 + (0 + x[0] * 0)", "y": "s'[i]"}


def test_dead_lets_are_dropped_and_unread_states_are_not():
    raw = vector_node(["s[i] = x[i]", "t[i] = a[i]"], let=["a[i] = 1", "b[i] = 2", "c[i] = b[i]"])
    assert list(bodies(drop_dead(program_of(raw)))) == ["a", "s'", "t'", "y"]


def test_indices_that_stay_together_are_merged():
    def shape_of_state(update):
        raw = node_of({"h": 5, "e": 3}, ["x[h,e]", "g[h]"], [update], "y[h,e] = s[h,e]")
        return merge_indices(program_of(raw)).buffers["s"].shape

    assert shape_of_state("s[h,e] = s[h,e] + x[h,e] * g[0]") == (15,)
    for apart in ("g[h]", "e", "x[h,e + 1]", "s[0,0]", "x[e,h]"):
        assert shape_of_state(f"s[h,e] = x[h,e] * {apart}") == (5, 3)


def test_splitting_leaves_no_sum_inside_a_body():
    program = split(program_of(recir.cells.kalman()))
    assert not any(isinstance(e, Sum) for s in program.statements for e in postorder(s.body))
    assert sum(s.kind is Kind.SUM for s in program.statements) == str(recir.cells.kalman()).count(
        "sum("
    )


def test_invariants_are_lifted():
    found = bodies(split(program_of(recir.cells.gla())))
    assert found["S#1"] == "exp(g[h,d])"
    assert found["S'"] == "S#1[h,d] * S[h,d,e] + k[h,d] * v[h,e]"


def test_common_parts_are_computed_once():
    raw = vector_node(
        ["s[i] = exp(x[i]) + sum(j, x[j])", "t[i] = exp(x[i]) * sum(j, x[j])"],
    )
    texts = list(bodies(split(program_of(raw))).values())
    assert sum("exp" in text for text in texts) == 1
    assert texts.count("x[j]") == 1


def test_a_state_sized_let_is_inlined_and_a_costly_one_is_not():
    found = bodies(inline(split(program_of(recir.cells.gated_delta_rule())), DEFAULTS))
    assert "Sd" not in found
    assert found["S'"] == "Sd#1[h] * S[h,d,e] + k[h,d] * u[h,e]"
    costly = vector_node(["s[i,j] = a[i,j]"], "y[i] = s[i,0]", let=["a[i,j] = tanh(s[i,j] + x[i])"])
    assert "a" in bodies(inline(split(program_of(costly)), DEFAULTS))


def test_weight_only_work_moves_to_bind():
    prepare, rest = hoist(split(program_of(recir.cells.mamba2())), DEFAULTS)
    assert list(bodies(prepare).values()) == ["-exp(A_log[h])"]
    assert "A_log" not in rest.buffers


def test_an_outer_product_of_weights_stays_in_the_step():
    raw = node_of(
        {"i": 512, "j": 512},
        ["x[i]"],
        ["s[i,j] = a[i] * a[j] + s[i,j] * x[i]"],
        "y[i] = s[i,0]",
        weights={"a[i]": "a"},
    )
    assert not hoist(split(program_of(raw)), DEFAULTS)[0].statements


def test_indices_are_aligned_with_the_tensor_that_they_walk():
    raw = vector_node(["s[i] = x[i]"], "y[j] = s[j] * 2")
    assert bodies(align(program_of(raw)))["y"] == "s'[i] * 2"


@pytest.mark.parametrize(
    ("update", "in_place"),
    [
        (["s[i] = s[i] + x[i]"], ["s"]),
        (["s[i] = s[i - 1] + s[i - 2] + x[i]"], ["s"]),
        (["s[i] = s[i - 1] + s[i + 1]"], []),
        (["s[i] = s[0] + x[i]"], []),
        (["s[i,j] = s[j,i]", "t[i] = x[i]"], ["t"]),
        (["s[i] = t[i]", "t[i] = s[i] + x[i]"], ["s"]),
        (["s[i] = x[i]", "t[i] = s[i + 1]"], ["s", "t"]),
    ],
)
def test_updates_are_in_place_where_that_is_safe(update, in_place):
    program = place_states(program_of(vector_node(update, "y[i] = x[i]")))
    assert [s for s in program.updates if program.buffers[f"{s}'"].home] == in_place


def test_a_shift_in_place_decides_which_way_its_loop_runs():
    def plan_for(shifted):
        update = [f"s[i,j] = where(j, s[i,{shifted}], x[i])"]
        return planner_of(vector_node(update, "y[i] = sum(j, s[i,j])"), moving=False).step

    ahead, behind = plan_for("j + 1"), plan_for("j - 1")
    assert loops_around(ahead, "s'") == loops_around(ahead, "y")
    assert [loop.reverse for loop in loops_around(behind, "s'")] == [False, True]
    assert [loop.reverse for loop in loops_around(behind, "y")] == [False, False]


def test_readers_of_the_old_state_run_before_it_is_overwritten():
    program = place_states(program_of(vector_node(["s[i] = x[i]", "t[i] = s[i + 1]"])))
    assert list(bodies(program)) == ["t'", "s'", "y"]


@pytest.mark.parametrize(
    ("cell", "state", "lane"),
    [("mamba1", "s", "c"), ("mamba2", "S", "p"), ("rwkv7", "S", "e"), ("kalman", "P", "t")],
)
def test_the_lane_index_is_free_in_the_sums(cell, state, lane):
    assert {
        s.lane.name for s in planner_of(cell).step.program.statements if s.name == f"{state}'"
    } == {lane}


def test_each_state_gets_the_lane_index_that_suits_it():
    raw = node_of(
        {"m": 64, "d": 128, "e": 128},
        ["k[d]", "v[e]", "a[m]"],
        ["K[m,d] = a[m] * K[m,d] + k[d]", "V[m,e] = a[m] * V[m,e] + v[e]"],
        "y[e] = sum(m, p[m] * V[m,e])",
        let=["p[m] = exp(sum(d, K[m,d] * k[d]))"],
    )
    lanes = {s.name: s.lane.name for s in planner_of(raw).step.program.statements}
    assert (lanes["K'"], lanes["V'"]) == ("m", "e")


@pytest.mark.parametrize("cell", recir.cells.names())
def test_the_main_loops_of_every_cell_are_vectorised(cell):
    statements = planner_of(cell).step.program.statements
    # The row that comes into a history may have to be stored element by element.
    computed = (s for s in statements if not s.name.endswith(".new"))
    wide = [s for s in computed if any(index.size >= 16 for index in s.free)]
    assert all(s.lane is not None and s.lane != s.over for s in wide)
    largest = max(s.points for s in statements)
    if cell not in ("rfft", "irfft"):  # their rows interleave real and imaginary parts
        assert not any(s.kind is Kind.TRANSPOSE and s.points == largest for s in statements)


def test_the_layout_does_not_depend_on_the_spelling():
    layouts = set()
    for order in itertools.permutations("hde"):
        at = ",".join(order)
        raw = node_of(
            {"h": 4, "d": 32, "e": 256},
            ["k[h,d]", "v[h,e]"],
            [f"S[{at}] = S[{at}] + k[h,d] * v[h,e]"],
            f"y[h,e] = sum(d, k[h,d] * S[{at}])",
        )
        layout = planner_of(raw).step.layouts["S"]
        layouts.add((frozenset(zip(order, layout.strides, strict=True)), layout.block_stride))
    assert layouts == {(frozenset({("h", 8192), ("d", 64), ("e", 1)}), 2048)}


def test_a_fixed_layout_is_transposed_rather_than_gathered():
    statements = planner_of("mamba2").buffers.program.statements
    assert [s.across.name for s in statements if s.kind is Kind.TRANSPOSE] == ["n"]


def test_lets_update_and_readout_share_their_loops():
    plan = planner_of("mamba1").step
    assert len(plan.nests) == 1
    assert loops_around(plan, "s'") == loops_around(plan, "y#1")
    assert len(planner_of("mamba1", fuse=False).step.nests) == len(plan.program.statements)


def test_a_read_of_a_neighbour_prevents_fusion():
    assert len(planner_of(vector_node(["s[i] = x[i]"], "y[i] = s[i + 1]")).step.nests) == 2


def test_a_fused_temporary_is_one_vector():
    assert planner_of("mamba1").step.layouts["delta"].size == 64


def test_lets_whose_lifetimes_do_not_overlap_share_scratch():
    lets = ["a0[i] = x[i] * s[i]", *(f"a{n + 1}[i] = a{n}[i + 1] * 2" for n in range(8))]
    plan = planner_of(vector_node(["s[i] = a8[i - 1]"], let=lets)).step
    assert len({plan.scratch[f"a{n}"] for n in range(9)}) == 2
    assert plan.scratch["a0"] != plan.scratch["a1"]


@pytest.mark.parametrize(
    ("size", "widths"), [(3, [4]), (65, [80]), (130, [48, 48, 48]), (257, [64] * 4 + [1])]
)
def test_blocks_are_even(size, widths):
    blocks = Choices().blocks(size)
    assert [blocks.width] * (blocks.number - 1) + [blocks.last or blocks.width] == widths


def test_tiny_loops_are_unrolled():
    assert loops_around(planner_of("conv1d_causal").step, "xx")[-1].is_unrolled
    assert not loops_around(planner_of("mamba1").step, "s'")[-1].is_unrolled


def test_only_independent_loops_alternate():
    assert [
        loop.order is Order.ALTERNATING for loop in loops_around(planner_of("gla").step, "S'")
    ] == [
        True,
        True,
        False,
    ]


def test_weights_far_beyond_the_last_cache_do_not_alternate():
    near, far = (large_product(machine=Machine(third_level=n)).step for n in (2**18, 2**16))
    assert (near.nests[0].order, far.nests[0].order) == (Order.ALTERNATING, Order.FORWARD)


def test_an_input_projection_takes_many_tokens_at_once():
    plan = planner_of("lstm").run
    projection, recurrent = loops_around(plan, "z#1"), loops_around(plan, "z#2")
    assert [(x.along.name, x.jam >= 4) for x in projection[-2:]] == [(TIME, True), ("m", False)]
    assert recurrent[0].along.name == TIME


def test_a_product_that_is_a_states_update_takes_many_tokens_too():
    node = vector_node(["s[i] = sum(j, W[i,j] * x[j])"], weights={"W[i,j]": "W"})
    assert loops_around(planner_of(node).run, "s#1")[-2].jam >= 4


def test_time_is_tiled_inside_independent_blocks():
    assert loop_names(planner_of("gla").run, "S'") == ["h", "e", TIME, "d"]
    assert loop_names(planner_of("gla", tile_time=False).run, "S'")[0] == TIME


def test_time_stays_outermost_when_the_state_fits_the_cache():
    plan = planner_of("hgrn").run
    assert loop_names(plan, "h'") == [TIME, "c"]


def test_vectors_are_halved_where_that_keeps_a_tiles_weights_in_the_cache():
    def width(cell, state):
        return planner_of(cell).step.layouts[state].block

    assert (width("s4d", "re"), width("mamba1", "s")) == (32, 64)


def test_vectors_narrow_where_a_loop_would_outgrow_the_registers():
    lets = ["u[p,n] = a[n] * s[p,n] + x[p]", "v[p,n] = a[n] * z[p,n] - x[p]"]
    update = ["s[p,n] = b[n] * u[p,n] - v[p,n]", "z[p,n] = u[p,n] + b[n] * v[p,n]"]
    readout = "y[p] = sum(n, a[n] * s[p,n] + b[n] * z[p,n])"
    node = node_of({"p": 128, "n": 8}, ["x[p]", "a[n]", "b[n]"], update, readout, let=lets)
    plans = [planner_of(node, machine=machine).step for machine in (Machine(), FEW_REGISTERS)]
    assert [plan.choices.registers for plan in plans] == [4, 2]


def test_a_stereo_filter_writes_its_rows_in_its_one_loop():
    assert len(planner_of("biquad_cascade").run.nests) == 1


@pytest.mark.parametrize(("cell", "state"), [("hgrn", "h'"), ("mamba1", "s'")])  # tiled, too
def test_a_kernel_on_listed_rows_prefetches_the_next_tokens(cell, state):
    wanted = loops_around(planner_of(cell).indexed, state)[1].prefetches
    assert wanted and all(read.subscripts[0].offset == 1 for read in wanted)


def large_product(**choices):
    return planner_of(product_node(512, 512), **choices)


def prefetches_of(plan):
    return [p for s, path in walk(plan.nests) if s.over for p in path[-1].prefetches]


def test_tiles_of_tokens_share_out_the_prefetch_of_the_next_panel():
    plan = large_product().run
    (wanted,) = prefetches_of(plan)
    assert (wanted.start.tensor, wanted.tiles, wanted.back) == ("W@0", plan.tokens, 0)


@pytest.mark.parametrize(("machine", "panel"), [(Machine(), 64), (FEW_REGISTERS, 16)])
def test_a_panel_is_as_wide_as_a_tile(machine, panel):
    planner = large_product(machine=machine)
    path = next(path for s, path in walk(planner.run.nests) if s.over)
    assert planner.step.layouts["W@0"].block == path[0].width == panel


def test_a_run_widens_each_panel_of_codes_once_for_all_its_tiles():
    plan = large_product(machine=FEW_REGISTERS).storing({"W": "Q8_0"}).run
    (widening,) = plan.program.readers["W@0"]
    (total,) = plan.program.readers[widening.name]
    assert plan.tokens not in widening.loops and plan.layouts[widening.name].size == 16 * 512
    assert [loop.jam for loop in loops_around(plan, total.name)] == [1, 6, 1]


def test_a_small_state_does_not_hold_a_large_one_back():
    program = split(program_of(recir.cells.rg_lru()))
    together, apart = (
        [{s.name for s in group} for group in sequential_groups(timed, timed.statements)]
        for timed in (add_tokens(each, 8) for each in (program, record_states(program, DEFAULTS)))
    )
    assert any({"h'", "seen'"} <= names for names in together)
    assert not any({"h'", "seen'"} <= names for names in apart)


def test_a_batch_shares_weights_or_takes_its_lanes_from_the_streams():
    jammed = [
        loop for _, path in walk(planner_of("lstm").batch.nests) for loop in path if loop.jam > 1
    ]
    assert [type(loop.along) for loop in jammed] == [Streams, Streams]
    tiny = planner_of("biquad_cascade").batch
    assert {s.lane for s in tiny.program.statements} == {tiny.streams}
    assert planner_of("gla").batch is None


def test_the_backward_pass_is_vectorised_and_pruned():
    planner = planner_of("gla")
    whole = planner.backward(frozenset("qkvgS"))
    assert all(s.lane for s in whole.program.statements)
    assert any(isinstance(nest, Loop) and nest.along.name == "h" for nest in whole.nests)
    pruned = planner.backward(frozenset("q")).program
    assert [b.name for b in pruned.buffers.values() if b.role is Role.OUTPUT] == ["d.q"]
    assert "d.S" not in pruned.buffers


def test_a_stencil_tests_no_bound_inside_and_copies_no_state():
    update = "u[i,j] = u[i - 1,j] + u[i + 1,j] + u[i,j - 1] + u[i,j + 1] - old[i,j] + x[i]"
    plan = planner_of(vector_node([update, "old[i,j] = u[i,j]"], "y[i] = u[i,0]")).step
    (rows,) = (loop for loop in loops_around(plan, "u'") if not loop.is_vector)
    assert rows.ranges == (Range(0, 1), Range(1, 199), Range(199, 200))
    assert plan.program.buffers["u"].ring.capacity == 2
    assert not {"u''", "old'"} & set(bodies(plan.program))


def test_a_product_of_two_inputs_is_tiled_in_registers():
    index = {"i": 96, "j": 256, "k": 256}
    update = ["s[i,j] = s[i,j] + sum(k, a[i,k] * b[k,j])"]
    plan = planner_of(node_of(index, ["a[i,k]", "b[k,j]"], update, "y[i] = s[i,0]")).step
    lanes, rows, terms = loops_around(plan, "s#1")
    assert (lanes.step, rows.along.name, terms.along.name) == (64, "i", "k") and rows.jam >= 4


@pytest.mark.parametrize("channels", [32, 48, 96])
def test_products_with_rows_are_tiled_although_they_could_be_fused(channels):
    index = {"c": channels, "d": channels, "p": 36, "k": 3}
    lets = [
        "a[c,p] = sum(k, sum(d, V[c,k,d] * x[d,p + k]))",
        "b[c,p] = sum(d, W[c,d] * x[d,p])",
    ]
    weights = {"V[c,k,d]": "V", "W[c,d]": "W"}
    update = ["s[c,p] = relu(a[c,p]) * b[c,p]"]
    node = node_of(index, ["x[d,p]"], update, "y[c,p] = s[c,p]", let=lets, weights=weights)
    plan = planner_of(node | {"dialect": "recir-1"}, machine=FEW_REGISTERS).step
    for name in "ab":
        path = loops_around(plan, name)
        lanes, copies = next(x.width for x in path if x.is_vector), max(x.jam for x in path)
        assert 8 <= lanes // 8 * copies <= 12 and lanes <= 32


def test_a_slow_readout_of_one_number_takes_tokens_as_lanes():
    node = node_of({"m": 128, "o": 1}, ["x[m]"], ["s[m] = s[m] / 2 + x[m]"], "y[o] = sum(m, s[m])")
    plan = planner_of(node).run
    assert plan.program.writers["y"].lane == plan.tokens


@pytest.mark.parametrize(
    ("stored", "elements"),
    [
        ("F16", {StoredType.F16}),
        ("BF16", {StoredType.BF16}),
        ("Q8_0", {StoredType.QUANT, StoredType.SCALE}),
    ],
)
def test_large_weights_stay_narrow_and_all_kernels_share_their_packing(stored, elements):
    node = vector_node(["s[i] = sum(j, W[i,j] * x[j])"], weights={"W[i,j]": "W"})
    planner = planner_of(node | {"index": {"i": 256, "j": 256}}).storing({"W": stored})
    buffers = (planner.step.program.buffers[name] for name in planner.step.layouts)
    held = {buffer.name: buffer.element for buffer in buffers if buffer.source == "W"}
    assert set(held.values()) == elements
    for plan in (planner.run, planner.batch):
        assert all(plan.layouts[name] == planner.step.layouts[name] for name in held)


def test_streams_are_grouped_only_where_that_pays():
    tiny = planner_of(recir.cells.lstm(input_size=1, hidden_size=16)).grouping
    assert (tiny.pays(2, 64), tiny.pays(16, 64)) == (False, True)
    assert planner_of("lstm").grouping.pays(2, 64)
    near = planner_of(recir.cells.elman(input_size=64, hidden_size=256), machine=FEW_REGISTERS)
    assert (near.grouping.pays(2, 64), near.grouping.pays(3, 64)) == (False, True)
