"""Data as people have it is taken, nothing is lost silently, and nonsense gets a named error."""

import contextlib
import pickle
import threading
from collections import deque
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from agreement import same_bits
from nodes import DECAY, node_of

import recir
from recir.runtime import workers

NAN = np.nan


def echo(width, **options):
    """Its row is its input, plus its weight and its state."""
    node = node_of(
        {"i": width}, ["x[i]"], ["s[i] = s[i]"], "y[i] = x[i] + w[i] + s[i]", weights={"w[i]": "w"}
    )
    return recir.compile(node, "reference", **options).bind({"w": np.zeros(width)})


def through_buffers(layer, value):
    return layer.recurrence.step([value], [[0, 0]], [np.zeros(2, "f4")], np.empty(2, "f4"))


# Each takes two numbers in by another door, and gives back what recir made of them.
DOORS = {
    "step": lambda layer, v: layer.step(layer.init(), v),
    "run": lambda layer, v: layer.run(layer.init(), [v, [0.5, 0.5]])[0],
    "batch": lambda layer, v: layer.trace(layer.init(batch=1), [[v]])["y"][0, 0],
    "weights": lambda layer, v: layer.recurrence.bind({"w": v}).weights["w"],
    "state": lambda layer, v: layer.init({"s": v}).to_dict()["s"],
    "dy": lambda layer, v: layer.vjp(None, [[0, 0]])[2]([v]).inputs[0][0],
    "dstate": lambda layer, v: layer.vjp(None, [[0, 0]])[2]([[0, 0]], {"s": v}).state["s"],
    "buffers": through_buffers,
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
def test_a_masked_element_is_nan(door, dtype):
    value = np.ma.masked_equal(np.array([3, -999], dtype), -999)
    np.testing.assert_array_equal(DOORS[door](echo(2), value), [3, NAN])
    assert value.data[1] == -999


@pytest.mark.parametrize("door", DOORS)
def test_an_integer_that_would_be_rounded_is_refused_unless_the_caller_converts_it(door):
    stamps = np.array([1, 2**24 + 1])
    with pytest.raises(recir.UsageError, match="integers that float32 cannot hold"):
        DOORS[door](echo(2), stamps)
    assert DOORS[door](echo(2), stamps.astype(float)).tolist() == [1, 2**24]


@pytest.mark.parametrize(
    ("value", "rounded"),
    [
        (np.array([-(2**24), 2**24]), False),
        (np.array([2**40, -(2**63)]), False),
        (np.array([0, 2**63 - 1]), True),
        (np.array([0, 2**64 - 1], "u8"), True),
        (np.array([0, -(2**24) - 1], ">i4"), True),
        ([0, 1_700_000_020], True),
        ([0.5, 2**70 + 1], True),
        ([0.5, 1_700_000_020], True),
        ((NAN, np.int64(1_700_000_020)), True),
        ([1, 1_700_000_020.0], False),
        ([Decimal("0.5"), 2**70], False),
        (np.ma.masked_greater([1, 2**24 + 1], 5), False),
        (np.array([0.1, 1e30]), False),
    ],
)
def test_only_integers_that_change_are_refused(value, rounded):
    with pytest.raises(recir.UsageError, match="hold") if rounded else contextlib.nullcontext():
        DOORS["step"](echo(2), value)


@pytest.mark.parametrize("door", DOORS)
def test_a_number_that_would_overflow_is_refused(door):
    for value in (np.array([1, -1e39]), [1, 10**39], [0.5, 10**400], [1, Decimal("1e400")]):
        with pytest.raises(recir.UsageError, match="too large for float32"):
            DOORS[door](echo(2), value)
    for value in (np.array([1e-60, np.inf]), [0, Decimal("inf")]):
        assert DOORS[door](echo(2), value).tolist() == [0, np.inf]


def test_a_mask_survives_inside_a_container():
    da, layer = pytest.importorskip("dask.array"), echo(1)
    masked = np.ma.masked_equal([[3.0], [-999]], -999)
    for given in (deque(masked), da.from_array(masked, 1)):
        np.testing.assert_array_equal(layer.run(layer.init(), given), [[3], [NAN]])


def test_float64_holds_more():
    layer = echo(1, dtype="float64")
    assert layer.step(layer.init(), 2**53)[0] == 2**53
    with pytest.raises(recir.UsageError, match="float64 cannot hold"):
        layer.step(layer.init(), 2**53 + 1)


def test_a_mask_is_refused_where_nan_cannot_stand_in():
    layer, counts = echo(1), np.ma.masked_equal([1, 0], 0)
    state, x = layer.init(batch=2), np.ones((2, 1, 1))
    for call in (
        lambda: layer.run(state, x, lengths=counts),
        lambda: state.take(counts),
        lambda: layer.run(state, x, out=np.ma.masked_all((2, 1), "f4")),
    ):
        with pytest.raises(recir.UsageError, match="masked elements"):
            call()


def test_a_signal_of_width_one_needs_no_last_axis():
    layer, x = echo(1), np.float32([1, 2, 3])
    state, out = layer.init(), np.zeros(6, "f4")
    same_bits(layer.run(state, x), x[:, None])
    layer.run(state, x, out=out[::2])
    same_bits(out[::2], x)
    same_bits(layer.step(state, 2.5), np.float32([2.5]))
    same_bits(layer.step(layer.init(batch=3), x, out=out[:3]), x)
    for given, batch in ((x, None), (x[:, None], None), (np.stack([x, x]), 2)):
        rows, final, pullback = layer.vjp(None, given)
        assert final.batch == batch
        same_bits(pullback(given).inputs[0], rows)
    with pytest.raises(recir.SpecError, match=r"must be \[1\], not \[3\]"):
        layer.step(state, x)


def test_series_and_frames():
    pd = pytest.importorskip("pandas")
    one, three = echo(1), echo(3)
    for dtype in ("float64", "Float32", "Int64", "category", object):
        series = pd.Series([1, None, 3], index=[7, 5, 6], dtype=dtype)
        np.testing.assert_array_equal(one.run(one.init(), series), [[1], [NAN], [3]])
    frame = pd.DataFrame({"a": pd.array([1, None], "Int8"), "b": [True, False], "c": [0.5, 2]})
    for given in (frame, frame.to_numpy(), frame.convert_dtypes()):
        np.testing.assert_array_equal(three.run(three.init(), given), [[1, 1, 0.5], [NAN, 0, 2]])
    for stamps in ([1_700_000_020, 0], pd.Categorical([1_700_000_020, None])):
        with pytest.raises(recir.UsageError, match="column 'a'"):
            three.run(three.init(), frame.assign(a=stamps, b=0.5))
    for column in (["x", "y"], ["1", "2"], pd.to_datetime([0, 1])):
        with pytest.raises(recir.UsageError, match=r"column 'b' .* real numbers"):
            three.run(three.init(), frame.assign(b=column))
    out = pd.Series(0, index=[7, 5, 6], dtype="float32")
    assert one.run(one.init(), [1, 2, 3], out=out, mask=pd.Series([True, False, True])) is out
    assert out.to_dict() == {7: 1, 5: 0, 6: 3}
    assert three.step(three.init(), [4, 5, 6], out=out).tolist() == [4, 5, 6]
    nullable = one.run(one.init(), [0.1, 2, 3], out=out.astype("Float32"))
    assert nullable.dtype == "Float32" and nullable.tolist() == np.float32([0.1, 2, 3]).tolist()
    with pytest.raises(recir.UsageError, match="out must be float32"):
        one.run(one.init(), [1, 2, 3], out=out.astype(int))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    layer = echo(2)
    layer.save("~/layer", layer.init())
    layer.init({"s": [1, 2]}).save(Path("~/state"))
    recir.Schedule().save("~/schedule")
    _, state = recir.load_checkpoint("~/layer", backend="reference", schedule="~/schedule")
    state.load("~/state")
    assert state.to_dict()["s"].tolist() == [1, 2]
    assert {path.name for path in tmp_path.iterdir()} == {"layer", "state", "schedule"}


def test_work_goes_on_when_no_thread_can_start(monkeypatch):
    refused, done = [], []

    def refuse(thread):
        refused.append(thread)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(workers, "_idle", [])
    workers.in_parallel(done.append, 2)  # leaves one worker
    monkeypatch.setattr(threading.Thread, "start", refuse)
    workers.in_parallel(done.append, 4)
    assert sorted(done) == [0, 0, 1, 1, 2, 3]
    assert refused


@pytest.mark.parametrize("value", ["false", None, 2, 0.0])
def test_a_switch_takes_only_true_or_false(value, tmp_path):
    layer = echo(1)
    layer.init().save(tmp_path / "state")
    for call in (
        lambda: recir.compile(DECAY, flush_subnormals=value),
        lambda: recir.compile(DECAY, cache=value),
        lambda: layer.init().load(tmp_path / "state", strict=value),
    ):
        with pytest.raises(recir.UsageError, match="must be True or False"):
            call()


@pytest.mark.parametrize("threads", [1.0, True])
def test_threads_takes_only_an_integer(threads):
    layer = echo(1)
    for call, x in ((layer.step, 1), (layer.run, [1])):
        with pytest.raises(recir.UsageError, match="threads must be an integer"):
            call(layer.init(), x, threads=threads)


def test_pickles_of_the_first_release_still_load():
    stored = Path(__file__).parents[1] / "data" / "pickled_v1.pkl"
    rec, layer, state = pickle.loads(stored.read_bytes())
    assert rec.node == DECAY and layer.recurrence is rec
    assert layer.step(state, np.ones(6), np.zeros(3)).tolist() == [1, 2, 5, 2.5, 5, 11]


NONSENSE = [
    *(5, -1, 2.5, NAN, 10**30, 1j, "", "a\0", b"a", ..., object(), len),
    *([[]], [None], [5], ["a"], [[1], 2], {5: 5}, {"s": None}, {5}, range(3)),
    *(np.array([1, 2]), np.array(3), np.array(["a", "b"]), np.zeros((0, 0)), np.ma.masked),
]


def calls():
    """Each with good arguments by name."""
    layer = echo(2)
    rec, state, x = layer.recurrence, layer.init(), np.ones((1, 2), "f4")
    layer.save("saved", state)
    nothing = dict.fromkeys
    selection = nothing(["lengths", "mask", "reset", "offsets"]) | {"reverse": False}
    naming = {"application": 0, "prefix": "", "rename": None}
    options = nothing(["sizes", "schedule"]) | {"cache": True, "flush_subnormals": False}
    options |= {"backend": "reference", "dtype": "f4"}

    def on(method, given):
        return lambda state=state, x=given, **rest: method(state, x, **rest)

    rows = ["state", "x"]
    buffers = {"weights": [x], "state": [x.copy()]}
    return [
        (recir.compile, {"node": rec.node} | options, ()),
        (recir.check, {"node": rec.node, "sizes": None}, ()),
        (recir.infer_sizes, {"node": rec.node, "shapes": {"w": (2,)}} | naming, ()),
        (recir.load_checkpoint, {"path": "saved"} | options, ()),
        (rec.bind, {"weights": {"w": x}} | naming, ()),
        (rec.slot_errors, {"slot": {}}, ()),
        (rec.source, {"kernel": "init"}, ()),
        (rec.init, buffers, ()),
        (rec.step, buffers | {"inputs": [x[0]], "out": x[0].copy()}, ()),
        (layer.init, nothing(["values", "batch"]), ()),
        (layer.reset, {"state": state, "rows": None}, ()),
        (layer.save, {"path": "other", "state": state}, ()),
        (on(layer.step, x[0]), {"out": None, "threads": 1}, rows),
        (on(layer.run, x), {"out": None, "threads": 1} | selection, rows),
        (on(layer.advance, x), {"lengths": None, "threads": 1}, rows),
        (on(layer.trace, x), {"names": None} | selection, rows),
        (on(layer.vjp, x), {"wrt": None, "threads": 1} | selection, rows),
        (lambda x=x: layer.vjp(None, x), {}, ["x"]),
        (layer.vjp(state, x)[2], {"dy": x, "dstate": None}, ()),
        (state.to_dict, {"names": None}, ()),
        (state.take, {"rows": [0]}, ()),
        (state.save, {"path": "other"}, ()),
        (state.load, {"path": "saved", "strict": True}, ()),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_nonsense_in_any_argument_works_or_is_a_recir_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw = []
    for call, good, more in calls():
        call(**good)
        for name in (*good, *more):
            for value in NONSENSE:
                try:
                    with contextlib.suppress(recir.RecirError):
                        call(**good | {name: value})
                except Exception as error:
                    raw.append(f"{call.__name__}({name}={value!r}): {error!r:.70}")
    assert not raw, "\n".join(raw)
