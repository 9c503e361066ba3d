"""Sorts types by what a replay can do about their instances."""

from __future__ import annotations

import array
import collections
import decimal
import enum
import functools
import io
import random
import threading
import types
import weakref
from typing import Any

import numpy
import torch

from ...code.syntax import name_set
from ...libraries import pillow
from ...patches import package_of
from ...torchapi import internals
from .. import allowlist


class SnapshotStrategy(enum.Enum):
    """What a snapshot does about the instances of a type."""

    INERT = "holds nothing that a replay could change, or belongs to the kernel"
    PYTHON = "its state is its attributes and items"
    HOLDER = "native and unchanging, but refers to other objects"
    TENSOR = "see tensors.py"
    ARRAY = "see arrays.py"
    STATEFUL = "native, with a state that can be read and set"
    WEAK = "refers weakly to another object"
    NODE = "a node of a backward graph"
    FILE = "an open file"
    SINK = "it reports to the outside world, and a replay can go on without it"
    SEQUENCE_ITERATOR = "can be copied at its position"
    CACHE = "an `lru_cache`, which can be replaced by an empty one"
    LOCK = "can be replaced by a free one"
    UNTOUCHABLE = "cannot be put back"


_KERNEL = name_set("""IPython ipykernel zmq jupyter_client tornado comm ipy_autograd logging warnings
    typing typing_extensions importlib _frozen_importlib _frozen_importlib_external triton""")
_CONCURRENT = name_set(
    "asyncio _asyncio concurrent multiprocessing subprocess queue _queue socket ssl"
)
TRACKERS = name_set("wandb mlflow comet_ml neptune clearml aim trackio dvclive")
_NOT_RESTORABLE = name_set("""zlib _bz2 _lzma _hashlib _blake2 _md5 _sha1 _sha2 _sha256 _sha3 _sha512
    xxhash mmap _io _pickle _csv pyexpat _elementtree xml""")
"""These modules' functions may run, but their older objects have a state that cannot be read."""
WITH_FIELDS = name_set("pandas tokenizers decimal")
"""These packages' native objects keep their state in fields that can be read and set."""
_IMMUTABLE = name_set("""pyarrow regex tiktoken sentencepiece markupsafe rpds pydantic_core ml_dtypes
    zoneinfo posix nt os""")
"""The listed packages whose native objects have no state that a call can change."""
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_ATOMS = (
    *(str, bytes, int, float, complex, range, slice, type(None), type(...), enum.Enum),
    *(types.CodeType, types.FrameType, types.TracebackType),
    *(numpy.generic, numpy.dtype, torch.Size, decimal.Decimal),
)
_HOLDERS: tuple[type, ...] = (
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType),
    *(functools.partial, property, staticmethod, classmethod, tuple, frozenset),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_STATEFUL = (
    *(torch.Generator, random.Random, numpy.random.RandomState, numpy.random.BitGenerator),
    *(
        numpy.random.SeedSequence,
        numpy.random.Generator,
        io.BytesIO,
        io.StringIO,
        bytearray,
        array.array,
    ),
)
_CONTAINERS = (
    threading.local,
    dict,
    list,
    set,
    collections.deque,
    types.CellType,
    types.SimpleNamespace,
    BaseException,
)
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_SEQUENCE_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(0))))


def is_file(value: object) -> bool:
    return type(value) in _FILES


def strategy_for(kind: type) -> SnapshotStrategy:
    package = package_of(kind)
    if issubclass(kind, torch.Tensor):
        return SnapshotStrategy.TENSOR
    if issubclass(kind, (numpy.ndarray, numpy.void)):
        return SnapshotStrategy.ARRAY
    if issubclass(kind, _ATOMS) or package in _KERNEL or issubclass(kind, random.SystemRandom):
        return SnapshotStrategy.INERT
    if package in TRACKERS or package in ("sqlite3", "_csv") and not hasattr(kind, "line_num"):
        return SnapshotStrategy.SINK
    if kind.__name__ in ("FileWriter", "EventFileWriter") and "tensorboard" in kind.__module__:
        return SnapshotStrategy.INERT  # the guard has muted it, and its thread is still at work
    if internals.is_operator_type(kind):
        return SnapshotStrategy.INERT
    if pillow.is_pixel_store(kind):
        return SnapshotStrategy.STATEFUL
    if pillow.is_pixel_handle(kind):
        return SnapshotStrategy.UNTOUCHABLE
    if internals.is_native_node_type(kind):
        return SnapshotStrategy.NODE
    for kinds, strategy in (
        (_STATEFUL, SnapshotStrategy.STATEFUL),
        ((weakref.ref, weakref.finalize, *weakref.ProxyTypes), SnapshotStrategy.WEAK),
        (_LOCKS, SnapshotStrategy.LOCK),
        (_FILES, SnapshotStrategy.FILE),
        (_SEQUENCE_ITERATORS, SnapshotStrategy.SEQUENCE_ITERATOR),
        (_HOLDERS, SnapshotStrategy.HOLDER),
        (type(functools.lru_cache(len)), SnapshotStrategy.CACHE),
        (_CONTAINERS, SnapshotStrategy.PYTHON),
    ):
        if issubclass(kind, kinds):
            return strategy
    if any(package_of(base) in _CONCURRENT for base in kind.__mro__) or kind is memoryview:
        return SnapshotStrategy.UNTOUCHABLE
    if any(package_of(base) == "threading" for base in kind.__mro__):
        return SnapshotStrategy.UNTOUCHABLE
    if issubclass(kind, internals.SCRIPT_INSTANCE):  # torch does not list its attributes
        return SnapshotStrategy.UNTOUCHABLE
    if (
        issubclass(kind, internals.LOADER_ITERATOR)
        and kind is not internals.SINGLE_PROCESS_ITERATOR
    ):
        return SnapshotStrategy.UNTOUCHABLE
    return _by_native_part(kind)


def _by_native_part(kind: type) -> SnapshotStrategy:
    if package_of(kind).startswith(("_cython", "pybind11")):  # a part of a native function
        return SnapshotStrategy.INERT
    native = allowlist.native_base(kind)
    if native is None:
        return SnapshotStrategy.PYTHON
    if any(hasattr(native, name) for name in ("__next__", "__anext__", "__await__")):
        return SnapshotStrategy.UNTOUCHABLE
    package = package_of(native)
    if native.__name__ == "Reducer" and package == "torch":  # it follows DDP's iterations
        return SnapshotStrategy.UNTOUCHABLE
    trust = allowlist.trust_in(allowlist.Callee(str(native.__module__), native.__name__))
    if trust is allowlist.Trust.UNKNOWN or package in _NOT_RESTORABLE:
        return SnapshotStrategy.UNTOUCHABLE
    if package in WITH_FIELDS:
        return SnapshotStrategy.PYTHON
    if trust is allowlist.Trust.LISTED and package not in _IMMUTABLE:
        return SnapshotStrategy.UNTOUCHABLE  # such as a fitted tree, whose state we cannot read
    return SnapshotStrategy.INERT if native is kind else SnapshotStrategy.PYTHON


def saved_state(value: Any) -> Any:
    """For an object of strategy STATEFUL, a function that puts today's state back."""
    if pillow.is_pixel_store(type(value)):
        return pillow.saved_pixels(value)
    if isinstance(value, numpy.random.Generator):
        value = value.bit_generator
    if isinstance(value, numpy.random.SeedSequence):  # it counts the children that it has spawned
        seeds: Any = value
        return functools.partial(seeds.__setstate__, seeds.__reduce__()[2])
    if isinstance(value, numpy.random.BitGenerator):
        state, seeds = value.state, getattr(value, "seed_seq", None)
        unspawn = saved_state(seeds) if isinstance(seeds, numpy.random.SeedSequence) else int
        return lambda: (setattr(value, "state", state), unspawn())  # type: ignore[func-returns-value]
    if hasattr(value, "set_state"):  # a `torch.Generator` or a `RandomState`
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, random.Random):
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, (bytearray, array.array)):
        return functools.partial(value.__setitem__, slice(None), value[:])
    if value.closed:
        return lambda: None
    content, position = value.getvalue(), value.tell()
    value.close = lambda: None

    def rewind() -> None:
        vars(value).pop("close", None)
        if value.getvalue() != content:
            value.seek(0)
            value.truncate()
            value.write(content)
        value.seek(position)

    return rewind
