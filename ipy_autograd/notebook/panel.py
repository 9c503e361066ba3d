"""Where a report goes: outputs that are updated in a notebook, printed text in a terminal."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import InteractiveShell
from markupsafe import Markup

from ..render import text
from ..report import Fix, Report
from .channels import isolates_outputs

if TYPE_CHECKING:
    from .buttons import Bar

_BLANK = {"text/html": "<span></span>", "text/plain": ""}
_PROGRESS = Markup('<p role="status">{}</p>')


class Panel:
    """The terminal's panel. Nothing printed can be taken back, so each part is printed once."""

    def __init__(self) -> None:
        self._stream = sys.stdout
        self._early: Report | None = None
        self._printed: set[str] = set()
        """The headlines that were printed while the cell was running."""

    @property
    def steps(self) -> tuple[Callable[[Report], None], ...]:
        return self.first_facts, self.lines, self.fixes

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

    def lines(self, report: Report) -> None:
        """Like `diagnosis`, for a report whose fixes are to follow."""
        self.diagnosis(report)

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

    def withdraw(self) -> None:
        """Blank what has been shown. What is shown next goes to the end of the cell's output."""

    def offer(self, report: Report, work: Callable[[], None], busy: Callable[[], bool]) -> None:
        """Offer a button for the work that was left undone."""

    def retire(self, check: Callable[[Fix], Fix] | None = None) -> None:
        """Another panel takes over. If that is for a newer report, `check` marks each stale fix."""


class NotebookPanel(Panel):
    """The report's output and its companion, updated as the steps finish."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._id = uuid.uuid4().hex
        self._shown: Report | None = None
        self._outputs: dict[str, dict[str, str]] = {}
        self._is_latest, self._revision = True, 0
        self._bar: Bar | None = None
        self._risks = ""
        self._graphs = False
        # Progress comes from another thread, whose messages the kernel would give no cell.
        self._parent = getattr(shell.display_pub, "parent_header", None)

    def _transient(self, part: str) -> dict[str, str]:
        return {"display_id": f"{self._id}-{part}"}

    def _publish(self, report: Report, status: str = "") -> None:
        from ..render import html

        self._shown, self._risks = report, ""
        page = html.to_html(report, status, self._graphs, self._id, self._is_latest, self._revision)
        self._output(
            "report", {"text/plain": text.to_text(report, status=status), "text/html": page}
        )
        if report.findings or report.layers or report.dependences or "companion" in self._outputs:
            stills, script = (
                html.companion(report, self._graphs, self._id),
                html.companion_script(self._id),
            )
            self._output(
                "companion",
                {"text/html": stills, "application/javascript": script, "text/plain": ""},
            )
            # JupyterLab prefers the empty LaTeX form, and nbconvert prefers the image.
            sheet = html.sheet(report) if self._graphs and not isolates_outputs() else ""
            image = {"image/svg+xml": sheet, "text/latex": ""} if sheet else {}
            self._output("sheet", {**image, "text/plain": ""})
        elif "sheet" in self._outputs:
            self._output("sheet", {"text/plain": ""})

    def _output(self, part: str, data: dict[str, str]) -> None:
        if data != (before := self._outputs.get(part)):
            self._outputs[part] = data
            self._shell.display_pub.publish(
                data, transient=self._transient(part), update=before is not None
            )

    def first_facts(self, report: Report) -> None:
        self._publish(report, "Replaying to find the lines…")

    def progress(self, message: str) -> None:
        """It goes into the sheet's output, which is blank in a live notebook and small to send."""
        if self._shown is not None:
            if self._parent and hasattr(self._shell.display_pub, "set_parent"):
                self._shell.display_pub.set_parent({"header": self._parent})
            status = f"{self._risks}{message}".strip()
            self._output("sheet", {"text/plain": status, "text/html": _PROGRESS.format(status)})

    def announce(self, risk: str) -> None:
        self._risks += f"{risk[0].upper()}{risk[1:]}. "
        self.progress("")

    def lines(self, report: Report) -> None:
        if report.findings:
            self._publish(report)

    def diagnosis(self, report: Report) -> None:
        self._graphs = True
        self._publish(report)

    def fixes(self, report: Report) -> None:
        self.diagnosis(report)

    def withdraw(self) -> None:
        for part in self._outputs:
            self._shell.display_pub.publish(_BLANK, transient=self._transient(part), update=True)
        self._id, self._outputs, self._shown, self._graphs = uuid.uuid4().hex, {}, None, False

    def offer(self, report: Report, work: Callable[[], None], busy: Callable[[], bool]) -> None:
        from ..render.html import echo
        from .buttons import Bar, caption_for, freeing_actions, rewinding_actions, saving_actions

        def actions(shown: Report) -> dict[str, Callable[[], str]]:
            caption = caption_for(shown)
            return (
                ({caption: run} if caption else {})
                | rewinding_actions(shown)
                | freeing_actions(shown, self._shell.user_ns)
                | saving_actions(shown)
            )

        def run() -> str:
            self._revision += 1
            work()
            if self._bar is not None and self._shown is not None:
                self._bar.offer(actions(self._shown))
                if not isolates_outputs():
                    self._bar.echo(echo(self._shown), f"ag-echo-{self._id}-{self._revision}")
            return ""

        if actions(report):
            self._bar = Bar(busy)
            self._bar.offer(actions(report))
            self._shell.display_pub.publish(self._bar.bundle(), transient=self._transient("bar"))

    def retire(self, check: Callable[[Fix], Fix] | None = None) -> None:
        if check is not None and (report := self._shown) is not None and report.findings:
            findings = tuple(replace(f, fixes=tuple(map(check, f.fixes))) for f in report.findings)
            self._is_latest = False  # the magics now act on another report, so its offers go
            self._publish(
                replace(
                    report, findings=findings, replay=replace(report.replay, offer=""), next_step=""
                )
            )
        if self._bar is not None:
            self._bar.close()
            self._bar = None
            # Or else a dead widget is saved.
            self._shell.display_pub.publish(_BLANK, transient=self._transient("bar"), update=True)


def panel_for(shell: InteractiveShell) -> Panel:
    return NotebookPanel(shell) if hasattr(shell, "kernel") else Panel()
