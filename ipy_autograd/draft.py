"""A report while it is being written."""

from __future__ import annotations

import dataclasses
from typing import Any

from .replay.transaction import Replayer
from .report import Report


class Draft:
    """Keeps the notes, and what is known of the rollbacks, across the changes to one report."""

    def __init__(self) -> None:
        self.report = Report()
        self.notes: dict[str, None] = {}
        self.shift = ""
        """A note on the loop counts of the latest replay."""
        self._restored = self._verified = True

    def update(self, note: str = "", **changes: Any) -> Report:
        self.notes[note] = None
        replay = changes.pop("replay", self.report.replay)
        replay = dataclasses.replace(replay, restored=self._restored, verified=self._verified)
        notes = tuple(filter(None, (*self.notes, self.shift)))
        self.report = dataclasses.replace(self.report, replay=replay, notes=notes, **changes)
        return self.report

    def note_rollbacks(self, replayer: Replayer | None) -> Report:
        if replayer is not None:
            self.notes.update(replayer.harm | replayer.remarks)
            self._restored &= not replayer.harm
            self._verified &= replayer.verifier.is_complete
        return self.update()
