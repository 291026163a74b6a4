"""The export of a layer: the JIT's own plans, with the weights as it has packed them."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from recir.codegen.c.export import selftest
from recir.codegen.c.export.calls import Arguments, call, listed
from recir.codegen.c.export.files import Destination
from recir.codegen.c.export.states import copier
from recir.codegen.c.text import remark
from recir.codegen.c.unit import Unit
from recir.compiler.kernel.signature import Parameter, Purpose
from recir.compiler.machine import whole_lines
from recir.errors import LimitError
from recir.ir import FAULT
from recir.runtime.base import Arrays
from recir.runtime.compiled import CompiledBound
from recir.runtime.kernels import Kernel

MAX_EMBEDDED = 64 * 2**20  # bytes

_MOST_STACK = 2**15  # bytes, for the self-test
_SPARE = 256  # floats for the rows of a call whose output overwrites an input


def export_layer(
    bound: CompiledBound, folder: str | os.PathLike[str], name: str
) -> tuple[Path, Path]:
    destination = Destination(folder, name)
    engine = bound.engine
    node, kernels = engine.node, bound.kernels
    _check_size(sum(array.nbytes for array in bound.weights.packed_for(kernels.step).values()))
    unit = Unit(kernels.flush_subnormals)
    calls = _Calls(unit, bound)
    rows: Arguments = {
        Purpose.INPUT: listed("inputs", node.inputs),
        Purpose.OUTPUT: "out",
        Purpose.TOKENS: "(rc_i64)tokens",
    }
    step, run = (calls.of(bound.passed(kernel), rows) for kernel in (kernels.step, kernels.run))

    initial = np.trim_zeros(bound.initial()[0].view(np.uint32), "b").copy()
    initial_name = unit.data(initial) if len(initial) else "0"
    _check_size(unit.data_bytes)

    width = node.readout.target.numel
    spare, spare_rows = calls.scratch + whole_lines(calls.scratch_size), max(1, _SPARE // width)
    size = spare + whole_lines(spare_rows * width)
    tested = whole_lines(selftest.TOKENS * (width + sum(tensor.numel for tensor in node.inputs)))
    return destination.write(
        node,
        unit,
        "layer",
        step=step,
        run=run,
        readers=_cases(unit, bound, inwards=False),
        writers=_cases(unit, bound, inwards=True),
        integers=" || ".join(f"tensor == {n}" for n, t in enumerate(node.states) if t.is_integer)
        or 0,
        fault=f"(int)((const float *)state)[{engine.column_of(FAULT)}]" if node.guards else 0,
        guards="".join(
            f"\n   {n}: {remark(let.guard or '')}" for n, let in enumerate(node.guards, 1)
        ),
        initial=initial_name,
        initial_words=len(initial),
        spare=spare,
        spare_rows=spare_rows,
        snapshot_bytes=4 * calls.scratch,
        state_bytes=4 * size,
        selftest_bytes=4 * (size + tested),
        most_stack=_MOST_STACK,
        **selftest.fields(bound),
    )


class _Calls:
    """Calls of kernels on the caller's memory: the state, and after it the scratch."""

    def __init__(self, unit: Unit, bound: CompiledBound) -> None:
        self._unit, self._bound = unit, bound
        self.scratch, self.scratch_size = whole_lines(bound.engine.state_size), 0

    def of(self, kernel: Kernel, rows: Arguments) -> str:
        self.scratch_size = max(self.scratch_size, kernel.signature.scratch_size)
        starts = self._bound.engine.states.starts
        packed: Arrays = self._bound.weights.packed_for(kernel)

        def weight(parameter: Parameter) -> str:
            data = self._unit.data(packed[parameter.name])
            return f"(const rc_{parameter.element} *)(const void *){data}"

        ours: Arguments = {
            Purpose.WEIGHT: weight,
            Purpose.STATE: lambda parameter: f"state + {starts[parameter.name]}",
            Purpose.SCRATCH: f"state + {self.scratch}",
        }
        return call(self._unit, kernel, {**rows, **ours})


def _cases(unit: Unit, bound: CompiledBound, inwards: bool) -> str:
    """Of the `switch` that picks the tensor to copy."""
    engine, cast = bound.engine, "(float *)" if inwards else "(const float *)"
    return "".join(
        f"\n    case {number}: {unit.kernel(copier(engine.states, tensor, inwards))}"
        f"({cast}state, ({'const ' * inwards}rc_{'i64' if tensor.is_integer else 'f32'} *)values);"
        " return 0;"
        for number, tensor in enumerate(engine.node.states)
    )


def _check_size(size: int) -> None:
    if size > MAX_EMBEDDED:
        raise LimitError(
            f"the export would embed {size:,} bytes of weights, and the limit is "
            f"{MAX_EMBEDDED >> 20} MiB; export the recurrence without its weights instead, by "
            "`rec.export` or `recir export --no-weights`"
        )
