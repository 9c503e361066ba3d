"""What the trainers' callbacks share: check the first steps, then watch or stand aside."""

from __future__ import annotations

import contextlib
import dataclasses
import logging

from ..checking import CheckedRun, checked_on_nan
from ..latest import untold
from ..report import Report

_STEPS_BETWEEN_LOOKS = 200


class CheckOptions:
    """The arguments of a callback."""

    def __init__(
        self,
        steps: int = 3,
        watch: bool = True,
        *,
        auto_replay: bool = True,
        on_nan: str = "continue",
    ) -> None:
        if type(steps) is not int or steps < 1:
            raise ValueError(f"steps must be a whole number from 1, not {steps!r}")
        self.steps, self.watch, self.auto_replay = steps, watch, auto_replay
        self.on_nan = checked_on_nan(on_nan)


class TrainingCheck:
    """One `fit`. It tells of each fault once, and stops the training only if asked to."""

    def __init__(self, options: CheckOptions, logger: logging.Logger, rank: int | None) -> None:
        self._steps, self._watch, self._logger = options.steps, options.watch, logger
        self._prefix = "" if rank is None else f"[rank {rank}] "
        self._done = self._incidents = 0
        self._told: set[object] = set()
        self._run: CheckedRun | None = CheckedRun(
            tell=self._log, auto_replay=options.auto_replay, on_nan=options.on_nan, can_rewind=True
        )

    @property
    def is_replaying(self) -> bool:
        """A replay of a step calls the trainer's callbacks again, and ours must then do nothing."""
        return self._run is not None and self._run.session.monitor.is_explaining

    def suspend(self) -> None:
        if self._run is not None:
            self._run.session.monitor.suspend()

    def recording(self, briefly: bool) -> contextlib.AbstractContextManager[None]:
        return self._run.session.monitor.active(briefly) if self._run else contextlib.nullcontext()

    def end_step(self) -> None:
        self._done += 1
        if self._run is None or self._done < self._steps:
            return
        if self._done == self._steps and not self._watch:
            self.end(None)
        elif self._done == self._steps:
            self._tell(None)
            self._run.session.monitor.lighten()
        elif (
            not self._done % _STEPS_BETWEEN_LOOKS
            or self._run.session.monitor.incidents > self._incidents
        ):
            self._tell(None)

    def end(self, error: BaseException | None) -> None:
        if (run := self._run) is not None:
            try:
                self._tell(error)
            finally:
                self._run = None
                run.stop()

    def _tell(self, error: BaseException | None) -> None:
        assert self._run is not None
        if error is None and not self._run.session.has_incidents:
            return
        report = self._run.report(error)
        self._incidents = self._run.session.monitor.incidents
        if report is not None:
            self._log(report)

    def _log(self, report: Report) -> None:
        findings, hints = (untold(f, self._told, None) for f in (report.findings, report.hints))
        if findings or hints:
            text = str(dataclasses.replace(report, findings=findings, hints=hints))
            self._logger.log(
                logging.WARNING if findings else logging.INFO, "%s%s", self._prefix, text
            )
