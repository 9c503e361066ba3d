"""The live panel's graph: its drawings, its tools, and a card for each node."""

from __future__ import annotations

from ..report import Finding, Frame, Graph, Label, Node, Site
from . import dot, words
from .markup import COLUMNS, attribute, escape, highlighted, prose

MAX_DRAWN = 3
"""Further findings get no pictures, to keep the output small."""
_MAX_IN_A_ROW = 14
"""A graph of more nodes is drawn only from top to bottom."""
_MAX_CALLERS = 2


def _guilty(finding: Finding) -> set[int]:
    return {index for index, label in enumerate(finding.labels) if label.primary}


def drawings(finding: Finding) -> dict[str, list[str]] | None:
    """Each view as SVG, first across and then downwards. None if no layout engine loads."""
    views: dict[str, tuple[Graph, str]] = {}
    for name, whole in (("chain", finding.chain), ("backward", finding.backward)):
        if whole.nodes:
            views[name] = whole, "detail"
        if any(node.fold for node in whole.nodes):
            views[f"{name}-unfolded"] = whole, "summary"
    sources: list[tuple[str, str]] = []
    for name, (whole, hidden) in views.items():
        is_long = sum(node.fold != hidden for node in whole.nodes) > _MAX_IN_A_ROW
        for direction in ("TB",) if is_long else ("LR", "TB"):
            sources.append((name, dot.to_dot(whole, _guilty(finding), hidden, direction)))
    if (drawn := dot.lay_out([source for _, source in sources])) is None:
        return None
    found: dict[str, list[str]] = {}
    for (name, _), svg in zip(sources, drawn, strict=True):
        found.setdefault(name, []).append(svg)
    return found


def frame_line(frame: Frame) -> str:
    source = words.clip(words.printable(frame.source.strip()), 160)
    return f"{words.place_of(frame)}, line {frame.line}: {source}"


def _lines(site: Site, style: str) -> str:
    """The user's line, then the line inside a library and the nearest callers."""
    mine = site.user_frame
    row = words.excerpts_of(Label("op", "", site), 0, COLUMNS)[0]
    callers = site.frames[: site.frames.index(mine)][::-1][:_MAX_CALLERS]
    others = [f"runs {frame_line(site.frames[-1])}"] if site.frames[-1] is not mine else []
    others += [f"from {frame_line(frame)}" for frame in callers]
    return (
        f'<div class="ag-line ag-lit ag-{style}">{highlighted(row)} '
        f'<span class="ag-place">{escape(row.place)}</span></div>'
        + "".join(f'<div class="ag-caller">{escape(line)}</div>' for line in others)
    )


def _card(node: Node, finding: Finding) -> str:
    site = node.site if node.label is None else finding.labels[node.label].site
    details = dict(node.details)
    if site is not None:
        details |= {"module": site.module or "", "iteration": site.iteration}
    facts = [f"<span><i>{escape(k)}</i> {prose(v)}</span>" for k, v in details.items() if v]
    if site is None and node.subtitle not in ("", *map(" ".join, details.items())):
        facts.insert(0, f"<span>{prose(node.subtitle)}</span>")
    if node.fold == "summary":
        facts.append("<span>Click it, or press Enter, to unfold.</span>")
    data = {
        "card": node.id,
        "label": "" if node.label is None else str(node.label),
        "line": words.line_key(site.user_frame) if site else "",
        "fold": node.fold,
    }
    attributes = " ".join(f'data-{name}="{attribute(value)}"' for name, value in data.items())
    lines = _lines(site, dot.style_of(node, _guilty(finding))) if site else ""
    return (
        f'<div class="ag-card" {attributes}><b>{prose(node.title)}</b> '
        f'<span class="ag-facts">{" ".join(facts)}</span>{lines}</div>'
    )


def _legend(finding: Finding) -> str:
    used = {dot.style_of(node, _guilty(finding)) for node in finding.chain.nodes}
    keys = [
        f'<span class="ag-key ag-{name}">{style.meaning}</span>'
        for name, style in dot.STYLES.items()
        if name in used and style.meaning
    ]
    if any(edge.broken for edge in finding.chain.edges):
        keys.append("<span>✗ where it breaks</span>")
    return f'<span class="ag-legend">{"".join(keys)}</span>'


def _button(action: str, text: str, hint: str = "") -> str:
    named = f' title="{hint}" aria-label="{hint}"' if hint else ""
    return f'<button type="button" data-do="{action}"{named}>{text}</button>'


def to_html(finding: Finding) -> str:
    if (views := drawings(finding)) is None:
        return f"<p>{prose(dot.NO_ENGINE)}</p>"
    tabs = _button("chain", "Chain") + _button("backward", "Backward graph")
    steps = _button("previous", "◀", "Previous event") + _button("next", "▶", "Next event")
    zoom = _button("out", "−", "Zoom out") + _button("in", "+", "Zoom in") + _button("fit", "Fit")
    canvases = "".join(
        f'<div class="ag-canvas" data-view="{name}" tabindex="0" role="group" '
        f'aria-label="Graph. The arrow keys pan." hidden>{"".join(svgs)}</div>'
        for name, svgs in views.items()
    )
    nodes = (*finding.chain.nodes, *finding.backward.nodes)
    return (
        f'<div class="ag-figure"><div class="ag-tools"><span>{tabs if "backward" in views else ""}'
        f'</span><span>{steps}<span class="ag-step" aria-live="polite"></span></span>'
        f"<span>{zoom}{_button('fold', 'Fold')}</span>{_legend(finding)}</div>{canvases}"
        '<div class="ag-cards"><div class="ag-card ag-hint ag-shown">Point at a node or a line for '
        f"its details, or step with ▶.</div>{''.join(_card(node, finding) for node in nodes)}"
        "</div></div>"
    )
