"""The export of a layer: kernels that the JIT has checked, with the weights as it packs them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from recir.codegen.c.export import selftest
from recir.codegen.c.export.calls import Arguments, call, listed
from recir.codegen.c.export.files import Destination
from recir.codegen.c.export.states import copier
from recir.codegen.c.export.targets import Target
from recir.codegen.c.export.weights import Embedded, External
from recir.codegen.c.text import remark
from recir.codegen.c.unit import Unit
from recir.compiler.kernel.signature import Parameter, Purpose
from recir.compiler.machine import whole_lines
from recir.ir import FAULT, Node
from recir.runtime.compiled import CompiledBound
from recir.runtime.kernels import Kernel

_MOST_STACK = 2**15  # bytes, for the self-test
_SPARE = 256  # floats for the rows of a call whose output overwrites an input
_HELD_ROWS = 64  # copies of a held input's row
_WIDEST_HELD = 16  # floats; a wider input that is held makes a run go token by token


def export_layer(
    bound: CompiledBound,
    destination: Destination,
    target: Target,
    application: int,
    fixed: Mapping[int, int],
) -> tuple[Path, ...]:
    """`bound` has kernels that are planned for the target.

    `fixed` has, by a weight's position, the checksum of the only values that it may have.
    """
    engine, name, is_external = bound.engine, destination.name, destination.has_weights
    node, unit = engine.node, Unit(bound.kernels.flush_subnormals, target.is_scalar)
    kernels = [bound.passed(bound.kernels.step)]
    kernels += [] if target.is_scalar else [bound.passed(bound.kernels.run)]
    weights = (
        External(unit, bound, kernels, fixed) if is_external else Embedded(unit, bound, kernels)
    )

    scratch = whole_lines(engine.state_size)
    step, *run = (_call(unit, bound, kernel, weights, scratch) for kernel in kernels)
    spare = scratch + whole_lines(max(kernel.signature.scratch_size for kernel in kernels))
    size, fields = _spare_rows(node, spare, target)
    fields |= weights.fields(name)

    widths = node.readout.target.numel + sum(tensor.numel for tensor in node.inputs)
    tested = 4 * (size + whole_lines(selftest.TOKENS * widths))
    on_stack = tested <= _MOST_STACK and not (is_external or target.is_scalar)
    about = "So does the first, on the stack." if on_stack else ""
    integers = (f"tensor == {n}" for n, tensor in enumerate(node.states) if tensor.is_integer)
    fields |= {
        "step": step,
        "run": run[0] if run else f"rc_one_token({fields['passed']}state, inputs, out)",
        "readers": _cases(unit, bound, inwards=False),
        "writers": _cases(unit, bound, inwards=True),
        "integers": " || ".join(integers) or 0,
        "fault": f"(int)((const float *)state)[{engine.column_of(FAULT)}]" if node.guards else 0,
        "guards": "".join(
            f"\n   {n}: {remark(let.guard or '')}" for n, let in enumerate(node.guards, 1)
        ),
        "snapshot_bytes": 4 * scratch,
        "state_bytes": 4 * size,
        "selftest_bytes": tested,
        "tests_on_stack": int(on_stack),
        "about_selftest": f"It needs the block in {name}.weights." if is_external else about,
        **selftest.fields(bound),
    }
    block = weights.chunks() if isinstance(weights, External) else ()
    return destination.write(node, unit, "layer", fields, application, block)


def _call(
    unit: Unit, bound: CompiledBound, kernel: Kernel, weights: Embedded | External, scratch: int
) -> str:
    """A call on the caller's memory: the state, and after it the scratch."""
    starts, packed = bound.engine.states.starts, bound.weights.packed_for(kernel)

    def weight(parameter: Parameter) -> str:
        address = weights.address(packed[parameter.name])
        return f"(const rc_{parameter.element} *)(const void *){address}"

    arguments: Arguments = {
        Purpose.INPUT: listed("inputs", bound.engine.node.inputs),
        Purpose.OUTPUT: "out",
        Purpose.TOKENS: "(rc_i64)tokens",
        Purpose.WEIGHT: weight,
        Purpose.STATE: lambda parameter: f"state + {starts[parameter.name]}",
        Purpose.SCRATCH: f"state + {scratch}",
    }
    return call(unit.fastest, kernel, arguments)


def _spare_rows(node: Node, start: int, target: Target) -> tuple[int, dict[str, object]]:
    """The end of the rows that follow the scratch, and their fields for the template."""
    width = node.readout.target.numel
    rows = 1 if target.is_scalar else max(1, _SPARE // width)
    end, repeats = start + whole_lines(rows * width), []
    for tensor in node.inputs:
        is_repeated = tensor.numel <= _WIDEST_HELD and not target.is_scalar
        repeats.append(end * is_repeated)
        end += _HELD_ROWS * tensor.numel * is_repeated
    return end, {
        "spare": start,
        "spare_rows": rows,
        "most_tokens": 1 if target.is_scalar else "tokens",
        "held_rows": _HELD_ROWS,
        "repeats": "".join(f"{place}, " for place in repeats),
    }


def _cases(unit: Unit, bound: CompiledBound, inwards: bool) -> str:
    """Of the `switch` that picks the tensor to copy."""
    engine, cast = bound.engine, "(float *)" if inwards else "(const float *)"
    return "".join(
        f"\n    case {number}: {unit.kernel(copier(engine.states, t.name, t.is_integer, inwards))}"
        f"({cast}state, ({'const ' * inwards}rc_{'i64' if t.is_integer else 'f32'} *)values);"
        " return 0;"
        for number, t in enumerate(engine.node.states)
    )
