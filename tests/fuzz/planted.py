"""Plants a fault in one kernel of a random node, and sees whether recir's own checks catch it.

    python -m tests.fuzz.planted 300

The faulty kernel is then used all the same, and the fuzzer's comparisons, on data of their own,
say whether the fault changes a result. The count is of the faults that do.
"""

import argparse
import contextlib
import gc
import multiprocessing
import random
import re
import resource
import sys
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

from recir import ir
from recir.codegen.numba import compiler
from recir.compiler import planner
from recir.compiler.buffers import Role
from recir.compiler.kernel import code
from recir.compiler.kernel.lowering import kernel as lowering
from recir.compiler.kernel.values import F32, Constant
from recir.compiler.plan import Order, map_loops
from recir.compiler.program import Kind
from recir.errors import CompilerError
from recir.runtime.check import Checker

from . import guards, internals
from .case import random_case
from .runner import check

_CHECKS = ("run", "run", "advance", "batch", "trace", "vjp", "buffers", "sequences")
_OTHER_OP = {"add": "sub", "sub": "add", "mul": "add", "div": "mul", "max": "min", "min": "max"}
_PATIENCE = 30  # seconds of processor time, so that a busy machine changes no outcome


def _in_statement(plan, rng, changes):
    """Replaces one expression for which `changes` gives another."""
    statements = [s for s in plan.program.statements if s.kind not in (Kind.CARRY, Kind.SCATTER)]
    statement, old, new = rng.choice(
        [(s, expr, new) for s in statements for expr in s.exprs if (new := changes(expr))]
    )
    wrong = replace(statement, body=ir.rewrite(statement.body, lambda e: new if e is old else e))
    every = (wrong if each is statement else each for each in plan.program.statements)
    return replace(plan, program=plan.program.changed(every))


def shifted_subscript(plan, rng):
    def shifted(read):
        if isinstance(read, ir.Read) and read.subscripts:
            *others, last = read.subscripts
            return ir.Read(read.tensor, (*others, last.plus(rng.choice((-1, 1)))))

    return _in_statement(plan, rng, shifted)


def changed_formula(plan, rng):
    def changed(op):
        return (
            isinstance(op, ir.Op) and op.name in _OTHER_OP and ir.Op(_OTHER_OP[op.name], *op.args)
        )

    return _in_statement(plan, rng, changed)


def short_ring(plan, rng):
    rings = (b for b in plan.program.buffers.values() if b.ring and b.ring.axis is not None)
    buffer = rng.choice([*rings])
    ring = buffer.ring
    short = replace(
        ring, capacity=ring.places * (-(-ring.length // ring.places) + rng.randint(1, 4))
    )
    program = plan.program.changed(plan.program.statements, [replace(buffer, ring=short)])
    return replace(plan, program=program)


def lost_direction(plan, rng):
    nests = map_loops(plan.nests, lambda loop, _: replace(loop, order=Order.FORWARD))
    return replace(plan, nests=nests)


def wrong_contraction(plan, rng):
    name, layout, dimension = rng.choice(
        [
            (name, layout, dimension)
            for name, layout in plan.layouts.items()
            for dimension, stride in enumerate(layout.strides)
            if plan.program.buffers[name].role is Role.TEMP and stride > 1
        ]
    )
    strides = tuple(stride * (d != dimension) for d, stride in enumerate(layout.strides))
    return replace(plan, layouts={**plan.layouts, name: replace(layout, strides=strides)})


def moved_load(item, rng, ops=code.LOADS):
    if isinstance(item, code.Instruction) and item.op in ops:
        return item._replace(args=(item.args[0].after(rng.choice((-1, 1, 4, 16))), *item.args[1:]))


def moved_store(item, rng):
    return moved_load(item, rng, code.STORES)


def changed_instruction(item, rng):
    if isinstance(item, code.Instruction) and item.op in _OTHER_OP:
        return item._replace(op=_OTHER_OP[item.op])


def changed_constant(item, rng):
    """By one unit in the last place."""
    for at, arg in enumerate(item.args if isinstance(item, code.Instruction) else ()):
        if isinstance(arg, Constant) and arg.type.element is F32 and 0 < abs(arg.number) < 1e30:
            wrong = arg._replace(bits=arg.bits + 1)
            return item._replace(args=(*item.args[:at], wrong, *item.args[at + 1 :]))


def short_loop(item, rng):
    return isinstance(item, code.For) and item._replace(stop=item.stop - 1)


def _in_block(block, rng, fault):
    old, new = rng.choice([(item, new) for item in code.walk(block) if (new := fault(item, rng))])

    def rebuilt(item):
        if item is old or isinstance(item, code.Instruction):
            return new if item is old else item
        return code.with_blocks(item, [tuple(map(rebuilt, b)) for b in code.blocks_of(item)])

    return tuple(map(rebuilt, block))


# By the pass that leaves them.
IN_PLANS = {
    shifted_subscript: "scans",
    changed_formula: "scans",
    short_ring: "pieces",
    lost_direction: "jam",
    wrong_contraction: "arrange",
}
IN_KERNEL_IR = (moved_load, moved_store, changed_instruction, changed_constant, short_loop)
IN_LLVM = {
    "LLVM arithmetic": {"= fadd ": "= fsub ", "= fmul ": "= fadd ", "= fsub ": "= fadd "},
    "LLVM comparison": {"fcmp olt": "fcmp ogt", "fcmp ole": "fcmp oge", "icmp slt": "icmp sle"},
    "LLVM shuffle": {"<i32 0, i32 1,": "<i32 1, i32 0,", "i32 2, i32 3": "i32 3, i32 2"},
}
FAULTS = [*IN_PLANS, *IN_KERNEL_IR, *IN_LLVM]
_FAMILIES = {short_ring: ("history", "delay"), lost_direction: ("shift", "scan")}


def _planting(fault, rng, report):
    """A patch that plants the fault in one of the first few kernels that have a place for it."""
    skipped = [None] * rng.choice((0, 0, 1, 1, 2) if fault is not short_ring else (0,))
    done = []

    def once(plant, given):
        with contextlib.suppress(IndexError):  # nothing to choose from
            wrong = given if done else plant(given)
            if not done and not (skipped and skipped.pop() is None):
                done.append(report("planted"))
                return wrong
        return given

    if fault in IN_PLANS:

        def spoiled(each):
            run = lambda plan: once(lambda p: fault(p, rng), each.run(plan))  # noqa: E731
            return each._replace(run=run) if each.name == IN_PLANS[fault] else each

        groups = ("STATEMENT_PASSES", "LOOP_PASSES")
        return mock.patch.multiple(
            planner, **{g: [*map(spoiled, vars(planner)[g])] for g in groups}
        )
    if fault in IN_KERNEL_IR:
        first = {"fault": lambda block: once(lambda b: _in_block(b, rng, fault), block)}
        usual = lowering.cleanups
        return mock.patch.object(lowering, "cleanups", lambda heuristics: first | usual(heuristics))

    def in_text(text):
        found = rng.choice([*re.finditer("|".join(IN_LLVM[fault]), text)])
        return text[: found.start()] + IN_LLVM[fault][found[0]] + text[found.end() :]

    def to_llvm(source, name, target, framed, real=compiler.to_llvm):
        text = real(source, name, target, framed)
        return once(in_text, text) if framed else text

    return mock.patch.object(compiler, "to_llvm", to_llvm)


def _watched(owner, name, verdict, report):
    """A patch that reports what a check finds, and lets the faulty kernel go on."""
    real = getattr(owner, name)

    def watching(*args):
        report("checking")
        try:
            real(*args)
        except CompilerError:
            report(verdict)
        report("checked")

    return mock.patch.object(owner, name, watching)


def _child(seed, writer):
    gc.disable()
    resource.setrlimit(resource.RLIMIT_CPU, (_PATIENCE, _PATIENCE))
    rng, fault, report = random.Random(seed), FAULTS[seed % len(FAULTS)], writer.send
    case = random_case(seed, _FAMILIES.get(fault, ()), [rng.choice(_CHECKS)])
    with (
        _planting(fault, rng, report),
        mock.patch.object(guards, "PROTECTS", False),  # a stray read alone changes no result
        _watched(planner, "verify", "a verifier", report),
        _watched(lowering, "check_kernel", "a verifier", report),
        _watched(Checker, "_try", "the kernel check", report),
    ):
        try:
            check(replace(case, hashed=False, optimised=True))
            report("harmless")
        except Exception as error:
            raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
            is_result = isinstance(error, AssertionError) and Path(raised_in).parent.name == "fuzz"
            report("wrong" if is_result else "refused")


def outcome_of(seed):
    """What caught the fault, "missed", or None if no result changed."""
    context, events = multiprocessing.get_context("fork"), []
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(seed, writer))
    child.start()
    writer.close()
    with contextlib.suppress(EOFError):
        while reader.poll(20 * _PATIENCE):
            events.append(reader.recv())
    child.kill()
    child.join()
    if "planted" not in events or events[-1] in ("harmless", "refused"):
        return None
    caught = (name for name in ("a verifier", "the kernel check") if name in events)
    return next(caught, "a crash in the check" if events[-1] == "checking" else "missed")


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.planted", description=__doc__)
    parser.add_argument("count", type=int, help="of faults that change a result")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    internals.warm_up()
    gc.freeze()
    outcomes, seed = {}, options.first
    while sum(map(Counter.total, outcomes.values())) < options.count:
        fault = FAULTS[seed % len(FAULTS)]
        if outcome := outcome_of(seed):
            name = getattr(fault, "__name__", fault).replace("_", " ")
            outcomes.setdefault(name, Counter())[outcome] += 1
            if outcome == "missed":
                print(f"seed {seed}: a {name} was missed", flush=True)
        seed += 1
    for name, counts in [*outcomes.items(), ("all", total := sum(outcomes.values(), Counter()))]:
        print(f"{name}:", ", ".join(f"{what} {n}" for what, n in counts.most_common()))
    return total["missed"] > options.count // 100


if __name__ == "__main__":
    sys.exit(main())
