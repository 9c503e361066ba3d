"""Bulk data, such as a replay buffer or a data set, which a replay usually does not touch.

Saving it would cost more than the replay. So the first attempt puts a tripwire in its place. If
the replay touches the tripwire, the attempt is rolled back and repeated with that object saved
in full. The guarantee is the same either way: only the cost depends on these limits.
"""

from __future__ import annotations

import collections
from typing import Any

import numpy
import torch

MAX_ITEMS = 64
MAX_ARRAY_BYTES = 16 << 20
_CONTAINERS = (list, dict, collections.deque, collections.defaultdict, collections.OrderedDict)
_CHEAP_OR_NEEDED = (str, bytes, int, float, type(None), torch.nn.Parameter, torch.nn.Module)
_DATA_SOURCES = (torch.utils.data.Dataset, torch.utils.data.DataLoader)


def is_bulk(value: Any, in_step: bool) -> bool:
    """Whether to put off saving a value. A step starts from its batch, so it needs no data loader."""
    kind = type(value)
    if kind in _CONTAINERS:
        if len(value) <= MAX_ITEMS:
            return False
        first = next(iter(value))
        if issubclass(kind, dict) and not issubclass(type(first), torch.nn.Parameter):
            first = value[first]
        return not issubclass(type(first), _CHEAP_OR_NEEDED)
    if kind is numpy.ndarray:
        return value.nbytes > MAX_ARRAY_BYTES
    return in_step and issubclass(kind, _DATA_SOURCES)
