"""What could be read of a node, before its names are checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from recir.frontends.language.automaton import Word
from recir.frontends.language.report import Location
from recir.frontends.language.syntax import Term
from recir.lazy import lazy


@dataclass(eq=False)
class ParsedScan:
    """An inner recurrence. `over` is empty if it is malformed."""

    over: str
    reverse: bool
    where: str
    outer: ParsedScan | None

    @lazy
    def nest(self) -> tuple[ParsedScan, ...]:
        """The scans around this one, outermost first, and then itself."""
        return (*self.outer.nest, self) if self.outer else (self,)


@dataclass(eq=False, slots=True)
class ParsedAssignment:
    """A declaration or an assignment. What did not parse is None."""

    section: str  # of the node, or of `owner`
    position: int  # among all of the node's
    place: Location
    outer_name: str  # an input's value name or a weight's tensor name
    name: Word | None
    indices: tuple[Word, ...] | None
    body: Term | None
    owner: ParsedScan | None

    @property
    def loops(self) -> tuple[ParsedScan, ...]:
        """The inner recurrences at each step of which it is computed."""
        if self.owner is None:
            return ()
        return self.owner.nest[:-1] if self.section == "init" else self.owner.nest


@dataclass
class ParsedNode:
    """A size that is open or malformed is None."""

    members: dict[str, Any] = field(default_factory=dict)
    dialect: str | None = None
    sizes: dict[str, int | None] = field(default_factory=dict)
    statements: list[ParsedAssignment] = field(default_factory=list)
    loops: list[ParsedScan] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    integers: list[str] = field(default_factory=list)
    guards: dict[str, str] = field(default_factory=dict)
    # Once a fault may have hidden a name, one that seems undeclared is no fault of its own.
    knows_tensors: bool = True
    knows_indices: bool = True

    def section(self, name: str) -> list[ParsedAssignment]:
        """The node's own, without those of inner recurrences."""
        return [each for each in self.statements if each.section == name and not each.owner]
