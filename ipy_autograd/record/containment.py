"""The one way in which the recorder's own code runs inside the user's program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from ..patches import apology, strict
from ..torchapi.internals import dispatch_modes, is_jit_tracing, unobserved, untraced

T = TypeVar("T")
_NO_CONTEXT = contextlib.nullcontext()


class Containment:
    """Runs our steps where no mode or tracer sees them. A bug ends the recording, not the program."""

    def __init__(self, fatal: bool) -> None:
        """With `fatal`, a bug raises: a replay must not go on unguarded."""
        self.fatal = fatal
        self.active = self.failed = False
        self.unseen: dict[str, None] = {}
        """What the recording missed, in words."""

    def run(self, step: Callable[..., T], *args: object) -> T | None:
        if not self.active:
            return None
        try:
            with unobserved():
                if not (dispatch_modes() or is_jit_tracing()):
                    return step(*args)
                with untraced():
                    return step(*args)
        except Exception as bug:
            self.give_up(bug)
            return None

    def clean_up(self, step: Callable[..., object], *args: object) -> None:
        """Like `run`, for a step that is due even after a bug."""
        try:
            hidden = untraced() if dispatch_modes() else _NO_CONTEXT
            with unobserved(), hidden:
                step(*args)
        except Exception as bug:
            self.give_up(bug)

    def give_up(self, bug: Exception) -> None:
        if self.fatal or strict():
            raise bug
        if not self.failed:
            self.unseen[f"{apology(bug)} The rest ran unrecorded."] = None
        self.active, self.failed = False, True
