"""The graph that a failed run has left behind, which its traceback and its variables keep alive."""

from __future__ import annotations

from ..objects import has_history, tensors_near
from ..torchapi import graphs, internals, saved_values
from ..torchapi.internals import Node
from .frames import frames_of_error, roots_of_failed_pass

WORTH_FREEING = 64 << 20


def nodes_of(error: BaseException | None) -> list[Node]:
    """Those of the backward pass that failed, or else of the forward pass."""
    if error is None:
        return []
    with internals.unobserved():
        roots = roots_of_failed_pass(error)
        for frame in () if roots else frames_of_error(error):
            values = (frame.scope[name] for name in frame.computed)
            roots += filter(has_history, (t for value in values for t in tensors_near(value)))
        return list(graphs.walk(map(graphs.node_of, roots)))


def size_of(error: BaseException | None) -> int:
    """The bytes of the activations that it has saved."""
    with internals.unobserved():
        saved = saved_values.activations(nodes_of(error))
        storages = [tensor.untyped_storage() for _, _, tensor in saved]
        return sum({id(storage): storage.nbytes() for storage in storages}.values())


def free(error: BaseException | None) -> int:
    """Free those activations. Returns the bytes that no variable holds as well."""
    with internals.unobserved():
        return saved_values.free(nodes_of(error))
