"""What a failed `gradcheck` was given."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...torchapi import graphs, internals
from ...torchapi.calls import tensors_in
from ...torchapi.internals import Node


class Gradcheck(NamedTuple):
    """The graph of the checked function."""

    is_precise: bool
    functions: list[Node]
    """The nodes of custom Functions. With imprecise inputs, none is suspected."""
    other_ops: int


def of(frames: Iterable[types.FrameType]) -> Gradcheck:
    inputs, outputs = (tensors_in([part]) for part in internals.gradchecked(frames))
    checked = [tensor for tensor in inputs if tensor.requires_grad]
    is_precise = all(tensor.dtype in (torch.float64, torch.complex128) for tensor in checked)
    before = set(map(internals.grad_fn, checked))
    nodes = graphs.walk(map(internals.grad_fn, outputs), enters=lambda node: node not in before)
    ops = [node for node in nodes if internals.leaf_of(node) is None]
    functions = [node for node in ops if internals.custom_function(node)]
    return Gradcheck(is_precise, functions if is_precise else [], len(ops) - len(functions))
