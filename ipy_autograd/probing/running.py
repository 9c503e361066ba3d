"""Runs a probe in transactions, and publishes its report."""

from __future__ import annotations

import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import checking, rules
from ..code.source import unit_name
from ..latest import publish
from ..record.context import RunContext
from ..record.recorder import RuleSet, current_recorder
from ..replay.guard import effects
from ..replay.plans import CallPlan
from ..replay.transaction import Replayer
from ..replay.workspace import Budget, Workspace
from ..report import Replay, Report
from ..rules.gradients.bad_custom_backward import ReturnObserver
from . import findings, functions, questions
from .inputs import Marker, parameter_names
from .options import Options
from .passes import Call, KeepsState, Passes

T = TypeVar("T")
UsersCall = Callable[[dict[str, Any], Marker], object]
"""Makes the user's call. It is given its own variables, and the marker for the arguments."""


def probe_function(
    function: Callable[..., object], inputs: Sequence[object], options: Options
) -> Report:
    def call(own: dict[str, Any], marker: Marker) -> object:
        given = enumerate(own["inputs"])
        return own["function"](
            *(marker.mark(marker.count, v, names[at : at + 1]) for at, v in given)
        )

    if not callable(function):
        raise TypeError(
            f"probe takes a model or a function and then its inputs, not a {type(function).__name__}"
        )
    names = parameter_names(function)
    return run_probe(
        call,
        {"function": function, "inputs": list(inputs)},
        Workspace({}, checking.sources_here()),
        options,
        Budget(None, announce=lambda risk: print(f"autograd: {risk}.", file=sys.stderr)),
    )


def run_probe(
    call: UsersCall,
    variables: dict[str, object],
    workspace: Workspace,
    options: Options,
    budget: Budget,
) -> Report:
    """Raises `ValueError` if the call cannot be tested."""
    if reason := effects.obstacle():
        raise ValueError(f"the probe cannot run, because {reason}")
    budget = dataclasses.replace(
        budget, announce=budget.announce and functools.cache(budget.announce)
    )
    replayer = Replayer(workspace, RuleSet([ReturnObserver], rules.classify), budget)
    outer = current_recorder()
    try:
        if outer is not None:  # a transaction has a recorder of its own
            outer.stop()
        report = _Probe(call, variables, options, replayer).run()
    except _Refusal as refusal:
        raise ValueError(" ".join((f"{refusal}.", *replayer.harm)).removesuffix(".")) from None
    finally:
        if outer is not None:
            outer.install()
    notes, replay = (*report.notes, *replayer.harm), Replay(restored=not replayer.harm)
    publish(report := dataclasses.replace(report, notes=notes, replay=replay))
    return report


class _Refusal(Exception):
    """The message says why there is no report."""


class _Probe:
    """All passes share one transaction, unless the call turns out to keep state between them."""

    def __init__(
        self, call: UsersCall, variables: dict[str, object], options: Options, replayer: Replayer
    ) -> None:
        self._call, self._variables, self._options = call, variables, options
        self._replayer = replayer
        self._wasted = 0
        """The passes that were made before the state showed."""

    def run(self) -> Report:
        report = self._transact(self._ask_together, self._report)
        if report is None:
            passes = Passes(lambda work: self._transact(work, _as_it_is), True, functions.is_custom)
            answers = questions.ask(passes, self._options)
            answers.forward += self._wasted
            report = self._transact(lambda call: answers, self._report)
        if not isinstance(report, Report):
            raise _Refusal(f"the probe cannot test this call: {report}")
        return report

    def _ask_together(self, call: Call) -> questions.Answers | None:
        passes = Passes(lambda work: work(call), False, functions.is_custom)
        try:
            return questions.ask(passes, self._options)
        except KeepsState:
            self._wasted = passes.forward
            return None

    def _report(
        self, context: RunContext, answers: questions.Answers | None
    ) -> Report | str | None:
        return None if answers is None else findings.report(context, answers, self._options)

    def _transact(self, work: Callable[[Call], Any], read: Callable[[RunContext, Any], T]) -> T:
        results: list[object] = []

        def observe(context: RunContext) -> tuple[T] | str:
            return _failure(context) if context.error else (read(context, results.pop()),)

        def run(variables: dict[str, object]) -> None:
            results.append(work(functools.partial(self._call, variables)))

        plan = CallPlan(call=run, variables=self._variables)
        attempt = self._replayer.attempt_as_asked(plan, "Probing", observe)
        if attempt.stop and attempt.stop.cause == "interrupt":
            raise KeyboardInterrupt
        if attempt.stop:
            raise _Refusal(f"the probe was stopped, because {attempt.stop.reason}")
        if not isinstance(attempt.seen, tuple):
            raise _Refusal(attempt.seen)
        return attempt.seen[0]


def _as_it_is(context: RunContext, result: object) -> object:
    return result


def _failure(context: RunContext) -> str:
    error = context.error
    assert error is not None
    frames = context.sources.frames(context.sources.stack_of(error.__traceback__))
    own = [frame for frame in frames if not frame.library]
    where = f" at line {own[-1].line} of {unit_name(own[-1])}" if own else ""
    return f"the call failed{where}, with {traceback.format_exception_only(error)[-1].strip()}"
