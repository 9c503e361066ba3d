"""Generated programs of views and writes. Seeded, so a failure repeats."""

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from .conftest import RESET
from .programs import run

SEEDED = {"derandomize": True, "deadline": None, "database": None}
VIEWS = ["{}[:]", "{}.t()", "{}.view_as({0})", "{}.flip(0).clone()", "{}.detach()", "{}[None][0]"]
ALIASING = [view for view in VIEWS if "clone" not in view]
WRITES = [
    "{} += 1",
    "{}.mul_(2)",
    "{}[0] = 1",
    "{}.clamp_(max=9)",
    "{}.t()[1].sub_(1)",
    "F.relu({}, inplace=True)",
]
SAVES_RESULT = ["{}.exp()", "{}.sigmoid()", "{}.tanh()", "{}.softmax(1)"]


def fill(template, name):
    return template.replace("{}", name).replace("{0}", name)


@st.composite
def innocent(draw, index):
    """Lines that look like the fault: the same shapes, ops and versions, but never needed."""
    name = f"other{index}"
    lines = [f"{name} = {fill(draw(st.sampled_from(SAVES_RESULT)), '(w * 1)')}"]
    for _ in range(draw(st.integers(0, 2))):
        lines.append(f"{name} = {fill(draw(st.sampled_from(VIEWS)), name)}")
    return lines + [
        fill(write, name) for write in draw(st.lists(st.sampled_from(WRITES), max_size=2))
    ]


@st.composite
def planted(draw):
    """A program, its kind of fault, and the index of the guilty line."""
    kind = draw(
        st.sampled_from(
            ["modified-after-save", "silent-write", "leaf-write", "forbidden-view-write"]
        )
    )
    story = [
        "start = w * 1",
        *(fill(w, "start") for w in draw(st.lists(st.sampled_from(WRITES[:3]), max_size=2))),
    ]
    story.append(f"kept = {fill(draw(st.sampled_from(SAVES_RESULT)), 'start')}")
    story.append("loss = kept.sum()")
    source = {
        "silent-write": "kept.data",
        "leaf-write": "w",
        "forbidden-view-write": "start.chunk(1)[0]",
    }
    story.append(f"alias = {source.get(kind, 'kept')}")
    views = [v for v in ALIASING if "detach" not in v or kind.endswith(("save", "silent-write"))]
    story += [
        f"alias = {fill(view, 'alias')}"
        for view in draw(st.lists(st.sampled_from(views), max_size=3))
    ]
    guilty = (
        fill(draw(st.sampled_from(WRITES[:3] if kind == "silent-write" else WRITES)), "alias")
        + "  # planted"
    )
    story += [
        guilty,
        *(fill(w, "alias") for w in draw(st.lists(st.sampled_from(WRITES[:2]), max_size=2))),
    ]
    lines = []
    for index, line in enumerate([*story, "loss.backward()"]):
        lines += draw(innocent(index)) if draw(st.booleans()) else []
        lines.append(line)
    return lines, kind


@settings(max_examples=100, **SEEDED)
@given(planted())
def test_the_planted_line_is_blamed(program):
    lines, kind = program
    report, _, _ = run("\n".join(lines), "w = torch.rand(3, 3, requires_grad=True)")
    assert report.findings[0].kind == kind
    assert report.findings[0].culprit.user_frame.source.endswith("# planted")


SETUP = """
w = torch.rand(3, 3, requires_grad=True); p = torch.nn.Parameter(torch.rand(3, 3)); data = torch.rand(3, 3)
hidden = w * data.clone(); row = hidden[0]; column = data[:, 1]; array = data.numpy(); kept = []
opt = torch.optim.SGD([p], lr=0.1, momentum=0.9); older = (w.exp() * hidden.clone()).sum(); n = 0
"""
STEPS = [
    "data += torch.rand(3, 3)", "column.mul_(2)", "hidden += 1", "row += p[0]", "data[0] = w[0]",
    "array[1] += 1", "hidden.detach().mul_(2)", "hidden = hidden + 1", "data = data[:]", "data.t_()",
    "(p * p).sum().backward(); opt.step()", "opt.zero_grad(set_to_none=n > 1)", "p.data = p.data + n",
    "(w * n).sum().backward()", "kept.append(hidden * n)", "w.requires_grad_(n < 2)", "hidden.detach_()",
    "older.backward(retain_graph=n < 2)", "with torch.no_grad(): w.mul_(1)", "hidden.retain_grad()",
    "p.register_hook(lambda g: g * 2)", "torch.manual_seed(n)", "torch.add(array.sum(), data.detach(), out=data.detach())",
]  # fmt: skip
LOOK = """
def look(t):
    try:
        slopes = torch.autograd.grad(t.sum(), [w, p], retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        slopes = str(error)[:50]
    return repr([t, t.stride(), t._version, t.requires_grad, t.is_leaf and t.grad, slopes])
seen = [[look(t) for t in (w, p, data, hidden, row, column, older, *kept)], repr(opt.state_dict()), array.tolist(), n, torch.rand(1).item()]
"""


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture], **SEEDED)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=7), st.integers(0, 7))
@example(["hidden.retain_grad()", "hidden = hidden + 1"], 0)
def test_state_is_the_same_with_and_without_the_extension(bare, tmp_path, steps, split):
    guarded = [f"try:\n    {step}\nexcept RuntimeError:\n    pass" for step in steps]
    failing = [
        "n += 1",
        *guarded[split // 2 :],
        "y = torch.ones(2, requires_grad=True).exp()\ny += 1\ny.sum().backward()",
    ]
    states = []
    for loading in ("pass", "%load_ext ipy_autograd"):
        bare.ok(RESET.format(folder=str(tmp_path)), silent=True)
        for cell in (loading, SETUP, "\n".join(["pass", *guarded[: split // 2]])):
            bare.ok(cell)
        reply = bare.run("\n".join(failing))
        bare.ok(LOOK)
        states.append(bare.value("seen"))
    assert reply.panels and bare.report()["replay"]["status"] != "skipped"
    assert states[0] == states[1]


@pytest.mark.parametrize(
    "body",
    [
        "h = x.exp(); h += x; h *= h.clone(); out = h.sum()",
        "h = x.sigmoid(); k = h * h; h[0] = 5; out = (k * h).sum()",
        "h = x * 2; a, b = h.chunk(2); a *= b; out = h.sin().sum()",
        "h = x * 2; a, b = h.unbind(); h.mul_(3); out = (a * b).sum()",
        "h = x * 1; h[1:] += h.view(-1)[1:4]; out = h.square().sum()",
        "h = x[0].expand(2, 3) * 1; h = h[0].expand(2, 3); h += x; out = h.square().sum()",
        "x.mul_(2); x[0] += 1; out = x.square().sum()",
    ],
)
def test_the_reference_agrees_with_finite_differences(body):
    """The slopes come from forward passes alone, in which autograd plays no part."""
    import torch

    from ipy_autograd.fixes.trials.reference import Meaning, as_written

    situation = "self" if "expand" in body else "multi-output"

    def forward(x):
        scope = {"x": x}
        with as_written(Meaning(False, ("multi-output",), ("self",)), situation):
            exec(body, scope)
        return scope["out"]

    start = torch.linspace(0.1, 0.9, 6, dtype=torch.float64).reshape(2, 3)
    leaf = start.clone().requires_grad_()
    forward(leaf).backward()
    for index in range(6):
        step = torch.eye(6, dtype=torch.float64)[index].reshape(2, 3) * 1e-6
        with torch.no_grad():
            slope = (forward(start + step) - forward(start - step)) / 2e-6
        assert leaf.grad.flatten()[index].item() == pytest.approx(slope.item(), rel=1e-5, abs=1e-6)
