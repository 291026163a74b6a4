"""What could be read of a node, before its names are judged."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from recir.frontend.automaton import Word
from recir.frontend.report import Place
from recir.frontend.syntax import Term
from recir.lazy import lazy


@dataclass(eq=False)
class Loop:
    """An inner recurrence. `over` is empty if it is malformed."""

    over: str
    reverse: bool
    where: str
    outer: Loop | None

    @lazy
    def nest(self) -> tuple[Loop, ...]:
        """Those around it, outermost first, and itself."""
        return (*self.outer.nest, self) if self.outer else (self,)


@dataclass(eq=False, slots=True)
class Statement:
    """A declaration or an assignment. What did not parse is None."""

    section: str  # of the node, or of `owner`
    position: int  # among all of the node's
    place: Place
    outer_name: str  # an input's value name or a weight's tensor name
    name: Word | None
    indices: tuple[Word, ...] | None
    body: Term | None
    owner: Loop | None

    @property
    def loops(self) -> tuple[Loop, ...]:
        """The inner recurrences at each step of which it is computed."""
        if self.owner is None:
            return ()
        return self.owner.nest[:-1] if self.section == "init" else self.owner.nest


@dataclass
class Outline:
    """A size that is open or malformed is None."""

    members: dict[str, Any] = field(default_factory=dict)
    dialect: bool = False
    sizes: dict[str, int | None] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    # Once a fault may have hidden a name, one that seems undeclared is no fault of its own.
    knows_tensors: bool = True
    knows_indices: bool = True

    def section(self, name: str) -> list[Statement]:
        """The node's own, without those of inner recurrences."""
        return [each for each in self.statements if each.section == name and not each.owner]
