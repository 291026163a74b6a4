"""A kernel's call in C, which follows from its signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from recir.compiler.kernel.code import Function
from recir.compiler.kernel.signature import Parameter, Purpose
from recir.ir import Tensor
from recir.runtime.kernels import Kernel

# The argument for each purpose, or what makes it for a parameter.
Arguments = Mapping[Purpose, str | Callable[[Parameter], str]]


def call(define: Callable[[Function], str], kernel: Kernel, arguments: Arguments) -> str:
    """`define` prints the kernel, and returns what calls it."""
    texts = []
    for parameter in kernel.signature.parameters:
        argument = arguments[parameter.purpose]
        texts.append(argument if isinstance(argument, str) else argument(parameter))
    return f"{define(kernel.code.function)}({', '.join(texts)})"


def listed(array: str, tensors: Sequence[Tensor]) -> Callable[[Parameter], str]:
    """For the caller's array of pointers, one for each of the tensors."""
    places = {tensor.name: place for place, tensor in enumerate(tensors)}
    return lambda parameter: f"{array}[{places[parameter.tensor]}]"
