"""Keeps the conditions of a probe's passes equal, so that only a change of the inputs can show."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..code.syntax import name_set
from ..patches import Function, Patches
from ..torchapi import internals, patch_points
from ..torchapi.calls import Args, Kwargs, tensors_in
from . import bounds
from .inputs import HIDING

_DROPOUTS = name_set("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
_DRAWS = name_set("""
    rand randn randint randperm rand_like randn_like randint_like normal normal_ uniform_ bernoulli
    bernoulli_ exponential_ random_ multinomial gumbel_softmax rrelu""")
_REJECTING = name_set("poisson binomial standard_gamma sample_dirichlet")
_CHOICES = name_set("topk argmax argmin sort argsort nonzero multinomial")
_RECURRENCES = name_set("lstm gru rnn_tanh rnn_relu")
_COARSEST = torch.finfo(torch.bfloat16).eps
_Moments = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Conduct:
    """What a pass did, besides giving its outputs."""

    eps: float = 0.0
    """The spacing of the coarsest floats that it computed with."""
    draws: list[torch.Size] = field(default_factory=list)
    """The shapes of the random tensors that it drew."""
    draws_unevenly: bool = False
    """It has a sampler whose use of the generator depends on the values."""
    chooses: bool = False
    """It ranks values, as a router does, so a rounding error can have a large effect."""
    blank_rows: list[torch.Tensor] = field(default_factory=list)
    """By sample and position, the queries of an attention from which every key is hidden."""
    statistics: list[tuple[object, _Moments]] = field(default_factory=list)
    """For each call of a batch norm in training mode, its owner, and the variance and the mean."""


class Conditions(TorchFunctionMode):
    """Dropout is off, because a router would hand its mask to other tokens. Batch norm keeps the
    statistics of the first pass."""

    def __init__(self, first: Conduct | None, for_backward: bool) -> None:
        """A pass `for_backward` keeps its dropout, which a checkpoint would recompute."""
        super().__init__()
        self.conduct = Conduct()
        self._first, self._for_backward = first, for_backward

    def install(self, patches: Patches) -> None:
        apply = vars(torch.autograd.Function)["apply"]

        def unwrapped(function: Any, *args: Any, **kwargs: object) -> object:
            if function is internals.REENTRANT_CHECKPOINT:  # it hides its graph
                return args[0](*args[2:])
            return apply.__get__(None, function)(*args, **kwargs)

        patches.set(*patch_points.CUSTOM_FORWARD, classmethod(unwrapped))
        patches.wrap(*patch_points.BATCH_NORM, self._batch_norm, lambda: True)

    def _batch_norm(self, original: Function, *args: Any) -> object:
        values, weight, bias, running, _, is_training, *rest = args
        if not is_training:
            return original(*args)
        owner = running if weight is None else weight
        moments = None if self._for_backward else self._held(owner)
        if moments is None or moments[0].shape != values.shape[1:2]:
            exact = values.detach().to(values.dtype if owner is None else owner.dtype)
            moments = torch.var_mean(exact, [0, *range(2, values.dim())], correction=0)
        self.conduct.statistics.append((owner, moments))
        return original(values, weight, bias, moments[1], moments[0], False, *rest)

    def _held(self, owner: object) -> _Moments | None:
        """By the layer's own count of calls. A layer that the call builds is known by its turn."""
        first, mine = self._first.statistics if self._first else [], self.conduct.statistics
        if any(one is owner for one, _ in first):
            first, mine = ([pair for pair in pairs if pair[0] is owner] for pairs in (first, mine))
        return first[len(mine)][1] if len(mine) < len(first) else None

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__" or internals.in_transform():
            return func(*args, **kwargs)
        if name in _DROPOUTS and not self._for_backward and kwargs.get("p") != 1:
            kwargs = {**kwargs, "training": False} if "training" in kwargs else kwargs
        if self._first is not None:
            with internals.unobserved():
                bounds.check(name, args, kwargs)
        if name in _RECURRENCES and self._for_backward:
            result = _without_cudnn(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        with internals.unobserved():
            self._note(name, args, kwargs, tensors_in((result,)))
        return result

    def _note(self, name: str, args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> None:
        conduct = self.conduct
        if name in _DRAWS:
            conduct.draws += [one.shape for one in outputs]
        if self._first is not None:
            return
        conduct.draws_unevenly |= name.lstrip("_") in _REJECTING
        conduct.chooses |= name in _CHOICES
        for output in outputs:
            if output.is_floating_point():
                dtype = torch.half if _may_use_tf32(name, output) else output.dtype
                conduct.eps = max(conduct.eps, min(torch.finfo(dtype).eps, _COARSEST))
        if (blank := _blank_rows(name, args, kwargs)) is not None:
            conduct.blank_rows.append(blank)


def _blank_rows(name: str, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    scores = args[0] if name == "softmax" and args else None
    if name == "scaled_dot_product_attention":
        scores = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    if not (internals.is_tensor(scores) and internals.is_dense(scores) and scores.numel()):
        return None
    if scores.dim() < 3 or not scores.is_floating_point():
        return None
    blank = scores.detach().amax(-1) <= HIDING
    return blank.reshape(len(blank), -1, blank.shape[-1]).all(1).cpu() if blank.any() else None


def _may_use_tf32(name: str, output: torch.Tensor) -> bool:
    """That format has the ten bits of float16."""
    if not (output.is_cuda and output.dtype is torch.float):
        return False
    if name.startswith("conv") or name in _RECURRENCES:
        return True
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"


def _without_cudnn(func: Function, args: Args, kwargs: Kwargs) -> object:
    """Its recurrent layers have no backward in eval mode."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return func(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = was_enabled
