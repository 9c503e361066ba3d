"""What becomes of an error that is raised in our own work.

It may be a bug of ours, a lack of memory, or an earlier failure of the user's on a device, which
reports its errors to whoever waits for it next.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator

__tracebackhide__ = True  # for pytest
OUT_OF_MEMORY = r"(?i)out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED"
_LEAST_ROOM = 28 << 20
_DEVICE_FAILURE = re.compile(r"(CUDA|CUDA driver|HIP|XPU|cuDNN|cuBLAS) error", re.I)
_apologies: collections.deque[str] = collections.deque(maxlen=1)


def _message(error: BaseException | None) -> str:
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else None
    return text if isinstance(text, str) else ""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only some allocators have an error class for it, and all have a message."""
    is_typed = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_typed or bool(re.search(OUT_OF_MEMORY, _message(error)))


def host_has_room() -> bool:
    """Whether an analysis may start. Python can die if one of its own small allocations fails."""
    try:
        return bool(bytes(_LEAST_ROOM))  # its pages are never touched
    except MemoryError:
        return False


def is_device_failure(error: BaseException | None) -> bool:
    """Whether a kernel has failed on an accelerator. Torch has had a class for that since 2.8."""
    is_reported = type(error).__name__ == "AcceleratorError"
    is_reported |= bool(_DEVICE_FAILURE.match(_message(error)))
    return is_reported and not is_out_of_memory(error)


def is_bug(error: BaseException) -> bool:
    return not (is_out_of_memory(error) or is_device_failure(error))


def strict() -> bool:
    """Whether our own bugs raise, as they do in tests. For users they cost one line."""
    return bool(os.environ.get("IPY_AUTOGRAD_STRICT"))


def apology(error: BaseException) -> str:
    if is_out_of_memory(error):
        return "ipy_autograd: there was not enough memory left for the analysis."
    if is_device_failure(error):
        first_line = _message(error).partition("\n")[0]
        return f"ipy_autograd: the device reported a failure ({first_line:.200})."
    return f"ipy_autograd: the analysis hit a bug of its own ({error!r:.200})."


@contextlib.contextmanager
def contained(clean_up: Callable[[], object] | None = None) -> Iterator[None]:
    """A boundary around our own work, whose errors must not replace the user's error or result.

    An error that recurs in every cell, as a renamed name of torch's would, is mentioned once.
    """
    try:
        try:
            yield
        finally:
            if clean_up is not None:
                clean_up()
    except Exception as error:
        if strict() and is_bug(error):
            raise
        if (text := apology(error)) not in _apologies:
            _apologies.append(text)
            print(text, file=sys.stderr)
