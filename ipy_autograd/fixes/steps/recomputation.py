"""Chooses the finished statements that must run again, to make what the failure used up.

The choice follows the data: a statement is taken only if it gives its value to a variable that the
failed statement needs, and whose graph is used up or whose code was edited. What else the chosen
statements do is measured in their trial.
"""

from __future__ import annotations

import ast
import copy
import dis
import functools
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from ...code import syntax
from ...code.index import effects_of
from ...code.source import Unit, is_users
from ...objects import has_history, is_training_state, look_up, tensors_near
from ...patches import package_of
from ...torchapi import internals
from ..edits.live import Live


@dataclass(frozen=True, eq=False)
class Finished:
    """A statement that lies before the failed one."""

    unit: Unit
    node: ast.stmt
    is_current: bool = False
    """It belongs to the iteration that failed."""
    is_edited: bool = False
    is_inserted: bool = False
    """The edit has added it, so it has never run."""
    is_involved: bool = False
    """It called a line that the finding marks."""


@dataclass
class Recomputation:
    """The chosen statements, each without the parts that are not needed."""

    chosen: dict[Finished, ast.stmt] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)
    """Variables that have been rebound since they were read, and that cannot be made again."""
    unmade: set[str] = field(default_factory=set)
    """Variables whose graph is used up, and that no chosen statement makes."""
    remade: set[str] = field(default_factory=set)
    """The containers, and the data from before the failed iteration, that are bound again."""
    older: set[str] = field(default_factory=set)
    """All that is bound again of what is from before the failed iteration."""
    tracked_data: set[str] = field(default_factory=set)
    """The data among that to which a write has given a graph."""


class Slicer:
    """Slices the finished statements of one frame."""

    def __init__(
        self,
        finished: Sequence[Finished],
        live: Live,
        is_used_up: Callable[[torch.Tensor], bool],
        repaired: Collection[str],
        is_cut: bool,
        results: Collection[str],
    ) -> None:
        """`repaired` are the variables that the fix's own lines change. With `is_cut`, the results
        of the forward pass may have no history. `results` are known to have a graph that is used up,
        whatever they hold now."""
        self._finished, self._live, self._variables = finished, live, live.namespace
        self._repaired, self._is_cut = set(repaired), is_cut
        self._is_used_up = is_used_up
        self._results = results
        self._stale = dict.fromkeys(results, True)
        self._made: dict[ast.stmt, frozenset[str]] = {}

    def _is_stale(self, name: str) -> bool:
        if name not in self._stale:
            self._stale[name] = any(map(self._is_used_up, self._tensors(name)))
        return self._stale[name] and name not in self._repaired

    def _makes(self, node: ast.stmt) -> frozenset[str]:
        if node not in self._made:
            self._made[node] = self._made_by(node)
        return self._made[node]

    def slice(self, failing: ast.stmt, rest: Sequence[ast.stmt]) -> Recomputation:
        """`rest` is what the failed iteration had yet to do."""
        outdated = self._outdated()
        later = {name for statement in rest for name in effects_of(statement).reads}
        wanted = set(effects_of(failing).reads)
        for one in reversed(self._finished):
            own = effects_of(one.node)
            if "backward" in own.calls:  # the run itself has used up those graphs
                later = later - set(self._results)
            if self._has_had_update(one) and not one.is_edited:
                continue
            if one.is_current and isinstance(one.node, ast.Assign) and not own.binds & own.reads:
                wanted |= {n for n in own.binds & later if one in outdated or self._is_stale(n)}
        remade: set[str] = set()
        while True:  # what binds a variable again after a chosen statement must run again too
            found = self._slice(wanted | remade, remade, outdated)
            bound = {name for node in found.chosen.values() for name in effects_of(node).binds}
            if bound <= remade:
                return found
            remade |= bound

    def _slice(self, wanted: set[str], remade: set[str], outdated: set[Finished]) -> Recomputation:
        found, needed = Recomputation(), set(wanted)
        rebound: set[str] = set()
        moved_on: set[str] = set()
        """The needed variables whose value today is not the one that their reader saw."""
        with_graph = set(wanted)
        """Those of which more than the values is needed."""
        for one in reversed(self._finished):
            made = self._makes(one.node) & needed
            is_needed = bool(made & (moved_on | remade)) or any(
                map(self._is_stale, made & with_graph)
            )
            is_new = one.is_inserted and one.is_current
            is_record = isinstance(one.node, syntax.Loop) and any(map(self._is_container, made))
            if "backward" in effects_of(one.node).calls and (is_record or not one.is_current):
                found.lost |= {name for name in made if is_needed}  # it has trained as it computed
            elif is_needed or is_new or (made and one in outdated) or self._fills(one, needed):
                node = one.node if is_new else self._pruned(one.node, made)
                if self.only_computes(node):
                    own = effects_of(node)
                    found.chosen[one] = node
                    if not one.is_current:
                        self._note_older(found, node, one in outdated, one.is_edited)
                    found.remade |= set(filter(self._is_container, own.binds))
                    changed = rebound if one.is_inserted else rebound | self._makes(node)
                    needed = (needed - own.always_binds) | own.reads
                    with_graph = (with_graph - own.always_binds) | (
                        own.reads - _only_detached(node)
                    )
                    moved_on = (moved_on - own.always_binds) | (own.reads & changed)
                    remade = remade - own.always_binds
                elif is_needed:
                    found.lost |= made
            if not one.is_inserted:
                rebound |= effects_of(one.node).binds
            if one.is_current and one is self._first_current:
                found.lost |= {n for n in moved_on if self._is_carried(n)}
        found.lost |= moved_on
        found.unmade = set(filter(self._is_stale, needed & with_graph))
        found.chosen = dict(reversed(found.chosen.items()))
        return found

    def _note_older(
        self, found: Recomputation, node: ast.stmt, is_outdated: bool, is_edited: bool
    ) -> None:
        """A statement from before the failed iteration has been chosen."""
        own = effects_of(node)
        found.older |= own.binds
        if not (is_edited or self._uses_weights(node) or any(map(self._has_graph, own.reads))):
            found.remade |= own.binds
            found.tracked_data.update(filter(self._is_tracked, own.binds))
        elif not is_outdated:
            found.remade |= {name for name in own.binds if not self._has_graph(name)}

    @functools.cached_property
    def _first_current(self) -> Finished | None:
        return next((one for one in self._finished if one.is_current), None)

    def _has_had_update(self, one: Finished) -> bool:
        """Whether an optimizer has stepped since, so that it would now compute other values."""
        later = self._finished[self._finished.index(one) + 1 :] if one.is_current else ()
        return any("step" in effects_of(other.node).calls for other in later)

    def _is_carried(self, name: str) -> bool:
        """In a loop, a variable that the iteration rebinds came from the iteration before."""
        return any(name in effects_of(one.node).binds for one in self._finished if one.is_current)

    def _outdated(self) -> set[Finished]:
        """The statements whose result the edit changes."""
        found, changed = set[Finished](), set[str]()
        for one in self._finished:
            own = effects_of(one.node)
            is_forward = one.is_current and bool(own.reads & self._repaired)
            is_forward |= one.is_current and self._is_cut and self._uses_weights(one.node)
            is_marked = one.is_edited or one.is_involved or is_forward
            if not (is_marked or own.reads & changed) or not self.only_computes(one.node, True):
                continue
            made = self._makes(one.node)
            if not (one.is_current or one.is_inserted) and made & self._repaired:
                continue  # the fix's own lines mend its result, which so keeps its values
            updates_data = any(not (n in changed or self._has_graph(n)) for n in made & own.reads)
            if one.is_inserted or not updates_data:  # an update of data has taken effect already
                found.add(one)
                changed |= made
        return found

    def only_computes(self, node: ast.stmt, in_part: bool = False) -> bool:
        """False if its text shows that it does more. With `in_part`, for any statement inside it."""
        inner = [statement for block in syntax.blocks(node) for statement in block]
        if isinstance(node, (*syntax.DEFINITIONS, ast.Import, ast.ImportFrom, ast.Delete)):
            return False
        if in_part and inner:
            return any(self.only_computes(statement, True) for statement in inner)
        own = effects_of(node)
        loops = (part for part in ast.walk(node) if isinstance(part, ast.For))
        targets = {name for loop in loops for name in syntax.bound_by(loop.target)}
        builds = any(map(self._live.is_trained, own.binds - targets))
        return not (builds or "backward" in own.calls or self.advances_an_iterator(node))

    def looks_harmless(self, node: ast.stmt) -> bool:
        """For steps that get no trial: whether it calls only torch, modules and short functions."""
        for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
            callee = look_up(call.func, self._variables)
            owner = look_up(getattr(call.func, "value", call), self._variables)
            if type(callee) is types.FunctionType and is_users(callee.__code__):
                path = dis.get_instructions(callee)
                if any(one.opname == "FOR_ITER" or one.argval == "backward" for one in path):
                    return False
            elif not (callee is owner is None or any(map(_is_torchs, (callee, owner)))):
                return False
        return True

    def advances_an_iterator(self, node: ast.stmt) -> bool:
        values = (look_up(part, self._variables) for part in ast.walk(node))
        return any(hasattr(type(value), "__next__") for value in values)

    def _made_by(self, node: ast.stmt) -> frozenset[str]:
        """The variables that it binds, or whose tensors it may change."""
        own = effects_of(node)
        written = set(own.writes)
        bare = (n.value for n in ast.walk(node) if isinstance(n, ast.Expr))
        for call in (call for call in bare if isinstance(call, ast.Call)):
            owner = syntax.root_name(call.func) or ""
            if syntax.callee(call) != "backward" and self._has_graph(owner):
                written.add(owner)  # as in `terms.append(loss)` and `hidden.retain_grad()`
            elif type(self._variables.get(owner)) is types.FunctionType:
                given = (a.id for a in call.args if isinstance(a, ast.Name))
                written.update(name for name in given if self._was_written(name))
        written |= self._live.sharing_memory(written)
        return own.binds | {name for name in written if not self._live.is_trained(name)}

    def _fills(self, one: Finished, needed: set[str]) -> bool:
        """Whether it calls a module whose hooks may fill a variable that is needed."""
        if not (one.is_current and isinstance(one.node, (ast.Expr, ast.Assign))):
            return False
        calls = (node for node in ast.walk(one.node) if isinstance(node, ast.Call))
        callees = (look_up(call.func, self._variables) for call in calls)
        holders = (name for name in needed if not internals.is_tensor(self._variables.get(name)))
        return any(issubclass(type(callee), torch.nn.Module) for callee in callees) and any(
            self._is_stale(name) and name not in self._made_in_iteration for name in holders
        )

    @functools.cached_property
    def _made_in_iteration(self) -> set[str]:
        return {n for one in self._finished if one.is_current for n in self._makes(one.node)}

    def _pruned(self, node: ast.stmt, wanted: Iterable[str]) -> ast.stmt:
        """A compound statement, with only those inside it that lead to the wanted variables."""
        simple = [
            n for n in ast.walk(node) if isinstance(n, ast.stmt) and not any(syntax.blocks(n))
        ]
        if simple == [node]:
            return node
        parts = (
            n for s in ast.walk(node) if any(syntax.blocks(s)) for n in ast.iter_child_nodes(s)
        )
        headers = (part for part in parts if isinstance(part, (ast.expr, ast.withitem)))
        names = {*wanted, *(name for part in headers for name in syntax.names_in(part))}
        kept: set[ast.stmt] = {n for n in simple if isinstance(n, (ast.Break, ast.Continue))}
        while more := [n for n in simple if n not in kept and self._makes(n) & names]:
            kept.update(more)
            names.update(name for one in more for name in effects_of(one).reads)
        return _keeping(node, kept) or ast.copy_location(ast.Pass(), node)

    def _tensors(self, name: str) -> list[torch.Tensor]:
        found = tensors_near(self._variables.get(name)) if name != "self" else ()
        return list(filter(has_history, found))

    def _has_graph(self, name: str) -> bool:
        return name in self._results or bool(self._tensors(name))

    def _is_tracked(self, name: str) -> bool:
        return internals.is_tensor(value := self._variables.get(name)) and has_history(value)

    def _is_container(self, name: str) -> bool:
        return type(self._variables.get(name)) in (list, dict)

    def _was_written(self, name: str) -> bool:
        return any(map(internals.version, self._tensors(name)))

    def _uses_weights(self, node: ast.stmt) -> bool:
        read = (part for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), ast.Load))
        return any(is_training_state(look_up(part, self._variables)) for part in read)


def _only_detached(node: ast.stmt) -> set[str]:
    """The variables that it reads only as `name.detach()`."""
    parts = list(ast.walk(node))
    detached = {n.value for n in parts if isinstance(n, ast.Attribute) and n.attr == "detach"}
    names = [n for n in parts if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    return {n.id for n in names if n in detached} - {n.id for n in names if n not in detached}


def _is_torchs(value: object) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else package_of(value)  # type: ignore[arg-type]
    return issubclass(type(value), (torch.nn.Module, torch.Tensor)) or name.startswith("torch")


def _keeping(node: ast.stmt, kept: set[ast.stmt]) -> ast.stmt | None:
    if not any(syntax.blocks(node)) or not isinstance(node, (ast.For, ast.While, ast.If, ast.With)):
        return node if not kept.isdisjoint(ast.walk(node)) else None
    result, is_empty = copy.copy(node), True
    for name in ("body", "orelse") if hasattr(node, "orelse") else ("body",):
        block = list(filter(None, (_keeping(inner, kept) for inner in getattr(node, name))))
        is_empty &= not block
        filler = [ast.copy_location(ast.Pass(), node)] if name == "body" else []
        setattr(result, name, block or filler)
    return None if is_empty else result
