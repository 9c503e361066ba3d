"""Runs a probe's call in a transaction, asks its three questions, and makes the report."""

from __future__ import annotations

import dataclasses
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import checking, rules
from ..code.source import unit_name
from ..latest import publish
from ..patches import Function, Patches
from ..record.context import RunContext
from ..record.environment import environment_of
from ..record.evidence.ledger import Ledger
from ..record.recorder import RuleSet, current_recorder
from ..render.words import counted, listed
from ..replay.guard import effects
from ..replay.plans import CallPlan
from ..replay.transaction import Replayer
from ..replay.workspace import Budget, Workspace
from ..report import Replay, Report
from ..rules.gradients.bad_custom_backward import ReturnObserver
from ..torchapi import graphs, internals, patch_points
from ..version import __version__
from . import derivatives, findings
from .dependence import Output, Tester, Untestable, Verdict
from .inputs import Inputs, Source, tensors_by_path

Call = Callable[[Callable[[Any], Any], dict[str, Any]], object]
"""Makes the user's call. It is given the function that marks an input, and its own variables."""
_BATCH_NORM = (
    "Batch norm in training mode mixes the samples of a batch by design. The probe held its "
    "statistics constant, so that other dependences could show."
)


@dataclass(frozen=True)
class Options:
    """What to ask, and where the samples and the positions lie."""

    causal: bool = False
    batch_axis: int = 0
    time_axis: int = 1

    def __post_init__(self) -> None:
        for name in ("batch_axis", "time_axis"):
            if type(axis := getattr(self, name)) is not int or axis < 0:
                raise ValueError(f"{name} must be a whole number from 0, not {axis!r}")
        if self.causal and self.batch_axis == self.time_axis:
            raise ValueError(f"the batch and time cannot both lie on axis {self.batch_axis}")


def probe_function(
    function: Callable[..., object], inputs: Sequence[object], options: Options
) -> Report:
    if not callable(function):
        raise TypeError(
            f"probe takes a model or a function and then its inputs, not a {type(function).__name__}"
        )
    workspace = Workspace({}, checking.sources_here())
    return run_probe(
        lambda mark, own: own["function"](*mark(own["inputs"])),
        {"function": function, "inputs": list(inputs)},
        workspace,
        options,
        Budget(None, announce=lambda risk: print(f"autograd: {risk}.", file=sys.stderr)),
    )


def run_probe(
    call: Call, variables: dict[str, object], workspace: Workspace, options: Options, budget: Budget
) -> Report:
    """Raises `ValueError` if the call cannot be tested."""
    if reason := effects.obstacle():
        raise ValueError(f"the probe cannot run, because {reason}")
    run = _Probe(call, options)
    replayer = Replayer(workspace, RuleSet([ReturnObserver], rules.classify), budget)
    outer = current_recorder()
    try:
        if outer is not None:  # a transaction has a recorder of its own
            outer.stop()
        attempt = replayer.attempt_as_asked(
            CallPlan(call=run, variables=variables), "Probing", run.report
        )
    finally:
        if outer is not None:
            outer.install()
    if attempt.stop and attempt.stop.cause == "interrupt":
        raise KeyboardInterrupt
    if attempt.stop or not isinstance(attempt.seen, Report):
        problem = (
            f"the probe was stopped, because {attempt.stop.reason}"
            if attempt.stop
            else attempt.seen
        )
        raise ValueError(" ".join((f"{problem}.", *replayer.harm)).removesuffix("."))
    notes = (*attempt.seen.notes, *replayer.harm)
    publish(
        report := dataclasses.replace(
            attempt.seen, notes=notes, replay=Replay(restored=not replayer.harm)
        )
    )
    return report


class _Probe:
    """The work inside the transaction. Afterwards it holds only plain data and events."""

    def __init__(self, call: Call, options: Options) -> None:
        self._call, self._options = call, options

    def __call__(self, variables: dict[str, object]) -> None:
        self._verdicts: list[Verdict] = []
        self._mismatches: list[derivatives.Mismatch] = []
        self._checked: dict[str, bool] = {}
        """By the name of each custom Function, whether it could be checked."""
        self._notes: dict[str, None] = {}
        self._problem = ""
        recorder, inputs = current_recorder(), Inputs()
        assert recorder is not None
        functions = derivatives.Functions(
            recorder.ledger, lambda t: any(t is s.zeros for s in inputs.sources)
        )
        with Patches() as patches, torch.inference_mode(False), torch.enable_grad():
            patches.wrap(*patch_points.BATCH_NORM, self._batch_norm, lambda: True)
            with Patches() as forward, inputs:
                functions.install(forward)
                result = self._call(inputs.mark, variables)
            self._ask(recorder.ledger, result, inputs)
            for application in functions.applications.values():
                found = derivatives.check(application)
                self._checked[application.function.__name__] = found is not None
                for mismatch in found or ():
                    mismatch.returned = recorder.observers.get(ReturnObserver).last_return
                    mismatch.application = application._replace(args=(), kwargs={})
                    self._mismatches.append(mismatch)

    def _batch_norm(self, original: Function, *args: Any) -> object:
        """The same values, with no gradient through the statistics of the batch."""
        values, weight, bias, _, _, is_training, *rest = args
        if not is_training:
            return original(*args)
        self._notes[_BATCH_NORM] = None
        axes = [axis for axis in range(values.dim()) if axis != 1]
        exact = values.detach().to(values.dtype if weight is None else weight.dtype)
        variance, mean = torch.var_mean(exact, axes, correction=0)
        return original(values, weight, bias, mean, variance, False, *rest)

    def _ask(self, ledger: Ledger, result: object, inputs: Inputs) -> None:
        options, tensors = self._options, list(tensors_by_path(result))
        outputs = [
            Output(path, one)
            for path, one in tensors
            if one.requires_grad and internals.is_dense(one)
        ]
        try:
            tester = Tester(
                ledger,
                *_testable(outputs, bool(tensors), inputs),
                options.batch_axis,
                options.time_axis,
            )
            try:
                self._verdicts.append(tester.samples())
            except Untestable as problem:
                if not options.causal:
                    raise
                self._notes[f"Leaks between samples were not tested: {problem}."] = None
            if options.causal and self._verdicts and self._verdicts[0].leak:
                self._notes["Later positions were not tested, because the samples mix."] = None
            elif options.causal:
                self._verdicts.append(tester.positions())
        except Untestable as problem:
            self._problem = str(problem)

    def report(self, context: RunContext) -> Report | str:
        """The report, or why there is none."""
        if (error := context.error) is not None:
            frames = [
                f
                for f in context.sources.frames(context.sources.stack_of(error.__traceback__))
                if not f.library
            ]
            where = f" at line {frames[-1].line} of {unit_name(frames[-1])}" if frames else ""
            return (
                f"the call failed{where}, with {traceback.format_exception_only(error)[-1].strip()}"
            )
        if self._problem and (self._options.causal or not any(self._checked.values())):
            return f"the probe cannot test this call: {self._problem}"
        found = [findings.of_leak(context, one.leak) for one in self._verdicts if one.leak]
        by_function = {(m.application.function, m.argument): m for m in reversed(self._mismatches)}
        found += [findings.of_mismatch(context, one) for one in reversed(by_function.values())]
        kept = [finding for finding in found if not rules.is_silenced(finding)]
        summaries = [one.summary for one in self._verdicts]
        faulty = {function.__name__ for function, _ in by_function}
        if right := [
            name for name, is_known in self._checked.items() if is_known and name not in faulty
        ]:
            summaries.append(f"The backward of {listed(right)} agrees with finite differences.")
        if unknown := [name for name, is_known in self._checked.items() if not is_known]:
            self._notes[f"The derivative of {listed(unknown)} could not be estimated."] = None
        if self._problem:
            self._notes[f"Leaks were not tested: {self._problem}."] = None
        assert context.recorder is not None
        passes = counted(context.recorder.timeline.passes, "backward pass", "es")
        return Report(
            findings=tuple(
                dataclasses.replace(f, evidence="recorded", incomplete=False)
                for f in kept
                if not f.is_hint
            ),
            hints=tuple(dataclasses.replace(f, evidence="recorded") for f in kept if f.is_hint),
            checked=f"one forward pass and {passes}",
            unchecked=" ".join(filter(None, summaries)),
            dependences=tuple(one.picture for one in self._verdicts),
            notes=tuple(self._notes),
            silenced=len(found) - len(kept),
            environment=environment_of(context, __version__),
        )


def _testable(
    outputs: list[Output], has_tensors: bool, inputs: Inputs
) -> tuple[list[Output], list[Source], torch.Tensor]:
    if not has_tensors:
        raise Untestable("it returns no tensor")
    if not inputs.tensors:
        raise Untestable("it is given no tensor as an input, and a parameter is not one")
    if not inputs.sources:
        raise Untestable(
            "its inputs are integers, and none was seen to reach an embedding with grad mode on"
        )
    leaves = {id(leaf) for leaf in graphs.leaves_behind(output.tensor for output in outputs)}
    if not (sources := [source for source in inputs.sources if id(source.zeros) in leaves]):
        raise Untestable(
            "no gradient path leads from its inputs to its outputs. Look for `no_grad`, `detach` "
            "or `argmax`"
        )
    first = next(tensor for tensor in inputs.tensors if any(s.input is tensor for s in sources))
    return outputs, sources, first
