"""Matplotlib's figures."""

from __future__ import annotations

import collections
from collections.abc import Callable

from ..patches import Patches, loaded, nothing


def confine_figures(patches: Patches, when: Callable[[], bool]) -> None:
    """Draw on separate figures until `patches` closes, or they would appear under the next cell."""
    if (pyplot := loaded("matplotlib.pyplot")) is None:
        return
    patches.wrap(pyplot, "show", nothing, when)
    patches.wrap(pyplot, "pause", nothing, when)
    if inline := loaded("matplotlib_inline.backend_inline:show"):
        pending = dict(vars(inline), _to_draw=list(getattr(inline, "_to_draw", ())))
        patches.callback(vars(inline).update, pending)
    patches.set(loaded("matplotlib._pylab_helpers:Gcf"), "figs", collections.OrderedDict())
    patches.callback(pyplot.close, "all")
    patches.enter_context(pyplot.rc_context())
