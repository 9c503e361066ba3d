"""Finds the training step: the least code that meets a fault again, on the batch that its frames hold.

A step is a slice of one function or cell. It starts at the first statement that computes with the
weights, and leaves out what does not touch the graph or the training state, such as data loading
and logging. A frame that was handed the graph by its caller holds no step, so the search moves
outwards. That finds the step of any trainer without knowing the trainer.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from ..code import syntax
from ..code.index import scope_at
from ..code.source import Sources, Unit, function_name, line_after_edit
from ..needs import ReplayNeeds
from ..objects import look_up
from ..patches import Function
from .frames import FrameState
from .step_slice import StepSlice, StepSpec

_MAX_FRAMES = 3
"""Steps are taken from at most this many frames, innermost first."""
EXTRA_TURNS = 5
"""How many more turns a step gets where a silent fault needs several to show."""


@dataclass(frozen=True, eq=False)
class TrainingStep(StepSpec):
    """Some statements of one frame, run for one or more turns of their loop."""

    @functools.cached_property
    def statements(self) -> StepSlice:
        return StepSlice(self)

    @property
    def description(self) -> str:
        loop, name = self.statements.loop, f"`{self.frame.code.co_name}`"
        count = "one iteration" if self.turns == 1 else "two iterations"
        if not self.frame.is_function:
            return f"{count} of the loop at line {loop.lineno}" if loop else "the failing step"
        if loop is not None:
            return f"{count} of the loop in {name}"
        return f"{'two steps' if self.turns > 1 else 'one step'} of {name}"

    def edited(self, unit: Unit, new_lines: Iterable[str]) -> TrainingStep:
        """The same step in another version of its cell or file."""
        line = line_after_edit(self.unit.text, unit.text, self.line)
        return dataclasses.replace(
            self, unit=unit, line=line, new_lines=self.new_lines.union(new_lines)
        )

    def compiled(self, sources: Sources) -> Callable[[dict[str, object]], object]:
        """A function that runs the step, given the variables of `inputs`, and returns those that
        it ends with."""
        frame, body = self.frame, self.statements.body()
        name = self.unit.file if self.unit.library else sources.filename_for(self.unit)
        if not frame.is_function:
            code = syntax.compiled(ast.Module(body, []), name or "")
            return functools.partial(_run_at_top_level, types.FunctionType(code, frame.globals))
        scope = scope_at(self.unit, self.line)
        declared = [node for node in scope.nodes if isinstance(node, ast.Global)]
        path = syntax.path_to(self.unit.tree or ast.Pass(), self.line)
        owner = next((n.name for n in reversed(path) if isinstance(n, ast.ClassDef)), "_")
        # Inside a class of the same name, `super()` and private names mean what they did.
        header = f"class {owner}:\n def {scope.name}({', '.join(self.inputs)}): pass"
        holder = syntax.parsed_at(header, scope.node)
        ending = syntax.parsed_at(
            "return __import__('builtins').locals()", self.statements.path[-1]
        )
        cast(Any, holder).body[0].body = [*declared, *body, ending]
        code = syntax.compiled(ast.Module([holder], []), name or "")
        for _ in range(2):
            code = next(c for c in code.co_consts if isinstance(c, types.CodeType))
        if sys.version_info >= (3, 11):
            code = code.replace(co_qualname=frame.code.co_qualname)
        cells = tuple(types.CellType(frame.variables.get(free)) for free in code.co_freevars)
        return functools.partial(_call, types.FunctionType(code, frame.globals, closure=cells))

    @property
    def inputs(self) -> dict[str, object]:
        """The variables that the step starts from."""
        used = {name for node in self.statements.body() for name in syntax.names_in(node)}
        used |= set(self.frame.code.co_varnames[:1] if "super" in used else ())
        variables = self.frame.variables | self._restored()
        return {name: value for name, value in variables.items() if name in used}

    @property
    def batch(self) -> list[object]:
        """The values from which it computes the loss."""
        restored, names = self._restored(), self.statements.sources_of_loss - {"self"}
        return [restored.get(name, self.frame.scope.get(name)) for name in names]

    @property
    def batch_sources(self) -> list[object]:
        """The iterators whose next item goes straight into a call, as in `model(**next(batches))`."""
        calls = (n for s in self.statements.body() for n in ast.walk(s) if isinstance(n, ast.Call))
        given = (
            n for call in calls for part in (*call.args, *call.keywords) for n in ast.walk(part)
        )
        draws = (
            n for n in given if isinstance(n, ast.Call) and syntax.callee(n) == "next" and n.args
        )
        return [] if self.repeats_pass else [look_up(n.args[0], self.frame.scope) for n in draws]

    def _restored(self) -> dict[str, object]:
        return {k: v for k, v in self.frame.carried.items() if k in self.statements.restored}


def _call(function: Function, variables: dict[str, object]) -> object:
    return function(**variables)


def _run_at_top_level(function: types.FunctionType, variables: dict[str, object]) -> object:
    function.__globals__.update(variables)
    function()
    return function.__globals__


def carried_names(code: types.CodeType, lasti: int, sources: Sources) -> frozenset[str]:
    """The variables that a loop reads for its loss, and rebinds for the last time before this place."""
    unit, frame = sources.locate(code)[0], FrameState(code, lasti, {}, {}, frozenset())
    if not frame.can_run_again or unit.tree is None or unit.is_outdated:
        return frozenset()
    return TrainingStep(frame, unit, sources.line_of(code, lasti), ()).statements.carried()


def steps_in(
    frames: list[FrameState], sources: Sources, needs: ReplayNeeds, repeats_pass: bool
) -> Iterator[TrainingStep]:
    """The steps to try, the least first."""
    stack = tuple((frame.code, frame.lasti, ()) for frame in frames)
    forward_only, count, has_backward = [], 0, False
    for depth, frame in reversed(list(enumerate(frames))):
        unit, line = sources.locate(frame.code)[0], sources.line_of(frame.code, frame.lasti)
        if not frame.can_run_again or unit.tree is None or unit.is_outdated:
            continue
        if scope_at(unit, line).name != function_name(frame.code.co_name):
            continue
        outer_frames = sources.frames(stack[:depth][::-1])
        step = TrainingStep(frame, unit, line, outer_frames, repeats_pass=repeats_pass)
        if not step.statements.path:
            continue
        if step.statements.has_lost_inputs and step.statements.loop is not None:
            return
        has_backward |= step.statements.differentiates
        if step.statements.is_closed and not has_backward:
            forward_only.append(step)
        elif step.statements.is_closed:
            yield from _variants(step, needs)
            count += 1
            if step.statements.loop is not None or count == _MAX_FRAMES:
                break  # the frames further out would start the whole training again
    loops = (
        at for at, s in enumerate(forward_only) if s.statements.loop and not s.frame.is_in_module
    )
    yield from forward_only[:1] + forward_only[1 : next(loops, len(forward_only)) + 1][-1:]


def _variants(step: TrainingStep, needs: ReplayNeeds) -> Iterator[TrainingStep]:
    has_loop = step.statements.loop is not None
    counts = [1, 2] if has_loop or step.frame.is_function else [1]
    may_widen = has_loop and step.statements.leaves_out
    if step.repeats_pass:  # another turn or another batch would have other numbers
        whole = dataclasses.replace(step, is_whole=True).statements
        counts, may_widen = [1], may_widen and whole.is_closed and not whole.draws_data()
    for is_whole in (False, True) if may_widen else (False,):
        for turns in reversed(counts) if needs.spans_steps else counts:
            yield dataclasses.replace(step, turns=turns, is_whole=is_whole)
        if needs.same_values_matter and not is_whole:
            longer = dataclasses.replace(step, prepares_batch=True)
            if longer.statements.chosen != step.statements.chosen:
                yield longer
