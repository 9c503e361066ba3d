"""Which term of the loss trains which module, from one recorded step that runs in a transaction."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ...objects import Name, Names, parameters_of, split_path
from ...patches import Function, Patches
from ...record.context import RunContext
from ...record.evidence.digests import dense_and_sparse, norms
from ...record.evidence.records import Event
from ...record.observer import Op
from ...replay.changes import TrialObserver
from ...replay.plans import StepPlan
from ...replay.transaction import Replayer
from ...report import Site, Term
from ...torchapi import graphs, internals, patch_points, terms
from ...torchapi.calls import Args, Kwargs
from ...torchapi.internals import Node
from ...torchapi.layout import spread

_MAX_TERMS, _MAX_COLUMNS = 12, 12
_MAX_PASSES = 4 * (_MAX_TERMS + 1)
_SAMPLE, _MAX_KEPT = 4096, 1 << 16
_OPPOSED = -0.3
"""Two terms pull against each other if the cosine of their gradients is below this."""


@dataclass(eq=False)
class _Measured:
    """The terms that one place in the code adds, and their gradient."""

    added: Event | None
    index: int
    made: Event | None
    value: float | None = 0.0
    sizes: dict[int, float] = field(default_factory=dict)
    """By the id of each weight."""
    samples: dict[int, torch.Tensor] = field(default_factory=dict)


class _Splitter(TrialObserver):
    """Runs each backward pass once for each term, with the other terms' gradients set to zero."""

    def __init__(self) -> None:
        self.measured: list[_Measured] = []
        self.weights: dict[int, torch.Tensor] = {}
        self._values: dict[Node | None, torch.Tensor] = {}

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        patches.callback(self._values.clear)

    def after_tracked_op(self, op: Op) -> None:
        for output in op.outputs[:1]:
            if (
                internals.is_dense(output)
                and output.numel() <= _MAX_KEPT
                and internals.base_of(output) is None
            ):
                self._values[internals.grad_fn(output)] = output.detach().clone()

    @contextlib.contextmanager
    def splitting(self) -> Iterator[None]:
        with Patches() as patches:
            patches.wrap(
                *patch_points.ENGINE, self._run, lambda: not internals.in_backward(), packed=True
            )
            yield

    def _run(self, engine: Function, args: Args, kwargs: Kwargs) -> object:
        if kwargs.get("accumulate_grad") and len(self.measured) < _MAX_TERMS:
            with internals.unobserved():
                groups = self._groups(args[0])
                leaves = graphs.leaves_behind(args[0])
            self.weights |= {id(leaf): leaf for leaf in leaves}
            earlier = {key: weight.grad for key, weight in self.weights.items()}
            for measured, own in groups.items():
                others = [term for group in groups.values() if group is not own for term in group]
                self._measure(
                    measured,
                    own,
                    others,
                    functools.partial(engine, *args[:2], True, *args[3:], **kwargs),
                )
            for key, weight in self.weights.items():
                weight.grad = earlier.get(key)
        return engine(*args, **kwargs)

    def _groups(self, roots: Args) -> dict[_Measured, list[terms.Term]]:
        """A loop's terms go together. So do the last ones, if there are too many."""
        event_of, by_place = self.ledger.timeline.event_of, dict[object, _Measured]()
        groups: dict[_Measured, list[terms.Term]] = {}
        for term in terms.split(map(graphs.node_of, roots)):
            added, made = event_of(term.total), event_of(term.node)
            place = (
                made.key
                if made and len(by_place) < _MAX_TERMS - 1
                else id(term.node) * (made is None)
            )
            measured = by_place.setdefault(place, _Measured(added, term.position, made))
            groups.setdefault(measured, []).append(term)
        self.measured += groups
        return groups

    def _measure(
        self,
        measured: _Measured,
        own: list[terms.Term],
        others: list[terms.Term],
        run: Callable[[], object],
    ) -> None:
        for weight in self.weights.values():
            weight.grad = None
        with contextlib.ExitStack() as hooks:
            with internals.unobserved():
                scale = self.ledger.health.scaling.scale
                for term in others:
                    if term.total is not None:
                        hooks.callback(
                            term.total.register_hook(
                                functools.partial(_silenced, term.position)
                            ).remove
                        )
                    else:
                        hooks.callback(term.node.register_prehook(_zeros).remove)
                for term in own:
                    note = functools.partial(self._note_value, measured, term)
                    hooks.callback((term.total or term.node).register_hook(note).remove)
            run()
        self.ledger.health.scaling.scale = scale
        with internals.unobserved():
            factor = 1.0 if scale is None else float(scale)
            dense, sparse = dense_and_sparse((key, one.grad) for key, one in self.weights.items())
            keys, gradients = zip(*dense, *sparse, strict=True) if dense or sparse else ((), ())
            measured.sizes = {
                k: n / factor for k, n in zip(keys, norms(gradients) if keys else (), strict=True)
            }
            measured.samples = {key: spread(one, _SAMPLE).real.float().cpu() for key, one in dense}
            measured.value = measured.value and measured.value / factor

    def _note_value(
        self, measured: _Measured, term: terms.Term, given: Args, received: Args
    ) -> None:
        """A term's share of the loss is its value times the gradient that the sum hands it."""
        gradient, value = (
            given[term.position] if term.total else received[0],
            self._values.get(term.node),
        )
        with internals.unobserved():
            if measured.value is None or value is None or gradient is None:
                measured.value = None
            else:
                measured.value += float((gradient * value).real.sum())


def _silenced(index: int, given: Args, received: Args) -> Args:
    return tuple(
        torch.zeros_like(one) if at == index and one is not None else one
        for at, one in enumerate(given)
    )


def _zeros(received: Args) -> Args:
    return tuple(one if one is None else torch.zeros_like(one) for one in received)


def measured_on(plan: StepPlan, replayer: Replayer) -> tuple[tuple[Term, ...], str]:
    """The terms, or else the reason why the step could not run."""
    splitters: list[_Splitter] = []

    def observers() -> list[TrialObserver]:
        splitters.append(_Splitter())
        return [splitters[-1]]

    def observe(context: RunContext) -> tuple[tuple[Term, ...], str]:
        if context.error is not None:
            return (), f"it raised {type(context.error).__name__}"
        with internals.unobserved():
            return _terms(context, splitters[-1]), "it ran no backward pass"

    plan = dataclasses.replace(plan, horizon=_MAX_PASSES, is_diagnosed=False, needs_stacks=True)
    attempt = replayer.attempt(
        plan, "Splitting the loss", observe, lambda: splitters[-1].splitting(), observers=observers
    )
    return attempt.seen or ((), attempt.stop.reason if attempt.stop else "")


def _terms(context: RunContext, splitter: _Splitter) -> tuple[Term, ...]:
    columns = _columns(context.names, splitter.weights)
    sources = [_source(context, one) for one in splitter.measured]
    found = []
    for one, (source, site) in zip(splitter.measured, sources, strict=True):
        gradients = {
            name: math.hypot(*(one.sizes.get(key, 0.0) for key in keys))
            for name, keys in columns.items()
        }
        pairs = zip(splitter.measured, sources, strict=True)
        opposed = (
            text
            for other, (text, _) in pairs
            if other is not one and _cosine(one, other, columns) < _OPPOSED
        )
        value = one.value if one.value is not None and math.isfinite(one.value) else None
        sizes = {name: size if math.isfinite(size) else None for name, size in gradients.items()}
        found.append(Term(source, site, value, sizes, tuple(opposed)))
    return tuple(found)


def _cosine(one: _Measured, other: _Measured, columns: dict[str, list[int]]) -> float:
    """Over the weights that both train, from a sample of each that is scaled to the weight's norm."""
    keys = [
        k
        for k in itertools.chain(*columns.values())
        if one.sizes.get(k) and other.sizes.get(k) and k in one.samples
    ]
    cosines = (
        float(torch.cosine_similarity(one.samples[k], other.samples[k], 0, 1e-30)) for k in keys
    )
    product = sum(c * one.sizes[k] * other.sizes[k] for c, k in zip(cosines, keys, strict=True))
    length = math.prod(math.hypot(*(side.sizes[k] for k in keys)) for side in (one, other))
    return product / length if length else 0.0


def _columns(names: Names, weights: dict[int, torch.Tensor]) -> dict[str, list[int]]:
    """The models, or the parts of the only one. A tensor that is no weight is left out."""
    named: list[Name] = []
    for name in filter(None, map(names.of, weights.values())):
        is_held = (
            any(
                id(name.value) in map(id, parameters_of(o.value)) for o in names.optimizers.values()
            )
            if not isinstance(name.value, torch.nn.Parameter)
            else True
        )
        named += [name] * is_held
    order = {id(name): at for at, name in enumerate(names.tensors)}
    paths = {id(n.value): _steps(names.shown(n)) for n in sorted(named, key=lambda n: order[id(n)])}
    columns: dict[str, list[int]] = {}
    for depth in range(1, max(map(len, paths.values()), default=0) + 1):
        deeper: dict[str, list[int]] = {}
        for key, steps in paths.items():
            deeper.setdefault("".join(steps[: min(depth, max(len(steps) - 1, 1))]), []).append(key)
        columns = deeper if len(deeper) <= _MAX_COLUMNS or not columns else columns
        if len(deeper) > 1:
            break
    return columns


def _steps(path: str) -> list[str]:
    owner, step = split_path(path)
    return [*_steps(owner), step] if step else [owner]


def _source(context: RunContext, measured: _Measured) -> tuple[str, Site | None]:
    """As the user wrote it where it was added, or else where it was made."""
    added, made = context.site(measured.added), context.site(measured.made)
    total = context.syntax_at(added)
    operands: Sequence[ast.expr] = ()
    if isinstance(total, ast.BinOp):
        operands = [one for one in (total.left, total.right) if not isinstance(one, ast.Constant)]
    elif isinstance(total, ast.AugAssign):
        operands = [total.target, total.value]
    is_start = (
        isinstance(total, ast.AugAssign)
        and measured.index == 0
        or _is_rebound(context, added, operands, measured.index)
    )
    if operands and added and not is_start:
        return ast.unparse(operands[min(measured.index, len(operands) - 1)]), added
    node = context.sources.node_at(made.user_frame) if made else None
    node = node.value if isinstance(node, (ast.Assign, ast.AugAssign)) else node
    name = context.result_text(made) if measured.added is None or not operands else None
    return name or (ast.unparse(node) if node else "the loss"), made


def _is_rebound(
    context: RunContext, added: Site | None, operands: Sequence[ast.expr], index: int
) -> bool:
    """Whether the operand is the running total itself, as on the left of `total = total + term`."""
    return index < len(operands) and ast.unparse(operands[index]) == context.result_text(added)
