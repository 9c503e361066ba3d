"""Asks a probe's questions in their order, and keeps the answers as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from . import functions, outputs
from .leaks import Leaks, Verdict
from .options import Options, Untestable
from .passes import Passes

_BATCH_NORM = (
    "Batch norm in training mode mixes the samples of a batch by design. The probe held its "
    "statistics constant, so that other dependences could show."
)
_NO_PATH = "No gradient path leads from the inputs to the outputs."


@dataclass
class Answers:
    """All that the passes have shown."""

    derivatives: functions.Derivatives = field(default_factory=functions.Derivatives)
    verdicts: list[Verdict] = field(default_factory=list)
    nan: outputs.NanOutput | None = None
    constant: outputs.ConstantOutput | None = None
    problem: str = ""
    """Why the last question about leaks could not be answered."""
    notes: list[str] = field(default_factory=list)
    forward: int = 0
    backward: int = 0


def ask(passes: Passes, options: Options) -> Answers:
    answers = Answers(nan=outputs.nan_output(passes))
    if answers.nan:
        answers.notes.append("Nothing else was tested, because NaN cannot be compared.")
    else:
        answers.derivatives = functions.check_all(passes)
        try:
            _ask_about_leaks(passes, options, answers)
        except Untestable as problem:
            answers.problem = str(problem)
        if passes.baseline.outputs and passes.baseline.inputs:
            answers.constant = outputs.constant_output(passes)
        if answers.constant:
            answers.verdicts, answers.problem, answers.notes = [], "", []
    answers.forward, answers.backward = passes.forward, passes.backward
    return answers


def _ask_about_leaks(passes: Passes, options: Options, answers: Answers) -> None:
    baseline, derivatives, notes = passes.baseline, answers.derivatives, answers.notes
    if not baseline.outputs:
        raise Untestable("it returns no tensor")
    if not baseline.inputs:
        raise Untestable("it is given no tensor as an input, and a parameter is not one")
    if baseline.conduct.statistics:
        notes.append(_BATCH_NORM)
    if passes.is_tracking and baseline.has_sources and not baseline.has_gradient_path:
        notes.append(_NO_PATH)
    leaks = Leaks(passes, options, not (derivatives.mismatches or derivatives.unchecked))
    try:
        try:
            answers.verdicts.append(leaks.samples())
        except Untestable as problem:
            if not options.is_causal:
                raise
            notes.append(f"Leaks between samples were not tested: {problem}.")
        found = [verdict.leak for verdict in answers.verdicts if verdict.leak]
        if options.is_causal and any(not leak.crossing.is_doubtful for leak in found):
            notes.append("Later positions were not tested, because the samples mix.")
        elif options.is_causal:
            answers.verdicts.append(leaks.positions())
    finally:
        notes += leaks.notes
