"""Writes the steps of one candidate."""

from __future__ import annotations

import ast
import copy
import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...code import syntax
from ...code.index import effects_of
from ...code.source import Unit
from ...libraries import trainers
from ...objects import look_up
from ...render.words import counted, listed, size_text
from ...replay.failed_graph import WORTH_FREEING
from ...torchapi import internals
from .failed_pass import Gradients
from .failed_run import EditedRun, FailedRun
from .position import Level
from .procedure import FAILED, NEW, PASSED, REPEATED, REWOUND, Piece, Procedure
from .recomputation import Recomputation, Slicer
from .remainder import RemainderWriter, closed_object, mark
from .swaps import Swaps, edited_statements
from .unwinding import cleaned_up_by

_STEP_AGAIN = "The trainer takes the failed step again from its start, with new random numbers."
_ONLY_SWAPS = "The weights are finite now, so the steps train nothing again."


class Way(enum.Enum):
    """What becomes of the iteration that failed, from the best way to the least."""

    RECOMPUTE = "it is finished"
    CALL_AGAIN = "the function in which it failed is called again, if all that it does is compute"
    SKIP_STATEMENT = "it goes on after the statement that failed"
    SKIP_ITERATION = "the run goes on with the next iteration"


@dataclasses.dataclass
class _Innermost:
    """The code for the frame in which the steps take up the run."""

    failing: list[ast.stmt] | None
    first: list[str] = dataclasses.field(default_factory=list)
    """The lines that come before all else."""
    recomputation: Recomputation = dataclasses.field(default_factory=Recomputation)
    loses: str = ""


class StepWriter:
    """It runs none of the user's code."""

    def __init__(self, swaps: Swaps, edited: EditedRun, run: FailedRun) -> None:
        self.swaps, self._edited, self._run = swaps, edited, run
        self._live = swaps.live

    def after_silent_fault(self, cell: Unit) -> Procedure:
        """The run has ended, so there is nothing to continue."""
        procedure = Procedure(tuple(self.swaps.preparation()))
        candidate, repaired = self.swaps.candidate, self._edited.unit(cell)
        changed = edited_statements(cell, repaired)
        is_covered = bool(candidate.covered) and not candidate.new_lines
        if not changed or is_covered:
            earlier = (
                f"This edit takes effect when cell {old.cell} runs again, which the steps leave to you."
                for old, new in candidate.units
                if old.cell and edited_statements(old, new) and not candidate.live
            )
            return procedure.losing(
                self.swaps.needs_rebuilding() or next(earlier, ""),
                self._spoilt(),
                _ONLY_SWAPS * self._run.is_past_nan,
            )
        note = f"Run the repaired cell {cell.cell}, all of it."
        tree = repaired.tree or ast.Pass()
        loops = (node for node in ast.walk(tree) if isinstance(node, ast.For))
        targets = {name for loop in loops for name in syntax.bound_by(loop.target)}
        built = sorted(filter(self._live.is_trained, set(syntax.bound_by(tree)) - targets))
        sentence = (
            f"The repaired cell runs everything in cell {cell.cell} again, from its first line"
        )
        if built:
            sentence += f". That builds {listed(built)} anew, and so loses what was learned"
        piece = Piece(repaired.text.strip("\n"), note, repaired, None)
        spoilt = "" if any(map(self._live.is_spoilt, built)) else self._spoilt()
        return Procedure((*procedure.pieces, piece), (f"{sentence}.",)).losing(spoilt)

    def _spoilt(self) -> str:
        if self._run.last_good is not None:
            return ""
        names = [name for name in self._live.roots if self._live.is_spoilt(name)][:1]
        return "".join(
            f"The weights of `{name}` are NaN already, and the steps do not mend them. Load a "
            "checkpoint, or build the model again."
            for name in names
        )

    def without_continuing(self, reason: str) -> Procedure:
        """Only the swap. `reason` completes "cannot continue the run, because"."""
        pieces = (*self._rewinding(False), *self.swaps.preparation())
        why = self.swaps.needs_rebuilding() or f"It cannot be continued, because {reason}."
        unkept = self._run.last_good.unkept if self._run.last_good else ""
        return Procedure(pieces).losing(self._run.stood, why, self._spoilt(), unkept)

    @functools.cached_property
    def _levels(self) -> list[Level]:
        """Up to the frame in which the steps take up the run."""
        levels = self._run.position.levels(self._edited.unit, self._live)
        while levels[1:] and not self._is_worth_entering(levels[-1]):
            levels.pop()
        return levels

    def _is_worth_entering(self, level: Level) -> bool:
        """Not if the function was handed a graph that is used up, or if calling it again does the same."""
        found = self._sliced(level)
        if found.unmade & level.parameters:
            return False
        is_fresh = len(found.chosen) >= len(list(filter(_does_something, level.new.finished)))
        is_forward = bool(found.lost) and not self._run.has_used_graph and not level.new.loops
        needs_entering = level.new.loops or self._run.position.has_trained_beneath(level)
        return bool(needs_entering) or not (is_fresh or is_forward)

    def _slicer(self, level: Level) -> Slicer:
        lines = self.swaps.live_lines([*level.variables])
        repaired = {name for line in lines for name in syntax.names_in(syntax.parse(line))}
        backward = self._run.backward
        results = level.frame.computed if self._run.drops_results else ()
        is_cut = not (results or any(root.requires_grad for root in backward.roots))
        finished = self._edited.finished(level, self._run.sources)
        return Slicer(finished, level.live, backward.has_used_up, repaired, is_cut, results)

    def _sliced(self, level: Level) -> Recomputation:
        place = level.new
        depths = range(place.loops[-1] + 1 if place.loops else 0, len(place.path))
        rest = [statement for depth in depths for statement in place.after(depth)]
        return self._slicer(level).slice(level.failing, rest)

    def obstacle(self) -> str:
        """Why no way can continue the run; "" if one may."""
        if self.swaps.needs_rebuilding() or self._spoilt():
            return "its model has to be built or loaded again"
        if self._levels and any(line.endswith(".") for line in self._resets(self._levels[-1])):
            return "its data-parallel wrapper is stuck in the iteration that failed"
        if not self._levels:
            return "its place is not known"
        if name := next(filter(None, map(closed_object, self._levels)), ""):
            return f"its `with` block has ended, and a new `{name}` would start afresh"
        handlers = (cleaned_up_by(level, self._run.error_type) for level in self._levels)
        return next((f"{words} has cleaned up after it" for words in handlers if words), "")

    @property
    def is_inside_a_call(self) -> bool:
        """Whether the statement that failed may have done a part of the training."""
        return self._trainer() is None and self._run.position.has_trained_beneath(self._levels[-1])

    def continuing(self, way: Way, walks_again: bool | None) -> Procedure | None:
        """None if this way does not suit the run. For `walks_again`, see `RemainderWriter`. With
        None, the steps will get no trial."""
        levels = self._levels_for(way)
        if not levels or (innermost := self._innermost(way, levels, walks_again is None)) is None:
            return None
        pieces, loses, appended = (
            list[Piece](),
            [*self._lost_by_rewinding(levels), innermost.loses],
            set[str](),
        )
        writers = [RemainderWriter(level, walks_again) for level in levels]
        own_lines = self._own_lines(levels)
        inner = ""  # the name of the rest of the function that a level calls
        called: RemainderWriter | None = None
        for level, writer in reversed(list(zip(levels, writers, strict=True))):
            if level is levels[-1]:
                chosen = {one.node: node for one, node in innermost.recomputation.chosen.items()}
                first = [*self._resets(level), *own_lines[level], *innermost.first]
                failing = innermost.failing
            else:
                first, chosen = own_lines[level], {}
                failing = [_calling(level, levels[levels.index(level) + 1], inner)]
            body, called = writer.body(failing, chosen, called), writer
            lines = [*(f"import {name}" for name in writer.imports), *first]
            statements = (ast.unparse(one) for line in lines for one in syntax.parse(line).body)
            head = [syntax.parsed_at(line, level.failing) for line in statements]
            at = level.failing
            body = [mark(NEW, at), *head, *writer.walks, mark(REPEATED, at), *body]
            piece, inner = self._piece(level, body, inner)
            pieces.append(piece)
            loses += writer.loses
            appended |= writer.appended
        if walks_again is None and any(writer.enters_unknown for writer in writers):
            return None
        elsewhere = [line for lines in own_lines.values() for line in lines]
        earlier = self._earlier_cells(innermost.recomputation, levels[-1])
        return Procedure(
            (
                *self._freeing(),
                *self._rewinding(True),
                *self.swaps.preparation(elsewhere),
                *earlier,
                *pieces,
            ),
            tuple(filter(None, loses)),
            can_be_tried=self._trainer() is None,
            repeats=way is Way.RECOMPUTE and not self._trainer(),
            resumed=[level.frame for level in levels[1:]],
            appended=frozenset(appended),
            remade=frozenset(innermost.recomputation.remade),
            older=frozenset(innermost.recomputation.older),
            shuffled=tuple(name for writer in writers for name in writer.shuffled),
            cut_loop=writers[-1].cut_loop,
        )

    def _resets(self, level: Level) -> list[str]:
        """A wrapper that is left in the failed iteration raises in the next, or gives no gradients."""
        modules = () if self._trainer() else level.live.of_type(torch.nn.Module)
        calls = ((name.path, internals.call_that_ends_iteration(name.value)) for name in modules)
        return [f"{path}.{call}" for path, call in calls if call is not None]

    def _freeing(self) -> list[Piece]:
        """Its trial runs nothing, since only the user may free the graph."""
        if self._run.saved_bytes < WORTH_FREEING:
            return []
        note = f"Free the {size_text(self._run.saved_bytes)} that the failed graph has saved."
        piece = Piece.of_text("import ipy_autograd\nipy_autograd.free_failed_graph()", note)
        return [dataclasses.replace(piece, tree=ast.Module([], []))]

    def _rewinding(self, with_variables: bool) -> list[Piece]:
        """In its trial a mark stands for the call, which would drop the copy."""
        if (last_good := self._run.last_good) is None:
            return []
        note = "Drop the gradients of the bad step."
        if last_good.state is not None:
            note = "Rewind the training to the state before the bad step."
        call = f"ipy_autograd.rewind({'variables=True' * with_variables})"
        piece = Piece.of_text(f"import ipy_autograd\n{call};", note)
        assert piece.tree is not None
        return [
            dataclasses.replace(piece, tree=ast.Module([mark(REWOUND, piece.tree.body[0])], []))
        ]

    def _lost_by_rewinding(self, levels: Sequence[Level]) -> Iterator[str]:
        if (last_good := self._run.last_good) is None:
            return
        yield last_good.unkept
        if last_good.passes > 1 and not self._trainer():
            earlier = counted(last_good.passes - 1, "earlier pass", "es")
            yield f"The gradients of {earlier} since the last update are dropped with the bad ones."
        if last_good.has_run_on:
            yield "What the run did after the bad step is done again, its writes to files included."
            yield "Files and the objects of other libraries are not taken back first."
            loops = (level.new.path[depth] for level in levels for depth in level.new.loops)
            calls = (n for loop in loops for n in ast.walk(loop) if syntax.callee(n) == "next")
            if any(calls):
                yield "An iterator that the loop takes its batches from goes on where it stands now."

    def _levels_for(self, way: Way) -> list[Level]:
        levels, position = list(self._levels), self._run.position
        if way is Way.CALL_AGAIN:
            return levels if self.is_inside_a_call else levels[:-1]
        if way is Way.SKIP_ITERATION and not position.has_trained_beneath(levels[-1], True):
            while levels and not levels[-1].new.loops:
                levels.pop()
            return levels
        return [] if self.is_inside_a_call else levels

    def _own_lines(self, levels: Sequence[Level]) -> dict[Level, list[str]]:
        """By level, those of the fix's own lines that are about a function's variables."""
        found: dict[Level, list[str]] = {level: [] for level in levels}
        for line in self.swaps.candidate.live:
            names = set(syntax.names_in(syntax.parse(line)))
            for level in levels[1:]:
                is_known = line in self.swaps.live_lines([*level.variables])
                if is_known and names & level.frame.variables.keys():
                    found[level].append(line)
        return found

    def _innermost(self, way: Way, levels: Sequence[Level], is_untried: bool) -> _Innermost | None:
        level = levels[-1]
        if (trainer := self._trainer()) is not None:
            return self._resumed_trainer(level, trainer) if way is Way.RECOMPUTE else None
        gradients = self._run.backward.gradients(level.live)
        if way is Way.RECOMPUTE or (way is Way.CALL_AGAIN and not is_untried):
            return self._recomputed(level, gradients, way, is_untried)
        if way is Way.CALL_AGAIN:
            return None
        first = [] if gradients.hold_earlier_work else list(gradients.zeroing)
        first += [f"{name} = {name}.detach()" for name in sorted(self._sliced(level).tracked_data)]
        partial = " A part of its gradients stays." if gradients.hold_earlier_work else ""
        if way is Way.SKIP_ITERATION:
            if not isinstance(level.new.path[level.new.loops[-1]], ast.For):
                return None  # a `while` would begin the same iteration again
            sentence = "The steps leave out the rest of the iteration that failed."
            return _Innermost(None, first, loses=sentence + partial)
        is_bare = isinstance(level.failing, ast.Expr) and self._run.has_used_graph
        if not (is_bare and any(one.new.loops for one in levels)):
            return None
        sentence = "The steps leave out the backward pass that failed, so its batch trains nothing."
        if partial:
            sentence = "The steps leave out the rest of the backward pass that failed."
        return _Innermost([mark(PASSED, level.failing)], first, loses=sentence)

    def _recomputed(
        self, level: Level, gradients: Gradients, way: Way, is_untried: bool
    ) -> _Innermost | None:
        found, failing = self._sliced(level), level.failing
        slicer = self._slicer(level)
        if slicer.advances_an_iterator(failing):
            return None
        if found.lost:
            if self._run.has_used_graph or self._run.drops_results:
                return None
            found = Recomputation()  # the graph is whole, so the run goes on with it
        if is_untried and not all(map(slicer.looks_harmless, (failing, *found.chosen.values()))):
            return None
        start = mark(FAILED if way is Way.RECOMPUTE else REPEATED, failing)
        statements = [start, failing, mark(PASSED, failing)]
        if gradients.kept:
            hooks = level.live.unused_name("_hooks")
            before = f"{hooks} = [p.register_hook(lambda g: g.new_zeros(g.shape)) for p in {gradients.kept}]"
            after = f"while {hooks}: {hooks}.pop().remove()"
            guarded: Any = syntax.parsed_at(f"try: pass\nfinally:\n {after}", failing)
            guarded.body = statements
            return _Innermost([syntax.parsed_at(before, failing), guarded], [], found)
        loses = ""
        if gradients.hold_earlier_work:
            loses = "The steps drop the gradients of earlier passes that no update has used yet."
        return _Innermost(statements, list(gradients.zeroing), found, loses)

    def _trainer(self) -> ast.Call | None:
        """The call, if the failed statement starts a trainer that can resume."""
        level = self._levels[-1]
        frame = next((frame for frame, *_ in self._run.position.beneath(level)), None)
        for call in (node for node in ast.walk(level.failing) if isinstance(node, ast.Call)):
            trainer = look_up(getattr(call.func, "value", call), level.variables)
            library = trainers.library_of(trainer)
            if frame and library and syntax.callee(call) == library.TRAINS:
                return None if any(syntax.blocks(level.failing)) else call
        return None

    def _resumed_trainer(self, level: Level, call: ast.Call) -> _Innermost:
        owner = call.func.value  # type: ignore[attr-defined]
        trainer = look_up(owner, level.variables)
        library = trainers.library_of(trainer)
        assert library is not None
        if not self._finished_steps(trainer):
            return _Innermost([level.failing])
        path, keyword = level.live.unused_name("_checkpoint"), library.RESUME_KEYWORD
        resumed = copy.copy(call)
        resumed.args = call.args[: library.RESUME_POSITION]
        resumed.keywords = [one for one in call.keywords if one.arg != keyword]
        resumed.keywords.append(syntax.parsed_at(f"f({keyword}={path})", call).value.keywords[0])  # type: ignore[attr-defined]
        header = f"with ipy_autograd.checkpoint_of({ast.unparse(owner)}) as {path}: pass"
        block: Any = syntax.parsed_at(header, level.failing)
        block.body = [syntax.replaced(level.failing, call, resumed)]
        last_good = self._run.last_good
        lost = last_good.lost_by_resuming if last_good else library.lost_by_resuming(trainer)
        loses = f"{_STEP_AGAIN} {lost}".strip()
        return _Innermost([block], ["import ipy_autograd"], loses=loses)

    def _finished_steps(self, trainer: object) -> int:
        if self._run.last_good is not None:
            return self._run.last_good.trainer_steps
        library = trainers.library_of(trainer)
        return library.finished_steps(trainer) if library else 0

    def _earlier_cells(self, found: Recomputation, level: Level) -> list[Piece]:
        older = (pair for pair in found.chosen.items() if pair[0].node not in level.new.finished)
        pieces = []
        for unit, pairs in itertools.groupby(older, lambda pair: pair[0].unit):
            nodes = [node for _, node in pairs]
            names = sorted({name for node in nodes for name in effects_of(node).binds})
            note = f"Compute {listed(names) if names else 'a part'} of cell {unit.cell} again."
            pieces.append(Piece.of_syntax([mark(REPEATED, nodes[0]), *nodes], note, unit))
        return pieces

    def _piece(self, level: Level, body: list[ast.stmt], inner: str) -> tuple[Piece, str]:
        """For a function, also the name of its rest. `inner` is that of the function that it calls."""
        unit, frame = level.new.unit, level.frame
        if not frame.is_function:
            return Piece.of_syntax(body, self._note(), unit), ""
        name = self._live.unused_name(f"_rest_of_{frame.code.co_name.strip('_')}")
        name += "_" if name == inner else ""
        declared = [n for n in syntax.walk_scope(level.new.scope) if isinstance(n, ast.Global)]
        used = {one for statement in body for one in syntax.names_in(statement)}
        parameters = [one for one in frame.variables if one in used]
        parameters += [f"{inner}={inner}"] if inner else []
        decorator = f"@ipy_autograd.resume({frame.code.co_name!r}, {frame.line})"
        header = f"{decorator}\ndef {name}({', '.join(parameters)}): pass"
        function: Any = syntax.parsed_at(header, level.new.scope)
        function.body = [*declared, *body]
        note = f"Define the rest of `{frame.code.co_name}`, on the variables of the failed call."
        tree = [syntax.parsed_at("import ipy_autograd", function), function]
        return Piece.of_syntax(tree, note, unit), name

    def _note(self) -> str:
        level = self._levels[-1]
        if (call := self._trainer()) is not None:
            trainer = look_up(call.func.value, level.variables)  # type: ignore[attr-defined]
            if count := self._finished_steps(trainer):
                return f"Resume the trainer after its {counted(count, 'step')}, from a temporary checkpoint."
        counts = self._run.failure.iteration if self._run.failure else ""
        cell = self._levels[0].new.unit.cell
        where = "from the bad step" if self._run.last_good else "where it stopped"
        return f"Go on with cell {cell} {where}{f' ({counts})' if counts else ''}."


def _does_something(statement: ast.stmt) -> bool:
    return not isinstance(getattr(statement, "value", None), ast.Constant)


def _calling(level: Level, inner: Level, name: str) -> ast.stmt:
    """The failed statement, with a call of a function's rest in the place of the failed call."""
    call = level.call_of(inner.frame)
    assert call is not None
    return syntax.replaced(level.failing, call, syntax.parsed_at(f"{name}()", call).value)  # type: ignore[attr-defined]
