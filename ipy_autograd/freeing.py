"""What the steps of a fix call to make room, before they compute a large step again."""

from __future__ import annotations

import sys


def free_failed_graph() -> None:
    """Free the activations that the graph of the last error has saved.

    No variable changes its value, but that graph can no longer be differentiated.
    """
    from .replay import failed_graph

    failed_graph.free(getattr(sys, "last_value", None))


def detach_all(holder: object) -> None:
    """Make every tensor in a container, or one tensor, let go of its graph. The values stay."""
    from .memory.reach import Reach
    from .objects import has_history
    from .record.recorder import current_recorder
    from .torchapi import graphs, internals, saved_values

    if (recorder := current_recorder()) and recorder.ledger.is_replay:
        return  # it could not be undone
    with internals.unobserved():
        (reach := Reach()).add({"holder": holder})
        tensors = [one for own in reach.tensors.values() for one in own if has_history(one)]
        views = [one for one in tensors if internals.base_of(one) is not None]
        saved_values.free(
            graphs.walk(map(graphs.node_of, views))
        )  # a view cannot be detached in place
        for tensor in tensors:
            if internals.base_of(tensor) is None:
                tensor.detach_()
