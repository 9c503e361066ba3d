"""Tells to which block of a model a weight or a node belongs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from ..objects import Name, split_path
from ..torchapi import held, internals
from ..torchapi.internals import Node

BEFORE_WEIGHTS = "before the first layer"
_UP_TO_AN_INDEX = re.compile(r".*?\[\d+\]")


def block_of(path: str, model: str) -> str:
    """The item of the model's outermost list that holds a weight, or else the weight's own module."""
    inside = _UP_TO_AN_INDEX.match(path, len(model))
    return path[: inside.end()] if inside else split_path(path)[0]


class Blocks:
    """A node counts for the block whose weight was used by it, or last before it."""

    def __init__(self, weights: Mapping[str, Sequence[Name]]) -> None:
        self._of_storage = {
            storage.data_ptr(): block_of(name.path, model)
            for model, names in reversed(list(weights.items()))
            for name in reversed(names)
            if (storage := internals.storage_of(internals.local_part(name.value))) is not None
        }

    def of_nodes(self, nodes: Iterable[Node]) -> dict[Node, str]:
        """In the order in which they were made."""
        found, block = {}, BEFORE_WEIGHTS
        for node in sorted(nodes, key=lambda node: internals.sequence_nr(node) or 0):
            leaves = (internals.leaf_of(child) for child, _ in node.next_functions if child)
            used = (
                *(one for one in leaves if one is not None),
                *(t for _, t in held.held_by([node])),
            )
            addresses = (
                s.data_ptr() for one in used if (s := internals.storage_of(one)) is not None
            )
            found[node] = block = next(filter(None, map(self._of_storage.get, addresses)), block)
        return found
