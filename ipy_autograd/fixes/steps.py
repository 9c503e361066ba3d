"""The steps of a fix: the least code that makes its edits take effect in the session that failed.

The functions that exist get the edited code swapped in. Of the other statements, only
those run that were edited, or that make what the failed run has used up. Models and optimizers
stay as they are, unless nothing else works.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch

from ..code import syntax
from ..code.source import Unit
from ..objects import Name
from ..render.words import joined
from ..replay.planning import Planner
from ..replay.workspace import CellRun
from ..report import Step
from . import reloading
from .editing import Candidate
from .live import Live
from .statements import Statement, statements_of
from .versions import Versions


@dataclass(frozen=True)
class Piece:
    """One step, and the cell that it is taken from, if any."""

    source: str
    note: str
    cell: CellRun | None = None
    is_whole: bool = False

    def as_cell(self) -> CellRun:
        """To be run from the session's own random state and grad mode."""
        unit = Unit(self.cell.number if self.cell else 0, None, self.source)
        return CellRun(unit, seconds=self.cell.seconds if self.cell and self.is_whole else 0.0)


@dataclass(frozen=True)
class Procedure:
    """One way to follow a fix."""

    pieces: tuple[Piece, ...]
    rebuilds: tuple[str, ...] = ()
    """The trained variables that it binds anew."""
    loses: str = ""
    work: tuple[tuple[int, int], ...] = ()
    """By cell and count, the statements that it runs besides definitions."""
    recomputes: frozenset[str] = frozenset()
    """The variables that it is meant to change: the loop's own, and those that the edit affects."""
    is_plain: bool = False
    """The procedure only swaps code and runs the failed statements again, as the user would anyway."""
    unreached: int = 0
    """How many lines at its end the failed run never came to."""

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(Step(piece.source, piece.note) for piece in self.pieces)

    def zeroing(self, lines: Sequence[str]) -> Procedure:
        piece = Piece("\n".join(lines), "Zero the gradients that the failed run left.")
        return dataclasses.replace(self, pieces=(piece, *self.pieces))

    def losing(self, sentence: str) -> Procedure:
        return dataclasses.replace(self, loses=f"{self.loses} {sentence}".strip())


@dataclass
class _Choice:
    """The statements of a procedure."""

    stale: set[str]
    """Variables whose value today will not do."""
    rebuilt: set[str] = field(default_factory=set)
    statements: list[Statement] = field(default_factory=list)
    restarted: set[str] = field(default_factory=set)
    resumes_at: int | None = None
    """The count at which the failed training loop goes on, if it can."""


class ProcedureWriter:
    """Finds the procedures for one candidate, from the least disturbing to the most."""

    def __init__(
        self, candidate: Candidate, planner: Planner, versions: Versions, live: Live
    ) -> None:
        self.candidate, self.planner, self.live = candidate, planner, live
        self.has_trained = planner.needs.had_progress
        self.units = {cell: cell.unit for cell in versions.current}
        self.statements: list[Statement] = []
        self.removed: list[Statement] = []
        self.failing = versions.current[-1]
        edits = {old.cell: new for old, new in candidate.units}
        for cell in versions.current:
            unit = self.units[cell] = edits.get(cell.number, cell.unit)
            kept, removed = statements_of(cell, unit, planner.sources, live)
            self.statements += [s for s in kept if s.ran or cell is self.failing]
            self.removed += removed
        self.earlier = [s for s in self.statements if s.cell is not self.failing]
        self.last = [s for s in self.statements if s.cell is self.failing]
        self.failed = (
            next((s for s in self.last if not s.ran), None) if self.failing.failed else None
        )
        self.definitions = [s for s in self.statements if s.is_definition and s.ran and s.edited]
        self.redefined = {name for statement in self.definitions for name in statement.binds}
        self._load_files()

    def _load_files(self) -> None:
        edits = [(old, new) for old, new in self.candidate.units if old.file]
        self.files = {str(old.file): new for old, new in edits}
        self.reload: list[Piece] = []
        self.swaps_only = all(reloading.changes_only_bodies(old, new) for old, new in edits)
        """Whether every edit of a file takes effect without importing it again."""
        paths = [*self.files, *self.candidate.reloads]
        modules = reloading.imported_modules(paths, with_main=not self.planner.has_session)
        # A script's own top-level code is tried as the step that it is part of.
        self.swaps_only |= [module.__name__ for module in modules] == ["__main__"]
        if modules:
            names = " and ".join(f"`{module.__name__}`" for module in modules)
            lines, rebound = reloading.reloading_lines(self.live, modules)
            note = f"Import {names} again."
            if self.swaps_only:
                lines = reloading.swapping_lines(self.live, modules)
                note = (
                    f"Give the objects that exist the new code of {names}. Nothing is built again."
                )
            self.redefined |= rebound
            self.reload = [Piece("\n".join(lines), note)]

    def preparation(self) -> list[Piece]:
        """The steps that apply the edit to existing objects, without running any of the training."""
        return [*self.reload, *self._swaps(self.definitions), *self._live_piece(None)]

    def _swaps(self, definitions: list[Statement]) -> Iterator[Piece]:
        for cell, group in itertools.groupby(definitions, lambda statement: statement.cell):
            some = list(group)
            decorated = (f"@ipy_autograd.update_code\n{statement.code}" for statement in some)
            names = _listed([name for statement in some for name in statement.binds])
            note = f"Give the objects that exist the new code of {names}. Nothing is built again."
            yield Piece("\n\n".join(["import ipy_autograd", *decorated]), note, cell)

    def _live_piece(self, chosen: list[Statement] | None) -> list[Piece]:
        lines = self._live_lines(chosen)
        shown = lines[0].partition("\n")[0] if lines else ""
        more = " and the lines after it" if lines[1:] or "\n" in "".join(lines) else ""
        note = f"Run `{shown}`{more}, so that the objects in memory match the edit."
        return [Piece("\n".join(lines), note)] if lines else []

    def procedures(self, replayed: Sequence[int]) -> Iterator[Procedure]:
        edited = [s for s in (*self.statements, *self.removed) if not s.is_definition]
        edited = [s for s in edited if s in self.removed or self._must_run(s)]
        changed = {
            name
            for statement in edited
            if statement.cell is not self.failing and not self._is_stood_in_for(statement)
            for name in statement.usage.affects
        }
        users = [s for s in self.earlier if not s.is_definition and s.names & self.redefined]
        narrow = self._affected = self._downstream(changed)
        story = (s for s in self.earlier if s.cell.number in replayed or s in users)
        wide = self._downstream(narrow | {name for s in story for name in s.binds})
        wide |= self.planner.needs.variables
        rebuilt = self._outdated()
        options = [(narrow, set[str](), True), (wide, set[str](), True)]
        if rebuilt and self._changes_how_it_is_built():
            options = []
        reads = {name for statement in self.last for name in statement.usage.reads}
        rebuilt = rebuilt or {name for name in reads if self.live.is_trained(name)}
        options += [(wide, self._with_dependents(rebuilt), keep) for keep in (True, False)]
        if any(map(self.live.is_spoilt, reads)):  # weights that are NaN cannot be carried over
            spoilt = set(filter(self.live.is_spoilt, self.live.roots))
            options = [(narrow, self._with_dependents(spoilt), False), options[-1]]
        seen = []
        for stale, anew, carry in options:
            procedure = self._procedure(self._choose(stale, anew), carry)
            if procedure.steps not in seen:
                seen.append(procedure.steps)
                yield procedure

    def _must_run(self, statement: Statement) -> bool:
        lines = {line.strip() for line in statement.text.splitlines()}
        is_covered = lines & self.candidate.covered and not lines & self.candidate.new_lines
        return statement.edited and not is_covered

    def _is_stood_in_for(self, statement: Statement) -> bool:
        """Whether a statement has only given way to one that the live lines cover."""
        twins = (s for s in self.statements if s.cell is statement.cell and self._must_run(s))
        return statement in self.removed and bool(self.candidate.live) and not any(twins)

    def _downstream(self, names: set[str]) -> set[str]:
        """With the variables that were computed from them. No model is among these."""
        names = {name for name in names if not self.live.is_trained(name)}
        for statement in self.earlier:
            if statement.names & names and not statement.is_definition:
                names |= {name for name in statement.binds if not self.live.is_trained(name)}
        return names

    def _outdated(self) -> set[str]:
        """The trained variables that were built by code which has been edited."""
        builders = [s for s in self.statements if s.ran and s.binds and s.builds and not s.trains]
        return {
            name
            for statement in builders
            if self._must_run(statement) or statement.usage.reads & self.redefined
            for name in statement.builds
        }

    def _changes_how_it_is_built(self) -> bool:
        builders = [s for s in self.statements if s.ran and not s.is_definition and s.builds]
        called = {syntax.callee(node) for s in builders for node in ast.walk(s.tree)}
        makers = [
            function
            for _, new in self.candidate.units
            for function in ast.walk(new.tree or ast.Module([], []))
            if isinstance(function, ast.FunctionDef) and function.name in ("__init__", *called)
            for line in range(function.lineno, (function.end_lineno or 0) + 1)
            if new.line(line).strip() in self.candidate.new_lines
        ]
        return (
            bool(makers)
            or not self.swaps_only
            or any(self._must_run(s) and not s.trains for s in builders)
        )

    def _with_dependents(self, rebuilt: set[str]) -> set[str]:
        """An optimizer is of no use to a new model."""
        rebuilt = set(rebuilt)
        for statement in self.statements:
            if statement.ran and statement.names & rebuilt and not statement.is_definition:
                rebuilt |= statement.builds
        return rebuilt

    def _is_setup(self, statement: Statement, rebuilt: set[str]) -> bool:
        """Whether running it again would undo the training of something that is being kept."""
        if not statement.ran or statement.is_definition or self._must_run(statement):
            return False
        same_cell = (s for s in self.statements if s.cell is statement.cell and s.ran)
        handed = {name for s in same_cell for name in statement.handed & s.binds & s.builds}
        prepares = set() if statement.differentiates else statement.sets_up | handed
        return bool((statement.builds | prepares) - rebuilt)

    def _is_kept(self, statement: Statement, choice: _Choice) -> bool:
        """Whether a finished statement of the failing cell made data or a history that must stay.

        Drawing the data again would mix the rows that a model has trained on into its test set.
        """
        if not (statement.ran and statement.binds) or statement.edited or statement.trains:
            return False
        if statement.is_definition or statement.names & self._affected:
            return False
        if not any(map(self.live.is_trained, self._reads - choice.rebuilt)):
            return False
        later = self.last[self.last.index(statement) + 1 :]
        changed = {name for other in later for name in other.binds | other.writes}
        kinds = set()
        for name in statement.binds:
            kinds.add(kind := self.live.kind_of(name))
            moves_on = name in changed and kind != "history"
            if kind == "other" or (moves_on and choice.resumes_at is None):
                return False
        return choice.resumes_at is not None or kinds != {"setting"}

    def _resume_point(self, rebuilt: set[str]) -> int | None:
        """The iteration in which a training loop over a `range` failed, if that was not its first."""
        loop = self.failed.nodes[-1] if self.failed and self.failed.trains and not rebuilt else None
        counter = syntax.loop_counter(loop) if loop else None
        if not (counter and isinstance(loop, ast.For) and syntax.callee(loop.iter) == "range"):
            return None
        count, bounds = self.live.namespace.get(counter), cast(ast.Call, loop.iter).args
        first = 0 if len(bounds) == 1 else getattr(bounds[0], "value", None)
        carries_graph = any(map(self.live.holds_graph, syntax.reads_before_binding(loop.body)))
        return count if type(count) is int and count != first and not carries_graph else None

    def _choose(self, stale: set[str], rebuilt: set[str]) -> _Choice:
        """A backward slice from the failing cell."""
        live = {name for line in self.candidate.live for name in _bound_by(line)}
        choice = _Choice(stale | rebuilt, rebuilt)
        choice.resumes_at = self._resume_point(rebuilt)
        self._reads = {name for statement in self.last for name in statement.usage.reads}
        last = [
            s for s in self.last if not (self._is_setup(s, rebuilt) or self._is_kept(s, choice))
        ]
        needed: set[str] = set()
        for statement in reversed(last):
            needed = (needed - _always_binds(statement)) | statement.usage.reads
        bound_later = {name for statement in self.last for name in statement.binds}
        self._carried = needed & bound_later
        taken: list[Statement] = []
        for statement in reversed(self.earlier):
            wanted = needed - live
            if not statement.is_definition and self._is_needed(statement, wanted, choice):
                taken.insert(0, statement)
                choice.restarted |= statement.binds & wanted & self._carried
                needed = (needed - _always_binds(statement)) | statement.usage.reads
                moved_on = statement.usage.reads & (bound_later | statement.binds)
                choice.stale |= {name for name in moved_on if not self.live.is_trained(name)}
            bound_later |= statement.binds
        made = {name for statement in taken for name in statement.binds}
        passes = [s for s in self.earlier if s.names & made and s.differentiates and not s.trains]
        start = self.earlier.index(taken[0]) if taken else 0
        choice.statements = [
            s for s in self.earlier[start:] if s in taken or (s in passes and not s.binds)
        ] + last
        return choice

    def _is_needed(self, statement: Statement, wanted: set[str], choice: _Choice) -> bool:
        if self._must_run(statement):
            return True
        through_views = self.live.sharing_memory(statement.writes)
        if not (statement.names | through_views) & wanted or self._is_setup(
            statement, choice.rebuilt
        ):
            return False
        prepares = statement.builds | statement.sets_up | statement.handed
        if prepares & wanted & choice.rebuilt and not statement.trains:
            return True
        if statement.trains or (statement.differentiates and not statement.binds):
            return False
        affected = (wanted & (statement.usage.affects | through_views)) - choice.rebuilt
        if statement.draws and not statement.names & (self._affected | self._carried):
            affected = set(filter(self.live.holds_graph, affected))  # the data stays as it is
        if isinstance(statement.nodes[0], ast.Expr) and syntax.callee(statement.nodes[0].value) in (
            "print",
            "display",
        ):
            return False
        return any(
            (name in choice.stale and not self.live.is_trained(name)) or self.live.holds_graph(name)
            for name in affected
        )

    def _procedure(self, choice: _Choice, carry: bool) -> Procedure:
        chosen = choice.statements
        is_cut = any(s not in chosen for s in self.last)
        hoisted = [s for s in self.definitions if is_cut or s.cell is not self.failing]
        if is_cut:  # its objects keep the classes that they have
            chosen = [s for s in chosen if not (s.is_definition and s.ran)]
        chosen = [s for s in chosen if s not in hoisted]
        builders = [s for s in chosen if s.ran and not s.is_definition and s.builds]
        anew = sorted({name for statement in builders for name in statement.builds})
        saves, loads = self._carrying(anew) if carry else ([], [])
        setup = [s for s in chosen if s in builders or (s.ran and (s.sets_up | s.handed) & {*anew})]
        texts = {setup[-1]: "\n".join([setup[-1].text, *loads])} if loads else {}
        if self.failed and choice.resumes_at is not None:
            texts[self.failed] = self.failed.resumed(choice.resumes_at)
        pieces = [*self.reload, *self._swaps(hoisted), *self._live_piece(chosen)]
        if saves:
            note = f"Keep the state of {_listed(anew)}, to load it into the new ones."
            pieces.append(Piece("\n".join(saves), note))
        pieces += self._pieces(chosen, texts, choice.resumes_at)
        unfinished = [s for s in chosen if not s.ran and not s.is_definition]
        lost = {name for s in unfinished for name in s.builds - s.usage.reads}
        lost |= set() if carry else set(anew)
        work = itertools.groupby((s for s in chosen if not s.is_definition), lambda s: s.cell)
        looping = (s for s in chosen if s.cell is self.failing and (s.trains or not s.ran))
        recomputed = {name for s in looping for name in s.usage.affects} | self._affected
        unreached = chosen[chosen.index(self.failed) + 1 :] if self.failed in chosen else []
        losses = _losses(sorted(lost), sorted(choice.restarted - set(anew)))
        return Procedure(
            tuple(pieces),
            tuple(sorted({*anew, *lost})),
            " ".join(filter(None, (losses, "" if lost else self._restart(chosen, choice)))),
            tuple((cell.number, len(list(group))) for cell, group in work),
            frozenset(recomputed | choice.restarted),
            not anew and all(s.cell is self.failing for s in chosen),
            sum(statement.text.count("\n") + 1 for statement in unreached),
        )

    def _restart(self, chosen: list[Statement], choice: _Choice) -> str:
        """What to say of a training loop that the steps run again from its first iteration."""
        loops = [s for s in chosen if s.trains and s.cell is self.failing and s.has_loop]
        if not loops or choice.resumes_at is not None or not self.has_trained:
            return ""
        appends = (
            n for s in loops for n in ast.walk(s.tree) if syntax.callee(n) in ("append", "extend")
        )
        names = {syntax.root_name(call) or "" for call in appends}
        grown = sorted(name for name in names if self.live.kind_of(name) == "history")
        kept = [name for name in grown if not any(name in s.binds for s in chosen)]
        more = f" New entries go after those already in {_listed(kept)}." if kept else ""
        return f"The training loop starts again from its first iteration, on today's weights.{more}"

    def _live_lines(self, chosen: list[Statement] | None) -> list[str]:
        """Without those for a function's own variables, or for one that `chosen` binds anyway."""
        reads = set(self.live.namespace)
        if chosen is not None:
            bound = {name for statement in chosen for name in statement.binds}
            reads = syntax.reads_before_binding([node for s in chosen for node in s.nodes])
            reads |= {name for s in chosen for name in s.usage.reads} - bound
        found, known = [], {*self.live.namespace, *dir(builtins)}
        for line in self.candidate.live:
            tree = syntax.parse(line)
            is_known = syntax.reads_before_binding(tree.body) <= known
            is_moot = isinstance(tree.body[0], ast.Assign) and _bound_by(line) - reads
            if is_known and not is_moot:
                found.append(line)
                known |= syntax.bound_by(tree)
        return found

    def _carrying(self, names: list[str]) -> tuple[list[str], list[str]]:
        """The lines that save the state of some variables, and those that load it."""
        held: dict[int, Name] = {}
        for part in (part for name in names for part in self.live.trained(name)):
            is_weight = part.is_a(torch.Tensor) and self.live.path_of(part.value) != part.path
            if not is_weight:  # a model's, which comes with its model
                held.setdefault(id(part.value), part)
        saved = self.live.unused_name("_saved")
        saves, loads = [f"{saved} = {{}}"] * bool(held), []
        for part in held.values():
            slot = f"{saved}[{part.path!r}]"
            if part.is_a(torch.Tensor):
                saves.append(f"{slot} = {part.path}.detach()")
                loads.append(f"{part.path}.detach().copy_({slot})")
            else:
                saves.append(f"{slot} = {part.path}.state_dict()")
                loads.append(f"{part.path}.load_state_dict({slot})")
        return saves, loads

    def _pieces(
        self, statements: list[Statement], texts: dict[Statement, str], resumes_at: int | None
    ) -> Iterator[Piece]:
        """`texts` has the code to run in place of some of the statements."""
        for cell, group in itertools.groupby(statements, lambda statement: statement.cell):
            some, unit = list(group), self.units[cell]
            count = sum(len(statement.nodes) for statement in some)
            is_whole = count == len(unit.tree.body if unit.tree else ()) and not texts.keys() & some
            source = unit.text if is_whole else "\n".join(texts.get(s, s.text) for s in some)
            name = f"{'the repaired ' if any(s.edited for s in some) else ''}cell {cell.number}"
            if is_whole:
                note = f"Run {name}."
            elif resumes_at is not None and self.failed in some:
                note = f"Go on with the loop of {name} from the start of iteration {resumes_at}."
            else:
                note = f"Run the part of {name} that is needed."
            yield Piece(source.strip("\n"), note, cell, is_whole)


def _bound_by(code: str) -> set[str]:
    return syntax.bound_by(ast.parse(code))


def _always_binds(statement: Statement) -> set[str]:
    return set() if isinstance(statement.nodes[0], (ast.If, ast.Try)) else statement.binds


def _listed(names: Sequence[str] | dict[str, None]) -> str:
    return joined([f"`{name}`" for name in names])


def _losses(rebuilt: list[str], restarted: list[str]) -> str:
    sentences = []
    if rebuilt:
        subject = "they have" if rebuilt[1:] else "it has"
        sentences.append(
            f"The steps build {_listed(rebuilt)} again, so what {subject} learned is lost."
        )
    if restarted:
        sentences.append(
            f"The steps run the code that first set {_listed(restarted)} again, so later changes "
            "to it are lost."
        )
    return " ".join(sentences)
