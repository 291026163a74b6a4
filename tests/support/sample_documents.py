"""Small whole models for the tests and the bundled cases."""

import copy

import numpy as np

VOCAB, WIDTH, CTX = 11, 6, 12
DELETE = object()


def node(op, values, out, **attributes):
    return {"op": op, "in": values.split(), "out": out, **attributes}


def slot(name, op, init=0, **shapes):
    tensors = [{"name": key, "shape": shape, "init": init} for key, shape in shapes.items()]
    return {"name": name, "kind": "recurrent", "op": op, "dtype": "f32", "tensors": tensors}


def per_layer(*entries):
    return {"per_layer": list(entries)}


def drawn(shapes, layers, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name.replace("{i}", str(number)): rng.uniform(-0.6, 0.6, shape).astype(np.float32)
        for name, shape in shapes.items()
        for number in range(layers if "{i}" in name else 1)
    }


def whole(nodes, slots=(), layers=3, shapes=(), **block):
    """A document around the nodes of a block, with a tied head, and its tensors."""
    document = {
        "ir_version": 1,
        "family_hint": "sample",
        "model": {"vocab": VOCAB, "d": WIDTH, "n_layers": layers, "ctx": CTX},
        "embed": {
            "nodes": [
                node("embedding", "tokens", "e", weight="tokens"),
                node("pos_embedding", "e pos", "x", weight="positions"),
            ]
        },
        "block": {"repeat": layers, "state": list(slots), "nodes": list(nodes), **block},
        "head": {"nodes": [node("linear", "x", "logits", weight="head", tied_to="tokens")]},
    }
    tables = {"tokens": (VOCAB, WIDTH), "positions": (CTX, WIDTH)}
    return copy.deepcopy(document), drawn(tables | dict(shapes), layers)


def small(layers=3):
    """A norm, a convolution and a projection."""
    nodes = [
        node("rmsnorm", "x", "h", weight="{i}.norm", eps=1e-5),
        node("conv1d_causal", "h", "h", state="conv", channels=6, kernel=3, weight="{i}.taps"),
        node("linear", "h", "p", weight="{i}.mix", bias=None),
        node("split", "p", ["u", "g"], sizes=[6, 6]),
        node("expr", "x u g", "x", expr="x + a * sigmoid(b)"),
    ]
    shapes = {"{i}.norm": 6, "{i}.taps": (6, 3), "{i}.mix": (12, 6)}
    return whole(nodes, [slot("conv", "conv1d_causal", x=[2, 6])], layers, shapes)


# Its names are reserved in the dialect, and it reads past both ends of each axis of its input.
GRID = node(
    "recurrence",
    "x",
    "r",
    state="grid",
    index={"size": 2, "at": 3, "k": 3},
    inputs=["sin[size,at]"],
    weights={"inf[at,k]": "{i}.grid", "start[size,at]": "{i}.start"},
    init=["floor[size,at] = start[size,at] + at"],
    let=["e1[size,at] = sum(k, inf[at,k] * floor[size,k]) * 1e-1 + sin[size, at - 1] - sin[1,2]"],
    update=["floor[size,at] = tanh(e1[size,at] + sin[size + 1,at + 1])"],
    readout="y[at,size] = floor[size,at] + e1[size,at] * size",
)


def every_op():
    """Each op, with `per_layer`, `apply` and `weight_index`, in five applications."""
    later = per_layer(False, True, True, True, True)
    attention = {"heads": 2, "head_dim": 3, "feature_map": "elu_plus_one", "causal": True}
    dense = {key: f"{{i}}.{key}" for key in "abcd"}
    nodes = [
        node("layernorm", "x", "h", weight="{i}.gain", bias="{i}.shift", eps=1e-5),
        node("linear", "h", "p", weight="{i}.in", bias="{i}.in_bias"),
        node("split", "p", ["q", "k", "rest"], sizes=[3, 3, 5], groups=2),
        node("split", "rest", ["v", "B", "C"], sizes=[6, 2, 2]),
        node("linear_attention", "q k v", "a", state="lin", den_floor=1e-6, **attention),
        node("conv1d_causal", "a", "a", state="conv", channels=6, kernel=2, weight="{i}.taps"),
        node("gelu", "a", "a", approx="tanh"),
        node("ssm_scan", "a", "a", state="dense", n=6, **dense),
        node("selective_scan", "a q B C", "a", state="ssm", channels=6, d_state=2, a="{i}.A"),
        GRID,
        node("rms_row", "r", "size", eps=1e-6),
        node("sigmoid", "size", "size"),
        node("mul_col", "a size", "a"),
        node("rmsnorm", "a", "a", weight="{i}.third", eps=1e-2, group=3, weight_offset=1),
        node("affine", "a", "a", scale=per_layer(0.5, -0.25, 0.1, 0.3, 0.3), shift=0),
        node("scale", "r", "r", weight="{i}.own", bias=None, tensor_index="application"),
        node("relu", "r", "r", apply=later),
        node("silu", "e", "gate"),
        node("mul", "r gate", "r"),
        node("sub", "a r", "a"),
        node("expr", "a", "a", expr="x - rowmean(x) + rowmax(x / rowsum(abs(x) + 1))", apply=later),
        node("add", "x a", "x"),
    ]
    slots = [
        slot("lin", "linear_attention", num=[2, 3], den=[2, 3]),
        slot("conv", "conv1d_causal", x=[1, 6]),
        slot("dense", "ssm_scan", s=[6]),
        slot("ssm", "selective_scan", s=[6, 2]),
        slot("grid", "recurrence", "body", floor=[2, 3]),
    ]
    shapes = {
        **dict.fromkeys(("gain", "shift", "b", "c", "start", "own"), 6),
        **{"in": (22, 6), "in_bias": 22, "taps": (6, 2), "a": (6, 6), "d": 1, "A": (6, 2)},
        **{"grid": (3, 3), "third": 3},
    }
    shapes = {f"{{i}}.{name}": shape for name, shape in shapes.items()}
    document, tensors = whole(nodes, slots, 5, shapes, weight_index=per_layer(0, 1, 0, 2, 1))
    return document, {n: t for n, t in tensors.items() if n[0] not in "34" or n.endswith("own")}


def kv_slot(name, reader):
    sizes = {key: reader.get(key, 1) for key in ("heads", "kv_heads", "window", "sinks")}
    size = reader.get("head_dim") or reader["kv_rank"] + reader["qk_rope"]
    return {"name": name, "kind": "kv", **sizes, "head_dim": size, "max_len": CTX}


ROPE = {"theta": 30, "pairing": "neox", "rope_heads": "all"}
SEEN = {"scale": 0.7, "causal": True, "window": 0, "sinks": 0}


def attending(layers=4, rope=(), **attributes):
    """Grouped attention after a rope, with a window in every other layer."""
    heads = {"heads": 4, "kv_heads": 2, "head_dim": 4}
    windows = {"window": per_layer(*[3, 0] * (layers // 2)), "sinks": 1}
    reader = node("attention", "q k v", "a", state="kv", **heads, **SEEN | windows | attributes)
    nodes = [
        node("linear", "x", "p", weight="{i}.qkv"),
        node("split", "p", ["q", "k", "v"], sizes=[16, 8, 8]),
        node("rope", "q k pos", ["q", "k"], **heads, **ROPE | dict(rope)),
        reader,
        node("linear", "a", "a", weight="{i}.out"),
        node("add", "x a", "x"),
    ]
    shapes = {"{i}.qkv": (32, 6), "{i}.out": (6, 16), "{i}.bias": (3, 4), "{i}.f": 2, "f": 2}
    shapes |= {"{i}.rk": (3, 4), "{i}.rv": (3, 16)}
    document, tensors = whole(nodes, [kv_slot("kv", reader)], layers, shapes)
    return document, tensors | {
        name: abs(t) + 0.5 for name, t in tensors.items() if name[-1] == "f"
    }


def mixtures(grows=False):
    """Latent attention, experts in groups, and attention over a list that the layers pass on."""
    sizes = {"heads": 2, "kv_rank": 3, "qk_nope": 2, "qk_rope": 2, "v_head_dim": 3}
    sizes |= {"k_b": "{i}.k_b", "v_b": "{i}.v_b", **SEEN, "window": 4}
    reader = node("mla_attention", "qn qr c kr", "a", state="kv", **sizes)
    routing = {"router": "{i}.router", "selection_bias": "{i}.prior", "scoring": "sigmoid"}
    routing |= {"n_experts": 6, "top_k": 3, "groups": {"n": 3, "top": 2}, "gate_norm": "renorm"}
    experts = {key: f"{{i}}.{key}" for key in ("gate", "up", "down")}
    nodes = [
        node("depth_attend", "L", "h", weight="{i}.query"),
        node("linear", "h", "p", weight="{i}.in"),
        node("split", "p", ["qn", "qr", "c", "kr"], sizes=[4, 4, 3, 2]),
        node("rope", "qr kr pos", ["qr", "kr"], heads=2, kv_heads=1, head_dim=2, **ROPE),
        reader,
        node("moe_ffn", "a", "m", experts=experts, activation="silu", **routing),
        node("add", "h m", "x"),
        node("append", "L x", "L") if grows else node("list", "a x", "L"),
    ]
    shapes = {"query": 6, "in": (13, 6), "k_b": (2, 3, 2), "v_b": (2, 3, 3), "router": (6, 6)}
    shapes |= {"prior": 6, "gate": (6, 5, 6), "up": (6, 5, 6), "down": (6, 6, 5)}
    shapes = {f"{{i}}.{name}": shape for name, shape in shapes.items()} | {"query": 6}
    document, tensors = whole(nodes, [kv_slot("kv", reader)], 3, shapes)
    document["embed"]["nodes"].append(node("list", "x", "L"))
    document["head"]["nodes"].insert(0, node("depth_attend", "L e", "x", weight="query", eps=0.1))
    del tensors["0.query"]  # the first layer has one source
    return document, tensors


def edited(document, edits):
    """A copy with values replaced, by paths such as "block/nodes/3/in"."""
    document = copy.deepcopy(document)
    for path, value in edits.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("/"))
        parent = document
        for key in parents:
            parent = parent[key]
        if value is DELETE:
            del parent[last]
        elif isinstance(parent, list) and last == len(parent):
            parent.append(value)
        else:
            parent[last] = value
    return document
