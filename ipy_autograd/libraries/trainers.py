"""The trainers whose runs the steps of a fix can resume."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from ..patches import package_of
from . import huggingface, pytorch_lightning


class Library(Protocol):
    """What the module of such a library provides."""

    TRAINS: str
    """The method that trains."""
    RESUME_KEYWORD: str
    """The keyword with which that method takes a checkpoint."""
    RESUME_POSITION: int
    """The position of that parameter."""

    def output_folder(self, trainer: Any) -> str: ...

    def save_checkpoint(self, trainer: Any, folder: str) -> str: ...

    def hooks_that_ran(self, trainer: Any) -> list[tuple[object, str]]:
        """By owner and name, the hooks that the run had passed, and that resuming calls again."""

    def finished_steps(self, trainer: Any) -> int: ...

    def epoch(self, trainer: Any) -> int:
        """The running one, as the library's own logs count."""

    def saved_progress(self, trainer: Any) -> Callable[[Any], None]:
        """A function that takes the trainer's counts back to today's."""

    def lost_by_resuming(self, trainer: Any) -> str: ...


def library_of(trainer: object) -> Library | None:
    packages = {package_of(kind) for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"}
    if "transformers" in packages:
        return huggingface
    return None if packages.isdisjoint(pytorch_lightning.PACKAGES) else pytorch_lightning
