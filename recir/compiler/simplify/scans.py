"""Finds the statements that really take part in each inner recurrence, and orders the program.

Whatever is on no cycle is free to run for all steps at once, before or after the loop.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from recir.compiler.analysis import dependence, graph
from recir.compiler.program import Kind, Program
from recir.ir import Scan


def find_scans(program: Program) -> Program:
    statements = list(program.statements)
    found = dependence.dependences(program, statements)
    forward = [d for d in found if d.carried_by is None]
    backward = [d for d in found if d.carried_by is not None]
    inside: list[tuple[Scan, ...]] = [()] * len(statements)
    for depth in itertools.count(1):
        if not backward:
            break
        carries = [d for d in backward if len(statements[d.second].scans) == depth]
        needs = dependence.needs_of((*forward, *backward), len(statements))
        for bits in graph.cycles(needs, (d.second for d in carries)):
            starting = [d for d in carries if bits >> d.second & 1]
            closed = [d for d in starting if bits >> d.first & 1]
            for d in (d for d in starting if d not in closed):
                statements[d.second] = replace(statements[d.second], kind=Kind.ASSIGN)
                forward.append(d)
            if closed:
                first = statements[closed[0].second]
                scan = replace(first.scans[-1], where=first.name)
                for at in graph.members(bits):
                    inside[at] += (scan,)
        backward = [d for d in backward if len(statements[d.second].scans) > depth]
    order = graph.ordered(dependence.needs_of(forward, len(statements)))
    return program.changed(
        s if s.scans == scans else replace(s, scans=scans)
        for s, scans in ((statements[at], inside[at]) for at in order)
    )
