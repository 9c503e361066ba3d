"""What a diagnosis needs of a replay. A rule returns it with its finding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .patches import nothing


@dataclass(frozen=True, eq=False)
class Condition:
    """Something that is true of an object now, and that an earlier line has made true.

    A replay builds other objects, so this names its subject by paths, and holds none of the user's.
    """

    path: str
    """How the variables lead to the subject."""
    roots: frozenset[str]
    """The variables whose statements can have made it true."""
    holds: Callable[[Any, Mapping[str, object]], bool]
    """Is given the subject and the variables."""
    words: str
    """A pattern for the statements that are suspects where no replay can run."""
    owners: tuple[tuple[str, str], ...] = ()
    """The class of each object on the path, with the rest of the path. Inside a constructor, they
    lead to the subject before any global variable does."""
    undo: Callable[[Any], object] = nothing
    """Makes it false of today's subject, which then need not be built again."""


@dataclass(frozen=True)
class Question:
    """The lines that a finding lacks."""

    conditions: tuple[Condition, ...]
    answered: Callable[[Mapping[Condition, Any]], Any]
    """Is given the `Lines` of each condition, and returns the finding."""


@dataclass(frozen=True)
class ReplayNeeds:
    """Where a replay should look, and what it has to agree with. Join several with `|`."""

    sequence_nrs: frozenset[int] = frozenset()
    """Nodes that the replay must build again."""
    variables: frozenset[str] = frozenset()
    earlier: bool = False
    """The cause is known to be older than the recording."""
    subject: str = ""
    """The global name of the tensor at fault, if it has one."""
    values: tuple[float, ...] | None = None
    """A digest of that tensor's values."""
    graph: int | None = None
    """A digest of the ops in the graph of the pass at fault, where that graph has the culprit's op."""
    written_names: frozenset[str] = frozenset()
    """If the culprit is a write: what the source may call its target."""
    suspect_calls: frozenset[str] = frozenset()
    """What the culprit may be a call of, as "backward" or "optimizer.step"."""
    spans_steps: bool = False
    """The fault may need two training steps to show, as when state is carried between them."""
    same_values_matter: bool = False
    """The fault lies in the numbers, so a replay on other numbers shows nothing."""
    unused_graphs: str = ""
    """The path of a variable whose graphs no backward pass needs. They count as a part of the failed
    graph, which the user may have freed to make room."""
    every_op: bool = False
    """The NaN came from an op of which even a full recording keeps no digest."""
    compiled: bool = False
    """The fault is in or around compiled code, which a replay runs eagerly and so words anew."""
    while_compiling: bool = False
    """The compiler raised the error, and eager code need not."""
    question: Question | None = None

    def __or__(self, other: ReplayNeeds) -> ReplayNeeds:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in dataclasses.fields(self))
        joined: list[Any] = [a | b if type(a) is frozenset else b or a for a, b in pairs]
        return ReplayNeeds(*joined)
