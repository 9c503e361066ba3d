"""Mutes IPython's own channels for the length of a replay."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..patches import Patches, loaded, nothing


def isolates_outputs() -> bool:
    """In Colab and VS Code, the style sheet of one output cannot hide another."""
    return "google.colab" in sys.modules or "VSCODE_PID" in os.environ or "VSCODE_CWD" in os.environ


def _widgets() -> dict[str, Any]:
    module = loaded("ipywidgets.widgets.widget")
    if module is None:
        return {}
    return dict(module._instances if hasattr(module, "_instances") else module.Widget.widgets)


def muter(shell: InteractiveShell) -> Callable[[Patches, Callable[[], bool]], None]:
    def mute_front_end(patches: Patches, when: Callable[[], bool]) -> None:
        for name in ("publish", "clear_output"):
            patches.wrap(shell.display_pub, name, nothing, when)
        for name in (
            "system",
            "set_next_input",
            "showtraceback",
            "run_line_magic",
            "ask_exit",
            "set_parent",
        ):
            patches.wrap(shell, name, nothing, when)
        if session := getattr(getattr(shell, "kernel", None), "session", None):
            patches.wrap(session, "send", nothing, when)  # widgets talk through this
        patches.enter_context(shell.builtin_trap)
        before = _widgets()

        def close_new_widgets() -> None:
            for key, widget in _widgets().items():
                if key not in before:
                    widget.close()

        patches.callback(close_new_widgets)

    return mute_front_end
