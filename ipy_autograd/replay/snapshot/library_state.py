"""The global state of libraries, such as a pandas option: noted as their code first runs."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import types
from typing import Any

from ...patches import Function, package_of
from ...torchapi import internals
from .. import allowlist
from . import arrays, restoring
from .budget import MemoryBudget
from .python_objects import Snapshot, names_used
from .standins import call_tripwire
from .undo import UndoLog

_NOT_LIBRARIES = {"torch", "numpy", "__main__", "__mp_main__", *sys.stdlib_module_names}
_SWITCH_TYPES = (bool, int, str)


class LibraryState:
    """What each library function names is noted just before its first call."""

    def __init__(self, budget: MemoryBudget, snapshot: Snapshot, log: UndoLog) -> None:
        self.watchdog, self._budget = budget.watchdog, budget
        self.snapshot = snapshot
        self._log = log
        self._settings: dict[str, bool] = {}
        self.codes: dict[int, allowlist.Trust] = {}
        """By id, the code that has been judged, and noted if it is a library's."""
        self._start()

    def _start(self) -> None:
        self._undo = self._log.branch()
        self._data = self.snapshot.for_data(self._undo)
        self._classes: set[type] = set()
        self.codes.clear()
        # Copied now, because one package may set another's global before that one has run.
        self._globals: dict[str, list[tuple[dict[str, Any], dict[str, object]]]] = {}
        for name, module in list(sys.modules.items()):
            package = name.partition(".")[0]
            if package not in _NOT_LIBRARIES and issubclass(type(module), types.ModuleType):
                members = object.__getattribute__(module, "__dict__")
                self._globals.setdefault(package, []).append((members, dict(members)))

    def note(self, frame: types.FrameType, distrust: bool) -> None:
        """With `distrust`, the native functions that it names get tripwires unless they are listed."""
        code, scope = frame.f_code, frame.f_globals
        package = str(scope.get("__name__")).partition(".")[0]
        for members, before in self._globals.pop(package, ()):
            self._undo.add(f"the globals of `{package}`", restoring.put_globals, members, before)
        names = names_used(code)
        scopes = [scope]
        for members in scopes:
            for name in names & members.keys():
                value = members[name]
                if issubclass(type(value), types.ModuleType):
                    inner = object.__getattribute__(value, "__dict__")
                    is_library = str(inner.get("__name__")).partition(".")[0] not in _NOT_LIBRARIES
                    if is_library and not any(inner is known for known in scopes):
                        scopes.append(inner)
                elif distrust and (callee := _unseen_callable(value)):
                    members[name] = call_tripwire(self.watchdog, value, callee)
                    self._log.add(f"`{callee}`", members.__setitem__, name, value)
                elif issubclass(type(value), type):
                    self._note_class(value)
                elif not name.startswith("__"):
                    self._data.add(value, f"`{package}.{name}`")
        if code.co_argcount and code.co_varnames[0] in ("self", "cls"):
            first = frame.f_locals.get(code.co_varnames[0])
            self._note_class(first if issubclass(type(first), type) else type(first))  # type: ignore[arg-type]
        self._data.take()
        while self._data.arrays:
            arrays.save(self._data.arrays.pop(), self._budget, self._undo)

    def _note_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in self._classes or package_of(base) in _NOT_LIBRARIES:
                continue
            self._classes.add(base)
            for name, value in list(vars(base).items()):
                if not (name.startswith("__") or hasattr(type(value), "__get__")):
                    root = f"`{base.__name__}.{name}`"
                    self._undo.add(root, restoring.put_attribute, base, name, value)
                    self._data.add(value, root)

    def note_setting(self, setter: types.BuiltinFunctionType) -> bool:
        """Before one of torch's native switches is set. Returns whether it will be put back."""
        name, module = setter.__name__, sys.modules.get(setter.__module__ or "")
        if module is not None and name not in self._settings:
            self._settings[name] = internals.is_restored_elsewhere(name)
            getter = None if self._settings[name] else internals.getter_for(module, name)
            with contextlib.suppress(TypeError, RuntimeError):
                if getter and type(before := getter()) in _SWITCH_TYPES:
                    what = f"torch's `{name}`"
                    self._log.add(what, restoring.put_setting, getter, setter, before)
                    self._settings[name] = True
        return self._settings.get(name, True)

    def note_globals(self, frame: types.FrameType) -> None:
        """Before a function of torch or numpy sets a switch on its module or on one of its classes."""
        names = frame.f_code.co_names
        for name in frame.f_globals.keys() & names:
            value = frame.f_globals[name]
            if type(value) in _SWITCH_TYPES:
                self._log.add(f"`{name}`", frame.f_globals.__setitem__, name, value)
            elif issubclass(type(value), type):
                for attribute in vars(value).keys() & names:
                    if type(before := vars(value)[attribute]) in _SWITCH_TYPES:
                        what = f"`{name}.{attribute}`"
                        self._log.add(what, restoring.put_attribute, value, attribute, before)

    def import_(self, load: Function, name: str, *args: object) -> object:
        """An import stays, so what it registers must stay too: it starts from the real state."""
        package = name.partition(".")[0]
        if package in _NOT_LIBRARIES or not is_installed(package):
            return load(name, *args)
        self._undo.run()
        try:
            return load(name, *args)
        finally:
            self._start()

    def release(self) -> None:
        self._globals.clear()


def is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _unseen_callable(value: object) -> allowlist.Callee | None:
    if type(value) is types.BuiltinFunctionType or not callable(value):
        return None
    callee = allowlist.unknown_callable(value)
    return None if callee is None or callee.package in sys.stdlib_module_names else callee
