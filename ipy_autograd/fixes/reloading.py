"""The code that makes an edited file take effect in the running session."""

from __future__ import annotations

import ast
import functools
import sys
import types
from collections.abc import Iterable
from typing import TypeGuard

from ..code import syntax
from ..code.source import Unit, is_users_module, modules_from
from .live import Live


def changes_only_bodies(old: Unit, new: Unit) -> bool:
    """Whether an edit stays inside functions, so that swapping their code applies it."""
    return _outline(old) == _outline(new)


@functools.lru_cache(16)
def _outline(unit: Unit) -> list[str]:
    """All the code that runs when a file is imported."""
    found, pending = [], list(unit.tree.body if unit.tree else ())
    for node in pending:
        if isinstance(node, syntax.SCOPES):
            found += [node.name, *map(ast.dump, (node.args, *node.decorator_list))]
        elif isinstance(node, ast.ClassDef):
            found += [node.name, *map(ast.dump, (*node.bases, *node.decorator_list))]
            pending += node.body
        else:
            found.append(ast.dump(node))
    return found


def imported_modules(paths: Iterable[str], with_main: bool) -> list[types.ModuleType]:
    """In a notebook, `__main__` may claim the file of a script that `%run` has run."""
    return [
        m for path in paths for m in modules_from(path) if with_main or m.__name__ != "__main__"
    ]


def swapping_lines(live: Live, modules: list[types.ModuleType]) -> list[str]:
    """The lines that give the functions of some modules the code that their files now have."""
    lines = ["import ipy_autograd"]
    for module in modules:
        if (variable := live.name_for(module)) is None:
            lines += [] if "import sys" in lines else ["import sys"]
            variable = f"sys.modules[{module.__name__!r}]"
        lines.append(f"ipy_autograd.update_code({variable})")
    return lines


def reloading_lines(live: Live, modules: list[types.ModuleType]) -> tuple[list[str], set[str]]:
    """For an edit outside any function: the lines that import the modules again, and the variables
    that then hold new definitions."""
    lines, rebound = ["import importlib"], set()
    for module in _with_importers(modules):
        name = module.__name__
        variable = live.name_for(module)
        lines.append(f"importlib.reload({variable or f'importlib.import_module({name!r})'})")
        rebound |= {variable} if variable else set()
        for alias, value in live.namespace.items():
            if alias[0] != "_" and _comes_from(value, name) and value.__name__ in vars(module):
                renamed = "" if alias == value.__name__ else f" as {alias}"
                lines.append(f"from {name} import {value.__name__}{renamed}")
                rebound.add(alias)
    return lines, rebound


def _with_importers(modules: list[types.ModuleType]) -> list[types.ModuleType]:
    """The modules, followed by those of the user's that have taken a definition from them."""
    found = list(modules)
    users = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and name != "__main__" and is_users_module(module)
    ]
    for changed in found:
        for module in users:
            values = list(vars(module).values())
            if module not in found and any(_comes_from(v, changed.__name__) for v in values):
                found.append(module)
    return found


def _comes_from(value: object, module: str) -> TypeGuard[type | types.FunctionType]:
    return issubclass(type(value), (type, types.FunctionType)) and value.__module__ == module
