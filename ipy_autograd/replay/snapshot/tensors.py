"""Tensors that are older than the replay: their values, versions, gradients and histories.

Values are copied just before their first write. A history cannot be restored once a write has
rebased it, so for the length of the replay each old tensor's Python object stands for a fresh
alias of its memory. An alias of a computed tensor requires grad but leads nowhere, so the replay
neither frees an old graph nor trips over one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...patches import Function
from ...record.observer import BackwardPass, Observer, Op
from ...torchapi import internals, ops
from ...torchapi.calls import Args, Call, Kwargs, tensors_in
from ...torchapi.internals import Node
from ...torchapi.layout import Layout, bytes_of
from ..devices import synchronize
from ..watchdog import Watchdog
from .budget import MemoryBudget
from .standins import MAY_HAVE_EFFECTS
from .undo import UndoLog

_CHUNK = 16 << 20
"""Values are compared, and written back, this many bytes at a time."""


class _Detached(torch.autograd.Function):
    """An alias that requires grad, and leads nowhere."""

    @staticmethod
    def forward(
        ctx: torch.autograd.function.FunctionCtx, anchor: torch.Tensor, boxed: list[torch.Tensor]
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return boxed[0].detach()

    @staticmethod
    def backward(
        ctx: torch.autograd.function.FunctionCtx, gradient: torch.Tensor
    ) -> tuple[None, None]:
        return None, None


def is_alias_node(node: Node) -> bool:
    """Whether a node stands in for the history of an older tensor."""
    return internals.custom_function(node) is _Detached


class TensorState(Observer):
    """Protects each older tensor just before the replay changes it."""

    def attach(
        self, watchdog: Watchdog, budget: MemoryBudget, undo: UndoLog, max_passes: int | None
    ) -> None:
        self.watchdog, self.budget = watchdog, budget
        self.older: list[torch.Tensor] = []
        """Each older tensor in reach that has a storage, without its history."""
        self.has_opaque = False
        """A sparse or wrapper tensor is in reach, whose memory cannot be read."""
        self._protected = 0
        """How many of those `protect_all` has copied."""
        self.max_passes = max_passes
        self._alias_nodes: set[Node | None] = set()
        self._version_undo = undo.branch()
        self._undo = undo.branch()
        self._value_undo = undo.branch()
        self._old_storages: dict[int, object] = {}
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.Tensor]] = {}
        self._versions: dict[int, torch.Tensor] = {}
        self._reassigned: set[int] = set()
        """The tensors whose `.data` was set: later writes increment their version, but go to other memory."""
        self._noted: dict[int, torch.Tensor] = {}
        self._aliases: dict[int, torch.Tensor] = {}
        """By the identity of each old tensor that has an alias, the object that now is the alias."""
        self._aliased_leaves: set[int] = set()
        self._rebasable: set[int] = set()
        self._fresh_gradients: list[torch.Tensor] = []
        self._new_without_storage: dict[int, torch.Tensor] = {}

    def begin(self) -> None:
        self._anchor = torch.zeros((), requires_grad=True, device="cpu")

    def _is_old(self, node: Node) -> bool:
        """Not by its number, since each thread counts its own nodes."""
        return self.ledger.timeline.event_of(node) is None and node not in self._alias_nodes

    def guard(self, tensors: list[torch.Tensor]) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            for index, tensor in enumerate(tensors):
                if not index % 256:
                    self.watchdog.check()
                self._guard(tensor)
        for device in {tensor.device for tensor in tensors}:
            synchronize(device)  # the failed run may have left work on a side stream

    def _guard(self, tensor: torch.Tensor) -> None:
        if internals.is_lazy(tensor):
            return self._note(tensor)
        if (storage := internals.storage_of(tensor)) is not None:
            self._old_storages[id(storage)] = storage
            self.older.append(tensor.detach())
            self._note_version(tensor)
        elif tensor.layout is not torch.strided or type(tensor) not in internals.PLAIN_TENSORS:
            self.has_opaque = True
        if not self._alias(tensor):
            self._note(tensor)
        return None

    def protect_all(self) -> None:
        """Copy every older tensor, because code is about to run whose writes the recorder misses."""
        with self.watchdog.released():
            for tensor in self.older[self._protected :]:
                self._copy(tensor.untyped_storage(), tensor)
            self._protected = len(self.older)

    def synchronize(self) -> None:
        """Wait for the devices that hold older tensors."""
        copied = (storage.device for storage, _ in self._copies.values())
        for device in {*copied, *(tensor.device for tensor in self.older)}:
            synchronize(device)

    def write_to_storage(
        self, original: Function, storage: torch.UntypedStorage, *args: object, **kwargs: object
    ) -> object:
        """Stands in for the methods of a storage that write to it, which no function mode sees."""
        with internals.unobserved():
            record = self.ledger.storages.get(id(storage))
            if storage.nbytes() and not (record and record.born):
                self.protect(bytes_of(storage))
        return original(storage, *args, **kwargs)

    def before_node_hook(self, node: Node) -> None:
        """A hook cannot be taken off a node without its handle, which only the caller gets."""
        if internals.is_saved_tensor(node) or self._is_old(node):
            self.watchdog.refuse("add a hook to a graph that outlives it")

    def _alias(self, tensor: torch.Tensor) -> bool:
        """Make an old tensor's object stand for an alias. Returns whether it now does."""
        if internals.identity(tensor) in self._rebasable:
            return True
        if internals.storage_of(tensor) is None or tensor.is_inference() or tensor.is_quantized:
            return False
        base = internals.base_of(tensor)
        if base is None:
            if tensor.requires_grad and tensor.grad_fn is None:
                return False  # torch itself refuses to rebase a leaf
            tracked = tensor.requires_grad
            alias = _Detached.apply(self._anchor, [tensor]) if tracked else tensor.detach()
        else:
            plain = base.dtype == tensor.dtype and not (tensor.is_conj() or tensor.is_neg())
            if (
                internals.restriction(tensor)
                or not plain
                or tensor.requires_grad != base.requires_grad
            ):
                return False  # torch refuses to rebase these too, or `before_change` does
            if internals.identity(base) not in self._aliases:
                self._alias(base)
            base = self._aliases.get(internals.identity(base), base)
            layout = Layout.of(tensor)
            alias = base.as_strided(tuple(layout.shape), tuple(layout.stride), layout.offset)
        key, gradient = internals.identity(tensor), None if tensor.requires_grad else tensor.grad
        try:
            internals.swap(tensor, alias)
        except RuntimeError:  # something refers to it weakly, as `retain_grad` does
            return False
        self._aliases[key] = tensor
        self._alias_nodes.add(internals.grad_fn(tensor))
        self._rebasable.add(internals.identity(tensor))
        self._undo.add(what := _describe(tensor), self._swap_back, tensor, alias)
        self._note_hooks(tensor, what)
        if gradient is not None:  # a frozen parameter keeps the gradient that it had
            tensor.grad = gradient
        return True

    def alias_leaf(self, leaf: torch.Tensor) -> bool:
        """Make an older leaf's object stand for an alias, which has a node of its own."""
        if not self.is_older(internals.storage_of(leaf)) or id(leaf) in self._aliased_leaves:
            return internals.storage_of(leaf) is not None
        alias, gradient = leaf.detach().requires_grad_(), leaf.grad
        hooks = {slot: getattr(leaf, slot, None) for slot in internals.HOOK_SLOTS}
        try:
            internals.swap(leaf, alias)
        except RuntimeError:
            return False
        self._aliased_leaves.add(id(leaf))
        self._undo.add(_describe(leaf), self._swap_back, leaf, alias)
        leaf.grad = gradient
        for slot, table in hooks.items():
            if table:
                setattr(leaf, slot, table)
        return True

    def _swap_back(self, tensor: torch.Tensor, original: torch.Tensor) -> None:
        try:
            internals.swap(tensor, original)
        except RuntimeError:
            torch.clear_autocast_cache()  # the other holder of weak references, after `retain_grad`
            try:
                internals.swap(tensor, original)
            except RuntimeError:
                self._undo.fail(f"{_describe(tensor)} kept its values but lost its history")

    def retain_grad(self, original: Function, tensor: torch.Tensor) -> None:
        """Torch's own would refer weakly to an alias, which could then never be swapped back."""
        with internals.unobserved():
            if internals.identity(tensor) not in self._rebasable or tensor.is_leaf:
                return original(tensor)
            key, total = internals.identity(tensor), torch.zeros_like(tensor)

            def keep(gradient: torch.Tensor | None) -> None:
                if gradient is not None and internals.identity(tensor) == key:
                    tensor.grad = total.add_(gradient.detach())

            tensor.register_hook(keep)
        return None

    def _note(self, tensor: torch.Tensor) -> None:
        """Remember what a tensor without an alias has besides its values."""
        if (
            internals.identity(tensor) in self._noted
            or internals.identity(tensor) in self._rebasable
        ):
            return
        self._noted[internals.identity(tensor)] = tensor
        self._note_hooks(tensor, what := _describe(tensor))
        if internals.base_of(tensor) is not None and internals.base_of(tensor).requires_grad:  # type: ignore[union-attr]
            return  # asking a view for its node can rebuild it
        if tensor.is_leaf or tensor.retains_grad:
            self._undo.add(what, _set_gradient, tensor, tensor.grad)
        if tensor.is_leaf and not tensor.is_inference():
            self._undo.add(what, _set_leaf, tensor, tensor.data, tensor.requires_grad)

    def _note_hooks(self, tensor: torch.Tensor, what: str) -> None:
        for slot in internals.HOOK_SLOTS:
            hooks = getattr(tensor, slot, None)
            self._undo.add(what, _set_hooks, tensor, slot, hooks, dict(hooks or {}))

    def _note_version(self, tensor: torch.Tensor) -> None:
        version = internals.version(tensor)
        if version is not None and internals.identity(tensor) not in self._versions:
            self._versions[internals.identity(tensor)] = tensor
            what = f"the version of {_describe(tensor)}"
            self._version_undo.add(
                what, self._restore_version, tensor.detach(), version, internals.identity(tensor)
            )

    def _copy(self, storage: torch.UntypedStorage, tensor: torch.Tensor) -> None:
        if id(storage) not in self._copies:
            what = f"the values of {_describe(tensor)}"
            self._copies[id(storage)] = storage, self.budget.copy(storage)
            self._value_undo.add(what, _restore_values, *self._copies[id(storage)])

    def changed_storages(self) -> Iterator[int]:
        """The ids of the older storages that hold other values than they did."""
        self.synchronize()
        for key, (storage, copy) in self._copies.items():
            pairs = zip(bytes_of(storage).split(_CHUNK), copy.split(_CHUNK), strict=False)
            is_same = (torch.equal(now, then.to(now.device)) for now, then in pairs)
            if storage.nbytes() != len(copy) or not all(is_same):
                yield key

    def is_older(self, storage: torch.UntypedStorage | None) -> bool:
        return id(storage) in self._old_storages

    def _is_new(self, tensor: torch.Tensor) -> bool:
        memory = self.ledger.find(tensor)
        return (
            bool(memory and memory.born) and id(tensor.untyped_storage()) not in self._old_storages
        )

    def protect(self, tensor: torch.Tensor) -> None:
        """Call before a tensor's values change."""
        tensor = internals.local_part(internals.unwrapped(tensor))
        storage = internals.storage_of(tensor)
        if storage is None:
            is_new = internals.identity(tensor) in self._new_without_storage
            if not (is_new or tensor.is_meta or internals.is_lazy(tensor)) and tensor.numel():
                self.watchdog.refuse(f"write to a {tensor.layout} {type(tensor).__name__}")
        elif not self._is_new(tensor):
            if getattr(storage, "filename", None):
                self.watchdog.refuse("write to a tensor that is mapped to a file")
            with internals.outside_transforms():
                self._copy(storage, tensor)
                self._note_version(tensor)

    def after_op(self, op: Op) -> None:
        """Note the sparse and wrapper tensors that share no memory with an older tensor."""
        for output in op.outputs:
            if not internals.is_dense(output) and not op.wrote:
                is_alias = op.call.name in ops.MAY_ALIAS or internals.base_of(output) is not None
                if not is_alias or all(map(self._is_made_here, op.inputs)):
                    self._new_without_storage[internals.identity(output)] = output

    def _is_made_here(self, tensor: torch.Tensor) -> bool:
        return internals.identity(tensor) in self._new_without_storage or self._is_new(tensor)

    def before_call(self, func: Function, args: Args, kwargs: Kwargs) -> None:
        self.watchdog.check()
        if func is torch.from_file:
            self.watchdog.refuse("map a file into memory")
        namespace, _, name = internals.acts_on_the_world(func).partition("::")
        if name and namespace not in self.watchdog.allowed:
            self.watchdog.refuse(
                f"call `torch.ops.{namespace}.{name}`", MAY_HAVE_EFFECTS, namespace
            )

    def before_change(self, call: Call, targets: list[torch.Tensor], args: Args) -> None:
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))
        for tensor in targets:
            if call.name not in ops.METADATA_WRITES or call.name.startswith("resize"):
                self.protect(tensor)
            if self._is_new(tensor) or internals.storage_of(tensor) is None:
                continue
            if call.name == "share_memory_" and not tensor.is_shared():
                self.watchdog.refuse("move a tensor to shared memory")
            if call.name == "data=":
                self._reassigned.add(internals.identity(tensor))
            if call.name in ops.METADATA_WRITES:
                self._note_version(tensor)
                self._note(tensor)
            if call.name == "detach_" or (tracked and not call.name.endswith("=")):
                self._before_rebase(tensor, call.name)

    def _before_rebase(self, tensor: torch.Tensor, op: str) -> None:
        base = internals.base_of(tensor)
        owner = tensor if base is None else base
        if internals.identity(owner) in self._rebasable or internals.restriction(tensor):
            return
        if owner.is_inference() or op == "requires_grad_":
            return
        node = internals.grad_fn(owner)
        if node is None and owner.requires_grad:
            return
        if node is not None and not self._is_old(node):
            return
        unreached = id(owner.untyped_storage()) not in self._old_storages
        if (
            unreached
            and node is None
            and (record := self.ledger.find_record(owner))
            and record.event
        ):
            return  # made in the replay, on memory from numpy
        if base is not None or not self._alias(tensor):
            self.watchdog.refuse("rewrite the history of an older tensor")

    def before_backward(self, backward: BackwardPass) -> None:
        self.watchdog.check()
        if self.max_passes is not None and self.ledger.timeline.passes > self.max_passes:
            self.watchdog.abort("it ran on without failing", "passes")
        old = False
        for node in backward.graph:
            if (leaf := internals.leaf_of(node)) is None:
                old |= self._is_old(node)
                continue
            if not self._is_new(leaf):
                self._note(leaf)
            if leaf.grad is None:
                self._fresh_gradients.append(leaf)
            elif internals.storage_of(leaf.grad) is None:
                leaf.grad = leaf.grad.clone()
                self._fresh_gradients.append(leaf)
            else:
                self.protect(leaf.grad)
        if old:  # reached through a tensor that has no alias
            for tensor in self._noted.values():
                if tensor.retains_grad and tensor.grad is not None:
                    self.protect(tensor.grad)
        backward.keep_graph = old

    def after_backward(self, backward: BackwardPass) -> None:
        while self._fresh_gradients:
            gradient = self._fresh_gradients.pop().grad
            if gradient is not None and (memory := self.ledger.memory(gradient)):
                memory.born = True
            elif gradient is not None:
                self._new_without_storage[internals.identity(gradient)] = gradient

    def on_escape(self, name: str, tensor: torch.Tensor, result: Any) -> None:
        if name in ops.EXPORTS and internals.storage_of(tensor) is not None:
            self.protect(tensor)

    def _restore_version(self, handle: torch.Tensor, version: int, key: int) -> None:
        if internals.version(handle) != version:
            moved = id(handle.untyped_storage()) not in self._copies and key not in self._reassigned
            if moved and not ((memory := self.ledger.find(handle)) and memory.writes):
                self._undo.fail(f"native code wrote to {_describe(handle)} unseen")
            internals.set_version(handle, version)

    def release(self) -> None:
        vars(self).clear()


def _describe(tensor: torch.Tensor) -> str:
    plain = not (tensor.is_nested or internals.is_lazy(tensor))
    return f"a {list(tensor.shape)} tensor" if plain else "a tensor"


def _restore_values(storage: torch.UntypedStorage, copy: torch.Tensor) -> None:
    """Host memory that has not changed is not written: it may be a read-only mapping."""
    if storage.nbytes() != len(copy):
        storage.resize_(len(copy))
    if storage.device.type != "cpu":  # comparing would wait for the device, and allocate there
        bytes_of(storage).copy_(copy)
        return
    for now, then in zip(bytes_of(storage).split(_CHUNK), copy.split(_CHUNK), strict=True):
        same = False
        with contextlib.suppress(RuntimeError, MemoryError):
            same = torch.equal(now, then)
        if not same:
            now.copy_(then)


def _set_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if tensor.grad is not gradient:
        tensor.grad = gradient


def _set_leaf(tensor: torch.Tensor, data: torch.Tensor, requires_grad: bool) -> None:
    storage = internals.storage_of(data)
    if storage is not internals.storage_of(tensor) or (
        storage is not None and Layout.of(data) != Layout.of(tensor)
    ):
        tensor.data = data
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad


def _set_hooks(tensor: torch.Tensor, slot: str, hooks: object, entries: dict[int, object]) -> None:
    now = getattr(tensor, slot, None)
    if now is not None and now != entries:
        now.clear()
        now.update(entries)
    if now is not hooks:
        setattr(tensor, slot, hooks)
