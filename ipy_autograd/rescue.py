"""What a recorded run does at a pass that is not finite: keep the last good state, or stop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from .capture import running_frames
from .errors import contained
from .record.evidence.health import Growth
from .record.evidence.ledger import Ledger, Nan
from .recovery.last_good import LastGood

_MOST_COPIES = 4
"""A run that has got over this many bad passes skips them by itself, and gets no further copy."""
_STOPPED = "the loss or a gradient is not finite, so the run was stopped before the update"


class Rescue:
    """For one run."""

    def __init__(self) -> None:
        self.keeps_state = self.stops = self.has_stopped = False
        self.on_good_state: Callable[[LastGood], None] | None = None
        """Is called at the bad pass, while the live objects still hold that state."""
        self.last_good: LastGood | None = None
        self._copies = self._passes = 0
        self._is_lost = self._must_stop = False

    def note_pass(
        self,
        ledger: Ledger,
        leaves: Sequence[torch.Tensor],
        roots: Collection[int],
        is_reported: bool,
        nan: Nan,
    ) -> None:
        """`is_reported` says that this pass gets a finding, which may be that the loss diverges."""
        has_diverged = any(type(ledger.incidents.get(key)) is Growth for key in ledger.urgent)
        if is_reported:
            self._copies, self._is_lost = 0, has_diverged  # such weights are not good
        self._must_stop = self.stops and nan is not Nan.NONE
        is_news = is_reported and nan is not Nan.NONE and not has_diverged
        if self._must_stop or is_news or (nan is Nan.SPOILS and self._has_got_over(ledger)):
            with contained():
                frames = running_frames(roots, False)
                self.last_good = LastGood(ledger, leaves, list(frames), list(frames.values()))
                self._keep(self.last_good, nan)
            self._copies, self._passes = self._copies + 1, ledger.timeline.passes

    def _keep(self, last_good: LastGood, nan: Nan) -> None:
        if self.on_good_state and last_good.was_good and (self.stops or nan is Nan.SPOILS):
            self.on_good_state(last_good)
        if self.keeps_state and (self.stops or nan is Nan.SPOILS):
            last_good.keep(is_stopped=self.stops)
        else:
            last_good.close(is_stopped=self.stops)

    def _has_got_over(self, ledger: Ledger) -> bool:
        """Whether finite passes have followed the last bad one, so that its copy is out of date."""
        is_next, self._passes = ledger.timeline.passes == self._passes + 1, ledger.timeline.passes
        if self._is_lost or is_next or self._copies >= _MOST_COPIES or self.last_good is None:
            return False
        self._is_lost = self.last_good.is_spoilt or not self.last_good.was_good
        return not self._is_lost

    def stop_if_due(self) -> None:
        if self._must_stop:
            self._must_stop, self.has_stopped = False, True
            raise FloatingPointError(_STOPPED)

    def end_run(self) -> None:
        if self.last_good is not None:
            self.last_good.end_run()
