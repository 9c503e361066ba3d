"""Walks over backward graphs, without recursion."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import internals, ops
from .internals import Node

_DEEP = 1000
_STRETCH = 128


def node_of(value: Any) -> Node | None:
    """The node of a tensor or of a gradient edge."""
    try:
        return value.grad_fn if issubclass(type(value), Tensor) else getattr(value, "node", None)
    except RuntimeError:  # a stale view
        return None


def walk(
    roots: Iterable[Node | None],
    limit: int | None = None,
    enters: Callable[[Node], bool] | None = None,
) -> dict[Node, Node | None]:
    """Every node behind the roots, breadth first, each with the node that led to it."""
    reached: dict[Node, Node | None] = {root: None for root in roots if root is not None}
    queue = list(reached)
    for node in queue:
        if limit is not None and len(reached) >= limit:
            break
        for child, _ in node.next_functions:
            if child is not None and child not in reached and (enters is None or enters(child)):
                reached[child] = node
                queue.append(child)
    if len(reached) > _DEEP or enters:  # walks in parts come to see a deep graph too
        _free_iteratively(reached)
    return reached


def leaves_behind(roots: Iterable[object]) -> list[torch.Tensor]:
    """The leaves to which a backward pass from these tensors gives a gradient, in the order of `walk`."""
    return leaves_and_size(roots)[0]


def leaves_and_size(roots: Iterable[object]) -> tuple[list[torch.Tensor], int]:
    """Those leaves, and how many nodes the graph has.

    The watch may call this after every pass. For a small graph, `walk` takes a third longer.
    """
    queue: list[Any] = []
    reached: set[object] = {None}
    for root in roots:
        if (node := node_of(root)) not in reached:
            reached.add(node)
            queue.append(node)
    accumulator, leaves = internals.ACCUMULATOR, []
    for node in queue:
        for child, _ in node.next_functions:
            if child not in reached:
                reached.add(child)
                if type(child) is accumulator:
                    leaves.append(child.variable)  # type: ignore[attr-defined]
                else:
                    queue.append(child)
    if len(queue) > _DEEP:
        _free_iteratively(queue)
    return leaves, len(reached) - 1


class _DeferredChildren:
    """Holds some of a node's children a little longer, and hands them to one loop to be freed."""

    _waiting: ClassVar[list[Node]] = []
    _freeing = False

    def __init__(self, children: list[Node]) -> None:
        self.children = children

    def __del__(self) -> None:
        relay = type(self)
        relay._waiting.append(vars(self).pop("children"))
        if not relay._freeing:
            relay._freeing = True
            try:
                while relay._waiting:
                    relay._waiting.pop()
            finally:
                relay._freeing = False
                relay._waiting.clear()  # after an interrupt


def _free_iteratively(nodes: Iterable[Node]) -> None:
    """Torch 2.13 frees nodes recursively once Python has seen them, and a deep graph then crashes
    the process. So every edge between two stretches of nodes gets a relay."""
    for node in nodes:
        stretch = (internals.sequence_nr(node) or 0) // _STRETCH
        children = [
            child
            for child, _ in node.next_functions
            if child is not None
            and (number := internals.sequence_nr(child))
            and number // _STRETCH != stretch
        ]
        if children and "ipy_autograd.relay" not in node.metadata:
            node.metadata["ipy_autograd.relay"] = _DeferredChildren(children)


def path_to_root(graph: dict[Node, Node | None], node: Node | None) -> list[Node]:
    path = []
    while node is not None:
        path.append(node)
        node = graph.get(node)
    return path


def nodes_for(graph: Iterable[Node], inputs: Iterable[object]) -> list[Node]:
    """The nodes of a graph that receive the gradients of `inputs`."""
    inputs = list(inputs)
    nodes = {node_of(value) for value in inputs}
    leaves = {internals.identity(value) for value in inputs if internals.is_tensor(value)}
    return [
        node
        for node in graph
        if node in nodes
        or ((leaf := internals.leaf_of(node)) is not None and internals.identity(leaf) in leaves)
    ]


def leading_to(graph: Iterable[Node], goals: Iterable[Node]) -> set[Node]:
    """The nodes from which a gradient flows into one of the goals."""
    parents: dict[Node | None, list[Node]] = {}
    for node in graph:
        for child, _ in node.next_functions:
            parents.setdefault(child, []).append(node)
    found: set[Node] = set()
    queue = list(goals)
    for node in queue:
        for parent in parents.get(node, ()):
            if parent not in found:
                found.add(parent)
                queue.append(parent)
    return found


def is_read(node: Node, slot: str, wanted: Collection[Node]) -> bool:
    """Whether a saved tensor enters a gradient that flows on to a node in `wanted`."""
    if slot.startswith("running_"):
        return not internals.trains(node)
    edges = ops.READ_FOR.get(node.name(), {}).get(slot)
    return edges is None or any(node.next_functions[index][0] in wanted for index in edges)


def op_name(node: Node) -> str:
    """`native_batch_norm` for `NativeBatchNormBackward0`; a custom Function keeps its own name."""
    if function := internals.custom_function(node):
        return function.__name__
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def is_linear(node: Node) -> bool:
    """Whether it only adds its inputs up, or scales one by a constant."""
    name, (first, *others) = op_name(node), [c for c, _ in node.next_functions] or [None]
    if name == "mul":
        return first is None or not any(others)
    return name in ops.SUMS or (name in ops.LINEAR and not any(others))


def constant_factor(node: Node | None) -> float:
    """If a node multiplies by one number that lies on the host, that number; else 1."""
    if node is not None and op_name(node) == "mul" and is_linear(node):
        for saved in internals.saved_by(node, False):
            if (factor := saved.tensor) is not None and factor.is_cpu and factor.numel() == 1:
                return abs(factor.item())
    return 1.0
