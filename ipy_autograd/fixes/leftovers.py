"""What the failed run left behind that a fix's steps would trip over, though their trial does not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..objects import has_history, parameters_of
from ..patches import Function, Patches
from ..replay.snapshot.tensors import is_alias_node
from ..torchapi import graphs, internals
from .live import Live

_MAX_WALK = 64


class Leftovers:
    """Watches one trial of steps. Afterwards it holds only paths and flags."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self.old_graph = False
        """Backward came to a graph from before the steps, which a transaction hides from it."""
        self.stale: set[str] = set()
        """The tensors whose old gradients an optimizer used."""
        self.added_to: set[str] = set()
        """Those whose old gradients a backward pass added to."""
        self.has_stepped = False
        self.trains_new_weights = False
        with internals.unobserved():
            self._tensors = [
                (held.path, held.value)
                for held in live.everything
                if internals.is_tensor(held.value) and held.value.requires_grad
            ]
            self._reusable = [t for _, t in self._tensors if has_history(t) and _saves_nothing(t)]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with internals.unobserved():
            self._harmless = {internals.grad_fn(tensor) for tensor in self._reusable}
            self._gradients = {
                id(tensor): (path, tensor, tensor.grad)
                for path, tensor in self._tensors
                if not has_history(tensor) and tensor.grad is not None
            }
        self._new: dict[int, torch.Tensor] = {}
        try:
            with Patches() as patches:
                patches.wrap(*internals.ENGINE, self._backward, lambda: True)
                patches.enter_context(register_optimizer_step_pre_hook(self._step))
                patches.enter_context(register_module_parameter_registration_hook(self._made))
                yield
        finally:
            self._harmless, self._gradients, self._new = set(), {}, {}

    def _made(self, module: object, name: str, parameter: torch.Tensor) -> None:
        self._new[id(parameter)] = parameter

    def _backward(
        self, engine: Function, roots: Sequence[object], *args: object, **kwargs: object
    ) -> object:
        with internals.unobserved():
            nodes = graphs.walk(map(graphs.node_of, roots))
            self.old_graph |= any(is_alias_node(n) and n not in self._harmless for n in nodes)
            leaves = [leaf for leaf in map(internals.leaf_of, nodes) if leaf is not None]
            self.trains_new_weights |= any(id(leaf) in self._new for leaf in leaves)
            if kwargs.get("accumulate_grad"):
                self.added_to |= self._still_old(leaves)
        return engine(roots, *args, **kwargs)

    def _step(self, optimizer: object, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self.has_stepped = True
        if not (any(map(callable, args[1:])) or kwargs.get("closure")):  # that may yet zero them
            with internals.unobserved():
                self.stale |= self._still_old(parameters_of(optimizer))

    def _still_old(self, leaves: list[torch.Tensor]) -> set[str]:
        for key in [id(leaf) for leaf in leaves if id(leaf) in self._gradients]:
            _, leaf, gradient = self._gradients[key]
            if leaf.grad is not gradient or not (gradient.is_sparse or gradient.any()):
                del self._gradients[key]
        return {self._gradients[id(leaf)][0] for leaf in leaves if id(leaf) in self._gradients}


def _saves_nothing(tensor: torch.Tensor) -> bool:
    """Such a graph, as that of `weight.to(device)`, is good for any number of passes."""
    base = internals.base_of(tensor)
    nodes = graphs.walk([internals.grad_fn(tensor if base is None else base)], _MAX_WALK)
    saves = (any(True for _ in internals.saved_by(n)) or "CopySlices" in n.name() for n in nodes)
    return len(nodes) < _MAX_WALK and not any(saves)


def zeroing(live: Live, paths: set[str]) -> list[str]:
    """The lines that drop the gradients of these tensors."""
    left = {id(held.value): held for held in live.everything if held.path in paths}
    lines = []
    for optimizer in live.optimizers:
        if [left.pop(id(p)) for p in parameters_of(optimizer.value) if id(p) in left]:
            lines.append(f"{optimizer.path}.zero_grad()")
    for held in left.values():
        owner = next((o for o in live.trained(held.root) if held.path.startswith(o.path)), held)
        in_model = owner.is_a(torch.nn.Module) and held.is_a(torch.nn.Parameter)
        lines.append(f"{owner.path}.zero_grad()" if in_model else f"{held.path}.grad = None")
    return list(dict.fromkeys(lines))
