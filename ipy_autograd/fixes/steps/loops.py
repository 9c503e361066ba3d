"""The iterations that a loop had not yet begun when the run failed."""

from __future__ import annotations

import ast
import builtins
import copy
import itertools
import math
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...code import syntax
from ...code.index import effects_of
from ...libraries import tqdm
from ...objects import look_up
from ...torchapi import internals

_UNKNOWN = object()
_LISTS = (list, tuple, range)


@dataclass(frozen=True)
class Remainder:
    """What is left of a `for` loop."""

    iterable: str | None
    """Code for the items that are left; None if the loop's place is not known."""
    walks_again: bool = False
    """The code takes the iterable from its start, and skips the items that were used."""
    is_plain: bool = False
    """Taking the iterable again is known to run none of the user's code."""
    may_shuffle: bool = True


class LoopReader:
    """Reads a loop's place from its header and from the variables of its frame. It runs no code."""

    def __init__(
        self,
        loop: ast.For,
        done: Sequence[ast.stmt],
        variables: Mapping[str, object],
        has_run_on: bool,
    ):
        """`done` are the statements that the failed iteration had started. With `has_run_on`,
        iterators and progress bars no longer stand where they did."""
        self._loop, self._variables, self._has_run_on = loop, variables, has_run_on
        self._rebound = {name for statement in done for name in syntax.bound_by(statement)}
        body = [effects_of(statement) for statement in loop.body]
        self._changing = {name for effects in body for name in effects.binds}
        for node in (node for statement in loop.body for node in ast.walk(statement)):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                if type(self._value(node.func.value)) in (list, dict, set):
                    is_read = node.func.attr in ("get", "index", "count", "items", "keys", "values")
                    self._changing |= set() if is_read else {ast.unparse(node.func.value)}
            elif isinstance(node, (ast.Attribute, ast.Subscript)):
                self._changing |= {ast.unparse(node)} if isinstance(node.ctx, ast.Store) else set()

    def remainder(self) -> Remainder:
        whole, target = self._loop.iter, self._loop.target
        inner = self._without_bar(whole)
        if self._is_used_up_as_it_goes(inner):
            return Remainder(ast.unparse(whole))
        if (rest := self._counted_on(inner, target)) is not None:
            return Remainder(ast.unparse(syntax.replaced(whole, inner, rest)))
        index = self._index(whole, target)
        parts = [node for node in ast.walk(whole) if isinstance(node, (ast.Name, ast.Attribute))]
        if index is None or any(map(self._is_iterator, parts)) or not self._stays(inner):
            return Remainder(None)
        values = list(map(self._behind_bar, parts))
        loaders = [one for one in values if issubclass(type(one), torch.utils.data.DataLoader)]
        orders = [type(vars(loader).get("sampler")) for loader in loaders]
        return Remainder(
            f"itertools.islice({ast.unparse(whole)}, {index + 1}, None)",
            walks_again=True,
            is_plain=self._calls_only_builtins(whole),
            may_shuffle=set(orders) != {torch.utils.data.SequentialSampler},
        )

    def _value(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name) and node.id not in self._variables:
            return getattr(builtins, node.id, None)
        return look_up(node, self._variables)

    def _calls(self, node: ast.AST, *callees: object) -> list[ast.expr] | None:
        """The positional arguments, if the node is a plain call of one of these."""
        if not isinstance(node, ast.Call) or any(isinstance(a, ast.Starred) for a in node.args):
            return None
        callee = self._value(node.func)
        is_range = range in callees and tqdm.is_trange(callee)
        return node.args if is_range or any(callee is one for one in callees) else None

    def _without_bar(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.NamedExpr):
            return self._without_bar(node.value)
        if isinstance(node, ast.Call) and node.args and tqdm.makes_bar(self._value(node.func)):
            return self._without_bar(node.args[0])
        return node

    def _behind_bar(self, node: ast.AST) -> object:
        value = self._value(node)
        return vars(value).get("iterable") if tqdm.is_bar(value) else value

    def _is_iterator(self, node: ast.AST) -> bool:
        return hasattr(type(self._behind_bar(node)), "__next__")

    def _is_used_up_as_it_goes(self, node: ast.expr) -> bool:
        """Whether it is an iterator that a variable still holds, and that so has kept its place."""
        if parts := self._calls(node, zip):
            return all(self._is_used_up_as_it_goes(self._without_bar(part)) for part in parts)
        return self._is_iterator(node) and self._stays(node) and not self._has_run_on

    def _stays(self, node: ast.AST) -> bool:
        """Whether the loop's body leaves alone all that an expression reads."""
        parts = (
            n for n in ast.walk(node) if isinstance(n, (ast.Name, ast.Attribute, ast.Subscript))
        )
        return self._changing.isdisjoint(map(ast.unparse, parts))

    def _calls_only_builtins(self, node: ast.AST) -> bool:
        def is_plain(call: ast.Call) -> bool:
            callee = self._value(call.func)
            owner = self._value(call.func.value) if isinstance(call.func, ast.Attribute) else None
            is_method = internals.is_tensor(owner) or type(owner) in (dict, list)
            is_builtin = callee is getattr(builtins, syntax.callee(call), _UNKNOWN)
            is_bar = tqdm.makes_bar(callee) or tqdm.is_trange(callee)
            return is_method or is_bar or owner is math or (is_builtin and callee is not next)

        return all(is_plain(part) for part in ast.walk(node) if isinstance(part, ast.Call))

    def _count(self, target: ast.expr) -> int | None:
        changed = self._rebound if isinstance(target, ast.Name) else self._changing
        value = None if ast.unparse(target) in changed else self._value(target)
        return value if type(value) is int else None

    def _counted_on(self, node: ast.expr, target: ast.expr) -> ast.expr | None:
        """For a call that counts, the same call from the next count on."""
        if not isinstance(node, ast.Call):
            return None
        first = target.elts[0] if isinstance(target, (ast.Tuple, ast.List)) else target
        rest, count = copy.copy(node), self._count(first)
        if count is None:
            return None
        if given := self._calls(node, range):
            ends = given[1:] or given
        elif (given := self._calls(node, itertools.count)) is not None and not node.keywords:
            ends = given[1:]
        elif first is not target and (given := self._calls(node, enumerate)):
            rest.args, rest.keywords = [given[0], ast.Constant(count + 1)], []
            return rest if self._is_used_up_as_it_goes(self._without_bar(given[0])) else None
        else:
            return None
        is_range = self._calls(node, range) is not None
        stride = next(iter(ends[1:] if is_range else ends), ast.Constant(1))
        known = self._value(stride)
        following: ast.expr = ast.BinOp(ast.Constant(count), ast.Add(), stride)
        rest.args = [ast.Constant(count + known) if type(known) is int else following, *ends]
        return rest if all(self._stays(e) and self._calls_only_builtins(e) for e in ends) else None

    def _index(self, node: ast.expr, target: ast.expr) -> int | None:
        """How many items came before the one of the failed iteration."""
        bar = self._value(node.target if isinstance(node, ast.NamedExpr) else node)
        if (
            tqdm.is_bar(bar)
            and not self._has_run_on
            and (count := tqdm.finished_items(bar)) is not None
        ):
            return count
        node, parts = self._without_bar(node), getattr(target, "elts", [])
        if parts and (given := self._calls(node, enumerate)):
            start = [*given[1:], *(k.value for k in getattr(node, "keywords", ())), ast.Constant(0)]
            count, first = self._count(parts[0]), self._value(start[0])
            return count - first if count is not None and type(first) is int else None
        if given := self._calls(node, zip):
            indices = itertools.starmap(self._index, zip(given, parts, strict=False))
            return next((index for index in indices if index is not None), None)
        items = self._items(node)
        if type(items) is range:
            count = self._count(target)
            return items.index(count) if count is not None and count in items else None
        matches = [index for index, item in enumerate(items) if self._is_bound_to(target, item)]
        return matches[0] if len(matches) == 1 else None

    def _items(self, node: ast.expr) -> Sequence[object]:
        """The items of an iterable that is written out or held in a plain container; else none."""
        if isinstance(node, (ast.List, ast.Tuple)):
            parts = node.elts
            return [self._items(p) if hasattr(p, "elts") else self._value(p) for p in parts]
        if given := self._calls(node, range):
            bounds = list(map(self._value, given))
            return range(*bounds) if all(type(bound) is int for bound in bounds) else ()
        func = node.func if isinstance(node, ast.Call) else None
        if isinstance(func, ast.Attribute) and type(table := self._value(func.value)) is dict:
            view = getattr(table, func.attr, None) if func.attr in ("items", "values") else None
            return list(view()) if isinstance(view, types.BuiltinMethodType) else ()
        value = self._value(node)
        return list(value) if type(value) is dict else value if type(value) in _LISTS else ()

    def _is_bound_to(self, target: ast.expr, item: Any) -> bool:
        if isinstance(target, (ast.Tuple, ast.List)):
            is_alike = type(item) in _LISTS and len(item) == len(target.elts)
            return is_alike and all(map(self._is_bound_to, target.elts, item))
        if syntax.bound_by(target) & self._rebound:
            return True  # it tells nothing, and another part of the target may
        value = self._value(target)
        return value is item or (type(value) is type(item) in (str, int, float) and value == item)
