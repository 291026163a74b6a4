"""Runs functions of the kernel IR that a test has built."""

import ctypes

import numpy as np

from recir.codegen.numba.printer import source_of
from recir.codegen.numba.spellings import HEADER
from recir.codegen.numba.target import host
from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.cleanups import cleanups
from recir.compiler.kernel.code import Address, Function, Kernel
from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.signature import Parameter, Purpose, Signature
from recir.compiler.kernel.values import F32, INTEGER, Array, Value
from recir.compiler.verify.kernel import check
from recir.runtime import jit

CLEANUPS = cleanups()


class Sketch(KernelBuilder):
    """A builder that also collects parameters."""

    cleanups = CLEANUPS

    def __init__(self):
        super().__init__()
        self.parameters = []

    def array(self, element=F32, **details):
        self.parameters.append(Array("a", element, **details))
        return Address(self.parameters[-1], Int())

    def number(self, least=-(2**40), most=2**40):
        self.parameters.append(Value(INTEGER, "n", least, most))
        return Int.of(self.parameters[-1])

    def function(self, cleanups=CLEANUPS):
        written = tuple(range(len(self.parameters)))
        body = self.finished()
        for name in (None, *cleanups):
            body = self.cleanups[name](body) if name else body
            function = Function("sketch", tuple(self.parameters), body, None, written)
            check(function)
        return function

    def source(self, cleanups=CLEANUPS):
        described = (Parameter(Purpose.STATE, "p", "p"),) * len(self.parameters)
        return HEADER + source_of(Kernel(Signature("sketch", described), self.function(cleanups)))

    def compiled(self, cleanups=CLEANUPS, target=None):
        address = jit.address_of(self.source(cleanups), "sketch", target or host(), use_disk=False)
        entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)

        def call(*args):
            words = np.int64([a.ctypes.data if isinstance(a, np.ndarray) else a for a in args])
            entry(words.ctypes.data)

        return call
