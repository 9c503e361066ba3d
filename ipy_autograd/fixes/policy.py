"""How the findings of one kind are fixed."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..code.source import Unit
from ..errors import contained
from ..record.context import RunContext
from ..report import Finding
from .edits.editing import Candidate, Documents, Fixer, cst
from .trials.reference import Meaning


@dataclass(frozen=True)
class FixPolicy:
    """A rule's fixers, best first, and what their trials need to know of the kind."""

    fixers: Sequence[Fixer] = ()
    instead: Mapping[str, Sequence[Fixer]] = field(default_factory=dict)
    """By situation, the fixers that take the place of the usual ones."""
    meaning: Meaning | None = None
    """Which of torch's checks to lift for the reference run. With None, as for a cut path, no fix is
    graded `same-result`."""
    is_cut: bool = False
    """This kind is a cut in the graph, which the `detach` of another kind's fix could cause."""
    cut_situations: tuple[str, ...] = ()
    """Like `is_cut`, for some situations: an edit that detaches can itself bring the fault about."""
    needs_culprit: bool = True
    """Its fixers have nothing to offer for a finding without one."""
    has_cause: Callable[[Finding, RunContext], bool] | None = None
    """For an error that one step does not raise again: whether a run still has the finding's cause.
    Its trials keep only the versions of what a forward pass saves."""
    rewinds: bool = False
    """The fault spoils the weights, so its steps start from the last good state."""
    by_origin: bool = False
    """Two faults with one culprit differ if their origins do."""

    def propose(self, finding: Finding, documents: Documents) -> Iterator[Candidate]:
        seen = set()
        for fixer in self.instead.get(finding.situation, self.fixers):
            # A fixer that can write no valid code for some syntax has nothing more to offer.
            with contained(), contextlib.suppress(cst.ParserSyntaxError, cst.CSTValidationError):
                for candidate in fixer(finding, documents):
                    valid = all(_acceptable(old, new) for old, new in candidate.units)
                    if valid and (candidate.units, candidate.live) not in seen:
                        seen.add((candidate.units, candidate.live))
                        yield candidate


def _acceptable(old: Unit, new: Unit) -> bool:
    """An edit to an installed library would be lost at its next upgrade, and breaks its other users."""
    is_valid = new.tree is not None and not old.library
    return is_valid and new.text != old.text and _data_uses(new) <= _data_uses(old)


def _data_uses(unit: Unit) -> int:
    nodes = ast.walk(unit.tree) if unit.tree else ()
    return sum(isinstance(node, ast.Attribute) and node.attr == "data" for node in nodes)
