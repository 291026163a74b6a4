"""Documents run op by op in NumPy, as IR_SPEC words them. It shares no code with their lowering.

A recurrence runs alone on the reference backend.
"""

import math

import numpy as np

import recir

F = np.float32
TENSORS = ("weight", "bias", "tied_to", "state_weight", "a", "b", "c", "d")
TENSORS += ("k_b", "v_b", "router", "selection_bias", "freq_factors", "short", "long")
TENSORS += ("gate", "up", "down", "key", "value")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def mean(x):
    return x.mean(-1, keepdims=True)


FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "abs", "pi")},
    "erf": np.vectorize(math.erf, otypes=[F]),
    "sigmoid": sigmoid,
    "relu": lambda x: np.where(x > 0, x, F(0)),
    "max": np.maximum,
    "min": np.minimum,
    "where": lambda c, a, b: np.where(c > 0, a, b),
}


def expression(text, inputs):
    def across(reduce):
        return lambda e: reduce(np.broadcast_to(F(e), inputs[0].shape), axis=1, keepdims=True)

    rows = {"rowsum": across(np.sum), "rowmean": across(np.mean), "rowmax": across(np.max)}
    names = FUNCTIONS | rows | dict(zip("xabcdefghijklmnopqrstuv", inputs, strict=False))
    return np.broadcast_to(eval(text.replace("^", "**"), names), inputs[0].shape)


def softmax(x):
    shares = np.exp(x - x.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def rope(node, x, pos):
    half = node.get("n_rot", node["head_dim"]) // 2
    factors = node.get("freq_factors", 1)
    if isinstance(factors, dict):
        factors = factors["long" if pos.max() >= factors["original_ctx"] else "short"]
    rates = F(node["theta"]) ** -(np.arange(half, dtype=F) / half) / F(factors)
    angles = F(pos)[:, None, None] * F(node.get("freq_scale", 1)) * rates
    heads = x.reshape(len(x), -1, node["head_dim"]).copy()
    turned = heads[:, : 1 if node["rope_heads"] == "first" else None, : 2 * half]
    is_neox = node["pairing"] == "neox"
    first, second = np.split(turned, 2, 2) if is_neox else (turned[..., ::2], turned[..., 1::2])
    pairs = (first + 1j * second) * np.exp(1j * angles) * node.get("attn_factor", 1)
    first[...], second[...] = pairs.real, pairs.imag
    return heads.reshape(x.shape)


def attention(node, q, k, v):
    """Each is `[T, heads, width]`."""
    p, j = np.indices((len(q), len(q)))
    seen = (j <= p) & ((node["window"] == 0) | (j < node["sinks"]) | (j > p - node["window"]))

    def relative(role):
        tables = node.get("relative_kv", {})
        if tables.get(role) is None:
            return 0
        rows = tables[role][np.clip(p - j, 0, tables["max_distance"])]
        return rows.reshape(*p.shape, -1, q.shape[2])

    scores = (q[:, None] * (k + relative("key"))).sum(-1) * node["scale"]
    if cap := node.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    if bias := node.get("position_bias"):
        scores += bias["weight"][np.take(bias["buckets"], p - j, mode="clip")]
    shares = softmax(np.where(seen[..., None], scores, -np.inf).swapaxes(1, 2)).swapaxes(1, 2)
    return (shares[..., None] * (v + relative("value"))).sum(1).reshape(len(q), -1)


def attended(op, node, inputs):
    heads = node["heads"]
    if op == "attention":
        parts = (z.reshape(len(z), -1, node["head_dim"]) for z in inputs)
        return attention(node, *(np.repeat(z, heads // z.shape[1], 1) for z in parts))
    plain, turned, latent, key = inputs
    q = np.concatenate([z.reshape(len(z), heads, -1) for z in (plain, turned)], 2)
    k = [np.einsum("hmn,tm->thn", node["k_b"], latent), np.repeat(key[:, None], heads, 1)]
    return attention(node, q, np.concatenate(k, 2), np.einsum("hem,tm->the", node["v_b"], latent))


def experts(node, x):
    logits, parts = node["router"] @ x, node["experts"]
    scores = sigmoid(logits) if node.get("scoring") == "sigmoid" else softmax(logits)
    merits = scores + (0 if node.get("selection_bias") is None else node["selection_bias"])
    if groups := node.get("groups"):
        runs = merits.reshape(groups["n"], -1)
        worth = np.sort(runs)[:, -2:].sum(1)
        runs[np.argsort(-worth, kind="stable")[groups["top"] :]] = -np.inf
    chosen = np.argsort(-merits, kind="stable")[: node["top_k"]]
    gates = scores[chosen] / (scores[chosen].sum() if node["gate_norm"] == "renorm" else 1)
    gate, up = parts["gate"][chosen] @ x, parts["up"][chosen] @ x
    return np.einsum("k,kcf,kf->c", gates, parts["down"][chosen], gate * sigmoid(gate) * up)


def over_depth(node, sources):
    if len(sources) == 1:
        return sources[0]
    z = np.stack(sources, 1)
    logits = (z / np.sqrt(mean(z**2) + node.get("eps", 1e-5))) @ node["weight"]
    return (softmax(logits)[..., None] * z).sum(1)


def stateless(op, node, inputs):
    x, weight, bias = inputs[0], node.get("weight"), node.get("bias")

    def biased(y):
        return y if bias is None else y + bias

    match op:
        case "rope":
            return [rope(node, each, inputs[2]) for each in inputs[:2]]
        case "moe_ffn":
            return np.array([experts(node, row) for row in x])
        case "list":
            return inputs
        case "append":
            return [*x, inputs[1]]
        case "depth_attend":
            return over_depth(node, [*x, *inputs[1:]])
        case "embedding":
            extra = node.get("state_weight")
            return (weight if extra is None else np.vstack([weight, extra]))[x]
        case "pos_embedding":
            return x + weight[inputs[1]]
        case "linear":
            return biased(x @ (node["tied_to"] if weight is None else weight).T)
        case "scale":
            return biased(x * weight)
        case "affine":
            return x * F(node["scale"]) + F(node["shift"])
        case "add" | "sub" | "mul" | "mul_col":
            return {"add": np.add, "sub": np.subtract}.get(op, np.multiply)(*inputs)
        case "split":
            bands = x.reshape(len(x), node.get("groups", 1), -1)
            parts = np.split(bands, np.cumsum(node["sizes"])[:-1], axis=2)
            return [part.reshape(len(x), -1) for part in parts]
        case "rmsnorm":
            runs = x.reshape(len(x), -1, len(weight))
            normed = runs / np.sqrt(mean(runs**2) + node["eps"])
            return (normed * (weight + node.get("weight_offset", 0))).reshape(x.shape)
        case "layernorm":
            return biased((x - mean(x)) / np.sqrt(x.var(1, keepdims=True) + node["eps"]) * weight)
        case "rms_row":
            return np.sqrt(mean(x**2) + node["eps"])
        case "gelu" if node["approx"] == "tanh":
            return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        case "gelu":
            return 0.5 * x * (1 + FUNCTIONS["erf"](x / math.sqrt(2)))
        case "silu":
            return x * sigmoid(x)
        case "expr":
            return expression(node["expr"], inputs)
    return FUNCTIONS[op](x)


def token(op, node, state, x, *more):
    """One token of a fixed recurrent op. A tensor that `state` lacks is 0."""
    if op == "linear_attention":
        shape = node["heads"], node["head_dim"]
        q, k, v = (z.reshape(shape) for z in (x, *more))
        q, k = (np.where(z > 0, z + 1, np.exp(np.minimum(z, 0))) for z in (q, k))
        state.update(num=state.get("num", 0) + k * v, den=state.get("den", 0) + k)
        return (q * state["num"] / np.maximum(state["den"], node["den_floor"])).ravel()
    if op == "ssm_scan":
        state["s"] = node["a"] @ state.get("s", np.zeros_like(x)) + node["b"] * x
        return node["c"] * state["s"] + node["d"] * x
    if op == "conv1d_causal":
        window = np.vstack([state.get("x", np.zeros((node["kernel"] - 1, len(x)), F)), x])
        state["x"] = window[1:]
        return (window * node["weight"].T).sum(0) + (
            0 if node.get("bias") is None else node["bias"]
        )
    dt, into, out_of = more
    dt = np.logaddexp(0, dt) if node.get("dt_softplus", True) else dt
    state["s"] = state.get("s", 0) * np.exp(dt[:, None] * node["a"]) + np.outer(x * dt, into)
    return state["s"] @ out_of + (0 if node.get("d") is None else node["d"] * x)


def run_node(raw, values, tensors, application=0, number=0):
    """Writes the node's outputs into `values`, and returns its slot's final tensors."""
    op, inputs, state = raw["op"], [values[name] for name in raw["in"]], {}

    def resolved(key, value):
        if isinstance(value, dict) and "per_layer" in value:
            return value["per_layer"][application]
        if isinstance(value, dict):
            return {name: resolved(name, member) for name, member in value.items()}
        is_tensor = key in TENSORS and isinstance(value, str)
        return tensors.get(value.replace("{i}", str(number))) if is_tensor else value

    node = resolved("node", raw)
    if op == "recurrence":
        bare = {key: value for key, value in raw.items() if key != "tensor_index"}
        layer = recir.compile(bare, backend="reference").bind(tensors, number)
        held = layer.init()
        result, state = layer.run(held, *inputs), held.to_dict()
    elif op in ("attention", "mla_attention"):
        result = attended(op, node, inputs)
    elif "state" in node:
        result = np.array([token(op, node, state, *row) for row in zip(*inputs, strict=True)])
    else:
        result = stateless(op, node, inputs)
    has_several = op in ("split", "rope")
    outputs = zip(raw["out"], result, strict=True) if has_several else [(raw["out"], result)]
    values.update((name, rows if type(rows) is list else rows.astype(F)) for name, rows in outputs)
    return state


def run_document(document, tensors, ids):
    """The logits of a whole sequence, and its slots by name, application and tensor."""
    values, slots, block = (
        {"tokens": np.array(ids), "pos": np.arange(len(ids))},
        {},
        document["block"],
    )
    for node in document["embed"]["nodes"]:
        run_node(node, values, tensors)
    numbers = block.get("weight_index", {"per_layer": range(block["repeat"])})["per_layer"]
    for application, number in enumerate(numbers):
        for node in block["nodes"]:
            applies = node.get("apply", True)
            if applies if isinstance(applies, bool) else applies["per_layer"][application]:
                own = application if "tensor_index" in node else number
                state = run_node(node, values, tensors, application, own)
                if state:
                    slots.setdefault(node["state"], []).append(state)
    for node in document["head"]["nodes"]:
        run_node(node, values, tensors)
    return values["logits"], slots
