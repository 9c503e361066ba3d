"""Tries the steps of a fix as the user will run them, and keeps the best way that does no harm."""

from __future__ import annotations

import math
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...code.source import Sources, function_name, unedited_lines
from ...libraries import tqdm
from ...objects import has_history, locals_of
from ...patches import Patches
from ...record.observer import BackwardPass, PendingWrite
from ...render.words import joined
from ...replay.changes import Change, Moment, TrialObserver
from ...replay.plans import CellPlan
from ...replay.snapshot.tensors import is_alias_node
from ...report import Frame
from ...torchapi import internals
from ...torchapi.calls import Args, Call, Kwargs
from ..trials.checksums import Checksum, checksum, distance, of_numbers
from ..trials.runner import Runner, TrialRun
from .failed_run import FailedRun
from .procedure import ENTERED, FAILED, PASSED, REPEATED, REWOUND, WALKED, Procedure
from .writing import StepWriter, Way

_MOST_PASSES, _MOST_CALLS, _MOST_SECONDS = 40, 4000, 1.0
"""Past the failed statement, the trial of the steps ends at the first of these limits."""
TOO_LONG = "go on for longer than a trial may"
_UNTRIED = (
    "These steps were not tried. If the code that they compute again does more than compute, that "
    "happens a second time."
)


@dataclass
class Followed:
    """The steps of a fix, and the trial that went past the failed statement, if one did."""

    procedure: Procedure
    run: TrialRun | None = None
    meets_old_graph: bool = False


class Follower:
    """Finds the steps for the fixes of the finding behind an error."""

    def __init__(self, runner: Runner, failed: FailedRun) -> None:
        self._runner, self._failed = runner, failed

    def untried(self, writer: StepWriter) -> Procedure:
        """The best way that the text alone does not rule out."""
        with internals.unobserved():
            if reason := writer.obstacle():
                return writer.without_continuing(reason)
            for way in Way:
                if procedure := writer.continuing(way, None):
                    return procedure.losing(_UNTRIED if procedure.repeats else "")
            return writer.without_continuing(_reason(writer, "its steps could not be tried"))

    def follow(self, writer: StepWriter, is_same: bool) -> Followed:
        """`is_same` says that the fix is said to change no result."""
        with internals.unobserved():
            if reason := writer.obstacle():
                return Followed(writer.without_continuing(reason))
        reason, walks_again, ways = "what it needs to go on has been overwritten", True, list(Way)
        while ways:
            with internals.unobserved():
                procedure = writer.continuing(ways[0], walks_again)
            if procedure is None:
                ways.pop(0)
                continue
            if not procedure.can_be_tried:
                return Followed(procedure)
            run, seen = self._run(procedure, writer)
            if seen.undoes:
                reason, ways = (
                    "the error has left a `with` block that changes tensors or files on its way in or out",
                    [],
                )
            elif not seen.has_passed and seen.part == WALKED or seen.walk_has_effects:
                walks_again = False
            elif seen.repeated:
                reason = f"that would change {joined(seen.repeated[:3])} a second time"
                ways.pop(0)
            elif run and _raises_after(run, procedure.cut_loop):
                reason = "what follows its loop fails without the items that were left"
                ways.pop(0)
            elif seen.has_passed:
                told = procedure.losing(*self._told(procedure, seen, is_same))
                return Followed(told, run, seen.meets_old_graph)
            elif run is None and not self._runner.was_refused:
                return Followed(self.untried(writer))
            else:
                reason = "the steps that would do so failed in their trial"
                ways.pop(0)
        with internals.unobserved():
            return Followed(writer.without_continuing(_reason(writer, reason)))

    def _run(self, procedure: Procedure, writer: StepWriter) -> tuple[TrialRun | None, _Measure]:
        cells = [piece.as_cell() for piece in procedure.pieces]
        owners = list(last_good.owners) if (last_good := self._failed.last_good) else []
        plan = CellPlan(
            cells=cells, files=writer.swaps.files, resumed=procedure.resumed, objects=owners
        )
        measures = []

        def measure() -> list[TrialObserver]:
            measures.append(_Measure(procedure, self._failed, self._runner))
            return [measures[-1]]

        run = self._runner.run(plan, observers=measure, diagnose=False, only_errors=True)
        if run and run.failed and not run.error and measures[-1].has_passed:
            run = self._runner.run(
                plan, observers=measure, only_errors=True
            )  # to explain its error
        return run, measures[-1] if measures else _Measure(procedure, self._failed, self._runner)

    def _told(self, procedure: Procedure, seen: _Measure, is_same: bool) -> list[str]:
        sentences, before = [], self._failed.backward.loss
        if seen.meets_nan:
            sentences.append("In the trial of these steps, a later pass was not finite again.")
        if seen.updated:
            sentences.append(
                f"Computing the failed pass again updates the running state of "
                f"{joined(seen.updated[:3])} once more."
            )
        if seen.replaced:
            sentences.append(f"The steps replace the values of {joined(seen.replaced[:6])}.")
        has_loss = before is not None and seen.loss is not None and math.isfinite(before)
        if seen.has_drawn:
            sentences.append("The failed pass is computed again with new random numbers.")
        elif is_same and has_loss and not math.isclose(before or 0, seen.loss or 0, rel_tol=1e-4):
            sentences.append(
                f"What the failed pass read has changed since, so its loss is now {seen.loss:.4g} "
                f"instead of {before:.4g}."
            )
        if seen.walk_draws and procedure.shuffled:
            sentences.append(
                f"The items that are left of {joined(procedure.shuffled)} are drawn anew, so some "
                "that were used in this round may come again."
            )
        elif seen.walk_draws:
            sentences.append(
                "Taking the loop's items again draws a random number, so later draws differ."
            )
        return sentences


def _raises_after(run: TrialRun, loop: frozenset[str]) -> bool:
    """An error inside the loop is not for lack of its items."""
    if not (loop and run.ended and run.ended.raised):
        return False
    return loop.isdisjoint(frame.source.strip() for frame in run.ended.frames)


def _reason(writer: StepWriter, otherwise: str) -> str:
    return (
        "a new call would repeat what the failed call had done"
        if writer.is_inside_a_call
        else otherwise
    )


class _Measure(TrialObserver):
    """Watches one trial of steps. Afterwards it holds only names, numbers and flags."""

    def __init__(self, procedure: Procedure, failed: FailedRun, runner: Runner) -> None:
        self._procedure, self._failed, self._namespace = procedure, failed, runner.live.namespace
        self._sources: Sources = runner.planner.sources
        self.part = ""
        self.has_passed = self.has_drawn = self.walk_draws = self.walk_has_effects = False
        self.meets_nan = self.meets_old_graph = False
        """After the failed statement, a pass came to a used-up graph, which a transaction hides."""
        self.repeated: list[str] = []
        """What the steps change that the failed run had changed already."""
        self.updated: list[str] = []
        """The models whose own state the repeated forward pass moves on."""
        self.replaced: list[str] = []
        """The older variables that get other values."""
        self.loss: float | None = None
        self.undoes = False
        """A `with` block that the steps enter again writes to older tensors or files on its way in or out."""
        self._moment: Moment | None = None
        self._calls = self._passes = 0
        with internals.unobserved():
            near = (value for one in runner.lives(procedure.resumed) for value in one.everything)
            tensors = (held.value for held in near if internals.is_tensor(held.value))
            self._used_up = [
                t for t in tensors if has_history(t) and failed.backward.has_used_up(t)
            ]
            frames = procedure.resumed
            variables = frames[-1].variables if frames else self._namespace
            scopes = (self._namespace, *(frame.variables for frame in frames))
            self._bars = {f"`{k}`" for one in scopes for k, v in one.items() if tqdm.is_bar(v)}
            """Their own thread changes them now and then, and nothing is lost by that."""
            names = sorted(procedure.remade | procedure.older)
            self._data = {name: _digest(variables.get(name)) for name in names}

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        with internals.unobserved():
            self._old_nodes = {internals.grad_fn(tensor) for tensor in self._used_up}
        self._used_up = []
        patches.callback(self._old_nodes.clear)
        patches.callback(setattr, self, "_moment", None)

    def at_mark(self, part: str) -> None:
        if part == REWOUND and self._failed.last_good is not None:
            self._failed.last_good.restore(variables=True)
        elif self.has_passed or (self.part, part) in ((REPEATED, REPEATED), (REPEATED, FAILED)):
            self.part = part
        else:
            self._close_part()
            self.part = part
            self._moment = self.access.now() if part in (REPEATED, WALKED, ENTERED) else None
        if part == FAILED:
            self._watch_failing_line()
        if part == PASSED and not self.has_passed:
            self.has_passed, self._passed_at = True, time.monotonic()

    def _watch_failing_line(self) -> None:
        """What the failed statement does before it comes to the error, it has done before."""
        if self._failed.has_used_graph:
            return
        lines, frame = self.access.lines, self._failed.position.innermost

        def on_line(running: types.FrameType, lasti: int, is_new_line: bool) -> None:
            if is_new_line and frame is not None and self._is_at(running, frame):
                self._close_part()

        caller = self._procedure.resumed[-1].code.co_name if self._procedure.resumed else "<module>"
        if frame is None or frame.function.rpartition(".")[2] == caller or not lines(on_line):
            self._close_part()

    def _is_at(self, running: types.FrameType, frame: Frame) -> bool:
        if self._moment is None or not frame.function.endswith(
            function_name(running.f_code.co_name)
        ):
            return False
        unit, shift = self._sources.locate(running.f_code)
        old = self._sources.unit_of(frame)
        line = unedited_lines(old.text, unit.text).get(running.f_lineno + shift)
        is_edited = frame.line not in unedited_lines(old.text, unit.text).values()
        return line >= frame.line if line is not None else is_edited

    def _close_part(self) -> None:
        moment, self._moment = self._moment, None
        if moment is None:
            return
        if self.part == ENTERED:
            if self.access.watchdog.diverted[moment.diverted :]:
                self._refuse_block()
            return
        changes = self.access.changes_since(moment)
        changes = [one for one in changes if one.subject not in self._procedure.appended]
        has_drawn = self.access.has_drawn_since(moment)
        if self.part == WALKED:
            self.walk_has_effects |= bool(changes)
            self.walk_draws |= has_drawn
            return
        changes = [one for one in changes if one.subject not in self._bars]
        with internals.unobserved():
            for name in self._changed_data():
                if name in self._procedure.remade:
                    changes.append(Change(f"`{name}`"))
                else:
                    self.replaced.append(f"`{name}`")
        self.has_drawn |= has_drawn
        self.repeated += dict.fromkeys(c.subject for c in changes if not c.is_part_of_forward)
        self.updated += dict.fromkeys(c.subject for c in changes if c.is_part_of_forward)
        if self.repeated:
            self.access.watchdog.refuse("repeat what the failed run has done")

    def _changed_data(self) -> Iterator[str]:
        if self.part == REPEATED and self._procedure.repeats:
            return  # a later part of the recomputation may yet fill them
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        rest = next((f for f in stack if f.f_code.co_name.startswith("_rest_of_")), None)
        variables = locals_of(rest) if rest else self._namespace
        for name, before in self._data.items():
            if distance(_digest(variables.get(name)), before) > 1e-5:
                yield name

    def before_backward(self, backward: BackwardPass) -> None:
        if internals.in_backward():
            return
        is_old = any(is_alias_node(node) and node in self._old_nodes for node in backward.nodes)
        if self.has_passed:
            self._passes += 1
            self.meets_old_graph |= is_old
            return
        if is_old:
            self.access.watchdog.refuse("go through a graph that is used up")
        if self.part == FAILED and self._moment is not None and self._may_have_failed(backward):
            root = next(filter(internals.is_tensor, backward.roots), None)
            self.loss = root.item() if root is not None and root.numel() == 1 else None
            self._close_part()
        elif self.part == REPEATED and backward.accumulates:
            self.repeated.append("the gradients")
            self.access.watchdog.refuse("repeat a backward pass")

    def _may_have_failed(self, backward: BackwardPass) -> bool:
        """A statement may take a derivative on its way to the `backward` that failed."""
        frame = self._failed.position.innermost
        return backward.accumulates or frame is None or "backward" not in frame.source

    def before_write(self, call: Call, write: PendingWrite, args: Args, kwargs: Kwargs) -> None:
        is_older = self.access.tensors.is_older(internals.storage_of(write.tensor))
        if self.part == ENTERED and is_older:
            self._refuse_block()

    def _refuse_block(self) -> None:
        self.undoes = True
        self.access.watchdog.refuse("enter a block again whose exit has had effects")

    def after_backward(self, backward: BackwardPass) -> None:
        if (reading := backward.reading) and not self.ledger.health.scaling.has_scaler:
            self.meets_nan |= self._failed.last_good is not None and not reading.is_finite

    def before_call(self, func: object, args: object, kwargs: object) -> None:
        if self.has_passed and not internals.in_backward():
            self._calls += 1
            is_long = time.monotonic() - self._passed_at > _MOST_SECONDS
            if is_long or self._calls > _MOST_CALLS or self._passes >= _MOST_PASSES:
                self.access.watchdog.refuse(TOO_LONG)


def _digest(value: Any) -> Checksum:
    """Of a tensor, its values. Of a container, its length and that of each container in it."""
    if internals.is_tensor(value):
        return checksum(value)
    if type(value) not in (list, dict):
        return of_numbers([])
    items = value.values() if type(value) is dict else value
    return of_numbers([len(one) for one in (value, *items) if type(one) in (list, dict)])
