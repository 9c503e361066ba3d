"""The live panel in real JupyterLab and Notebook 7, in Chromium. The tests share one notebook."""

import nbformat
import pytest

from .frontend import assert_interactive, command, expect, run_all, use_theme
from .notebooks import ROOT, in_step
from .test_render import AWKWARD

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

START = "%load_ext ipy_autograd\nimport torch"
BUG = "y = torch.ones(2, 3, requires_grad=True).exp()\ny[0] += 1\nfor i in range(98): y *= 1\ny.sum().backward()"
RESIDUAL = """
class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
    def forward(self, images):
        activations = self.body(images)
        activations += images
        return activations
residual_network = nn.Sequential(Residual(), *(nn.Conv2d(4, 4, 1) for _ in range(6)))
scores = residual_network(torch.rand(2, 4, 6, 6))
scores.flatten(1).logsumexp(1).mean().backward()
"""
TRANSFORMER = """
language_model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
attention_optimizer = torch.optim.SGD(language_model.layers[0].self_attn.parameters(), lr=0.1)
objective = language_model(torch.rand(2, 5, 8)).square().mean()
objective.backward(retain_graph=True)
attention_optimizer.step()
objective.backward()
"""
TOUR = [
    cell.source
    for cell in nbformat.read(ROOT / "example_notebooks" / "tour.ipynb", 4).cells
    if cell.cell_type == "code" and not cell.source.startswith("%autograd_fix")
][:6]  # as far as the healthy check
MEASURE = """panel => {
    const shown = (e) => e.checkVisibility({visibilityProperty: true});
    const size = (e) => parseFloat(getComputedStyle(e).fontSize) * (e.getScreenCTM?.().a ?? 1);
    const written = [...panel.querySelectorAll(':not(style, script)')].filter(
        (e) => shown(e) && [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim()));
    const box = panel.getBoundingClientRect();
    const boxes = [panel, ...panel.querySelectorAll('.ag-cards, .ag-card, .ag-source, pre')];
    const fix = panel.querySelector('.ag-fix pre');
    return {
        smallest: Math.min(...written.map(size)),
        cut: boxes.filter((e) => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1).length,
        right: box.right,
        toFix: fix ? fix.getBoundingClientRect().bottom - box.top : 0,
    };
}"""


@pytest.fixture(scope="module")
def page(server, browser):
    server.write("live.ipynb", [*TOUR, RESIDUAL, TRANSFORMER, AWKWARD, BUG])
    page = server.open(browser, "live.ipynb")
    page.on("dialog", lambda dialog: pytest.fail("the user's source ran as script"))
    run_all(page)
    yield page
    page.context.close()


@pytest.fixture
def panel(page):
    panel = page.locator(".ag-panel").last
    panel.get_by_role("button", name="Chain").click()
    return panel


def brightness(element, property):
    channels = f"e => getComputedStyle(e).{property}.match(/[\\d.]+/g).slice(0, 3)"
    return sum(map(float, element.evaluate(channels)))


def press(button):
    """Without scrolling there and waiting for the page to settle."""
    button.dispatch_event("click")


@pytest.mark.parametrize("theme", ["dark", "light"])
def test_it_is_readable(page, theme):
    use_theme(page, theme)
    expect(page.locator(".ag-panel")).to_have_count(7)
    for width in (700, 1400):
        page.set_viewport_size({"width": width, "height": 900})
        for panel in page.locator(".ag-panel").all():
            for tab in panel.locator("[data-do=backward], [data-do=chain]").all()[::-1] or [None]:
                tab and press(tab)
                found = panel.evaluate(MEASURE)
                assert found["smallest"] >= 11 and found["cut"] == 0 and found["right"] <= width
            assert found["toFix"] < 600
    dark, light = sorted(("color", "backgroundColor"), reverse=theme == "light")
    assert brightness(panel, dark) < 150 < 600 < brightness(panel, light)
    assert (
        abs(brightness(panel.locator("text:visible").last, "fill") - brightness(panel, "color"))
        < 450
    )


def test_nodes_and_lines_light_each_other(page, panel):
    assert_interactive(panel)
    awkward = page.locator(".ag-panel").nth(5)
    expect(awkward).to_contain_text("</script><b>&")
    expect(awkward.locator(".ag-row.ag-lit")).to_have_count(0)
    panel.locator(".node.ag-tensor:visible").first.click()
    expect(panel.locator(".ag-card:visible")).to_contain_text("stride [3, 1]")
    expect(panel.locator(".ag-row.ag-lit")).to_have_count(0)
    for said in ("saved here", "written here", "needed here"):
        panel.get_by_label("Next event").click()
        expect(panel.locator(".ag-row.ag-lit")).to_contain_text(said)


def test_every_node_shows_its_own_card_and_line(page):
    walk = """panel => [...panel.querySelectorAll('[data-node]')].filter((n) => n.checkVisibility()).map((node) => {
        node.dispatchEvent(new MouseEvent('mouseover', {bubbles: true}));
        const texts = (selector) => [...panel.querySelectorAll(selector)].map((e) => e.textContent);
        const seen = [[...node.querySelectorAll('text')].map((e) => e.textContent),
            texts('.ag-card.ag-shown > b'), texts('.ag-row.ag-lit, .ag-shown .ag-lit').join()];
        node.dispatchEvent(new MouseEvent('mouseout', {bubbles: true}));
        return seen;
    })"""
    with_lines = 0
    for panel in page.locator(".ag-panel").all()[:5]:
        for tab in panel.locator("[data-do=backward], [data-do=chain]").all()[::-1]:
            press(tab)
            for (title, *subtitle), (card,), lit in panel.evaluate(walk):
                assert card.startswith(title.partition("…")[0])
                if subtitle and "(" in subtitle[0]:
                    assert subtitle[0].partition("…")[0].replace("\xa0", " ") in lit
                    with_lines += 1
    assert with_lines > 20
    press(panel.locator("[data-do=backward]"))
    panel.locator(".ag-row").first.hover()
    assert panel.locator(".node.ag-lit:visible").count() > 2  # all of the model's ops


def test_folds_unfold(page, panel):
    panel.locator(".node.ag-folded:visible").click()
    expect(panel.locator("svg:visible").first).to_contain_text("version 3")
    residual = page.locator(".ag-panel").nth(3)
    residual.get_by_role("button", name="Backward graph").click()
    folded, nodes = residual.locator(".node.ag-folded:visible"), residual.locator(".node:visible")
    hidden, before = int(folded.text_content().split()[1]), nodes.count()
    folded.click()
    expect(nodes).to_have_count(before - 1 + hidden)
    residual.get_by_role("button", name="Fold", exact=True).click()
    expect(nodes).to_have_count(before)


def test_fit_shows_all_of_a_large_graph_in_a_narrow_window(page):
    page.set_viewport_size({"width": 700, "height": 900})
    residual = page.locator(".ag-panel").nth(3)
    residual.get_by_role("button", name="Backward graph").click()
    residual.locator(".node.ag-folded:visible").click()
    canvas = residual.locator(".ag-canvas:visible")
    overflow = "e => Math.max(e.scrollWidth - e.clientWidth, e.scrollHeight - e.clientHeight)"
    assert canvas.evaluate(overflow) > 50
    residual.get_by_role("button", name="Fit").click()
    assert canvas.evaluate(overflow) <= 1
    residual.get_by_role("button", name="Chain").click()
    page.set_viewport_size({"width": 1400, "height": 900})


def test_by_keyboard(page, panel):
    keys, cells = page.keyboard, page.locator(".jp-Cell").count()
    panel.locator(".ag-canvas:visible").focus()
    keys.press("Tab")
    focused = panel.locator(".node:focus")
    assert focused.evaluate("e => getComputedStyle(e).outlineStyle") == "solid"
    for key in ("Enter", "Space"):
        panel.locator(".node.ag-folded:visible").focus()
        keys.press(key)
        expect(focused).to_contain_text("version 2")
        expect(panel.locator(".ag-card:visible")).to_contain_text("version 2")
        keys.press("Escape")
        expect(focused).to_contain_text("later writes")
        expect(panel.locator(".ag-card:visible")).to_contain_text("Point at a node")
    picture = panel.locator(".ag-canvas svg:visible")
    for key, axis in (("ArrowRight", "x"), ("ArrowDown", "y")):
        before = picture.bounding_box()[axis]
        keys.press(key)
        assert picture.bounding_box()[axis] == pytest.approx(before - 40, abs=1)

    panel.get_by_text("The rule", exact=True).first.focus()
    for key in ("Enter", "Tab", "Enter"):
        keys.press(key)
    expect(panel.get_by_role("link")).to_have_text("the page on modified-after-save")
    expect(panel.locator(".ag-manual table")).to_be_visible()
    keys.press("Escape")
    expect(panel.locator(".ag-manual")).to_be_hidden()
    keys.press("Escape")
    expect(panel.get_by_role("link")).to_be_hidden()
    assert (
        page.locator(".jp-Cell").count() == cells and not page.locator(".jp-mod-editMode").count()
    )


def test_zoom_drag_and_copy(page, panel):
    panel.get_by_role("button", name="Backward graph").click()
    expect(panel.locator(".ag-canvas:visible")).to_contain_text("sum (loss)")
    picture = panel.locator(".ag-canvas svg:visible")
    before = picture.bounding_box()
    panel.get_by_label("Zoom in").click()
    assert picture.bounding_box()["width"] == pytest.approx(before["width"] * 1.3, rel=0.01)
    for _ in range(3):
        panel.get_by_label("Zoom out").click()
    assert picture.bounding_box()["width"] < 0.7 * before["width"]
    expect(panel.locator(".ag-legend:visible")).to_contain_text("op")
    expect(panel.locator(".ag-legend:visible")).not_to_contain_text("needed")
    panel.locator(".ag-canvas:visible").hover(position={"x": 5, "y": 5})
    before = picture.bounding_box()
    page.mouse.down()
    page.mouse.move(600, before["y"] + 9, steps=3)
    page.mouse.up()
    assert picture.bounding_box()["x"] > before["x"] + 50
    expect(panel.locator(".ag-memory figure")).to_have_count(2)
    for button, content in (("Copy as Markdown", "; device: cpu."), ("Copy the fix", ".clone()")):
        panel.get_by_role("button", name=button).first.click()
        assert content in page.evaluate("navigator.clipboard.readText()")


@pytest.mark.parametrize("app", ["lab", "notebook"])
@pytest.mark.sampled(2)
def test_the_replay_button_and_reopening(server, browser, app):
    name = f"button-{app}.ipynb"
    settings = "%config AutogradCheck.auto_replay = False\n%config AutogradCheck.record_cells = 0\nimport time\nn = 0"
    slow = "n += 1\nwhile n > 1 and open('slow').read(): time.sleep(0.05)\n"
    (server.folder / "slow").write_text("yes")
    server.write(name, [START, settings, BUG, in_step(slow)])
    page = server.open(browser, name, app)
    run_all(page)
    expect(page.locator(".ag-panel")).to_have_count(2)
    panel = page.locator(".ag-panel").last
    expect(panel).not_to_contain_text("written here")
    expect(page.get_by_role("button", name="Replay")).to_have_count(1)

    page.get_by_role("button", name="Replay").click()
    expect(page.locator("[role=status]", has_text="s so far")).to_be_visible()
    command(page, "notebook:interrupt-kernel")
    expect(panel).to_contain_text("you interrupted it")
    (server.folder / "slow").write_text("")
    page.get_by_role("button", name="Replay").click()
    expect(panel).to_contain_text("written here")
    expect(panel).to_contain_text("same result")
    expect(page.locator(".widget-html-content:visible")).to_have_count(0)

    command(page, "docmanager:save")
    page.context.close()
    server.stop_kernels(name)
    assert (server.folder / name).read_text().count('widget-view+json": {') == 1  # no older bar
    page = server.open(browser, name, app)
    assert_interactive(page.locator(".ag-panel").last)
    expect(page.get_by_text("model not found")).to_have_count(1)
    expect(page.get_by_text("model not found")).to_be_hidden()
    expect(page.locator(".jp-OutputArea img:visible")).to_have_count(0)
    page.context.close()


def test_the_buttons_after_a_reload_and_a_restart(server, browser):
    server.write("reload.ipynb", [START, "%config AutogradCheck.auto_replay = False", BUG])
    page = server.open(browser, "reload.ipynb")
    run_all(page)
    replay = page.get_by_role("button", name="Replay")
    expect(replay).to_be_visible()
    command(page, "docmanager:save")
    page.reload()
    replay.click()
    expect(page.locator(".widget-html-content:visible")).to_contain_text("written here")

    run_all(page)
    expect(replay).to_be_visible()
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(page.locator(".jp-OutputArea .jupyter-button:visible")).to_have_count(0)

    command(page, "docmanager:save")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.route(
        "**/api/sessions*",
        lambda route: route.abort() if route.request.method == "POST" else route.continue_(),
    )
    page.reload()
    expect(page.locator(".ag-panel")).to_be_visible()
    expect(page.get_by_text("Loading widget")).to_have_count(1)
    expect(page.get_by_text("Loading widget")).to_be_hidden()
    page.context.close()


MODEL = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)

    def forward(self, x, late):
        y = self.fc(x).tanh()
        if late:
            y *= 2
        return y
"""
TRAIN = """for step in range(3):
    opt.zero_grad()
    state = net(state, step == 1)
    state.sum().backward()
    opt.step()
    state = state.detach()
print("trained", int(opt.state[net.fc.weight]["step"]))"""


@pytest.mark.parametrize("where", ["cell", "file"])
def test_following_a_fix_gives_a_clean_run_and_keeps_the_training(server, browser, where):
    (server.folder / "model.py").write_text("from torch import nn\n\n\n" + MODEL)
    cells = [
        START + "\nfrom torch import nn",
        MODEL if where == "cell" else "from model import Net",
        "net = Net()\nopt = torch.optim.Adam(net.parameters())\nstate = torch.ones(2)",
        TRAIN,
        "%autograd_fix 1",
    ]
    server.write(f"{where}.ipynb", cells)
    page = server.open(browser, f"{where}.ipynb")
    command(page, "notebook:run-all-cells")
    panel = page.locator(".ag-panel")
    expect(page.locator(".jp-CodeCell").nth(4)).to_contain_text("%%autograd_steps")
    expect(panel.locator(".ag-grade").first).to_have_text("same result")
    expect(panel).to_contain_text("leave out the backward pass that failed")  # `state` has moved on
    if where == "file":
        expect(panel).to_contain_text("First save this edit in model.py")
        page.get_by_role("button", name="Save fix 1 in model.py").click()
        expect(page.get_by_text("Saved. To go on")).to_be_visible()
        assert "y = y * 2" in (server.folder / "model.py").read_text()
    page.locator(".jp-CodeCell .jp-InputPrompt").last.click()
    command(page, "notebook:run-cell")
    expect(page.locator(".jp-CodeCell").last.locator(".jp-OutputArea")).to_have_text("trained 2\n")
    page.context.close()


LIVE_PLOT = """
%autograd_watch on
from IPython.display import clear_output
import matplotlib.pyplot as plt
net = torch.nn.Linear(3, 1); opt = torch.optim.Adam(net.parameters()); losses = []
for step in range(16):
    loss = (net(torch.ones(2, 3)) * (step - 11)).square().sum().sqrt()
    opt.zero_grad(); loss.backward(); opt.step(); losses.append(loss.item())
    if step % 5 == 0:
        clear_output(wait=True); plt.plot(losses); plt.show()
"""


def test_a_nan_is_shown_below_a_live_plot_and_its_button_rewinds(server, browser):
    server.write("plot.ipynb", [START, LIVE_PLOT])
    page = server.open(browser, "plot.ipynb")
    run_all(page)
    panel, plot = page.locator(".ag-panel"), page.locator(".jp-RenderedImage img")
    expect(panel).to_have_count(1)
    expect(panel).to_contain_text("after 11 steps of opt")
    assert plot.bounding_box()["y"] < panel.bounding_box()["y"]
    page.get_by_role("button", name="Rewind to the last good step").click()
    expect(page.locator(".ag-button-bar")).to_contain_text("The training is back")
    page.context.close()
