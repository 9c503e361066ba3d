"""What would fit, from the figures of a step that is too large."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import torch

from ...memory.by_module import BEFORE_WEIGHTS
from ...memory.census import Census, Share
from ...objects import attributes, parameters_of, split_path, tensors_near
from ...record.context import RunContext
from ...render.words import size_text
from ...torchapi import internals

_WORTH_SAYING = 0.05
"""The least share of the attributed memory that gets a sentence."""


def sentences(context: RunContext, census: Census, step: Share | None) -> Iterator[str]:
    least = _WORTH_SAYING * census.named_size
    if step is not None and step.size >= least:
        yield _batch(context, step)
        yield _checkpointing(step, least)
    for name in census.reach.optimizers:
        weights = [
            p for p in parameters_of(name.value) if p.requires_grad and p.device == census.device
        ]
        missing = sum(weight.nbytes for weight in weights if weight.grad is None)
        state = _first_state(name.value, census.device)
        shown = f"the {type(name.value).__name__}" if "._" in name.path else f"`{name.path}`"
        if missing >= least and not context.in_backward and step is not None:
            yield f"The backward pass will add up to {size_text(missing)} of gradients for {shown}."
        if state >= least:
            yield f"At its first step, {shown} adds {size_text(state)} of state."


def _batch(context: RunContext, step: Share) -> str:
    calls = [frame for frame in context.frames if frame.f_code is internals.MODULE_CALL]
    given = [calls[0].f_locals.get(name) for name in ("args", "kwargs")] if calls else []
    inputs = [one for value in given for one in tensors_near(value, 3) if one.dim()]
    if not inputs:
        return ""
    batch = len(inputs[0])
    if batch == 1:
        return "The batch has one sample already."
    grows = sum(item.size for item in step.items if _follows_batch(item.tensor, batch))
    so_far = "" if context.in_backward else " so far"
    return (
        f"Of the activations{so_far}, {size_text(grows)} grow with the batch of {batch:,}, which is "
        f"{size_text(grows / batch)} for each sample."
    ) * bool(grows)


def _follows_batch(tensor: torch.Tensor, batch: int) -> bool:
    """Not a weight's copy in another dtype, whose first axis may be a multiple too."""
    if tensor.is_nested or not tensor.dim() or len(tensor) % batch:
        return False
    node = internals.grad_fn(tensor)
    while node is not None and node.name() in ("TBackward0", "ToCopyBackward0"):
        node = node.next_functions[0][0]
    return node is None or not isinstance(internals.leaf_of(node), torch.nn.Parameter)


def _checkpointing(step: Share, least: float) -> str:
    """A checkpoint keeps a block's input, which is taken to be the first tensor that it saved."""
    sizes, inputs = step.parts(), dict(reversed([(item.part, item.size) for item in step.items]))
    lists = collections.defaultdict(list)
    for block in sizes:
        if block.endswith("]") and block != BEFORE_WEIGHTS:
            lists[split_path(block)[0]].append(block)
    for name, blocks in sorted(
        lists.items(), key=lambda pair: -sum(map(sizes.__getitem__, pair[1]))
    )[:1]:
        largest = max(blocks, key=sizes.__getitem__)
        saving = sum(sizes[block] - inputs[block] for block in blocks if block != largest)
        if saving >= least:
            return (
                f"`{largest}` is the largest block, with {size_text(sizes[largest])}. Checkpointing it "
                f"would save about {size_text(sizes[largest] - inputs[largest])} until its turn in "
                f"backward, and checkpointing the {len(blocks):,} blocks of `{name}` that have run "
                f"about {size_text(saving)}."
            )
    return ""


def _first_state(optimizer: torch.optim.Optimizer, device: torch.device) -> int:
    """For one of torch's common optimizers that has not stepped, the bytes of its state."""
    own, size = attributes(optimizer), 0
    for group in (
        own.get("param_groups", ()) if type(optimizer).__module__.startswith("torch.") else ()
    ):
        momentum = bool(group.get("momentum"))
        copies = {
            "SGD": momentum,
            "RMSprop": 1 + momentum + bool(group.get("centered")),
            **dict.fromkeys(
                ("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta"),
                2 + bool(group.get("amsgrad")),
            ),
        }.get(type(optimizer).__name__, 0)
        fresh = (p for p in group["params"] if p.requires_grad and not own["state"].get(p))
        size += copies * sum(weight.nbytes for weight in fresh if weight.device == device)
    return size
