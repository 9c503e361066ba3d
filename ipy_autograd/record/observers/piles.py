"""Finds variables that hold many graphs, and notes whether a backward pass ever uses those."""

from __future__ import annotations

import collections
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from ... import objects
from ...code.source import is_users
from ...torchapi import graphs, held, internals
from ...torchapi.internals import Node
from ..evidence.ledger import Ledger
from ..evidence.records import Event
from ..observer import BackwardPass, Observer, Observers, Op

LEAST_GRAPHS = 5
_FIRST_LOOK = 16
_SAMPLED, _REACH = 4, 5000
_CONTAINERS = (list, dict, collections.deque, collections.defaultdict, collections.OrderedDict)


@dataclass(eq=False)
class Pile:
    """The graphs that one variable held when it was last looked at."""

    name: str
    graphs: int
    each: int
    """The bytes of activations that one of them keeps."""
    made: Event
    """When the tensor that was kept last was made."""
    is_sum: bool
    """The graphs belong to one tensor, a running sum."""
    sample: set[Event]
    """The events of some nodes that keep activations."""
    passes: int
    in_eval: bool = False
    is_alive: bool = True


class PileObserver(Observer):
    """Looks at the variables whenever the ops since a backward pass, or the passes, have doubled."""

    def __init__(self, ledger: Ledger, others: Observers) -> None:
        self.ledger = ledger
        self._reset()

    def _reset(self) -> None:
        self.piles: dict[str, Pile] = {}
        self._used: set[str] = set()
        self._nodes = self._passes = 0
        self._next_look, self._longest = _FIRST_LOOK, _FIRST_LOOK // 2
        self._globals: dict[int, Mapping[str, object]] = {}
        """By id, the globals of the notebook and of each file of the user's that has run."""
        self._global_names: set[str] = set()
        self._light_since: int | None = None
        self._start = self.ledger.timeline.clock

    def on_start(self) -> None:
        self._reset()

    def on_light(self) -> None:
        if self._light_since is None:
            self._light_since = self.ledger.timeline.passes

    def after_tracked_op(self, op: Op) -> None:
        self.after_routine_op()

    def after_routine_op(self, *op: object) -> None:
        self._nodes += 1
        if self._nodes >= self._next_look and not internals.in_backward():
            self._next_look = 2 * self._nodes
            self._look(sys._getframe())

    def before_backward(self, backward: BackwardPass) -> None:
        events = set(backward.nodes.values()) if self.piles else set()
        for name, pile in list(self.piles.items()):
            if pile.sample & events or (pile.is_sum and pile.made in events):
                self._used.add(name)
                del self.piles[name]

    def after_backward(self, backward: BackwardPass) -> None:
        if internals.in_backward():
            return
        self._passes += 1
        self._longest = max(self._longest, min(self._nodes, len(backward.nodes)))
        self._nodes, self._next_look = 0, 2 * self._longest
        if self._passes >= 8 and not self._passes & (self._passes - 1):
            self._look(sys._getframe())

    def conclude(self) -> None:
        if self._light_since not in (None, self.ledger.timeline.passes):
            self.piles.clear()  # a pass that nobody observed may have used them
        elif self._global_names or self._passes >= LEAST_GRAPHS:
            for pile in self.piles.values():
                pile.is_alive = False
            self._look(None)
        if self.piles:
            self.ledger.add_incident(Pile, next(iter(self.piles.values())))

    def _look(self, start: types.FrameType | None) -> None:
        if internals.in_transform():
            return
        variables: dict[str, object] = {}
        in_forward = False
        for frame, _ in reversed(list(traceback.walk_stack(start)) if start else []):
            if is_users(frame.f_code):
                self._globals.setdefault(id(frame.f_globals), frame.f_globals)
                self._global_names.update(frame.f_code.co_names)
                # What a module's own variables collect ends with its forward pass.
                if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not in_forward:
                    variables |= objects.locals_of(frame)
            in_forward |= frame.f_code is internals.MODULE_CALL
        items = (item for scope in reversed(self._globals.values()) for item in list(scope.items()))
        shown = {name: value for name, value in items if self._may_grow(name, value)} | variables
        modules = [v for v in shown.values() if issubclass(type(v), torch.nn.Module)]
        seen: set[int] = set()
        for name, value in sorted(shown.items(), key=lambda item: item[0]):
            for path, holder in _holders(name, value, seen):
                if path not in self._used and (pile := self._measure(path, holder)):
                    is_mentioned = name in self._global_names or name in variables
                    if not is_mentioned and pile.made.clock <= self._start:
                        continue  # an earlier cell's, which may yet get its backward pass
                    pile.in_eval = any(vars(m).get("training") is False for m in modules)
                    if path not in self.piles or pile.graphs >= self.piles[path].graphs:
                        self.piles[path] = pile

    def _may_grow(self, name: str, value: object) -> bool:
        """A hook or a helper may fill a container that the running code never mentions."""
        return name in self._global_names or (
            type(value) in _CONTAINERS and objects.is_public(name)
        )

    def _measure(self, name: str, holder: object) -> Pile | None:
        is_sum = internals.is_tensor(holder)
        count, roots = self._terms(holder) if internals.is_tensor(holder) else _items(holder)
        made = self.ledger.timeline.event_of(
            internals.grad_fn(holder)
            if internals.is_tensor(holder)
            else roots[0]
            if roots
            else None
        )
        if count < LEAST_GRAPHS or made is None or not roots:
            return None
        kept = [self._activations(root) for root in roots]
        owners = collections.Counter(key for one in kept for key in one)
        own = [[found for key, found in one.items() if owners[key] == 1] for one in kept]
        each = sorted(sum(size for size, _ in one) for one in own)[len(own) // 2]
        if not each and any(kept):
            return None  # they are parts of one graph
        if not self._spans_steps(roots):
            return None
        sample = {event for one in own for _, event in one if event is not None}
        return Pile(name, count, each, made, is_sum, sample, self.ledger.timeline.passes)

    def _spans_steps(self, roots: list[Node]) -> bool:
        """Whether the graphs come from several steps, and not from the layers of one forward pass.

        Either a backward pass ran between them, or each ran the same weights on its own input.
        """
        events = filter(None, map(self.ledger.timeline.event_of, roots))
        if len({event.passes for event in events}) > 1:
            return True
        walked = [graphs.walk([root], _REACH) for root in roots]
        for one, other in itertools.combinations(walked, 2):
            shared = one.keys() & other.keys()
            uses_weights = any(internals.leaf_of(node) is not None for node in shared)
            if uses_weights and not any(True for node in shared for _ in internals.saved_by(node)):
                return True
        return False

    def _terms(self, total: torch.Tensor) -> tuple[int, list[Node]]:
        """How often one line has added to a tensor, and the latest terms."""
        event_of, node = self.ledger.timeline.event_of, internals.grad_fn(total)
        first, count, terms = event_of(node), 0, list[Node]()
        if node is None or first is None or graphs.op_name(node) not in ("add", "cat"):
            return count, terms
        kind, place = type(node), first.key
        while type(node) is kind and (terms or count < LEAST_GRAPHS):
            children = [child for child, _ in node.next_functions if child is not None]
            same = [c for c in children if (e := event_of(c)) and e.key == place]
            count += 1
            terms += [c for c in children if c not in same][: int(len(terms) < _SAMPLED)]
            node = same[0] if same else None
        return count, terms

    def _activations(self, root: Node) -> dict[int, tuple[int, Event | None]]:
        """By storage: the bytes that a graph keeps for backward, and the node that keeps them."""
        found = {}
        for node, tensor in held.held_by(graphs.walk([root], _REACH)):
            if (storage := internals.storage_of(tensor)) is not None:
                found[storage.data_ptr()] = storage.nbytes(), self.ledger.timeline.event_of(node)
        return found


def _holders(
    path: str, value: object, seen: set[int], depth: int = 0
) -> Iterator[tuple[str, object]]:
    """The tensors and the long containers within two steps of a variable."""
    if id(value) in seen or objects.is_opaque(value):
        return
    seen.add(id(value))
    if internals.is_tensor(value) or len(_latest(value, LEAST_GRAPHS)) == LEAST_GRAPHS:
        yield path, value
    if depth < 2 and not internals.is_tensor(value):
        for step, child, _ in itertools.islice(objects.children(value), 32):
            yield from _holders(path + step, child, seen, depth + 1)


def _latest(container: object, count: int) -> list[object]:
    for kind in (list, collections.deque, tuple, dict):
        if issubclass(type(container), kind):
            items = dict.values(container) if kind is dict else container  # type: ignore[arg-type]
            backwards = reversed(items) if kind is dict or type(container) is kind else ()  # type: ignore[call-overload]
            return list(itertools.islice(backwards, count))
    return []


def _items(container: object) -> tuple[int, list[Node]]:
    """How many items a container has, if enough of the latest hold graphs, and those graphs."""
    roots = map(_graph_in, _latest(container, 3 * LEAST_GRAPHS))
    nodes = list(itertools.islice(filter(None, roots), LEAST_GRAPHS))
    if len(set(nodes)) < LEAST_GRAPHS:
        return 0, []
    return sum(_graph_in(item) is not None for item in _latest(container, sys.maxsize)), nodes


def _graph_in(item: object) -> Node | None:
    tensors = itertools.islice(objects.tensors_near(item, 3), 16)
    return next(filter(None, map(internals.grad_fn, tensors)), None)
