"""Nothing that a replay prints, logs, draws or asks reaches the user."""

from __future__ import annotations

import builtins
import getpass
import io
import logging
import sys
import warnings

from ...libraries import matplotlib, tqdm
from ...patches import Patches, nothing
from ..watchdog import Watchdog


def install(patches: Patches, watchdog: Watchdog) -> None:
    when = watchdog.applies
    for name in ("stdout", "stderr"):  # handlers and progress bars hold the stream itself
        stream = getattr(sys, name)
        if hasattr(stream, "__dict__"):
            patches.wrap(stream, "write", lambda original, text: len(text), when)
            patches.wrap(stream, "flush", nothing, when)
        else:
            patches.set(sys, name, io.StringIO())
    for owner, name in ((builtins, "input"), (getpass, "getpass")):
        patches.wrap(owner, name, lambda *a, **k: watchdog.refuse("ask for input"), when)
    patches.set(sys, "stdin", io.StringIO())
    patches.wrap(sys, "breakpointhook", nothing, when)
    patches.wrap(sys, "unraisablehook", nothing, when)
    patches.wrap(warnings, "showwarning", nothing, when)
    patches.wrap(logging.Logger, "handle", nothing, when)
    tqdm.confine_bars(patches)
    matplotlib.confine_figures(patches, when)
