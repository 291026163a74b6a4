"""The mixers of Mamba and Mamba-2, and the models that have nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from recir.documents.families.network import EPS, Family, Json, Network, biases
from recir.documents.families.settings import Settings
from recir.documents.outline import MAX_POSITIONS
from recir.errors import UsageError
from recir.frontends.language.limits import MAX_INDEX_SIZE, enforce

_SIZES = ("inner_size", "state_size", "time_step_rank", "conv_kernel")


def ssm_sizes(net: Network) -> list[int]:
    """The rank is the width of dt as it is projected: in Mamba-2, the number of heads."""
    return [net.settings.count(f"ssm.{key}") for key in _SIZES]


def mamba(net: Network, normalise: Callable[[str], None] | None = None) -> None:
    """Adds Mamba's mixer. `normalise` adds a norm to each of dt, B and C."""
    inner, state, rank, taps = ssm_sizes(net)
    net.linear("ssm_in", "h", "projected")
    net.split("projected", u=inner, z=inner)
    net.convolution("ssm_conv1d", "u", inner, taps)
    net.node("silu", "u", "u")
    net.linear("ssm_x", "u", "selection")
    net.split("selection", dt=rank, B=state, C=state)
    if normalise:
        for value in ("dt", "B", "C"):
            normalise(value)
    net.node(
        "linear", "dt", "dt", weight=net.tensor("ssm_dt.weight"), bias=net.tensor("ssm_dt.bias")
    )
    net.recurrence(
        "ssm",
        "y",
        {"c": inner, "n": state},
        "u[c] dt[c] B[n] C[n]",
        weights={"A[c,n]": "ssm_a", "D[c]": "ssm_d"},
        let=[*softplus("dt[c]", "c"), "fed[c] = u[c] * delta[c]"],
        update=[f"s[c,n] = s[c,n] * exp(delta[c] * {decay_rate(net, 'A[c,n]')}) + B[n] * fed[c]"],
        readout="y[c] = sum(n, s[c,n] * C[n]) + D[c] * u[c]",
    )
    net.node("silu", "z", "z")
    net.node("mul", "y z", "y")
    net.linear("ssm_out", "y", "mixed")


def mamba2(net: Network, value: str = "h", norm: str | None = "after") -> None:
    """Adds Mamba-2's mixer, whose `norm` comes "after" or "before" the gate.

    Both are in the scan, since `rmsnorm` has one weight for all of its groups.
    """
    (inner, state, heads, taps), groups = ssm_sizes(net), net.settings.count("ssm.group_count")
    if inner % heads or heads % groups:
        raise UsageError(
            f"the model's {inner} channels do not divide into {heads} heads in {groups} groups"
        )
    shared = groups * state
    net.linear("ssm_in", value, "projected")
    if net.is_folder and set(factors := net.settings.numbers("ssm.factors", 5)) != {1}:
        enforce(inner + shared, MAX_INDEX_SIZE, "the model", "channels")
        gains = np.repeat(np.array(factors, np.float32), (inner, inner, shared, shared, heads))
        net.node(
            "scale", "projected", "projected", weight=net.tensors.constant("ssm_factors", gains)
        )
    net.split("projected", z=inner, uBC=inner + 2 * shared, dt=heads)
    net.convolution("ssm_conv1d", "uBC", inner + 2 * shared, taps)
    net.node("silu", "uBC", "uBC")
    net.split("uBC", u=inner, B=shared, C=shared)
    step, idle = "delta[g,h]", (0, math.inf)
    limits = net.settings.get("ssm.dt_limits", idle) if net.is_folder else idle
    for function, limit, none in zip(("max", "min"), limits, idle, strict=True):
        step = step if limit == none else f"{function}({limit!r}, {step})"
    gate = " * (z[g,h,p] * sigmoid(z[g,h,p]))"
    early, late = ("", gate) if norm == "before" else (gate, "")
    weights = {"A[g,h]": "ssm_a", "D[g,h]": "ssm_d", "bias[g,h]": "ssm_dt.bias"}
    lets = [
        "biased[g,h] = dt[g,h] + bias[g,h]",
        *softplus("biased[g,h]", "g,h"),
        f"kept[g,h] = exp({step} * {decay_rate(net, 'A[g,h]')})",
        f"fed[g,h,p] = u[g,h,p] * {step}",
        "next[g,h,p,n] = s[g,h,p,n] * kept[g,h] + B[g,n] * fed[g,h,p]",
        f"gated[g,h,p] = (sum(n, next[g,h,p,n] * C[g,n]) + D[g,h] * u[g,h,p]){early}",
    ]
    if norm:
        weights["gain[g,h,p]"] = "ssm_norm.weight"
        squares = "sum(h, sum(p, gated[g,h,p] * gated[g,h,p]))"
        lets.append(f"rms[g] = sqrt({squares} / {inner // groups} + {net.eps!r})")
    net.recurrence(
        "ssm",
        "y",
        {"g": groups, "h": heads // groups, "p": inner // heads, "n": state},
        "u[g,h,p] dt[g,h] B[g,n] C[g,n] z[g,h,p]",
        weights=weights,
        let=lets,
        update=["s[g,h,p,n] = next[g,h,p,n]"],
        readout="y[g,h,p] = gated[g,h,p]" + (f" / rms[g] * gain[g,h,p]{late}" if norm else ""),
    )
    net.linear("ssm_out", "y", "mixed")


def decay_rate(net: Network, read: str) -> str:
    """A folder has A_log. The kernel takes the exponential, so the bits do not depend on NumPy."""
    return f"-exp({read})" if net.is_folder else read


def softplus(read: str, at: str) -> list[str]:
    """The lets of `delta`. A document has no log1p, and log(1 + e) alone loses the digits of a
    small step, so the last factor makes up for the rounding of the sum.
    """
    e, lost = f"e[{at}]", f"(w[{at}] - 1)"
    log1p = f"where({lost}, log(w[{at}]) * ({e} / {lost}), {e})"
    return [
        f"{e} = exp(min(20, {read}))",
        f"w[{at}] = 1 + {e}",
        f"delta[{at}] = where({read} - 20, {read}, {log1p})",
    ]


def mixer_names(module: str) -> dict[str, str]:
    names = {
        **{f"ssm_{key}": f"{key}_proj" for key in ("in", "x", "dt", "out")},
        **{f"ssm_{key}_norm": f"{key}_layernorm" for key in ("dt", "b", "c")},
        "ssm_conv1d": "conv1d",
        "ssm_norm": "norm",
        "ssm_a": "A_log",
        "ssm_d": "D",
    }
    found = {role: f"{module}.{name}" for role, name in names.items()}
    return found | {"ssm_dt.bias": f"{module}.dt_proj.bias|{module}.dt_bias"}


def dt_rank(config: Settings, key: str, width: int) -> int:
    return -(-width // 16) if config.get(key, "auto") == "auto" else config.count(key)


def dt_limits(config: Settings) -> tuple[float, float]:
    given = config.get("time_step_limit", [0, math.inf])
    # transformers 4 writes a bare Infinity, and 5 wraps it to keep the JSON valid.
    limits = [
        math.inf if limit == {"__float__": "Infinity"} else limit
        for limit in (given if isinstance(given, list) else ())
    ]
    numbers = len(limits) == 2 and all(type(limit) in (int, float) for limit in limits)
    if not numbers or not 0 <= limits[0] <= limits[1]:
        raise config.unusable("time_step_limit", "a lower and an upper bound from 0 up")
    return limits[0], limits[1]


def _stack(net: Network, mixer: Callable[[Network], None]) -> None:
    net.start_layers()
    net.rmsnorm("attn_norm")
    mixer(net)
    net.add_to_stream()
    net.head()


def _first_mixer(net: Network) -> None:
    """Falcon Mamba normalises dt, B and C, without weights."""

    def normalise(value: str) -> None:
        eps = net.settings.number("ssm.dt_b_c_epsilon", net.eps)
        net.node("expr", value, value, expr=f"x / sqrt(rowmean(x * x) + {eps!r})")

    mamba(net, normalise if net.settings.switch("ssm.dt_b_c_rms", False) else None)


def _config(config: Settings, vocab: int, width: int, state: int, layers: int, tied: bool) -> Json:
    width = config.count("hidden_size", width)
    return {
        "vocab_size": config.count("vocab_size", vocab),
        "embedding_length": width,
        "block_count": config.layers("num_hidden_layers", layers),
        "context_length": MAX_POSITIONS,
        "ssm.inner_size": int(min(config.positive("expand", 2) * width, MAX_POSITIONS)),
        "ssm.state_size": config.count("state_size", state),
        "ssm.conv_kernel": config.count("conv_kernel", 4),
        EPS: config.number("layer_norm_epsilon", 1e-5),
        "tied": config.switch("tie_word_embeddings", tied),
        "biases": biases(config, "use_bias", "ssm_in ssm_out")
        + biases(config, "use_conv_bias", "ssm_conv1d", True),
    }


def _mamba_config(config: Settings) -> Json:
    found = _config(config, vocab=50280, width=768, state=16, layers=32, tied=True)
    return found | {
        "ssm.inner_size": config.count("intermediate_size", found["ssm.inner_size"]),
        "ssm.time_step_rank": dt_rank(config, "time_step_rank", found["embedding_length"]),
    }


def _falcon_config(config: Settings) -> Json:
    eps = config.number("mixer_rms_eps", 1e-6)
    return _mamba_config(config) | {"ssm.dt_b_c_rms": True, "ssm.dt_b_c_epsilon": eps}


def _mamba2_config(config: Settings) -> Json:
    return _config(config, vocab=32768, width=4096, state=128, layers=64, tied=False) | {
        "ssm.time_step_rank": config.count("num_heads", 128),
        "ssm.group_count": config.count("n_groups", 8),
        "ssm.dt_limits": dt_limits(config),
    }


_NAMES = mixer_names("mixer") | {
    "token_embd": "embeddings|embedding",
    "attn_norm": "norm",
    "output_norm": "norm_f",
    "output": "lm_head",
}
_family = partial(Family, folder_names=_NAMES, prefixes=("backbone.",))

MAMBA = _family(("mamba",), "mamba", partial(_stack, mixer=_first_mixer), _mamba_config)
# llama.cpp stores it as a mamba.
FALCON_MAMBA = _family(("falcon_mamba",), None, MAMBA.define, _falcon_config)
MAMBA2 = _family(("mamba2",), "mamba2", partial(_stack, mixer=mamba2), _mamba2_config)
