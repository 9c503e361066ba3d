"""Finds the custom derivatives in a call's graph, and has each one checked on what it was given."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from ..patches import Patches
from ..record.recorder import Recorder
from ..rules.gradients.bad_custom_backward import ReturnObserver, operator_of
from ..torchapi import graphs, internals, patch_points
from ..torchapi.calls import Args, Kwargs, tensors_in
from . import derivatives
from .derivatives import Application, Mismatch, Unchecked
from .passes import Failed, Pass, Passes

_MAX_CALLS = 12
"""Beyond this many, only the first call of each further Function is checked."""
_NATIVE = re.compile(r"CppNode<(?:.*::)?(\w+)")


@dataclass
class Derivatives:
    """What came of the checks, by the names of the Functions."""

    agreeing: dict[str, None] = field(default_factory=dict)
    mismatches: list[Mismatch] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)
    """With the reason."""


def is_custom(node: internals.Node) -> bool:
    return bool(_name_of(node))


def _name_of(node: internals.Node) -> str:
    """That of a derivative which is not torch's own; else empty."""
    if (function := internals.custom_function(node)) is not None:
        return _name(function)
    native = _NATIVE.search(node.name())
    return native[1] if native else ""


def _name(function: type) -> str:
    is_own = function.__module__.partition(".")[0] in ("torch", __name__.partition(".")[0])
    return operator_of(function) or ("" if is_own else function.__name__)


def check_all(passes: Passes) -> Derivatives:
    """One more pass, if the first had a custom node. A check that fails costs only its own answer."""
    calls = _Calls()

    def read(run: Pass) -> Derivatives:
        found = Derivatives()
        graph = graphs.walk(map(internals.grad_fn, run.outputs.values()))
        used = set(map(internals.custom_function, graph))
        zeros = {id(source.zeros) for source in run.sources}
        applications, calls.applications = calls.applications, {}
        for application in (one for one in applications.values() if one.function in used):
            _check(application, zeros, run.recorder, found)
        seen = {one.name for one in applications.values()}
        for node in graph:
            if (name := _name_of(node)) and name not in seen:
                is_native = internals.custom_function(node) is None
                found.unchecked[name] = (
                    "it is written in C++" if is_native else "its call was not seen"
                )
        for name in calls.skipped & set(found.agreeing):
            found.unchecked[name] = "it is called from too many lines"
        return found

    if not passes.baseline.has_custom_nodes:
        return Derivatives()
    try:
        return passes.run(read, extra=calls.noted, for_backward=True)
    except Failed as failure:
        passes.noise()
        return Derivatives(unchecked={"autograd.Function": f"a second run of the call {failure}"})


def _check(
    application: Application, zeros: set[int], recorder: Recorder, found: Derivatives
) -> None:
    def learns(index: int) -> bool:
        graph = graphs.walk([graphs.node_of(application.edges[index])])
        leaves = [leaf for leaf in map(internals.leaf_of, graph) if leaf is not None]
        return any(id(leaf) not in zeros for leaf in leaves)

    returns = recorder.observers.get(ReturnObserver)
    returns.last_return = None
    try:
        mismatches = derivatives.check(application, learns)
    except Unchecked as problem:
        found.unchecked[application.name] = str(problem)
        return
    if not mismatches:
        found.agreeing[application.name] = None
    for mismatch in mismatches:
        mismatch.returned = returns.last_return
        found.mismatches.append(mismatch)


class _Calls:
    """Notes the first call of each Function from each line."""

    def __init__(self) -> None:
        self.applications: dict[object, Application] = {}
        self.skipped: set[str] = set()

    @contextlib.contextmanager
    def noted(self, recorder: Recorder) -> Iterator[None]:
        """An alias has bound `Function.apply` already, but that calls the base class's."""
        base = patch_points.NATIVE_APPLY[0]

        def apply(function: Any, *args: Any, **kwargs: object) -> object:
            if torch.is_grad_enabled() and _name(function) and not internals.in_transform():
                recorder.containment.run(self._note, recorder, function, args, kwargs)
            native: Any = super(base, function)
            return native.apply(*args, **kwargs)

        self.applications.clear()
        with Patches() as patches:
            patches.set(base, "apply", classmethod(apply))
            yield

    def _note(self, recorder: Recorder, function: Any, args: Args, kwargs: Kwargs) -> None:
        event = recorder.timeline.now(sys._getframe(), "apply")
        key = function, event.key[:1]
        tracked = [
            at for at, one in enumerate(args) if internals.is_tensor(one) and one.requires_grad
        ]
        if key in self.applications or not tracked:
            return
        is_known = any(one.function is function for one in self.applications.values())
        if is_known and len(self.applications) >= _MAX_CALLS:
            self.skipped.add(_name(function))
            return
        device = tensors_in(args)[0].device.type
        self.applications[key] = Application(
            function,
            _name(function),
            tuple(map(derivatives.copy_of, args)),
            kwargs,
            event,
            {at: get_gradient_edge(args[at]) for at in tracked},
            (device, dtype) if (dtype := _autocast_dtype(device)) else None,
        )


def _autocast_dtype(device: str) -> torch.dtype | None:
    with contextlib.suppress(RuntimeError, TypeError):  # not every device or release can say
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return None
