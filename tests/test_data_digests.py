"""Data is digested as little as possible, and a NaN in it is still found."""

import pytest
import torch

from ipy_autograd.record.evidence import digests

from . import sweep
from .notebooks import all_cases
from .programs import blamed, run

SETUP = """
net = nn.Linear(3, 1)
opt = torch.optim.SGD(net.parameters(), 0.01)
array = np.ones((40, 3), dtype="float32")
"""
LOOP = """
for step in range(10):
    if step == 6:
        {write}
    opt.zero_grad()
    loss = net({batch}).sum()
    loss.backward()
    opt.step()
"""
OWN, SHARED = "data = torch.ones(40, 3)", "data = torch.from_numpy(array)"


@pytest.mark.parametrize("batch", ["data", "data[4 * step : 4 * step + 4]"])
@pytest.mark.parametrize(
    ("made", "write"),
    [
        (OWN, "data[25, 1] = np.nan"),
        (OWN, "data.data[25, 1] = np.nan"),
        (OWN, "data.numpy()[25, 1] = np.nan"),
        (OWN, "data.data = data.index_fill(0, torch.tensor([25]), np.nan)"),
        (SHARED, "array[25, 1] = np.nan"),
    ],
)
def test_a_nan_that_is_written_later_is_found_in_the_data(made, write, batch):
    (finding,) = run(LOOP.format(write=write, batch=batch), SETUP + made)[0].findings
    assert finding.headline.startswith("`data` holds NaN in row 25,")
    assert finding.culprit is None and blamed(finding.site("nan")) == f"loss = net({batch}).sum()"


def test_a_nan_in_a_late_batch_is_found_in_the_data():
    loop = LOOP.format(write="pass", batch="data[4 * step : 4 * step + 4]")
    (finding,) = run(loop, f"{SETUP}{OWN}\ndata[33, 2] = np.nan")[0].findings
    assert finding.headline == "`data` holds NaN in row 33, at [33, 2]"


@pytest.mark.parametrize(
    "case",
    [c for c in all_cases() if c.kind == "nan-gradient" and not c.needs],
    ids=lambda c: c.name,
)
def test_probes_that_are_read_later_give_the_same_answer(case, monkeypatch):
    """Off the CPU, nothing is tested at once."""
    cells, answers = next(iter(sweep.ways_to_run(case).values())), []
    for dtypes in (digests._READ_AT_ONCE, ()):
        monkeypatch.setattr(digests, "_READ_AT_ONCE", dtypes)
        (finding,) = sweep.play(cells, {"try_fixes": False}).report["findings"]
        answers.append([finding[key] for key in ("headline", "why", "notes")])
    assert answers[0] == answers[1]


def test_filling_a_row_does_not_read_the_whole_buffer():
    with torch.profiler.profile(record_shapes=True) as profile:
        run("for i in range(5):\n    buffer[i] = torch.ones(4)", "buffer = torch.zeros(9999, 4)")
    read = {event.name for event in profile.events() if [9999, 4] in event.input_shapes}
    assert "aten::select" in read and not read & {"aten::aminmax", "aten::sum", "aten::clone"}


@pytest.mark.parametrize("value", ["torch.zeros(3).log()", "torch.tensor(0.0) / 0"])
def test_a_bad_row_is_followed_through_a_buffer(value):
    made = f"row = {value}"
    fill = f"{made}\ndata[3] = row\nfor i in range(4, 30):\n    data[i] = torch.rand(3)"
    (finding,) = run(f"{fill}\nnet(data).sum().backward()", SETUP + OWN)[0].findings
    assert blamed(finding.culprit) == made
