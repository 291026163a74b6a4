"""A kernel's call in C, which follows from its signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from recir.compiler.kernel.code import Function
from recir.compiler.kernel.signature import Parameter, Purpose
from recir.compiler.limbs import stored_tensors
from recir.ir import Tensor
from recir.runtime.kernels import Kernel

# The argument for each purpose, or a function that gives it for each parameter.
Arguments = Mapping[Purpose, str | Callable[[Parameter], str]]


def call(define: Callable[[Function], str], kernel: Kernel, arguments: Arguments) -> str:
    """The text of the call. `define` prints the kernel, and returns the expression to call."""
    texts = []
    for parameter in kernel.signature.parameters:
        argument = arguments[parameter.purpose]
        texts.append(argument if isinstance(argument, str) else argument(parameter))
    return f"{define(kernel.code.function)}({', '.join(texts)})"


def listed(array: str, tensors: Sequence[Tensor]) -> Callable[[Parameter], str]:
    """Takes arguments from a C array that has a pointer for each of the tensors.

    The limbs of an integer tensor lie one after another.
    """
    pointers = {
        stored.name: f"{array}[{place}]" + f" + {limb * tensor.numel}" * (limb > 0)
        for place, tensor in enumerate(tensors)
        for limb, stored in enumerate(stored_tensors([tensor]))
    }
    return lambda parameter: pointers[parameter.tensor]
