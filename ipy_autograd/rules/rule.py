"""All that is known of one kind of fault."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..fixes.policy import FixPolicy
from ..record.context import RunContext
from ..record.observer import Observer
from ..report import Finding

Diagnosis = Callable[[RunContext], list[Finding]]


@dataclass(frozen=True)
class Rule:
    """A kind of fault. A module of a family's folder that has a `RULE` is found by itself."""

    kind: str
    lesson: str
    messages: Sequence[tuple[str, str]] = ()
    """Situations with their patterns. These are searched, because torch's messages get wrapped.
    An empty pattern is for errors that no other rule claims."""
    explain: Diagnosis | None = None
    """For an error with one of the messages. It runs on the post-mortem, and on each replay."""
    detect: Diagnosis | None = None
    """For a recorded run, the faults that raised nothing."""
    observers: Sequence[type[Observer]] = ()
    fixing: FixPolicy = FixPolicy()
    confirm: Callable[[BaseException, str], bool] | None = None
    """Given an error and its situation, whether it is ours. For messages that others raise too."""
    is_urgent: bool = False
    """The watch reports it at once, while the cell still runs, because it ruins the weights."""
    follows_from: Sequence[str] = ()
    """The kinds that can cause it. Beside a finding of one of those, it is not reported."""
    once: bool = False
    """`detect` is skipped if `explain` has reported this kind, and its findings are listed before
    other silent faults."""
