"""`update_code`: gives existing functions, classes and models new code, without building them again."""

from __future__ import annotations

import ast
import gc
import importlib.util
import inspect
import linecache
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from .code import definitions, syntax
from .code.definitions import CodeTable, Header
from .patches import loaded

T = TypeVar("T")
_Function = types.FunctionType
_INNER = ("__wrapped__", "func")
"""Where a decorator, or one of `functools`' objects, keeps the function that it was given."""


def update_code(new: T, replacing: object = None) -> T:
    """Give the objects that exist now the code of a new definition, or of an edited file.

    Use it as the outermost decorator of a class or function that you define again, or call it
    with a module whose file you have edited. Models keep their weights, optimizers keep their
    state, and hooks stay registered. No `__init__` runs. What cannot be swapped gets a warning.

    A definition replaces the one that its name is bound to. Pass `replacing` for another, such as
    the earlier class of the same name that a model was built from.
    """
    if isinstance(new, types.ModuleType):
        if not getattr(new, "__file__", None):
            raise ValueError(f"the module {new.__name__} was not loaded from a file")
        update = _Update(vars(new))
        update.from_file(new)
    elif hasattr(new, "__name__") and (isinstance(new, type) or any(_functions_of(new))):
        update = _Update(sys._getframe(1).f_globals)
        new = cast(T, update.from_definition(new, replacing))
    else:
        raise TypeError(f"update_code takes a class, a function or a module, not {new!r:.80}")
    if update.has_changed:
        forget_compiled_code()
    for problem in update.problems:
        warnings.warn(f"update_code: {problem}", stacklevel=2)
    return new


def source_of_file(path: str) -> tuple[str, types.CodeType]:
    """A file's text and code as they are now. A trial patches this, to try an edit that is not saved."""
    linecache.checkcache(path)
    text = importlib.util.decode_source(Path(path).read_bytes())
    return text, syntax.compiled(text, path)


def live_functions() -> list[_Function]:
    """All the functions that exist. A trial patches this, since it has frozen the older ones."""
    return [value for value in gc.get_objects() if type(value) is _Function]


def assign(owner: object, name: str, value: object) -> None:
    """Every change goes through here, so that a trial can undo it."""
    setattr(owner, name, value)


def forget_compiled_code() -> None:
    """Dynamo does not notice new code in a submodule. A trial runs eagerly, and skips this."""
    if dynamo := loaded("torch._dynamo"):
        dynamo.reset()


class _Update:
    """One call of `update_code`."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables
        self.problems: dict[str, None] = {}
        self.has_changed = False
        self._settled: set[_Function] = set()
        """The functions whose header has been dealt with."""

    def from_definition(self, new: Any, replacing: object) -> object:
        """Returns what the name is to be bound to."""
        old = self.variables.get(new.__name__) if replacing is None else replacing
        if old is new or isinstance(old, type) != isinstance(new, type) or not callable(old):
            self.problems[f"there is no earlier `{new.__name__}` to update"] = None
            return new
        news = list(_own_functions(new))
        table = CodeTable.of_functions(news)
        own = list(_own_functions(old))
        texts = {_text_of(function) for function in own}
        live = [f for f in self._live(own) if f in own or _text_of(f) in texts]
        live = [f for f in live if definitions.key_of(f) in table]
        known = CodeTable.of_functions(own)
        # A method that a later patch has wrapped is no longer in its class.
        before = CodeTable.of_functions(
            [*own, *(f for f in live if definitions.key_of(f) not in known)]
        )
        if isinstance(old, type):
            for name, member in vars(new).items():
                self._update_member(old, name, member, replacing is None)
        elif self._needs_rebinding(old, new):
            old = new
        edited = (f for f in live if f.__code__ in before.get(definitions.key_of(f), ()))
        self._swap([f for f in edited if f not in news], before, table, moves_lines=False)
        return old if replacing is None else new

    def from_file(self, module: types.ModuleType) -> None:
        path = str(module.__file__)
        earlier = "".join(linecache.getlines(path))
        text, code = source_of_file(path)
        known = (f for value in list(vars(module).values()) for f in _functions_of(value))
        live = [f for f in self._live(known) if f.__code__.co_filename == path]
        before = CodeTable.of_text(earlier)
        if not all(f.__code__ in before.get(definitions.key_of(f), ()) for f in live):
            before, earlier = CodeTable.of_functions(live, nested=False), ""
        table, tree = CodeTable.of_file(code), syntax.parse(text)
        if earlier and not definitions.differ_only_in_functions(syntax.parse(earlier), tree):
            self.problems[f"the changes outside the functions of {path} need a new import"] = None
        for statement in tree.body:
            is_import = isinstance(statement, (ast.Import, ast.ImportFrom))
            is_new = not syntax.bound_by(statement) - {"*"} <= vars(module).keys()
            if is_new and (is_import or isinstance(statement, syntax.DEFINITIONS)):
                for name, value in self._run(statement, path).items():
                    assign(module, name, value)
        for classes, node in definitions.functions_in(tree):
            self._update_header(module, classes, node, table, earlier)
        self._swap(live, before, table, moves_lines=True)

    def _update_header(
        self,
        module: types.ModuleType,
        classes: tuple[str, ...],
        node: definitions.Definition,
        table: CodeTable,
        earlier: str,
    ) -> None:
        """Run a file's `def` again if it is new, or if its parameters or decorators have changed."""
        owner: Any = module
        for name in classes:
            owner = vars(owner).get(name, object)
        codes = table.get((*classes, node.name), [])
        if len(codes) != 1 or (classes and owner.__module__ != module.__name__):
            return
        header, current = Header.of(node), _defined_as(owner, node.name)
        if current is not None:
            then = Header.in_text(earlier, current.__code__) or header.as_seen_in(current)
            if then == header and current.__code__.co_freevars == codes[0].co_freevars:
                return
        elif node.name in vars(owner):
            return
        statement = definitions.inside_classes(classes[-1:], node)
        (member,) = self._run(statement, str(module.__file__)).values()
        member = vars(member)[node.name] if classes else member
        self._update_member(owner, node.name, member, True, (then, header) if current else None)

    def _run(self, statement: ast.stmt, path: str) -> dict[str, Any]:
        """The names that a statement binds."""
        bound: dict[str, Any] = {}
        exec(syntax.compiled(ast.Module([statement], []), path), self.variables, bound)
        return bound

    def _live(self, known: Iterable[_Function]) -> list[_Function]:
        return [f for f in {*known, *live_functions()} if f.__globals__ is self.variables]

    def _update_member(
        self,
        owner: Any,
        name: str,
        member: object,
        may_take: bool,
        headers: tuple[Header, Header] | None = None,
    ) -> None:
        """Without `may_take`, the member stays in use in its own class, and cannot be moved."""
        if name in vars(owner):
            is_patched = _defined_as(owner, name) is None
            if is_patched or not self._needs_rebinding(vars(owner)[name], member, headers):
                return
        elif name.startswith("__") and not any(_functions_of(member)):
            return
        for function in _functions_of(member):
            free = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            if "__class__" in free and not may_take:
                self.problems[f"`{function.__qualname__}` needs its own class"] = None
                return
            if "__class__" in free:
                free["__class__"].cell_contents = owner
        assign(owner, name, member)
        self.has_changed = True

    def _needs_rebinding(
        self, old: object, new: object, headers: tuple[Header, Header] | None = None
    ) -> bool:
        """Give a function its edited defaults. Returns whether `new` must take its place."""
        current, fresh = (next(_own_functions(one), None) for one in (old, new))
        if current is None or fresh is None:
            return False
        then, now = headers or (Header.of_function(current), Header.of_function(fresh))
        kept = definitions.defaults_of(current)
        if then and now:
            kept = {k: v for k, v in kept.items() if then.defaults.get(k) == now.defaults.get(k)}
        values = {k: kept.get(k, v) for k, v in definitions.defaults_of(fresh).items()}
        has_other_decorators = bool(then and now and then.decorators != now.decorators)
        is_replaced = (
            has_other_decorators or current.__code__.co_freevars != fresh.__code__.co_freevars
        )
        target = fresh if is_replaced else current
        named = inspect.getargs(fresh.__code__).args[fresh.__code__.co_argcount :]
        assign(target, "__defaults__", tuple(v for k, v in values.items() if k not in named))
        assign(target, "__kwdefaults__", {k: v for k, v in values.items() if k in named})
        self._settled.add(current)
        return is_replaced

    def _swap(
        self, functions: list[_Function], before: CodeTable, after: CodeTable, moves_lines: bool
    ) -> None:
        """With `moves_lines`, unedited functions get their new line numbers too."""
        for function in functions:
            old, key = function.__code__, definitions.key_of(function)
            new = definitions.counterpart(old, before.get(key, []), after.get(key, []))
            name = ".".join(key)
            if new is None and key[0].startswith("__autoreload"):
                continue  # IPython's own copy of a method
            if new is None:
                self.problems[f"`{name}` keeps its code, as no new definition is surely its"] = None
            elif definitions.does_the_same(old, new):
                if moves_lines:
                    assign(function, "__code__", new)
            elif new.co_freevars == old.co_freevars and (
                function in self._settled or inspect.getargs(new) == inspect.getargs(old)
            ):
                assign(function, "__code__", new)
                self.has_changed = True
            elif function not in self._settled:
                problem = f"an existing `{name}` keeps its code, as the new one takes other inputs"
                self.problems[problem] = None


def _text_of(function: _Function) -> str:
    """A cell that has run twice has two names in a terminal, but one text."""
    file = function.__code__.co_filename
    return "".join(linecache.getlines(file)) or file


def _defined_as(owner: object, name: str) -> _Function | None:
    """The function behind an attribute, unless a later patch has put another there."""
    key = (*definitions.key_of(owner), name) if isinstance(owner, type) else (name,)
    functions = _functions_of(vars(owner).get(name))
    return next((f for f in functions if definitions.key_of(f)[-len(key) :] == key), None)


def _own_functions(definition: object) -> Iterator[_Function]:
    """Those that a `class` or a `def` made, without the wrappers of decorators, or later patches."""
    if isinstance(definition, type):
        key = definitions.key_of(definition)
        return (f for f in _functions_of(definition) if definitions.key_of(f)[: len(key)] == key)
    return (f for f in _functions_of(definition) if "__wrapped__" not in vars(f))


def _functions_of(value: object) -> Iterator[_Function]:
    """The plain functions behind a function, a method, a property or the members of a class."""
    is_class = issubclass(type(value), type)
    members: list[Any] = list(vars(value).values()) if is_class else [value]
    for member in members:
        kind = type(member)
        if issubclass(kind, property):
            members += (member.fget, member.fset, member.fdel)
        elif issubclass(kind, type):
            is_inner = member.__qualname__.startswith(f"{cast(type, value).__qualname__}.")
            members += vars(member).values() if is_inner else ()
        elif issubclass(kind, (staticmethod, classmethod)):
            members.append(member.__func__)
        elif kind is _Function or kind.__module__ == "functools":
            if kind is _Function:
                yield member
            members += filter(None, map(getattr(member, "__dict__", {}).get, _INNER))
