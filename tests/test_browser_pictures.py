"""Each kind of picture, as a live JupyterLab shows it in a narrow window. They share one notebook."""

import pytest

from .frontend import expect, run_all

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

TRAINING = """{magic}
opt = torch.optim.SGD({model}.parameters(), lr=0.01)
for i in range(12):
    opt.zero_grad()
    ({model}(images).square().mean() + {shift}).sqrt().backward()
    opt.step()"""
LATE_NAN = "1 - 100 * (i == 11)"
CELLS = {
    "start": """%load_ext ipy_autograd
%config AutogradCheck.try_fixes = False
%config AutogradCheck.time_budget = 100
import torch
import torch.nn.functional as F
from torch import nn
images, tokens = torch.rand(2, 4), torch.rand(2, 300, 8)
encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
tower = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)""",
    "axes": """qkv = nn.Linear(8, 1536)(torch.rand(4, 32, 8)) * 1
loss = qkv[..., :512].square().sum()
qkv[..., 512:1024] *= 2
loss.backward()""",
    "cells": "square = torch.rand(4, 4)\nsquare += square.T",
    "cut": "F.normalize(encoder(images), dim=-1).detach().sum().backward()",
    "deep": """language_model = nn.TransformerEncoder(layer, 12)
opt = torch.optim.SGD(language_model.layers[0].linear1.parameters(), lr=0.1)
objective = language_model(tokens[:, :5]).square().mean()
objective.backward(retain_graph=True)
opt.step()
objective.backward()""",
    "leak": "%autograd_probe --causal layer(tokens)",
    "clean probe": "%autograd_probe tower(images)",
    "healthy": TRAINING.format(magic="%%autograd_check", model="tower", shift="1"),
    "why": "%autograd_why tower",
    "two terms": """%%autograd_check
for i in range(3):
    opt.zero_grad()
    fit = (tower(images) - images).square().mean()
    (fit + 1e-6 * tower[0].weight.abs().sum()).backward()
    opt.step()""",
    "terms": "%autograd_why tower",
    "memory": "%autograd_memory",
    "out of memory": """hidden = language_model(tokens)
scores = hidden.flatten()[:, None, None, None] * hidden.flatten()[:, None, None] * torch.ones(10**6)""",
    "nan": TRAINING.format(magic="%%autograd_check", model="head", shift=LATE_NAN),
    "report": "%autograd_report",
    "watch on": "%autograd_watch on",
    "watch": TRAINING.format(magic="", model="encoder", shift=LATE_NAN),
}
IS_IN_VIEW = """element => {
    const box = element.getBoundingClientRect();
    for (let outer = element.parentElement; outer; outer = outer.parentElement) {
        const room = outer.getBoundingClientRect();
        if (getComputedStyle(outer).overflowX === 'visible' || !outer.closest('.jp-OutputArea')) continue;
        if (box.left < room.left - 1 || box.right > room.right + 1) return false;
        if (box.top < room.top - 1 || box.bottom > room.bottom + 1) return false;
    }
    return box.width > 0 && box.right <= innerWidth;
}"""
SMALLEST_TEXT = """svg => Math.min(...[...svg.querySelectorAll('text')].map((text) => {
    const {a, b} = text.getScreenCTM();
    return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
}))"""


@pytest.fixture(scope="module")
def outputs(server, browser):
    server.write("pictures.ipynb", CELLS.values())
    page = server.open(browser, "pictures.ipynb")
    page.set_viewport_size({"width": 700, "height": 900})
    run_all(page)
    areas = page.locator(".jp-CodeCell .jp-OutputArea")
    yield {name: areas.nth(index) for index, name in enumerate(CELLS)}
    page.context.close()


def assert_whole_and_legible(picture):
    expect(picture).to_be_visible(timeout=5000)
    assert picture.evaluate(IS_IN_VIEW) and picture.evaluate(SMALLEST_TEXT) >= 10.99


def chart(output, title):
    """It is an SVG in a live panel, and an image elsewhere."""
    return output.locator(f'svg[aria-label^="{title}"]:visible, img[alt^="{title}"]:visible')


def test_a_large_tensor_is_drawn_by_its_axes(outputs):
    saved, written = maps = [outputs["axes"].locator(".ag-memory svg").nth(n) for n in range(2)]
    expect(saved).to_contain_text("0:512 of 1536")
    expect(written).to_contain_text("512:1024 of 1536")
    for picture in maps:
        assert_whole_and_legible(picture)
    first, second = (
        one.locator(".ag-cells").last.evaluate("e => [e.getBBox().x, e.getBBox().width]")
        for one in maps
    )
    assert 0 < sum(first) <= second[0] + 0.01
    expect(outputs["axes"].locator(".ag-memory")).to_contain_text("The two are disjoint")


def test_a_small_tensor_is_drawn_by_its_elements(outputs):
    crosses = outputs["cells"].locator(".ag-memory .ag-cross")
    expect(crosses).to_have_count(2)
    assert all(one.evaluate(IS_IN_VIEW) for one in crosses.all())
    expect(outputs["cells"].locator(".ag-memory")).to_contain_text("target[0, 1] is operand[1, 0]")


def test_the_cut_shows_its_op_and_has_the_double_border_of_its_key(outputs):
    cause = outputs["cut"].locator(".node.ag-guilty:visible")
    expect(cause).to_contain_text("F.normalize(…).detach()")
    expect(cause.locator("polygon")).to_have_count(2)
    expect(cause.locator("polygon").last).to_have_css("fill", "none")
    expect(outputs["cut"].locator(".ag-key.ag-guilty")).to_have_css("border-top-style", "double")


@pytest.mark.parametrize("name", ["axes", "cells", "cut", "deep", "leak", "nan", "watch"])
def test_each_graph_opens_with_its_cause_in_view(outputs, name):
    output = outputs[name]
    expect(output.locator(".ag-canvas:visible")).to_have_count(1)
    for tab in output.locator("[data-do=backward], [data-do=chain]").all()[::-1] or [None]:
        if tab:
            tab.dispatch_event("click")
        assert_whole_and_legible(output.locator(".node.ag-guilty:visible"))


def test_fit_keeps_a_deep_graph_legible(outputs):
    output = outputs["deep"]
    output.get_by_role("button", name="Backward graph").click()
    canvas = output.locator(".ag-canvas:visible")
    for is_unfolded in (False, True):
        if is_unfolded:
            canvas.locator(".node.ag-folded:visible").click()
        output.get_by_role("button", name="Fit").click()
        assert canvas.locator("svg:visible").evaluate(SMALLEST_TEXT) >= 9
        assert canvas.evaluate("e => e.scrollHeight - e.clientHeight") <= 1
        assert canvas.locator(".node.ag-guilty:visible").evaluate(IS_IN_VIEW)


@pytest.mark.parametrize("name", ["nan", "report", "watch"])
def test_the_history_shows_its_crosses(outputs, name):
    history = chart(outputs[name], "The loss")
    assert_whole_and_legible(history)
    crosses = history.locator("path[stroke-width]").all()
    assert len(crosses) == 2 and all(cross.evaluate(IS_IN_VIEW) for cross in crosses)


@pytest.mark.parametrize("axis", ["samples", "positions"])
def test_the_grids_of_a_probe_that_finds_a_leak(outputs, axis):
    assert_whole_and_legible(chart(outputs["leak"], f"Which input {axis}"))


@pytest.mark.parametrize(
    ("name", "title"), [("why", "Sizes by layer"), ("clean probe", "Which input samples")]
)
def test_the_pictures_of_a_report_without_findings(outputs, name, title):
    assert_whole_and_legible(chart(outputs[name], title))


def test_the_grid_of_terms_is_shaded_by_size(outputs):
    fit, penalty = (outputs["terms"].locator(".ag-terms tr").nth(n) for n in (1, 2))
    expect(penalty).to_contain_text("tower[0].weight.abs().sum()")
    shade = "e => Number(getComputedStyle(e).backgroundColor.match(/[\\d.]+/g)[3])"
    assert fit.locator("td").last.evaluate(shade) > penalty.locator("td").last.evaluate(shade)


@pytest.mark.parametrize("name", ["memory", "out of memory"])
def test_the_bar_of_memory_fits_and_opens_by_module(outputs, name):
    usage = outputs[name].locator(".ag-usage:visible")
    parts = usage.locator("div[title]").all()
    assert len(parts) > 2 and parts[0].evaluate(IS_IN_VIEW)
    weights = usage.locator("details", has_text="weights of language_model").first
    weights.locator("summary").click()
    expect(weights.get_by_text("language_model.layers").first).to_be_visible()
