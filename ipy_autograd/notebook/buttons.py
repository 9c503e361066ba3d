"""The widget bar under a panel, for the actions that need the kernel.

It is an output of its own: in one bundle with the panel, a saved notebook would show a dead widget.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import apology
from ..file_edits import save_edits
from ..render.words import files_of, has_untried, numbered_fixes
from ..report import Fix, Report
from ..rewinding import rewind

Action = Callable[[], str]
"""What a button does. It returns the status to show."""


def caption_for(report: Report) -> str:
    """What a button could run for this report; "" if there is nothing."""
    if report.replay.offer:
        return "Replay"
    return "Try the fixes" if has_untried(report) else ""


def rewinding_actions(report: Report) -> dict[str, Action]:
    def go_back() -> str:
        try:
            return rewind().replace("`", "")
        except LookupError as problem:
            return f"Not rewound, because {problem}.".replace("`", "")

    can_rewind = report.bad_step is not None and report.bad_step.can_rewind
    return {"Rewind to the last good step": go_back} if can_rewind else {}


def freeing_actions(report: Report, namespace: Mapping[str, object]) -> dict[str, Action]:
    def free() -> str:
        from . import memory_magic

        return memory_magic.free(namespace, True).replace("`", "")

    return {"Free what the error holds": free} if report.error and report.holders else {}


def saving_actions(report: Report) -> dict[str, Action]:
    """By its caption, a button's action for each of the first fixes that edit a file."""

    def save(number: int, fix: Fix) -> str:
        try:
            save_edits(fix.edits)
        except ValueError as problem:
            return f"{problem}."
        return f"Saved. To go on in this session, run %autograd_fix {number}."

    fixes = (
        pair for one in (*report.findings, *report.hints) for pair in numbered_fixes(report, one)
    )
    return {
        f"Save fix {number} in {files_of(fix)}": functools.partial(save, number, fix)
        for number, fix in itertools.islice((pair for pair in fixes if files_of(pair[1])), 3)
    }


class Bar:
    """Some buttons, a line for their status, and room for their result."""

    def __init__(self, busy: Callable[[], bool]) -> None:
        import ipywidgets

        self._busy = busy
        self._loop: asyncio.AbstractEventLoop | None = None
        with contextlib.suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()
        self._status, self._row, self._echo = (
            ipywidgets.Label(),
            ipywidgets.HBox(),
            ipywidgets.HTML(),
        )
        self._box = ipywidgets.VBox([self._row, self._echo]).add_class("ag-button-bar")
        self._echo.layout.display = "none"
        self._buttons: dict[str, Any] = {}
        self._actions: dict[str, Action] = {}
        self._echo_class = ""

    def offer(self, actions: dict[str, Action]) -> None:
        import ipywidgets

        for caption in actions.keys() - self._buttons.keys():
            button = self._buttons[caption] = ipywidgets.Button(
                description=caption, layout={"width": "auto"}
            )
            button.on_click(self._clicked)
        self._actions = actions
        self._row.children = [*(self._buttons[caption] for caption in actions), self._status]

    def echo(self, html: str, name: str) -> None:
        """A reloaded page no longer updates the outputs that it had, but it does update widgets.
        Where the panel has been updated, it hides the class `name`."""
        self._echo.add_class(name).remove_class(self._echo_class)
        self._echo.value, self._echo.layout.display, self._echo_class = html, None, name

    def bundle(self) -> dict[str, object]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        return {
            "application/vnd.jupyter.widget-view+json": view,
            "text/html": "<span></span>",
            "text/plain": "",
        }

    def close(self) -> None:
        self._actions = {}
        for widget in (*self._buttons.values(), self._status, self._echo, self._row, self._box):
            for part in (widget.layout, getattr(widget, "style", None), widget):
                if part is not None:
                    part.close()

    def _clicked(self, button: Any) -> None:
        action = self._actions.get(button.description, str)
        # Some kernels deliver clicks on another thread, and torch's modes are per thread.
        if threading.current_thread() is threading.main_thread():
            self._run(action)
        elif self._loop is not None:
            self._loop.call_soon_threadsafe(self._run, action)

    def _run(self, action: Action) -> None:
        if self._busy():
            self._status.value = "A cell is running. Try again when it has finished."
            return
        self._status.value = "Running. Interrupt the kernel to stop."
        self._disable(True)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # idle kernels ignore it
        try:
            self._status.value = action()
        except KeyboardInterrupt:
            self._status.value = "Interrupted."
        except Exception as bug:
            self._status.value = apology(bug)
        finally:
            signal.signal(signal.SIGINT, before)
            self._disable(False)

    def _disable(self, is_disabled: bool) -> None:
        for button in self._buttons.values():
            button.disabled = is_disabled
