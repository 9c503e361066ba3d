"""Takes one run from its start to its report. Every front door goes through a `Session`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from . import rules
from .code.source import entries, is_users
from .fixes.baselines import Baselines
from .fixes.runner import Runner
from .fixes.staleness import fingerprints
from .fixes.steps.failed_run import FailedRun
from .fixes.trial import with_fixes
from .latest import publish
from .libraries import pytorch_lightning
from .monitor import Monitor
from .objects import locals_of
from .patches import nothing
from .record.containment import COMPILED_CODE
from .record.context import RunContext
from .record.environment import environment_of
from .record.health import Growth
from .record.observers.nonfinite import BadGradient
from .record.recorder import OTHER_THREADS, RuleSet
from .render.words import cells_text, counted
from .replay.agreement import RunSummary
from .replay.frames import FrameState, frames_of_error
from .replay.guard import effects
from .replay.planning import Planner
from .replay.rivals import suspects
from .replay.running import Plan
from .replay.search import ReplaySearch
from .replay.step import EXTRA_TURNS, steps_in
from .replay.transaction import Replayer
from .replay.workspace import Budget, Workspace
from .report import MAX_SUSPECTS, Finding, Replay, Report
from .rules.analysis import training_logs
from .rules.learning import why
from .torchapi import internals
from .torchapi.message import Message
from .version import __version__

Show = Callable[[Report], None]
_REPLAY_IS_OFF = "auto_replay is off"
_EAGER = "Found by running a step again without compilation."


def rule_set() -> RuleSet:
    observers = [kind for rule in rules.by_kind().values() for kind in rule.observers]
    return RuleSet(observers, rules.classify)


class Session:
    """One run and its diagnosis.

    `monitor` records the run, if it is yet to come. `conclude` gives the report without running
    anything, and `investigate` adds to it by replays and trials. Afterwards the session keeps only
    plain data.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.report = Report()
        self._rules = rule_set()
        self.monitor = Monitor(workspace, self._rules)
        self.parameters: why.Remembered = {}
        """What the recording has shown of each parameter."""
        self.fingerprints: dict[str, int] = {}
        """Of the variables that the fixes' steps read."""
        self.has_failed = False
        """A bug of ours has ended the recording."""
        self.model: object = None
        """Stands for the model that the run trained."""
        self._message: Message | None = None
        self._is_complete = self._has_compiled_code = False
        self._notes: dict[str, None] = {}
        self._shift, self._restored, self._verified = "", True, True
        self._told_early: list[Finding] = []
        self._met: list[Plan] = []
        """The replays that met the fault again."""
        self._frames: list[FrameState] = []
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []

    def tell_at_once(self, show: Show, budget: Callable[[], Budget | None]) -> None:
        """While the watch is on, explain a pass that goes wrong before the run goes on."""
        self.monitor.on_wrong_pass = functools.partial(self._explain_pass, show, budget)

    def _explain_pass(self, show: Show, budget: Callable[[], Budget | None]) -> None:
        recorder, earlier, self._told_early = self.monitor.recorder, self._told_early, []
        assert recorder is not None
        urgent = [f for f in self.conclude(None).findings if rules.by_kind()[f.kind].is_urgent]
        self.update(findings=tuple(urgent), hints=())
        is_open = bool(urgent) and urgent[0].incomplete and not self._is_complete
        if is_open and (allowed := budget()):
            replayer = Replayer(self.workspace, self._rules, allowed)
            self._replay(None, replayer, only_steps=True)
            self._note_harm(replayer)
            if not self.workspace.cells:  # a script has no magics to offer
                self.update(replay=dataclasses.replace(self.report.replay, offer=""))
        elif is_open:
            self.update(replay=Replay("skipped", _REPLAY_IS_OFF))
        for key, incident in list(recorder.ledger.incidents.items()):
            if isinstance(incident, (BadGradient, Growth)):
                del recorder.ledger.incidents[key]
        settled = (dataclasses.replace(f, incomplete=False) for f in self.report.findings)
        self._told_early = [*earlier, *settled]
        if urgent:
            publish(self.update())
            show(self.report)

    @property
    def has_incidents(self) -> bool:
        return bool(self._told_early) or self.monitor.has_incidents

    def conclude(self, error: BaseException | None) -> Report:
        """Diagnose the run so far, without running anything."""
        monitor, self._message = self.monitor, rules.classify(error)
        recorder = monitor.recorder
        self.has_failed = recorder is not None and recorder.containment.failed
        if recorder is not None:
            recorder.conclude()
        variables = self._variables(error)
        context = RunContext(error, self._message, self.workspace.sources, variables, recorder)
        context.roots_of_stacks = monitor.roots
        with contextlib.closing(context), internals.unobserved():
            context.first_message, context.cells = self._message, self.workspace.that_ran
            found = rules.survey(context)
            self._first = RunSummary.of(context, found.findings)
            self._reached = self._first.reached
            unchecked = training_logs.summary(context) if recorder else ""
            self.parameters = why.remember(context) if self.workspace.cells else {}
            self._optimizers, self.model = training_logs.trained(context)
            environment = environment_of(context, __version__)
        self._rules = self._rules._replace(probes_every_op=self._first.needs.same_values_matter)
        self._has_compiled_code = COMPILED_CODE in monitor.unseen
        is_hidden = self._first.needs.compiled or (self._has_compiled_code and error is None)
        self._is_complete = monitor.is_complete and not is_hidden
        self._planner = Planner(self.workspace, self._first.needs)
        self._notes = dict.fromkeys([*monitor.unseen, *internals.missing()])
        of_error, early = found.findings[: bool(self._message)], self._told_early
        self._shift = ""
        if not early:  # or else the replay of that pass is still the report's
            self._restored = self._verified = True
        others = (
            f for f in found.findings[len(of_error) :] if f.kind not in {e.kind for e in early}
        )
        if any(e.culprit and e.kind == f.kind and not f.culprit for e in early for f in of_error):
            of_error = (dataclasses.replace(of_error[0], unknown=""),)  # it is told just below
        replay = self.report.replay if early and not of_error else Replay()
        findings = (*of_error, *early, *others)
        self.report = Report(self._first.error, replay, findings, monitor.extent)
        return self.update(
            ended_by=type(error).__name__ if error is not None and not self._message else "",
            environment=environment,
            hints=found.hints,
            silenced=found.silenced,
            unchecked=unchecked,
        )

    def remember(self) -> why.Remembered:
        """Like `parameters`, for a recording that goes on."""
        workspace = self.workspace
        context = RunContext(
            None, None, workspace.sources, workspace.namespace, self.monitor.recorder
        )
        with internals.unobserved(), contextlib.closing(context):
            return why.remember(context)

    def _variables(self, error: BaseException | None) -> Mapping[str, object]:
        if not self.monitor.roots:
            return self.workspace.namespace
        frames = (entry.tb_frame for entry in entries(error.__traceback__ if error else None))
        scope = next((frame for frame in frames if is_users(frame.f_code)), self.monitor.scope)
        return {**scope.f_globals, **locals_of(scope)} if scope else self.workspace.namespace

    def _survey_replay(self, context: RunContext) -> rules.Survey:
        context.first_message, context.history = self._message, self.workspace.that_ran
        if context.is_step:
            training_logs.assume_steps(context, filter(None, (ref() for ref in self._optimizers)))
        return rules.survey(context)

    def _summarise(self, context: RunContext) -> RunSummary:
        return RunSummary.of(context, self._survey_replay(context).findings)

    def _findings_and_hints(self, context: RunContext) -> tuple[Finding, ...]:
        found = self._survey_replay(context)
        return *found.findings, *found.hints

    def update(self, note: str = "", **changes: Any) -> Report:
        self._notes[note] = None
        replay = changes.pop("replay", self.report.replay)
        replay = dataclasses.replace(replay, restored=self._restored, verified=self._verified)
        notes = tuple(filter(None, (*self._notes, self._shift)))
        self.report = dataclasses.replace(self.report, replay=replay, notes=notes, **changes)
        return self.report

    @property
    def wants_replay(self) -> bool:
        """Whether a replay could add to what is known."""
        findings = self.report.findings
        if not (findings and findings[0].incomplete and self.workspace.cells):
            return False
        return not self._is_complete or self._planner.starts_earlier()

    @property
    def wants_recording(self) -> bool:
        """Whether the error is unexplained, and a recording of the next run could explain it."""
        if self._is_complete and OTHER_THREADS in self._notes:
            return False  # another recording would miss the same work
        return self.wants_replay and bool(self.report.error) and not self.report.findings[0].culprit

    def investigate(
        self,
        error: BaseException | None,
        budget: Budget | None,
        try_fixes: bool,
        show: Sequence[Show],
    ) -> None:
        """Replay, then try fixes. Each result is published and shown before the next part starts.

        Without a budget, nothing is run.
        """
        first_facts, diagnosis, fixes = show
        replayer = Replayer(self.workspace, self._rules, budget) if budget else None
        try:
            try:
                if self.wants_replay and replayer:
                    first_facts(self.report)
                    self._replay(error, replayer)
                elif self.wants_replay:
                    self.update(replay=Replay("skipped", _REPLAY_IS_OFF, offer="run it"))
                elif replayer and self._has_compiled_code and error is None:
                    self._look_inside_compiled_code(replayer)
                self._say_what_next()
            finally:
                self._publish(replayer, diagnosis)
            try:
                self.find_fixes(replayer if try_fixes else None, error)
            finally:
                self._publish(replayer, fixes)
        finally:
            # The plans and the trials are cycles, and must not keep the user's tensors alive.
            for frame in self._frames:
                frame.variables.clear()
                frame.carried.clear()
            self._frames, self._met, self.monitor.step = [], [], None

    def _say_what_next(self) -> None:
        if not self.wants_recording:
            self.update(next_step="")
            return
        first, *others = self.report.findings
        story, bound = self._planner.story(), self.workspace.record_cells
        if not first.suspects:
            found = suspects(self._planner.scopes(story), self._first.needs, self.workspace.sources)
            failing = self._first.failure and self._first.failure.user_frame.place
            found = [site for site in found if site.user_frame.place != failing or len(found) == 1]
            first = dataclasses.replace(
                first, suspects=tuple(found) if len(found) <= MAX_SUSPECTS else ()
            )
        text = "Run the cell again and it will be recorded."
        if story[1:]:
            text = f"Run {cells_text(story)} again and they will be recorded."
        elif self.report.checked:
            text = (
                "The cause may be in an earlier cell. Run that cell and this one again, and both "
                "will be recorded."
            )
        text += (
            f" That ends once this error is explained or gone, or after {counted(bound, 'cell')}."
        )
        by_hand = "To record a first run, start the cell with `%%autograd_check`."
        self.update(findings=(first, *others), next_step=text if bound else by_hand)

    def _note_harm(self, replayer: Replayer | None) -> None:
        if replayer is not None:
            self._notes.update(replayer.harm)
            self._restored &= not replayer.harm
            self._verified &= replayer.verifier.is_complete

    def _publish(self, replayer: Replayer | None, show: Show) -> None:
        self._note_harm(replayer)
        publish(self.update())
        show(self.report)

    def _step_plans(self, error: BaseException | None) -> Iterator[Plan]:
        """The training steps of the failed frames, or else of the frames that the monitor kept."""
        captured = self.monitor.step
        if error is not None and self._message:
            with internals.unobserved():
                frames, prepare, repeats_pass = frames_of_error(error), nothing, False
        elif captured is not None:
            frames, prepare = captured.frames, captured.prepare  # type: ignore[assignment]
            repeats_pass = bool(captured.leaves)
        else:
            return
        self._frames += frames
        stage = pytorch_lightning.stage_of(frame.variables.get("self") for frame in frames)
        resume = functools.partial(pytorch_lightning.undo_teardown, *stage) if stage else nothing
        for step in steps_in(frames, self.workspace.sources, self._first.needs, repeats_pass):
            yield Plan([], step=step, prepare=prepare, resume=resume)

    def _replay(
        self, error: BaseException | None, replayer: Replayer, only_steps: bool = False
    ) -> None:
        first = self._first
        search = ReplaySearch(first, self.report.findings, self._planner, replayer, self._summarise)
        steps = () if self._is_complete else self._step_plans(error)
        replay = search.run(steps, recorded=self._is_complete, only_steps=only_steps)
        self._met = [*filter(None, [search.step]), *search.cells]
        self._reached = self._reached or search.reached
        then, now = first.failure.iteration if first.failure else "", search.iteration
        shift = f"The loop counts shown are those of the replay, which failed at {now}"
        self._shift = f"{shift}; your run failed at {then}." if then and now and then != now else ""
        if then and not now and replay.status == "reproduced":
            self._shift = f"Your run failed at {then}."
        self.update(replay=replay, findings=search.findings)

    def _look_inside_compiled_code(self, replayer: Replayer) -> None:
        """The recorder cannot see into compiled code, so a step runs again eagerly."""
        plan = next(self._step_plans(None), None)
        if plan is None or plan.step is None or self._obstacle():
            return
        plan.step = dataclasses.replace(plan.step, extra_turns=EXTRA_TURNS)
        started = time.monotonic()
        found = replayer.attempt(
            plan, "Running a step without compilation", self._survey_replay
        ).seen
        if found is None:
            return
        known = {f.kind for f in (*self.report.findings, *self.report.hints) if f.culprit}

        def merged(own: tuple[Finding, ...], new: tuple[Finding, ...]) -> tuple[Finding, ...]:
            new = tuple(f for f in new if f.culprit and f.kind not in known)
            noted = (dataclasses.replace(f, notes=(*f.notes, _EAGER)) for f in new)
            return *(f for f in own if f.culprit or f.kind not in {n.kind for n in new}), *noted

        del self._notes[COMPILED_CODE]
        seconds, cells = round(time.monotonic() - started, 2), (self.workspace.cells[-1].number,)
        self.update(
            "Compiled code was checked by running one training step again without compilation.",
            findings=merged(self.report.findings, found.findings),
            hints=merged(self.report.hints, found.hints),
            replay=Replay("reproduced", plan.step.description, cells, seconds),
        )

    def _obstacle(self) -> str | None:
        """A reason why nothing can run again now."""
        if thread := effects.busy_thread(self.workspace.sources):
            return f"thread {thread!r} is running your code"
        return effects.obstacle()

    def find_fixes(
        self, replayer: Replayer | None = None, error: BaseException | None = None
    ) -> Report:
        """Propose fixes, and try those that the replayer has time for."""
        if not (self.report.findings or self.report.hints):
            return self.report
        obstacle = self._obstacle() if replayer else "automatic trials are off"
        policies = {kind: rule.fixing for kind, rule in rules.by_kind().items()}
        runner = Runner(self._planner, None if obstacle else replayer, self._findings_and_hints)
        if obstacle:
            runner.stopped = f"It was not tried, because {obstacle}."
        baselines = Baselines(runner, self._met, functools.partial(self._step_plans, error))
        has_frames = self._message and self.workspace.is_interactive and self.workspace.cells
        with internals.unobserved():
            failed = FailedRun(
                error if has_frames else None,
                self._first.failure,
                self._reached,
                self.workspace.sources,
            )
        with contextlib.closing(runner), contextlib.closing(failed):
            fixed = with_fixes(self.report, baselines, failed, policies)
        every = (fix for finding in (*fixed.findings, *fixed.hints) for fix in finding.fixes)
        self.fingerprints = fingerprints(every, self.workspace.namespace)
        return self.update(findings=fixed.findings, hints=fixed.hints)
