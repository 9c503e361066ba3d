"""The panel in real JupyterLab and Notebook 7, in Chromium."""

import subprocess
import sys

import nbformat
import pytest

from .frontend import Server, chromium, command, run_all, use_theme
from .notebooks import read_case
from .test_render import AWKWARD

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

START = "%load_ext ipy_autograd\nimport torch"
BUG = "y = torch.ones(2, 3, requires_grad=True).exp()\ny[0] += 1\nfor i in range(98): y *= 1\ny.sum().backward()"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(autouse=True)
def tidy(server, browser):
    yield
    for context in browser.contexts:
        context.close()
    server.stop_kernels()


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect(locator)


def opened(server, browser, name, cells, app="lab"):
    server.write(name, cells)
    page = server.open(browser, name, app)
    run_all(page)
    return page


def assert_interactive(panel):
    panel.locator(".node.ag-saved:visible").click()
    expect(panel.locator(".ag-row.ag-lit")).to_contain_text("saved here")
    panel.locator(".ag-row.ag-guilty").hover()
    expect(panel.locator(".node.ag-lit:visible")).to_contain_text("written")


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_the_panel(server, browser, app):
    page = opened(server, browser, f"panel-{app}.ipynb", [START, BUG, AWKWARD], app)
    page.on("dialog", lambda dialog: pytest.fail("the user's source ran as script"))
    expect(page.locator(".ag")).to_have_count(2)
    panel, other = page.locator(".ag").all()
    assert panel.bounding_box()["height"] < 750
    expect(other).to_contain_text("</script><b>&")
    assert_interactive(panel)
    expect(other.locator(".ag-lit")).to_have_count(0)

    panel.locator(".node.ag-tensor:visible").first.focus()
    expect(panel.locator(".ag-card:visible")).to_contain_text("stride [3, 1]")
    for said in ("saved here", "written here", "needed here"):
        panel.get_by_label("Next event").click()
        expect(panel.locator(".ag-row.ag-lit")).to_contain_text(said)

    panel.locator(".node.ag-folded:visible").click()
    expect(panel.locator(".ag-canvas:visible")).to_contain_text("version 3")
    panel.get_by_role("button", name="Backward graph").click()
    expect(panel.locator(".ag-canvas:visible")).to_contain_text("sum (loss)")
    picture = panel.locator(".ag-canvas:visible svg")
    before = picture.bounding_box()
    panel.get_by_label("Zoom in").click()
    zoomed = picture.bounding_box()
    assert zoomed["width"] == pytest.approx(before["width"] * 1.3, rel=0.01)
    panel.locator(".ag-canvas:visible").hover(position={"x": 5, "y": 5})
    page.mouse.down()
    page.mouse.move(600, before["y"] + 9, steps=3)
    page.mouse.up()
    assert picture.bounding_box()["x"] > zoomed["x"] + 50
    expect(panel.locator(".ag-memory figure")).to_have_count(2)

    for button, content in (("Copy as Markdown", "### autograd"), ("Copy the fix", ".clone()")):
        panel.get_by_role("button", name=button).first.click()
        assert content in page.evaluate("navigator.clipboard.readText()")

    def brightness(property):
        return sum(
            map(
                float,
                panel.evaluate(
                    f"e => getComputedStyle(e).{property}.match(/[\\d.]+/g).slice(0, 3)"
                ),
            )
        )

    use_theme(page, "dark")
    assert brightness("backgroundColor") < 150 < 600 < brightness("color")
    use_theme(page, "light")
    assert brightness("color") < 150 < 600 < brightness("backgroundColor")


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_the_replay_button_and_reopening(server, browser, app):
    name = f"button-{app}.ipynb"
    settings = "%config AutogradCheck.auto_replay = False\nimport time\nn = 0"
    slow = "n += 1\nwhile n > 1 and open('slow').read(): time.sleep(0.05)\n"
    (server.folder / "slow").write_text("yes")
    page = opened(server, browser, name, [START, settings, slow + BUG], app)
    panel = page.locator(".ag")
    expect(panel).not_to_contain_text("written here")

    page.get_by_role("button", name="Replay").click()
    expect(panel).to_contain_text("s so far")
    command(page, "notebook:interrupt-kernel")
    expect(panel).to_contain_text("you interrupted it")
    (server.folder / "slow").write_text("")
    page.get_by_role("button", name="Replay").click()
    expect(panel).to_contain_text("written here")
    expect(panel).to_contain_text("same result")

    command(page, "docmanager:save")
    page.context.close()
    server.stop_kernels()
    page = server.open(browser, name, app)
    assert_interactive(page.locator(".ag"))
    expect(page.get_by_text("model not found")).to_be_hidden()


@pytest.fixture(scope="module")
def executed(server):
    """A notebook that was run with no front end, so with no widgets either, and is not trusted."""
    import nbclient

    cells = read_case("time_stepping_reuses_graph").cells
    server.write("saved.ipynb", ["%load_ext ipy_autograd", *cells])
    path = server.folder / "saved.ipynb"
    nbformat.write(nbclient.execute(nbformat.read(path, 4)), path)
    return path


def test_untrusted(server, browser, executed):
    panel = server.open(browser, executed.name).locator(".ag")
    expect(panel.locator("img")).to_be_visible()
    assert panel.locator("img").evaluate("image => image.naturalWidth") > 300
    expect(panel.locator("script, style, svg")).to_have_count(0)
    shown = panel.inner_text()
    assert "optimizer.step()" in shown and "Backward graph" not in shown and "window." not in shown


def test_nbconvert_offline(browser, executed):
    subprocess.run(
        [sys.executable, "-m", "nbconvert", "--to=html", executed], check=True, capture_output=True
    )
    page = browser.new_context(offline=True).new_page()
    page.route("http*://**", lambda route: route.abort())
    page.goto(executed.with_suffix(".html").as_uri())
    assert_interactive(page.locator(".ag"))
