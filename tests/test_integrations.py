"""The pytest plugin and the trainers' callbacks, on the real libraries."""

import logging
import re
import subprocess
import sys

import pytest
import torch

from ipy_autograd import last_report

from .programs import run

SUITE = """
import unittest
import pytest, torch

def silent():
    w = torch.ones(3, requires_grad=True)
    loss = w.square().sum()
    w.data.mul_(2)
    loss.backward()

def loud():
    y = torch.ones(3, requires_grad=True).exp()
    y += 1
    y.sum().backward()

def test_silent(): silent()
def test_loud(): loud()
def test_expected():
    with pytest.raises(RuntimeError, match="inplace"): loud()
def test_hint():
    a, b = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    b(a(torch.ones(1))).backward()
    torch.optim.SGD(b.parameters(), 0.1).step()
def test_skipped(): pytest.skip()
@pytest.mark.autograd_check(False)
def test_off(): silent()
@pytest.mark.autograd_check
def test_on(): silent()
@pytest.mark.xfail(strict=True)
def test_known(): silent()
def test_parts(subtests):
    with subtests.test(): loud()
class Old(unittest.TestCase):
    def test_unit(self): loud()
"""


def pytest_in(folder, *arguments):
    line = [sys.executable, "-m", "pytest", "--strict-markers", "-rfp", *arguments]
    output = subprocess.run(line, cwd=folder, capture_output=True, text=True).stdout
    return output, set(re.findall(r"(?m)^FAILED \S+::test_(\w+)", output))


@pytest.mark.parametrize("flags", [["--autograd-check"], ["--autograd-watch", "-n1"]])
@pytest.mark.sampled(2)
def test_the_plugin(tmp_path, flags):
    (tmp_path / "test_it.py").write_text(SUITE)
    output, failed = pytest_in(tmp_path, *flags)
    assert failed == {"silent", "loud", "on", "unit", "parts"}, output
    assert "3 passed, 1 skipped, 1 xfailed" in output
    assert output.count("`y` was overwritten") == 3 and "| w.data.mul_(2)" in output
    assert re.search(r"autograd hints =+\n\S+test_hint\n  Hint \[optimizer-mismatch\]", output)
    assert not re.search("_pytest/|pluggy/|ipy_autograd/", output)


def test_without_the_flag_only_the_marker_checks(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import sys\ndef test_idle(): assert not {'torch', 'IPython'} & set(sys.modules)"
    )
    assert (
        "1 passed" in pytest_in(tmp_path, "-p", "no:hypothesispytest", "-p", "no:hydra_pytest")[0]
    )
    (tmp_path / "test_a.py").write_text(SUITE)
    assert pytest_in(tmp_path)[1] == {"loud", "on", "unit", "parts", "known"}


NET = """
def predict(net, x, step):
    out = net(x).sigmoid()
    loss = out.square().sum()
    if step in STEPS:
        FAULT
    return loss
"""
LIGHTNING = """
import lightning as L
from ipy_autograd.integrations.lightning import AutogradCallback
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 3)
    def training_step(self, batch):
        return predict(self.net, batch, self.global_step)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
def fit(*callbacks):
    trainer = L.Trainer(max_steps=max([7, *STEPS]) + 1, accelerator="cpu", callbacks=list(callbacks), logger=False)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(8, 3)))
    return model
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
from ipy_autograd.integrations.transformers import AutogradCallback
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 3)
    def forward(self, x):
        return {"loss": predict(self.net, x, trainer.state.global_step)}
def fit(*callbacks):
    global trainer
    arguments = TrainingArguments("out", max_steps=max([7, *STEPS]) + 1, save_steps=4, use_cpu=True, report_to=[])
    trainer = Trainer(Model(), arguments, train_dataset=[{"x": torch.ones(3)}] * 8, callbacks=list(callbacks))
    trainer.train()
    return trainer.model
"""


@pytest.fixture(params=[LIGHTNING, TRANSFORMERS], ids=["lightning", "transformers"])
def fit(request, tmp_path, monkeypatch):
    """Trains with a fault at some steps. Returns the weights, the error, and what was logged."""
    monkeypatch.chdir(tmp_path)
    logged = []
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    for name in ("lightning.pytorch", "transformers"):
        logging.getLogger(name).addHandler(handler)
        request.addfinalizer(lambda name=name: logging.getLogger(name).removeHandler(handler))

    def train(callback, fault="pass", steps=()):
        setup = (NET + request.param).replace("FAULT", fault).replace("STEPS", repr(steps))
        _, scope, error = run(
            f"weights = fit({callback}).net.weight.tolist()", setup, checked=False
        )
        assert torch._C._len_torch_function_stack() == 0 and not torch.is_anomaly_enabled()
        return scope.get("weights"), error, [text for text in logged if "autograd:" in text]

    return train


@pytest.mark.frameworks
def test_a_healthy_run_is_quiet_and_the_same(fit, recwarn):
    plain = fit("")
    assert fit("AutogradCallback()") == plain and plain[1:] == (None, [])
    assert not [warning for warning in recwarn if "optimizer.step()" in str(warning.message)]


@pytest.mark.frameworks
def test_a_silent_fault_is_logged_once(fit):
    _, error, (text,) = fit("AutogradCallback()", "out.data.mul_(2)", range(8))
    assert error is None and "| out.data.mul_(2)" in text


@pytest.mark.frameworks
@pytest.mark.parametrize("watch", [True, False])
def test_a_late_error_is_explained_by_the_watch(fit, watch):
    _, error, logged = fit(f"AutogradCallback(steps=2, watch={watch})", "out *= 2", [6])
    assert "inplace" in str(error) and ["| out *= 2" in text for text in logged] == [True] * watch


@pytest.mark.frameworks
def test_a_late_nan_is_logged_with_its_line(fit):
    _, error, (text,) = fit(
        "AutogradCallback(steps=2)", "loss = loss + (out * 0).sum().sqrt()", [6]
    )
    assert error is None and "`sqrt` gives a non-finite gradient" in text


@pytest.mark.frameworks
def test_a_replay_that_passes_through_the_callback_is_logged(fit):
    """With the loss at fault, the step is the trainer's own loop, which calls the callbacks."""
    _, error, (text,) = fit("AutogradCallback(steps=2)", "loss = loss / torch.tensor(0.0)", [15])
    assert error is None and "`div` gives a non-finite value" in text
    assert "Replayed the last two" not in text
    assert "add_" not in vars(torch.Tensor)


@pytest.mark.frameworks
def test_bad_steps_are_refused(fit):
    assert "steps must be" in str(fit("AutogradCallback(steps=0)")[1])


@pytest.mark.frameworks
def test_a_callback_can_be_told_to_replay_nothing(fit):
    fault = "loss = loss + (out * 0).sum().sqrt()"
    _, error, (text,) = fit("AutogradCallback(steps=2, auto_replay=False)", fault, [15])
    assert error is None and "Not replayed: auto_replay is off" in " ".join(text.split())


@pytest.mark.frameworks
def test_the_trainer_unscales_between_the_steps_that_the_callback_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup = (NET + TRANSFORMERS).replace("FAULT", "pass").replace("STEPS", "()")
    scaling = """trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.accelerator.native_amp = True
    with mock.patch.object(type(trainer.accelerator), "mixed_precision", "fp16"):
        trainer.train()"""
    setup = setup.replace("trainer.train()", scaling).replace(
        "use_cpu", "optim='adamw_torch', use_cpu"
    )
    earlier = last_report()
    _, scope, error = run("fit(AutogradCallback())", "from unittest import mock\n" + setup, False)
    assert error is None and scope["trainer"].accelerator.scaler.get_scale() > 1
    assert last_report() is earlier or not last_report().findings


@pytest.mark.frameworks
def test_an_error_between_the_trainers_steps_ends_the_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup = (NET + TRANSFORMERS).replace("FAULT", "out.data.mul_(2)").replace("STEPS", "[0]")
    setup += "from transformers import TrainerCallback\nclass Failing(TrainerCallback):\n"
    setup += "    def on_optimizer_step(self, *args, **kwargs): raise KeyError"
    _, scope, error = run("fit(AutogradCallback(), Failing())", setup, False)
    assert type(error) is KeyError and "training_step" not in vars(scope["trainer"])
    assert last_report().findings[0].kind == "silent-write"
