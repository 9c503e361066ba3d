"""Takes one run from its start to its report. Every front door goes through a `Session`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import rules
from .code.source import entries, is_users
from .draft import Draft
from .fixes.staleness import fingerprints, models_named
from .investigation import Conclusion, Investigation
from .latest import publish
from .monitor import Monitor
from .objects import locals_of
from .record.containment import COMPILED_CODE
from .record.context import RunContext, Setting
from .record.environment import environment_of
from .record.recorder import OTHER_THREADS, RuleSet, current_recorder
from .render.words import cells_text, counted, size_text
from .replay import failed_graph
from .replay.agreement import RunSummary
from .replay.garbage import collection
from .replay.guard import effects
from .replay.planning import Planner
from .replay.rivals import suspects
from .replay.transaction import Replayer
from .replay.workspace import Budget, Workspace
from .report import MAX_SUSPECTS, BadStep, Finding, Replay, Report
from .rules.analysis import training_logs, verdict
from .rules.learning import why
from .torchapi import internals
from .version import __version__

Show = Callable[[Report], None]
_REPLAY_IS_OFF = "auto_replay is off"


def rule_set() -> RuleSet:
    observers = [kind for rule in rules.by_kind().values() for kind in rule.observers]
    return RuleSet(observers, rules.classify)


@contextlib.contextmanager
def standalone_replayer(workspace: Workspace, budget: Budget | None) -> Iterator[Replayer | None]:
    """For a magic that runs code again, in a cell that may be recorded. None if nothing can run."""
    outer = current_recorder()
    is_blocked = effects.obstacle() or effects.busy_thread(workspace.sources)
    try:
        if outer is not None:  # a transaction has a recorder of its own
            outer.stop()
        with internals.observed():
            yield Replayer(workspace, rule_set(), budget) if budget and not is_blocked else None
    finally:
        if outer is not None:
            outer.install()


class Session:
    """One run and its diagnosis.

    `monitor` records the run, if it is yet to come. `conclude` gives the report without running
    anything, and `investigate` adds to it by replays and trials. Afterwards the session keeps only
    plain data.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._draft = Draft()
        self.monitor = Monitor(workspace, rule_set())
        self.parameters: why.Remembered = {}
        """What the recording has shown of each parameter."""
        self.fingerprints: dict[str, int] = {}
        self.models: dict[str, weakref.ref[Any]] = {}
        """Of the variables that the fixes' steps read."""
        self.has_failed = False
        """A bug of ours has ended the recording."""
        self.model: object = None
        """Stands for the model that the run trained."""
        self._has_compiled_code = False
        self._told_early: list[Finding] = []

    @property
    def report(self) -> Report:
        return self._draft.report

    def update(self, note: str = "", **changes: Any) -> Report:
        return self._draft.update(note, **changes)

    def on_nan(self, choice: str, keeps_state: bool = True) -> None:
        """`choice` is "continue" or "stop"."""
        self.monitor.rescue.stops, self.monitor.rescue.keeps_state = choice == "stop", keeps_state

    @property
    def told_early(self) -> Sequence[Finding]:
        return self._told_early

    def tell_at_once(self, show: Show, budget: Callable[[], Budget | None]) -> None:
        """While the watch is on, explain a pass that goes wrong before the run goes on."""
        self.monitor.on_wrong_pass = functools.partial(self._explain_pass, show, budget)

    def _explain_pass(self, show: Show, budget: Callable[[], Budget | None]) -> None:
        recorder, earlier, self._told_early = self.monitor.recorder, self._told_early, []
        assert recorder is not None
        urgent = [f for f in self.conclude(None).findings if rules.by_kind()[f.kind].is_urgent]
        self.update(findings=tuple(urgent), hints=())
        if urgent and urgent[0].incomplete and not self._run.is_complete:
            if replayer := self._replayer(budget()):
                self._investigation(None, replayer).replay(only_steps=True)
                self._draft.note_rollbacks(replayer)
            else:
                self.update(replay=Replay("skipped", _REPLAY_IS_OFF))
            if not self.workspace.cells:  # a script has no magics to offer
                self.update(replay=dataclasses.replace(self.report.replay, offer=""))
        while recorder.ledger.urgent:
            recorder.ledger.incidents.pop(recorder.ledger.urgent.pop(), None)
        settled = (dataclasses.replace(f, incomplete=False) for f in self.report.findings)
        self._told_early = [*earlier, *settled]
        if urgent:
            publish(self.update())
            show(self.report)

    @property
    def has_incidents(self) -> bool:
        return bool(self._told_early) or self.monitor.has_incidents

    @collection(False)
    def conclude(self, error: BaseException | None) -> Report:
        """Diagnose the run so far, without running anything."""
        monitor, message, workspace = self.monitor, rules.classify(error), self.workspace
        recorder = monitor.recorder
        self.has_failed = recorder is not None and recorder.containment.failed
        if recorder is not None:
            recorder.conclude()
        variables = self._variables(error)
        setting = Setting(workspace.sources, variables, workspace.that_ran, message, monitor.roots)
        context = RunContext(setting, error, message, recorder)
        with contextlib.closing(context), internals.unobserved():
            found = rules.survey(context)
            summary = RunSummary.of(context, found.findings)
            judged = verdict.of(context, found.broken) if recorder else verdict.Verdict()
            self.parameters = why.remember(context) if workspace.cells else {}
            optimizers, self.model = training_logs.trained(context)
            environment = environment_of(context, __version__)
        monitor.has_findings |= bool(found.findings)
        self._has_compiled_code = COMPILED_CODE in monitor.unseen
        is_hidden = summary.needs.compiled or summary.needs.every_op or self._has_compiled_code
        is_complete = monitor.is_complete and not is_hidden
        self._run = Conclusion(
            summary, message, Planner(workspace, summary), optimizers, is_complete
        )
        of_error, early = found.findings[: bool(message)], self._told_early
        others = [
            f for f in found.findings[len(of_error) :] if f.kind not in {e.kind for e in early}
        ]
        if of_error and early and early[0].culprit and early[0].kind == of_error[0].kind:
            labels = (*early[0].labels, *of_error[0].labels[-1:])
            notes = tuple(dict.fromkeys((*early[0].notes, *of_error[0].notes[-1:])))
            early = [dataclasses.replace(early[0], labels=labels, notes=notes), *early[1:]]
            of_error, self._run.follows_from_nan = (), True
        is_cut_short = error is not None and not message and not monitor.rescue.has_stopped
        replay = self.report.replay if early and not of_error else Replay()
        self._draft = self._draft if early else Draft()  # the replay of that pass is still shown
        self._draft.notes |= dict.fromkeys([*monitor.unseen, *internals.missing()])
        self._draft.report = Report(
            summary.error, replay, (*of_error, *early, *others), monitor.extent
        )
        holders, memory = next((f.usage for f in of_error if f.usage), ((), None))
        return self.update(
            holders=holders,
            device_memory=memory,
            ended_by=type(error).__name__ if is_cut_short else "",
            environment=environment,
            hints=found.hints,
            silenced=found.silenced,
            **judged._asdict(),
            bad_step=self._bad_step(has_ended=not monitor.is_explaining),
        )

    def _bad_step(self, has_ended: bool) -> BadStep | None:
        last_good, workspace = self.monitor.rescue.last_good, self.workspace
        is_told = any(rules.by_kind()[f.kind].is_urgent for f in self.report.findings)
        if last_good is None or not is_told:
            return None
        is_in_notebook = bool(workspace.cells) and workspace.is_interactive
        return last_good.describe(workspace.sources, is_in_notebook, has_ended)

    def remember(self) -> why.Remembered:
        """Like `parameters`, for a recording that goes on."""
        setting = Setting(self.workspace.sources, self.workspace.namespace)
        context = RunContext(setting, recorder=self.monitor.recorder)
        with internals.unobserved(), contextlib.closing(context):
            return why.remember(context)

    def _variables(self, error: BaseException | None) -> Mapping[str, object]:
        if not self.monitor.roots:
            return self.workspace.namespace
        frames = (entry.tb_frame for entry in entries(error.__traceback__ if error else None))
        scope = next((frame for frame in frames if is_users(frame.f_code)), self.monitor.scope)
        return {**scope.f_globals, **locals_of(scope)} if scope else self.workspace.namespace

    def _replayer(self, budget: Budget | None) -> Replayer | None:
        rule = rule_set()._replace(digests_every_op=self._run.summary.needs.same_values_matter)
        return Replayer(self.workspace, rule, budget, self._run.message) if budget else None

    def _investigation(
        self, error: BaseException | None, replayer: Replayer | None
    ) -> Investigation:
        return Investigation(
            self.workspace,
            self._draft,
            self._run,
            replayer,
            error,
            self.monitor.step,
            self.monitor.rescue.last_good,
        )

    @property
    def wants_replay(self) -> bool:
        """Whether a replay could add to what is known."""
        findings = self.report.findings
        if not (findings and findings[0].incomplete and self.workspace.cells):
            return False
        return not self._run.is_complete or self._run.planner.starts_earlier()

    @property
    def wants_recording(self) -> bool:
        """Whether the error is unexplained, and a recording of the next run could explain it."""
        if self._run.is_complete and OTHER_THREADS in self._draft.notes:
            return False  # another recording would miss the same work
        return self.wants_replay and bool(self.report.error) and not self.report.findings[0].culprit

    @collection(False)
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
        replayer = self._replayer(budget)
        investigation = self._investigation(error, replayer)
        try:
            try:
                if self.wants_replay and replayer:
                    first_facts(self.report)
                    investigation.replay()
                elif self.wants_replay:
                    self.update(replay=Replay("skipped", _REPLAY_IS_OFF, offer="run it"))
                elif self._has_compiled_code and error is None:
                    investigation.look_inside_compiled_code()
                investigation.find_earlier_lines()
                self._say_what_next(error)
            finally:
                self._publish(replayer, diagnosis)
            try:
                self._find_fixes(investigation, try_fixes)
            finally:
                self._publish(replayer, fixes)
        finally:
            investigation.close()
            self.monitor.forget_step()

    def _say_what_next(self, error: BaseException | None) -> None:
        if not self.wants_recording:
            self.update(next_step="")
            return
        first, *others = self.report.findings
        story, bound = self._run.planner.story(), self.workspace.record_cells
        if not first.suspects:
            summary, scopes = self._run.summary, self._run.planner.scopes(story)
            found = suspects(scopes, summary.needs, summary.spelling, self.workspace.sources)
            failing = self._run.summary.failure and self._run.summary.failure.user_frame.place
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
        if (held := failed_graph.size_of(error)) >= failed_graph.WORTH_FREEING:
            room = f"Free the {size_text(held)} that the failed graph holds"
            text = f"{room}, with `%autograd_memory --free`. {text}"
        by_hand = "To record a first run, start the cell with `%%autograd_check`."
        self.update(findings=(first, *others), next_step=text if bound else by_hand)

    def _publish(self, replayer: Replayer | None, show: Show) -> None:
        publish(self._draft.note_rollbacks(replayer))
        show(self.report)

    def propose_fixes(self) -> Report:
        """Without running anything."""
        self._find_fixes(self._investigation(None, None), False)
        return self.report

    def _find_fixes(self, investigation: Investigation, tries: bool) -> None:
        investigation.find_fixes(tries)
        findings = (*self.report.findings, *self.report.hints)
        every, namespace = [fix for one in findings for fix in one.fixes], self.workspace.namespace
        self.fingerprints = fingerprints(every, namespace)
        for failed in () if self.models else self.workspace.cells[-1:]:
            self.models = models_named(every, failed.unit, namespace)
