"""The graph that a failed run has left behind, which its traceback and its variables keep alive."""

from __future__ import annotations

from ..code.source import entries, is_torch
from ..objects import Name, has_history, look_up_path, tensors_near, walk
from ..torchapi import graphs, internals, saved_values
from ..torchapi.calls import tensors_in
from ..torchapi.internals import Node
from .frames import frames_of_error, roots_of_failed_pass

WORTH_FREEING = 64 << 20
_MOST_RESULTS = 4
"""A container with more results has collected them over several steps, and may need their graphs."""


def nodes_of(error: BaseException | None, holder: str = "") -> list[Node]:
    """Those of the backward pass that failed, or else of the forward pass. `holder` is the path of a
    variable whose graphs count too."""
    if error is None:
        return []
    with internals.unobserved():
        roots = roots_of_failed_pass(error)
        for frame in () if roots else frames_of_error(error):
            for value in (frame.scope[name] for name in frame.computed):
                own = list(filter(has_history, tensors_near(value)))
                roots += own if frame.is_in_module or len(own) <= _MOST_RESULTS else ()
        if not roots_of_failed_pass(error):  # torch's own frames hold the input of the failed layer
            inner = (entry.tb_frame for entry in entries(error.__traceback__))
            own_frames = (frame for frame in inner if is_torch(frame.f_code.co_filename))
            roots += filter(
                has_history, tensors_in(v for f in own_frames for v in f.f_locals.values())
            )
        for frame in frames_of_error(error) if holder else ():
            start = Name(holder, holder, False, look_up_path(holder, frame.scope))
            roots += filter(has_history, tensors_in(name.value for name in walk([start], {})))
        return list(graphs.walk(map(graphs.node_of, roots)))


def size_of(error: BaseException | None, holder: str = "") -> int:
    """The bytes of the activations that it has saved."""
    with internals.unobserved():
        saved = saved_values.activations(nodes_of(error, holder))
        storages = [tensor.untyped_storage() for _, _, tensor in saved]
        return sum({id(storage): storage.nbytes() for storage in storages}.values())


def free(error: BaseException | None, holder: str = "") -> int:
    """Free those activations. Returns the bytes that no variable holds as well."""
    with internals.unobserved():
        return saved_values.free(nodes_of(error, holder))
