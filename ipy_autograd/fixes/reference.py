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
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = describe(func)
        if call.passive:
            return func(*args, **kwargs)
        with internals.unobserved():
            inputs = list(tensors_in((*args, *kwargs.values())))
            for tensor in inputs:
                _free(tensor)
            targets = [] if call.name in METADATA_WRITES else targets_of(call, args, kwargs)
            writes_first = bool(targets and args) and targets[0] is args[0]
            memory = internals.storage_of(args[0]) if writes_first else None
            overlapping = [t for t in inputs[1:] if memory is not None and internals.storage_of(t) is memory]
            on_leaf = writes_first and torch.is_grad_enabled() and _is_on_leaf(args[0])
            is_update = on_leaf and not any(t.requires_grad and t is not args[0] for t in inputs)
            is_update = is_update and (isinstance(_base(args[0]), torch.nn.Parameter) or _base(args[0]).grad is not None)
        if overlapping:
            args = (args[0], *(a.clone() if any(a is t for t in overlapping) else a for a in args[1:]))
        if is_update:
            with torch.no_grad():
                return func(*args, **kwargs)
        if on_leaf:
            return self._write_to_copy(func, args, kwargs)
        return func(*args, **kwargs)

    def _write_to_copy(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The variable takes the new value, and the leaf keeps its place in the graph."""
        target, leaf = args[0], _base(args[0])
        with internals.unobserved():
            layout = Layout.of(target)
        copy = leaf.clone()
        place = tuple(layout.shape), tuple(layout.stride), layout.offset
        result = func(copy if target is leaf else copy.as_strided(*place), *args[1:], **kwargs)
        if target is leaf and result is not None:
            return result
        if target is not leaf:
            internals.swap(target, copy.as_strided(*place))
        internals.swap(leaf, copy)
        return None if result is None else target


def _base(tensor: torch.Tensor) -> torch.Tensor:
    base = internals.base_of(tensor)
    return tensor if base is None else base


def _is_on_leaf(tensor: torch.Tensor) -> bool:
    return _base(tensor).requires_grad and internals.grad_fn(_base(tensor)) is None


def _free(tensor: torch.Tensor) -> None:
    """Let a view be written like any other, and follow its base."""
    if internals.restriction(tensor):
        internals.lift_restriction(tensor)


def _own_memory(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """A custom Function's outputs are tensors of their own, with its backward."""
    result = original(function, *args, **kwargs)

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
        if situation in ("custom-function", "backward-hook"):
            apply = vars(torch.autograd.Function)["apply"].__func__
            own = classmethod(lambda *args, **kwargs: _own_memory(apply, *args, **kwargs))
            patches.set(torch.autograd.Function, "apply", own)
        patches.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy, _copy))
        mode = _AsWritten()
        internals.push_mode(mode)
        patches.callback(internals.remove_mode, mode)
        yield


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """On the way out too: a custom backward may write to what it is given."""
    with internals.unobserved():
        return tensor.detach().clone()
