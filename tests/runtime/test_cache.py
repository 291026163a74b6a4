import dataclasses
import json
import os
import sys

import numpy as np
import pytest
from agreement import by_step, same_results
from command_line import cli
from nodes import node_of
from processes import in_another_process, output_of, start

import recir
from recir import RecirError, fpmode
from recir.api.internal import bound_of
from recir.codegen.numba.target import host
from recir.runtime import cache, jit
from recir.runtime.native import abi, launch
from recir.runtime.plan_cache import PlanCache

PROGRAM = """
import json, os, sys
import recir
from nodes import node_of
from recir.runtime import jit
update = "s[i] = x[i] * " + os.environ.get("FACTOR", "3")
node = node_of({"i": 2}, ["x[i]"], [update], "y[i] = s[i]")
layer = recir.compile(node, cache="NO_CACHE" not in os.environ).bind()
row = layer.step(layer.init(), [1, 2]).tolist()
print(json.dumps([row, jit.counts["compiled"], "numba" in sys.modules]))
"""
# Kernels of every kind, with a history, a derived weight and a narrow one.
EVERYTHING = """
import hashlib, json, sys
import numpy as np, recir
from nodes import node_of
node = node_of(
    {"i": 512, "j": 256, "k": 40},
    ["x[j]"],
    ["past[k] = where(k, past[k - 1], x[0])", "h[i] = exp(a[i]) * h[i] + sum(j, W[i,j] * x[j])"],
    "y[i] = h[i] + past[39]",
    weights={"W[i,j]": "W", "a[i]": "a"},
)
rng = np.random.default_rng(0)
layer = recir.compile(node).bind({"W": rng.random((512, 256)).astype("f2"), "a": -rng.random(512)})
xs = rng.random((45, 256), "f4")
results = [
    layer.step(layer.init(), xs[0], threads=2),
    layer.run(layer.init(), xs),
    layer.step(layer.init(batch=45), xs),
    layer.vjp(None, xs, wrt=["a"])[2](np.ones((45, 512), "f4")).weights["a"],
]
late = ("recir.compiler.planner", "recir.compiler.kernel.lowering", "recir.codegen.numba.printer")
late += ("recir.runtime.check.trials", "numba")
digest = hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()
print(json.dumps([digest, [name for name in late if name in sys.modules]]))
"""
KEY = "ab" * 32
posix = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def outcome(**environment):
    return json.loads(in_another_process(PROGRAM, **environment))


def test_a_second_process_compiles_nothing_unless_the_node_or_cpu_changed(folder):
    assert outcome() == [[3, 6], 1, True]
    assert outcome() == [[3, 6], 0, False]
    assert outcome(FACTOR="5") == [[5, 10], 1, True]
    assert outcome(NUMBA_CPU_NAME="generic") == [[3, 6], 1, True]


def test_a_second_process_plans_nothing_and_lost_code_is_made_again(folder):
    def everything(seed):
        return json.loads(in_another_process(EVERYTHING, PYTHONHASHSEED=seed))

    digest, imported = everything("1")
    assert len(imported) == 5
    assert everything("2") == [digest, []]
    codes = folder.glob("*.kernel")
    for path in sorted(codes, key=lambda path: path.stat().st_size)[-2:]:  # one may be the launcher
        path.unlink()
    assert everything("3") == [digest, imported]


def decay(size=7000):
    return node_of(
        {"i": size, "j": 3},
        ["x[j]"],
        ["s[i,j] = a[i,j] * s[i,j] + b[i,j] * x[j]"],
        "y[i] = sum(j, s[i,j])",
        weights={f"{name}[i,j]": name for name in "ab"},
    )


def test_a_plan_serves_only_its_own_node_schedule_and_stored_types(folder):
    size = host().caches[0] // 8  # halves stay halves only if they overflow the first cache

    def outlines(**options):
        for node, schedule, kind in [
            (decay(size=size), None, "f4"),
            (decay(size=size), None, "f2"),
            (decay(size=size + 1), None, "f4"),
            (decay(size=size), recir.Schedule(lane="j"), "f4"),
        ]:
            rec = recir.compile(node, schedule=schedule, **options)
            layer = rec.bind({w.tensor: np.ones(w.shape, kind) for w in rec.weights})
            yield bound_of(layer).kernels.step.interface, bound_of(layer).engine.states

    fresh = list(outlines(cache=False))
    assert all(fresh.count(each) == 1 for each in fresh)
    assert list(outlines()) == list(outlines()) == fresh


def test_a_stored_plan_that_a_new_one_contradicts_is_dropped(folder):
    rec, weights = recir.compile(decay()), dict.fromkeys("ab", np.ones((7000, 3), "f4"))
    kernels = bound_of(rec.bind(weights)).kernels
    records = PlanCache(kernels.node, recir.Schedule(), host(), True)
    records._write({((), "states"): dataclasses.replace(kernels.states, size=16)})
    with pytest.raises(RecirError, match="differs from the one just made"):
        recir.compile(decay()).bind(weights)
    inputs = [np.ones((2, 3), "f4")]
    expected = by_step(recir.compile(decay(), "reference").bind(weights), inputs)
    same_results(by_step(recir.compile(decay()).bind(weights), inputs), expected)


def test_cache_false_touches_no_disk(folder):
    assert outcome(NO_CACHE="1")[0] == [3, 6]
    assert not folder.exists()


def test_processes_that_write_at_once_and_damaged_files_cost_a_compile(folder):
    for process in [start(PROGRAM) for _ in range(3)]:
        assert json.loads(output_of(process))[0] == [3, 6]
    first, second, third = *folder.glob("*.kernel"), *folder.glob("*.plan")
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content[: len(content) // 2])
    third.write_bytes(b"")
    assert outcome() == [[3, 6], 1, True]
    assert outcome()[1] == 0


def test_a_folder_that_cannot_be_written_costs_a_compile(folder):
    folder.write_text("a file is in the way")
    assert outcome()[:2] == [[3, 6], 1]
    assert cache.usage() == ({}, 0)


def test_any_changed_byte_is_a_miss(folder):
    cache.write(KEY, b"code")
    assert cache.read(KEY) == b"code"
    (path,) = folder.glob("*.kernel")
    content = path.read_bytes()
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        assert cache.read(KEY) is None


def test_the_key_depends_on_the_versions_and_the_cpu(monkeypatch):
    keys = {jit.cache_key("source", host()), jit.cache_key("other source", host())}
    keys.add(jit.cache_key("source", dataclasses.replace(host(), feature_flags="+sse2")))
    monkeypatch.setattr(jit, "toolchain", jit.toolchain.__wrapped__)
    for owner, name, value in [
        (jit, "__version__", "99"),
        (jit.importlib.metadata, "version", lambda name: "99"),
        (jit.llvmlite, "__version__", "99"),
        (abi, "OBJECT_HEAD", abi.OBJECT_HEAD + 16),  # as in a free-threaded build
        (abi, "TUPLE_HEAD", abi.TUPLE_HEAD + 8),
    ]:
        monkeypatch.setattr(owner, name, value)
        keys.add(jit.cache_key("source", host()))
    assert len(keys) == 8


@pytest.mark.parametrize("name", ["OBJECT_HEAD", "TUPLE_HEAD", "DATA", "RANK", "DTYPE", "FLAGS"])
def test_the_launcher_refuses_objects_that_are_laid_out_otherwise(name, monkeypatch):
    monkeypatch.setattr(abi, name, getattr(abi, name) + 8)
    with pytest.raises(RecirError, match="lays out its objects"):
        launch._method.__wrapped__(host(), False)


@pytest.mark.skipif(sys.platform != "linux", reason="PR_SET_MDWE is Linux's")
def test_a_process_that_may_not_make_code_gets_an_error(folder):
    outcome()
    printed = in_another_process(
        "import ctypes, recir\n"
        "if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))): exit()\n"
        f"try: exec({PROGRAM!r})\n"
        "except recir.RecirError as error: print(error)"
    )
    if not printed:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert "MemoryDenyWriteExecute" in printed and 'backend="reference"' in printed


@pytest.mark.parametrize(("platform", "control"), [("win-amd64", 0x3F00003F), ("win-arm64", 0x3F)])
def test_the_default_floating_point_environment_on_windows(platform, control, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fpmode.sysconfig, "get_platform", lambda: platform)
        patch.setattr(fpmode.ctypes, "CDLL", str)
        patch.setattr(sys, "platform", "win32")
        assert list(fpmode._c_library.__wrapped__()[1]) == [control, 0]


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("RECIR_CACHE_MB", "1")
    keys = [f"{number:064x}" for number in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.write(key, bytes(300_000))
        os.utime(folder / f"{key}.kernel", (age, age))
    (folder / "notes.txt").write_text("mine")
    cache.read(keys[0])
    cache.write(keys[3], bytes(300_000))
    assert [cache.read(key) is not None for key in keys] == [True, False, True, True]
    assert cache.clear() == {"kernel": 3}
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@posix
def test_entries_are_private_whatever_the_umask(folder):
    in_another_process(f"import os\nos.umask(0)\n{PROGRAM}")
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700


@posix
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(folder, mode):
    cache.write(KEY, b"code")
    before = sorted(folder.iterdir())
    folder.chmod(mode)
    cache.write("cd" * 32, b"weights")
    assert cache.read(KEY) is None and sorted(folder.iterdir()) == before
    assert "other users can write" in cli("cache").err
    folder.chmod(0o755)
    assert cache.read(KEY) == b"code"


@posix
def test_an_entry_that_another_user_owns_or_can_write_is_a_miss(folder):
    cache.write(KEY, b"code")
    (path,) = folder.glob("*.kernel")
    path.chmod(0o666)
    assert cache.read(KEY) is None
    if os.geteuid() == 0:
        path.chmod(0o600)
        for foreign in (path, folder):
            os.chown(foreign, 12345, -1)
            assert cache.read(KEY) is None
            os.chown(foreign, 0, -1)


@pytest.mark.parametrize("size", [2**20 - 100, 2**21])
def test_a_large_entry_evicts_nothing(folder, monkeypatch, size):
    monkeypatch.setenv("RECIR_CACHE_MB", "1")
    cache.write(KEY, b"code" * 1000)
    cache.write("cd" * 32, bytes(size), "graph")
    assert cache.read(KEY) == b"code" * 1000 and cache.read("cd" * 32, "graph") is None


def test_writes_keep_the_limit_and_seldom_look_at_the_folder(folder, monkeypatch):
    monkeypatch.setenv("RECIR_CACHE_MB", "1")
    scandir, scans = os.scandir, []
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(number) or scandir(path))
    for number in range(400):
        cache.write(f"{number:064x}", bytes(4000))
    assert scans[0] == 0 and scans[1] > 250 and len(scans) < 10
    assert 0.85 * 2**20 < cache.usage()[1] <= 2**20


def test_the_command_counts_each_kind_of_entry(folder):
    for number, kind in enumerate(["kernel", "plan", "plan", "graph"]):
        cache.write(f"{number:064x}", b"content", kind)
    assert "1 kernel, 2 plans, 1 graph" in cli("cache").out
    found = cli("cache", "--json").json()
    assert [found[key] for key in ("kernels", "plans", "graphs", "entries")] == [1, 2, 1, 4]
    assert "removed 1 kernel, 2 plans, 1 graph" in cli("cache", "clear").out
