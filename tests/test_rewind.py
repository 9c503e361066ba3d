"""A NaN under the watch costs no training: the last good state, `on_nan`, and the steps of its fix."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import ipy_autograd
from ipy_autograd.recovery import copies, last_good
from ipy_autograd.render import fix_cell
from ipy_autograd.report import Report

from .kernel import line_of

MODEL = """
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
X = torch.randn(16, 4); Y = X[:, :1].clone()
opt = torch.optim.AdamW(net.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.StepLR(opt, 7, 0.9)
def loss_at(step):
    out = net(X)
    return F.mse_loss(out, Y) + (out * (step - 20)).square().sum().sqrt() * 1e-3
def state():
    moments = [[s[k].tolist() for k in sorted(s)] for s in opt.state.values()]
    return [[p.tolist() for p in net.parameters()], moments, schedule.state_dict()["last_epoch"],
            opt.param_groups[0]["lr"], torch.get_rng_state().tolist()]
"""
LOOP = """losses = []
for step in range(30):
    if step == 20:
        good = state()
    opt.zero_grad(); loss = loss_at(step); loss.backward(); opt.step(); schedule.step()
    losses.append(loss.item()); torch.rand(1)"""
IS_FINITE = "all(bool(p.isfinite().all()) for p in net.state_dict().values())"
STEPS = "[int(s['step']) for s in opt.state.values()][0]"


@pytest.fixture
def watched(kernel):
    kernel.ok(MODEL)
    kernel.ok("%autograd_watch on")
    return kernel


def follow(kernel):
    fix = kernel.report()["findings"][0]["fixes"][0]
    for step in fix["steps"]:
        kernel.ok(step["source"])
    return fix


@pytest.mark.parametrize("head", ["", "%%autograd_check\n"])
def test_the_run_goes_on_and_a_rewind_brings_back_all_of_it(watched, head):
    reply = watched.ok(head + LOOP)
    assert "after 20 steps of `opt` (step=20)" in reply.text and "is kept" in reply.text
    assert watched.value(f"[{IS_FINITE}, step]") == [False, 29]
    assert "after 20 steps" in watched.ok("%autograd_rewind").printed
    assert watched.value("[state() == good, net[0].weight.grad, len(losses)]") == [True, None, 30]
    assert "rewound already" in watched.ok("%autograd_rewind").printed


def test_the_first_pass_of_a_compiled_loss_is_not_left_to_a_scaler_that_does_not_exist(watched):
    watched.ok("off = torch.amp.GradScaler('cpu', enabled=False); good = state()")
    watched.ok("fast = torch.compile(loss_at, backend='aot_eager')")
    reply = watched.ok("for _ in range(3):\n    opt.zero_grad(); fast(20).backward(); opt.step()")
    assert "is kept" in reply.text and "`sqrt`" in reply.text
    watched.ok("%autograd_rewind")
    assert watched.value("state() == good")


def test_the_fix_goes_on_from_the_bad_step(watched):
    watched.ok(LOOP)
    assert watched.value(f"[{IS_FINITE}, len(losses)]") == [False, 30]  # its trial changed nothing
    assert follow(watched)["grade"] == "runs"
    assert watched.value(f"[{IS_FINITE}, {STEPS}, schedule.last_epoch]") == [True, 30, 30]
    assert watched.value("[len(losses), all(one == one for one in losses)]") == [30, True]


def test_the_fix_goes_on_inside_functions_with_a_moving_average(watched):
    watched.ok("""
        import copy
        average = copy.deepcopy(net).requires_grad_(False)
        def update(n):
            opt.zero_grad(); loss = loss_at(n); loss.backward(); opt.step()
            for a, b in zip(average.parameters(), net.parameters()):
                a.data = 0.9 * a.data + 0.1 * b.data
        def fit(epochs):
            n = 0
            for epoch in range(epochs):
                for i in range(6):
                    update(n); n += 1
            return n
        """)
    assert "(epoch=3, i=2)" in watched.ok("count = fit(5)").text
    follow(watched)
    assert watched.value(f"[count, {STEPS}, bool(average[0].weight.isfinite().all())]") == [
        30,
        30,
        True,
    ]


@pytest.mark.parametrize(
    "holder", ["argparse.Namespace", "types.SimpleNamespace", "Clock", "Slots"]
)
def test_the_fix_takes_counters_and_arrays_back_too(watched, holder):
    watched.ok(f"""
        import argparse, types, numpy
        class Clock(nn.Module): pass
        class Slots: __slots__ = ("step",)
        args, curve = {holder}(), numpy.zeros(30)
        args.step = 0
        """)
    watched.ok("""
        while args.step < 30:
            loss = loss_at(args.step)
            opt.zero_grad(); loss.backward(); opt.step()
            curve[args.step] += 0 if args.step <= 20 else loss.item()
            args.step += 1
        """)
    follow(watched)
    assert watched.value(f"[{STEPS}, {IS_FINITE}, bool(numpy.isfinite(curve).all())]") == [30, 1, 1]


def test_the_fix_takes_buffers_and_generators_back_but_not_what_was_changed_later(watched):
    watched.ok("""
        import collections, numpy, random
        recent, count, visits = collections.deque(maxlen=4), torch.tensor(0), numpy.zeros(3, int)
        rng, own, draws, settings = numpy.random.default_rng(0), random.Random(0), [], {"k": 1}
        """)
    watched.ok("""
        for step in range(30):
            opt.zero_grad(); loss_at(step).backward(); opt.step()
            count += settings["k"] > 0; visits[step % 3] += 1; recent.append(step)
            draws.append((rng.random(), own.random(), sum(recent)))
        """)
    expected = watched.value("[int(count), visits.tolist(), draws]")
    watched.ok("settings['k'] = 2")
    follow(watched)
    assert watched.value("[int(count), visits.tolist(), draws]") == expected
    assert watched.value(f"[settings['k'], {IS_FINITE}]") == [2, True]


def test_what_follows_the_loop_in_its_cell_is_taken_back_and_done_again(watched):
    watched.ok("import collections; logs, todo = collections.defaultdict(list), set(range(30))")
    reply = watched.ok("""
        for step in range(30):
            opt.zero_grad(); loss_at(step).backward(); opt.step()
            logs[step > 25].append(len(X)); todo.remove(step)
        net[0].requires_grad_(False)
        for _ in range(2):
            opt.zero_grad(); net(X).sum().backward(); opt.step()
        X, Y = X[:3], Y[:3]
        """)
    assert "after 20 steps" in reply.text and "no good state" not in reply.text
    watched.ok("logs['later'] = 1")
    follow(watched)
    assert watched.value("logs['later']") == 1
    assert watched.value("[logs[False], logs[True], len(X)]") == [[16] * 26, [16] * 4, 3]
    assert watched.value(f"[{STEPS}, {IS_FINITE}]") == [30, True]


def test_weights_that_have_exploded_before_the_nan_are_not_kept(watched):
    reply = watched.ok("""
        model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
        sgd = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
        rising = torch.optim.lr_scheduler.MultiStepLR(sgd, [25], 100)
        for step in range(60):
            sgd.zero_grad(); F.mse_loss(model(X), Y).backward(); sgd.step(); rising.step()
        """)
    assert "overflows here" in reply.text and "is kept" not in reply.text


def test_an_update_of_an_average_on_the_line_of_the_pass_costs_no_answer(watched):
    watched.ok("""
        class Average:
            def __init__(self):
                self.kept = {name: p.detach().clone() for name, p in net.named_parameters()}
            def update(self, model):
                for name, p in model.named_parameters():
                    self.kept[name].lerp_(p.data, 0.1)
        average = Average()
        """)
    reply = watched.ok("""
        for step in range(30):
            opt.zero_grad(); loss_at(step).backward(); opt.step(); average.update(net)
        """)
    assert "`sqrt` gives" in reply.text


def test_a_run_that_has_loaded_good_weights_is_told_that_nothing_trains_again(watched):
    watched.ok("import copy; best = copy.deepcopy(net.state_dict())")
    watched.ok(LOOP + "\nnet.load_state_dict(best)")
    assert "train nothing again" in follow(watched)["loses"]


def test_stop_raises_before_the_update_and_its_fix_goes_on(watched):
    watched.ok("%config AutogradCheck.on_nan = 'stop'")
    reply = watched.run(LOOP)
    assert "FloatingPointError" in reply.traceback and "ended early" not in reply.text
    assert "sqrt()" in line_of(watched.report()["findings"][0]["culprit"])
    assert watched.value("[step, state() == good]") == [20, True]
    assert watched.report()["bad_step"]["bytes"] == 0
    follow(watched)
    assert watched.value(f"[{IS_FINITE}, {STEPS}]") == [True, 30]


def test_stop_also_ends_a_run_that_has_diverged(watched):
    watched.ok(
        "%config AutogradCheck.on_nan = 'stop'\nsgd = torch.optim.SGD(net.parameters(), 1.5)"
    )
    loop = "for i in range(300):\n    sgd.zero_grad(); F.mse_loss(net(X), Y).backward(); sgd.step()"
    assert "FloatingPointError" in watched.run(loop).traceback and watched.value(IS_FINITE)


def test_statistics_that_the_bad_pass_spoilt_are_named_and_reset(watched):
    watched.ok("net.insert(1, nn.BatchNorm1d(8, affine=False))")
    loop = (
        "for i in range(15):\n    opt.zero_grad(); net(X / (i != 12)).sum().backward(); opt.step()"
    )
    assert "running statistics of `net[1]`" in watched.ok(loop).text
    watched.ok("%autograd_rewind")
    assert watched.value(f"[{IS_FINITE}, net[1].running_var.tolist()]") == [True, [1] * 8]


def test_a_run_that_skips_its_bad_step_is_never_rewound(watched):
    skipping = LOOP.replace("opt.step();", "step == 20 or opt.step();")
    assert "The weights are finite now" in watched.ok(skipping).text
    assert "rewind" not in str(watched.report()["findings"][0]["fixes"])
    assert "nothing was changed" in watched.ok("%autograd_rewind").printed


def test_after_a_skipped_step_the_next_nan_is_the_one_to_go_back_to(watched):
    watched.ok(
        "for step in range(40):\n    opt.zero_grad(); loss_at(step if step < 30 else step - 12).backward()"
        "\n    if step != 20: opt.step()"
    )
    watched.ok("%autograd_rewind")
    assert watched.value(f"[{IS_FINITE}, {STEPS}]") == [True, 31]


def test_the_copy_outlasts_another_run_on_the_spoilt_weights(watched):
    watched.ok(LOOP)
    watched.ok("first = good")
    assert "no good state to keep" in watched.ok(LOOP).text
    watched.ok("%autograd_rewind")
    assert watched.value("state() == first")


def test_weights_that_were_loaded_since_are_not_overwritten_unasked(watched):
    watched.ok(LOOP)
    watched.ok("for p in net.parameters(): nn.init.ones_(p)")
    assert "finite again" in watched.ok("%autograd_rewind").printed
    assert watched.value("net[0].bias[0].item()") == 1
    watched.ok("%autograd_rewind --force")
    assert watched.value("state() == good")


@pytest.mark.parametrize("end", ["%autograd_rewind --drop", "%unload_ext ipy_autograd", "pass"])
def test_the_copy_keeps_no_model_alive(watched, end):
    watched.ok(
        "def fit(model, optimizer):\n    for i in range(25):\n        optimizer.zero_grad(); loss_at(i).backward(); optimizer.step()"
    )
    watched.ok("fit(net, opt)")
    watched.ok(f"import gc, weakref\nweight = weakref.ref(net[0].weight.untyped_storage())\n{end}")
    watched.ok("del net, opt, schedule; gc.collect(); gc.collect()")
    assert watched.value("weight() is None")


def test_an_error_that_only_refuses_the_nan_is_the_same_finding(watched):
    loop = LOOP.replace(
        "loss = loss_at(step)",
        "loss = loss_at(step) + F.binary_cross_entropy(net(X).sigmoid(), Y.sigmoid())",
    )
    reply = watched.fail(loop)
    assert len(reply.report["findings"]) == 1 and "the NaN is refused here" in reply.text
    follow(watched)
    assert watched.value(f"[{IS_FINITE}, {STEPS}]") == [True, 30]


def test_the_report_is_shown_again_after_clear_output(watched):
    reply = watched.ok(f"from IPython.display import clear_output\n{LOOP}; clear_output()")
    kinds = [message["msg_type"] for message in reply.messages]
    later = reply.messages[len(kinds) - kinds[::-1].index("clear_output") :]
    shown = [m["content"]["data"] for m in later if m["msg_type"] == "display_data"]
    assert "non-finite gradient" in shown[0]["text/plain"]


def spoilt_run(**options):
    torch.manual_seed(0)
    net, x = nn.Linear(3, 2), torch.randn(5, 3)
    extra = torch.ones(2, requires_grad=True)
    optimizers = torch.optim.Adam(net.parameters()), torch.optim.SGD([extra], 0.1, momentum=0.9)
    with ipy_autograd.check(watch=True, **options) as checked:
        for step in range(20):
            if step == 12:
                good = [net.weight.tolist(), extra.tolist()]
            (net(x) * extra * (step - 12)).square().sum().sqrt().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return checked.report, net, extra, optimizers, good


def test_a_copy_that_fits_no_memory_goes_to_files(monkeypatch):
    monkeypatch.setattr(copies, "spare_memory", lambda device: 0)
    report, net, extra, optimizers, good = spoilt_run()
    folder = last_good.kept().state.copies.folder.name
    assert folder in report.bad_step.state and os.listdir(folder)
    ipy_autograd.rewind()
    assert [net.weight.tolist(), extra.tolist()] == good and not os.path.exists(folder)
    assert optimizers[1].state[extra]["momentum_buffer"].isfinite().all()


def test_a_bad_choice_is_refused():
    with pytest.raises(ValueError, match='"continue" or "stop"'):
        ipy_autograd.check(on_nan="skip")
    with pytest.raises(FloatingPointError):
        spoilt_run(on_nan="stop")
    ipy_autograd.rewind(drop=True)


TRAINERS = {
    "transformers": """
        import transformers
        class Model(nn.Module):
            def __init__(self):
                super().__init__(); self.net = net
            def forward(self, x):
                return {"loss": loss_at(trainer.state.global_step)}
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=4, num_train_epochs=7, report_to=[], save_strategy="no",
            disable_tqdm=True, use_cpu=True)
        trainer = transformers.Trainer(Model(), arguments, train_dataset=[{"x": x} for x in X])
        counts = lambda: [trainer.state.global_step, int(trainer.optimizer.state[net[0].bias]["step"])]
        ---
        trainer.train()""",
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__(); self.net = net
            def training_step(self, batch):
                return loss_at(self.global_step)
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        model, loader = Model(), torch.utils.data.DataLoader(X, 4)
        trainer = lightning.Trainer(
            max_epochs=7, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        counts = lambda: [trainer.global_step, int(trainer.optimizers[0].state[net[0].bias]["step"])]
        ---
        trainer.fit(model, loader)""",
}


@pytest.mark.frameworks
@pytest.mark.parametrize("library", TRAINERS)
def test_a_trainer_is_rewound_and_resumed(watched, library):
    setup, call = TRAINERS[library].split("---")
    watched.ok(setup)
    assert "after 20 steps of the trainer, in epoch 5" in watched.ok(call).text
    watched.ok("%autograd_rewind")
    assert watched.value(f"[{IS_FINITE}, counts()]") == [True, [20, 20]]
    follow(watched)
    assert watched.value(f"[{IS_FINITE}, counts()]") == [True, [28, 28]]


@pytest.mark.frameworks
@pytest.mark.parametrize("library", TRAINERS)
def test_a_callback_stops_before_the_update(kernel, library):
    setup, call = TRAINERS[library].split("---")
    kernel.ok(MODEL)
    kernel.ok(setup)
    kernel.ok(f"from ipy_autograd.integrations.{library} import AutogradCallback")
    add = "add_callback" if library == "transformers" else "callbacks.append"
    kernel.ok(f"trainer.{add}(AutogradCallback(on_nan='stop'))")
    assert "FloatingPointError" in kernel.run(call + "  # %").traceback
    assert kernel.value(f"[{IS_FINITE}, counts()]") == [True, [20, 20]]


@pytest.mark.frameworks
def test_the_shards_of_fsdp_are_tested_and_kept(watched):
    watched.ok("""
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        fully_shard(net[0], mesh=mesh); fully_shard(net, mesh=mesh)
        opt = torch.optim.Adam(net.parameters())
        """)
    watched.ok("for step in range(24):\n    opt.zero_grad(); loss_at(step).backward(); opt.step()")
    assert "sqrt()" in line_of(watched.report()["findings"][0]["culprit"])
    watched.ok("%autograd_rewind")
    assert watched.value(f"[bool(net[0].weight.to_local().isfinite().all()), {STEPS}]") == [
        True,
        20,
    ]


def run(folder, *arguments):
    line = [sys.executable, "-m", "ipy_autograd", *arguments]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True)


def test_the_command_line_saves_the_state_and_stops(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import torch\nfrom torch import nn\n{MODEL}\n{LOOP}\nprint('done')"
    )
    done = run(tmp_path, "--watch", "--on-nan", "stop", "--last-good", "good.pt", "train.py")
    assert (
        done.returncode == 1 and "done" not in done.stdout and "FloatingPointError" in done.stderr
    )
    saved = torch.load(tmp_path / "good.pt")
    assert saved["schedule"]["last_epoch"] == saved["opt"]["state"][0]["step"] == 20
    assert all(one.isfinite().all() for one in saved["net"].values())
    assert run(tmp_path, "--last-good", "no/good.pt", "train.py").returncode == 2


SHADOWS = {
    "list": ("s = [p.detach().clone() for p in net.parameters()]", "s[n].lerp_(p.detach(), 0.1)", "s"),
    "rebound": ("s = {n: p.data.clone() for n, p in enumerate(net.parameters())}", "s[n] = 0.9 * s[n] + 0.1 * p.data", "s.values()"),
    "attribute": ("class S: pass\ns = S(); s.bias = torch.zeros(1)", "s.bias = s.bias + net[2].bias.data", "[s.bias]"),
    "variable": ("s = torch.zeros(3)", "s += p.data.mean()", "[s]"),
}  # fmt: skip


@pytest.mark.parametrize("name", SHADOWS)
def test_plain_tensors_that_follow_the_weights_go_back_too(watched, name):
    setup, update, every = SHADOWS[name]
    watched.ok(setup)
    watched.ok(
        LOOP.replace("good = state()", f"good = [t.tolist() for t in {every}]")
        + f"\n    for n, p in enumerate(net.parameters()): {update}"
    )
    assert not watched.value(f"all(bool(t.isfinite().all()) for t in {every})")
    watched.ok("%autograd_rewind")
    assert watched.value(f"[t.tolist() for t in {every}] == good")


def test_the_copy_outlasts_steps_that_spoil_the_weights_again(watched):
    watched.ok(LOOP)
    watched.ok(
        "import ipy_autograd; ipy_autograd.rewind(variables=True); net[0].bias.data.fill_(torch.nan)"
    )
    watched.ok("%autograd_rewind")
    assert watched.value("state() == good")


def test_steps_leave_a_newer_model_alone(watched):
    watched.ok(LOOP)
    cell = fix_cell.as_cell(Report.from_dict(watched.report()).findings[0].fixes[0])
    watched.ok("older = opt; newer = opt = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)")
    assert "`opt` is no longer the object" in watched.ok(cell).printed
    assert watched.value(f"[opt is newer, {IS_FINITE}]") == [True, False]
