"""`free_failed_graph`, which the steps of a fix call before they compute a large step again."""

from __future__ import annotations

import sys


def free_failed_graph() -> None:
    """Free the activations that the graph of the last error has saved.

    No variable changes its value, but that graph can no longer be differentiated.
    """
    from .replay import failed_graph

    failed_graph.free(getattr(sys, "last_value", None))
