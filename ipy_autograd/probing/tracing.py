"""Records which op made each tensor of a pass, from what, and a digest that two passes can compare."""

from __future__ import annotations

import collections
import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..code.syntax import name_set
from ..patches import Function
from ..record.evidence.records import Event
from ..record.recorder import Recorder
from ..record.weak import WeakValues
from ..torchapi import internals, ops
from ..torchapi.calls import Args, Kwargs, describe, targets_of, tensors_in
from .changes import Change
from .inputs import HIDING
from .passes import Pass, Passes

ALLOCATIONS = name_set("empty empty_like new_empty empty_strided")
_ESCAPES = ops.ESCAPES | name_set("__bool__ __index__")
_TAKES_MASKS = name_set("""
    masked_fill where add iadd radd sub isub mul imul rmul setitem baddbmm
    scaled_dot_product_attention multi_head_attention_forward""")


class Layout(NamedTuple):
    """A way to see a tensor's elements as three axes, with the samples or positions in the middle."""

    before: int
    length: int
    after: int


@dataclass(eq=False)
class Value:
    """A tensor, as one op left it."""

    key: object
    """Equal for the same step of two passes."""
    order: int
    op: str
    event: Event
    operands: list[Value]
    numbers: list[int | float]
    """The op's arguments that are Python numbers."""
    escaped: Value | None
    """The latest tensor whose values were handed to Python."""
    shape: tuple[int, ...]
    masks: list[Value | None] = field(default_factory=list)
    """The operands that look like attention masks. None stands for one that is older than the call."""
    digests: dict[Layout, torch.Tensor] = field(default_factory=dict)
    """For each place of a layout, the norm and two random projections."""
    has_nan: bool = False
    has_infinity: bool = False
    was_given_nan: bool = False
    """An operand that is older than the call has one."""
    has_zero_weight: bool = False


class Trace(NamedTuple):
    """The values of one pass by their keys, and those that it returned by their paths."""

    values: dict[object, Value]
    outputs: dict[str, Value]


def trace(
    passes: Passes, change: Change | None, length: int = 1, reads_weights: bool = False
) -> Trace:
    """One pass, with digests along each axis that could have this length."""
    tracers: list[_Tracer] = []

    def start(recorder: Recorder) -> _Tracer:
        tracers.append(_Tracer(recorder, length, reads_weights))
        return tracers[-1]

    def read(run: Pass) -> Trace:
        tracer = tracers.pop()
        with internals.unobserved():
            made = {path: tracer.values_of(one) for path, one in run.outputs.items()}
        return Trace(tracer.values, {path: found[-1] for path, found in made.items() if found})

    return passes.run(read, change and passes.styled(change), start)


class _Tracer(TorchFunctionMode):
    def __init__(self, recorder: Recorder, length: int, reads_weights: bool) -> None:
        super().__init__()
        self.values: dict[object, Value] = {}
        self._timeline, self._length, self._reads_weights = recorder.timeline, length, reads_weights
        self._tensors: WeakValues[int, torch.Tensor] = WeakValues()
        self._latest: dict[int, Value] = {}
        self._counts = collections.Counter[object]()
        self._escaped: Value | None = None
        self._weights: dict[object, torch.Tensor] = {}

    def values_of(self, tensor: torch.Tensor) -> list[Value]:
        """Its own, and that of a later write to its base."""
        both = (one for one in (tensor, internals.base_of(tensor)) if one is not None)
        found = [self._latest[id(one)] for one in both if self._tensors.get(id(one)) is one]
        if found and found[-1].op in ALLOCATIONS and not found[-1].digests:
            whole = internals.base_of(tensor)  # a kernel that no mode sees may have filled it
            self._measure(found[-1], tensor if whole is None else whole)
        return found if len(found) < 2 or found[1].order > found[0].order else found[:1]

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        call, kwargs = describe(func), kwargs or {}
        if (call.passive and call.name not in _ESCAPES) or internals.in_transform():
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        with internals.unobserved(), torch.no_grad():
            given = [one for one in tensors_in(_flat(args, kwargs)) if _is_plain(one)]
            known = [self.values_of(one) for one in given]
            operands = [value for values in known for value in values]
            if call.name in _ESCAPES:
                self._escaped = operands[0] if operands else self._escaped
                return result
            written = [] if call.name in ops.FLAG_SETTERS else targets_of(call, args, kwargs)
            bases = [base for one in written if (base := internals.base_of(one)) is not None]
            fresh = [t for t in tensors_in((result,)) if not any(t is one for one in given)]
            made = [one for one in (*fresh, *bases, *written) if _is_plain(one)]
            if not made:
                return result
            event = self._timeline.now(sys._getframe(), call.name)
            numbers = [one for one in _flat(args, kwargs) if isinstance(one, (int, float))]
            older = [one for one, values in zip(given, known, strict=True) if not values]
            for tensor in made:
                value = self._add(tensor, call.name, event, operands, numbers)
                if value.op in _TAKES_MASKS:
                    pairs = zip(given, known, strict=True)
                    value.masks = [v[0] if v else None for t, v in pairs if self._is_mask(t)]
                if self._reads_weights:
                    weights = [one for one in older if one.is_floating_point()]
                    value.was_given_nan = any(one.isnan().any() for one in weights)
                    value.has_zero_weight = any(
                        one.requires_grad and one.dim() > 1 and not one.any() for one in weights
                    )
        return result

    def _add(
        self,
        tensor: torch.Tensor,
        name: str,
        event: Event,
        operands: list[Value],
        numbers: list[int | float],
    ) -> Value:
        place = event.key, name
        self._counts[place] += 1
        key, shape = (place, self._counts[place]), tuple(tensor.shape)
        op, order = name.strip("_"), len(self.values)
        value = Value(key, order, op, event, operands, numbers, self._escaped, shape)
        self.values[key] = self._latest[id(tensor)] = value
        self._tensors[id(tensor)] = tensor
        if op in ALLOCATIONS:
            tensor.detach().zero_()  # what the memory held would differ between passes
        else:
            self._measure(value, tensor)
        return value

    def _measure(self, value: Value, tensor: torch.Tensor) -> None:
        values = tensor.detach()
        values = values.real + values.imag / 2 if values.is_complex() else values
        values = values if values.dtype is torch.double else values.float()
        if self._reads_weights:
            value.has_nan, value.has_infinity = (
                bool(values.isnan().any()),
                bool(values.isinf().any()),
            )
        values = values.masked_fill(values <= HIDING, -7).nan_to_num(11, 13)
        width = max(value.shape[-1] if value.shape else 1, 1)
        ways = list(layouts(value.shape, self._length)) if self._length > 1 else []
        for layout in ways or [Layout(values.numel() // width, 1, width)]:
            cube = values.reshape(layout)
            parts = [cube.norm(dim=2).norm(dim=0)]
            for seed in (0, 1):
                rows = (cube * self._weight(layout.after, seed, cube)).sum(2)
                parts.append((rows * self._weight(layout.before, seed + 2, cube)[:, None]).sum(0))
            value.digests[layout] = torch.stack(parts)

    def _weight(self, count: int, seed: int, like: torch.Tensor) -> torch.Tensor:
        """Between 0.5 and 1.5 in size, so that no element goes unseen."""
        key = count, seed, like.device
        if key not in self._weights:
            drawn = torch.rand(count, generator=torch.Generator().manual_seed(seed), device="cpu")
            centred = drawn.float() * 2 - 1
            self._weights[key] = (centred + centred.sign() / 2).to(like.device)
        return self._weights[key]

    def _is_mask(self, tensor: torch.Tensor) -> bool:
        """Whether it hides different keys from different queries."""
        if tensor.shape[-2:] != (self._length,) * 2 or tensor.is_complex():
            return False
        hidden = tensor == 0
        if not (hidden | (tensor == 1)).all():
            hidden = tensor <= HIDING
        return bool((hidden != hidden[..., :1, :]).any())


def _flat(args: Args, kwargs: Kwargs) -> list[object]:
    """With the parts of a subscript such as `x[0, ids]`."""
    values = (*args, *kwargs.values())
    return [part for one in values for part in (one if type(one) is tuple else (one,))]


def _is_plain(tensor: torch.Tensor) -> bool:
    return not internals.is_lazy(tensor) and internals.is_dense(tensor) and not tensor.is_quantized


def whole_layouts(shape: tuple[int, ...], length: int) -> list[Layout]:
    """Those in which one axis, or a run of axes, has the length."""
    starts = dict.fromkeys(math.prod(shape[:axis]) for axis in range(len(shape) + 1))
    pairs = itertools.combinations(starts, 2) if all(shape) else ()
    return [Layout(a, length, math.prod(shape) // b) for a, b in pairs if b == a * length]


def layouts(shape: tuple[int, ...], length: int) -> Iterator[Layout]:
    """Also those in which it has been merged with another axis, unless it clearly has its own."""
    whole = whole_layouts(shape, length)
    yield from whole
    if not all(shape) or any(layout.after > 1 for layout in whole):
        return
    for axis, size in enumerate(shape):
        if size > length and size % length == 0 and (axis < len(shape) - 1 or len(shape) == 1):
            before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            yield Layout(before, length, after * size // length)
            yield Layout(before * size // length, length, after)
