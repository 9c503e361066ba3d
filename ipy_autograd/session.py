"""The conductor: takes one run from its start to its report. Every front door goes through it."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import rules
from .code.source import Role, entries, is_users, role_of
from .fixes.runner import Runner
from .fixes.trial import with_fixes
from .latest import publish
from .patches import Patches
from .record.context import RunContext
from .record.environment import environment_of
from .record.recorder import OTHER_THREADS, Recorder, RuleSet, current_recorder
from .render.words import cells_text, counted
from .replay.agreement import RunSummary
from .replay.frames import frames_of_error
from .replay.guard import effects
from .replay.planning import Planner
from .replay.rivals import suspects
from .replay.search import ReplaySearch
from .replay.transaction import Replayer
from .replay.workspace import Budget, Workspace
from .report import MAX_SUSPECTS, Replay, Report
from .rules.analysis import training_logs
from .rules.learning import why
from .torchapi import internals
from .version import __version__

Show = Callable[[Report], None]


class Session:
    """`start` records, if the run is yet to come. `conclude` gives the report, as often as the run
    has parts, and `replay` and `find_fixes` add to it. Of a failure it keeps only plain data."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.report = Report()
        every = rules.by_kind().values()
        self._rules = RuleSet([kind for rule in every for kind in rule.observers], rules.classify)
        self._recorder: Recorder | None = None
        self._roots: dict[int, types.CodeType] = {}
        self._scope: types.FrameType | None = None
        self._undo = Patches()
        self.parameters: why.Remembered = {}
        """What the recording has shown of each parameter."""

    def start(self, light: bool = False) -> None:
        """Inside another session it shares that one's recorder, and reports on its own part.

        With `light`, only some steps are observed in full.
        """
        if not self.workspace.cells:  # stacks begin where the session did, whoever called that
            stack = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
            self._roots = {id(c): c for c in stack if role_of(c.co_filename) is not Role.NOISE}
        outer = current_recorder()
        recorder = self._recorder = outer or Recorder(self.workspace.sources, self._rules)
        ledger, self._is_own = recorder.ledger, outer is None
        recorder.conclude()
        self._undo.callback(ledger.incidents.update, dict(ledger.incidents))
        ledger.incidents.clear()
        self._undo.set(ledger, "on_incident", self._keep_scope)
        self._undo.set(recorder, "light", light and (outer is None or outer.light))
        self._counts, self._light_steps = _counts(recorder), recorder.light_steps
        self._unseen = set(outer.unseen if outer else ())
        if outer is None:
            recorder.timeline.roots = self._roots
            self._undo.callback(recorder.close)
            recorder.start()
        else:
            recorder.set_full(True)

    def pause(self) -> None:
        """Between two cells, nothing of ours is installed. The evidence stays."""
        if (recorder := self._recorder) is not None:
            recorder.stop()
            recorder.failed_call = None
            recorder.ledger.incidents.clear()
            recorder.unseen.clear()

    def resume(self) -> None:
        if self._recorder is not None:
            self._recorder.timeline.restart(self.workspace.sources.afresh())
            self._recorder.start()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """After `suspend`, record one more stretch of the same run."""
        try:
            if self._recorder is not None and self._is_own:
                self._recorder.install()
            yield
        finally:
            self.suspend()

    def suspend(self) -> None:
        """For a program that gives no notice of its end. An outer session's recorder stays on."""
        if self._recorder is not None and self._is_own:
            self._recorder.stop()

    def lighten(self) -> None:
        """Go on as if started with `light`."""
        if self._recorder is not None and self._is_own:
            self._recorder.light = True
            self._recorder.set_full(False)

    @property
    def has_incidents(self) -> bool:
        """Whether concluding a run that raised nothing could find anything."""
        if self._recorder is None:
            return False
        self._recorder.conclude()
        return bool(self._recorder.ledger.incidents) or self._recorder.containment.failed

    def _keep_scope(self) -> None:
        """A test that a fixture checks has returned by the time that its tensors need names."""
        for frame, _ in traceback.walk_stack(sys._getframe()) if self._roots else ():
            self._scope = frame if is_users(frame.f_code) else self._scope
            if self._scope and id(frame.f_code) in self._roots:
                break

    def stop(self) -> None:
        """End the recording, and drop its evidence."""
        self._undo.close()
        self._recorder = self._scope = None

    def conclude(self, error: BaseException | None) -> Report:
        """Diagnose the run so far, without running anything."""
        recorder, self._message = self._recorder, rules.classify(error)
        sources = self.workspace.sources
        self._is_whole = (
            recorder is not None
            and recorder.light_steps == self._light_steps
            and recorder.ledger.full
        )
        self.has_failed = recorder is not None and recorder.containment.failed
        """A bug of ours has ended the recording."""
        if recorder is not None:
            recorder.conclude()
        context = RunContext(error, self._message, sources, self._variables(error), recorder)
        context.roots_of_stacks = self._roots
        try:
            with internals.unobserved():
                context.first_message, context.cells = self._message, self.workspace.that_ran
                found = rules.survey(context)
                self._first = RunSummary.of(context, found.findings)
                unchecked = training_logs.unchecked(context) if recorder else ""
                self.parameters = why.remember(context) if self.workspace.cells else {}
                environment = environment_of(context, __version__)
        finally:
            context.close()
        self._is_whole &= not self._first.hints.compiled
        self._planner = Planner(self.workspace, self._first.hints)
        unseen = [note for note in recorder.unseen if note not in self._unseen] if recorder else []
        self._notes = dict.fromkeys([*unseen, *internals.missing()])
        self._shift, self._restored = "", True
        checked = _checked(_counts(recorder), self._counts) if recorder else ""
        self.report = Report(self._first.error, findings=self._first.findings, checked=checked)
        ended_by = type(error).__name__ if error is not None and not self._message else ""
        return self.update(
            ended_by=ended_by,
            environment=environment,
            hints=found.hints,
            silenced=found.silenced,
            unchecked=unchecked,
        )

    def remember(self) -> why.Remembered:
        """Like `parameters`, for a recording that goes on."""
        context = RunContext(
            None, None, self.workspace.sources, self.workspace.namespace, self._recorder
        )
        with internals.unobserved(), contextlib.closing(context):
            return why.remember(context)

    def _variables(self, error: BaseException | None) -> Mapping[str, object]:
        if not self._roots:
            return self.workspace.namespace
        frames = (entry.tb_frame for entry in entries(error.__traceback__ if error else None))
        scope = next((frame for frame in frames if is_users(frame.f_code)), self._scope)
        return {**scope.f_globals, **scope.f_locals} if scope else {}

    def _summarise(self, context: RunContext) -> RunSummary:
        context.first_message, context.history = self._message, self.workspace.that_ran
        return RunSummary.of(context, rules.diagnose(context))

    def update(self, note: str = "", **changes: Any) -> Report:
        self._notes[note] = None
        replay = dataclasses.replace(
            changes.pop("replay", self.report.replay), restored=self._restored
        )
        notes = tuple(filter(None, (*self._notes, self._shift)))
        self.report = dataclasses.replace(self.report, replay=replay, notes=notes, **changes)
        return self.report

    @property
    def wants_replay(self) -> bool:
        """Whether a replay could add to what is known."""
        if not (
            self.report.findings and self.report.findings[0].incomplete and self.workspace.cells
        ):
            return False
        return not self._is_whole or self._planner.starts_earlier()

    def investigate(
        self,
        error: BaseException | None,
        budget: Budget | None,
        try_fixes: bool,
        show: Sequence[Show],
    ) -> None:
        """Replay, then try fixes. Each step's result is published and shown before the next starts.

        Without a budget, nothing is run.
        """
        first_facts, diagnosis, fixes = show
        replayer = Replayer(self.workspace, self._rules, budget) if budget else None
        try:
            if self.wants_replay and replayer:
                first_facts(self.report)
                self._replay(error, replayer)
            elif self.wants_replay:
                self.update(replay=Replay("skipped", "auto_replay is off", offer="run it"))
            self._say_what_next()
        finally:
            self._publish(replayer, diagnosis)
        try:
            self.find_fixes(replayer if try_fixes else None)
        finally:
            self._publish(replayer, fixes)
        if replayer and self.report.findings and gc.isenabled():
            gc.collect()  # replays collect only their own garbage, which resets Python's schedule

    @property
    def wants_recording(self) -> bool:
        """Whether the error is unexplained, and a recording of the next run could explain it."""
        if self._is_whole and OTHER_THREADS in self._notes:
            return False  # another recording would miss the same work
        return self.wants_replay and bool(self.report.error) and not self.report.findings[0].culprit

    def _say_what_next(self) -> None:
        if not self.wants_recording:
            self.update(next_step="")
            return
        first, *others = self.report.findings
        story, bound = self._planner.story(), self.workspace.record_cells
        if not first.suspects:
            found = suspects(self._planner.scopes(story), self._first.hints, self.workspace.sources)
            failing = self._first.failure and self._first.failure.user_frame.place
            found = [site for site in found if site.user_frame.place != failing or len(found) == 1]
            first = dataclasses.replace(
                first, suspects=tuple(found) if len(found) <= MAX_SUSPECTS else ()
            )
        text = "Run the cell again and it will be recorded."
        if story[1:]:
            text = f"Run {cells_text(story)} again and they will be recorded."
        text += (
            f" That ends once this error is explained or gone, or after {counted(bound, 'cell')}."
        )
        by_hand = "To record a first run, start the cell with `%%autograd_check`."
        self.update(findings=(first, *others), next_step=text if bound else by_hand)

    def _publish(self, replayer: Replayer | None, show: Show) -> None:
        if replayer is not None and replayer.harm:
            self._notes.update(replayer.harm)
            self._restored = False
        publish(self.update())
        show(self.report)

    def _replay(self, error: BaseException | None, replayer: Replayer) -> None:
        first = self._first
        search = ReplaySearch(first, self.report.findings, self._planner, replayer, self._summarise)
        with internals.unobserved():
            frames = frames_of_error(error) if error else []
        replay = search.run(frames, recorded=self._is_whole)
        then, now = first.failure.iteration if first.failure else "", search.iteration
        shift = f"The loop counts shown are those of the replay, which failed at {now}"
        self._shift = f"{shift}; your run failed at {then}." if then and now and then != now else ""
        if then and not now and replay.status == "reproduced":
            self._shift = f"Your run failed at {then}."
        self.update(replay=replay, findings=search.findings)

    def find_fixes(self, replayer: Replayer | None = None) -> Report:
        """Propose fixes, and try those that the replayer has time for."""
        if replayer is not None and (
            effects.obstacle() or effects.busy_thread(self.workspace.sources)
        ):
            replayer = None
        policies = {kind: rule.fixing for kind, rule in rules.by_kind().items()}
        runner = Runner(self._planner, replayer, rules.diagnose)
        with contextlib.closing(runner.live):
            return self.update(findings=with_fixes(self.report, runner, policies))


def _counts(recorder: Recorder) -> tuple[int, int, int]:
    return recorder.calls, recorder.writes.count, recorder.timeline.passes


def _checked(now: tuple[int, int, int], start: tuple[int, int, int]) -> str:
    calls, writes, passes = (after - before for after, before in zip(now, start, strict=True))
    parts = counted(calls, "torch call"), counted(writes, "in-place write")
    return f"{parts[0]}, {parts[1]} and {counted(passes, 'backward pass', 'es')}"
