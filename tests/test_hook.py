"""Loading, the traceback, and how cells behave with the extension on."""

import nbclient
import pytest

from ipy_autograd.torchapi.internals import SEES_SAVED, missing

from .kernel import line_of, place_of
from .notebooks import ROOT, as_notebook

BUG = "x = torch.ones(3, requires_grad=True)\ny = x.exp()\ny += 1\ny.sum().backward()"


def test_loading_imports_nothing_heavy(fresh):
    fresh.ok("%load_ext ipy_autograd")
    fresh.ok("1 + 1")
    heavy = ("torch", "numpy", "ipywidgets", "libcst", "graphviz")
    assert fresh.value(f"[m for m in {heavy} if m in __import__('sys').modules]") == []
    assert fresh.value("__import__('ipy_autograd').last_report()") is None
    assert "there is no fix" in fresh.ok("%autograd_fix").printed  # Run All must go on
    for magic in ("%autograd_report", "%autograd_replay"):
        assert "UsageError: there is no" in fresh.run(magic).printed
    assert line_of(fresh.fail("import torch\n" + BUG).finding["culprit"]) == "y += 1"


def test_unload_leaves_nothing_and_reload_does_not_double(bare):
    state = """(lambda s: [sorted(vars(s)), len(s.events.callbacks['post_run_cell']),
        len(s.input_transformers_cleanup), sorted(s.magics_manager.magics['line']),
        len(s.configurables), id(__import__('warnings').showwarning)])(get_ipython())"""
    bare.ok("import torch")
    before = bare.value(state)
    bare.ok("%load_ext ipy_autograd")
    bare.ok("%reload_ext ipy_autograd")
    shown = bare.run(BUG).of("display_data")
    assert sum(output["data"]["text/plain"].startswith("autograd:") for output in shown) == 1
    bare.ok("%unload_ext ipy_autograd")
    assert not bare.run(BUG).panels
    assert bare.value(state)[1:] == before[1:]
    assert "showtraceback" not in bare.value(state)[0]


@pytest.mark.parametrize(
    "code", ["1 / 0", "torch.ones(2) @ torch.ones(3)", "display(3); 4", "def ("]
)
def test_other_cells_look_as_before(bare, code):
    def outputs():
        reply = bare.run(code)
        shown = str(
            [
                (m["msg_type"], m["content"].get("data"), m["content"].get("text"))
                for m in reply.messages
            ]
        )
        return reply.status, shown, reply.traceback.replace(f"In[{reply.number}]", "")

    bare.ok("import torch")
    before = outputs()
    bare.ok("%load_ext ipy_autograd")
    assert outputs() == before


def test_the_cell_fails_once_with_a_short_traceback(kernel):
    reply = kernel.fail(BUG)
    assert reply.status == "error" and len(reply.of("error")) == 1
    assert (
        reply.content["ename"] == "RuntimeError" and "inplace operation" in reply.content["evalue"]
    )
    assert (
        "run_backward" not in reply.traceback
        and "frames of kernel and torch hidden" in reply.traceback
    )
    assert "run_backward" in kernel.run("%tb").traceback
    assert kernel.value("type(sys.last_value).__name__") == "RuntimeError"


def test_xmode_and_debug(kernel):
    kernel.ok("%xmode Plain")
    assert "Traceback (most recent call last)" in kernel.fail(BUG).traceback
    kernel.run("%debug", answer="q").of("input_request")[0]
    kernel.ok("%xmode Minimal")
    assert "backward()" not in kernel.fail(BUG).traceback


def test_first_facts_come_first_then_the_diagnosis_then_the_fixes(kernel):
    first, *middle, last = (panel["text/plain"] for panel in kernel.fail(BUG).panels)
    assert "[3], saved at version 0, now at 1" in first and "y += 1" not in first
    assert "`y`: float32" in first or not SEES_SAVED
    assert "y += 1" in middle[-1] and "Fix 1" not in middle[-1]
    assert "Fix 1 (same result)" in last


def test_the_post_mortem_alone_names_every_stale_tensor(kernel):
    kernel.ok("%config AutogradCheck.auto_replay = False")
    reply = kernel.fail("""
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(25)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loss = model(torch.ones(2, 3)).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()
        """)
    assert reply.replay["status"] == "skipped" and reply.finding["culprit"] is None
    if SEES_SAVED:
        names = [tensor["name"] for tensor in reply.finding["tensors"]]
        assert names == [f"model[{index}].weight" for index in range(24, 0, -1)]
        assert reply.finding["tensors"][0]["views"] == ["t"]
        assert "`optimizer.step()` is one thing" in reply.text
    kernel.ok("%autograd_replay")
    (finding,) = kernel.report()["findings"]
    assert line_of(finding["culprit"]) == "optimizer.step()"


def test_the_anomaly_warning_is_folded_into_the_report(kernel):
    kernel.ok("torch.autograd.set_detect_anomaly(True);")
    reply = kernel.fail(BUG)
    assert "Traceback of forward call" not in reply.printed
    assert "Traceback of forward call" in reply.report["anomaly_warning"]
    assert kernel.value("torch.is_anomaly_enabled()")
    caught = kernel.ok("try:\n    x.exp().add_(1).sum().backward()\nexcept RuntimeError:\n    pass")
    assert "Traceback of forward call" in caught.printed


@pytest.mark.parametrize(
    "head",
    [
        "",
        "\n\n",
        "%%time\n",
        "%%time\n\n",
        "%%capture\n",
        "%%autograd_check\n",
        "\n%%autograd_check\n%%time\n",
        "%%time\n%%autograd_check\n",
        "%%capture\n\n%%autograd_check\n",
        "%%time\n# why\n%%autograd_check\n",
        "# train\n\n%%autograd_check  # for now\n",
        "%env A=1\n!echo hi\n",
    ],
)
@pytest.mark.sampled(2)
def test_lines_count_as_in_the_editor(kernel, head):
    for _ in range(2):  # the same text twice has one file name
        reply = kernel.fail(head + BUG)
        assert place_of(reply.finding["culprit"]) == (reply.number, head.count("\n") + 3)
        assert place_of(reply.finding["origin"]) == (reply.number, head.count("\n") + 2)
        assert reply.finding["fixes"][0]["edits"][0]["source"] == head + BUG.replace(
            "y += 1", "y = y + 1"
        )


def test_a_function_from_a_timed_cell_and_a_timed_line(kernel):
    number = kernel.ok("%%time\ndef step(y):\n    y *= 2\n    y.sum().backward()").number
    reply = kernel.fail("x = torch.ones(3, requires_grad=True)\n%time step(x.exp())")
    assert place_of(reply.finding["culprit"]) == (number, 3)


@pytest.mark.parametrize("head", ["", "%%autograd_check\n"])
def test_top_level_await(kernel, head):
    reply = kernel.fail(head + "import asyncio\nawait asyncio.sleep(0.01)\n" + BUG)
    assert line_of(reply.finding["culprit"]) == "y += 1"


def test_a_checked_cell_is_an_ordinary_cell(kernel):
    before = kernel.ok("runs = []").number
    reply = kernel.ok(
        "%%autograd_check\nruns.append(1)\ntorch.ones(2, requires_grad=True).sum().backward()\n6 * 7"
    )
    assert (
        reply.number == before + 1 and reply.of("execute_result")[0]["data"]["text/plain"] == "42"
    )
    said = "autograd: no faults found in 2 torch calls, 0 in-place writes and 1 backward pass."
    assert (
        reply.text.startswith(said) and "whether the weights change was not checked" in reply.text
    )
    assert all(note in reply.text for note in missing())
    assert kernel.value(f"[Out[{reply.number}], runs]") == [42, [1]]
    assert not kernel.ok("%%autograd_check\n6 * 7;").of("execute_result")
    assert kernel.fail("%%autograd_check\n" + BUG).replay["status"] == "not-needed"
    assert not kernel.run("%%autograd_check\n1 / 0").panels


@pytest.mark.parametrize(
    "code",
    ["%%autograd_check now\n1", "%autograd_replay 3", "%config AutogradCheck.time_budget = -1"],
)
def test_bad_input_gets_a_message(kernel, code):
    reply = kernel.run(code)
    assert "takes no arguments" in reply.printed or "should not be less than" in reply.printed


def test_the_users_modes_survive_a_check(kernel):
    kernel.ok(
        "%%autograd_check\ntorch.autograd.set_detect_anomaly(True, check_nan=False)\ntorch.set_default_device('meta')"
    )
    assert kernel.value("[torch.is_anomaly_enabled(), str(torch.ones(1).device)]") == [True, "meta"]
    kernel.ok("torch.set_default_device(None)\ntorch.autograd.set_detect_anomaly(False)")
    kernel.ok("%%autograd_check\nwith torch.autograd.detect_anomaly():\n    pass")
    assert kernel.value("[torch.is_anomaly_enabled(), torch._C._len_torch_function_stack()]") == [
        False,
        0,
    ]


def test_our_own_bug_costs_one_line(kernel):
    kernel.ok("""
        from unittest import mock
        import ipy_autograd.rules
        broken = mock.patch("ipy_autograd.rules.survey", side_effect=KeyError("oops"))
        lenient = mock.patch.dict(os.environ, IPY_AUTOGRAD_STRICT="")
        broken.start(), lenient.start()
        """)
    reply = kernel.run(BUG)
    kernel.ok("broken.stop(), lenient.stop()")
    assert reply.printed == "ipy_autograd: the analysis hit a bug of its own (KeyError('oops')).\n"
    assert reply.content["ename"] == "RuntimeError" and len(reply.of("error")) == 1


def test_a_bug_in_a_library_is_pinned_to_its_line(kernel, tmp_path):
    package = tmp_path / "site-packages"
    package.mkdir()
    (package / "shelf.py").write_text("def scale(t):\n    t *= 2\n    return t\n")
    kernel.ok(f"sys.path.insert(0, {str(package)!r})\nimport shelf")
    reply = kernel.fail(
        "x = torch.ones(3, requires_grad=True)\nshelf.scale(x.exp()).sum().backward()"
    )
    kernel.ok("del sys.path[0], sys.modules['shelf']")
    mine, theirs = reply.finding["culprit"]["frames"]
    assert (mine["cell"], mine["line"], theirs["line"], theirs["library"]) == (
        reply.number,
        2,
        2,
        True,
    )
    assert "shelf.py, in scale" in reply.text
    assert reply.finding["fixes"][0]["grade"] == "same-result"
    assert not [edit for fix in reply.finding["fixes"] for edit in fix["edits"] if edit["file"]]


def test_run_of_a_script(kernel, tmp_path):
    (tmp_path / "train.py").write_text("import torch\n" + BUG)
    frame = kernel.fail("%run train.py").finding["culprit"]["frames"][-1]
    assert (frame["file"], frame["line"]) == (str(tmp_path / "train.py"), 4)


def test_nbclient_stops_at_the_error():
    notebook = as_notebook(["%load_ext ipy_autograd\nimport torch", BUG, "print('later')"])
    for cell in notebook.cells:
        cell.metadata = {}
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="inplace operation"):
        nbclient.execute(notebook)
    assert notebook.cells[2].outputs == []


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "path", sorted((ROOT / "example_notebooks").glob("*.ipynb")), ids=lambda p: p.stem
)
def test_example_notebook(bare, path):
    import nbformat

    if "peft" in path.read_text():
        pytest.importorskip("peft")
    panels = 0
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code":
            fails = "raises-exception" in cell.metadata.get("tags", ())
            reply = bare.fail(cell.source) if fails else bare.ok(cell.source)
            if fails:
                assert reply.finding["origin"]
            if reply.panels and (findings := bare.report()["findings"]):
                panels += 1
                assert findings[0]["culprit"]
    assert panels


def test_a_refused_setting_does_not_stop_the_extension_from_loading(kernel):
    kernel.run('%config AutogradCheck.time_budget = "90s"')
    assert "default is used" in kernel.ok("%reload_ext ipy_autograd").printed
    assert kernel.fail(BUG).finding["culprit"]


def test_reloading_keeps_the_watch_on(kernel):
    kernel.ok("%autograd_watch on  # for the night")
    kernel.ok("%reload_ext ipy_autograd")
    assert "is on" in kernel.ok("%autograd_watch").printed


def test_a_trailing_comment_is_no_argument(kernel, tmp_path):
    kernel.fail(BUG)
    for line in (
        "replay",
        "report",
        "fix 1",
        "report 'a # b.md'",
        "probe torch.tanh(torch.ones(2, 2))",
    ):
        assert "UsageError" not in kernel.ok(f"%autograd_{line}  # a note").printed
    assert (tmp_path / "a # b.md").exists()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("net(x[:1])", "one sample"),
        ("--casual net(x)", "no option --casual"),
        ("--batch-axis one net(x)", "whole number"),
        ("net(", "%autograd_probe [--causal]"),
        ("net", "calls nothing"),
        ("nets(x)", "NameError"),
        ("net(**{'input': x - x.mean(0)})", "No output depends"),
        ("--batch-axis=1 net(x[None])", "No output depends"),
        ("net(x).softmax(0)", "another sample's values enter here"),
    ],
)
def test_the_probe_magic(kernel, line, said):
    kernel.ok("net, x = nn.Linear(3, 2), torch.randn(4, 3)")
    reply = kernel.run(f"%autograd_probe {line}")
    assert said in (reply.text if reply.panels else reply.printed)
