"""The actions of a rollback. Each runs whatever the others did, and a failure is kept to be told."""

from __future__ import annotations

from collections.abc import Callable


class UndoLog:
    """Actions that are run latest first."""

    def __init__(self) -> None:
        self.failures: dict[str, None] = {}
        """What may have changed, in words."""
        self.displaced: list[object] = []
        """What the actions took out of their containers: the replay's garbage, not yet finalised."""
        self._actions: list[tuple[str, Callable[..., object], tuple[object, ...]]] = []

    def add(self, what: str, action: Callable[..., object], *args: object) -> None:
        self._actions.append((what, action, args))

    def branch(self) -> UndoLog:
        """A log whose actions run at this point of this one, or earlier if asked."""
        inner = UndoLog()
        inner.failures, inner.displaced = self.failures, self.displaced
        self.add("", inner.run)
        return inner

    def fail(self, what: str) -> None:
        self.failures[what] = None

    def run(self, keep: bool = False) -> None:
        """With `keep`, the actions can be run again."""
        actions, self._actions = self._actions, self._actions if keep else []
        for what, action, args in reversed(actions):
            self.attempt(what, action, *args)

    def attempt(self, what: str, action: Callable[..., object], *args: object) -> None:
        """Run one action now."""
        try:
            if (displaced := action(*args)) is not None:
                self.displaced.append(displaced)
        except Exception as problem:
            self.fail(f"{what} could not be put back ({type(problem).__name__})")
