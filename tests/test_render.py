"""Text, HTML, Markdown, DOT and JSON."""

import json
import re
import xml.dom.minidom

import pytest
from wcwidth import wcswidth

from ipy_autograd import Report
from ipy_autograd.render import dot, html, markdown, text

from . import golden
from .golden import GOLDEN
from .kernel import ANSI
from .notebooks import read_case
from .programs import run

AWKWARD = (
    """
bag = {"</script><b>&'\\"`$x$": torch.ones(3, requires_grad=True).exp()}
隐藏 = lambda: "```\\\\N</style>" and [t.add_(1) for t in bag.values()]\t# <img src=x onerror=alert(1)> \x1b[31m
隐藏()
sum(bag.values()).sum().backward()  # """
    + "long " * 200
)


@pytest.fixture(scope="module")
def awkward():
    return run(AWKWARD)[0]


@pytest.mark.parametrize(
    "name", ["time_stepping_reuses_graph", "padding_mask_overlap_on_last_batch"]
)
def test_whole_text(kernel, name):
    kernel.ok("%config AutogradCheck.time_budget = 100", silent=True)  # the machine may be busy
    for cell in read_case(name).cells:
        reply = kernel.run(cell)
    shown = re.sub(r"in \d+\.\d s", "in 0.1 s", reply.panels[-1]["text/plain"]) + "\n"
    assert 12 <= shown.count("\n") <= 25
    golden.compare_text(name, shown, kernel.report()["notes"])


def _within(old, new):
    """A later release may add keys."""
    if isinstance(old, dict):
        return all(key in new and _within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return all(_within(*pair) for pair in zip(old, new, strict=True))
    return old == new


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("schema1/*.json")), ids=lambda path: path.stem)
def test_a_report_saved_by_the_first_release_opens_whole(path):
    data = json.loads(path.read_text())
    report = Report.from_dict(data)
    for finding, loaded in zip(data["findings"], report.findings, strict=True):
        for fix, migrated in zip(finding["fixes"], loaded.fixes, strict=True):
            steps = " ".join(f"{step.source} {step.note}" for step in migrated.steps)
            assert all(f"cell {cell} " in steps for cell in fix.pop("rerun"))
            assert fix.pop("reset", "") in steps and fix.pop("zero_grad") == ("Zero the" in steps)
            assert all(name in migrated.loses for name in fix.pop("remakes", ()))
    assert _within(data, report.to_dict())
    for finding in report.findings:
        assert finding.culprit.user_frame.source.strip()[:40] in str(report)
        assert "<svg" in html.to_page(report) and finding.kind in markdown.to_markdown(report)


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("release_0.3/*")), ids=lambda path: path.stem)
def test_a_report_saved_by_release_0_3_opens_whole(path):
    data = json.loads(path.read_text())
    report = Report.from_dict(data)
    assert _within(data, report.to_dict()) and "<svg" in html.to_page(report)
    for fix in (fix for finding in report.findings for fix in finding.fixes):
        assert fix.note in " ".join(str(report).split())


@pytest.mark.parametrize(
    "data", [{}, [], {"schema": 2}, {"schema": 1, "findings": [{}]}, {"schema": 1, "replay": 3}]
)
def test_other_data_is_refused(data):
    with pytest.raises(ValueError, match="ipy_autograd report"):
        Report.from_dict(data)


def test_awkward_source_stays_text(awkward):
    page = html.to_html(awkward)
    assert (page.count("</script>"), page.count("</style>"), page.count("-->")) == (1, 2, 1)
    assert "<img src=x" not in page
    finding = awkward.findings[0]
    (svg,) = dot.lay_out([dot.to_dot(finding.chain, set(), "detail")])
    words = "".join(
        n.firstChild.data for n in xml.dom.minidom.parseString(svg).getElementsByTagName("text")
    )
    assert "</script><b>&" in words and "t.add_(1)" in words
    assert "\x1b" not in text.to_text(awkward)
    lines = markdown.to_markdown(awkward).splitlines()
    assert lines[2] == "````text" and "````" in lines[3:]


@pytest.mark.parametrize("columns", [40, 70, 120])
def test_lines_fit_and_underlines_align(awkward, columns):
    lines = text.to_text(awkward, columns).splitlines()
    assert max(map(wcswidth, lines)) <= columns
    index = next(i for i, line in enumerate(lines) if "^^^" in line)
    assert lines[index].index("^") == wcswidth(lines[index - 1].partition("t.add_(1)")[0])


def test_colour_only_on_a_terminal_that_wants_it(awkward, monkeypatch):
    class Terminal:
        encoding = "ascii"

        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = text.for_stream(awkward, Terminal())
    monkeypatch.setenv("NO_COLOR", "1")
    assert coloured != text.for_stream(awkward, Terminal()) == ANSI.sub("", coloured)
    assert coloured.isascii()


def test_without_a_layout_engine_it_says_what_to_install(awkward, monkeypatch):
    monkeypatch.setattr(dot, "_WORKER", "import no_such_engine")
    monkeypatch.setenv("PATH", "")
    dot._laid_out.clear()
    page = html.to_html(awkward)
    assert "install Graphviz" in page and "<svg" not in page and "add_" in page


def test_autograd_report(kernel, tmp_path):
    first = kernel.fail("y = torch.ones(3, requires_grad=True).exp()\ny += 1\ny.sum().backward()")
    assert kernel.ok("%autograd_report").text == first.text
    for name in ("r.html", "r.md", '"my r.JSON"'):
        assert "Saved" in kernel.ok(f"%autograd_report {name}").printed
    assert json.loads((tmp_path / "my r.JSON").read_text()) == first.report
    assert "+y = y + 1" in (tmp_path / "r.md").read_text()
    assert not re.search(r'(src|href)="http', (tmp_path / "r.html").read_text())
    (tmp_path / "folder.md").mkdir()
    for name, said in (
        ("r.pdf", "end it in"),
        ("no/r.md", "does not exist"),
        ("folder.md", "cannot write"),
    ):
        assert said in kernel.run(f"%autograd_report {name}").printed
