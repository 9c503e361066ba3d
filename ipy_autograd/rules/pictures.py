"""What a finding's pictures show: the code in a node, the backward graph, and the history."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import math
from collections.abc import Sequence

from ..record.context import RunContext
from ..record.evidence.health import Series
from ..render.expressions import has_more_lines, running_code, shortened
from ..render.words import counted
from ..report import Edge, Graph, Label, Node, Sample, Site
from ..torchapi import graphs, internals

_MAX_NODES = 10
_MAX_UNFOLDED = 24
_MAX_SAMPLES = 60


def code_of(context: RunContext, site: Site) -> str:
    """The user's code at a site, short enough for a node, and with the op that was running."""
    frame = site.user_frame
    code = running_code(frame)
    if has_more_lines(frame):
        with contextlib.suppress(KeyError, RecursionError):  # another run's frame, or a huge sum
            if isinstance(node := context.sources.node_at(frame), (ast.expr, ast.AugAssign)):
                code = ast.unparse(node)
    return shortened(code)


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

    def left_out(node: internals.Node) -> int:
        return len({child for child, _ in node.next_functions if child} - {*keys, *middle})

    nodes = []
    for node, key in keys.items():
        if (leaf := internals.leaf_of(node)) is not None:
            name = context.own_name(leaf) or "leaf"
            nodes.append(Node(key, "tensor", name, str(list(leaf.shape))))
            continue
        site = context.site(context.event_of(node))
        kind, index = (role, label) if node is focus else ("op", None)
        hidden = [("inputs not drawn", str(count))] if (count := left_out(node)) else []
        nodes.append(
            Node(
                key,
                kind,
                graphs.op_name(node) + (" (loss)" if node is path[-1] else ""),
                code_of(context, site) if site else "",
                index,
                details=(("node", node.name()), *hidden),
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
        users = [node for node in keys if left_out(node)]
        nodes.append(Node("others", "folded", f"{counted(others, 'more node')} not drawn"))
        # An arrow to each op of a long unfolded path would take more room than the path itself.
        linked = [node for node in users if node not in unfolded] or users[:1]
        edges += [Edge("others", keys[node]) for node in linked]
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
