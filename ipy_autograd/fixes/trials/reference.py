"""What the code means as written, computed without any edit to it.

Every write takes effect, an op reads its operands before it writes, and backward sees each tensor
as it was when saved. Torch's refusals are lifted one by one to get there.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...patches import Function, Patches
from ...record.observer import BackwardPass
from ...replay.changes import TrialObserver
from ...torchapi import internals, ops, patch_points
from ...torchapi.calls import Args, Kwargs, describe, targets_of, tensors_in
from ...torchapi.layout import Layout


@dataclass(frozen=True)
class Meaning:
    """Which further refusals to lift for a kind of fault; for views, in which of its situations."""

    keep_graph: bool = False
    ordinary_views: tuple[str, ...] = ()
    spread_overlaps: tuple[str, ...] = ()
    own_outputs: tuple[str, ...] = ()


class _Kept:
    """A tensor that a node has saved. It is copied only before its memory is written."""

    __slots__ = ("tensor", "version", "__weakref__")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = tensor.detach(), internals.version(tensor)


class _AsWritten(TorchFunctionMode):
    """Carries out the writes that torch would refuse."""

    def __init__(self, meaning: Meaning, situation: str) -> None:
        super().__init__()
        self.ordinary_views = situation in meaning.ordinary_views
        self.spread_overlaps = situation in meaning.spread_overlaps
        self._written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each leaf that was written in the graph, with the copy that took the write."""
        self._kept: dict[int, list[weakref.ref[_Kept]]] = collections.defaultdict(list)
        """By the id of their storage."""
        self._describe = functools.cache(describe)

    def pack(self, tensor: torch.Tensor) -> _Kept:
        with internals.unobserved():
            kept = _Kept(tensor)
        self._note(kept)
        return kept

    def _note(self, kept: _Kept) -> None:
        with internals.unobserved():
            self._kept[id(internals.storage_of(kept.tensor))].append(weakref.ref(kept))

    def unpack(self, kept: _Kept) -> torch.Tensor:
        with internals.unobserved():
            if internals.version(kept.tensor) != kept.version:
                raise ValueError("a saved tensor was written unseen")
        return kept.tensor

    def _copy_what_is_saved(self, targets: list[torch.Tensor]) -> None:
        for target in targets:
            for reference in self._kept.pop(id(internals.storage_of(target)), ()):
                if (kept := reference()) is not None:
                    kept.tensor = kept.tensor.clone()
                    kept.version = internals.version(kept.tensor)
                    self._note(kept)  # a custom backward may write to what it is given

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        call = self._describe(func) if isinstance(func, Hashable) else describe(func)
        if call.passive or call.special:
            return func(*args, **kwargs)
        with internals.unobserved():
            targets = targets_of(call, args, kwargs)
            self._copy_what_is_saved(targets)
        writes = bool(targets and args) and targets[0] is args[0]
        writes &= call.name not in ops.METADATA_WRITES
        if self.ordinary_views and torch.is_grad_enabled():
            args = tuple(_ordinary(a, writes and index == 0) for index, a in enumerate(args))
        args = tuple(map(self._latest, args)) if self._written else args
        if writes:
            return self._write(func, args[0], args[1:], kwargs)
        result = func(*args, **kwargs)
        return _spread(result) if self.spread_overlaps else result

    def _latest(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._latest, value))
        with internals.unobserved():
            leaf = _base(value) if internals.is_tensor(value) else None
        if leaf is None or id(leaf) not in self._written:
            return value
        copy = self._written[id(leaf)][1]
        return copy if value is leaf else _like(value, copy)

    def _write(self, func: Function, target: torch.Tensor, operands: Any, kwargs: Kwargs) -> object:
        with internals.unobserved():
            memory, leaf = internals.storage_of(target), _base(target)
            shared = [
                internals.is_tensor(a) and internals.storage_of(a) is memory for a in operands
            ]
            on_leaf = torch.is_grad_enabled() and leaf.requires_grad and not internals.grad_fn(leaf)
            learns = on_leaf and (isinstance(leaf, torch.nn.Parameter) or leaf.grad is not None)
            is_update = learns and not any(internals.grad_fn(t) for t in tensors_in(operands))
        operands = [a.clone() if copy else a for a, copy in zip(operands, shared, strict=True)]
        if on_leaf and not is_update:  # later ops see the write, and the leaf keeps its gradient
            self._written[id(leaf)] = leaf, leaf.clone()
            target = self._latest(target)
        with torch.no_grad() if is_update else contextlib.nullcontext():
            return func(target, *operands, **kwargs)


def _spread(result: Any) -> object:
    """Give each index of a view that overlaps itself a value of its own."""
    if type(result) in (list, tuple):
        return type(result)(map(_spread, result))
    with internals.unobserved():
        is_view = internals.is_tensor(result) and internals.base_of(result) is not None
        overlaps = is_view and Layout.of(result).overlaps_itself()
    return result.clone() if overlaps else result


def _like(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    with internals.unobserved():
        layout = Layout.of(view)
    return base.as_strided(tuple(layout.shape), tuple(layout.stride), layout.offset)


def _ordinary(value: Any, is_written: bool) -> object:
    """For a view that torch restricts, an ordinary view of the same elements."""
    if type(value) in (list, tuple):
        return type(value)(_ordinary(item, False) for item in value)
    with internals.unobserved():
        restriction = internals.restriction(value) if internals.is_tensor(value) else ""
        follows_base = restriction == "MULTI_OUTPUT_NODE" or is_written
        if not restriction or not (follows_base or internals.is_stale_view(value)):
            return value
        base = _base(value)
    return _like(value, base)


def _base(tensor: torch.Tensor) -> torch.Tensor:
    base = internals.base_of(tensor)
    return tensor if base is None else base


def _own_memory(original: Function, *args: object, **kwargs: object) -> object:
    """What a custom Function or a backward hook returns is a tensor of its own, with its backward."""
    result = original(*args, **kwargs)

    def own(value: Any) -> object:
        with internals.unobserved():
            is_view = internals.is_tensor(value) and internals.restriction(value)
        return value.clone() if is_view else value

    return tuple(map(own, result)) if isinstance(result, tuple) else own(result)


class KeepGraph(TrialObserver):
    """Lets every backward pass leave its graph for the next one."""

    def __init__(self) -> None:
        """This observer needs nothing from the recorder."""

    def before_backward(self, backward: BackwardPass) -> None:
        backward.keep_graph = True


@contextlib.contextmanager
def as_written(meaning: Meaning, situation: str) -> Iterator[None]:
    def no_grad_instead(original: Function, mode: Any, *exit_args: object) -> None:
        if exit_args:
            torch.set_grad_enabled(mode.was_enabled)
        else:
            mode.was_enabled = torch.is_grad_enabled()
            torch.set_grad_enabled(mode.was_enabled and not mode.mode)

    with Patches() as patches:
        for point in (patch_points.ENTER_INFERENCE, patch_points.EXIT_INFERENCE):
            patches.wrap(*point, no_grad_instead, lambda: True)
        for point in patch_points.BACKWARD_HOOK_SETUPS:
            patches.wrap(*point, _own_memory, lambda: True)
        if situation in meaning.own_outputs:
            apply = vars(torch.autograd.Function)["apply"]  # in Python or, from torch 2.14, in C

            def own(kind: type, *args: object, **kwargs: object) -> object:
                return _own_memory(apply.__get__(None, kind), *args, **kwargs)

            patches.set(*patch_points.CUSTOM_FORWARD, classmethod(own))
        mode = _AsWritten(meaning, situation)
        patches.enter_context(torch.autograd.graph.saved_tensors_hooks(mode.pack, mode.unpack))
        patches.wrap(*patch_points.PUSH_SAVED_HOOKS, _pushing_copies, lambda: True)
        internals.push_mode(mode)
        patches.callback(internals.remove_mode, mode)
        patches.wrap(*patch_points.ENGINE, functools.partial(_in_mode, mode), lambda: True)
        yield


def _in_mode(mode: _AsWritten, engine: Function, *args: object, **kwargs: object) -> object:
    """Torch takes a mode off the stack for a backward pass, in which a checkpoint runs its code again."""
    if mode in internals.modes():
        return engine(*args, **kwargs)
    internals.push_mode(mode)
    try:
        return engine(*args, **kwargs)
    finally:
        internals.remove_mode(mode)


def _pushing_copies(push: Function, pack: Function, unpack: Function) -> None:
    """Checkpointing puts its own hooks in place of ours, so those must be handed copies too."""

    @functools.wraps(pack)
    def pack_a_copy(tensor: torch.Tensor) -> object:
        with internals.unobserved():
            copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return pack(copy)

    push(pack_a_copy, unpack)
