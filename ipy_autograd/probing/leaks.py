"""Decides which inputs and outputs each question is about, and says what it has shown."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..render.words import joined
from ..report import Dependence
from .changes import Change
from .dependence import LEAST_CHANGE, MAX_SPLITS, Crossing, Leak, Question, crossed
from .inputs import Input, output_name
from .options import Options, Untestable
from .passes import Failed, Passes

_ENCODERS = ("src", "source", "memory", "encoder", "enc", "context")
_MOST_NAMED = 3


@dataclass
class Verdict:
    """The answer to one question."""

    summary: str = ""
    """What was found to be independent."""
    picture: Dependence | None = None
    leak: Leak | None = None


class Leaks:
    """Asks about the samples, and then about the positions."""

    def __init__(self, passes: Passes, options: Options, trusts_gradients: bool) -> None:
        self.notes: dict[str, None] = {}
        self._passes, self._options, self._trusts = passes, options, trusts_gradients
        self._paths = list(passes.baseline.outputs)
        self._data = list(passes.baseline.data)

    def _question(self, inputs: Sequence[Input], is_causal: bool) -> Question:
        axes = (self._options.batch_axis, self._options.time_axis)[: 1 + is_causal]
        return Question(self._passes, inputs, axes, self._paths)

    def _groups(self, inputs: Sequence[Input], is_causal: bool) -> list[list[Input]]:
        """By their lengths, the inputs that have the question's axes in common with an output."""
        options, groups = self._options, dict[tuple[int | None, ...], list[Input]]()
        axes = {"batch": options.batch_axis} | ({"time": options.time_axis} if is_causal else {})
        for given in inputs:
            if None not in (lengths := tuple(map(given.length, axes.values()))):
                groups.setdefault(lengths, []).append(given)
        if not groups:
            name, axis = max(axes.items(), key=lambda item: item[1])
            shape = list(inputs[0].shape)
            raise Untestable(f"{inputs[0]} has shape {shape}, so it has no {name} axis {axis}")
        shapes = [self._passes.baseline.outputs[path].shape for path in self._paths]
        fitting = {
            lengths: group
            for lengths, group in groups.items()
            if any(tuple(s[a] for a in axes.values() if a < len(s)) == lengths for s in shapes)
        }
        if not fitting:
            lengths, (first, *_) = next(iter(groups.items()))
            pairs = zip(axes.values(), lengths, strict=True)
            wanted = " and ".join(f"axis {axis} of length {length}" for axis, length in pairs)
            returned = ", ".join(str(list(shape)) for shape in shapes[:4])
            raise Untestable(
                f"no output has {wanted}, as {first} does. The call returned {returned}"
            )
        if several := [group for lengths, group in fitting.items() if lengths[-1] != 1]:
            return several
        if is_causal:
            raise Untestable("the sequence has one position, so there is no later one")
        raise Untestable("the batch has one sample, so there is no other that could leak into it")

    def samples(self) -> Verdict:
        inputs = self._groups(self._data, False)[0]
        while True:
            question = self._question(inputs, False)
            crossing = question.search(self._trusts)
            shared = self._shared_input(question, crossing) if crossing else None
            if shared is None:
                break
            inputs.remove(shared)
            self._data.remove(shared)
            self.notes[
                f"{shared} was not changed: it does not seem to have a row for each sample."
            ] = None
        if crossing:
            return Verdict(leak=question.explain(crossing))
        tested = f"among {question.length:,} samples"
        if question.length > math.comb(MAX_SPLITS, MAX_SPLITS // 2):
            tested = f"in {MAX_SPLITS} random splits of {question.length:,} samples"
        summary = self._summary([question], "another sample", tested)
        self._paths = question.paths
        return Verdict(summary, None if question.obstacle else question.diagonal())

    def _shared_input(self, question: Question, crossing: Crossing) -> Input | None:
        """One whose length equals the batch size by chance, as a table or an LSTM's state can."""
        if len(question.inputs) == 1 or crossing.path is None:
            return None
        for given in reversed(question.inputs):
            if not question.follows(crossing.path, crossing.where, {given: question.axes}):
                continue
            axes = [a for a, n in enumerate(given.shape) if n == question.length]
            others = (axis for axis in axes if axis not in question.axes)
            if any(
                not question.follows(crossing.path, crossing.where, {given: (axis,)})
                for axis in others
            ):
                return given
            rest = [one for one in self._passes.baseline.inputs if one != given]
            if question.is_shorter(question.shapes_without_last(rest) or {}, crossing.path):
                return given
        return None

    def positions(self) -> Verdict:
        chosen = self._chosen()
        groups = self._groups([chosen] if chosen else self._data, True)
        inputs = [given for group in groups for given in group]
        if (decoders := _decoder_inputs(inputs)) != inputs:
            self._leave_out([one for one in inputs if one not in decoders], "by its name")
            groups, inputs = self._groups(decoders, True), decoders
        questions = [self._question(group, True) for group in groups]
        crossings = (question.search(self._trusts) for question in questions)
        if (crossing := next(filter(None, crossings), None)) is None:
            return self._causal(questions)
        if len(inputs) == 1:
            return Verdict(leak=self._explain(questions[0], crossing))
        return self._one_by_one(inputs)

    def _chosen(self) -> Input | None:
        wanted, inputs = self._options.causal_input, self._passes.baseline.inputs
        if wanted is None:
            return None
        for given in inputs:
            if wanted == given.number or wanted in given.names:
                return given
        known = joined(
            [f"{one.number} ({one})" if one.names else str(one.number) for one in inputs]
        )
        raise Untestable(f"it has no input {wanted!r}. Its inputs are {known}")

    def _leave_out(self, inputs: Sequence[Input], reason: str) -> None:
        for given in inputs:
            self.notes[
                f"{given} was taken for an encoder's input {reason}, so all of it may be seen."
            ] = None

    def _one_by_one(self, inputs: Sequence[Input]) -> Verdict:
        """Some input leaks, and nothing says which of them has to be causal."""
        causal: list[Question] = []
        visible: list[tuple[Question, Crossing]] = []
        for given in inputs:
            question = self._question([given], True)
            crossing = question.search(self._trusts)
            has_rival = (
                bool(visible) or given is not inputs[-1] or any(q.moved.any() for q in causal)
            )
            if crossing is None:
                causal.append(question)
            elif has_rival and self._is_unaligned(question):
                self._leave_out([given], "since the outputs do not share its length")
            elif crossing.path is not None and not question.sees_the_end(crossing.path):
                return Verdict(leak=self._explain(question, crossing))
            else:
                visible.append((question, crossing))
        if not visible:
            return self._causal(causal)
        leak = self._explain(*visible[-1])
        leak.rivals = [given for one in causal if one.moved.any() for given in one.inputs]
        return Verdict(leak=leak)

    def _is_unaligned(self, question: Question) -> bool:
        """Whether an input can lose a position, alone or with its mask, while an output that follows
        it keeps the positions of another input."""
        baseline, (given,), axis = self._passes.baseline, question.inputs, self._options.time_axis
        lengths = {(one.length(axis),) for one in self._data if one != given}
        masks = [one for one in baseline.inputs if one not in baseline.data]
        masks = [one for one in masks if sorted(one.shape) == sorted(question.shape)]
        for extra in ([], *([mask] for mask in masks[:_MOST_NAMED])):
            if shapes := question.shapes_without_last([given, *extra]):
                kept = [
                    path for path in self._paths if shapes.get(path) == baseline.outputs[path].shape
                ]
                kept = [path for path in kept if tuple(shapes[path][axis : axis + 1]) in lengths]
                with contextlib.suppress(Failed):
                    found = self._passes.differences(Change({given: ()}), kept)
                    return any(one.largest() > 0 for one in found.values())
        return False

    def _explain(self, question: Question, crossing: Crossing) -> Leak:
        leak = question.explain(crossing)
        if len(self._data) > 1 and len(question.inputs) == 1:
            (leak.input,) = question.inputs
        return leak

    def _causal(self, questions: Sequence[Question]) -> Verdict:
        if not questions:
            raise Untestable("no input has the positions of the outputs")
        first = next((one for one in questions if one.moved.any()), questions[0])
        tested = f"among {first.length:,} positions"
        if first.boundaries < first.length - 1:
            tested = f"across {first.boundaries:,} of the {first.length - 1:,} boundaries between positions"
        inputs = _named([str(given) for one in questions for given in one.inputs])
        what = "a later position" + (f" of {inputs}" if len(self._data) > 1 else "")
        if first.padding.any():
            self.notes["The outputs at padding that can see no position were left out."] = None
        if not (first.moved.any() or first.obstacle):
            self.notes[f"The outputs did not change at all with later positions of {inputs}."] = (
                None
            )
        summary = self._summary(questions, what, tested)
        start = int(first.padding.sum(1).min())
        picture = None if first.obstacle else first.picture([start], first.tolerance, first.paths)
        if picture and crossed(picture):
            if crossing := first.crossing_in(picture, self._trusts):
                return Verdict(leak=self._explain(first, crossing))
            picture = None
        return Verdict(summary, picture)

    def _summary(self, questions: Sequence[Question], what: str, tested: str) -> str:
        covered = {path for question in questions for path in question.paths}
        if left_out := [output_name(path) for path in self._paths if path not in covered]:
            verb = "was" if len(left_out) == 1 else "were"
            lack = f"the {questions[0].name}s on axis {questions[0].axes[-1]}"
            self.notes[f"{_named(left_out)} {verb} not tested, for lack of {lack}."] = None
        baseline = self._passes.baseline
        unchanged = [one for one in baseline.inputs if one not in baseline.data]
        for given in (one for one in unchanged if not one.is_called("mask")):
            if questions[0].fits(given.shape):
                self.notes[
                    f"{given} was not changed: it was taken for a mask, labels or the like."
                ] = None
        if (rounding := max(question.rounding for question in questions)) > LEAST_CHANGE:
            self.notes[
                f"Outputs moved by up to {rounding:.2%} with {what}, which can be rounding error at "
                "this precision. A probe in float32 can tell."
            ] = None
        if blind := next((question for question in questions if question.obstacle), None):
            return (
                f"No gradient reaches {what}, {tested}. A leak through `detach` or a comparison "
                f"could be missed, because {blind.obstacle_words()}."
            )
        beyond = " by more than rounding error" if rounding > LEAST_CHANGE else ""
        return f"No output depends on {what}{beyond}, {tested}."


def _decoder_inputs(inputs: list[Input]) -> list[Input]:
    """Those that their names do not give to an encoder. Transformers marks the decoder's instead."""
    marked = [one for one in inputs if one.is_called("decoder", "labels") and not one.is_float]
    if marked and any(name.startswith("input_") for one in inputs for name in one.names):
        return marked
    return [one for one in inputs if not one.is_called(*_ENCODERS)] or inputs


def _named(names: Sequence[str]) -> str:
    more = [f"{len(names) - _MOST_NAMED:,} more"] if len(names) > _MOST_NAMED else []
    return joined([*names[:_MOST_NAMED], *more])
