"""Numpy arrays. Their writes cannot be intercepted, so each array in reach is copied up front."""

from __future__ import annotations

import mmap

import numpy

from .budget import MemoryBudget
from .undo import UndoLog


def save(array: numpy.ndarray, budget: MemoryBudget, undo: UndoLog) -> None:
    """A read-only array is copied too, because SciPy and `setflags` can still write to it."""
    memory = _memory_of(array)
    if isinstance(memory, bytes) or (isinstance(memory, mmap.mmap) and not is_writable_file(array)):
        return
    is_writable = array.flags.writeable
    if not is_writable and not _can_unlock(array):
        if not isinstance(array.base, numpy.ndarray):
            budget.watchdog.refuse("reach a read-only numpy array", "which cannot be restored")
        save(array.base, budget, undo)
        return
    stored = _stored_elements(array)
    budget.spend(stored.nbytes)
    undo.add("a numpy array", _restore, array, array.shape, stored.copy(), is_writable)


def is_writable_file(array: numpy.ndarray) -> bool:
    """Whether a write to the array could reach a file. `np.asarray` of a memmap is still mapped."""
    memory = _memory_of(array)
    if not isinstance(memory, mmap.mmap) or memory.closed:
        return False
    with memoryview(memory) as view:
        return not view.readonly


def _memory_of(array: object) -> object:
    while isinstance(array, numpy.ndarray):
        array = array.base
    return array.obj if isinstance(array, memoryview) else array


def _stored_elements(array: numpy.ndarray) -> numpy.ndarray:
    """A plain view of the array, without the repeats that broadcasting adds."""
    index = tuple(slice(None) if stride else slice(1) for stride in array.strides)
    return numpy.asarray(array)[(*index, ...)]


def _can_unlock(array: numpy.ndarray) -> bool:
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    array.flags.writeable = False
    return True


def _restore(
    array: numpy.ndarray, shape: tuple[int, ...], copy: numpy.ndarray, is_writable: bool
) -> None:
    base = array.base if isinstance(array.base, numpy.ndarray) else array
    is_base_writable = base.flags.writeable
    if not array.flags.writeable:
        base.flags.writeable = array.flags.writeable = True
    if array.dtype != copy.dtype:
        array.dtype = copy.dtype  # type: ignore[misc]
    if array.shape != shape:
        array.resize(shape, refcheck=False)
    numpy.copyto(_stored_elements(array), copy)
    if not is_base_writable:
        base.flags.writeable = False
    if array.flags.writeable != is_writable:
        array.flags.writeable = is_writable
