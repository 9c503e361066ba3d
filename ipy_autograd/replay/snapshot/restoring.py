"""Puts noted contents back into an object, in place, without calling any method of the user's."""

from __future__ import annotations

import collections
import contextlib
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

from ..usage import is_definition

ABSENT = object()


def dict_base(value: object) -> Any:
    return collections.OrderedDict if issubclass(type(value), collections.OrderedDict) else dict


def are_same(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(map(operator.is_, these, those))


def put_dict(value: object, items: dict[object, object]) -> object:
    base = dict_base(value)
    same_keys = base.__len__(value) == len(items) and are_same(base.keys(value), items)
    if same_keys and are_same(base.values(value), items.values()):
        return None
    displaced = list(base.items(value))
    for key in [key for key in base.keys(value) if key not in items]:
        base.__delitem__(value, key)
    reorder = not are_same(base.keys(value), items)
    for key, item in items.items():
        if reorder and base.__contains__(value, key):
            base.__delitem__(value, key)
        base.__setitem__(value, key, item)
    return displaced


def put_globals(members: dict[str, object], before: dict[str, object]) -> None:
    """Leave the submodules and definitions that it has loaded since."""
    if len(members) == len(before) and are_same(members.values(), before.values()):
        return
    for name, value in list(members.items()):
        if name in before:
            if value is not before[name] and not is_definition(value):
                members[name] = before[name]
        elif not (name.startswith("__") or is_definition(value)):
            del members[name]


def put_setting(
    read: Callable[[], object], write: Callable[[object], object], value: object
) -> None:
    # The working directory may be gone, and torch refuses to read a mix of old and new settings.
    with contextlib.suppress(OSError, RuntimeError):
        if read() == value:
            return
    write(value)


def put_field(value: object, field: types.GetSetDescriptorType, content: object) -> None:
    if field.__get__(value) is not content:
        field.__set__(value, content)


def put_sequence(value: Any, base: Any, items: list[object]) -> object:
    if base.__len__(value) == len(items) and are_same(base.__iter__(value), items):
        return None
    displaced = list(base.__iter__(value))
    base.clear(value)
    (base.update if base is set else base.extend)(value, items)
    return displaced


def put_class(kind: type, members: dict[str, object]) -> None:
    for name in set(vars(kind)) - set(members):
        type.__delattr__(kind, name)
    for name, member in members.items():
        if vars(kind).get(name, ABSENT) is not member:
            type.__setattr__(kind, name, member)


def put_attribute(owner: object, name: str, value: object) -> None:
    if type(owner) is types.CellType:
        if value is ABSENT:
            del owner.cell_contents
        else:
            owner.cell_contents = value
    elif vars(owner).get(name, ABSENT) is not value:
        setattr(owner, name, value)


def drop_new_data(module: types.ModuleType, names: set[str]) -> None:
    for name, value in list(vars(module).items()):
        if name not in names and not is_definition(value):
            delattr(module, name)


def put_identity(value: object, kind: type, own: object) -> None:
    if type(value) is not kind:  # lazy modules and parametrizations change class
        object.__setattr__(value, "__class__", kind)
    if object.__getattribute__(value, "__dict__") is not own:
        object.__setattr__(value, "__dict__", own)


def put_slot(value: object, slot: types.MemberDescriptorType, content: object) -> None:
    if content is not ABSENT:
        slot.__set__(value, content)
    else:
        with contextlib.suppress(AttributeError):
            slot.__delete__(value)
