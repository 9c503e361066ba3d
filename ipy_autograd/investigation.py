"""Adds to a run's report by running code again: replays, the search for earlier lines, and trials."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
import weakref
from collections.abc import Iterator, Sequence

import torch

from . import rules
from .capture import CapturedStep
from .code.source import Sources
from .draft import Draft
from .fixes.search import with_fixes
from .fixes.steps.failed_run import FailedRun
from .fixes.trials.baselines import Baselines
from .fixes.trials.runner import Runner
from .libraries import pytorch_lightning
from .needs import ReplayNeeds
from .patches import nothing
from .record.containment import COMPILED_CODE
from .record.context import RunContext
from .recovery.last_good import LastGood
from .replay import conditions
from .replay.agreement import RunSummary
from .replay.frames import FrameState, frames_of_error
from .replay.guard import effects
from .replay.planning import Planner
from .replay.plans import Plan, StepPlan
from .replay.search import ReplaySearch
from .replay.step import EXTRA_TURNS, steps_in
from .replay.transaction import Replayer
from .replay.workspace import Workspace
from .report import Finding, Replay
from .rules.analysis import training_logs
from .torchapi import internals
from .torchapi.message import Message

_EAGER = "Found by running a step again without compilation."
_SET_UP = "the statements that set this up"


@dataclasses.dataclass
class Conclusion:
    """What a run has left to go on from. It keeps none of the user's objects alive."""

    summary: RunSummary
    message: Message | None
    planner: Planner
    optimizers: Sequence[weakref.ref[torch.optim.Optimizer]]
    """Those that stepped."""
    is_complete: bool
    """All of the run was recorded in full."""
    follows_from_nan: bool = False
    """Its error only refuses a NaN that was explained while it ran."""


def step_plans(
    frames: list[FrameState],
    sources: Sources,
    needs: ReplayNeeds | None = None,
    repeats_pass: bool = False,
) -> Iterator[StepPlan]:
    stage = pytorch_lightning.stage_of(frame.variables.get("self") for frame in frames)
    resume = functools.partial(pytorch_lightning.undo_teardown, *stage) if stage else nothing
    for step in steps_in(frames, sources, needs or ReplayNeeds(), repeats_pass):
        yield StepPlan(step=step, resume=resume)


class Investigation:
    """The work of one request. It holds the failed frames until it is closed."""

    def __init__(
        self,
        workspace: Workspace,
        draft: Draft,
        run: Conclusion,
        replayer: Replayer | None,
        error: BaseException | None,
        captured: CapturedStep | None,
        last_good: LastGood | None,
    ) -> None:
        """Without a `replayer`, nothing is run."""
        self._workspace, self._draft, self._run, self._replayer = workspace, draft, run, replayer
        self._error, self._captured = error if run.message else None, captured
        self._last_good = last_good
        if captured and captured.leaves and last_good and last_good.state and last_good.is_spoilt:
            self._captured = dataclasses.replace(captured, last_good=last_good)
        if replayer is not None:
            replayer.error, replayer.unused_graphs = self._error, run.summary.needs.unused_graphs
        self._met: list[Plan] = []
        """The replays that met the fault again."""
        self._frames: list[FrameState] = []

    def close(self) -> None:
        """The plans and the trials are cycles, and must not keep the user's tensors alive."""
        for frame in self._frames:
            frame.variables.clear()
            frame.carried.clear()
        if self._replayer is not None:
            self._replayer.error = None
        self._frames, self._met, self._error, self._captured = [], [], None, None

    def _survey(self, context: RunContext) -> rules.Survey:
        if context.step:
            optimizers = filter(None, (ref() for ref in self._run.optimizers))
            training_logs.assume_steps(context, optimizers)
        return rules.survey(context)

    def _findings_and_hints(self, context: RunContext) -> tuple[Finding, ...]:
        found = self._survey(context)
        return *found.findings, *found.hints

    def _step_plans(self) -> Iterator[StepPlan]:
        """The training steps of the failed frames, or else of the frames that the monitor kept."""
        captured = self._captured
        is_consequence = captured and captured.leaves and self._run.follows_from_nan
        if self._error is not None and not is_consequence:
            with internals.unobserved():
                frames, prepare, repeats_pass = frames_of_error(self._error), nothing, False
            objects = []
        elif captured is not None:
            frames, prepare = captured.frames, captured.prepare  # type: ignore[assignment]
            repeats_pass, objects = bool(captured.leaves), captured.objects
        else:
            return
        self._frames += frames
        needs = self._run.summary.needs
        for plan in step_plans(frames, self._workspace.sources, needs, repeats_pass):
            yield dataclasses.replace(plan, prepare=prepare, objects=objects)

    def replay(self, only_steps: bool = False) -> None:
        """Look for the lines that the first finding lacks."""
        assert self._replayer is not None
        run, draft, first = self._run, self._draft, self._run.summary

        def summarise(context: RunContext) -> RunSummary:
            return RunSummary.of(context, self._survey(context).findings)

        search = ReplaySearch(first, draft.report.findings, run.planner, self._replayer, summarise)
        steps = () if run.is_complete else self._step_plans()
        replay = search.run(steps, recorded=run.is_complete, only_steps=only_steps)
        self._met = [*filter(None, [search.met_by_step]), *search.met_by_cells]
        run.summary = dataclasses.replace(first, reached=first.reached or search.reached)
        then, now = first.failure.iteration if first.failure else "", search.iteration
        shift = f"The loop counts shown are those of the replay, which failed at {now}"
        draft.shift = f"{shift}; your run failed at {then}." if then and now and then != now else ""
        if then and not now and replay.status == "reproduced":
            draft.shift = f"Your run failed at {then}."
        draft.update(replay=replay, findings=search.findings)

    def look_inside_compiled_code(self) -> None:
        """The recorder cannot see into compiled code, so a step runs again eagerly."""
        plan, report = next(self._step_plans(), None), self._draft.report
        if plan is None or self._replayer is None or self._obstacle():
            return
        plan.step = dataclasses.replace(plan.step, extra_turns=EXTRA_TURNS)
        started, doing = time.monotonic(), "Running a step without compilation"
        if (found := self._replayer.attempt(plan, doing, self._survey).seen) is None:
            return
        known = {f.kind for f in (*report.findings, *report.hints) if f.culprit}

        def merged(own: tuple[Finding, ...], new: tuple[Finding, ...]) -> tuple[Finding, ...]:
            new = tuple(f for f in new if f.culprit and f.kind not in known)
            noted = (dataclasses.replace(f, notes=(*f.notes, _EAGER)) for f in new)
            return *(f for f in own if f.culprit or f.kind not in {n.kind for n in new}), *noted

        del self._draft.notes[COMPILED_CODE]
        seconds, cells = round(time.monotonic() - started, 2), (self._workspace.cells[-1].number,)
        self._draft.update(
            "Compiled code was checked by running one training step again without compilation.",
            findings=merged(report.findings, found.findings),
            hints=merged(report.hints, found.hints),
            replay=Replay("reproduced", plan.step.description, cells, seconds),
        )

    def find_earlier_lines(self) -> None:
        """Answer the findings' questions. An answer may turn a hint into a finding."""
        report, replayer = self._draft.report, None if self._obstacle() else self._replayer
        found, started = [*report.findings, *report.hints], time.monotonic()
        for index, finding in enumerate(found):
            if (question := finding.needs.question) and self._workspace.cells:
                lines = conditions.lines_of(question.conditions, self._workspace, replayer)
                found[index] = rules.answered(finding, lines)
                if any(one.site for one in lines.values()) and report.replay == Replay():
                    seconds = round(time.monotonic() - started, 2)
                    self._draft.update(replay=Replay("reproduced", _SET_UP, (), seconds))
        if any(one.needs.question for one in (*report.findings, *report.hints)):
            explained = found[: bool(self._run.message)]
            kept = rules.sorted_out(explained, found[len(explained) :])
            silenced = report.silenced + kept.silenced
            self._draft.update(findings=kept.findings, hints=kept.hints, silenced=silenced)

    def _obstacle(self) -> str | None:
        """A reason why nothing can run again now."""
        if self._replayer is None:
            return None
        if thread := effects.busy_thread(self._workspace.sources):
            return f"thread {thread!r} is running your code"
        return effects.obstacle()

    def find_fixes(self, tries: bool) -> None:
        """Propose fixes, and with `tries` try those that there is time for."""
        report, run, workspace = self._draft.report, self._run, self._workspace
        if not (report.findings or report.hints):
            return
        obstacle = self._obstacle() if tries and self._replayer else "automatic trials are off"
        policies = {kind: rule.fixing for kind, rule in rules.by_kind().items()}
        runner = Runner(run.planner, None if obstacle else self._replayer, self._findings_and_hints)
        if obstacle:
            runner.stopped = f"It was not tried, because {obstacle}."
        baselines = Baselines(runner, self._met, self._step_plans)
        error = self._error if workspace.is_interactive and workspace.cells else None
        with contextlib.closing(runner), contextlib.ExitStack() as undo:
            with internals.unobserved():
                summary, sources, last_good = run.summary, workspace.sources, self._last_good
                runs = [FailedRun.of_error(error, summary.failure, summary.reached, sources)]
                if last_good is not None and workspace.is_interactive and last_good.can_continue:
                    runs.append(FailedRun.of_bad_step(last_good, sources))
                runs[-1].is_past_nan = last_good is not None and not last_good.is_spoilt
            for one in runs:
                undo.callback(one.close)
            fixed = with_fixes(report, baselines, runs, policies)
        self._draft.update(findings=fixed.findings, hints=fixed.hints)
