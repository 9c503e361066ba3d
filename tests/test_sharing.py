"""Saved panels: untrusted, beside live and older ones, and exported."""

import dataclasses

import nbclient
import nbconvert
import nbformat
import pytest

from ipy_autograd.render import html
from ipy_autograd.report import Answer, ModuleRow

from .frontend import assert_interactive, command, expect
from .golden import GOLDEN
from .notebooks import as_notebook
from .programs import run
from .test_browser import BUG, START
from .test_render import AWKWARD

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

FIRST_RELEASE = GOLDEN / "schema1" / "panel.html"
STYLES = """root => [root, ...root.querySelectorAll('*')].map((e) => {
    const style = getComputedStyle(e);
    return ['display', 'color', 'background', 'font', 'padding', 'margin', 'fill', 'border'].map((p) => style[p]).join();
})"""
PLUMBING = ("<", "{", "=>", "window.", "Backward graph", "Copy", "Point at")


def output(markup):
    return nbformat.v4.new_output("display_data", {"text/html": markup})


def other_reports():
    """A report without a culprit, and a table of modules. Both have a hint."""
    report = run(BUG)[0]
    (finding,) = report.findings
    hints = (dataclasses.replace(finding, headline="`head` gets no gradient"),)
    unsure = dataclasses.replace(finding, culprit=None, suspects=(finding.culprit,), fixes=())
    no = Answer("no", True, "it is frozen", finding.culprit)
    rows = (ModuleRow("net", 2, 9, *[Answer("yes")] * 4), ModuleRow("fc", 2, 9, *[no] * 4))
    yield dataclasses.replace(report, findings=(unsure,), hints=hints, next_step="Run it again.")
    yield dataclasses.replace(report, findings=(), hints=hints, modules=rows)


def assert_whole(text):
    said = " ".join(text.split())
    for part in ("Suspect, unproven: y[0] += 1", "Run it again.", "was recorded."):
        assert part in said
    assert said.count("Hint [modified-after-save]: head gets no gradient") == 2
    assert "[1] it is frozen: y[0] += 1" in said


@pytest.fixture(scope="module")
def saved():
    """Run with no front end, so not trusted. The last cells hold outputs made elsewhere."""
    notebook = nbclient.execute(as_notebook([START, BUG, AWKWARD]))
    unsure, table = other_reports()
    for outputs in (
        [output(html.to_html(unsure)), output(html.companion(unsure)), output(html.to_html(table))],
        [output(FIRST_RELEASE.read_text(encoding="utf-8"))],
    ):
        notebook.cells.append(nbformat.v4.new_code_cell("pass", outputs=outputs))
    notebook.cells[-2].outputs[1].data["application/javascript"] = html.companion_script("page")
    return notebook


def exported(browser, cells, scripts=True, **options):
    notebook = nbformat.v4.new_notebook(cells=cells)
    markup = nbconvert.HTMLExporter(**options).from_notebook_node(notebook)[0]
    page = browser.new_page(java_script_enabled=scripts)
    page.route("**/*", lambda route: route.abort())
    page.on("dialog", lambda dialog: pytest.fail("the user's source ran as script"))
    page.set_content(markup)
    return page


def test_untrusted_and_beside_a_live_panel(server, browser, saved):
    notebook = nbformat.v4.new_notebook(
        cells=[*as_notebook([f"{START}\n{BUG}"]).cells, *saved.cells], metadata=saved.metadata
    )
    nbformat.write(notebook, server.folder / "untrusted.ipynb")
    page = server.open(browser, "untrusted.ipynb")
    still, others, old = (page.locator(".jp-OutputArea").nth(index) for index in (2, 4, 5))

    def look():
        widths = still.locator("img:visible").evaluate_all(
            "images => images.map((image) => [image.naturalWidth, image.width])"
        )
        assert len(widths) == 3 and all(natural == shown > 20 for natural, shown in widths)
        report = "".join(still.locator(".ag-report, .ag-stills").all_inner_texts())
        assert "written here" in report and "The memory behind" in report
        assert not [part for part in PLUMBING if part in report]
        assert_whole(others.inner_text())
        expect(old.locator("img")).to_be_visible()
        return still.evaluate(STYLES), old.evaluate(STYLES)

    expect(still.locator("img")).to_have_count(3)
    before = look()
    command(page, "notebook:run-cell")
    expect(page.locator(".ag-panel .ag-fix")).not_to_have_count(0)
    assert_interactive(page.locator(".ag-panel"))
    assert look() == before

    page.evaluate("void window.jupyterapp.commands.execute('notebook:trust')")
    page.get_by_role("button", name="Trust").click()
    expect(page.locator(".ag-panel")).to_have_count(4)
    assert_interactive(still.locator(".ag-panel"))
    expect(page.locator(".jp-OutputArea img:visible")).to_have_count(0)
    assert_whole(others.inner_text())
    old.locator(".node.ag-guilty:visible").click()
    expect(old.locator(".ag-row.ag-lit")).to_contain_text("its base is written")
    page.context.close()


def test_an_export_is_live_offline_and_no_release_restyles_the_other(browser, saved):
    *new, old = saved.cells
    pages = [exported(browser, cells) for cells in (saved.cells, new, [old])]
    both, only_new, only_old = pages
    for alone, selector in ((only_new, ".ag-panel"), (only_old, ".ag")):
        styles = [page.locator(selector).first.evaluate(STYLES) for page in (both, alone)]
        assert styles[0] == styles[1]
    assert_interactive(both.locator(".ag-panel").first)
    expect(only_new.locator("img:visible")).to_have_count(0)
    assert_whole(both.inner_text("body"))
    for page in pages:
        page.close()


@pytest.mark.parametrize("options", [{"scripts": False}, {"sanitize_html": True}], ids=str)
def test_an_export_without_scripts_has_its_pictures(browser, saved, options):
    page = exported(browser, saved.cells[:2], **options)
    expect(page.locator("img:visible")).to_have_count(1)
    assert page.locator("img:visible").bounding_box()["height"] > 150
    page.close()


def test_a_sanitised_export_is_a_clean_report(browser, saved):
    page = exported(browser, saved.cells[:-1], sanitize_html=True)
    bug, awkward, others = (
        "".join(area.locator(".jp-RenderedHTML").all_inner_texts())
        for area in page.locator(".jp-OutputArea").all()
    )
    assert not [part for part in PLUMBING if part in bug + others]
    assert "y[0] += 1 ✗ written here" in bug and "Fix 1" in bug and "device: cpu" in bug
    assert "</script><b>&" in awkward and "window." not in awkward
    assert_whole(others)
    page.close()


@pytest.mark.parametrize("scripts", [True, False])
def test_a_saved_page_has_its_pictures_with_and_without_scripts(browser, scripts):
    page = browser.new_page(java_script_enabled=scripts)
    page.set_content(html.to_page(run(BUG)[0]))
    expect(page.locator("img:visible")).to_have_count(0 if scripts else 3)
    expect(page.locator("svg:visible")).to_have_count(3 if scripts else 0)
    page.close()
