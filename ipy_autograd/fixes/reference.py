"""What the code means as written, computed without any edit to it.

Every write takes effect, an op reads its operands before it writes, and backward sees each tensor
as it was when saved. Torch's refusals are lifted one by one to get there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..evidence import internals
from ..evidence.calls import METADATA_WRITES, describe, targets_of, tensors_in
from ..evidence.layout import Layout
from ..evidence.recorder import current_recorder
from ..patches import Patches

MEANINGFUL = (
    "modified-after-save",
    "forbidden-view-write",
    "leaf-write",
    "memory-overlap",
    "inference-tensor",
    "backward-twice",
    "silent-write",
)
"""The kinds of fault whose code has a meaning as written. A cut path, say, has none."""


class _AsWritten(TorchFunctionMode):
    def __init__(self, situation: str) -> None:
        super().__init__()
        self.situation = situation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = describe(func)
        if call.passive or call.special:
            return func(*args, **kwargs)
        with internals.unobserved():
            targets = [] if call.name in METADATA_WRITES else targets_of(call, args, kwargs)
        writes = bool(targets and args) and targets[0] is args[0]
        if self.situation in ("multi-output", "no-grad", "inference") and torch.is_grad_enabled():
            args = tuple(_ordinary(a, writes and index == 0) for index, a in enumerate(args))
        if writes:
            return _write(func, args, kwargs)
        result = func(*args, **kwargs)
        if self.situation == "self" and call.name in ("expand", "expand_as", "unfold", "broadcast_to"):
            return result.clone()  # each index can take a value of its own
        return result


def _ordinary(value: Any, is_written: bool) -> Any:
    """For a view that torch restricts, an ordinary view of the same elements."""
    if type(value) in (list, tuple):
        return type(value)(_ordinary(item, False) for item in value)
    with internals.unobserved():
        restriction = internals.restriction(value) if internals.is_tensor(value) else ""
        follows_base = restriction == "MULTI_OUTPUT_NODE" or is_written
        if not restriction or not (follows_base or internals.is_stale_view(value)):
            return value
        base, layout = _base(value), Layout.of(value)
    return base.as_strided(tuple(layout.shape), tuple(layout.stride), layout.offset)


def _write(func: Any, args: Any, kwargs: Any) -> Any:
    target, operands = args[0], args[1:]
    with internals.unobserved():
        memory, leaf = internals.storage_of(target), _base(target)
        overlaps = [internals.is_tensor(a) and internals.storage_of(a) is memory for a in operands]
        on_leaf = torch.is_grad_enabled() and leaf.requires_grad and internals.grad_fn(leaf) is None
        learns = on_leaf and (isinstance(leaf, torch.nn.Parameter) or leaf.grad is not None)
        is_update = learns and not any(internals.grad_fn(t) for t in tensors_in(operands))
    operands = [a.clone() if shared else a for a, shared in zip(operands, overlaps, strict=True)]
    if on_leaf and not is_update:
        return _write_to_copy(func, target, operands, kwargs)
    with torch.no_grad() if is_update else contextlib.nullcontext():
        return func(target, *operands, **kwargs)


def _write_to_copy(func: Any, target: torch.Tensor, operands: Any, kwargs: Any) -> Any:
    """The variable takes the new value, and the leaf keeps its place in the graph."""
    with internals.unobserved():
        leaf, layout, recorder = _base(target), Layout.of(target), current_recorder()
        memory = recorder and recorder.ledger.find(leaf)
    copy = leaf.clone()
    place = tuple(layout.shape), tuple(layout.stride), layout.offset
    result = func(copy if target is leaf else copy.as_strided(*place), *operands, **kwargs)
    if target is leaf and result is not None:
        return result
    if not (memory and memory.born):
        raise RuntimeError("an older leaf cannot be given a history")  # no rollback would undo it
    if target is not leaf:
        internals.swap(target, copy.as_strided(*place))
    internals.swap(leaf, copy)
    return None if result is None else target


def _base(tensor: torch.Tensor) -> torch.Tensor:
    base = internals.base_of(tensor)
    return tensor if base is None else base


def _own_memory(original: Any, *args: Any, **kwargs: Any) -> Any:
    """What a custom Function or a backward hook returns is a tensor of its own, with its backward."""
    result = original(*args, **kwargs)

    def own(value: Any) -> Any:
        with internals.unobserved():
            is_view = internals.is_tensor(value) and internals.restriction(value)
        return value.clone() if is_view else value

    return tuple(map(own, result)) if isinstance(result, tuple) else own(result)


@contextlib.contextmanager
def as_written(kind: str, situation: str) -> Iterator[None]:
    def keep_graph(engine: Any, roots: Any, gradients: Any, retain: bool, *args: Any, **kwargs: Any) -> Any:
        return engine(roots, gradients, True, *args, **kwargs)

    def no_grad_instead(original: Any, mode: Any, *exit_args: Any) -> None:
        if exit_args:
            torch.set_grad_enabled(mode.was_enabled)
        else:
            mode.was_enabled = torch.is_grad_enabled()
            torch.set_grad_enabled(mode.was_enabled and not mode.mode)

    with Patches() as patches:
        patches.wrap(*internals.ENGINE, keep_graph, lambda: kind == "backward-twice")
        for name in ("__enter__", "__exit__"):
            patches.wrap(torch.inference_mode, name, no_grad_instead, lambda: True)
        for name in ("setup_input_hook", "setup_output_hook"):
            patches.wrap(torch.utils.hooks.BackwardHook, name, _own_memory, lambda: True)
        if situation == "custom-function":
            apply = vars(torch.autograd.Function)["apply"].__func__
            own = classmethod(lambda *args, **kwargs: _own_memory(apply, *args, **kwargs))
            patches.set(torch.autograd.Function, "apply", own)
        patches.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy, _copy))
        mode = _AsWritten(situation)
        internals.push_mode(mode)
        patches.callback(internals.remove_mode, mode)
        yield


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """On the way out too: a custom backward may write to what it is given."""
    with internals.unobserved():
        return tensor.detach().clone()
