"""Shortens code to fit a node, and keeps the op that it runs last: `f(…).detach()`."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from ..code import syntax
from ..report import Frame

_BRACKET_OR_STRING = re.compile(r"""[][(){}]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_OPERATOR = re.compile(r"[^\s()]+")


class _Pair(NamedTuple):
    """Two brackets, and how many others are around them."""

    depth: int
    opening: int
    closing: int


def running_code(frame: Frame) -> str:
    """The code that a frame was running, as far as its line has it."""
    if (span := frame.span) is None:
        return frame.source.strip()
    is_target = frame.source[span[3] :].lstrip().startswith("= ")  # `x[i] = value`
    return frame.source[span[1] : None if is_target or span[2] != span[0] else span[3]].strip()


def has_more_lines(frame: Frame) -> bool:
    """Python starts the span of a method's call at its name, if the object is on an earlier line."""
    span = frame.span
    return span is not None and (span[0] != span[2] or frame.source[: span[1]].endswith("."))


def shortened(code: str, room: int = 32) -> str:
    """Empties brackets, from the innermost outwards, and then drops the ends. The op stays."""
    if len(code) <= room:
        return code
    start, end = _op_in(code)
    pairs, emptied = _pairs(code), list[_Pair]()
    own = next((pair for pair in pairs if pair.opening == end), None)  # the op's own arguments
    spare = (p for p in pairs if p is not own and not p.opening < start <= p.closing)
    length, saved = len(code), dict[int, int]()
    for pair in sorted(spare, key=lambda p: (-p.depth, p.opening - p.closing)):
        if length > room and pair.closing - pair.opening > 2:
            inner = [one for one in emptied if pair.opening < one.opening < pair.closing]
            saved[pair.opening] = pair.closing - pair.opening - 2
            length -= saved[pair.opening] - sum(saved[one.opening] for one in inner)
            emptied = [*(one for one in emptied if one not in inner), pair]
    head, tail = _without(code, emptied, 0, start), _without(code, emptied, end, len(code))
    left = max(room - (end - start), 2)
    tail = _start_of(tail, max(left // 2, left - len(head)))
    return _end_of(head, left - len(tail)) + code[start:end] + tail


def _op_in(code: str) -> tuple[int, int]:
    """Where the name or the operator is. The span is empty for an index, or if that is not known."""
    try:
        (node,) = syntax.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return 0, 0

    def column(offset: int | None) -> int:
        return len(code.encode()[:offset].decode())

    def between(left: ast.expr, right: ast.expr) -> tuple[int, int]:
        found = _OPERATOR.search(code, column(left.end_col_offset), column(right.col_offset))
        return found.span() if found else (0, 0)

    if isinstance(node, ast.AugAssign):
        return between(node.target, node.value)
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
        return between(node.targets[-1], node.value)
    is_setter = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute)
    value = (
        node.targets[0]
        if isinstance(node, ast.Assign) and is_setter
        else getattr(node, "value", None)
    )
    value = (
        value.func
        if isinstance(value, ast.Call) and not isinstance(value.func, ast.Subscript)
        else value
    )
    match value:
        case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right, *_]):
            return between(left, right)
        case ast.Attribute():
            end = column(value.end_col_offset)
            return code.rindex(".", 0, end), end
        case ast.Name():
            return column(value.col_offset), column(value.end_col_offset)
        case ast.Subscript() | ast.Call():
            end = column(value.end_col_offset)
            opening = next((pair.opening for pair in _pairs(code) if pair.closing == end - 1), 0)
            return opening, opening
    return 0, 0


def _pairs(code: str) -> list[_Pair]:
    found, openings = [], []
    for token in _BRACKET_OR_STRING.finditer(code):
        if token[0] in "([{":
            openings.append(token.start())
        elif token[0] in ")]}" and openings:
            found.append(_Pair(len(openings) - 1, openings.pop(), token.start()))
    return found


def _without(code: str, emptied: list[_Pair], start: int, end: int) -> str:
    """A stretch of the code, with an ellipsis between each of these brackets."""
    parts = []
    for pair in sorted(emptied, key=lambda pair: pair.opening):
        if start <= pair.opening < end:
            parts.append(code[start : pair.opening + 1] + "…")
            start = pair.closing
    return "".join(parts) + code[start:end]


def _start_of(text: str, room: int) -> str:
    """It ends between two words, and closes the bracket that it starts with."""
    if len(text) <= room:
        return text
    closing = text[-1] if text[0] + text[-1] in ("()", "[]") and room > 2 else ""
    kept = text[: room - len(closing)]
    return (re.sub(r"[\w.…]*.$", "", kept) or kept[:-1]).removesuffix("…") + "…" + closing


def _end_of(text: str, room: int) -> str:
    """It starts between two words."""
    if len(text) <= room:
        return text
    kept = text[-max(room, 1) :]
    return "…" + (re.sub(r"^.\w*[…)\]]*\.?", "", kept) or kept[1:]).removeprefix("…")
