"""The steps of a rollback. Each runs whatever the others did, and a failure is kept to be told."""

from __future__ import annotations

from collections.abc import Callable


class UndoLog:
    """Steps that are run latest first."""

    def __init__(self) -> None:
        self.failures: dict[str, None] = {}
        """What may have changed, in words."""
        self.displaced: list[object] = []
        """What the steps took out of their containers: the replay's garbage, not yet finalised."""
        self._steps: list[tuple[str, Callable[..., object], tuple[object, ...]]] = []

    def add(self, what: str, step: Callable[..., object], *args: object) -> None:
        self._steps.append((what, step, args))

    def branch(self) -> UndoLog:
        """A log whose steps run at this point of this one, or earlier if asked."""
        inner = UndoLog()
        inner.failures, inner.displaced = self.failures, self.displaced
        self.add("", inner.run)
        return inner

    def fail(self, what: str) -> None:
        self.failures[what] = None

    def run(self, keep: bool = False) -> None:
        """With `keep`, the steps can be run again."""
        steps, self._steps = self._steps, self._steps if keep else []
        for what, step, args in reversed(steps):
            self.attempt(what, step, *args)

    def attempt(self, what: str, step: Callable[..., object], *args: object) -> None:
        """Run one step now."""
        try:
            if (displaced := step(*args)) is not None:
                self.displaced.append(displaced)
        except Exception as problem:
            self.fail(f"{what} could not be put back ({type(problem).__name__})")
