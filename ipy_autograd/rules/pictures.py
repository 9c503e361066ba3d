"""The two optional pictures of a finding: the backward graph around it, and the memory map."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy

from ..record.context import RunContext
from ..record.evidence.health import Series
from ..render.words import code_at, counted
from ..report import Edge, Graph, Label, MemoryMap, Node, Region, Sample
from ..torchapi import graphs, internals
from ..torchapi.layout import Layout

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
    behind = [node for node in graphs.walk([focus], _MAX_NODES) if node not in path]
    shown, unfolded = [*shown, *behind][:_MAX_NODES], middle[:_MAX_UNFOLDED]
    for node in list(shown):  # a transposed weight is drawn with its weight
        inputs = [child for child, _ in node.next_functions if child is not None]
        if len(inputs) == 1 and internals.leaf_of(inputs[0]) is not None and inputs[0] not in shown:
            shown.append(inputs[0])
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
    if others := len(context.graph.keys() - {*shown, *middle}):
        users = [
            n
            for n in keys
            if any(c and c not in keys and c not in middle for c, _ in n.next_functions)
        ]
        nodes.append(Node("others", "folded", f"{counted(others, 'more node')} not drawn"))
        edges += [Edge("others", keys[node]) for node in users]
        edges += [] if set(users) - set(unfolded) or not middle else [Edge("others", "fold")]
    return Graph(tuple(nodes), tuple(edges))


def with_cause(graph: Graph, labels: Sequence[Label], cause: Node | None) -> Graph:
    """A backward graph in which the guilty line is marked. `cause` is its node in the chain."""
    if not graph.nodes or cause is None or cause.label is None:
        return graph
    if any(node.label == cause.label for node in graph.nodes):
        return graph
    site = labels[cause.label].site
    if own := next((n for n in graph.nodes if n.site == site and not n.fold), None):
        marked = dataclasses.replace(own, role=cause.role, label=cause.label, site=None)
        return Graph(tuple(marked if node is own else node for node in graph.nodes), graph.edges)
    added = dataclasses.replace(cause, id="cause", group="")  # it made no node of this graph
    focus = next(
        (node for node in graph.nodes if node.role not in ("op", "tensor")), graph.nodes[0]
    )
    return Graph((*graph.nodes, added), (*graph.edges, Edge(added.id, focus.id, broken=True)))


def history(series: Series | None) -> tuple[Sample, ...]:
    """The latest passes of a training loop, if there was more than one."""
    points = series.points[-_MAX_SAMPLES:] if series and series.count > 1 else []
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
    offsets = [found for *_, layout in parts if (found := layout.offsets()) is not None]
    if len(offsets) < len(parts) or not all(one.size for one in offsets):
        return None
    uses, counts = zip(*(numpy.unique(one, return_counts=True) for one in offsets), strict=True)
    shared = numpy.intersect1d(uses[0], uses[-1], True) if uses[1:] else uses[0][counts[0] > 1]
    scale, total = math.ceil(size / _MAX_CELLS), 0
    in_both = numpy.intersect1d(uses[0] // scale, uses[-1] // scale) if uses[1:] else ()
    if (
        scale > 1
        and len(in_both) > 8
        and not len(shared)
        and all(one[0] < _MAX_CELLS for one in uses)
    ):
        size, scale, total = _MAX_CELLS, 1, size  # only single elements show how the two interleave
    cells = math.ceil(size / scale)
    length = base.shape[-1] if len(base.shape) > 1 and base.stride[-1] == 1 else 0
    columns = length if scale == 1 and 0 < length <= _MAX_COLUMNS else _MAX_COLUMNS
    if cells / columns > 8:
        columns *= min(_MAX_COLUMNS // columns, math.ceil(cells / columns / 8))

    def runs(positions: numpy.ndarray) -> tuple[tuple[int, int], ...]:
        covered = numpy.zeros(cells + 2, dtype=numpy.int8)
        covered[positions[positions < size] // scale + 1] = 1
        edges = numpy.flatnonzero(numpy.diff(covered)).tolist()
        return tuple(zip(edges[::2], edges[1::2], strict=True))

    regions = tuple(
        Region(role, title, runs(one)) for (role, title, _), one in zip(parts, uses, strict=True)
    )
    return MemoryMap(
        name or "", cells, min(columns, cells), scale, regions, note, runs(shared), length, total
    )
