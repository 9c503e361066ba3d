"""Numpy arrays. Their writes cannot be intercepted: small ones are copied, large ones locked."""

from __future__ import annotations

import mmap

import numpy

from .budget import MemoryBudget
from .undo import UndoLog

_SMALL = 16 << 20


class ArrayState:
    """Protects the arrays that are older than the replay."""

    def __init__(self, budget: MemoryBudget, copy_all: bool, undo: UndoLog) -> None:
        """`copy_all` is for a second try, after the replay has written to a locked array."""
        self.budget = budget
        self.copy_all = copy_all
        self.locked_any = False
        self.undo = undo

    def guard(self, arrays: list[numpy.ndarray], locks_hold: bool) -> None:
        self.copy_all |= not locks_hold
        # Views first, so that a base is unlocked before its views are.
        for array in sorted(
            arrays, key=lambda a: (not isinstance(a.base, numpy.ndarray), a.nbytes)
        ):
            if not array.flags.writeable:
                continue
            small = array.nbytes <= _SMALL and self.budget.has_room(array.nbytes)
            on_disk = _is_mapped(array)
            if on_disk and not locks_hold:
                self.budget.watchdog.refuse("use `ufunc.at` beside a file-backed numpy array")
            if (on_disk or not (small or self.copy_all)) and _can_unlock(array):
                self.lock(array)
                self.undo.add("the lock on a numpy array", setattr, array.flags, "writeable", True)
            else:
                self.budget.spend(array.nbytes)
                plain = numpy.asarray(array)
                self.undo.add("a numpy array", _put_back, plain, plain.copy())

    def lock(self, array: numpy.ndarray) -> None:
        array.flags.writeable = False
        self.locked_any = True


def _put_back(array: numpy.ndarray, copy: numpy.ndarray) -> None:
    if array.shape != copy.shape:
        array.resize(copy.shape, refcheck=False)
    numpy.copyto(array, copy)


def _is_mapped(array: object) -> bool:
    """Whether a file is behind it. `np.asarray` of a memmap is a plain array, and still has one."""
    while isinstance(array, numpy.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _can_unlock(array: numpy.ndarray) -> bool:
    """Numpy never unlocks an array whose memory belongs to a tensor."""
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    return True
