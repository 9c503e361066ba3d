"""`pytest --autograd-check`. Until a test is checked, this does nothing and imports no torch."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pluggy
import pytest

from ..checking import CheckedRun
from ..render.words import counted, hint_line
from ..rules import classify

_MARKER = "autograd_check"
_REPORT = "_autograd_report"
_RUN = "_autograd_run"
_HINTS = "autograd hints"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("autograd")
    group.addoption(
        "--autograd-check",
        action="store_true",
        help="record each test, and fail it on an autograd fault",
    )
    group.addoption(
        "--autograd-watch",
        action="store_true",
        help="the same, but record a long test only lightly",
    )
    group.addoption(
        "--autograd-no-replay",
        action="store_true",
        help="run no code twice, not even the step of a NaN under --autograd-watch",
    )


def pytest_configure(config: pytest.Config) -> None:
    line = f"{_MARKER}(enabled=True): turn ipy_autograd's check on or off for this test"
    config.addinivalue_line("markers", line)


def _is_checked(item: pytest.Item) -> bool:
    if marker := item.get_closest_marker(_MARKER):
        return bool(marker.args[0] if marker.args else marker.kwargs.get("enabled", True))
    return item.config.getoption("autograd_check") or item.config.getoption("autograd_watch")


# The old style of wrapper: this module is loaded into whichever pytest the user has.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, pluggy.Result[None], None]:
    if not _is_checked(item):
        yield
        return
    option = item.config.getoption
    run = CheckedRun(option("autograd_watch"), auto_replay=not option("autograd_no_replay"))
    vars(item)[_RUN] = run
    outcome = yield
    del vars(item)[_RUN]
    error = outcome.excinfo[1] if outcome.excinfo else None
    caught = getattr(item, "_excinfo", None)  # unittest has kept the error for later
    vars(item)[_REPORT] = run.finish(error or (caught[0].value if caught else None))


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pluggy.Result[pytest.TestReport], None]:
    report = vars(item).pop(_REPORT, None)
    if (run := vars(item).get(_RUN)) and call.excinfo and classify(call.excinfo.value):
        report = run.report(call.excinfo.value)  # a subtest has failed, and the test goes on
    fails = report and report.findings and not (call.excinfo or getattr(item, "_excinfo", None))
    if fails:  # as an exception, so that `xfail` covers it
        with pytest.raises(pytest.fail.Exception) as call.excinfo:
            pytest.fail(str(report), pytrace=False)
    outcome = yield
    if report is not None and not fails and report.findings:
        outcome.get_result().sections.append(("autograd", str(report)))
    elif report is not None and not report.findings and report.hints:
        outcome.get_result().sections.append((_HINTS, "\n".join(map(hint_line, report.hints))))


def pytest_terminal_summary(terminalreporter: Any) -> None:
    tests: dict[str, list[str]] = {}
    for result in (one for results in terminalreporter.stats.values() for one in results):
        for title, text in getattr(result, "sections", ()):
            if title == _HINTS:
                for hint in text.split("\n"):
                    tests.setdefault(hint, []).append(result.nodeid)
    if tests:
        terminalreporter.section(_HINTS)
    for hint, names in tests.items():
        others = f" and {counted(len(names) - 1, 'more test')}" if names[1:] else ""
        terminalreporter.line(f"{names[0]}{others}\n  {hint}")
