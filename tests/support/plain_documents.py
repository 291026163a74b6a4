"""Documents run op by op in NumPy, as IR_SPEC words them. It shares no code with their lowering.

A recurrence runs alone on the reference backend.
"""

import math

import numpy as np

import recir

F = np.float32
TENSORS = ("weight", "bias", "tied_to", "state_weight", "a", "b", "c", "d")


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


def stateless(op, node, inputs):
    x, weight, bias = inputs[0], node.get("weight"), node.get("bias")

    def biased(y):
        return y if bias is None else y + bias

    match op:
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
    node = {
        key: value["per_layer"][application] if isinstance(value, dict) else value
        for key, value in raw.items()
        if op != "recurrence"
    }
    for key in TENSORS:
        if node.get(key) is not None:
            node[key] = tensors.get(node[key].replace("{i}", str(number)))
    if op == "recurrence":
        bare = {key: value for key, value in raw.items() if key != "tensor_index"}
        layer = recir.compile(bare, backend="reference").bind(tensors, number)
        held = layer.init()
        result, state = layer.run(held, *inputs), held.to_dict()
    elif "state" in node:
        result = np.array([token(op, node, state, *row) for row in zip(*inputs, strict=True)])
    else:
        result = stateless(op, node, inputs)
    outputs = zip(raw["out"], result, strict=True) if op == "split" else [(raw["out"], result)]
    values.update((name, rows.astype(F)) for name, rows in outputs)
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
