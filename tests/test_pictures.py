"""What the graphs and the iteration counts say, beyond the cases."""

import re

import pytest

from ipy_autograd.render import memory
from ipy_autograd.torchapi.internals import SEES_SAVED

from . import true_pictures
from .programs import run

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


@pytest.mark.parametrize(
    ("source", "said", "is_crossed"),
    [
        ("grid = torch.zeros(3).expand(4, 3)\ngrid += 1", "several indices", True),
        (
            "big = torch.ones(90, 100, requires_grad=True) * 1\nloss = big[:, ::2].square().sum()\nbig[:, 1::2] += 1\nloss.backward()",
            "first 512 of the 9,000 elements.* a row of the tensor has 100.*disjoint",
            False,
        ),
    ],
)
def test_the_memory_map_crosses_only_what_is_shared(source, said, is_crossed):
    picture = run(source)[0].findings[0].memory
    assert re.search(said, memory.caption(picture)) and bool(picture.crossed) == is_crossed
