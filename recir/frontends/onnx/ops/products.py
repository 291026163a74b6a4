"""Matrix products."""

from __future__ import annotations

import numpy as np

from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import OpCall, lowers
from recir.frontends.onnx.ops.quantisation import dot
from recir.frontends.onnx.program import A, B, Value


def matmul(builder: ArrayBuilder, left: Value, right: Value) -> Value:
    if right.ndim == 1:
        return dot(builder, left, right)
    columns = right.swapaxes(-1, -2)
    if left.ndim == 1:
        return dot(builder, left, columns)
    return dot(builder, left[..., None, :], columns[..., None, :, :])


@lowers("MatMul")
def _matmul(call: OpCall) -> Value:
    return matmul(call.builder, call.value(0), call.value(1))


@lowers("Gemm")
def _gemm(call: OpCall) -> Value:
    builder, given = call.builder, call.attributes

    def scaled(value: Value, factor: float) -> Value:
        return value if factor == 1 else builder.map(factor * A, value)

    left, right, bias = call.value(0), call.value(1), call.optional(2)
    left = left.swapaxes(-1, -2) if given["transA"] and left.ndim > 1 else left
    right = right.T if given["transB"] else right
    product = scaled(matmul(builder, left, right), given["alpha"])
    return builder.add(
        product, None if bias is None or not given["beta"] else scaled(bias, given["beta"])
    )


def letters_of(call: OpCall) -> tuple[list[str], str]:
    """A letter for each axis of the operands of `Einsum`, and of its result."""
    given, arrow, wanted = call.attributes["equation"].replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [
        len(operand.shape) - len(term.replace("...", ""))
        for term, operand in zip(terms, call.operands, strict=True)
    ]
    batch = "".join(chr(0x100 + k) for k in range(max(hidden)))
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    spelled = [
        term.replace("...", batch[len(batch) - count :])
        for term, count in zip(terms, hidden, strict=True)
    ]
    return spelled, wanted.replace("...", batch)


@lowers("Einsum")
def _einsum(call: OpCall) -> Value:
    terms, wanted = letters_of(call)

    def along(value: Value, term: str, letters: str) -> Value:
        own = [letters.index(letter) for letter in letters if letter in term]
        ordered = np.einsum(value, [letters.index(letter) for letter in term], own)
        return np.expand_dims(ordered, tuple(set(range(len(letters))) - set(own)))

    # Two operands at a time, each summed as soon as no later one needs its letter.
    result, held = call.value(0), terms[0]
    for place in range(min(1, len(terms) - 1), len(terms)):
        both = "".join(dict.fromkeys(held + terms[place]))
        later = wanted + "".join(terms[place + 1 :])
        kept = "".join(letter for letter in dict.fromkeys(later) if letter in both)
        letters = kept + "".join(letter for letter in both if letter not in kept)
        operands = [along(result, held, letters)]
        operands += [along(call.value(place), terms[place], letters)] if place else []
        formula = A * B if place else A
        result, held = call.builder.reduce("sum", formula, operands, len(letters) - len(kept)), kept
    return result
