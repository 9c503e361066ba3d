"""Where a report goes: outputs that are updated in a notebook, printed text in a terminal."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import InteractiveShell

from ..render import text
from ..report import Report

if TYPE_CHECKING:
    from .buttons import Bar

_STALE = "A newer report has taken the place of this one."


class Panel:
    """The terminal's panel. Nothing printed can be taken back, so each part is printed once."""

    def __init__(self) -> None:
        self._stream = sys.stdout
        self._early: Report | None = None
        self._printed: set[str] = set()
        """The headlines that were printed while the cell was running."""

    @property
    def steps(self) -> tuple[Callable[[Report], None], ...]:
        return self.first_facts, self.diagnosis, self.fixes

    def first_facts(self, report: Report) -> None:
        self._early = report

    def progress(self, message: str) -> None:
        """May be called from another thread."""
        if self._early is not None:
            message = f"autograd: {self._early.findings[0].headline}\n  {message}"
            self._early = None
        print(f"  {message}".lstrip(" "), file=self._stream, flush=True)

    def announce(self, risk: str) -> None:
        print(f"autograd: {risk}.", file=self._stream, flush=True)

    def diagnosis(self, report: Report) -> None:
        self._early = None
        fresh = tuple(f for f in report.findings if f.headline not in self._printed)
        self._printed.update(finding.headline for finding in fresh)
        if fresh or not report.findings:
            shown = text.for_stream(replace(report, findings=fresh), self._stream, fixes=False)
            print(shown, file=self._stream, flush=True)

    def fixes(self, report: Report) -> None:
        if shown := text.for_stream(report, self._stream, diagnosis=False):
            print(shown, file=self._stream, flush=True)

    def offer(self, report: Report, work: Callable[[], None], busy: Callable[[], bool]) -> None:
        """Offer a button for the work that was left undone."""

    def retire(self, is_stale: bool = False) -> None:
        """Another panel takes over. `is_stale` says that it is for a newer report."""


class NotebookPanel(Panel):
    """The report's output and its companion, updated as the steps finish."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._id = uuid.uuid4().hex
        self._shown: Report | None = None
        self._companion = ""
        self._bar: Bar | None = None
        self._risks = ""
        self._graphs = False
        # Progress comes from another thread, whose messages the kernel would give no cell.
        self._parent = getattr(shell.display_pub, "parent_header", None)

    def _transient(self, part: str) -> dict[str, str]:
        return {"display_id": f"{self._id}-{part}"}

    def _publish(self, report: Report, status: str = "") -> None:
        from ..render.html import to_html

        status = f"{self._risks} {status}".strip()
        data = {"text/plain": text.to_text(report, status=status)}
        data["text/html"] = to_html(report, status=status, graphs=self._graphs, key=self._id)
        update, self._shown = self._shown is not None, report
        self._shell.display_pub.publish(data, transient=self._transient("report"), update=update)
        if report.findings or self._companion:
            self._publish_companion(report)

    def _publish_companion(self, report: Report) -> None:
        from ..render.html import companion, companion_script

        html = companion(report, self._graphs, self._id)
        if html != self._companion:
            script = companion_script(self._id)
            data = {"text/html": html, "application/javascript": script, "text/plain": ""}
            update, self._companion = bool(self._companion), html
            transient = self._transient("companion")
            self._shell.display_pub.publish(data, transient=transient, update=update)

    def first_facts(self, report: Report) -> None:
        self._publish(report, "Replaying to find the lines…")

    def progress(self, message: str) -> None:
        if self._shown is not None:
            if self._parent and hasattr(self._shell.display_pub, "set_parent"):
                self._shell.display_pub.set_parent({"header": self._parent})
            self._publish(self._shown, message)

    def announce(self, risk: str) -> None:
        self._risks += f"{risk[0].upper()}{risk[1:]}. "
        self.progress("")

    def diagnosis(self, report: Report) -> None:
        self._graphs, self._risks = True, ""
        self._publish(report)

    def fixes(self, report: Report) -> None:
        if report != self._shown or report.findings:
            self._publish(report)

    def offer(self, report: Report, work: Callable[[], None], busy: Callable[[], bool]) -> None:
        from .buttons import Bar, caption_for

        if caption := caption_for(report):
            self._bar = Bar(caption, work, busy)
            self._shell.display_pub.publish(self._bar.bundle(), transient=self._transient("bar"))

    def retire(self, is_stale: bool = False) -> None:
        if (
            is_stale
            and self._shown is not None
            and (stale := _as_stale(self._shown)) != self._shown
        ):
            self._publish(stale)
        if self._bar is not None:
            self._bar.close()
            self._bar = None
            blank = {"text/html": "<span></span>", "text/plain": ""}  # or a dead widget is saved
            self._shell.display_pub.publish(blank, transient=self._transient("bar"), update=True)


def _as_stale(report: Report) -> Report:
    """Without its offers: the magics now act on another report."""
    findings = tuple(
        replace(finding, fixes=tuple(replace(fix, stale=_STALE) for fix in finding.fixes))
        for finding in report.findings
    )
    return replace(report, findings=findings, replay=replace(report.replay, offer=""), next_step="")


def panel_for(shell: InteractiveShell) -> Panel:
    return NotebookPanel(shell) if hasattr(shell, "kernel") else Panel()
