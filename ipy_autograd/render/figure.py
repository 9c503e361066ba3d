"""What the live panel shows of a finding's graphs: drawings, legends, and a card for each node."""

from __future__ import annotations

from typing import NamedTuple

from markupsafe import Markup

from ..report import Finding, Frame, Graph, Label, Node, Site
from . import dot, words

MAX_DRAWN = 3
"""Further findings get no pictures, to keep the output small."""
_MAX_IN_A_ROW = 14
"""A graph of more nodes is drawn only from top to bottom."""
_MAX_CALLERS = 2
_MAX_FRAMES = 24
COLUMNS = 110
"""Source lines are clipped to this width."""


class Card(NamedTuple):
    """The details of one node."""

    node: Node
    style: str
    facts: list[tuple[str, str]]
    row: words.Excerpt | None
    """The user's line."""
    callers: list[str]
    """The line inside a library, and the nearest callers."""


def _guilty(finding: Finding) -> set[int]:
    return {index for index, label in enumerate(finding.labels) if label.primary}


def _views(finding: Finding) -> dict[str, tuple[Graph, str]]:
    """By name, each graph with the fold of the nodes that this view hides."""
    views = {}
    for name, whole in (("chain", finding.chain), ("backward", finding.backward)):
        if whole.nodes:
            views[name] = whole, "detail"
        if any(node.fold for node in whole.nodes):
            views[f"{name}-unfolded"] = whole, "summary"
    return views


def drawings(finding: Finding) -> dict[str, list[str]] | None:
    """Each view as SVG, first across and then downwards. None if no layout engine loads."""
    sources: list[tuple[str, str]] = []
    for name, (whole, hidden) in _views(finding).items():
        is_long = sum(node.fold != hidden for node in whole.nodes) > _MAX_IN_A_ROW
        for direction in ("TB",) if is_long else ("LR", "TB"):
            sources.append((name, dot.to_dot(whole, _guilty(finding), hidden, direction)))
    if (drawn := dot.lay_out([source for _, source in sources])) is None:
        return None
    found: dict[str, list[str]] = {}
    for (name, _), svg in zip(sources, drawn, strict=True):
        found.setdefault(name, []).append(Markup(svg))
    return found


def legend(finding: Finding, view: str) -> list[tuple[str, str]]:
    """The styles that one view uses, each with its meaning."""
    graph, hidden = _views(finding)[view]
    used = {dot.style_of(node, _guilty(finding)) for node in graph.nodes if node.fold != hidden}
    keys = [(name, style.meaning) for name, style in dot.STYLES.items() if name in used]
    return keys + [("", "✗ where it breaks")] * any(edge.broken for edge in graph.edges)


def frame_line(frame: Frame) -> str:
    source = words.clip(words.printable(frame.source.strip()), 160)
    return f"{words.place_of(frame)}, line {frame.line}: {source}"


def stack(site: Site) -> str:
    """Innermost first."""
    lines = [frame_line(frame) for frame in reversed(site.frames)]
    if len(lines) > _MAX_FRAMES:
        half = _MAX_FRAMES // 2
        lines[half:-half] = [f"… {len(lines) - 2 * half} more frames"]
    return "\n".join(lines)


def cards(finding: Finding) -> list[Card]:
    return [_card(node, finding) for node in (*finding.chain.nodes, *finding.backward.nodes)]


def _card(node: Node, finding: Finding) -> Card:
    site = node.site if node.label is None else finding.labels[node.label].site
    details, row, callers = dict(node.details), None, []
    if site is not None:
        details |= {"module": site.module or "", "iteration": site.iteration}
        row, mine = words.excerpts_of(Label("op", "", site), 0, COLUMNS)[0], site.user_frame
        callers = [f"runs {frame_line(site.frames[-1])}"] if site.frames[-1] is not mine else []
        outer = site.frames[: site.frames.index(mine)][::-1][:_MAX_CALLERS]
        callers += [f"from {frame_line(frame)}" for frame in outer]
    facts = [(name, value) for name, value in details.items() if value]
    if site is None and node.subtitle not in ("", *map(" ".join, details.items())):
        facts.insert(0, ("", node.subtitle))
    if node.fold == "summary":
        facts.append(("", "Click it, or press Enter, to unfold."))
    return Card(node, dot.style_of(node, _guilty(finding)), facts, row, callers)
