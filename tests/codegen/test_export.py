"""The export's files, names and C functions. test_export_bits.py has the toolchains."""

import ctypes
import json
import re
from pathlib import Path

import numpy as np
import pytest
from command_line import SUMS, W, X, cli
from exported import (
    PLAIN,
    TOOLCHAINS,
    BuildError,
    loaded,
    needed,
    output_of,
    pointers,
    run_layer,
    run_recurrence,
)
from nodes import DECAY, DECAY_WEIGHTS, node_of

import recir
from recir.codegen.c import text
from recir.codegen.c.export import weights as embedding

NEGATIVE = {
    "dialect": "recir-2",
    "let": [*SUMS["let"], "fits[] = atleast(-1, x[0]) * atleast(x[0], -9)"],
    "guards": {"fits": "not from -9 to -1"},
}
TINY = {"readout": "y[i] = s[i] + 1e-39 * x[i] * 1e38"}
BOUNDED = node_of({"i": 5}, ["g[i]", "rate[]"], ["s[i] = s[i] + rate[] * g[i]"], "y[i] = s[i]") | {
    "dialect": "recir-2",
    "in": ["g", "rate"],
    "let": ["fits[] = 1000 + g[0]"],
    "guards": {"fits": "too large"},
    "_preconditions": [
        {"of": "g", "check": "within", "with": {"high": 0}},
        {"of": "rate", "check": "within", "with": {"low": 0, "high": 2}},
    ],
}


@pytest.fixture(scope="module")
def decay():
    return recir.compile(DECAY).bind(DECAY_WEIGHTS)


@pytest.fixture(scope="module")
def sums():
    return recir.compile(SUMS).bind({"blk.0.w": W})


def at(array):
    return ctypes.c_void_p(array.ctypes.data)


def started(library):
    state = np.empty(library.model_state_bytes(), np.uint8)
    library.model_init(at(state))
    return state


def test_a_state_crosses_to_python_and_back(decay, tmp_path):
    library = loaded(decay.export(tmp_path)[1])
    state, values, first = started(library), np.empty((2, 3), "f4"), ctypes.c_size_t(0)
    assert library.model_read_state(at(state), first, at(values)) == 0
    assert values.tolist() == [[4, 4, 4]] * 2

    values[:] = [[1, 2, 3], [4, 5, 6]]
    assert library.model_write_state(at(state), first, at(values)) == 0
    x, g, row = np.ones(6, "f4"), np.zeros(3, "f4"), np.empty(6, "f4")
    library.model_step(at(state), (ctypes.c_void_p * 2)(at(x), at(g)), at(row))
    library.model_read_state(at(state), first, at(values))
    assert row.tolist() == values.ravel().tolist() == [1.5, 3, 7, 3, 6, 13]
    assert decay.step(decay.init({"s": values}), x, g).tolist() == [1.75, 4, 15, 2.5, 7, 27]
    for copy in (library.model_read_state, library.model_write_state):
        assert copy(at(state), ctypes.c_size_t(1), at(values)) == -1


def test_the_output_may_overwrite_an_input(tmp_path):
    node = node_of({"i": 40}, ["x[i]"], ["s[i] = s[i] + x[i]"], "y[i] = s[i] + x[i - 1]")
    library = loaded(recir.compile(node).bind().export(tmp_path)[1])
    rows = np.arange(20 * 40, dtype="f4").reshape(20, 40)
    expected = rows.cumsum(0) + np.pad(rows, [(0, 0), (1, 0)])[:, :-1]
    state = started(library)
    library.model_step(at(state), ctypes.byref(at(rows)), at(rows))
    for tokens in (0, 19):
        library.model_run(
            at(state), ctypes.byref(at(rows[1])), at(rows[1]), ctypes.c_size_t(tokens)
        )
    assert np.array_equal(rows, expected)


@pytest.mark.parametrize("target", ["native", "scalar"])
def test_a_run_holds_inputs_at_one_value(tmp_path, target):
    inputs = ["x[o]", "knob[k]", "wide[w]"]
    update = "s[o] = 0.5 * s[o] + knob[0] * x[o] + knob[1] * wide[19]"
    layer = recir.compile(
        node_of({"o": 1, "k": 2, "w": 20}, inputs, [update], "y[o] = s[o]")
    ).bind()
    library = loaded(layer.export(tmp_path, target=target)[1])
    rng, tokens = np.random.default_rng(0), 300
    for held in range(8):
        given = [rng.standard_normal((tokens, width), "f4") for width in (1, 2, 20)]
        full = [x[[0] * tokens] if held >> k & 1 else x for k, x in enumerate(given)]
        wanted, state = layer.run(layer.init(), *full), started(library)
        out = np.empty_like(wanted) if held & 1 else given[0]
        counts = ctypes.c_ulong(held), at(out), ctypes.c_size_t(tokens)
        library.model_run_held(at(state), pointers(*given), *counts)
        assert np.array_equal(out, wanted), held


def test_the_header_has_the_sample_rate_and_the_latency(sums, tmp_path):
    timing = {"_sample_rate": 48000, "_latency": [7, 3], "_frames": [3, 3]}
    told = recir.compile(SUMS | timing).bind({"blk.0.w": W})
    told.export(tmp_path, "told")
    sums.export(tmp_path, "untold")
    program = """
        #include "told.h"
        #include "untold.h"
        #if TOLD_SAMPLE_RATE != 48000 || TOLD_LATENCY != 3 || TOLD_LATENCY_SAMPLES != 7
        #error told
        #elif defined(UNTOLD_SAMPLE_RATE) || defined(UNTOLD_LATENCY_SAMPLES) || UNTOLD_LATENCY != 0
        #error untold
        #endif
        int main(void) { return 0; }
    """
    assert output_of(tmp_path, program, toolchain=PLAIN.with_flags("-Wundef")) == b""


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("toolchain", ["gcc-O0", "aarch64-gcc"])
def test_subnormals(toolchain, flush):
    node = node_of({"c": 1}, ["x[c]"], ["m[c] = 0.5 * m[c] + x[c]"], "y[c] = m[c]")
    layer = recir.compile(node, flush_subnormals=flush).bind()
    result = run_layer(layer, [np.eye(131, 1)], needed(TOOLCHAINS[toolchain]))
    assert result.selftest == 0
    assert [rows[-1, 0] for rows, _ in result.passes] == [0 if flush else 2.0**-130] * 2


def test_webassembly_refuses_to_flush():
    layer = recir.compile(SUMS, flush_subnormals=True).bind({"blk.0.w": W})
    with pytest.raises(BuildError, match="cannot flush subnormals"):
        run_layer(layer, [X], needed(TOOLCHAINS["wasm"]))


@pytest.mark.parametrize("flags", ["-ffast-math", "-Ofast", "-ffinite-math-only"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_fast_math_is_a_compile_error(sums, tmp_path, compiler, flags):
    with pytest.raises(BuildError, match="-fno-fast-math"):
        needed(TOOLCHAINS[compiler]).build(flags, "-fsyntax-only", sums.export(tmp_path)[1])


@pytest.mark.parametrize(
    ("compiler", "flags", "rule"),
    [
        ("aarch64-clang", "-ffp-contract=fast", 1),
        ("clang", "-fassociative-math -fno-signed-zeros -fno-trapping-math", 2),
        ("clang", "-freciprocal-math", 3),
        ("clang", "-fno-signed-zeros", 4),
        ("gcc", "-fsingle-precision-constant", 7),
        ("gcc", "-ffp-contract=fast", 0),
    ],
)
def test_the_self_test_names_a_broken_rule(sums, compiler, flags, rule):
    toolchain = needed(TOOLCHAINS[compiler]).with_flags(flags)
    assert run_layer(sums, [X], toolchain).selftest == rule


@pytest.mark.parametrize(
    ("change", "options", "target"),
    [
        ({}, {}, "native"),
        ({}, {}, "scalar"),
        (NEGATIVE, {}, "native"),
        (TINY, {"flush_subnormals": True}, "native"),
    ],
    ids=["native", "scalar", "every trial fails a guard", "flushing changes every trial"],
)
def test_the_self_test_runs_the_model(tmp_path, change, options, target):
    layer = recir.compile(SUMS | change, **options).bind({"blk.0.w": W})
    _, source = layer.export(tmp_path, target=target)
    assert loaded(source).model_selftest() == 0
    program = source.read_text()
    three, other = (
        ("0xc0400000", "0xc0400100") if target == "scalar" else (r"\0\0@\300", r"\0\1@\300")
    )
    assert program.count(three) == 1  # the weight -3
    source.with_name("changed.c").write_text(program.replace(three, other))
    assert loaded(source.with_name("changed.c")).model_selftest() == 8


@pytest.mark.parametrize("target", ["native", "scalar"])
def test_an_input_that_breaks_a_precondition_counts_as_a_guard(tmp_path, target):
    header, source = recir.compile(BOUNDED).bind().export(tmp_path, target=target)
    assert "1: too large\n   2: the input 'g' must be at most 0\n   3:" in header.read_text()
    library, good = loaded(source), [np.full((70, 5), -1, "f4"), np.full((70, 1), 2, "f4")]

    def run(state, inputs, tokens=70, held=0):
        rows = np.empty((tokens, 5), "f4")
        counts = ctypes.c_ulong(held), at(rows), ctypes.c_size_t(tokens)
        library.model_run_held(at(state), pointers(*inputs), *counts)
        return library.model_fault(at(state)), np.isnan(rows).all()

    assert run(started(library), good) == (0, False)
    for k, place, value, fault in [
        (0, (0, 0), 1e-30, 2),
        (0, (25, 2), 1, 2),
        (0, (69, 4), np.inf, 2),
        (0, (69, 4), np.nan, 0),
        (0, (9, 0), -2000, 1),
        (1, 40, 2.5, 4),
        (1, 69, -1, 3),
    ]:
        given, state = [x.copy() for x in good], started(library)
        given[k][place] = value
        assert run(state, given) == (fault, fault > 0)
        assert run(state, good)[0] == fault
        assert run(started(library), given, held=3)[0] == fault * (place == (0, 0))
    state, row = started(library), np.empty(5, "f4")
    library.model_step(at(state), pointers(good[0], bad := np.float32([3])), at(row))
    assert (library.model_fault(at(state)), np.isnan(row).all()) == (4, True)

    op = loaded(recir.compile(BOUNDED).export(tmp_path, target=target)[1])
    s, fault, scratch = np.ones(5, "f4"), np.zeros(1, "f4"), np.empty(op.op_scratch_bytes(), "u1")
    for rate, wanted in ((bad, np.nan), (good[1], -1)):
        op.op_step(pointers(good[0], rate), None, pointers(s, fault), at(row), at(scratch))
        np.testing.assert_array_equal(row, [wanted] * 5)


@pytest.mark.parametrize("name", ["gcc-O0", "tcc"])
def test_an_engine_holds_integer_states_as_limbs(name):
    start = "n[i] = 5 - 9007199254740993 * i"
    node = node_of(
        {"i": 2}, ["x[i]"], ["n[i] = 3 * n[i] + int(x[i])"], "y[i] = float(mod(n[i], 7))"
    )
    rec = recir.compile(node | {"dialect": "recir-2", "integers": ["n"], "init": [start]})
    ((rows, state),) = run_recurrence(rec, [], [[[1, 2], [-4, 0]]], needed(TOOLCHAINS[name])).passes
    wanted = [[16, 17 - 3 * (2**53 + 1)], [44, 51 - 9 * (2**53 + 1)]]
    assert state["n"].tolist() == wanted[1]
    assert rows.tolist() == [[n % 7 for n in row] for row in wanted]


def test_no_name_makes_a_public_identifier_that_the_file_uses_itself(sums, tmp_path):
    paths = [*sums.export(tmp_path, weights="external")[:1], *sums.recurrence.export(tmp_path)[:1]]
    paths += sums.export(tmp_path / "embedded")[:1]
    endings = re.findall(r"\b(?:model|op|MODEL|OP)(_\w+)", "".join(p.read_text() for p in paths))
    templates = Path(text.__file__).with_name("templates").iterdir()
    own = re.findall(r"\b(?:rc|RC|RECIR)_\w+", "".join(path.read_text() for path in templates))
    assert "_WEIGHTS" in endings and "rc_copy" in own
    assert not {name for name in own if name.endswith(tuple(endings))}


def test_two_exports_link_into_one_program(sums, decay, tmp_path):
    sources = [sums.export(tmp_path, "rc")[1], decay.recurrence.export(tmp_path, "Other_2")[1]]
    program = r"""
        #include <stdio.h>
        #include "rc.h"
        #include "Other_2.h"
        int main(void) {
          const Other_2_tensor *weight = &Other_2_weights[OTHER_2_WEIGHT_INDEX_s0];
          printf("%d %d ", rc_selftest(), Other_2_selftest());
          printf("%d %d ", RC_OUT_WIDTH, OTHER_2_INPUT_SIZE_g);
          printf("%s %s %zu %zu %zu", weight->name, weight->key, weight->rank, weight->shape[1],
                 Other_2_weights[OTHER_2_WEIGHTS].size);
        }
    """
    assert output_of(tmp_path, program, *sources) == b"0 0 3 3 s0 start 2 3 0"


def test_a_header_of_another_export_is_a_compile_error(sums, decay, tmp_path):
    header, _ = decay.export(tmp_path)
    older = header.read_bytes()
    _, source = sums.export(tmp_path)
    header.write_bytes(older)
    with pytest.raises(BuildError, match="from another export"):
        loaded(source)


def test_a_nodes_text_stays_text(tmp_path):
    key = '*/ #error x /* "??/\n\\\r\0\x007 é\u202e rc_load_f32x8 $name %s \\'
    node = node_of(
        {"r": 3},
        ["int[r]"],
        ["RC_LANES[r] = RC_LANES[r]\t* rc_exp_x16[r] + int[r]"],
        "result[r] = RC_LANES[r]",
        weights={"rc_exp_x16[r]": key},
    )
    rec = recir.compile(node | {"in": [key]})
    layer = rec.bind({key: W})
    assert run_layer(layer, [X], needed(PLAIN)).selftest == 0
    assert run_layer(layer, [X], needed(TOOLCHAINS["tcc"]), "external").selftest == 0
    _, source = rec.export(tmp_path)
    program = """
        #include <stdio.h>
        #include "op.h"
        int main(void) { fwrite(op_weights[0].key, 1, sizeof op_weights[0].key, stdout); }
    """
    assert output_of(tmp_path, program, source) == key.encode() + b"\0"
    assert all(path.read_bytes().isascii() for path in tmp_path.glob("op.[ch]"))


@pytest.mark.parametrize("given", ["*/", "**//", "/*/", "*\\\n/", "*??/\n/", "/ */*"])
def test_a_text_cannot_open_or_close_a_comment(given):
    assert not any(mark in text.comment(given) for mark in ("*/", "/*", "\\", "??", "\n"))


def test_every_pair_of_bytes_is_embedded_exactly(tmp_path):
    pairs = np.arange(2**16 - 3, dtype=np.uint16)
    program = b"".join(text.data("held", pairs)).decode() + (
        "#include <stdio.h>\nint main(void) { fwrite(held, 1, sizeof held - 1, stdout); }\n"
    )
    toolchain = PLAIN.with_flags("-Wno-overlength-strings")
    assert output_of(tmp_path, program, toolchain=toolchain) == pairs.tobytes()


@pytest.mark.parametrize(
    "name", ["", "2x", "a-b", "a b", "../a", "a\n", "é", "int", "__x", "stddef", "a" * 300, 5, None]
)
def test_a_bad_name_is_refused(sums, tmp_path, name):
    for exported in (sums, sums.recurrence):
        with pytest.raises(recir.UsageError, match="the name"):
            exported.export(tmp_path / "out", name)
    assert not list(tmp_path.iterdir())


def test_a_bad_folder_is_refused(sums, tmp_path):
    (tmp_path / "file").write_text("kept")
    for folder in (tmp_path / "file", tmp_path / "file" / "below", "", "a\0b", None):
        with pytest.raises(recir.UsageError):
            sums.export(folder)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize("suffix", [".c", ".h"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda generated: b"/* mine */",
        lambda generated: generated + b"int mine;\n",
        lambda generated: generated.replace(b"#if", b"# if", 1),
    ],
    ids=["own", "added to", "changed"],
)
def test_a_users_work_is_not_replaced(sums, decay, tmp_path, suffix, edit):
    mine = sums.export(tmp_path)[0].with_suffix(suffix)
    mine.write_bytes(edit(mine.read_bytes()))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for exporter in (decay, decay.recurrence):
        with pytest.raises(recir.UsageError, match=f"model{suffix}: that file was not written by"):
            exporter.export(tmp_path, "model")
    assert cli("export", "ema", "--example", "-o", tmp_path).code == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_earlier_export_is_replaced(sums, decay, tmp_path):
    expected = [path.read_bytes() for path in decay.export(tmp_path)]
    header, source = sums.export(tmp_path)
    header.write_bytes(header.read_bytes().replace(b"\n", b"\r\n"))
    source.write_text("/* Generated by recir 0.1.0. model.h says how to use it. */\n")
    assert [path.read_bytes() for path in decay.export(tmp_path)] == expected


def test_a_failed_write_leaves_both_old_files(sums, decay, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in sums.export(tmp_path)}

    def full_disk(name, array):
        yield b"some"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(text, "data", full_disk)
    with pytest.raises(recir.UsageError, match="No space left"):
        decay.export(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_more_than_64_mib_of_weights_are_refused(tmp_path):
    index, weights = {"i": 4096, "j": 4097}, {"W[i,j]": "W"}
    node = node_of(
        index, ["x[j]"], ["s[i] = sum(j, W[i,j] * x[j])"], "y[i] = s[i]", weights=weights
    )
    layer = recir.compile(node).bind({"W": np.zeros((4096, 4097), "f4")})
    with pytest.raises(recir.LimitError, match="64 MiB"):
        layer.export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_initial_state_counts_towards_the_limit(decay, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_EMBEDDED", 20)  # the decays fit, the state does not
    with pytest.raises(recir.LimitError):
        decay.export(tmp_path)


def test_the_reference_backend_exports_the_same_files(decay, tmp_path):
    reference = recir.compile(DECAY, "reference").bind(DECAY_WEIGHTS)
    ours, theirs = decay.export(tmp_path / "a"), reference.export(tmp_path / "b")
    assert [path.read_bytes() for path in ours] == [path.read_bytes() for path in theirs]
    with pytest.raises(recir.UsageError, match="float32"):
        recir.compile(DECAY, "reference", dtype="float64").export(tmp_path)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.json").write_text(json.dumps(SUMS))
    np.savez("w.npz", **{"blk.0.w": W})
    refused = cli("export", "sums.json")
    assert refused.code == 1 and "--weights FILE" in refused.err
    assert "no C identifier" in cli("export", "sums.json", "--example", "--name", "a-b").err
    assert cli("export", "sums.json", "--no-weights").out == "wrote op.h\nwrote op.c\n"

    assert cli("export", "sums.json", "-w", "w.npz", "-o", "a/b").code == 0
    library = loaded(tmp_path / "a" / "b" / "model.c")
    state, row = started(library), np.empty(3, "f4")
    library.model_step(at(state), ctypes.byref(at(X[1])), at(row))
    assert row.tolist() == [3, 8, -15]
