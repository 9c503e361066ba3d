"""A snapshot of the Python objects that some code can reach, restored in place.

Nothing is deep-copied. Each container's own contents are noted, so identities survive a rollback.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import gc
import sys
import threading
import types
import weakref
from collections.abc import Callable, MutableMapping
from typing import IO, Any

import numpy
import torch

from ...code.source import Role, is_ours, is_users, role_of
from ...libraries import huggingface
from ...patches import nothing, package_of
from ...torchapi import internals
from .. import allowlist
from ..usage import is_definition
from ..watchdog import Watchdog
from . import arrays, bulk, iterators, restoring
from .containers import PLAIN_CONTAINERS, Containers
from .standins import MAY_HAVE_EFFECTS, Sink, tripwire
from .strategies import WITH_FIELDS, SnapshotStrategy, is_file, saved_state, strategy_for
from .undo import UndoLog

Place = Callable[[object], None]
"""Puts a stand-in where an object was found."""
_PLAIN_VALUES = {str, bytes, int, float, bool, type(None)}
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec", "user_ns"}
_UNDONE_ELSEWHERE = {"modules", "environ", "stdout", "stderr", "stdin", "__builtins__"}
_FIELD_MODULES = ("pandas._libs.internals", "tokenizers", "decimal")
_NATIVE_BASES = (SnapshotStrategy.INERT, SnapshotStrategy.HOLDER, SnapshotStrategy.STATEFUL)
_DATA = (SnapshotStrategy.PYTHON, SnapshotStrategy.STATEFUL, SnapshotStrategy.ARRAY)
_MAX_OBJECTS = 250_000
"""An automatic replay saves at most this many objects, which takes a few seconds."""
_FEW_ITEMS = 2000
"""A container of up to this many items is saved at once if the replayed code names it."""


def names_used(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_used(constant)
    return names


def _is_users(owner: object) -> bool:
    if isinstance(owner, type) and allowlist.is_native(owner):
        return False
    module = owner if isinstance(owner, types.ModuleType) else sys.modules.get(owner.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return isinstance(file, str) and role_of(file) is Role.USER


def _is_plumbing(owner: object, value: object) -> bool:
    """A native function of the standard library, which needs no tripwire where it is defined."""
    is_standard = getattr(owner, "__name__", "").partition(".")[0] in sys.stdlib_module_names
    return is_standard and type(value) is types.BuiltinFunctionType


class Snapshot:
    """Notes the contents of objects, and puts stand-ins where they cannot be noted."""

    def __init__(
        self,
        watchdog: Watchdog,
        replacements: dict[int, object],
        undo: UndoLog,
        defers: Callable[[object], bool] = lambda value: False,
    ) -> None:
        """`defers` picks the bulk data that gets a tripwire instead of being saved."""
        self.watchdog = watchdog
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[numpy.ndarray] = []
        self.files: list[object] = []
        self.visited: list[tuple[Any, str]] = []
        """Each object that was saved, with the variable that leads to it."""
        self.iterators: list[tuple[object, str]] = []
        """Likewise, the copies that stand in for iterators."""
        self.restartable: set[int] = set()
        """The ids of the iterators that a new one over the same data may stand in for."""
        self.functions: list[types.CodeType] = []
        """The user's functions that the replay can reach."""
        self.deferred: dict[int, tuple[object, str]] = {}
        """By id, the bulk data that was not saved, with the variable that leads to it."""
        self.words: set[str] = set()
        """The names and attributes that the user's reachable code mentions."""
        self.after_saving: Callable[[], None] = nothing
        """Is called when more has been saved while the replay runs."""
        self._opened: set[int] = set()
        """The ids of the bulk containers of which single items have been saved."""
        self._replacements = replacements
        self._undo = undo
        self.containers = Containers()
        undo.add("your containers", self.containers.restore, undo)
        self._defers = defers
        self._data_only = False
        self._seen: MutableMapping[int, object] = {}
        self._pending: list[tuple[object, str]] = []
        self._visited = 0
        self._places: dict[int, list[Place]] = collections.defaultdict(list)
        self._holders: dict[int, list[object]] = collections.defaultdict(list)
        """By id, the objects whose reference to an object cannot be replaced. None marks a root."""
        self._stand_ins: dict[int, object] = {}
        self._obstacles: list[tuple[object, str]] = []
        self._strategies: dict[type, SnapshotStrategy] = {}
        self._extended: set[type] = set()
        self._slots: dict[type, list[Any]] = {}
        self._libraries: list[tuple[object, set[str]]] = []
        self._scopes: set[int] = set()
        self._readers: dict[int, bulk.ArrayReader] = {}

    def for_data(self, undo: UndoLog) -> Snapshot:
        """A snapshot of containers and arrays that skips what this one saved, and replaces nothing."""
        other = Snapshot(self.watchdog, {}, undo)
        other._data_only, other._seen = True, collections.ChainMap({}, self._seen)
        return other

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def written_array(self) -> int | None:
        """The id of an unsaved array, if the replay has written to a part that it took from one."""
        return next((key for key, reader in self._readers.items() if reader.was_written()), None)

    def note_older(self, values: list[object]) -> None:
        self._seen.update(zip(map(id, values), values, strict=True))

    def add_code(self, code: types.CodeType, scope: dict[str, object]) -> None:
        """Include the globals that the code names, and so on through the functions among them."""
        if id(scope) not in self._scopes:
            self._scopes.add(id(scope))
            self._seen[id(scope)] = scope
            self.deferred.pop(id(scope), None)
            self._undo.add("your variables", restoring.put_dict, scope, dict(scope))
        names = names_used(code)
        self.words |= names
        if names & _DYNAMIC_LOOKUPS:
            names |= {name for name in scope if not name.startswith("_")}
        for name in names:
            if name in scope:
                value: Any = scope[name]
                self.add(value, f"`{name}`", functools.partial(scope.__setitem__, name))
                is_short = type(value) in (list, dict) and len(value) <= _FEW_ITEMS
                if is_short and code.co_name == "<module>":
                    self._save_after_all(id(value))
            elif name in sys.modules:  # it may be imported
                self.add(sys.modules[name], f"`{name}`")

    def add_variables(self, variables: dict[str, object]) -> None:
        for name, value in variables.items():
            self.add(value, f"`{name}`", functools.partial(variables.__setitem__, name))

    def add(self, value: Any, root: str, place: Place | None = None, holder: object = None) -> None:
        """Include a value. `place` can replace this reference to it; otherwise `holder` has it."""
        kind, key = type(value), id(value)
        if kind in _PLAIN_VALUES or (kind is tuple and _PLAIN_VALUES.issuperset(map(type, value))):
            return
        if place is not None:
            self._places[key].append(place)
        else:
            self._holders[key].append(holder)
        if key not in self._seen:
            self._seen[key] = value
            if self._defers(value):
                self.deferred[key] = value, root
            else:
                self._pending.append((value, root))

    def _save_after_all(self, key: int) -> None:
        if key in self.deferred and key in self._stand_ins:  # its tripwire is in use already
            self.watchdog.need(key)
        if key in self.deferred:
            self._pending.append(self.deferred.pop(key))

    def take(self) -> None:
        while True:
            while self._pending:
                value, root = self._pending.pop()
                self._count(root)
                self.visited.append((value, root))
                self._visit(value, root)
            for owner, done in list(self._libraries):
                if not done or self.words - done:
                    self._add_named_attributes(owner, done)
            for key in [key for key in self.deferred if key in self._holders]:
                self._save_after_all(key)  # a tripwire cannot take its place everywhere
            if not self._pending:
                break
        if not self._data_only:
            self._place_stand_ins()

    def _count(self, root: str) -> None:
        self._visited += 1
        if not self._visited % 64:
            self.watchdog.check()
            is_automatic = self.watchdog.budget.seconds is not None
            if is_automatic and self._visited + len(self._pending) > _MAX_OBJECTS:
                reason = (
                    f"{root} holds more than {_MAX_OBJECTS:,} objects that it would have to save"
                )
                self.watchdog.abort(reason, "size")

    def _place_stand_ins(self) -> None:
        for key, (value, root) in self.deferred.items():
            if key in self._stand_ins:
                continue
            del self._seen[key]  # a library's global may lead to it too, and must then save it
            stop = functools.partial(self.watchdog.need, key)
            harmless = {}
            if bulk.can_be_read_in_parts(value):
                reader = self._readers[key] = bulk.ArrayReader(value, self.watchdog, stop)
                harmless = reader.members()
            elif bulk.has_items(value):
                save = functools.partial(self._save_items, value, root)
                harmless = bulk.ItemReader(value, self.watchdog, save).members()
            self._stand_ins[key] = tripwire(self.watchdog, value, stop, **harmless)
        for obstacle, root in self._obstacles:
            self._set_tripwires(obstacle, root)
        self._obstacles = []
        for key in self._stand_ins.keys() & self._places.keys():
            for place in self._places.pop(key):
                place(self._stand_ins[key])

    def _save_items(self, container: object, root: str, items: list[object]) -> None:
        with self.watchdog.released():
            if id(container) not in self._opened:
                self._opened.add(id(container))
                self.containers.note(container, type(container), root)
            for item in items:
                self.add(item, root, holder=container)
            if self._pending or any(id(item) in self.deferred for item in items):
                self.take()
                self.after_saving()

    def _replace(self, value: object, stand_in: object, root: str) -> None:
        """Use a stand-in for a value. A holder that cannot be given the stand-in gets a tripwire."""
        self._stand_ins[id(value)] = stand_in
        self._obstacles.append((value, root))

    def _visit(self, value: Any, root: str) -> None:
        kind = type(value)
        if kind is list:
            self._add_sequence(value, list, root)
        elif kind is dict:
            self._add_mapping(value, dict, root)
        elif self._data_only:
            self._visit_data(value, root)
        elif id(value) in self._replacements:  # `from os import remove`
            self._stand_ins[id(value)] = self._replacements[id(value)]
        elif id(value) in self.restartable and (stand_in := iterators.restarted(value)):
            self._restart(value, stand_in, root)
        elif self._is_unknown_call(value):
            self._obstacles.append((value, root))
        elif kind is types.FunctionType:
            self._visit_function(value, root)
        elif issubclass(kind, type):
            self._visit_class(value, root)
        elif issubclass(kind, types.ModuleType):
            self._libraries.append((value, set()))
        else:
            if kind not in self._strategies:
                self._strategies[kind] = strategy_for(kind)
                if self._strategies[kind] in _NATIVE_BASES and _is_users(kind):  # `class Name(str)`
                    self._extended.add(kind)
                if self._strategies[kind] is not SnapshotStrategy.INERT or kind in self._extended:
                    self.add(kind, root)
            self._visit_instance(value, root, self._strategies[kind])
            if kind in self._extended and kind.__dictoffset__:
                self._add_attributes(value, root)

    def _restart(self, iterator: Any, stand_in: iterators.Restarted, root: str) -> None:
        self._replace(iterator, stand_in, root)
        self.restartable.update(map(id, stand_in.parts.values()))
        self.add(stand_in.parts, root)
        frame = iterator.gi_frame if type(iterator) is types.GeneratorType else None
        if frame is not None and is_users(frame.f_code):
            self.add_code(frame.f_code, frame.f_globals)

    def _is_unknown_call(self, value: object) -> bool:
        """Python does not show every call of native code, so these get tripwires too."""
        if not callable(value) or (issubclass(type(value), type) and _is_users(value)):
            return False
        return allowlist.unknown_callable(value) is not None

    def _visit_data(self, value: object, root: str) -> None:
        kind = type(value)
        if kind not in self._strategies:
            is_inert = is_definition(value)
            self._strategies[kind] = SnapshotStrategy.INERT if is_inert else strategy_for(kind)
        strategy = self._strategies[kind]
        if strategy is SnapshotStrategy.CACHE:  # it hands out the very arrays that it keeps
            for item in gc.get_referents(value):
                if isinstance(item, numpy.ndarray):
                    self.add(item, root)
        elif kind is tuple or strategy in _DATA:
            self._visit_instance(value, root, strategy)

    def _visit_instance(self, value: Any, root: str, strategy: SnapshotStrategy) -> None:
        if strategy is SnapshotStrategy.PYTHON:
            self._add_items(value, root)
            self._add_attributes(value, root)
        elif strategy is SnapshotStrategy.TENSOR:
            self.tensors.append(value)
            for slot in internals.HOOK_SLOTS:
                self.add(getattr(value, slot, None), root)
            self._add_attributes(value, root)
        elif strategy is SnapshotStrategy.ARRAY:
            self._visit_array(value, root)
        elif strategy is SnapshotStrategy.HOLDER:
            self._visit_holder(value, root)
        elif strategy is SnapshotStrategy.STATEFUL:
            self._undo.add(root, saved_state(value))
        elif strategy is SnapshotStrategy.WEAK:
            self._visit_weak(value, root)
        elif strategy is SnapshotStrategy.FILE:
            self._visit_file(value, root)
        elif strategy is SnapshotStrategy.NODE:
            self.add(value.metadata, root)
        elif strategy is SnapshotStrategy.SINK:
            self._replace(value, Sink(self.watchdog, root), root)
        elif strategy is SnapshotStrategy.SEQUENCE_ITERATOR:
            self.iterators.append((copy.copy(value), root))
            self._replace(value, self.iterators[-1][0], root)
            for sequence in gc.get_referents(value):
                self.add(sequence, root, holder=value)
        elif strategy is SnapshotStrategy.CACHE:
            empty = functools.lru_cache(**value.cache_parameters())(value.__wrapped__)
            self._replace(value, empty, root)
            self.add(value.__wrapped__, root, holder=value)
        elif strategy is SnapshotStrategy.LOCK:
            is_plain = type(value) is type(threading.Lock())
            self._replace(value, threading.Lock() if is_plain else threading.RLock(), root)
        elif strategy is SnapshotStrategy.UNTOUCHABLE:
            self._obstacles.append((value, root))

    def _visit_array(self, value: object, root: str) -> None:
        plain = numpy.asarray(value)  # a row of a structured array is a view of it too
        if arrays.is_writable_file(plain):
            self._obstacles.append((value, root))
            return
        self.arrays.append(value if isinstance(value, numpy.ndarray) else plain)
        self._add_attributes(value, root)  # a subclass's, such as a mask
        if "base" in self.words and isinstance(plain.base, numpy.ndarray):
            self.add(plain.base, root, holder=value)
        if plain.dtype.hasobject:
            for item in plain.ravel().tolist():
                self.add(item, root, holder=value)

    def _visit_holder(self, value: Any, root: str) -> None:
        owner = getattr(value, "__self__", None) if type(value) is types.BuiltinMethodType else None
        if is_file(owner) and value.__name__.startswith("write"):
            self._stand_ins[id(value)] = Sink(self.watchdog, root)
        elif isinstance(value, tuple):
            for item in tuple.__iter__(value):
                self.add(item, root, holder=value)
        else:
            for item in gc.get_referents(value):
                self.add(item, root, holder=value)

    def _visit_weak(self, value: Any, root: str) -> None:
        if type(value) is weakref.finalize:
            registry = vars(weakref.finalize)["_registry"]
            if value in registry:
                self._undo.add(root, registry.setdefault, value, registry[value])
        elif type(value) in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError, AttributeError):
                self.add(value.__sizeof__.__self__, root, holder=value)
        else:
            self.add(weakref.ref.__call__(value), root, holder=value)

    def _visit_file(self, file: IO[str], root: str) -> None:
        self.files.append(file)
        try:
            if not file.closed and file.readable():
                position = file.tell()
                self._undo.add(root, lambda: file.tell() == position or file.seek(position))
        except (OSError, ValueError):  # a pipe, or a text file in the middle of a `for`
            self._obstacles.append((file, root))

    def _visit_function(self, function: types.FunctionType, root: str) -> None:
        filename = function.__code__.co_filename
        if is_ours(filename):
            return
        if role_of(filename) is Role.USER:
            self.functions.append(function.__code__)
            self.add_code(function.__code__, function.__globals__)
        for part in (*(function.__closure__ or ()), function.__kwdefaults__):
            self.add(part, root)
        self.add(function.__defaults__, root, holder=function)
        self._add_attributes(function, root)

    def _visit_class(self, kind: type, root: str) -> None:
        for base in kind.__bases__:
            self.add(base, root)
        if not _is_users(kind):
            self._libraries.append((kind, set()))
            return
        members = dict(vars(kind))
        self._undo.add(root, restoring.put_class, kind, members)
        for name, member in members.items():
            self.add(member, root, functools.partial(type.__setattr__, kind, name))

    def _add_named_attributes(self, owner: Any, done: set[str]) -> None:
        """Of a module or a library's class, only what the user's code mentions.

        The rest holds registries that imports fill, and an import is not rolled back.
        """
        if package_of(owner) == "builtins" or getattr(owner, "__name__", "") == "builtins":
            return
        members, name = vars(owner), getattr(owner, "__name__", "")
        is_module = isinstance(owner, types.ModuleType)
        words = set(self.words)
        if is_module and _is_users(owner):  # all its data, and any function that may be looked up
            by_text = not words.isdisjoint(("getattr", "vars", "__dict__"))
            words.update(k for k, v in members.items() if by_text or not is_definition(v))
        for word in (words & members.keys()) - done - _UNDONE_ELSEWHERE:
            if not word.startswith("__"):
                value, root = members[word], f"`{name}.{word}`"
                if id(value) in self._replacements or not _is_plumbing(owner, value):
                    self.add(value, root, functools.partial(setattr, owner, word))
                self._undo.add(root, restoring.put_attribute, owner, word, value)
        if is_module and not done and _is_users(owner):
            self._undo.add(f"`{name}`", restoring.drop_new_data, owner, set(members))
        done |= words

    def _add_items(self, value: Any, root: str) -> None:
        if issubclass(type(value), dict):
            base: Any = restoring.dict_base(value)
            self._add_mapping(value, base, root)
            if issubclass(type(value), collections.defaultdict):
                factory = value.default_factory
                place = functools.partial(setattr, value, "default_factory")
                self._undo.add(root, place, factory)
                self.add(factory, root, place)
        elif issubclass(type(value), threading.local):
            self.add(vars(value), root)
        elif type(value) is types.CellType:
            content = restoring.ABSENT
            with contextlib.suppress(ValueError):
                content = value.cell_contents
            self._undo.add(root, restoring.put_attribute, value, "cell_contents", content)
            self.add(content, root, functools.partial(setattr, value, "cell_contents"))
        else:
            for base in (list, collections.deque, set):
                if issubclass(type(value), base):
                    self._add_sequence(value, base, root)

    def _add_mapping(self, value: object, base: Any, root: str) -> None:
        empty, seen = [], self._seen
        for key, item in self.containers.note(value, base, root).items():
            if type(key) is not str and not is_definition(key):
                self.add(key, root, holder=value)
            if (kind := type(item)) in _PLAIN_VALUES:
                continue
            if kind not in PLAIN_CONTAINERS or item:
                self.add(item, root, functools.partial(base.__setitem__, value, key))
            elif (address := id(item)) not in seen:  # as most tables of a module are
                seen[address] = item
                empty.append(item)
        if empty:
            self.containers.note_empty(empty, root)

    def _add_sequence(self, value: object, base: Any, root: str) -> None:
        items = self.containers.note(value, base, root)
        if not _PLAIN_VALUES.issuperset(map(type, items)):
            for index, item in enumerate(items):
                if base is not set:
                    self.add(item, root, functools.partial(base.__setitem__, value, index))
                elif not self._is_unknown_call(item):
                    self.add(item, root, holder=value)

    def _add_attributes(self, value: Any, root: str) -> None:
        kind = type(value)
        if kind.__dictoffset__ and not issubclass(kind, threading.local):
            with contextlib.suppress(AttributeError):
                own = object.__getattribute__(value, "__dict__")
                self.add(own, root)
                if kind is not types.FunctionType:
                    self.containers.note_object(value, own, root)
        if kind not in self._slots:
            self._slots[kind] = _slots(kind)
        for slot in self._slots[kind]:
            try:
                content = slot.__get__(value)
            except AttributeError:
                content = restoring.ABSENT
            self._undo.add(root, restoring.put_slot, value, slot, content)
            self.add(content, root, functools.partial(slot.__set__, value))
        if package_of(kind) in WITH_FIELDS:
            self._add_native_fields(value, root)
        if issubclass(kind, torch.jit.RecursiveScriptModule):
            for content, put_back in internals.script_attributes(value):
                self._undo.add(root, put_back, content)
                self.add(content, root, holder=value)

    def _add_native_fields(self, value: Any, root: str) -> None:
        """Such as a frame's blocks, a block's array, or a tokenizer's normalizer."""
        for item in gc.get_referents(value):
            if not is_definition(item):
                self.add(item, root, holder=value)
        for base in type(value).__mro__:
            has_fields = str(base.__module__).startswith(_FIELD_MODULES)
            if has_fields:
                for name, field in vars(base).items():
                    if type(field) is types.GetSetDescriptorType and not name.startswith("__"):
                        with contextlib.suppress(
                            AttributeError, TypeError, ValueError
                        ):  # read-only
                            field.__set__(value, content := field.__get__(value))
                            self._undo.add(root, restoring.put_field, value, field, content)
                            self.add(content, root, holder=value)
        if restore := huggingface.saved_tokenizer_settings(value):
            self._undo.add(root, restore)

    def _set_tripwires(self, obstacle: object, root: str) -> None:
        """Cut every route to an object that cannot be restored. A holder is replaced as a whole."""
        key: object = id(obstacle)
        verb = "advance" if hasattr(type(obstacle), "__next__") else "use"
        action, why = f"{verb} {root} ({type(obstacle).__name__})", "which cannot be put back"
        if callee := allowlist.unknown_callable(obstacle):
            key, action, why = callee.package, f"call `{callee}`", MAY_HAVE_EFFECTS
        if key in self.watchdog.allowed:
            return
        stop = functools.partial(self.watchdog.refuse, action, why, key)
        routes, seen = [obstacle], {id(obstacle)}
        for value in routes:
            if value is None and callee is None:
                stop()  # no tripwire can cut this route. The call guard sees most calls anyway.
            if value is not obstacle or id(value) not in self._stand_ins:
                self._stand_ins[id(value)] = tripwire(self.watchdog, value, stop)
            routes += [h for h in self._holders.get(id(value), ()) if id(h) not in seen]
            seen.update(map(id, routes))

    def release(self) -> None:
        self._seen.clear()  # the snapshots of `for_data` share it
        vars(self).clear()


def _slots(kind: type) -> list[object]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if type(member) is types.MemberDescriptorType
    ]
