"""Nothing that a replay prints, logs, draws or asks reaches the user."""

from __future__ import annotations

import builtins
import collections
import getpass
import io
import logging
import sys
import warnings

from ...patches import Patches, loaded, nothing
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
    _progress_bars(patches)
    _figures(patches, watchdog)


def _progress_bars(patches: Patches) -> None:
    if (tqdm := loaded("tqdm.std:tqdm")) is None:
        return
    patches.set(tqdm, "monitor_interval", 0)  # or the first bar starts a thread
    before = {id(bar) for bar in tqdm._instances}

    def close_new() -> None:
        for bar in list(tqdm._instances):
            if id(bar) not in before:
                bar.close()

    patches.callback(close_new)


def _figures(patches: Patches, watchdog: Watchdog) -> None:
    """The replay draws on figures of its own, or they would appear under the next cell."""
    if (pyplot := loaded("matplotlib.pyplot")) is None:
        return
    patches.wrap(pyplot, "show", nothing, watchdog.applies)
    patches.wrap(pyplot, "pause", nothing, watchdog.applies)
    if inline := loaded("matplotlib_inline.backend_inline:show"):
        pending = dict(vars(inline), _to_draw=list(getattr(inline, "_to_draw", ())))
        patches.callback(vars(inline).update, pending)
    patches.set(loaded("matplotlib._pylab_helpers:Gcf"), "figs", collections.OrderedDict())
    patches.callback(pyplot.close, "all")
    patches.enter_context(pyplot.rc_context())
