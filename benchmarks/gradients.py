"""Times forward plus backward on one thread, beside JAX and PyTorch, and measures its memory.

Every peer gives the gradients of sum(y * dy) for all weights, the initial state and all inputs,
and is checked against recir's before it is timed.
"""

from benchmarks import yardstick  # noqa: F401  (sets the thread counts before NumPy loads)

# isort: split
import argparse
import importlib.util
import sys
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

import recir
from benchmarks.measuring import aligned, best_seconds, cpu_name, pin
from benchmarks.yardstick.report import table_text
from benchmarks.yardstick.workloads import TOKENS, Workload, workloads

WORKLOADS = ("mamba1", "gla", "gated_delta", "lstm")
MEMORY_TOKENS = (256, 1024, 4096)
TOLERANCE = 1e-4  # of a gradient's largest error, relative to its largest element
MIB = 2**20

# One forward and backward pass; it returns the gradients of the weights, the state and the inputs.
Pass = Callable[[], list]


def output_gradient(workload: Workload, tokens: int = TOKENS) -> np.ndarray:
    return aligned(np.random.default_rng(1).normal(size=(tokens, workload.width)))


def bound(workload: Workload) -> tuple[recir.Layer, recir.State]:
    layer = recir.compile(workload.node).bind(workload.weights)
    return layer, layer.init(values=workload.state)


def recir_forward(workload: Workload) -> Callable[[], np.ndarray]:
    layer, state = bound(workload)
    return partial(layer.run, state, *workload.inputs.values(), out=workload.output_buffer(TOKENS))


def recir_pass(workload: Workload) -> Pass:
    (layer, state), dy = bound(workload), output_gradient(workload)

    def run():
        _, _, pullback = layer.vjp(state, *workload.inputs.values())
        found = pullback(dy)
        weights = (found.weights[name] for name in workload.weights)
        return [*weights, *(found.state[name] for name in workload.state), *found.inputs]

    return run


def jax_pass(workload: Workload) -> Pass:
    import jax
    import jax.numpy as jnp

    from benchmarks.yardstick.peers.jax import prefill

    groups = workload.weights.values(), workload.state.values(), workload.by_head(workload.inputs)
    given = [tuple(map(jnp.array, group)) for group in groups]
    dy = jnp.array(output_gradient(workload))

    def loss(weights, state, inputs, dy):
        _, y = prefill(workload.name, weights, state, inputs)
        return jnp.sum(y.reshape(dy.shape) * dy)

    gradient = jax.jit(jax.grad(loss, argnums=(0, 1, 2)))
    return lambda: jax.tree.leaves(jax.block_until_ready(gradient(*given, dy)))


def torch_pass(workload: Workload) -> Pass:
    import torch
    from torch.nn.functional import softplus

    torch.set_num_threads(1)
    dy = torch.from_numpy(output_gradient(workload))
    groups = workload.weights.values(), workload.state.values(), workload.by_head(workload.inputs)
    weights, state, inputs = ([torch.tensor(a, requires_grad=True) for a in g] for g in groups)

    def mamba1(A, Dk, s, x, dt, B, C):
        delta = softplus(dt)
        s = torch.addr(s * (delta[:, None] * A).exp(), x * delta, B)
        return s, torch.addmv(Dk * x, s, C)

    def gla(S, q, k, v, g):
        S = torch.addcmul(S * g[:, :, None], k[:, :, None], v[:, None])
        return S, torch.bmm(q[:, None], S)

    def gated_delta(S, q, k, v, g, beta):
        S = S * g.exp()[:, None, None]
        u = beta[:, None, None] * (v[:, None] - torch.bmm(k[:, None], S))
        S = torch.addcmul(S, k[:, :, None], u)
        return S, torch.bmm(q[:, None], S)

    def loop(cell):
        (carried,), rows = state, []
        for token in zip(*(x.unbind() for x in inputs), strict=True):
            carried, y = cell(*weights, carried, *token)
            rows.append(y)
        return list(torch.autograd.grad(torch.stack(rows).view_as(dy), leaves, dy))

    def builtin_lstm(module):
        y, _ = module(inputs[0][:, None], [s[None, None] for s in state])
        dWx, dWh, db, _, *rest = torch.autograd.grad(
            y[:, 0], [*module.parameters(), *state, *inputs], dy
        )
        return [dWx.T, dWh.T, db, *rest]

    leaves = [*weights, *state, *inputs]
    if workload.name != "lstm":
        return partial(loop, {f.__name__: f for f in (mamba1, gla, gated_delta)}[workload.name])
    module = torch.nn.LSTM(workload.width, workload.width)
    values = weights[0].T, weights[1].T, weights[2], torch.zeros_like(weights[2])
    module.load_state_dict(dict(zip(module.state_dict(), values, strict=True)))
    return partial(builtin_lstm, module)


PEERS = {"jax": jax_pass, "torch": torch_pass}


def largest_error(theirs: list, ours: list) -> float:
    pairs = zip(theirs, ours, strict=True)
    return float(
        np.max([np.abs(np.asarray(a).ravel() - b.ravel()).max() / abs(b).max() for a, b in pairs])
    )


def milliseconds(workload: Workload, peers: list[str], rounds: int) -> dict[str, float]:
    calls = {"forward": recir_forward(workload), "recir": recir_pass(workload)}
    calls["forward"]()
    ours = calls["recir"]()
    for peer in peers:
        calls[peer] = PEERS[peer](workload)
        error = largest_error(calls[peer](), ours)
        if not error < TOLERANCE:
            sys.exit(f"wrong result: {peer} and recir differ by {error:.1e} on {workload.name}")
    best = dict.fromkeys(calls, np.inf)
    for _ in range(rounds):  # interleaved, so that a noisy spell cannot spoil one column
        for name, call in calls.items():
            spent = timeit.timeit(call, number=1)
            best[name] = min(best[name], spent, best_seconds(call) if spent < 0.1 else spent)
    return {name: seconds * 1e3 for name, seconds in best.items()}


def time_table(names: list[str], peers: list[str], rounds: int) -> list[list[str]]:
    rows = [["workload", "forward", "forward + backward", "ratio", *peers]]
    for name in names:
        forward, both, *others = milliseconds(workloads()[name], peers, rounds).values()
        ours = f"{forward:.1f}", f"{both:.1f}", f"{both / forward:.2f}x"
        rows.append([name, *ours, *(f"{spent:.1f}" for spent in others)])
    return rows


def extra_bytes(workload: Workload, tokens: int) -> int:
    """The peak of a forward and backward pass, without its inputs and its results."""
    (layer, state), dy = bound(workload), output_gradient(workload, tokens)
    inputs = [aligned(np.resize(x, (tokens, x.shape[1]))) for x in workload.inputs.values()]
    layer.vjp(state, *inputs)[2](dy)  # compiles
    tracemalloc.start()  # sees every array, since kernels allocate nothing themselves
    y, _, pullback = layer.vjp(state, *inputs)
    found = pullback(dy)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak - y.nbytes - sum(gradient.nbytes for gradient in found.inputs)


def memory_table(workload: Workload) -> list[list[str]]:
    state = workload.flat_state.nbytes
    return [["tokens", "recir", "every state kept"]] + [
        [str(tokens), f"{extra_bytes(workload, tokens) / MIB:.0f}", f"{tokens * state / MIB:.0f}"]
        for tokens in MEMORY_TOKENS
    ]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gradients", description=__doc__)
    known = (*WORKLOADS, "recir", *PEERS, "memory")
    parser.add_argument(
        "names",
        nargs="*",
        help=f"any mix of {', '.join(known)}; recir alone times no peer (default: all)",
    )
    parser.add_argument("--rounds", type=int, default=3, help="passes over a row (default: 3)")
    parser.add_argument("--core", type=int, help="the core to run on (default: the last)")
    parser.add_argument("--markdown", action="store_true", help="print Markdown tables")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"unknown names: {' '.join(sorted(unknown))}; --help lists the known ones")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> None:
    args = _parse()
    pin(args.core)
    names = [name for name in WORKLOADS if name in args.names] or list(WORKLOADS)
    named = [peer for peer in ("recir", *PEERS) if peer in args.names] or list(PEERS)
    absent = [peer for peer in named if peer in PEERS and not importlib.util.find_spec(peer)]
    peers = [peer for peer in named if peer in PEERS and peer not in absent]
    if set(args.names) != {"memory"}:
        print(f"Milliseconds for {TOKENS} tokens; the peers' are for forward plus backward:\n")
        print(table_text(time_table(names, peers, args.rounds), args.markdown), end="\n\n")
    if not args.names or "memory" in args.names:
        print("Peak memory of gated_delta beyond its inputs and outputs, in MiB:\n")
        print(table_text(memory_table(workloads()["gated_delta"]), args.markdown), end="\n\n")
    print(f"CPU: {cpu_name()}; one thread")
    for peer in absent:
        print(f"Skipped {peer}: it is not installed")


if __name__ == "__main__":
    main()
