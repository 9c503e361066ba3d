"""The context of a run: its traceback, what is left of the graph, and any recording of it."""

from __future__ import annotations

import ast
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..code import syntax
from ..code.source import (
    Role,
    Sources,
    Stack,
    Unit,
    entries,
    function_name,
    is_ours,
    is_torch,
    is_users,
    role_of,
)
from ..objects import Name, Names, look_up, parameters_of, variables_of
from ..report import Frame, Site
from ..torchapi import graphs, internals
from ..torchapi.calls import tensors_in
from ..torchapi.internals import Node
from ..torchapi.layout import Layout, packed_parameter
from ..torchapi.message import Message
from .evidence.records import Event, StorageRecord, TensorRecord
from .interception.full_writes import indexed
from .observer import AnObserver
from .recorder import FailedCall, Recorder

T = TypeVar("T")


Cells = Callable[[], Iterable[tuple[Unit, ast.Module]]]
"""Gives cells that have run, newest first, each as far as it ran."""


@dataclass(frozen=True)
class Setting:
    """Where a run took place."""

    sources: Sources
    namespace: Mapping[str, object]
    history: Cells = tuple
    first_message: Message | None = None
    """The error that the user saw. In a replay, its version numbers are the ones to show."""
    roots_of_stacks: Collection[int] = ()
    """The ids of the code that was running when the session began. Sites start there."""


@dataclass(frozen=True)
class ReplayedStep:
    """For a run that replays one training step, which may end before the optimizer's update."""

    outer_frames: tuple[Frame, ...]
    """The frames that led there."""
    variables: Mapping[str, object]
    """The local variables that it started from."""
    results: Mapping[str, object]
    """The local variables that it ended with."""


class RunContext:
    """Holds tensors and frames, so it must not outlive the diagnosis. Use it `unobserved`."""

    def __init__(
        self,
        setting: Setting,
        error: BaseException | None = None,
        message: Message | None = None,
        recorder: Recorder | None = None,
        step: ReplayedStep | None = None,
    ) -> None:
        self.error, self.message, self.recorder, self.step = error, message, recorder, step
        self.sources, self.namespace, self.history = (
            setting.sources,
            setting.namespace,
            setting.history,
        )
        self.first_message, self._roots = setting.first_message, setting.roots_of_stacks
        self._outer_frames = step.outer_frames if step else ()
        self._sites: dict[Event, Site | None] = {}
        self.traceback = error.__traceback__ if error and self.message else None
        self.frames = [entry.tb_frame for entry in entries(self.traceback)]

    @functools.cached_property
    def modules(self) -> frozenset[str]:
        """The variables that hold a module, as `th` may hold torch."""
        scopes = [self.namespace, *(f.f_globals for f in self.frames if is_users(f.f_code))]
        items = (item for scope in scopes for item in list(scope.items()))
        return syntax.USUAL_MODULES | {k for k, v in items if issubclass(type(v), types.ModuleType)}

    @property
    def in_backward(self) -> bool:
        """Whether the error came out of the engine, which may have refused the pass at its start."""
        return any(map(internals.is_engine, self.frames))

    def close(self) -> None:
        vars(self).clear()

    # Places

    @functools.cached_property
    def failure(self) -> Site | None:
        """Where the error was raised."""
        frames = self._outer_frames + self._frames(self.sources.stack_of(self.traceback))
        running = [f.f_locals.get("self") for f in self.frames if f.f_code is internals.MODULE_CALL]
        module = (id(running[-1]), type(running[-1])) if running else None
        return self._site(frames, module) if frames else None

    def site(self, event: Event | None) -> Site | None:
        if event is not None and event not in self._sites:
            frames = self._frames(event.stack, event.exact)
            if event.text and not event.stack:
                frames = self.sources.frames_from_text(event.text)
            site = self._site(self._outer_frames + frames, event.module) if frames else None
            self._sites[event] = site
        return None if event is None else self._sites[event]

    def _frames(self, stack: Stack, exact: bool = True) -> tuple[Frame, ...]:
        """Without what lies outside the session, such as pytest."""
        users = [depth for depth, (code, *_) in enumerate(stack) if is_users(code)]
        if users and self._roots:
            roots = (d for d in range(users[0], len(stack)) if id(stack[d][0]) in self._roots)
            limit = next(roots, len(stack))
            stack = stack[: max(depth for depth in users if depth <= limit) + 1]
        return self.sources.frames(stack, exact)

    def observed(self, kind: type[AnObserver]) -> AnObserver | None:
        return self.recorder.observers.get(kind) if self.recorder else None

    def incidents(self, kind: type[T]) -> list[T]:
        every = self.recorder.ledger.incidents.values() if self.recorder else ()
        return [incident for incident in every if isinstance(incident, kind)]

    @property
    def failed_event(self) -> Event | None:
        """When the node that failed was made."""
        return self.recorder.timeline.token.failed if self.recorder else None

    def line(self, event: Event | None) -> Site | None:
        """Its site without the counts of loops, for an event that stands for all of that line."""
        site = self.site(event)
        frames = (dataclasses.replace(frame, loop=()) for frame in site.frames) if site else ()
        return site and dataclasses.replace(site, frames=tuple(frames))

    def _site(self, frames: tuple[Frame, ...], module: tuple[int, type] | None) -> Site:
        if module is None:
            return Site(frames)
        name, kind = self.names.modules.get(module[0]), module[1]
        if name is None or type(name.value) is not kind:
            return Site(frames, kind.__name__, kind.__name__)
        return Site(frames, f"{kind.__name__} `{self.names.shown(name)}`", kind.__name__, name.path)

    def syntax_at(self, site: Site | None) -> ast.AST | None:
        return self.sources.node_at(site.frames[-1]) if site else None

    def event_of(self, node: Node | None) -> Event | None:
        """From the recording, or else from the user's own anomaly mode."""
        if self.recorder and (event := self.recorder.timeline.event_of(node)):
            return event
        trace = None if node is None else internals.anomaly_trace(node)
        if not (trace and isinstance(trace, list)) or (
            self.recorder and self.recorder.ledger.is_replay
        ):
            return None
        event = Event()
        event.stack, event.text, event.module, event.entry, event.hooked = (
            (),
            trace,
            None,
            None,
            True,
        )
        event.clock, event.passes = -1, 0
        return event

    # Names

    @functools.cached_property
    def names(self) -> Names:
        shown = [f for f in self.frames if role_of(f.f_code.co_filename) is not Role.NOISE]
        scopes = [(self.namespace, True)]
        for frame in shown:
            if frame.f_globals is not self.namespace and frame.f_code.co_name == "<module>":
                scopes.append((frame.f_globals, False))  # a script under `%run`
        shown = [frame for frame in shown if is_users(frame.f_code) or _knows_torch(frame)]
        shown.sort(key=lambda frame: role_of(frame.f_code.co_filename) is Role.USER)
        calls = (f for f in reversed(shown) if function_name(f.f_code.co_name) != "<module>")
        scopes += [(frame.f_locals, False) for frame in calls]
        return Names([*scopes, (self.step.variables if self.step else {}, False)])

    @functools.cached_property
    def optimized(self) -> dict[int, torch.Tensor]:
        """By id, the tensors that the user's optimizers hold."""
        held = (parameters_of(name.value) for name in self.names.optimizers.values())
        return {id(tensor): tensor for tensors in held for tensor in tensors}

    def names_on(
        self, subject: torch.Tensor | StorageRecord | int | None, whole: bool = False
    ) -> list[Name]:
        """The names on a storage, which may be given by id. Without `whole`, not those of other
        parameters that share it."""
        if isinstance(subject, int):
            return self.names.on_storage(subject)
        part = subject.part if isinstance(subject, StorageRecord) else None
        if internals.is_tensor(subject) and _storage(subject) is not None:
            part = Layout.of(subject)
        return self.names.on_storage(id(_storage(subject)), None if whole else part)

    def name(self, subject: torch.Tensor | StorageRecord | None) -> str | None:
        """The most natural name for a storage, or for one of several parameters on it."""
        names = self.names_on(subject)
        return self.names.shown(names[0]) if names else None

    def own_name(self, tensor: torch.Tensor) -> str | None:
        name = self.names.of(tensor)
        return self.names.shown(name) if name else None

    def target_text(self, site: Site | None) -> str | None:
        """What the source calls the tensor that a site writes."""
        target = syntax.written_by(node := self.syntax_at(site), self.modules)
        if isinstance(target, ast.Subscript) and not isinstance(node, (ast.AugAssign, ast.Call)):
            target = target.value  # item assignment writes only to a tensor or an array
        while isinstance(target, ast.Subscript) and _indexes_a_tensor(target):
            target = target.value
        return None if target is None else ast.unparse(target)

    def result_text(self, site: Site | None) -> str | None:
        """The variable to which a site's statement assigns the site's result."""
        if site is None:
            return None
        frame = site.user_frame
        unit = self.sources.unit_of(frame)
        path = syntax.path_to(unit.tree, frame.line) if unit.tree else []
        if path and isinstance(statement := path[-1], ast.Assign):
            whole = unit.node_at(frame) in (statement, statement.value)
            if whole and isinstance(statement.targets[0], (ast.Name, ast.Attribute)):
                return ast.unparse(statement.targets[0])
        return None

    # The failed call

    @functools.cached_property
    def call(self) -> FailedCall | None:
        call = self.recorder and self.recorder.failed_call
        return call if call and self.message and call.text in self.message.text else None

    @functools.cached_property
    def operands(self) -> list[torch.Tensor]:
        """The tensors that the failing call was given, its target first, as far as we can tell."""
        if self.call is not None:
            return [*self.call.targets, *self.call.operands]
        found: list[object] = []
        for frame in reversed(self.frames):
            filename = frame.f_code.co_filename
            if role_of(filename) is not Role.NOISE:
                if (node := self.syntax_at(self.failure)) is not None:
                    parts = (syntax.written_by(node, self.modules), *ast.walk(node))
                    variables = variables_of(frame)
                    found += [look_up(part, variables) for part in parts if part is not None]
                break
            if not is_ours(filename):
                found += frame.f_locals.values()
        return list(
            tensors_in(v for v in found if type(v) in (list, tuple) or internals.is_tensor(v))
        )

    @functools.cached_property
    def written(self) -> torch.Tensor | None:
        """What a recorded failing call was writing: its target, or the indexed part of it."""
        call = self.call
        if call is None or not call.targets or internals.storage_of(call.targets[0]) is None:
            return None
        part = indexed(call.targets[0], call.args[1]) if call.name == "__setitem__" else None
        return call.targets[0] if part is None else part

    def record(self, tensor: torch.Tensor) -> TensorRecord | None:
        memory = self.recorder and self.recorder.ledger.find(tensor)
        return self.recorder.ledger.record(memory, tensor) if self.recorder and memory else None

    def memory(self, tensor: torch.Tensor | None) -> StorageRecord | None:
        if self.recorder is None or tensor is None:
            return None
        memory = self.recorder.ledger.find(tensor)
        part = memory and packed_parameter(tensor)
        return memory.of_parameter(part) if memory and part else memory

    # The graph

    @functools.cached_property
    def _backward_locals(self) -> tuple[object, object]:
        """The roots and the inputs of the innermost backward pass."""
        for frame in reversed(self.frames):
            code = frame.f_code
            if (
                frame.f_globals is vars(torch.autograd)
                and code.co_name in internals.BACKWARD_FRAMES
            ):
                variables = frame.f_locals
                roots = variables.get(internals.BACKWARD_FRAMES[code.co_name])
                if roots is not None and "inputs" in variables:
                    return roots, variables.get("inputs_tuple", variables["inputs"])
        return (), ()

    @functools.cached_property
    def roots(self) -> list[torch.Tensor]:
        return _as_tensors(self._backward_locals[0])

    @functools.cached_property
    def inputs(self) -> list[torch.Tensor]:
        return _as_tensors(self._backward_locals[1])

    @functools.cached_property
    def graph(self) -> dict[Node, Node | None]:
        return graphs.walk(map(internals.grad_fn, self.roots))

    @functools.cached_property
    def wanted(self) -> Collection[Node]:
        """The nodes that the pass runs, or hands a gradient to."""
        if not self.inputs:
            return self.graph
        goals = graphs.nodes_for(self.graph, self.inputs)
        return graphs.leading_to(self.graph, goals) | set(goals)

    @functools.cached_property
    def running_order(self) -> list[Node]:
        """The nodes that the pass runs, in the engine's order: latest first."""
        nodes = [n for n in self.graph if n in self.wanted and internals.leaf_of(n) is None]
        return sorted(nodes, key=lambda node: -(internals.sequence_nr(node) or 0))

    @functools.cached_property
    def failed_nodes(self) -> list[Node]:
        """The nodes of the op whose backward failed, if the recording says which it was."""
        failed = self.failed_event
        if not failed:
            return []
        return [node for node in self.running_order if internals.anomaly_trace(node) is failed]

    def torch_locals(self) -> Iterable[Any]:
        for frame in self.frames:
            if is_torch(frame.f_code.co_filename):
                yield from frame.f_locals.values()

    def saved_by(self, node: Node) -> Iterable[internals.Saved]:
        event = self.event_of(node)
        return internals.saved_by(node, event is None or event.hooked)


def _knows_torch(frame: types.FrameType) -> bool:
    """To a library that does not, such as Matplotlib, a tensor is just some `x`."""
    return any(value is torch or value is torch.nn for value in frame.f_globals.values())


def _indexes_a_tensor(node: ast.Subscript) -> bool:
    """`x[i, j]` and `x[:n]` are parts of `x`, but `x[i]` may be one tensor of a list."""
    return isinstance(node.slice, (ast.Tuple, ast.Slice))


def _storage(subject: torch.Tensor | StorageRecord | None) -> object:
    if isinstance(subject, StorageRecord):
        return subject.storage()
    return None if subject is None else internals.storage_of(subject)


def _as_tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    return [] if isinstance(value, types.GeneratorType) else tensors_in((value,))
