"""Tells which function of an edited text stands for which function of the text before."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import syntax

Definition = ast.FunctionDef | ast.AsyncFunctionDef
Key = tuple[str, ...]
"""The names of the definitions around a function, followed by its own."""
_SWAPPED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Import, ast.ImportFrom)
_TYPE_SCOPE = "<generic parameters of "
"""From Python 3.12, this scope lies around `def f[T]` and `class C[T]`."""


def key_of(definition: Any) -> Key:
    """By its code if Python keeps the name there, since `functools.wraps` renames a wrapper."""
    code = definition.__code__ if type(definition) is types.FunctionType else None
    name = getattr(code, "co_qualname", definition.__qualname__)
    return tuple(part for part in name.split(".") if part != "<locals>")


class CodeTable(dict[Key, list[types.CodeType]]):
    """Code objects, with those of one name in the order of their source."""

    @classmethod
    def of_functions(
        cls, functions: Iterable[types.FunctionType], nested: bool = True
    ) -> CodeTable:
        table = cls()
        for function in sorted(functions, key=lambda one: one.__code__.co_firstlineno):
            if function.__code__ not in table.setdefault(key := key_of(function), []):
                table[key].append(function.__code__)
                if nested:
                    table._add_inner(function.__code__, key)
        return table

    @classmethod
    def of_file(cls, code: types.CodeType) -> CodeTable:
        table = cls()
        table._add_inner(code, ())
        return table

    @classmethod
    def of_text(cls, text: str) -> CodeTable:
        tree = _parsed(text)
        return cls.of_file(syntax.compiled(tree)) if tree else cls()

    def _add_inner(self, code: types.CodeType, outer: Key) -> None:
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                key = outer if inner.co_name.startswith(_TYPE_SCOPE) else (*outer, inner.co_name)
                if key != outer:
                    self.setdefault(key, []).append(inner)
                self._add_inner(inner, key)


def counterpart(
    code: types.CodeType, before: Sequence[types.CodeType], after: Sequence[types.CodeType]
) -> types.CodeType | None:
    """Of the new definitions of a name, the one that stands for `code`, if that is certain."""
    if len(before) == len(after) and code in before:
        return after[before.index(code)]
    unedited = next((new for new in after if does_the_same(code, new)), None)
    return unedited or (after[0] if len(after) == 1 and code.co_name.isidentifier() else None)


def does_the_same(one: types.CodeType, other: types.CodeType) -> bool:
    """Whether two code objects differ at most in where their source lies."""
    return _without_place(one) == _without_place(other)


def _without_place(code: Any) -> object:
    if not isinstance(code, types.CodeType):
        return repr(code)
    names = code.co_names, code.co_varnames, code.co_freevars, inspect.getargs(code)
    return code.co_code, names, tuple(map(_without_place, code.co_consts))


def defaults_of(function: types.FunctionType) -> dict[str, object]:
    """By parameter, in the order of the signature."""
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[: code.co_argcount][max(code.co_argcount - len(values), 0) :]
    return dict(zip(names, values, strict=False)) | (function.__kwdefaults__ or {})


class Header(NamedTuple):
    """What a `def` evaluates when it runs, as code."""

    parameters: tuple[str, ...]
    defaults: Mapping[str, str]
    decorators: tuple[str, ...]

    @classmethod
    def of(cls, node: Definition) -> Header:
        given = node.args
        positional = [*given.posonlyargs, *given.args]
        pairs = [
            *zip(reversed(positional), reversed(given.defaults), strict=False),
            *zip(given.kwonlyargs, given.kw_defaults, strict=True),
        ]
        decorators = map(ast.unparse, node.decorator_list)
        return cls(
            tuple(one.arg for one in (*positional, *given.kwonlyargs)),
            {one.arg: ast.unparse(value) for one, value in pairs if value},
            tuple(one for one in decorators if not one.endswith("update_code")),
        )

    @classmethod
    def in_text(cls, text: str, code: types.CodeType) -> Header | None:
        node = _definitions_in(text).get((code.co_name, code.co_firstlineno))
        return cls.of(node) if node else None

    @classmethod
    def of_function(cls, function: types.FunctionType) -> Header | None:
        code = function.__code__
        return cls.in_text("".join(linecache.getlines(code.co_filename)), code)

    def as_seen_in(self, function: types.FunctionType) -> Header:
        """For a function whose text is gone: this header, but for what the function contradicts."""
        values, defaults = defaults_of(function), {}
        for name in values.keys() & self.defaults.keys():
            try:
                is_same = repr(ast.literal_eval(self.defaults[name])) == repr(values[name])
            except ValueError:
                is_same = True
            defaults[name] = self.defaults[name] if is_same else ""
        return Header(tuple(inspect.getargs(function.__code__).args), defaults, self.decorators)


@functools.lru_cache(4)
def _parsed(text: str) -> ast.Module | None:
    try:
        return syntax.parse(text)
    except SyntaxError:
        return None


@functools.lru_cache(4)
def _definitions_in(text: str) -> dict[tuple[str, int], Definition]:
    nodes = ast.walk(_parsed(text) or ast.Pass())
    return {(n.name, syntax.first_line(n)): n for n in nodes if isinstance(n, Definition)}


def functions_in(node: ast.AST, classes: Key = ()) -> Iterator[tuple[Key, Definition]]:
    """The functions and methods that running a text defines, with the classes around each."""
    for statement in (statement for block in syntax.blocks(node) for statement in block):
        if isinstance(statement, Definition):
            yield classes, statement
        else:
            is_class = isinstance(statement, ast.ClassDef)
            inner = (*classes, getattr(statement, "name", "")) if is_class else classes
            yield from functions_in(statement, inner)


def inside_classes(classes: Key, *methods: ast.stmt) -> ast.stmt:
    """Methods in bare classes of the right names, so that `super()` and private names compile."""
    for name in reversed(classes):
        holder: Any = syntax.parsed_at(f"class {name}: pass", methods[0])
        holder.body, methods = list(methods), (holder,)
    return methods[0]


def differ_only_in_functions(old: ast.Module | None, new: ast.Module | None) -> bool:
    """Whether two texts differ in no more than their functions, imports and new classes."""
    if old is None or new is None:
        return False
    names = syntax.bound_by(old)
    added = (s for s in new.body if isinstance(s, ast.ClassDef) and s.name not in names)
    return list(_outline(old, set())) == list(_outline(new, set(added)))


def _outline(node: ast.AST, skipped: set[ast.AST]) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        is_text = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
        if isinstance(child, ast.expr):
            yield ast.dump(child)
        elif not (is_text or child in skipped or isinstance(child, _SWAPPED)):
            yield from _outline(child, skipped)
