"""Rich, which draws Lightning's progress bars."""

from __future__ import annotations

import threading

from ..patches import package_of


def only_redraws(thread: threading.Thread) -> bool:
    """Whether a thread is one of Rich's, which a replay can do without."""
    return any(package_of(kind) == "rich" for kind in type(thread).__mro__)
