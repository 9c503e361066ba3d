"""The shape of an allocation that failed, which torch's message does not give."""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping
from typing import Any

import torch

from ...code.source import Role, role_of
from ...objects import look_up, variables_of
from ...record.context import RunContext
from ...torchapi import internals


def failed_shape(context: RunContext, requested: int) -> tuple[int, ...] | None:
    """The shape of the tensor that did not fit, from the failing expression on tensors without values."""
    node = context.syntax_at(context.failure)
    frames = (
        f for f in reversed(context.frames) if role_of(f.f_code.co_filename) is not Role.NOISE
    )
    if not isinstance(node, ast.expr) or (frame := next(frames, None)) is None:
        return None
    try:
        with torch.device("meta"), torch.no_grad(), internals.observed():
            result = _evaluated(node, variables_of(frame))
    except Exception:  # the expression needs values, or code of the user's
        return None
    if not internals.is_tensor(result) or abs(result.nbytes - requested) > requested / 50:
        return None
    return tuple(result.shape)


def _evaluated(node: ast.AST, variables: Mapping[str, object]) -> Any:
    """It calls only torch's native functions and the methods of tensors, and none that writes."""
    if (value := look_up(node, variables)) is not None:
        if internals.is_tensor(value):
            return torch.empty_like(value, device="meta")
        if (
            type(value) in (int, float, bool, torch.dtype)
            or value is torch
            or internals.is_native_op(value)
        ):
            return value
        raise TypeError
    if isinstance(node, ast.Constant):
        return node.value
    parts = {
        name: part for name, part in ast.iter_fields(node) if isinstance(part, (ast.expr, list))
    }
    if isinstance(node, ast.Call):
        function = _evaluated(node.func, variables)
        if not internals.is_native_op(function) or function.__name__.endswith("_"):
            raise TypeError
        keywords = {
            k.arg or "": _evaluated(k.value, variables) for k in node.keywords if k.arg != "device"
        }
        return function(*(_evaluated(one, variables) for one in node.args), **keywords)
    if isinstance(node, (ast.Tuple, ast.List)):
        return tuple(_evaluated(one, variables) for one in node.elts)
    if isinstance(node, ast.Slice):
        return slice(
            *(one and _evaluated(one, variables) for one in (node.lower, node.upper, node.step))
        )
    if not isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Attribute)):
        raise TypeError
    values = {name: _evaluated(part, variables) for name, part in parts.items()}  # type: ignore[arg-type]
    shell = copy.copy(node)
    vars(shell).update({name: ast.Name(name, ast.Load()) for name in values})
    return eval(compile(ast.fix_missing_locations(ast.Expression(shell)), "", "eval"), values)
