"""Tensors that belong with the ones that a node reads, and that it would silently leave out.

torch keeps all layers and both directions of a recurrent module side by side, told apart by the
ends of their names. Any node that reads such names is checked, whatever its formulas.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from recir.errors import worded

_TORCH_NAME = re.compile(r"(weight|bias)_(ih|hh|hr)(?:_l([0-9]{1,9})(_reverse)?)?\Z")


def leftovers(
    stored: Mapping[str, str], names: Collection[str], elsewhere: Collection[str] = ()
) -> str | None:
    """The unused siblings among `names`, and what would use them, in words.

    `stored` maps each tensor name as the node spells it, `{i}` and all, to its stored name.
    Those in `elsewhere` count as used.
    """
    used = set(stored.values())
    modules: dict[str, list[tuple[re.Match[str], bool]]] = {}
    for tensor, name in stored.items():
        if match := _TORCH_NAME.search(name):
            # A name that `{i}` or `rename` steers to a layer and a direction is a choice.
            asked = _TORCH_NAME.search(tensor)
            chosen = "_l{i}" in tensor or bool(asked and asked.group(3, 4) != match.group(3, 4))
            modules.setdefault(name[: match.start()], []).append((match, chosen))
    if not modules:
        return None
    unused, advice = [], {}
    for name in names:
        match = None if name in used or name in elsewhere else _TORCH_NAME.search(name)
        if match is None or (read := modules.get(name[: match.start()])) is None:
            continue
        if match.group(3, 4) in {other.group(3, 4) for other, _ in read}:
            if match[2] == "hr":
                advice["projection"] = worded(
                    "proj_size, the rows of weight_hr_l0",
                    "--set proj_size=N for the N rows of weight_hr_l0",
                )
            elif match[1] == "bias":
                advice["bias"] = worded("bias=True", "--set bias=true")
            else:
                continue
        elif any(chosen for _, chosen in read) or match[3] is None:
            continue
        elif match[4]:
            advice["direction"] = ""
        else:
            setting = f"num_layers={int(match[3]) + 1}"
            advice[f"layer {int(match[3]):09}"] = worded(setting, f"--set {setting}")
        unused.append(name)
    return _in_words(unused, advice) if unused else None


def lacks_only_biases(missing: Collection[str]) -> bool:
    return all((match := _TORCH_NAME.search(name)) and match[1] == "bias" for name in missing)


def _in_words(unused: list[str], advice: dict[str, str]) -> str:
    layers = sorted(kind for kind in advice if kind.startswith("layer"))
    options = [advice[kind] for kind in (*layers[-1:], "bias", "projection") if kind in advice]
    ways = [f"give the cell {' and '.join(options)}"] if options else []
    if "direction" in advice:
        way = worded(
            "so use recir.torch.from_module, or bind each direction's tensors to a layer of its "
            "own and run the second with reverse=True",
            "and a stream has one direction",
        )
        ways.append(f"the model is bidirectional, {way}")
    only = worded("pass only the tensors to run", "give --weights only the tensors to run")
    rest = f" and {len(unused) - 8} more" if len(unused) > 8 else ""
    return (
        f"the node does not read {', '.join(map(repr, unused[:8]))}{rest}, so only a part of the "
        f"model would run; {'; '.join(ways)} "
        f'(if that is meant, {only}, or set "_quiet" to true)'
    )
