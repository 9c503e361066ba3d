"""Gives each storage of one device to the first holder that leads to it. It allocates nothing there."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..code.source import Role, entries, function_name, role_of
from ..objects import Name, has_history, parameters_of
from ..recovery import last_good
from ..replay.frames import roots_of_failed_pass
from ..torchapi import graphs, held, internals
from ..torchapi.calls import tensors_in
from ..torchapi.internals import Node
from .by_module import Blocks, block_of
from .reach import Reach, of_types
from .tracebacks import finished_frames, variables_in

LEAST_GRAPHS = 3
STEP = "the failed step"


class Item(NamedTuple):
    """One storage."""

    size: int
    part: str
    """The block of the model that it belongs to, if any."""
    tensor: torch.Tensor
    storage: torch.UntypedStorage


@dataclass(eq=False)
class Share:
    """The storages that one holder was given."""

    role: str
    name: str
    title: str
    items: list[Item] = field(default_factory=list)
    graphs: int = 0
    """For a variable that holds the graphs of several forward passes, how many."""
    is_total: bool = False
    """Those belong to one tensor, to which each was added."""

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    def parts(self) -> collections.Counter[str]:
        """In the order in which they were met."""
        sizes = collections.Counter[str]()
        for item in self.items:
            sizes[item.part] += item.size
        return sizes


class Census:
    """It holds the user's tensors and frames, so it must not outlive its report. Use it `unobserved`."""

    def __init__(
        self,
        namespace: Mapping[str, object],
        error: BaseException | None,
        device: torch.device | None,
    ) -> None:
        """`error` is that of a run which has just run out of memory. Without a `device`, it takes the
        accelerator that holds most, or else the host."""
        everything = gc.get_objects()
        self._tensors = of_types(everything, torch.Tensor)
        self._old_frames = finished_frames(of_types(everything, types.TracebackType))
        del everything
        self.device = device or _fullest(self._tensors)
        self.shares: list[Share] = []
        self._claimed: set[int] = set()
        self._frames = [entry.tb_frame for entry in entries(error.__traceback__ if error else None)]
        self._failed_roots = roots_of_failed_pass(error) if error else []
        self.reach = Reach()
        self.reach.add(namespace)
        for frame in self._frames:
            if role_of(frame.f_code.co_filename) is not Role.NOISE:
                is_script = function_name(frame.f_code.co_name) == "<module>"
                if not (is_script and frame.f_globals is namespace):
                    self.reach.add(frame.f_locals, frame.f_code.co_name)
        self._blocks = Blocks(self.reach.weights)
        self._claim_training_state()
        self._claim_variables(error is not None)
        self._claim_the_rest()
        self.shares = sorted(filter(lambda share: share.items, self.shares), key=lambda s: -s.size)

    @property
    def named_size(self) -> int:
        """The bytes that the user's variables and the failed step hold."""
        return sum(share.size for share in self.shares if share.role != "other")

    def share(self, role: str, name: str) -> Share | None:
        return next((one for one in self.shares if (one.role, one.name) == (role, name)), None)

    def _open(self, role: str, name: str, title: str) -> Share:
        self.shares.append(Share(role, name, title))
        return self.shares[-1]

    def _claim(self, share: Share, tensors: Iterable[torch.Tensor | None], part: str = "") -> None:
        for tensor in tensors:
            for storage in _storages(tensor) if tensor is not None else ():
                if storage.data_ptr() not in self._claimed and storage.device == self.device:
                    self._claimed.add(storage.data_ptr())
                    share.items.append(Item(storage.nbytes(), part, tensor, storage))  # type: ignore[arg-type]

    def _claim_graph(self, share: Share, nodes: Iterable[Node]) -> None:
        blocks = self._blocks.of_nodes(nodes)
        for node, tensor in held.held_by(blocks):
            self._claim(share, [tensor], blocks[node])

    def _claim_training_state(self) -> None:
        for model, names in self.reach.weights.items():
            weights = self._open("weights", model, f"weights of `{_shown(model)}`")
            gradients = self._open("gradients", model, f"gradients of `{_shown(model)}`")
            for name in names:
                block = block_of(name.path, model)
                self._claim(weights, [name.value], block)
                self._claim(gradients, [name.value.grad] if name.value.is_leaf else [], block)
        for name in self.reach.optimizers:
            shown, own_weights = _shown_optimizer(name), parameters_of(name.value)
            state = vars(name.value).get("state", {})
            values = (
                one for own in state.values() if isinstance(own, dict) for one in own.values()
            )
            self._claim(self._open("optimizer", name.path, f"state of {shown}"), tensors_in(values))
            named = {
                id(t) for n, ts in self.reach.tensors.items() if "param_groups" not in n for t in ts
            }
            only = self._open("weights", name.path, f"weights that only {shown} holds")
            self._claim(only, (one for one in own_weights if id(one) not in named))
            title = f"gradients of the weights of {shown}"
            self._claim(
                self._open("gradients", name.path, title), (one.grad for one in own_weights)
            )
        if (kept := last_good.kept()) and kept.state:
            title = "the last good state, which `%autograd_rewind --drop` frees"
            self._claim(
                self._open("other", "the last good state", title), kept.state.copies.tensors
            )

    def _claim_variables(self, has_failed: bool) -> None:
        """Data comes before the graphs that have saved it, and a pile of graphs before the step."""
        computed: dict[str, list[torch.Tensor]] = {}
        plain: dict[str, Share] = {}
        for name, tensors in self.reach.tensors.items():
            data = [one for one in tensors if not has_history(one)]
            plain[name] = self._open("tensors", name, f"tensors in {self._code(name)}")
            self._claim(plain[name], (*data, *(one.grad for one in data if one.requires_grad)))
            if len(data) < len(tensors):
                computed[name] = list(filter(has_history, tensors))
        in_pass = graphs.walk(map(graphs.node_of, self._failed_roots))
        step = self._open("activations", STEP, f"activations of {STEP}")
        self._claim_graph(step, in_pass)
        others = [name for name in computed if not self._claim_pile(name, computed[name], in_pass)]
        if has_failed:
            running = (value for frame in self._frames for value in variables_in(frame).values())
            roots = [one for one in tensors_in(running) if has_history(one)]
            own = graphs.walk(map(graphs.node_of, roots))
            roots += (t for name in others for t in computed[name] if self.reach.owners[name])
            self._claim_graph(step, own | graphs.walk(map(graphs.node_of, roots)))
            self._claim(step, roots, next(reversed(step.parts()), ""))
        for name in others:
            share = self._open("activations", name, f"the graph of {self._code(name)}")
            self._claim_graph(share, graphs.walk(map(graphs.node_of, computed[name])))
            self._claim(share if share.items else plain[name], computed[name])

    def _claim_pile(
        self, name: str, tensors: list[torch.Tensor], in_pass: Mapping[Node, object]
    ) -> bool:
        roots = list(dict.fromkeys(filter(None, map(graphs.node_of, tensors))))
        terms = _terms(roots[0]) if len(roots) == 1 else roots
        if len(terms) < LEAST_GRAPHS or any(root in in_pass for root in roots):
            return False
        if (count := _forward_passes(terms)) < LEAST_GRAPHS:
            return False
        share = self._open("activations", name, f"{count:,} graphs that {self._code(name)} keeps")
        share.graphs, share.is_total = count, len(roots) == 1
        self._claim_graph(share, graphs.walk(roots))
        self._claim(share, tensors)
        return True

    def _claim_the_rest(self) -> None:
        step = self.share("activations", STEP)
        if step is not None:
            running = (value for frame in self._frames for value in variables_in(frame).values())
            self._claim(step, tensors_in(running), next(reversed(step.parts()), ""))
        old = Reach(seen=self.reach.seen, covered=self.reach.covered)
        for frame in self._old_frames:
            old.add(variables_in(frame), frame.f_code.co_name)
        weights = [name.value for names in old.weights.values() for name in names]
        tensors = [*weights, *(one for own in old.tensors.values() for one in own)]
        share = self._open("other", "earlier tracebacks", "what earlier tracebacks hold")
        self._claim(share, (*tensors, *(one.grad for one in tensors if not has_history(one))))
        self._claim_graph(share, graphs.walk(map(graphs.node_of, filter(has_history, tensors))))
        share = self._open(
            "other", "unnamed tensors", "tensors that none of your variables leads to"
        )
        self._claim(share, self._tensors)
        self._claim_graph(
            share, graphs.walk(map(graphs.node_of, filter(has_history, self._tensors)))
        )

    def _code(self, name: str) -> str:
        function = self.reach.owners.get(name, "").replace("<module>", "")
        return f"`{name.removesuffix(f' in {function}')}`" + (
            f" of `{function}`" if function else ""
        )


def _storages(tensor: torch.Tensor) -> Iterator[torch.UntypedStorage]:
    for part in internals.dense_parts(tensor):
        if (storage := internals.storage_of(part)) is not None:
            yield storage


def _fullest(tensors: Sequence[torch.Tensor]) -> torch.device:
    sizes = collections.Counter[torch.device]()
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_meta):
            sizes.update({storage.device: storage.nbytes() for storage in _storages(tensor)})
    return next((device for device, _ in sizes.most_common(1)), torch.device("cpu"))


def _shown(path: str) -> str:
    """A trainer's private way to a model is cut short."""
    return path.partition("._")[0]


def _shown_optimizer(name: Name) -> str:
    if "._" in name.path:
        return f"the {type(name.value).__name__} in `{_shown(name.path)}`"
    return f"`{name.path}`"


def _terms(total: Node) -> list[Node]:
    """Of a running total, what was added to it at each step."""
    terms, node = list[Node](), total
    while graphs.op_name(total) in ("add", "cat") and type(node) is type(total):
        children = [child for child, _ in node.next_functions if child is not None]
        if not children:
            break
        node = min(children, key=lambda child: internals.sequence_nr(child) or 0)
        terms += (child for child in children if child is not node or type(node) is not type(total))
    return terms


def _forward_passes(roots: Sequence[Node]) -> int:
    """How many of the graphs ran the same weights anew, and are not the layers of one pass."""
    seen: set[Node] = set()
    uses = collections.Counter[Node]()
    for root in sorted(roots, key=lambda node: internals.sequence_nr(node) or 0):
        own = graphs.walk([root], enters=lambda node: node not in seen)
        seen.update(node for node in own if internals.leaf_of(node) is None)
        uses.update(node for node in own if internals.leaf_of(node) is not None)
    return max(uses.values(), default=0)
