"""What a probe is asked, and how it says that it cannot answer."""

from __future__ import annotations

from dataclasses import dataclass


class Untestable(Exception):
    """The message says why a question cannot be answered for this call."""


@dataclass(frozen=True)
class Options:
    """What to ask, and where the samples and the positions lie."""

    causal: bool = False
    batch_axis: int = 0
    time_axis: int = 1
    causal_input: str | int | None = None
    """The name of the input whose later positions must stay unseen, or its place among the tensors."""

    def __post_init__(self) -> None:
        for name in ("batch_axis", "time_axis"):
            if type(axis := getattr(self, name)) is not int or axis < 0:
                raise ValueError(f"{name} must be a whole number from 0, not {axis!r}")
        if type(self.causal_input) not in (str, int, type(None)):
            kind = type(self.causal_input).__name__
            raise ValueError(f"causal_input must be an input's name or its number, not a {kind}")
        if self.is_causal and self.batch_axis == self.time_axis:
            raise ValueError(f"the batch and time cannot both lie on axis {self.batch_axis}")

    @property
    def is_causal(self) -> bool:
        return self.causal or self.causal_input is not None
