"""The two optional pictures of a finding: the backward graph around it, and the memory map."""

from __future__ import annotations

import math

import numpy

from ..record.context import RunContext
from ..record.health import Series
from ..render.words import counted
from ..report import Edge, Graph, MemoryMap, Node, Region, Sample
from ..torchapi import graphs, internals
from ..torchapi.layout import Layout
from .builder import code_at

_MAX_NODES = 10
_MAX_UNFOLDED = 24
_MAX_CELLS = 512
_MAX_COLUMNS = 64
_MAX_SAMPLES = 60


def backward_graph(
    context: RunContext, focus: internals.Node | None, role: str, label: int | None
) -> Graph:
    """The way from the loss to one node, with its middle folded, and the node's inputs."""
    path = graphs.path_to_root(context.graph, focus) if focus in context.graph else []
    if not path:
        return Graph()
    middle = path[2:-2] if len(path) > 5 else []
    shown = [*path[:2], *path[-2:]] if middle else path
    behind = [node for node in graphs.walk([focus], _MAX_NODES) if node not in shown]
    shown, unfolded = [*shown, *behind][:_MAX_NODES], middle[:_MAX_UNFOLDED]
    keys = {node: f"b{index}" for index, node in enumerate((*shown, *unfolded))}
    nodes = []
    for node, key in keys.items():
        if (leaf := internals.leaf_of(node)) is not None:
            name = context.own_name(leaf) or "leaf"
            nodes.append(Node(key, "tensor", name, str(list(leaf.shape))))
            continue
        site = context.site(context.event_of(node))
        kind, index = (role, label) if node is focus else ("op", None)
        nodes.append(
            Node(
                key,
                kind,
                graphs.op_name(node) + (" (loss)" if node is path[-1] else ""),
                code_at(site.user_frame) if site else "",
                index,
                details=(("node", node.name()),),
                fold="detail" if node in unfolded else "",
                site=site if index is None else None,
            )
        )
    edges = [
        Edge(keys[child], keys[node])
        for node in keys
        for child in dict.fromkeys(child for child, _ in node.next_functions)
        if child in keys
    ]
    if middle:
        nodes.append(Node("fold", "folded", f"× {len(middle)} more ops", fold="summary"))
        edges += [Edge(keys[path[1]], "fold"), Edge("fold", keys[path[-2]])]
    if rest := len(middle) - len(unfolded):
        nodes.append(Node("rest", "folded", f"{counted(rest, 'op')} not drawn", fold="detail"))
        edges += [Edge(keys[unfolded[-1]], "rest"), Edge("rest", keys[path[-2]])]
    return Graph(tuple(nodes), tuple(edges))


def history(series: Series | None) -> tuple[Sample, ...]:
    """The latest passes of a training loop, if there was more than one."""
    points = list(series.points)[-_MAX_SAMPLES:] if series and series.count > 1 else []
    return tuple(
        Sample(p.number, *(v if math.isfinite(v) else None for v in p[1:])) for p in points
    )


def memory_map(
    name: str | None, base: Layout, parts: list[tuple[str, str, Layout]], note: str = ""
) -> MemoryMap | None:
    """`parts` gives the role, the title and the layout of each tensor to draw on the storage."""
    size = max(layout.end for layout in (base, *(part[2] for part in parts)))
    if size < 2 or any(layout.dtype != base.dtype for *_, layout in parts):
        return None
    if all(layout.numel == size == layout.end for *_, layout in parts):
        return None  # each covers all of it
    scale = math.ceil(size / _MAX_CELLS)
    cells = math.ceil(size / scale)
    row = base.shape[-1] if base.shape and scale == 1 and base.stride[-1] == 1 else _MAX_COLUMNS
    if row > _MAX_COLUMNS:
        row = _MAX_COLUMNS
    elif cells / row > 8:
        row *= min(_MAX_COLUMNS // row, math.ceil(cells / row / 8))
    regions = []
    for role, title, layout in parts:
        offsets = layout.offsets()
        if offsets is None:
            return None
        covered = numpy.zeros(cells + 2, dtype=numpy.int8)
        covered[offsets // scale + 1] = 1
        edges = numpy.flatnonzero(numpy.diff(covered)).tolist()
        regions.append(Region(role, title, tuple(zip(edges[::2], edges[1::2], strict=True))))
    return MemoryMap(name or "", cells, min(row, cells), scale, tuple(regions), note)
