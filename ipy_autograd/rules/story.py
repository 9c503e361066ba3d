"""A finding as data: the events that led to a fault, from which its labels and graph are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..record.context import RunContext
from ..report import Finding, Site
from .builder import Explanation, FindingBuilder, Missing


class Act(NamedTuple):
    """Something that a line did. It becomes a marked line and a node."""

    role: str
    """One of the keys of `render.dot.STYLES`, such as "made" or "needed"."""
    title: str
    """The title of its node."""
    text: str
    """What is written beside its line."""
    site: Site | None
    is_cause: bool = False


class Value(NamedTuple):
    """A tensor or another object that passes from one act to the next. It becomes a node."""

    title: str
    note: str = ""


class Story(NamedTuple):
    """A fault whose events form one chain."""

    words: Explanation
    situation: str
    chain: Sequence[Act | Value]
    breaks: str = ""
    """The text on the last arrow, which is drawn as broken."""
    missing: Missing = Missing(None)


def finding_from(context: RunContext, story: Story, **more: Any) -> Finding:
    """Build a finding from a story. `more` sets its other fields."""
    builder = FindingBuilder(context)
    *nodes, last = (
        builder.event(*part) if isinstance(part, Act) else builder.node("tensor", *part)
        for part in story.chain
    )
    builder.sequence(*nodes)
    builder.link(nodes[-1] if nodes else None, last, story.breaks, broken=True)
    causes = (part.site for part in story.chain if isinstance(part, Act) and part.is_cause)
    more.setdefault("culprit", next(causes, None))
    return builder.finish(story.words, story.situation, story.missing, **more)
