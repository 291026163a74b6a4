"""Large products, against what the core can multiply and what it can read."""

import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import recir

from ..measuring import Call, WrongResult, aligned, bounds, in_turn, pointer, timed
from ..scaling import call_of, side_by_side
from ..yardstick.peers import COLD_LAYERS
from ..yardstick.report import Rows, figure

_HERE = Path(__file__).parent
_MATRIX = (8192, 4096)  # 128 MiB in float32, so that even Q8_0 is past most caches


def _shares_of_peak(work: dict[str, tuple[Call, int]]) -> Rows:
    """Each value is a call and the multiply-adds of its products."""
    tile = bounds().multiply_and_add
    bound = partial(tile, pointer(aligned(np.ones(512))), 100_000)
    best, *times = timed(bound, *(call for call, _ in work.values()), rounds=8)
    peak, rows = bound() / best, [["call", "GMAC/s", "peak without FMA", "share"]]
    for (name, (_, products)), spent in zip(work.items(), times, strict=True):
        rate = products / spent
        rows.append([name, f"{rate / 1e3:.1f}", f"{peak / 1e3:.1f}", f"{rate / peak:.0%}"])
    return rows


def lstm_batch() -> Rows:
    """An LSTM of 512 units on 64 streams, as a share of the core's peak."""
    size, streams, tokens = 512, 64, 16
    call = partial(call_of, "lstm", batch=streams, input_size=size, hidden_size=size)
    products = 2 * 4 * size * size * streams
    return _shares_of_peak(
        {"step": (call(), products), f"run of {tokens}": (call(tokens), products * tokens)}
    )


def _mamba_block() -> tuple[recir.Recurrence, dict[str, np.ndarray]]:
    rec, rng = recir.compile(_HERE / "mamba_block.json"), np.random.default_rng(0)
    return rec, {
        w.tensor: rng.standard_normal(w.shape, np.float32) / w.shape[-1] ** 0.5 for w in rec.weights
    }


def mamba_prefill() -> Rows:
    """A Mamba-130m block's prefill, counting only its four projections, against the peak."""
    rec, weights = _mamba_block()
    layer, work = rec.bind(weights), {}
    products = sum(weights[name].size for name in ("Win", "Wx", "Wdt", "Wout"))
    for tokens in (64, 512):
        xs = aligned(np.random.default_rng(0).standard_normal((tokens, rec.out_width)))
        call = partial(layer.run, layer.init(), xs, out=aligned(xs))
        work[f"run of {tokens}"] = call, products * tokens
    return _shares_of_peak(work)


def mamba_step() -> Rows:
    """A Mamba-130m block's step, 24 layers in turn, against a plain pass over as many bytes."""
    rec, weights = _mamba_block()
    x = aligned(np.random.default_rng(0).standard_normal(rec.out_width))
    layers = [rec.bind(weights) for _ in range(COLD_LAYERS)]
    steps = [partial(layer.step, layer.init(), x, out=aligned(x)) for layer in layers]
    floats = sum(tensor.numel for tensor in (*rec.weights, *rec.state))
    read, ones = bounds().plain_pass, np.ones(floats, np.float32)
    passes = [partial(read, pointer(aligned(ones)), ones.nbytes) for _ in layers]
    step, plain = (t / COLD_LAYERS for t in timed(in_turn(steps), in_turn(passes), rounds=10))
    return [
        ["MiB a layer", "step, us", "plain pass, us", "share of its speed"],
        [f"{ones.nbytes / 2**20:.1f}", figure(step), figure(plain), f"{plain / step:.0%}"],
    ]


def _product() -> recir.Recurrence:
    return recir.compile(
        {
            "in": ["x"],
            "index": dict(zip("ij", _MATRIX, strict=True)),
            "inputs": ["x[j]"],
            "weights": {"W[i,j]": "W"},
            "update": ["h[i] = 0.5 * h[i] + sum(j, W[i,j] * x[j])"],
            "readout": "y[i] = h[i]",
        }
    )


def _matrix() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_MATRIX, np.float32)


def _step_of(layer: recir.Layer, threads: int = 1) -> Call:
    x, out = aligned(np.linspace(-1, 1, _MATRIX[1])), aligned(np.zeros(_MATRIX[0]))
    return partial(layer.step, layer.init(), x, out=out, threads=threads)


def _write(path: Path, raw: np.ndarray, kind: gguf.GGMLQuantizationType) -> None:
    writer = gguf.GGUFWriter(path, "matrix")
    writer.add_tensor("W", raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def narrow() -> Rows:
    """A large matrix-vector step by the type in the GGUF file."""
    rec, matrix, steps, memory = _product(), _matrix(), {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("F32", "F16", "BF16", "Q8_0"):
            kind, path = gguf.GGMLQuantizationType[name], Path(folder, f"{name}.gguf")
            _write(path, raw := gguf.quantize(matrix, kind), kind)
            expected = _step_of(rec.bind({"W": gguf.dequantize(raw, kind)}))()
            if not np.array_equal(_step_of(rec.bind(path))(), expected):  # and compiles it
                raise WrongResult(f"{name} weights give other rows than their float32 values")
            tracemalloc.start()  # the resident size would miss memory that is used again
            steps[name] = _step_of(rec.bind(path))
            steps[name]()
            memory[name] = tracemalloc.get_traced_memory()[0] / raw.nbytes
            tracemalloc.stop()
    times = dict(zip(steps, timed(*steps.values(), rounds=10), strict=True))
    return [["type", "step, us", "speed over F32", "memory over the stored bytes"]] + [
        [name, figure(spent), f"{times['F32'] / spent:.2f}x", f"{memory[name]:.2f}x"]
        for name, spent in times.items()
    ]


def stack() -> Rows:
    """A matrix that `at` picks from a stack of 32, against the same matrix alone."""
    rng, index, tokens = np.random.default_rng(0), {"e": 32, "f": 512, "c": 576}, 96
    node = {"dialect": "recir-1", "in": ["x", "n"], "inputs": ["x[c]", "n[]"], "index": index}
    alone, stacked = (
        recir.compile(node | {"weights": {whole: "W"}, "readout": f"y[f] = sum(c, {read} * x[c])"})
        for whole, read in (("W[f,c]", "W[f,c]"), ("W[e,f,c]", "W[at(n[]),f,c]"))
    )
    matrices = rng.standard_normal((*index.values(),), np.float32)
    xs, out = aligned(rng.standard_normal((tokens, 576))), aligned(np.zeros((tokens, 512)))
    same, mixed = aligned(np.full((tokens, 1), 3)), aligned(rng.integers(0, 32, (tokens, 1)))

    def steps(layer: recir.Layer, picks: np.ndarray) -> Call:
        step = partial(layer.step, layer.init(), out=out[0])
        return in_turn([partial(step, *token) for token in zip(xs, picks, strict=True)])

    rows = [["type", "step's speed over the matrix alone", "run's over steps, with random picks"]]
    with tempfile.TemporaryDirectory() as folder:
        for name in ("F32", "F16", "Q8_0"):
            kind, layers = gguf.GGMLQuantizationType[name], []
            for rec, values in (alone, matrices[3]), (stacked, matrices):
                path = Path(folder, f"{name}-{values.ndim}.gguf")
                _write(path, gguf.quantize(values, kind), kind)
                layers.append(rec.bind(path))
            one, picked, stepped = (*(steps(x, same) for x in layers), steps(layers[1], mixed))
            if not np.array_equal(one().copy(), picked()):
                raise WrongResult(f"a picked {name} matrix gives other rows than it does alone")
            (run := partial(layers[1].run, layers[1].init(), xs, mixed, out=out))()
            times = timed(one, picked, stepped, run)
            rows.append([name, f"{times[0] / times[1]:.2f}x", f"{times[2] / times[3]:.2f}x"])
    return rows


def threads() -> Rows:
    """The same step on two threads, by the wall clock, which needs two idle cores."""
    rec, matrix = _product(), _matrix()
    rows = [["type", "speed-up of two threads", "of two separate calls", "share"]]
    with ThreadPoolExecutor(1) as pool:
        for name, dtype in (("F32", np.float32), ("F16", np.float16)):
            first, second = (rec.bind({"W": matrix.astype(dtype)}) for _ in range(2))
            alone, shared = _step_of(first), _step_of(first, threads=2)
            if not np.array_equal(alone(), shared()):
                raise WrongResult("two threads give other rows than one")
            pair = partial(side_by_side, pool, alone, _step_of(second))
            one, two, both = timed(alone, shared, pair, rounds=20, clock=time.perf_counter)
            gain, bound = one / two, 2 * one / both
            rows.append([name, f"{gain:.2f}x", f"{bound:.2f}x", f"{gain / bound:.0%}"])
    return rows
