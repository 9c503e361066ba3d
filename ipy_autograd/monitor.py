"""The one owner of a recording, from its start to its end."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence

import torch

from .capture import CapturedStep, StepCapturer
from .code.source import Role, is_users, role_of
from .errors import contained
from .patches import Patches
from .record.evidence.ledger import Mode, Nan
from .record.recorder import Recorder, RuleSet, current_recorder
from .render.words import counted
from .replay.workspace import Workspace
from .rescue import Rescue
from .torchapi.internals import untraced

_KEPT_PASSES = 64


class Monitor:
    """Records one run. Inside another monitor, it shares that one's recorder and covers its own part."""

    def __init__(self, workspace: Workspace, rules: RuleSet) -> None:
        self._workspace, self._rules = workspace, rules
        self.recorder: Recorder | None = None
        self.roots: dict[int, types.CodeType] = {}
        """By id, the code that was running at the start. Stacks end there."""
        self.scope: types.FrameType | None = None
        """The user's outermost frame at a pass or an incident. By the time that a test's tensors need
        names, the test has returned."""
        self.step: CapturedStep | None = None
        self.latest_step: CapturedStep | None = None
        """One of the first passes, and then each whose number is a power of two. It outlasts the run."""
        self._passes = 0
        self.keeps_steps = False
        """Whether to capture the first step, for the trial of a fix. One that goes wrong always is."""
        self.on_wrong_pass: Callable[[], None] | None = None
        """While the watch is on, it is called as soon as a pass has gone wrong, with the recorder off."""
        self.is_explaining = False
        """That call is running, and may be replaying the step."""
        self.has_findings = False
        self.rescue = Rescue()
        self._is_own = self._is_due = False
        self._capturer = StepCapturer()
        self._undo = Patches()

    def start(self, light: bool = False) -> None:
        """With `light`, only some steps are observed in full."""
        if not (self._workspace.cells and self._workspace.is_interactive):
            stack = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
            self.roots = {id(c): c for c in stack if role_of(c.co_filename) is not Role.NOISE}
        outer = current_recorder()
        recorder = self.recorder = outer or Recorder(self._workspace.sources, self._rules)
        ledger, self._is_own = recorder.ledger, outer is None
        recorder.conclude()
        self._undo.callback(ledger.incidents.update, dict(ledger.incidents))
        ledger.incidents.clear()
        self._undo.set(ledger, "on_incident", self._keep_scope)
        self._undo.set(ledger, "on_training_pass", self._note_pass)
        self._undo.set(recorder, "after_pass", self._after_pass)
        self._undo.set(recorder.sampling, "is_on", light and (not outer or outer.sampling.is_on))
        self._counts, self._light_steps = self._count(), recorder.light_passes.count
        self._unseen = set(outer.unseen if outer else ())
        if outer is None:
            recorder.timeline.roots = self.roots
            self._undo.callback(recorder.close)
            recorder.start()
        else:
            recorder.set_mode(Mode.FULL)

    def end_cell(self) -> None:
        """Between two cells, nothing of ours is installed. The evidence stays."""
        if (recorder := self.recorder) is not None:
            recorder.stop()
            recorder.failed_call = None
            recorder.ledger.incidents.clear()
            recorder.unseen.clear()
        self._capturer = StepCapturer()

    def begin_cell(self) -> None:
        if self.recorder is not None:
            self.recorder.timeline.restart(self._workspace.sources.afresh())
            self.recorder.start()

    def suspend(self, briefly: bool = False) -> None:
        """For a program that gives no notice of its end. An outer monitor's recorder stays on.

        `briefly` promises another call. Light recording's wrappers then stay, and do nothing.
        """
        if self.recorder is not None and self._is_own:
            if briefly and self.recorder.ledger.mode is Mode.LIGHT:
                self.recorder.pause()
            else:
                self.recorder.stop()

    @contextlib.contextmanager
    def active(self, briefly: bool) -> Iterator[None]:
        """After `suspend`, record one more stretch of the same run."""
        try:
            if self.recorder is not None and self._is_own:
                self.recorder.install()
            yield
        finally:
            self.suspend(briefly)

    def lighten(self) -> None:
        """Go on as if started with `light`."""
        if self.recorder is not None and self._is_own:
            self.recorder.sampling.is_on = True
            self.recorder.set_mode(Mode.LIGHT)

    def stop(self) -> None:
        """End the recording, and drop its evidence."""
        if self.recorder is not None:
            self.recorder.sampling.end_cell(self.has_findings)
        self._undo.close()
        self.recorder = self.scope = None
        self._capturer = StepCapturer()

    @property
    def incidents(self) -> int:
        """How many the observers have noted so far. It costs nothing, unlike `has_incidents`."""
        return len(self.recorder.ledger.incidents) if self.recorder else 0

    @property
    def has_incidents(self) -> bool:
        """Whether concluding a run that raised nothing could find anything."""
        if self.recorder is None:
            return False
        self.recorder.conclude()
        return bool(self.recorder.ledger.incidents) or self.recorder.containment.failed

    @property
    def is_complete(self) -> bool:
        """Whether all of the run was recorded in full."""
        recorder = self.recorder
        if recorder is None or recorder.ledger.mode is Mode.LIGHT:
            return False
        return recorder.light_passes.count == self._light_steps

    @property
    def unseen(self) -> list[str]:
        """What the recording has missed, in sentences."""
        notes = self.recorder.unseen if self.recorder else ()
        return [note for note in notes if note not in self._unseen]

    @property
    def extent(self) -> str:
        """How much was recorded, in words."""
        if self.recorder is None:
            return ""
        calls, writes, passes = map(operator.sub, self._count(), self._counts)
        parts = counted(calls, "torch call"), counted(writes, "in-place write")
        return f"{parts[0]}, {parts[1]} and {counted(passes, 'backward pass', 'es')}"

    def _count(self) -> tuple[int, int, int]:
        assert self.recorder is not None
        writes = self.recorder.writes.count + self.recorder.light_writes.count
        return self.recorder.ledger.calls, writes, self.recorder.timeline.passes

    def _keep_scope(self) -> None:
        if self.roots:
            for frame, _ in traceback.walk_stack(sys._getframe()):
                self.scope = frame if is_users(frame.f_code) else self.scope
                if self.scope and id(frame.f_code) in self.roots:
                    break

    def _note_pass(self, leaves: Sequence[torch.Tensor], has_gone_wrong: bool, nan: Nan) -> None:
        assert self.recorder is not None
        if self.roots and self.scope is None:
            self._keep_scope()
        recorder, capturer = self.recorder, self._capturer
        self._passes = 1 if self.latest_step is None else self._passes + 1
        tells = recorder.sampling.is_on and self.on_wrong_pass is not None
        if has_gone_wrong or nan is not Nan.NONE:
            self.rescue.note_pass(recorder.ledger, leaves, self.roots, has_gone_wrong, nan)
        if has_gone_wrong and (tells or self.keeps_steps):
            self.step, self._is_due = capturer.capture(leaves, self.roots), tells
        elif self.keeps_steps and (self.latest_step is None or _is_kept(self._passes, recorder)):
            step = capturer.capture((), self.roots)
            if self.latest_step is None and not recorder.sampling.is_on:
                self.step = self.step or step
            self.latest_step = dataclasses.replace(step.without_globals(), number=self._passes)
        if tells or self.keeps_steps:
            capturer.note_pass(
                recorder.timeline.sources if recorder.ledger.mode is Mode.FULL else None
            )

    def forget_step(self) -> None:
        """Call it when the run has ended and its fixes have been tried."""
        self.step = None
        self.rescue.end_run()

    def _after_pass(self) -> None:
        self._tell_if_due()
        self.rescue.stop_if_due()

    def _tell_if_due(self) -> None:
        if self._is_due and self.recorder is not None and self.on_wrong_pass is not None:
            self._is_due, recorder = False, self.recorder
            recorder.conclude()
            recorder.stop()
            try:
                self.is_explaining = True
                with contained(), untraced():  # a counter of ops round the loop must not count ours
                    self.on_wrong_pass()
            finally:
                self.is_explaining = False
                recorder.install()


def _is_kept(number: int, recorder: Recorder) -> bool:
    return not number & (number - 1) or (number <= _KEPT_PASSES and not recorder.sampling.is_on)
