"""The planner, the editing helpers, the ledger and the naming, without a notebook."""

from types import SimpleNamespace

import pytest
import torch

from ipy_autograd.code.source import Sources, Unit
from ipy_autograd.fixes.edits import editing
from ipy_autograd.fixes.edits.editing import Documents, cst
from ipy_autograd.fixes.edits.live import Live
from ipy_autograd.needs import ReplayNeeds
from ipy_autograd.objects import Names
from ipy_autograd.record.containment import Containment
from ipy_autograd.record.evidence.ledger import Ledger
from ipy_autograd.record.evidence.records import TensorRecord, Write
from ipy_autograd.record.evidence.timeline import Timeline
from ipy_autograd.replay.planning import Planner
from ipy_autograd.replay.workspace import CellRun, Workspace
from ipy_autograd.report import Finding
from ipy_autograd.torchapi.layout import Layout

CELLS = [
    "w = torch.ones(2)",
    "other = [1]",
    "h = w * 2",
    "h += 1",
    "other.append(2)",
    "h.sum().backward()",
]


def planner(**needs):
    cells = [CellRun(Unit(n, None, text), sequence_nr=10 * n) for n, text in enumerate(CELLS, 1)]
    namespace = {"torch": torch, "w": torch.ones(2), "h": torch.ones(2), "other": [1]}
    run = SimpleNamespace(needs=ReplayNeeds(**needs), in_backward=True)
    return Planner(Workspace(namespace, Sources(), cells), run)


def test_plans_grow_from_the_cell_that_built_the_node_and_skip_bystanders():
    assert [plan.numbers for plan in planner(sequence_nrs={31}).plans()] == [
        (3, 4, 6),
        (1, 3, 4, 6),
    ]


def document_of(text):
    return Documents(Sources(), [], Live({}), Finding("", "")).document(Unit(1, None, text))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f(a)  # é", "f(a, keep=True)  # é"),
        ("%%time\n!ls\nf(a, keep=False)", "%%time\n!ls\nf(a, keep=True)"),
        ("%time f(a)", "%time f(a, keep=True)"),
    ],
)
def test_an_edit_keeps_comments_and_magics(before, after):
    document = document_of(before)
    (call,) = [c for c in document.nodes(cst.Call) if editing.method_name(c) == "f"]
    candidate = document.candidate("keep", {call: editing.with_keyword(call, "keep", "True")})
    assert candidate.edits()[0].source == after


def test_an_operand_gets_brackets_only_where_it_needs_them():
    document = document_of("f(a.b[0], a + 1, (a - 1))")
    values = [argument.value for argument in document.nodes(cst.Call)[0].args]
    assert list(map(document.operand, values)) == ["a.b[0]", "(a + 1)", "(a - 1)"]


@pytest.fixture
def ledger():
    return Ledger(Timeline(Sources()), Containment())


def test_the_ledger_follows_views_and_keeps_no_storage_alive(ledger):
    base = torch.zeros(4)
    view = base[1:]
    ledger.add_output(view, [base], ledger.timeline.now(None, "slice"))
    assert [record.layout.offset for record in ledger.find_record(view).lineage()] == [0, 1]
    del base, view
    assert not ledger.storages


def test_the_ledger_forgets_writes_but_not_the_first_after_a_live_node(ledger):
    tensor, timeline = torch.zeros(1), ledger.timeline
    memory, target = ledger.memory(tensor), TensorRecord(None, Layout.of(tensor))
    for version in range(1000):
        if version == 300:
            timeline.adopt(saved := timeline.now(None))
        ledger.add_write(memory, Write(timeline.now(None), version, version + 1, target))
    assert len(memory.writes) < 100
    assert memory.first_write_from(300, saved.clock).event.clock == saved.clock + 1
    assert sum(1 + write.hidden for write in memory.writes) == 1000


def test_a_weight_is_named_through_its_model_and_no_property_runs():
    class Holder:
        @property
        def trap(self):
            raise AssertionError

    model, holder = torch.nn.Sequential(torch.nn.Linear(1, 1)), Holder()
    holder.batch = {"x": torch.ones(1)}
    scope = {
        "o": torch.optim.SGD(model.parameters(), 1),
        "p": model[0].weight,
        "model": model,
        "holder": holder,
    }
    names = Names([(scope, True)])
    assert names.of(model[0].weight).path == "model[0].weight"
    assert names.of(holder.batch["x"]).path == "holder.batch['x']"
    assert names.variables_reaching([model[0].weight]) == {"o", "p", "model"}
