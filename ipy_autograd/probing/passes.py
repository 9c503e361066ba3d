"""Runs a probe's call as often as its questions need, each time from the same state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..patches import Patches
from ..record.recorder import Recorder, current_recorder
from ..replay.randomness import RandomState
from ..torchapi import graphs, internals
from .changes import Change, Shortening
from .conditions import Conditions, Conduct
from .differences import Difference
from .inputs import Input, Marker, tensors_by_path
from .sources import Source, Sources

T = TypeVar("T")
Call = Callable[[Marker], object]
"""Makes the user's call, with its arguments passed through the marker."""
Perform = Callable[[Callable[[Call], Any]], Any]
"""Does a piece of work inside a transaction, and hands it the call."""
Extra = Callable[[Recorder], contextlib.AbstractContextManager[object]]
_JITTER = 1e-5
"""Kernels that add in no fixed order can differ by this much from run to run."""


class KeepsState(Exception):
    """One pass has changed what the next computes, so each needs a transaction of its own."""


class Failed(Exception):
    """A pass after the first gave nothing to compare. The message completes "the call"."""


@dataclass
class Pass:
    """One run of the call, while its graph is alive."""

    inputs: list[Input]
    outputs: dict[str, torch.Tensor]
    sources: list[Source]
    read: set[Input]
    conduct: Conduct
    recorder: Recorder


@dataclass
class Baseline:
    """What the call does with the inputs that the user gave it."""

    inputs: list[Input]
    data: list[Input]
    """The inputs that are worth changing: neither masks nor labels."""
    outputs: dict[str, torch.Tensor]
    conduct: Conduct
    random: RandomState
    """As the call left it."""
    has_custom_nodes: bool
    has_sources: bool
    has_gradient_path: bool


class Passes:
    """The first pass is made at once, and raises what the call raises."""

    def __init__(
        self, perform: Perform, is_isolated: bool, is_custom: Callable[[internals.Node], bool]
    ) -> None:
        self.forward = self.backward = 0
        self.is_tracking = True
        """The inputs are made to require grad. Not every call allows that."""
        self.has_moved = False
        """Some change of the inputs has changed an output."""
        self._perform, self._is_isolated, self._is_custom = perform, is_isolated, is_custom
        self._random = RandomState.capture()
        self._first: Conduct | None = None
        self._is_gentle = False
        self._noise: float | None = None
        try:
            self.baseline = self.run(self._survey)
        except Failed:
            self.is_tracking = False
            self.baseline = perform(lambda call: self._pass(call, self._survey))
        self._first = self.baseline.conduct

    def run(
        self,
        read: Callable[[Pass], T],
        change: Change | Shortening | None = None,
        extra: Extra | None = None,
        for_backward: bool = False,
    ) -> T:
        """One pass. `read` must keep nothing of its graph. `extra` is entered around the call."""

        def guarded(call: Call, marker: Marker) -> object:
            try:
                return call(marker)
            except Exception as error:
                raise Failed(f"raised {type(error).__name__}") from None

        def work(call: Call) -> T | Failed:
            try:
                return self._pass(
                    functools.partial(guarded, call), read, change, extra, for_backward
                )
            except Failed as failure:
                return Failed(str(failure))  # without the frames, which hold the graph

        result: T | Failed = self._perform(work)
        if isinstance(result, Failed):
            raise result
        return result

    def _pass(
        self,
        call: Call,
        read: Callable[[Pass], T],
        change: Change | Shortening | None = None,
        extra: Extra | None = None,
        for_backward: bool = False,
    ) -> T:
        def replace(given: Input, tensor: torch.Tensor) -> torch.Tensor:
            with internals.unobserved():
                values = tensor.detach()
                values = change.applied(given, values) if change else values
            return sources.admit(given, values)

        recorder = current_recorder()
        assert recorder is not None
        sources, marker = Sources(self.is_tracking), Marker(replace)
        conditions = Conditions(self._first, for_backward)
        self.forward += 1
        self._random.restore()
        with Patches() as patches, torch.inference_mode(False), torch.enable_grad():
            conditions.install(patches)
            with conditions, sources, extra(recorder) if extra else contextlib.nullcontext():
                result = call(marker)
            outputs = dict(tensors_by_path(result))
            del result
            found = sources.found, sources.read, conditions.conduct
            return read(Pass(marker.inputs, outputs, *found, recorder))

    def _survey(self, run: Pass) -> Baseline:
        with internals.unobserved():
            graph = graphs.walk(map(internals.grad_fn, run.outputs.values()))
            outputs = {path: one.detach().clone() for path, one in run.outputs.items()}
        used = [one for one in run.inputs if one.is_float or one in run.read] or run.inputs
        return Baseline(
            run.inputs,
            [one for one in used if not one.is_layout] or used,
            outputs,
            run.conduct,
            RandomState.capture(),
            any(map(self._is_custom, graph)),
            bool(run.sources),
            bool(graphs.nodes_for(graph, [source.zeros for source in run.sources])),
        )

    @property
    def eps(self) -> float:
        return self.baseline.conduct.eps or torch.finfo(torch.float).eps

    def styled(self, change: Change) -> Change:
        return dataclasses.replace(change, is_gentle=self._is_gentle)

    def differences(self, change: Change, paths: Sequence[str]) -> dict[str, Difference]:
        """How some outputs answer to a change. If the call cannot take it, a gentler one is tried."""
        try:
            found = self.run(lambda run: self._compare(run, paths), self.styled(change))
        except Failed:
            if self._is_gentle or not any(given.is_float for given in change.axes):
                self.noise()
                raise
            self._is_gentle = True
            return self.differences(change, paths)
        self.has_moved |= any(one.largest() > 0 for one in found.values())
        return found

    def _compare(self, run: Pass, paths: Sequence[str]) -> dict[str, Difference]:
        first, found = self.baseline, {}
        lengths = {length for given in first.inputs for length in given.shape}
        has_same_draws = (
            run.conduct.draws == first.conduct.draws and not first.conduct.draws_unevenly
        )
        has_same_draws &= RandomState.capture().equals(first.random)
        with internals.unobserved():
            run.outputs.update(
                {path: one.detach() for path, one in run.outputs.items()}
            )  # frees the graph
            for path in paths:
                before, now = first.outputs[path], run.outputs.get(path)
                if now is None or now.shape != before.shape:
                    raise Failed("returned another shape")
                if (now.isnan() | (now.isinf() & before.isfinite() & (now.real > 0))).any():
                    raise Failed("returned values that are not finite")
                found[path] = Difference(before, now, lengths, has_same_draws)
        return found

    def noise(self) -> float:
        """How much the outputs differ when nothing is changed."""
        if self._noise is not None:
            return self._noise
        try:
            found = self.run(lambda run: self._compare(run, list(self.baseline.outputs)))
            noise = max((one.largest() for one in found.values()), default=0.0)
        except Failed:
            noise = float("inf")
        if self._is_isolated:
            self._noise = noise
        elif noise > _JITTER:
            raise KeepsState
        return noise

    def shapes(self, shortening: Shortening) -> dict[str, torch.Size] | None:
        """Those of the outputs for shorter inputs, if the call takes them."""
        try:
            return self.run(lambda run: {p: t.shape for p, t in run.outputs.items()}, shortening)
        except Failed:
            return None
