"""How recir's speed depends on spelling, sizes, batches and threads, as ratios within one run.

python -m benchmarks.scaling [spelling] [sizes] [growth] [batches] [threads] [--markdown]
"""

import argparse
import copy
import re
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations

import numpy as np

import recir
from benchmarks.measuring import Call, aligned, cpu_name, timed
from benchmarks.yardstick.report import figure, table_text

Rows = list[list[str]]


def call_of(
    cell: str,
    tokens: int | None = None,
    batch: int | None = None,
    threads: int = 1,
    node: dict | None = None,
    schedule: recir.Schedule | None = None,
    **sizes: int,
) -> Call:
    """A step, or a run of `tokens`, of a bundled cell or of `node`, which is spelled otherwise."""
    weights, inputs = recir.cells.example_data(cell, tokens=tokens or 1, batch=batch, **sizes)
    rec = recir.compile(node or recir.cells.get(cell, **sizes), schedule=schedule)
    layer = rec.bind(weights)
    rows = [aligned(x if tokens else x[..., 0, :]) for x in inputs]
    out = aligned(np.zeros((*rows[0].shape[:-1], rec.out_width)))
    advance = layer.run if tokens else layer.step
    call = partial(advance, layer.init(batch=batch), *rows, out=out, threads=threads)
    call()
    return call


def respelled(node: dict, state: str, order: tuple[int, ...]) -> dict:
    """The node with the subscripts of `state` in another order everywhere."""

    def swap(match: re.Match[str]) -> str:
        subscripts = match[1].split(",")
        return f"{state}[{','.join(subscripts[k] for k in order)}]"

    change, node = partial(re.sub, rf"\b{state}\[([^\]]*)\]", swap), copy.deepcopy(node)
    for section in ("let", "update"):
        node[section] = [change(text) for text in node.get(section, [])]
    return node | {"readout": change(node["readout"])}


def spelling() -> Rows:
    rows = [["cell", "orders", "slowest over fastest step", "prefill"]]
    for cell in ("conv1d_causal", "mamba1", "mamba2", "gla", "gated_delta_rule", "rwkv7"):
        node = recir.cells.get(cell)
        state = recir.compile(node).state[0]
        nodes = [respelled(node, state.name, p) for p in permutations(range(len(state.shape)))]
        times = [timed(*(call_of(cell, t, node=n) for n in nodes)) for t in (None, 128)]
        rows.append([cell, str(len(nodes)), *(f"{max(t) / min(t):.2f}x" for t in times)])
    return rows


def sizes() -> Rows:
    rows = [["cell and size", "against", "step's speed per element", "prefill's"]]
    for cell, name, power, even, awkward in (
        ("gla", "value_size", 1, 64, (65, 72, 100)),
        ("gated_delta_rule", "value_size", 1, 128, (65, 100, 129)),
        ("mamba2", "head_size", 1, 64, (65, 81)),
        ("mamba1", "channels", 1, 1536, (1537, 1599)),
        ("conv1d_causal", "channels", 1, 1536, (1537, 1599)),
        ("ssm_scan", "state_size", 2, 256, (257, 300)),
    ):
        for size in awkward:
            times = [
                timed(*(call_of(cell, t, **{name: n}) for n in (even, size))) for t in (None, 128)
            ]
            ratios = (f"{plain / odd * (size / even) ** power:.2f}x" for plain, odd in times)
            rows.append([f"{cell} {name}={size}", str(even), *ratios])
    return rows


def growth() -> Rows:
    rows = [
        ["cell", "time, 10x tokens", "time, 10x width", "memory, 10x tokens", "memory, 10x width"]
    ]
    for cell, name, width in (
        ("mamba1", "channels", 1536),
        ("gla", "heads", 4),
        ("mamba2", "heads", 12),
    ):
        calls = [
            call_of(cell, tokens, **{name: size})
            for tokens, size in ((256, width), (2560, width), (256, 10 * width))
        ]
        times, kept = timed(*calls), [_held(call) for call in calls]
        rows.append(
            [cell, *(f"{v / values[0]:.1f}x" for values in (times, kept) for v in values[1:])]
        )
    return rows


def _held(call: Call) -> int:
    """The peak bytes of a new state and a run of it, without inputs and outputs."""
    assert isinstance(call, partial)
    layer = call.func.__self__  # type: ignore[attr-defined]
    tracemalloc.start()
    layer.run(layer.init(), *call.args[1:], **call.keywords)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def batches() -> Rows:
    rows = [
        ["cell", "streams", "one step, us", "batched step per stream, us", "speed-up", "of a run"]
    ]
    for cell, streams in (("lstm", 16), ("gru", 16), ("iir", 256), ("biquad_cascade", 256)):
        single, batched = timed(call_of(cell), call_of(cell, batch=streams))
        run, batched_run = timed(call_of(cell, 256), call_of(cell, 256, streams))
        ratios = (single * streams / batched, run * streams / batched_run)
        times = map(figure, (single, batched / streams))
        rows.append([cell, str(streams), *times, *(f"{ratio:.1f}x" for ratio in ratios)])
    return rows


def side_by_side(pool: ThreadPoolExecutor, first: Call, second: Call) -> None:
    other = pool.submit(second)
    first()
    other.result()


def threads() -> Rows:
    rows = [["cell", "call", "speed-up of two threads", "of two separate calls"]]
    pool = ThreadPoolExecutor(1)
    for cell, tokens, batch in (
        ("mamba1", 512, None),
        ("mamba2", 512, None),
        ("gated_delta_rule", 512, None),
        ("lstm", 128, None),
        ("lstm", None, None),
        ("lstm", 128, 32),
        ("mamba1", None, 64),
    ):
        calls = [call_of(cell, tokens, batch, count) for count in (1, 2, 1)]
        pair = partial(side_by_side, pool, calls[0], calls[2])
        one, two, both = timed(calls[0], calls[1], pair, rounds=30, clock=time.perf_counter)
        call = f"run of {tokens}" if tokens else "step"
        ratios = f"{one / two:.2f}x", f"{2 * one / both:.2f}x"
        rows.append([cell, f"{call}, {batch} streams" if batch else call, *ratios])
    return rows


def main() -> None:
    tables = {table.__name__: table for table in (spelling, sizes, growth, batches, threads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=", ".join(tables))
    parser.add_argument("--markdown", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(tables):
        parser.error(f"unknown tables: {', '.join(sorted(unknown))}")
    for name in args.tables or tables:
        print(f"{name}:\n\n{table_text(tables[name](), args.markdown)}\n", flush=True)
    print(f"CPU: {cpu_name()}")


if __name__ == "__main__":
    main()
