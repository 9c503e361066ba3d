"""`update_code`: gives existing functions, classes and models new code, without building them again."""

from __future__ import annotations

import collections
import gc
import importlib.util
import inspect
import linecache
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar, cast

from .code import syntax

T = TypeVar("T")
_Key = tuple[str, ...]
"""The names of the definitions around a function, followed by its own."""


def update_code(new: T) -> T:
    """Give the objects that exist now the code of a new definition, or of an edited file.

    Use it as the outermost decorator of a class or function that you define again, or call it
    with a module whose file you have edited. Models keep their weights, optimizers keep their
    state, and hooks stay registered. Only the bodies of functions change: no `__init__` runs, and
    of a file no top-level statement does.
    """
    if isinstance(new, types.ModuleType):
        if not getattr(new, "__file__", None):
            raise ValueError(f"the module {new.__name__} was not loaded from a file")
        codes = _nested(code_of_file(str(new.__file__)), ())
        _swap(vars(new), codes, list(vars(new).values()))
        return new
    name = getattr(new, "__name__", None)
    functions = list(_functions_of(new))
    if not (name and (functions or isinstance(new, type))):
        raise TypeError(f"update_code takes a class, a function or a module, not {new!r:.80}")
    variables = sys._getframe(1).f_globals
    old, codes = variables.get(name), collections.defaultdict(list)
    for function in functions:
        codes[_key_of(function)].append(function.__code__)
        for key, inner in _nested(function.__code__, _key_of(function)).items():
            codes[key] += inner
    _swap(variables, codes, [old])
    if not (isinstance(new, type) and isinstance(old, type)) or old is new:
        return new
    for function in functions:
        for free, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if free == "__class__":
                cell.cell_contents = old
    for attribute, member in vars(new).items():
        if any(_functions_of(member)) or attribute not in vars(old):
            assign(old, attribute, member)
    return cast(T, old)


def code_of_file(path: str) -> types.CodeType:
    """The code of a file as it is now. A trial patches this, to try an edit that is not saved."""
    linecache.checkcache(path)
    return syntax.compiled(importlib.util.decode_source(Path(path).read_bytes()), path)


def live_functions() -> list[types.FunctionType]:
    """All the functions that exist. A trial patches this, since it has frozen the older ones."""
    return [value for value in gc.get_objects() if type(value) is types.FunctionType]


def assign(owner: object, name: str, value: object) -> None:
    """Every change goes through here, so that a trial can undo it."""
    setattr(owner, name, value)


def _swap(
    variables: dict[str, object], codes: dict[_Key, list[types.CodeType]], definitions: list[object]
) -> None:
    known = (function for value in definitions for function in _functions_of(value))
    for function in {*known, *live_functions()}:
        if function.__globals__ is variables:
            old = function.__code__
            fitting = [code for code in codes.get(_key_of(function), ()) if _fits(code, old)]
            if fitting and old.co_name.isidentifier() or len(fitting) == 1:
                # A property's getter and setter, or the two sides of an `if`, share a name.
                nearest = min(
                    fitting, key=lambda code: abs(code.co_firstlineno - old.co_firstlineno)
                )
                assign(function, "__code__", nearest)


def _fits(new: types.CodeType, old: types.CodeType) -> bool:
    """A function keeps its closure and its defaults, so the new code must take the same ones."""
    return new.co_freevars == old.co_freevars and inspect.getargs(new) == inspect.getargs(old)


def _key_of(function: types.FunctionType) -> _Key:
    """By its code if Python keeps the name there, since `functools.wraps` renames a wrapper."""
    name = getattr(function.__code__, "co_qualname", function.__qualname__)
    return tuple(part for part in name.split(".") if part != "<locals>")


def _nested(code: types.CodeType, outer: _Key) -> dict[_Key, list[types.CodeType]]:
    found = collections.defaultdict(list)
    pending = [(code, outer)]
    for parent, key in pending:
        for inner in parent.co_consts:
            if isinstance(inner, types.CodeType):
                found[(*key, inner.co_name)].append(inner)
                pending.append((inner, (*key, inner.co_name)))
    return found


def _functions_of(value: object) -> Iterator[types.FunctionType]:
    """The plain functions behind a function, a method, a property or the members of a class."""
    members = list(vars(value).values()) if issubclass(type(value), type) else [value]
    for member in members:
        if isinstance(member, property):
            members += (member.fget, member.fset, member.fdel)
        elif isinstance(member, (staticmethod, classmethod)):
            members.append(member.__func__)
        elif type(member) is types.FunctionType:
            yield member
            members += [vars(member)["__wrapped__"]] if "__wrapped__" in vars(member) else []
