"""What a web page needs beside the C file: the module's exports, and the script that loads it."""

from __future__ import annotations

import json
import re

from recir.codegen.c.export.header import outputs_of
from recir.formats import frames, sample_rates
from recir.ir import Node

_QUANTUM = 128  # samples that an AudioWorklet gets at a time


def exports(name: str, declarations: str, stamp: int) -> str:
    """C that exports each declared function, and an empty one whose name the script looks for."""
    stamped = f"{name}_stamp{stamp}"
    functions = [*re.findall(rf"^\w+ ({name}_\w+)\(", declarations, re.MULTILINE), stamped]
    lines = (f'__typeof__({f}) {f} __attribute__((export_name("{f}")));' for f in functions)
    declared = f"void {stamped}(void)"
    return "\n".join(["#ifdef __wasm__", f"{declared};", *lines, f"{declared} {{}}", "#endif", ""])


def about(node: Node, guards: list[str], is_external: bool) -> str:
    """The script's object `about`, as JavaScript."""
    hop, channels = _signals(node)
    facts = {
        "sampleRate": sample_rates.of(node.prose),
        "hop": hop,
        "channels": channels,
        "latency": float(node.exact_latency),
        "inputs": [{"name": tensor.value, "size": tensor.numel} for tensor in node.inputs],
        "outputs": [{"name": o.name, "size": o.size, "offset": o.offset} for o in outputs_of(node)],
        "outWidth": node.readout.target.numel,
        # A quantum may come on top of all but one sample of a token.
        "mostTokens": -(-(hop - 1 + _QUANTUM) // hop),
        "guards": guards,
        "external": is_external,
    }
    members = "".join(f"\n  {key}: {json.dumps(value)}," for key, value in facts.items())
    return f"{{{members}\n}}"


def _signals(node: Node) -> tuple[int, tuple[int, int]]:
    """The samples of a token, and the channels in and out. A row that is no signal has 0."""
    size, out = node.inputs[0].numel, next(outputs_of(node)).size
    stated = frames.stated_in(node.prose)
    hop, given = stated if stated and size % stated.taken == 0 else (size, 0)
    plays = given == hop and out % hop == 0 if given else out == size
    return hop, (size // hop, out // hop * plays)
