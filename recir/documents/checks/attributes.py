"""The values of a node's attributes: each alone, and then those that have to fit each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

from recir.documents import signatures
from recir.documents.checks.expressions import expression_faults
from recir.documents.checks.structure import key_faults, mistyped
from recir.documents.outline import Placed, is_count
from recir.documents.signatures import SIGNATURES
from recir.errors import Diagnostic, violation
from recir.frontends.language.report import counted, shown
from recir.frontends.language.source import without_prose

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least that rounds to infinity
_FLOAT32_UNDERFLOW = 2.0**-150  # the largest that rounds to 0
_MLA_SIZES = ("heads", "kv_rank", "qk_nope", "qk_rope", "v_head_dim")


def is_name(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def is_names(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(map(is_name, value))


def value_faults(
    node: Placed, key: str, value: Any, where: str, in_block: bool
) -> Iterator[Diagnostic]:
    op = node.raw["op"]
    signature = SIGNATURES[op]
    section = "6.8.2" if key == "mask" else signature.section
    if key in signature.objects:
        yield from _OBJECTS[key](value, where)
        for name, member in signatures.members_of(key, value).items():
            if name in signatures.TENSORS and is_name(member):
                yield from _tensor_name_faults(member, where, in_block)
    elif key in signatures.TENSORS:
        if value is not None or key in signature.required:
            yield from _tensor_name_faults(value, where, in_block)
    elif key in (*signatures.FLOATS, *signatures.POSITIVE_FLOATS):
        if not _is_float(value):
            yield mistyped(value, "a number that float32 holds", where)
        elif key in signatures.POSITIVE_FLOATS and not _is_positive(value):
            yield violation(10, f"must be positive, not {shown(value)}", where, section=section)
    elif op == "mla_attention" and key in _MLA_SIZES:
        if not is_count(value):
            yield mistyped(value, "a positive integer", where)
    elif key in signatures.LEAST:
        if type(value) is not int:
            yield mistyped(value, "an integer", where)
        elif value < signatures.LEAST[key]:
            text = f"must be at least {signatures.LEAST[key]}, not {shown(value)}"
            yield violation(10, text, where, section=section)
    elif key in ("causal", "dt_softplus"):
        if not isinstance(value, bool):
            yield mistyped(value, "true or false", where)
        elif key == "causal" and not value:
            yield violation(14, "must be true", where, section=section)
    elif key == "sizes":
        yield from _sizes_faults(value, node.raw.get("out"), where)
    elif not isinstance(value, str):
        yield mistyped(value, "a string", where)
    elif key == "expr":
        inputs = node.raw.get("in")
        yield from expression_faults(value, len(inputs) if is_names(inputs) else 1, where)
    elif value not in signatures.CHOICES.get(key, (value,)):
        choices = " or ".join(map(shown, signatures.CHOICES[key]))
        yield violation(5, f"must be {choices}, not {shown(value)}", where, section=section)


def conflicts(op: str, given: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    """The rules that an application's attributes break together, though each is valid."""
    if op == "rope":
        size, factors = given["head_dim"], given["freq_factors.values"]
        rotated = given["n_rot"] or size
        if size % 2 or rotated % 2 or rotated > size:
            yield 10, f"head_dim, {size}, and n_rot, {rotated}, must be even, and n_rot no larger"
        elif factors and len(factors) != rotated // 2:
            yield 41, f"freq_factors lists {len(factors)} numbers for {rotated // 2} pairs"
    elif op == "attention":
        if given["heads"] % given["kv_heads"]:
            yield 10, f"kv_heads, {given['kv_heads']}, must divide heads, {given['heads']}"
        if given["position_bias.weight"] and given["relative_kv.key"]:
            yield 40, "relative_kv cannot stand beside position_bias"
    elif op == "moe_ffn":
        count, groups, top = given["n_experts"], given["groups.n"] or 1, given["groups.top"] or 1
        if count % groups or top > groups:
            yield 10, f"{count} experts do not make {groups} groups of which {top} stay"
        elif given["top_k"] > count // groups * top:
            yield 10, f"top_k is {given['top_k']}, with {count // groups * top} experts to choose"


def _is_float(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _FLOAT32_OVERFLOW


def _is_positive(value: Any) -> bool:
    return _is_float(value) and value > _FLOAT32_UNDERFLOW


def _tensor_name_faults(name: Any, where: str, in_block: bool) -> Iterator[Diagnostic]:
    if not is_name(name):
        yield mistyped(name, "a tensor name", where)
    elif name.count("{i}") > in_block:
        text = "may hold {i} only once" if in_block else "may hold {i} in the block only"
        yield violation("17a", f"{shown(name)} {text}", where)


def _sizes_faults(sizes: Any, out: Any, where: str) -> Iterator[Diagnostic]:
    if not isinstance(sizes, list) or not all(type(size) is int for size in sizes):
        yield mistyped(sizes, "a list of integers", where)
    elif not sizes or not all(map(is_count, sizes)):
        yield violation(10, f"must list positive sizes, not {shown(sizes)}", where, section="5.5")
    elif isinstance(out, list) and len(out) != len(sizes):
        text = f"lists {counted(len(sizes), 'size')} for {counted(len(out), 'output')}"
        yield violation(10, text, where, section="5.5")


def _is_object(value: Any, /, **tests: Callable[[Any], Any]) -> bool:
    """Whether it has no other members, and each passes its test, as None if it is absent."""
    return (
        isinstance(value, dict)
        and without_prose(value).keys() <= tests.keys()
        and all(test(value.get(key)) for key, test in tests.items())
    )


def _is_list(value: Any, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(test, value))


def _is_index(value: Any) -> bool:
    return is_count(value, 0)


def _position_bias_faults(value: Any, where: str) -> Iterator[Diagnostic]:
    if not _is_object(value, weight=is_name, buckets=lambda given: _is_list(given, _is_index)):
        text = 'must hold a tensor "weight" and "buckets", one or more integers from 0 up'
        yield violation(39, text, where, section="5.15")


def _relative_kv_faults(value: Any, where: str) -> Iterator[Diagnostic]:
    if not _is_object(
        value, key=is_name, value=lambda name: name is None or is_name(name), max_distance=_is_index
    ):
        text = 'must hold a tensor "key", a "max_distance" from 0 up and at most a tensor "value"'
        yield violation(40, text, where, section="5.15")


def _freq_factors_faults(value: Any, where: str) -> Iterator[Diagnostic]:
    is_pair = _is_object(value, short=is_name, long=is_name, original_ctx=is_count)
    if not (is_name(value) or _is_list(value, _is_positive) or is_pair):
        text = "must be a tensor, a list of positive numbers, or {short, long, original_ctx}"
        yield violation(41, text, where, section="5.14")


def _experts_faults(value: Any, where: str) -> Iterator[Diagnostic]:
    if faults := list(key_faults(value, where, ("gate", "up", "down"))):
        yield from faults
    elif not all(map(is_name, without_prose(value).values())):
        yield mistyped(value, "three tensor names", where)


def _groups_faults(value: Any, where: str) -> Iterator[Diagnostic]:
    if faults := list(key_faults(value, where, ("n", "top"))):
        yield from faults
    elif not all(type(number) is int for number in without_prose(value).values()):
        yield mistyped(value, "two integers", where)
    elif min(value["n"], value["top"]) < 1:
        yield violation(10, "n and top must be at least 1", where, section="5.16")


_OBJECTS: dict[str, Callable[[Any, str], Iterator[Diagnostic]]] = {
    "position_bias": _position_bias_faults,
    "relative_kv": _relative_kv_faults,
    "freq_factors": _freq_factors_faults,
    "experts": _experts_faults,
    "groups": _groups_faults,
}
