"""Chooses the cells to replay: as few as possible at first, then more."""

from __future__ import annotations

import ast
import re
import types
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from ..code import syntax
from ..code.index import Scope, scope_at, scopes_in
from ..code.source import Unit
from ..torchapi import internals
from .agreement import RunSummary
from .plans import CellPlan
from .step import TrainingStep
from .usage import Usage, is_definition, size_of, usage_of
from .workspace import CellRun, Workspace

_MAX_BUILDERS = 6
_LARGE = 256 << 20


class Planner:
    """Cells are known by their index in the history. The last one is the failing cell."""

    def __init__(self, workspace: Workspace, run: RunSummary) -> None:
        self.cells = workspace.cells
        self.sources = workspace.sources
        self.namespace = workspace.namespace
        self.needs, self.in_backward = run.needs, run.in_backward
        self.variables = set(run.needs.variables)
        """Those that the fault involves. Each replay may add to them."""
        self.has_session = workspace.is_interactive
        self.last = len(self.cells) - 1
        self._sizes: dict[int, Counter[torch.device]] = {}
        self._usages: dict[str, Usage] = {}

    def usage(self, index: int) -> Usage:
        unit = self.cells[index].unit
        if unit.text not in self._usages:
            self._usages[unit.text] = usage_of(unit, self.namespace)
        return self._usages[unit.text]

    def plans(self) -> Iterator[CellPlan]:
        """Each includes the one before. `variables` may grow between one and the next."""
        tried: list[set[int]] = []
        for choose in (self._involved, self._with_makers, self._with_makers, self._closure):
            chosen = choose(tried[-1] if tried else {self.last})
            if chosen not in tried:
                tried.append(chosen)
                yield self._plan(chosen)

    def story(self) -> tuple[int, ...]:
        """By number, the cells in which the fault may have come about."""
        return tuple(self.cells[index].number for index in sorted(self._involved({self.last})))

    def scopes(self, numbers: Collection[int], entered: Collection[Unit] = ()) -> list[Scope]:
        """The user's code that these cells can have run: their own, and the definitions behind them."""
        chosen = {i for i, cell in enumerate(self.cells) if cell.number in numbers}
        named = {n for i in self._closure(chosen, at_any_size=True) for n in self.usage(i).reads}
        found: list[Scope] = []
        for index in range(self.last, -1, -1):
            cell = self.cells[index]
            tree = cell.tree_that_ran(self.sources)
            if tree is not None and index in chosen:
                found += scopes_in(cell.unit, tree, "<module>")
            if tree and index not in chosen:
                for node in tree.body:
                    if (name := getattr(node, "name", "")) in named or (
                        name and cell.unit in entered
                    ):
                        found += scopes_in(cell.unit, node, name)
            if index < min(chosen):  # still older definitions of these were out of use
                named -= self.usage(index).binds
        for unit in entered:
            if unit.cell is None and unit.tree is not None:
                found += list(scopes_in(unit, unit.tree, "<module>"))[1:]
        return found

    def scopes_of_step(
        self, step: TrainingStep, reachable: Iterable[types.CodeType]
    ) -> list[Scope]:
        """The user's code that the failed run of a step can have run."""
        found = [] if step.unit.library else [scope_at(step.unit, step.line)]
        for code in reachable:
            unit, shift = self.sources.locate(code)
            path = syntax.path_to(unit.tree, code.co_firstlineno + shift) if unit.tree else []
            owner = next((f"{n.name}." for n in path[::-1] if isinstance(n, ast.ClassDef)), "")
            for node in ast.walk(path[-1]) if path else unit.tree.body if unit.tree else ():
                if (
                    isinstance(node, syntax.SCOPES)
                    and syntax.first_line(node) == code.co_firstlineno + shift
                ):
                    found += scopes_in(unit, node, owner + code.co_name)
                    break
        return list(dict.fromkeys([*found, *self._definitions_behind(step)]))

    def _definitions_behind(self, step: TrainingStep) -> Iterator[Scope]:
        """The cells' functions and classes that went into the step's variables. The failed run may
        have used one that those no longer lead to, as after `layers.pop()`."""
        names = set(self.usage(self.last).reads) if self.cells else set()
        for index in range(self.last, -1, -1):
            unit = self.cells[index].unit
            words = set(re.findall(r"\w+", unit.text))
            if names.isdisjoint(words) or names.isdisjoint(self.usage(index).affects):
                continue
            names |= self.usage(index).reads | (words & self.usage(index).binds)
            if unit.tree:
                for node in unit.tree.body:
                    if isinstance(node, syntax.DEFINITIONS) and node.name in names:
                        yield from scopes_in(unit, node, node.name)
            defined = {getattr(node, "name", "") for node in (unit.tree.body if unit.tree else ())}
            names -= defined  # older versions of these were out of use

    def is_built_earlier(self) -> bool:
        """Whether an earlier cell built a part of the failing graph."""
        return any(self._builder(number) < self.last for number in self.needs.sequence_nrs)

    def starts_earlier(self) -> bool:
        """Whether the needs point at anything from before the failing cell."""
        uses_older = bool(self.variables & self.usage(self.last).reads)
        return self.is_built_earlier() or self.needs.earlier or uses_older

    def _plan(self, chosen: set[int]) -> CellPlan:
        whole = self._closure(chosen, at_any_size=True) == chosen
        closed = whole and all(self.cells[index].random for index in chosen)
        cells = [self.cells[index] for index in sorted(chosen)]
        return CellPlan(cells=cells, closed=closed, size=self._size_of([c.number for c in cells]))

    def _size_of(self, numbers: Collection[int]) -> Counter[torch.device]:
        chosen = (i for i, cell in enumerate(self.cells[:-1]) if cell.number in numbers)
        return sum(map(self._size, chosen), Counter())

    def _size(self, index: int) -> Counter[torch.device]:
        if index not in self._sizes:
            with internals.unobserved():
                values = (self.namespace.get(name) for name in self.usage(index).binds)
                self._sizes[index] = size_of(values)
        return self._sizes[index]

    def _usable(self, index: int) -> bool:
        cell: CellRun = self.cells[index]
        return cell.unit.tree is not None and not cell.interrupted

    def _involved(self, chosen: set[int]) -> set[int]:
        """The cells that built the failing graph, and those that touched it on the way."""
        builders = {self._builder(number) for number in self.needs.sequence_nrs} - {-1}
        chosen = chosen | set(sorted(builders)[-_MAX_BUILDERS:])
        if self.cells[self.last].grad_mode is False:
            on = [i for i, cell in enumerate(self.cells) if cell.grad_mode]
            chosen |= set(on[-1:])
        chosen = self._bridged({i for i in chosen if i == self.last or self._usable(i)})
        # A function or class that has been redefined since is needed as it then was.
        earlier = {
            self._binder(name, index)
            for index in chosen
            for later in range(index + 1, self.last + 1)
            for name in self.usage(index).reads & self.usage(later).binds
            if is_definition(self.namespace.get(name))
        }
        return self._bridged(chosen | {index for index in earlier if index is not None})

    def _builder(self, sequence_nr: int) -> int:
        for index in range(self.last, -1, -1):
            start = self.cells[index].sequence_nr
            if start is not None and start <= sequence_nr:
                return index
        return -1

    def _bridged(self, chosen: set[int]) -> set[int]:
        """Add the cells in between that pass the story on."""
        between = [i for i in range(min(chosen), self.last) if i in chosen or self._usable(i)]
        touched = set(self.variables)
        downstream = set()
        for index in between:
            usage = self.usage(index)
            if index in chosen or touched & (usage.reads | usage.binds):
                downstream.add(index)
                touched |= usage.affects
        needed = set(self.variables | self.usage(self.last).reads)
        chosen = set(chosen)
        for index in reversed(between):
            usage = self.usage(index)
            if index in chosen or (index in downstream and usage.affects & needed):
                chosen.add(index)
                needed |= usage.reads
        return chosen

    def _binder(self, name: str, before: int) -> int | None:
        for index in range(before - 1, -1, -1):
            if self._usable(index) and name in self.usage(index).binds:
                return index
        return None

    def _with_makers(self, chosen: set[int]) -> set[int]:
        """Add the cells that made the tensors involved, and inputs that have been rebound since."""
        chosen = self._involved(chosen)
        makers: set[int | None] = set()
        for index in chosen:
            later = {n for i in range(index, self.last + 1) for n in self.usage(i).binds}
            for name in self.usage(index).reads:
                if name in later or name in self.variables or _in_graph(self.namespace.get(name)):
                    makers.add(self._binder(name, index))
        return self._bridged(chosen | {index for index in makers if index is not None})

    def _closure(self, chosen: set[int], at_any_size: bool = False) -> set[int]:
        """Add every cell that made or changed something that the chosen ones use.

        What a cell made at great size, such as a data set, is used as it is.
        """
        chosen, needed = set(chosen), set[str]()
        rebound: set[str] = set()
        for index in range(self.last, -1, -1):
            if index not in chosen and not self._usable(index):
                continue
            usage = self.usage(index)
            data = {n for n in needed if n in rebound or not is_definition(self.namespace.get(n))}
            wanted = usage.affects & data and (at_any_size or self._size(index).total() < _LARGE)
            if index in chosen or wanted:
                chosen.add(index)
                needed = (needed - usage.binds) | usage.reads
            elif usage.binds & needed:
                needed -= usage.binds
            rebound |= usage.binds
        return chosen


def _in_graph(value: Any) -> bool:
    items = value[:8] if type(value) in (list, tuple) else [value]
    return any(internals.is_tensor(item) and internals.grad_fn(item) is not None for item in items)
