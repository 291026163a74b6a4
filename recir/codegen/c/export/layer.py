"""The export of a layer: kernels that the JIT has checked, with the weights as it packs them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from recir.codegen.c.export import guards, header, selftest, web
from recir.codegen.c.export.calls import Arguments, call, listed
from recir.codegen.c.export.files import Destination
from recir.codegen.c.export.states import copier
from recir.codegen.c.export.targets import Target
from recir.codegen.c.export.weights import Embedded, External
from recir.codegen.c.unit import Unit
from recir.compiler.kernel.signature import Parameter, Purpose
from recir.compiler.machine import whole_lines
from recir.ir import FAULT, Node
from recir.runtime.base import Ranges
from recir.runtime.compiled import CompiledBound, CompiledEngine
from recir.runtime.kernels import Kernel

_SPARE = 256  # floats for the rows of a call whose output overwrites an input
_HELD_ROWS = 64  # copies of a held input's row
_WIDEST_HELD = 16  # floats; a wider input that is held makes a run go token by token


def export_layer(
    bound: CompiledBound,
    destination: Destination,
    target: Target,
    ranges: Ranges,
    application: int,
    fixed: Mapping[int, int],
) -> tuple[Path, ...]:
    """Exports a layer whose kernels are planned for the target, and returns the files' paths.

    `fixed` has, by a weight's position, the checksum of the only values that it may have.
    """
    engine, name, is_external = bound.engine, destination.name, destination.is_external
    node, unit = engine.node, Unit(bound.kernels.flush_subnormals, target.is_scalar)
    kernels = [bound.passed(bound.kernels.step)]
    kernels += [] if target.is_scalar else [bound.passed(bound.kernels.run)]

    # The caller's memory has the state, the number of any broken precondition, scratch and rows.
    scratch = whole_lines(engine.state_size + bool(ranges))
    spare = scratch + whole_lines(max(kernel.signature.scratch_size for kernel in kernels))
    size, fields = _spare_rows(node, spare, target)

    tables = header.tables_of(node, application)
    weights: Embedded | External
    if is_external:
        weights = External(unit, bound, kernels, fixed, size)
    else:
        weights = Embedded(unit, bound, kernels)
        del tables["weight"]
    step, *run = (_call(unit, bound, kernel, weights, scratch) for kernel in kernels)
    fields |= weights.fields(name) | header.fields(node, name, tables) | selftest.fields(bound)

    widths = node.readout.target.numel + sum(tensor.numel for tensor in node.inputs)
    integers = (f"tensor == {n}" for n, tensor in enumerate(node.states) if tensor.is_integer)
    fields |= {
        "step": _checked(step, engine, ranges, "1"),
        "run": _checked(run[0], engine, ranges, "tokens")
        if run
        else f"rc_one_token({fields['passed']}state, inputs, out)",
        "readers": _cases(unit, bound, inwards=False),
        "writers": _cases(unit, bound, inwards=True),
        "integers": " || ".join(integers) or 0,
        "failed_guard": _failed_guard(engine, ranges),
        "guards": guards.listing(node, ranges),
        "snapshot_bytes": 4 * scratch,
        "state_bytes": 4 * size,
        "selftest_bytes": 4 * (size + whole_lines(selftest.TOKENS * widths)),
    }
    if target.is_web:
        fields["about"] = web.about(node, guards.messages(node, ranges), is_external)
    block = weights.chunks() if isinstance(weights, External) else ()
    return destination.write(unit, "layer", fields, block)


def _checked(statement: str, engine: CompiledEngine, ranges: Ranges, tokens: str) -> str:
    """The statement, after one that records a broken precondition unless a guard has failed."""
    broken = guards.broken_precondition(engine.node, ranges, tokens)
    check = f"if (!rc_failed_guard(state)) state[{engine.state_size}] = (float)({broken});\n  "
    return check * bool(ranges) + statement


def _failed_guard(engine: CompiledEngine, ranges: Ranges) -> str:
    """A C expression for the number of the first fault, or 0."""
    places = [engine.state_size] * bool(ranges)
    places += [engine.column_of(FAULT)] if engine.node.guards else []
    numbers = (f"(int)((const float *)state)[{place}]" for place in places)
    return "".join(f"{number} ? {number} : " for number in numbers) + "0"


def _call(
    unit: Unit, bound: CompiledBound, kernel: Kernel, weights: Embedded | External, scratch: int
) -> str:
    """The kernel's call on the caller's memory, whose scratch starts at `scratch`."""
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
    return call(unit.dispatched, kernel, arguments)


def _spare_rows(node: Node, start: int, target: Target) -> tuple[int, dict[str, object]]:
    """Places the rows that follow the scratch, and returns their end and the template's fields.

    They hold the output of a call that overwrites an input, and copies of each held input.
    """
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
    """The cases of the `switch` that picks the tensor to copy."""
    engine, cast = bound.engine, "(float *)" if inwards else "(const float *)"
    return "".join(
        f"\n    case {number}: {unit.kernel(copier(engine.states, t, inwards))}"
        f"({cast}state, ({'const ' * inwards}rc_{'i64' if t.is_integer else 'f32'} *)values);"
        " return 0;"
        for number, t in enumerate(engine.node.states)
    )
