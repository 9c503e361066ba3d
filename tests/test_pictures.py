"""What the graphs, the memory maps and the charts say, beyond the cases."""

import dataclasses
import math
import re
from html import escape as html_escape
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ipy_autograd import Report
from ipy_autograd.render import charts, dot, html, memory
from ipy_autograd.report import Dependence, LayerSizes, MemoryMap, Region, Sample
from ipy_autograd.torchapi import layout
from ipy_autograd.torchapi.internals import SEES_SAVED

from . import true_pictures
from .programs import run

SEEDED = {"derandomize": True, "deadline": None, "database": None}
SETUP = "import torch\nfrom torch import nn\nnet = nn.RNNCell(3, 5)\nx = torch.ones(2, 3)"
PROGRAMS = {
    "the name is a view's": """
h = (x * net.bias_ih[0]).view(3, 2)
loss = h.t().square().sum()
h += 1
loss.backward()""",
    "a local of a function that has returned": """
def f():
    h = x * net.bias_ih[0]
    loss = h[:, :2].square().sum()
    h[0] += 1
    return loss
f().backward()""",
    "written through a sibling": """
def f():
    h = x * net.bias_ih[0]
    row = h[0]
    loss = h.t().square().sum()
    row += 1
    return loss
f().backward()""",
    "a view made inside a module": """
flat = nn.Sequential(nn.Flatten(0), nn.Linear(6, 1))
def f():
    h = x * net.bias_ih[0]
    out = flat(h)
    h.relu_()
    return out
f().backward()""",
    "one part of a split": """
h = x * net.bias_ih[0]
parts = h.tensor_split(3, 1)
loss = parts[0].square().sum()
h += 1
loss.backward()""",
    "expanded": "grid = torch.zeros(3).expand(4, 3)\ngrid += 1",
    "a slice of an inference tensor": """
with torch.inference_mode():
    table = torch.ones(4, 3)
net(table[:2])""",
    "a leaf on a larger storage": """
flat = torch.zeros(8)
w = flat[:3].detach().requires_grad_()
w += 1""",
}


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_a_node_has_the_shape_of_the_tensor_that_it_names(source):
    report, variables, _ = run(source, SETUP)
    assert any(dict(node.details).get("shape") for node in report.findings[0].chain.nodes)
    assert true_pictures.problems(report, variables, [SETUP, source], []) == []


def test_an_expanded_view_that_is_older_than_the_recording_owns_nothing():
    (finding,) = run("grid += 1", "grid = torch.zeros(3).expand(4, 3)")[0].findings
    first = finding.chain.nodes[0]
    assert (first.title, first.subtitle) == ("grid", "its elements share memory")


@pytest.mark.skipif(not SEES_SAVED, reason="this torch hides saved tensors")
def test_the_post_mortem_draws_the_weight_and_not_its_transpose(kernel):
    kernel.ok("%config AutogradCheck.auto_replay = False")
    cell = "fc = nn.Linear(3, 5)\nloss = fc(torch.rand(2, 3, requires_grad=True)).sum()\n"
    cell += "with torch.no_grad(): fc.weight += 1\nloss.backward()"
    first = kernel.fail(cell).finding["chain"]["nodes"][0]
    assert (first["title"], dict(first["details"])["shape"]) == ("fc.weight", "[5, 3]")


@pytest.mark.parametrize(
    ("loop", "when", "said"),
    [
        ("for i in range(3):", "True", "one iteration later"),
        ("for i, _ in enumerate('abc'):", "True", "one iteration later"),
        ("for i in [3, 9, 4]:", "i != 9", "in a later iteration"),
        ("for i in range(2):\n  for k in range(3):", "k == 0", "in a later iteration"),
    ],
)
def test_one_iteration_later_only_where_it_is(loop, when, said):
    source = f"y = net(x).sum()\n{loop}\n    if {when}: y.backward()"
    assert run(source, SETUP)[0].findings[0].labels[-1].text == f"needed again here, {said}"


def test_two_replayed_iterations_have_the_counts_of_the_real_run(kernel):
    kernel.ok("%config AutogradCheck.try_fixes = False\n" + SETUP)
    reply = kernel.fail("""
        def one(h):
            h = net(x, h)
            h.sum().backward()
            return h
        h = __import__("time").sleep(1.1)
        for step in range(9):
            h = one(h)
        """)
    assert "two iterations" in reply.replay["reason"]
    assert "frees them (step=0)" in reply.text and "iteration later (step=1)" in reply.text


def test_a_long_way_to_the_loss_unfolds_in_part():
    source = "y = first = net(x)\nfor _ in range(40): y = y + 1\nfirst *= 2\ny.sum().backward()"
    nodes = run(source, SETUP)[0].findings[0].backward.nodes
    summary, rest, *_ = (node.title for node in nodes if node.role == "folded")
    assert (summary, rest) == ("× 38 more ops", "14 ops not drawn")
    assert sum(node.fold == "detail" and node.site is not None for node in nodes) == 24


def test_an_augmented_write_through_data_is_one_write():
    source = "loss = net.weight_ih.square().sum()\nnet.weight_ih.data *= 0.5\nloss.backward()"
    (finding,) = run(source, SETUP)[0].findings
    assert [node.role for node in finding.chain.nodes if node.role in ("written", "folded")] == [
        "written"
    ]


@pytest.mark.parametrize("mode", ["contextlib.nullcontext()", "torch.autograd.detect_anomaly()"])
@pytest.mark.parametrize(
    ("line", "title"),
    [("(p * p.log()).sum().backward()", "log"), ("net(x / 0 * 0).sum().backward()", "truediv|div")],
)
def test_the_op_that_made_a_nan_is_the_cause_in_each_graph(mode, line, title):
    setup = SETUP + "\nimport contextlib\np = nn.Parameter(torch.tensor([0.0, 1.0]))"
    (finding,) = run(f"with {mode}:\n    {line}", setup)[0].findings
    for graph in filter(lambda graph: graph.nodes, (finding.chain, finding.backward)):
        (cause,) = (node for node in graph.nodes if node.label == 0)
        assert cause.title in title.split("|")


def test_nan_in_the_data_does_not_blame_the_layer():
    (finding,) = run("net(x).sum().backward()", SETUP + "\nx[1, 2] = torch.nan")[0].findings
    assert [node.title for node in finding.chain.nodes if node.label == 0] == ["bad data enters"]


def overwritten(base, saved, write):
    """The finding and the variables of a program that saves a view of `x`, and then writes to `x`."""
    source = f"saved = {saved}\nloss = (saved * w).sum()\n{write}\nloss.backward()"
    report, variables, _ = run(source, f"x = {base}\nw = torch.ones((), requires_grad=True)")
    assert Report.from_dict(report.to_dict()) == report
    (finding,) = report.findings
    assert true_pictures.problems(report, variables, [], []) == []
    return finding, variables


def labels_of(picture):
    drawings = (memory.to_svg(picture, region) for region in picture.regions)
    return [", ".join(re.findall(r'"end">([^<]*)', svg)) for svg in drawings]


REAL_SIZES = {
    "fused QKV": (
        (4, 32, 1536), "x[..., :512]", "x[..., 512:1024]",
        ["all 4, all 32, 0:512 of 1536", "all 4, all 32, 512:1024 of 1536"],
    ),
    "heads of a fused QKV": (
        (4, 32, 1536), "x[..., :512].view(4, 32, 8, 64).transpose(1, 2)", "x[..., 1024:]",
        ["all 4, all 32, 0:512 of 1536", "all 4, all 32, 1024:1536 of 1536"],
    ),
    "QKV within each head": (
        (4, 32, 1536), "x.view(4, 32, 8, 3, 64)[..., 0, :]", "x.view(4, 32, 8, 192)[..., 64:128]",
        ["all 4, all 32, all 8, 0:64 of 192", "all 4, all 32, all 8, 64:128 of 192"],
    ),
    "class token": (
        (8, 197, 768), "x[:, 1:]", "x[:, 0]",
        ["all 8, 1:197 of 197, all 768", "all 8, 0 of 197, all 768"],
    ),
    "KV cache": (
        (2, 8, 4096, 128), "x[:, :, :4000]", "x[:, :, 4000]",
        ["all 2, all 8, 0:4000 of 4096, all 128", "all 2, all 8, 4000 of 4096, all 128"],
    ),
    "columns": ((300, 4), "x[:, 2]", "x[:, :2]", ["all 300, 2 of 4", "all 300, 0:2 of 4"]),
    "rotary pairs": (
        (90, 100), "x[:, ::2]", "x[:, 1::2]",
        ["all 90, 0:100:2 of 100", "all 90, 1:100:2 of 100"],
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    ("shape", "saved", "written", "labels"), REAL_SIZES.values(), ids=REAL_SIZES
)
def test_large_disjoint_tensors_are_drawn_apart_by_their_axes(shape, saved, written, labels):
    finding, _ = overwritten(f"torch.zeros{shape}", saved, f"{written} += 1")
    assert finding.situation == "disjoint" and labels_of(finding.memory) == labels
    assert re.search(
        r"lie apart along dim \d\. The two are disjoint", memory.caption(finding.memory)
    )


def test_an_unchecked_write_beside_a_very_large_saved_tensor_is_harmless():
    setup = "x = torch.zeros(2, 8, 4096, 128)\nw = torch.ones((), requires_grad=True)"
    source = "loss = (x[:, :, :4000] * w).sum()\nx.data[:, :, {}] += 1\nloss.backward()"
    assert not run(source.format(4000), setup)[0].findings
    (finding,) = run(source.format(3999), setup)[0].findings
    assert "2,048 elements are used by both" in memory.caption(finding.memory)


@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize(
    "write",
    [
        "x[torch.tensor([3])] = 1",
        "x.index_fill_(0, torch.tensor([3]), 1)",
        "x.masked_fill_(x > 0, 1)",
    ],
)
def test_a_write_by_a_mask_or_by_indices_shows_no_overlap(rows, write):
    picture = overwritten(f"torch.zeros({rows}, 5)", "x[:2]", write)[0].memory
    assert not (picture.crossed or picture.shared or picture.shared_ranges)
    assert "only the bounds of “written”. Whether the two" in memory.caption(picture)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("d[0:36:3] += d[0:24:2]", "Target[0:8:2] and operand[0:12:3] are the same 4 elements"),
        ("d[1:3] += d[:2]", "Target[0] and operand[1] are the same element in memory."),
        (
            "sq += sq.T",
            "3,600 elements in memory, in another order: target[0, 1] is operand[1, 0].",
        ),
        (
            "d[:1].expand(4).add_(1)",
            "4 elements have only 1 place in memory: target[0] is target[1].",
        ),
        ("d[:3].expand(2**22, 3).add_(1)", "12,582,912 elements have only 3 places in memory"),
    ],
)
def test_what_is_said_of_an_overlap(source, said):
    (finding,) = run(source, "d, sq = torch.arange(40.0), torch.rand(60, 60)")[0].findings
    assert said in finding.notes[0] and finding.memory.shared


def test_a_coarse_map_of_an_earlier_release_opens_and_crosses_nothing():
    regions = Region("saved", "saved", ((0, 300),)), Region("written", "written", ((299, 512),))
    report = run(PROGRAMS["expanded"])[0]
    finding = dataclasses.replace(
        report.findings[0], memory=MemoryMap("x", 512, 64, 9, regions, "")
    )
    page = html.to_page(dataclasses.replace(report, findings=(finding,)))
    assert (
        "9 elements in each cell. A cell is coloured if any" in page and "crossed cell" not in page
    )


@st.composite
def bases(draw):
    """Code for a tensor that owns its memory, with its axes in any order there."""
    sizes = st.sampled_from([1, 2, 3, 4, 6, 7, 12, 24, 60, 197, 768])
    shape = draw(
        st.lists(sizes, min_size=1, max_size=4).filter(lambda s: 1 < math.prod(s) < 40_000)
    )
    order = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    strides = [
        math.prod(shape[later] for later in order[order.index(a) + 1 :]) for a in range(len(shape))
    ]
    return f"torch.empty_strided({shape}, {strides}).uniform_(1, 2)"


@st.composite
def views(draw, tensor, repeats):
    """Code for a view of `x`, which is the tensor. With `repeats`, it may show an element twice."""
    code = "x"
    for _ in range(draw(st.integers(1, 4))):
        view = eval(code, {"x": tensor})
        if not view.dim():
            break
        axis, other = (draw(st.integers(0, view.dim() - 1)) for _ in range(2))
        size, before = view.shape[axis], ":, " * axis
        start, step = draw(st.integers(0, size - 1)), draw(st.sampled_from([1, 1, 2, 3, 5]))
        factor = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
        options = [
            f"[{before}{start}:{draw(st.integers(start + 1, size))}:{step}]",
            f"[{before}{start}::{step}]",
            f"[{before}:{start + 1}]",
            f"[{before}{start}]",
            f".transpose({axis}, {other})",
            f".unflatten({axis}, ({factor}, -1))",
        ]
        options += [f".diagonal(0, {axis}, {other})"] if axis != other else []
        options += [".view(-1)"] if view.is_contiguous() else []
        if repeats:
            options += [
                f".unfold({axis}, {min(size, 3)}, {step})",
                f".expand(2, *{list(view.shape)})",
            ]
        code += draw(st.sampled_from(options))
    return code


@settings(max_examples=200, **SEEDED)
@given(bases(), st.data())
def test_the_map_of_an_overwrite_is_true_of_any_shapes_and_strides(base, data):
    saved, written = (
        data.draw(views(eval(base, {"torch": torch}), repeats)) for repeats in (True, False)
    )
    finding, scope = overwritten(base, saved, f"written = {written}\nwritten += 1")
    tensors = scope["saved"], scope["written"]
    assert (finding.situation == "disjoint") == (not true_pictures.shared_by(*tensors))
    if finding.memory is None:
        assert len(true_pictures.shared_by(*tensors)) == scope["x"].numel()
    else:
        assert list(true_pictures.map_problems(finding.memory, scope["x"], *tensors)) == []


@settings(max_examples=300, **SEEDED)
@given(bases(), st.data())
def test_what_is_said_and_drawn_of_an_overlap_is_true_of_any_shapes_and_strides(base, data):
    x = eval(base, {"torch": torch})
    code = data.draw(views(x, repeats=True))
    target = eval(code)
    strides = data.draw(st.permutations(target.stride()))
    reach = sum((size - 1) * step for size, step in zip(target.shape, strides, strict=True))
    assume(reach < x.numel())
    offset = data.draw(st.integers(0, x.numel() - reach - 1))
    setup = f"x = {base}"
    source = f"target = {code}\noperand = x.as_strided(target.shape, {strides}, {offset})\ntarget += operand"
    report, scope, _ = run(source, setup)
    for finding in report.findings:
        tensors = [scope["target"]] + (
            [scope["operand"]] if finding.situation == "operands" else []
        )
        assert list(true_pictures.sentence_problems(finding.notes[0], *tensors)) == []
        assert list(true_pictures.map_problems(finding.memory, scope["x"], *tensors[::-1])) == []


@settings(max_examples=300, **SEEDED)
@given(bases(), st.data())
def test_an_overlap_that_is_worked_out_from_strides_alone_is_the_real_one(base, data):
    x = eval(base, {"torch": torch})
    tensors = [eval(data.draw(views(x, repeats=True)), {"x": x}) for _ in range(2)]
    with mock.patch.object(layout, "EXACT_LIMIT", data.draw(st.sampled_from([0, 100]))):
        found = layout.Layout.of(tensors[0]).overlap(layout.Layout.of(tensors[1]))
    if found is not None:
        listed = found.offsets() if isinstance(found, layout.Layout) else found
        assert sorted(listed) == sorted(true_pictures.shared_by(*tensors))


WRAPPERS = [
    "F.normalize({}, dim=-1)",
    "{}.transpose(0, 1).contiguous().transpose(0, 1)",
    "encoder_of_the_images({})",
    "({} * temperature_of_the_softmax + 1e-6)",
    "torch.cat([{}, images], dim=0)[:2]",
    "blocks['投影 ([\"']({})",
    "torch.where(\n    images > 0,  # (\n    {},\n    images,\n)",
]
CUTS = {
    "{}.detach()": ".detach()",
    "{}.data": ".data",
    "torch.tensor({})": ".tensor(",
    "torch.argmax({}, dim=-1, keepdim=True).float()": ".argmax(",
    "{}.to(device='cpu', dtype=torch.long, non_blocking=False).float()": ".to(",
    "({} > temperature_of_the_softmax * torch.ones_like(images)).float()": " > ",
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@settings(max_examples=80, **SEEDED)
@given(st.lists(st.sampled_from(WRAPPERS), max_size=5), st.sampled_from(list(CUTS)), st.booleans())
def test_the_cause_shows_its_op_in_any_long_expression(wrappers, cut, goes_on):
    setup = "encoder_of_the_images, images = nn.Linear(4, 4), torch.rand(2, 4)\n"
    setup += "temperature_of_the_softmax, blocks = 0.1, {'投影 ([\"': nn.Tanh()}"
    code = "encoder_of_the_images(images)"
    for template in (*wrappers, cut, "F.softmax({}, dim=-1)" if goes_on else "{}"):
        code = template.format(code)
    source = f"features = {code}\nfeatures.sum().backward()"
    report, variables, _ = run(source, setup)
    (finding,) = report.findings
    (cause,) = (node for node in finding.chain.nodes if node.label == 0)
    assert CUTS[cut] in cause.subtitle and len(cause.subtitle) <= 32
    assert html_escape(CUTS[cut]) in dot.to_dot(finding.chain, {0}, "detail")
    assert true_pictures.problems(report, variables, [setup, source], []) == []


def test_a_loss_below_zero_keeps_its_sign():
    samples = [Sample(step, loss, 1.0) for step, loss in enumerate([0.16, -0.2, -0.9, -1.52])]
    bars, ends = re.fullmatch(r" +loss +(\S+) +(.*)", charts.history_lines(samples)[1]).groups()
    assert ends == "0.16 to -1.5" and list(bars) == sorted(bars, reverse=True)
    heights = re.findall(r'cy="([\d.]+)"', charts.history(samples).svg)[:4]
    assert heights == sorted(heights, key=float) and ">-2<" in charts.history(samples).svg


def test_charts_fit_a_narrow_window_and_tell_long_names_apart():
    names = [
        f"base_model.model.layers[{block}].self_attn.{part}_proj.lora_{side}.default"
        for block in range(5)
        for part in "qv"
        for side in "AB"
    ]
    by_layer = charts.by_layer([LayerSizes(name, 1e-9, 0.1) for name in names])
    assert len(set(re.findall(r'"end">([^<]*)', by_layer.svg))) == len(names)
    indices = tuple(range(4000, 4024))
    grid = charts.dependence(Dependence("position", indices[:6], indices, ((1.0,) * 24,) * 6))
    history = charts.history([Sample(1, 1.0, 1.0), Sample(2, 1.0, None)])
    assert all(0 < dot.size_of(picture.svg)[0] <= 500 for picture in (by_layer, grid, history))
