"""A step of attention and a copy of its state, at position 10 of a small and of a large cache.

python -m benchmarks.attention
"""

import numpy as np

import recir
from benchmarks.measuring import pin, timed

POSITION = 10


def node(capacity, heads=8, width=64):
    return {
        "dialect": "recir-2",
        "in": ["q", "k", "v"],
        "index": {"t": capacity, "h": heads, "d": width},
        "inputs": ["q[h,d]", "k[h,d]", "v[h,d]"],
        "integers": ["n"],
        "let": [
            "own[h] = sum(d, q[h,d] * k[h,d])",
            "s[h,t] = sum(d, q[h,d] * K[t,h,d])",
            "m[h] = max(own[h], maxof(t, where(less(t, n[]), s[h,t], -inf)))",
            "e[h,t] = exp(s[h,t] - m[h])",
            "last[h] = exp(own[h] - m[h])",
            "total[h] = sum(t, where(less(t, n[]), e[h,t], 0)) + last[h]",
            "past[h,d] = sum(t, where(less(t, n[]), e[h,t] * V[t,h,d], 0))",
        ],
        "update": [
            "n[] = n[] + 1",
            "K[t,h,d] = where(equal(t, n[]), k[h,d], K[t,h,d])",
            "V[t,h,d] = where(equal(t, n[]), v[h,d], V[t,h,d])",
        ],
        "readout": "y[h,d] = (past[h,d] + last[h] * v[h,d]) / total[h]",
    }


def calls(capacity):
    """The position stops at `POSITION`, so that each step does the same work."""
    still = node(capacity)
    still["update"][0] = f"n[] = min(n[] + 1, {POSITION})"
    layer = recir.compile(still).bind()
    rows = np.random.default_rng(0).standard_normal((3, POSITION + 1, 512), np.float32)
    layer.run(state := layer.init(), *rows)
    token, out = list(rows[:, 0]), np.empty(512, np.float32)
    return (lambda: layer.step(state, *token, out=out)), state.copy


if __name__ == "__main__":
    pin()
    for name, small, large in zip(("step", "copy"), calls(64), calls(8192), strict=True):
        few, many = timed(small, large)
        print(f"{name}: {few:.1f} us with a cache of 64, and {few / many:.2f}x as fast with 8,192")
