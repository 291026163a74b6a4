"""Exported C gives the JIT's bits with each toolchain. export_sweep.py tries many more nodes."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from export_sweep import check
from exported import IS_X86, TOOLCHAINS, needed
from fuzz.data import SPECIALS, draw
from kernel_kinds import KINDS
from nodes import node_of

import recir
from recir.compiler import heuristics

# Every math function, a product with weights, shifted and strided reads, a transpose, and sizes
# that fill no register.
NODE = node_of(
    {"i": 11, "j": 11, "k": 3},
    ["x[i]", "u[i,k]"],
    [
        "h[i] = tanh(sum(j, W[i,j] * h[j]) + x[i - 1] * i) + erf(u[i,1])",
        "s[k,i] = max(0.5 * s[k,i + 1], u[i,k])",
    ],
    "y[i,k] = where(h[i], s[k,i], p[i])",
    let=["p[i] = sqrt(abs(x[i])) ^ x[i + 2] / exp(60 * h[i]) - log(abs(x[i]))"],
    weights={"W[i,j]": "W"},
    init=["h[i] = sum(j, W[j,i])"],
)


@pytest.fixture(scope="module")
def layer():
    return recir.compile(NODE).bind({"W": draw(np.random.default_rng(0), (11, 11))})


@pytest.fixture(scope="module")
def inputs():
    rng = np.random.default_rng(1)
    x, u = draw(rng, (60, 11)), draw(rng, (60, 33))
    x[-1] = SPECIALS[-11:]  # last, since a NaN stays in the state
    return x, u


@pytest.mark.parametrize("name", ["gcc-O3", "clang-O3", "aarch64-gcc", "wasm"])
def test_a_layer(layer, inputs, name):
    check(layer, inputs, {name: needed(TOOLCHAINS[name])})


@pytest.mark.parametrize(
    ("kind", "name"),
    [("comb", "gcc-O3"), ("membrane", "clang-O0"), ("Q8_0", "clang"), ("dialect", "wasm-scalar")],
)
def test_rings_narrow_weights_and_the_dialect(kind, name):
    check(*KINDS[kind](), {name: needed(TOOLCHAINS[name])})


def test_gcc_keeps_a_section_whose_addresses_it_has_rebased_on_zero(monkeypatch):
    small = {"longest_function": 20, "outlined_length": 40, "pad_reuse": 1, "fusion_window": 5}
    monkeypatch.setattr(heuristics, "DEFAULTS", heuristics.Heuristics(**small))
    least = "minof(c, sum(b, x[a,b,c,2]) * 0.5 * x[a,0,c,2])"
    lets = [
        "u[b,c,d] = minof(a, x[a,1,c,d]) - 1",
        f"v[a] = where(1, {least}, minof(c, argmax(b, u[b,c,a])))",
    ]
    index = {"a": 4, "b": 2, "c": 4, "d": 3}
    node = node_of(index, ["x[a,b,c,d]"], ["s[a,b,c] = v[a]"], "y[] = 1", let=lets)
    layer = recir.compile(node | {"dialect": "recir-1"}).bind({})
    check(layer, [draw(np.random.default_rng(0), (2, 96))], {"gcc": needed(TOOLCHAINS["gcc"])})


def test_webassembly_splats_a_state_as_it_was_before_its_update():
    updates = ["s[] = 0.4 * s[] + x[]", "m[c] = m[c] + t[c]"]
    node = node_of({"c": 4}, ["x[]"], updates, "y[] = s[]", let=["t[c] = where(c - 1, x[], s[])"])
    layer = recir.compile(node | {"dialect": "recir-1"}).bind()
    check(layer, [draw(np.random.default_rng(0), (9, 1))], {"web": needed(TOOLCHAINS["web"])})


def test_clang_finishes_a_partial_load_for_webassembly(tmp_path):
    node = json.loads((Path(__file__).parents[1] / "regressions/partial_load.json").read_text())
    source = recir.compile(node).export(tmp_path, "op")[1]
    command = [*needed(TOOLCHAINS["wasm"]).compiler, "-O2", "-msimd128", "-c", source]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)


@pytest.mark.parametrize("name", ["gcc-16-lanes", "g++", "clang++"])
def test_a_recurrence_without_its_weights(layer, inputs, name):
    check(layer, inputs, {name: needed(TOOLCHAINS[name])}, "owned")


@pytest.mark.parametrize("name", ["gcc-baseline", "clang-baseline"])
def test_it_needs_no_library_and_has_no_mutable_global(layer, tmp_path, name):
    toolchain = needed(TOOLCHAINS[name]._replace(needs=("nm",)))
    # AVX-512 is compiled here whether or not this CPU could run it.
    flags = ["-fPIC", "-fno-stack-protector", *["-march=skylake-avx512"] * IS_X86]
    toolchain.build(*flags, "-c", layer.export(tmp_path)[1], "-o", tmp_path / "model.o")
    listing = subprocess.check_output(["nm", tmp_path / "model.o"], text=True)
    symbols = re.findall(r"(\w) _?(\w+)$", listing, re.M)
    symbols = [pair for pair in symbols if pair[1] != "GLOBAL_OFFSET_TABLE_"]  # the linker's own
    assert {kind for kind, _ in symbols} <= set("TtRrSs"), listing
    public = {name for kind, name in symbols if kind.isupper()}
    assert "model_step" in public and all(name.startswith("model_") for name in public)


@pytest.mark.skipif(not IS_X86, reason="needs an x86-64 compiler")
@pytest.mark.parametrize("name", ["gcc-baseline", "clang-baseline"])
def test_registers_are_as_wide_as_the_target_has_them(tmp_path, name):
    node = node_of({"i": 64}, ["x[i]"], ["s[i] = s[i] * x[i]"], "y[i] = s[i]")
    _, source = recir.compile(node, schedule=recir.Schedule(vector_width=16)).export(tmp_path)
    for cpu, registers in (("x86-64", "xy"), ("haswell", "y"), ("skylake-avx512", "z")):
        needed(TOOLCHAINS[name]).build(f"-march={cpu}", "-S", source, "-o", tmp_path / "op.s")
        assert set(re.findall(r"mulps.*%(.)mm", (tmp_path / "op.s").read_text())) == {*registers}
