"""Graphs as DOT, and their layout as SVG."""

from __future__ import annotations

import collections
import html
import json
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from ..report import Edge, Graph, Node
from .words import printable


class Style(NamedTuple):
    """The page's style sheet replaces the colours in dark themes. Shapes differ too."""

    fill: str
    outline: str
    meaning: str
    shape: dict[str, str]


STYLES = {
    "tensor": Style("#f3f4f6", "#6b7280", "tensor", {}),
    "viewed": Style("#e0f2fe", "#0369a1", "view", {"style": "filled,dashed"}),
    "saved": Style("#ede9fe", "#6d28d9", "saved for backward", {"shape": "note"}),
    "made": Style("#e0f2fe", "#0369a1", "made", {"shape": "tab"}),
    "needed": Style("#fef3c7", "#b45309", "needed", {"style": "filled,rounded", "penwidth": "2"}),
    "guilty": Style("#fee2e2", "#c81e1e", "the cause", {"peripheries": "2", "penwidth": "1.3"}),
    "op": Style("#ffffff", "#6b7280", "op", {"style": "filled,rounded", "margin": "0.07,0.04"}),
    "folded": Style("#ffffff", "#6b7280", "folded", {"shape": "folder"}),
    "omitted": Style("#ffffff", "#6b7280", "not drawn", {"style": "filled,dotted"}),
}
_INK = "#1f2937"
_TITLE_SIZE, _SMALL_SIZE = "12", "11"
_PIXELS_A_POINT = 1.02
"""This is just above 1, so that rounding never takes the smallest text under 11 px."""
_WORKER = """
import json, sys
sys.path[:] = sys.argv[1:]
import pygraphviz
drawn = [pygraphviz.AGraph(string=dot).draw(format="svg", prog="dot") for dot in json.load(sys.stdin)]
print(json.dumps([svg.decode() for svg in drawn]))
"""
_TIMEOUT = 10
NO_ENGINE = (
    "To see the graph, install Graphviz's `dot` (apt, brew or conda: graphviz) or pygraphviz 2."
)

_laid_out: collections.OrderedDict[str, str] = collections.OrderedDict()


def style_of(node: Node, guilty: set[int]) -> str:
    if node.role == "folded" and node.fold != "summary":
        return "omitted"  # there is nothing to unfold
    return "guilty" if node.label in guilty or node.role not in STYLES else node.role


def _text(text: str, limit: int = 34) -> str:
    """A long text loses its middle: the end of a path tells one weight from another."""
    text = printable(text)
    if len(text) > limit:
        text = f"{text[: limit // 2 - 1]}…{text[-limit // 2 :]}"
    # Graphviz expands backslash sequences even in HTML labels.
    return html.escape(text).replace("\\", "\\\\")


def _attributes(label: str = "", **values: str) -> str:
    """The label is HTML that `_text` has escaped. The values are our own words and numbers."""
    parts = [f"label=<{label}>"] * bool(label) + [f'{k}="{v}"' for k, v in values.items()]
    return f"[{' '.join(parts)}]"


def to_dot(graph: Graph, guilty: set[int], hidden: str, direction: str = "LR") -> str:
    """`guilty` holds the indices of the primary labels. Nodes whose fold is `hidden` are left out."""
    small = {"fontname": "Helvetica", "fontsize": _SMALL_SIZE}
    gap = "0.3" if direction == "LR" else "0.25"
    lines = [
        "graph "
        + _attributes(
            rankdir=direction, nodesep="0.22", ranksep=gap, bgcolor="transparent", pad="0.06"
        ),
        "node "
        + _attributes(
            fontname="Helvetica",
            fontsize=_TITLE_SIZE,
            fontcolor=_INK,
            margin="0.11,0.05",
            height="0.4",
            shape="box",
            style="filled",
        ),
        "edge " + _attributes(color="#6b7280", fontcolor=_INK, arrowsize="0.7", **small),
    ]
    # An id may come from a saved report, so only its letters and digits are kept.
    nodes = {
        node: "n_" + re.sub(r"\W", "", node.id, flags=re.ASCII)
        for node in graph.nodes
        if node.fold != hidden
    }
    for node, key in nodes.items():
        style = style_of(node, guilty)
        fill, outline, _, shape = STYLES[style]
        label = f"<b>{_text(node.title or '?')}</b>"
        if node.subtitle:
            label += f'<br/><font face="Courier" point-size="{_SMALL_SIZE}">{_text(node.subtitle)}</font>'
        look = {"fillcolor": fill, "color": outline, "id": key[2:], "class": f"ag-{style}", **shape}
        lines.append(f"{key} {_attributes(label, **look)}")
    for index, group in enumerate(dict.fromkeys(node.group for node in nodes if node.group)):
        box = _attributes(
            _text(group, 48),
            fontcolor="#6b7280",
            color="#9ca3af",
            style="rounded,dotted",
            labeljust="l",
            **small,
        )
        members = " ".join(key for node, key in nodes.items() if node.group == group)
        lines.append(f"subgraph cluster{index} {{ graph {box} {members} }}")
    keys = {node.id: key for node, key in nodes.items()}
    edges = [edge for edge in graph.edges if edge.source in keys and edge.target in keys]
    grouped = {node.id for node in nodes if node.group}
    sideways = _sideways(edges, grouped) if direction == "TB" else set()
    for edge in edges:
        text = (("✗ " if edge.broken else "") + edge.text).strip()
        broken = {"style": "dashed", "color": STYLES["guilty"].outline, "class": "ag-broken"}
        look = (broken if edge.broken else {}) | ({"minlen": "0"} if edge in sideways else {})
        label = text and f" {_text(text)} "
        lines.append(f"{keys[edge.source]} -> {keys[edge.target]} {_attributes(label, **look)}")
    return "digraph {\n" + "\n".join(lines) + "\n}\n"


def _sideways(edges: list[Edge], grouped: set[str]) -> set[Edge]:
    """Three inputs in a row are too wide for a narrow page. So one that nothing feeds stands beside
    the node that it leads to: the cause if it can, which then is in view together with that node."""
    inputs = collections.Counter(edge.target for edge in edges)
    outputs = collections.Counter(edge.source for edge in edges)
    chosen: dict[str, Edge] = {}
    for edge in sorted(edges, key=lambda edge: not edge.broken):
        is_loose = edge.source not in inputs and outputs[edge.source] == 1
        if is_loose and inputs[edge.target] > 2 and grouped.isdisjoint((edge.source, edge.target)):
            chosen.setdefault(edge.target, edge)
    return set(chosen.values())


def lay_out(sources: list[str]) -> list[str] | None:
    """An SVG for each DOT source, or None if no layout engine loads."""
    missing = [source for source in dict.fromkeys(sources) if source not in _laid_out]
    if missing:
        drawn = _with_pygraphviz(missing) or _with_dot(missing)
        if drawn is None:
            return None
        _laid_out.update(zip(missing, map(_tidy, drawn), strict=True))
    found = [_laid_out[source] for source in sources]
    while len(_laid_out) > 72:
        _laid_out.popitem(last=False)
    return found


def _run(command: list[str], text: str) -> str | None:
    try:
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace") if done.returncode == 0 else None


def _with_pygraphviz(sources: list[str]) -> list[str] | None:
    """In a process of its own: it prints font warnings, and a crash must not take the kernel."""
    command = [sys.executable, "-I", "-S", "-c", _WORKER, *filter(None, sys.path)]
    output = _run(command, json.dumps(sources))
    return json.loads(output) if output else None


def _with_dot(sources: list[str]) -> list[str] | None:
    program = shutil.which("dot")
    drawn = [_run([program, "-Tsvg"], source) or "" for source in sources] if program else [""]
    return drawn if all("<svg" in svg for svg in drawn) else None


def size_of(svg: str) -> tuple[float, float]:
    """The width and the height of one of our drawings, in pixels."""
    found = re.search(r'width="([\d.]+)"\s+height="([\d.]+)"', svg)
    return (float(found[1]), float(found[2])) if found else (0.0, 0.0)


def _tidy(svg: str) -> str:
    """No ids, which several panels on a page would share, and nodes that can take the focus."""
    svg = re.sub(r"(?s)<!--.*?-->\n?|<title>.*?</title>\n?", "", svg[svg.index("<svg") :])
    svg = re.sub(
        r'(width|height)="([\d.]+)pt"',
        lambda size: f'{size[1]}="{float(size[2]) * _PIXELS_A_POINT:.0f}"',
        svg,
        count=2,
    )
    svg = re.sub(
        r'<g id="(\w+)" class="node',
        r'<g data-node="\1" tabindex="0" role="button" class="node',
        svg,
    )
    svg = re.sub(r"(?s)<g data-node=.*?</g>", lambda node: _centred(node[0]), svg)
    return re.sub(r'<g id="\w+"', "<g", svg).replace("\n", " ")


def _centred(node: str) -> str:
    """Graphviz places each line by its width in a font that the browser may not have."""
    outline = re.search(r' (?:points|d)="([^"]+)"', node)
    if outline is None:
        return node
    across = [float(x) for x in re.findall(r"(-?[\d.]+),", outline[1])]
    middle = f'text-anchor="middle" x="{(min(across) + max(across)) / 2:.1f}"'
    return re.sub(r'text-anchor="start" x="[^"]*"(?=[^<>]*>)', middle, node)
