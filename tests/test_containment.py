"""A bug of ours, wherever it is, costs only our own answer."""

import contextlib
import dataclasses
from unittest import mock

import pytest

from ipy_autograd import errors, rules
from ipy_autograd.notebook import check_magic, history, hook, recording, requests, tracebacks

from . import sweep

BUG = "import torch\nx = torch.ones(3, requires_grad=True)\ny = x.exp()\ny += 1\ny.sum().backward()"
FAILS = mock.Mock(side_effect=KeyError("planted"))
INSIDE_ENTRIES = [
    *((history.History, name) for name in ("begin", "end", "find_cell")),
    *((recording.Recording, name) for name in ("begin_cell", "end_cell", "pause", "release")),
    *((requests.Requests, name) for name in ("begin", "end", "in_cell")),
    (tracebacks, "pruned"),
    (tracebacks, "shows_recorder"),
    (tracebacks.Tracebacks, "end_cell"),
    (hook, "is_checked"),
    (check_magic, "_stripped"),
    (rules, "_classify"),
    (rules, "survey"),
]


@pytest.fixture(autouse=True)
def lenient(monkeypatch):
    monkeypatch.setenv("IPY_AUTOGRAD_STRICT", "")
    errors._apologies.clear()


@pytest.mark.parametrize("last", [BUG, "import torch\n1 / 0"], ids=["autograd", "other"])
@pytest.mark.parametrize(("owner", "name"), INSIDE_ENTRIES, ids=lambda v: getattr(v, "__name__", v))
def test_the_users_error_and_results_stay(owner, name, last):
    cells = ["print('first')", last]
    plain = sweep.play(cells)
    with contextlib.ExitStack() as planted:
        planted.enter_context(mock.patch.object(owner, name, FAILS))
        settings = {"watch": True, "try_fixes": False}
        broken = sweep.play(cells, settings, look=lambda shell: planted.close())
    assert (broken.error, broken.state) == (plain.error, plain.state)
    assert "first" in broken.printed and plain.error[1] in broken.printed
    assert "Error in callback" not in broken.printed and "KeyError\x1b" not in broken.printed
    assert broken.printed.count("bug of its own") <= 1


@pytest.mark.parametrize(
    "kind", [k for k, rule in rules.by_kind().items() if rule.detect and k != "modified-after-save"]
)
def test_a_rule_that_fails_leaves_the_others(kind):
    broken = dataclasses.replace(rules.by_kind()[kind], detect=FAILS)
    with mock.patch.dict(rules.by_kind(), {kind: broken}):
        run = sweep.play(["%%autograd_check\n" + BUG], {"try_fixes": False})
    assert run.report["findings"][0]["culprit"] and run.printed.count("bug of its own") == 1


@pytest.mark.parametrize("index", range(len(rules.by_kind()["modified-after-save"].fixing.fixers)))
def test_a_fixer_that_fails_leaves_the_others(index):
    rule = rules.by_kind()["modified-after-save"]
    fixing = dataclasses.replace(
        rule.fixing, fixers=[*rule.fixing.fixers[:index], FAILS, *rule.fixing.fixers[index + 1 :]]
    )
    with mock.patch.dict(rules.by_kind(), {rule.kind: dataclasses.replace(rule, fixing=fixing)}):
        run = sweep.play([BUG], {"try_fixes": False})
    assert run.report["findings"][0]["fixes"]


@pytest.mark.parametrize("head", ["%%autograd_check\n", "%autograd_watch on\n"])
def test_eval_in_a_function_sees_its_variables(head):
    cell = "def f(x):\n    for i in range(3):\n        x = eval('x * 2 + i')\n        exec('z = x')\n    return x\n"
    run = sweep.play(
        ["import torch", head + cell + "f(torch.ones(1, requires_grad=True)).backward()"], {}
    )
    assert run.error is None


@pytest.mark.parametrize("head", ["%%autograd_check\n", "%autograd_watch on\n"])
@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("settings = locals()", "assert list(settings) == ['x'], settings"),
        ("settings = vars()", "assert list(settings) == ['x'], settings"),
        ("exec('z = 3')", "assert eval('z') == 3"),
        ("pass", "assert eval('(x * 2 + i).sum() + x.sum()') == 5"),
    ],
)
def test_the_dictionary_of_a_functions_variables_is_left_as_it_is(head, first, last):
    cell = f"def f(x):\n    {first}\n    for i in range(3):\n        (x * 2).backward()\n    {last}"
    call = "f(torch.ones(1, requires_grad=True))"
    assert sweep.play(["import torch", f"{head}{cell}\n{call}"], {}).error is None


def test_a_fix_leaves_other_lines_as_they_are_and_no_warning_is_repeated():
    cell = "import torch\nz = %time torch.ones(1)\npattern = '\\d' if z is 1 else ''\n" + BUG
    plain, run = sweep.play([cell]), sweep.play([cell], {})
    edit = run.report["findings"][0]["fixes"][0]["edits"][0]
    assert edit["source"] == cell.replace("y += 1", "y = y + 1")
    assert run.printed.count("Warning") <= plain.printed.count("Warning")
