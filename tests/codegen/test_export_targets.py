"""The scalar target, and a plain build's choice of AVX2. export_sweep.py tries many more nodes."""

import re
import subprocess

import numpy as np
import pytest
from digests import noise
from export_sweep import check
from exported import DRIVER, IS_X86, TOOLCHAINS, BuildError, drive, needed, output_of, run_layer
from fuzz.data import SPECIALS, draw
from keyword_spotter import HOP, spotter
from nodes import node_of

import recir

# What a 32-bit processor has no instruction for, and subscripts that do not fit 32 bits.
HARD = node_of(
    {"i": 6, "j": 9},
    ["x[i]"],
    ["n[i] = n[i] * 6364136223846793005 + int(1000 * x[i]) + 1"],
    [
        "y[i] = sqrt(abs(x[i])) ^ x[5 - i] + sin(1e6 * x[i]) + max(x[i], -0.0)",
        "z[i] = float(n[i] / (i - 2)) + float(mod(n[i], 1000003))",
        "w[j] = x[(4 * at(1073741800 * x[0]) + j) % 7] + x[(j - 4) / 3] + x[8 * at(536870912) + j]",
    ],
) | {"dialect": "recir-2", "integers": ["n"]}
DECAY = node_of({"c": 1}, ["x[c]"], ["m[c] = 0.5 * m[c] + x[c]"], "y[c] = m[c]")


@pytest.fixture(scope="module")
def hard():
    return recir.compile(HARD).bind()


@pytest.fixture(scope="module")
def source(hard, tmp_path_factory):
    return hard.export(tmp_path_factory.mktemp("hard"), target="scalar")[1]


def test_a_keyword_spotter_fits_a_cortex_m4(tmp_path):
    toolchain, layer = needed(TOOLCHAINS["cortex-m4-clang"]), spotter()
    x = noise("speech", (12, HOP))
    header, source = layer.export(tmp_path, target="scalar")
    result = drive(source, toolchain, layer.recurrence, [x], [])
    wanted = layer.run(layer.init(), x)
    assert result.selftest == 0 and np.ptp(wanted) > 0.1
    assert all(np.array_equal(rows, wanted) for rows, _ in result.passes)

    # The test's driver and start-up code count too. The export has no data that it writes.
    sections = subprocess.check_output(["size", "-A", source.with_suffix(".out")], text=True)
    assert int(re.search(r"\.text +(\d+)", sections)[1]) <= 32_000
    state = int(re.search(r"STATE_BYTES (\d+)", header.read_text())[1])
    assert state + result.stack + x[0].nbytes + wanted[0].nbytes <= 20_000


def test_small_machines_need_no_library(hard):
    x = draw(np.random.default_rng(0), (40, 6))
    x[-2:] = np.reshape(SPECIALS[-12:], (2, 6))
    names = ("tcc", "riscv-clang", "arm-clang", "cortex-m4-clang")
    check(hard, [x], {name: needed(TOOLCHAINS[name]) for name in names})


def test_a_remainder_in_a_64_bit_subscript_needs_no_library():
    readout = "y[a] = minof(c, s[3218263009 * (c % 3), c])"
    node = node_of({"a": 1, "c": 7, "d": 2}, ["x[c,d]"], ["s[c,d] = x[c,d]"], readout)
    layer = recir.compile(node | {"dialect": "recir-1"}).bind()
    x = draw(np.random.default_rng(0), (3, 14))
    check(layer, [x], {"riscv-clang": needed(TOOLCHAINS["riscv-clang"])})


@pytest.mark.parametrize("cpu", ["cortex-a7", "cortex-m55"])
def test_clang_keeps_off_arms_vectors_which_flush_subnormals(tmp_path, cpu):
    node = node_of({"i": 8, "j": 9}, ["x[j]"], ["s[i] = sum(j, W[i,j] * x[j])"], "y[i] = s[i]")
    layer = recir.compile(node | {"weights": {"W[i,j]": "W"}}).bind({"W": np.ones((8, 9))})
    source = layer.export(tmp_path, weights="external", target="scalar")[1]
    flags = f"--target=arm-none-eabi -mcpu={cpu} -mfloat-abi=hard -O2 -ffreestanding -S"
    needed(TOOLCHAINS["clang-iso"]).build(*flags.split(), source, "-o", tmp_path / "model.s")
    registers = re.findall(r"v(?:add|mul|mla)\.f32\s+(\w)", (tmp_path / "model.s").read_text())
    assert set(registers) == {"s"}


def test_arithmetic_on_integers_is_the_processors(source):
    program = DRIVER.with_name("arithmetic.c").read_text()
    toolchain = TOOLCHAINS["gcc-baseline"].with_flags("-O1")
    assert output_of(source.parent, program, "-lm", toolchain=toolchain).decode()[:2000] == ""


def test_the_part_for_msvc_parses(source):
    """As far as Clang can stand in for it."""
    flags = "--target=x86_64-pc-windows-msvc -U__clang__ -ffreestanding -fsyntax-only -w"
    needed(TOOLCHAINS["clang-iso"]).build(*flags.split(), source)


def test_the_self_test_finds_a_mode_that_the_export_cannot_set(tmp_path):
    program = """
        #include <fenv.h>
        #include <stdio.h>
        #include "model.h"
        int main(void) {
          printf("%d", model_selftest());
          fesetround(FE_TOWARDZERO);
          return printf(" %d", model_selftest()) < 0;
        }
    """
    for flush, verdicts in ((False, b"0 9"), (True, b"6 9")):
        layer = recir.compile(DECAY, flush_subnormals=flush).bind()
        source = layer.export(tmp_path, target="scalar")[1]
        assert output_of(tmp_path, program, source, "-lm", toolchain=TOOLCHAINS["tcc"]) == verdicts


def test_subnormals_are_flushed_where_that_can_be_done(tmp_path):
    layer, x = recir.compile(DECAY, flush_subnormals=True).bind(), np.eye(131, 1)
    result = run_layer(layer, [x], needed(TOOLCHAINS["cortex-m4-clang"]))
    assert result.selftest == 0
    assert result.passes[0][0][-5:, 0].tolist() == [2.0**-126, 0, 0, 0, 0]
    with pytest.raises(BuildError, match="RISC-V cannot flush"):
        run_layer(layer, [x], needed(TOOLCHAINS["riscv-clang"]))
    with pytest.raises(recir.UsageError, match="WebAssembly cannot flush"):
        layer.export(tmp_path, target="wasm")


def test_the_native_target_names_the_one_for_other_machines(tmp_path):
    source = recir.compile(DECAY).export(tmp_path)[1]
    for name in ("tcc", "arm-clang"):
        with pytest.raises(BuildError, match="for the target scalar"):
            needed(TOOLCHAINS[name]).build(source, "-o", tmp_path / "op")


@pytest.mark.skipif(not IS_X86, reason="needs an x86-64 compiler")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_plain_build_takes_avx2_where_it_can(tmp_path, compiler):
    """qemu lists what it translates, and stops at an instruction that its CPU lacks."""
    node = node_of({"i": 32}, ["x[i]"], ["s[i] = s[i] / 3 + sqrt(x[i])"], "y[i] = s[i]")
    source = recir.compile(node, schedule=recir.Schedule(vector_width=8)).bind().export(tmp_path)[1]
    program = '#include "model.h"\nint main(void) { return model_selftest(); }\n'
    output_of(tmp_path, program, source, toolchain=needed(TOOLCHAINS[f"{compiler}-sse2"]))
    for cpu, has_avx2 in (("Opteron_G1", False), ("SandyBridge", False), ("Haswell", True)):
        command = ["qemu-x86_64", "-cpu", cpu, "-d", "in_asm", tmp_path / "main"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        kernels = set(re.findall(r"^IN: rc_(?:step|run)\d+(_avx2)?", log, re.MULTILINE))
        assert kernels == {"_avx2" * has_avx2}
