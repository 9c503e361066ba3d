"""The steps of a fix continue the failed run, and repeat nothing that it had finished."""

import os
import textwrap
from pathlib import Path

import pytest
import torch

from ipy_autograd import last_report

from . import sweep, training_cells

SEEDS = range(int(os.environ.get("IPY_AUTOGRAD_SEEDS", "24")))


def ending(shell):
    variables = shell.user_ns
    files = {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}
    weights = torch.cat([p.detach().flatten() for p in variables["net"].parameters()])
    return (
        variables["events"],
        files,
        variables["opt"].param_groups[0]["lr"],
        weights,
        variables["X"],
    )


def follow_first_fix(shell):
    fix = last_report().findings[0].fixes[0]
    assert fix.grade != "untried" and fix.steps, fix
    for step in fix.steps:
        shell.run_cell(step.source).raise_error()
    return fix, ending(shell)


@pytest.mark.parametrize("seed", SEEDS)
def test_following_a_fix_repeats_nothing_and_ends_as_the_clean_run(seed):
    program = training_cells.generate(seed)
    events, files, rate, weights, data = sweep.play(program.repaired, look=ending).seen
    fix, ended = sweep.play(program.cells, {}, look=follow_first_fix).seen
    assert len(set(ended[0])) == len(ended[0]) and torch.equal(ended[4], data)
    loses = "leave out" in fix.loses or "cannot" in fix.loses
    assert not (program.is_exact and loses), fix.loses
    if loses:
        assert "leave out" in fix.loses and len(ended[1]) <= len(files)
    else:
        assert ended[:3] == (events, files, rate)
        assert torch.allclose(ended[3], weights, atol=1e-5)


MODEL = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.calls = nn.Linear(4, 8), nn.Linear(8, 1), 0
    def forward(self, x, labels=None):
        self.calls += 1
        h = self.a(x).sigmoid()
        if self.calls > 5:
            h *= 2
        return self.b(h) if labels is None else dict(loss=(self.b(h) - labels).square().mean())
model = Net(); opt = torch.optim.Adam(model.parameters(), 0.01)
X = torch.randn(32, 4); Y = X[:, :1].clone()
"""
LOOP = "for step in range(9):\n    opt.zero_grad()\n    model(X).sum().backward()\n    opt.step()"
UPDATES = "opt.state[model.a.weight]['step'].item()"


def steps_cell(kernel):
    return kernel.ok("%autograd_fix").payload[0]["text"]


def test_the_cell_of_steps_takes_the_place_of_the_magic_and_runs_once(kernel):
    kernel.ok(MODEL)
    kernel.fail(LOOP)
    payload = kernel.ok("%autograd_fix 1").payload[0]
    assert payload["replace"]
    kernel.ok(payload["text"])
    assert "were skipped" in kernel.ok(payload["text"]).printed and kernel.value(UPDATES) == 9


def test_run_all_passes_the_cells_that_a_fix_has_left(kernel):
    kernel.ok(MODEL)
    kernel.fail(LOOP)
    steps = steps_cell(kernel)
    for cell in (MODEL.replace("h *= 2", "h = h * 2"), LOOP, steps):
        kernel.ok(cell)
    assert kernel.value(UPDATES) == 9
    kernel.ok("%reload_ext ipy_autograd")
    assert "were skipped" in kernel.ok(steps).printed and kernel.value(UPDATES) == 9


def test_a_function_goes_on_with_its_own_optimizer(kernel):
    kernel.ok(MODEL)
    kernel.ok("""
        def fit(model, steps):
            inner = torch.optim.Adam(model.parameters())
            for step in range(steps):
                inner.zero_grad()
                model(X).sum().backward()
                inner.step()
            return inner
        """)
    kernel.fail("opt = fit(model, 9)")
    steps = steps_cell(kernel)
    kernel.ok(steps)
    assert kernel.value(UPDATES) == 9


def test_the_loss_of_a_failed_calls_variables_is_said(kernel):
    kernel.ok(MODEL + "def fit():\n" + textwrap.indent(LOOP, "    "))
    kernel.fail("fit()")
    kernel.run("1 / 0")
    assert "a later error has taken the place" in kernel.ok("%autograd_fix").printed


@pytest.mark.parametrize(
    "effect",
    ["seen.append(1)", "print(1, file=log)", "open('marks', 'a').write('1')", "table.add_(1)"],
)
def test_a_forward_pass_with_an_effect_is_not_run_again(kernel, effect):
    kernel.ok(MODEL + "seen, log, table = [], open('log', 'w'), torch.zeros(2)")
    kernel.ok(f"def loss_of(x):\n    {effect}\n    return model(x).sum()")
    cell = "for step in range(9):\n    loss = loss_of(X)\n    opt.zero_grad(); loss.backward(); opt.step()"
    assert "leave out the backward pass" in kernel.fail(cell).finding["fixes"][0]["loses"]
    kernel.ok(steps_cell(kernel))
    kernel.ok("log.close(); open('marks', 'a').close()")
    counts = "len(seen), len(open('log').readlines()), len(open('marks').read()), table[0].item()"
    assert kernel.value(f"max({counts})") == 9 and kernel.value(UPDATES) == 8


def test_a_pass_that_had_finished_keeps_its_gradients_and_does_not_run_again(kernel):
    kernel.ok("trunk, head = nn.Linear(2, 2), nn.Linear(2, 1); x = torch.ones(2)")
    passes = "z = trunk(x).tanh()\nfirst, second = z.sum(), head(z).sum()\nfirst.backward({})\nsecond.backward()"
    gradients = "[p.grad.tolist() for p in (*trunk.parameters(), *head.parameters())]"
    kernel.ok(passes.format("retain_graph=True"))
    wanted = kernel.value(gradients)
    kernel.ok("trunk.zero_grad(); head.zero_grad()")
    assert not kernel.fail(passes.format("")).finding["fixes"][0]["loses"]
    kernel.ok(steps_cell(kernel))
    assert kernel.value(gradients) == wanted


def test_a_call_that_cannot_be_continued_gets_only_the_swap(kernel, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "coach.py").write_text("def fit(model, opt, X):\n" + textwrap.indent(LOOP, "    "))
    kernel.ok(f"sys.path.insert(0, {str(folder)!r})\nimport coach\nsys.path.pop(0)")
    kernel.ok(MODEL)
    fix = kernel.fail("coach.fit(model, opt, X)").finding["fixes"][0]
    assert fix["grade"] == "same-result" and "The run stopped at line 1" in fix["loses"]
    kernel.ok(steps_cell(kernel))
    assert kernel.value(UPDATES) == 5
    kernel.ok("model(X).sum().backward()")


def test_an_edit_of_a_checked_cell_says_that_it_runs_everything_again(kernel):
    kernel.ok(MODEL.replace("> 5", "> 99"))
    fix = kernel.fail("%%autograd_check\n" + LOOP.replace("opt.zero_grad()", "pass")).finding[
        "fixes"
    ][0]
    assert "runs everything in cell" in fix["loses"]
    assert "no faults found" in kernel.ok(steps_cell(kernel)).text


@pytest.mark.parametrize("size", ["5, 3", "20000, 1000"])
@pytest.mark.parametrize("write", ["row += 1", "row.clamp_(max=1)"])
def test_a_lost_write_is_seen_at_any_size_and_when_it_is_done_already(kernel, size, write):
    kernel.ok(
        f"table = torch.full(({size}), 2.0); w = torch.ones(table.shape[1], requires_grad=True)"
    )
    fixes = kernel.fail(
        f"loss = (table * w).sum()\nrow = table[3]\n{write}\nloss.backward()"
    ).finding["fixes"]
    assert fixes and not any(
        "row = row" in edit["source"] for fix in fixes for edit in fix["edits"]
    )


@pytest.mark.parametrize(
    "source",
    [
        "iter(loader)",
        "itertools.cycle(loader)",
        "(batch for batch in list(loader))",
        "forever(loader)",
    ],
)
def test_a_batch_that_is_drawn_in_the_forward_statement_costs_no_trial(kernel, source):
    kernel.ok(
        MODEL + "import itertools\ndef forever(loader):\n    while True:\n        yield from loader"
    )
    kernel.ok("loader = torch.utils.data.DataLoader([dict(x=x) for x in X], 2)")
    kernel.ok(f"batches = {source}")
    reply = kernel.fail(LOOP.replace("model(X)", "model(**next(batches))"))
    assert reply.finding["fixes"][0]["grade"] == "same-result" and not reply.replay["reason"].count(
        "cells"
    )
    assert kernel.value("next(batches)['x'].equal(X[12:14])")


@pytest.mark.frameworks
def test_the_transformers_trainer_is_resumed_and_its_checkpoints_stay(kernel):
    setup = """import transformers
arguments = transformers.TrainingArguments("out", max_steps=9, save_steps=2, report_to=[], use_cpu=True, disable_tqdm=True)
trainer = transformers.Trainer(model, arguments, train_dataset=[dict(x=x, labels=y) for x, y in zip(X, Y)])"""
    ending = "model.a.weight.tolist(), sorted(os.listdir('out'))"
    for cell in (
        "torch.manual_seed(0)",
        MODEL.replace("h *= 2", "h = h * 2"),
        setup,
        "trainer.train()",
    ):
        kernel.ok(cell)
    wanted = kernel.value(f"({ending})")
    for cell in ("__import__('shutil').rmtree('out'); torch.manual_seed(0)", MODEL, setup):
        kernel.ok(cell)
    kernel.fail("result = trainer.train()")
    kernel.ok(steps_cell(kernel))
    assert kernel.value(f"({ending})") == wanted and kernel.value("result.global_step") == 9


@pytest.mark.frameworks
def test_lightning_is_resumed_with_its_optimizer(kernel):
    kernel.ok(MODEL)
    kernel.ok("""
        import lightning
        class Task(lightning.LightningModule):
            def training_step(self, batch, index):
                return self.model(batch).sum()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
            def on_train_start(self):
                starts.append(self.global_step)
        task = Task(); task.model = model; starts = []
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, enable_progress_bar=False)
        """)
    fix = kernel.fail("trainer.fit(task, torch.utils.data.DataLoader(X, 8))").finding["fixes"][0]
    assert "loader's first batches" in fix["loses"]
    kernel.ok(steps_cell(kernel))
    assert kernel.value(UPDATES.replace("opt", "trainer.optimizers[0]")) == 12
    assert kernel.value("starts") == [0]


def inside(header, ending=""):
    return f"{header}\n    " + LOOP.replace("\n", "\n    ") + ending


@pytest.mark.parametrize(
    ("ending", "goes_on"),
    [
        ("except KeyboardInterrupt:\n    model.eval()", True),
        ("except RuntimeError as error:\n    print(error)\n    raise", True),
        ("finally:\n    torch.save(model.state_dict(), 'last.pt')", True),
        ("except Exception:\n    opt.param_groups[0]['lr'] /= 10\n    raise", False),
        ("finally:\n    hook.remove()", False),
    ],
)
def test_a_run_whose_handler_has_cleaned_up_is_not_continued(kernel, ending, goes_on):
    kernel.ok(MODEL + "hook = model.register_forward_hook(lambda *args: None)")
    fix = kernel.fail(inside("try:", "\n" + ending)).finding["fixes"][0]
    kernel.ok(steps_cell(kernel))
    assert kernel.value(UPDATES) == (9 if goes_on else 5)
    assert ("has cleaned up" in fix["loses"]) is not goes_on


@pytest.mark.parametrize(
    "opening", ["open('log', 'w')", "gzip.open('log', 'wt')", "Path('log').open('w')"]
)
def test_a_writer_on_a_file_that_is_opened_again_goes_on(kernel, opening):
    kernel.ok(MODEL + "import csv, gzip\nfrom pathlib import Path")
    header = f"with {opening} as file:\n    writer = csv.writer(file)"
    kernel.fail(inside(header, "\n        writer.writerow([step])"))
    kernel.ok(steps_cell(kernel))
    assert kernel.value(opening.replace("'w", "'r") + ".read().split()") == list("012345678")


def test_an_epoch_that_is_cut_short_does_not_become_the_best(kernel):
    kernel.ok(MODEL)
    kernel.fail("""
        def train_epoch():
            total = 0
            for x in torch.utils.data.DataLoader(X, 8):
                opt.zero_grad(); model(x).sum().backward(); opt.step()
                total += 1
            return total / 4
        best, chosen = 2, []
        for epoch in range(3):
            score = train_epoch()
            if score < best:
                best = score
                chosen.append(epoch)
        """)
    kernel.ok(steps_cell(kernel))
    assert kernel.value("[best, chosen, epoch]") == [1, [0], 2]


EPOCHS = """
class Run:
    best, chosen, history = 2, [], []
    def epoch(self):
        self.total, counts = 0, []
        for x in torch.utils.data.DataLoader(X, 8):
            opt.zero_grad(); model(x).sum().backward(); opt.step()
            self.total += 1 / 4
            counts.append(1)
        return sum(counts) / 4
    def choose(self, score):
        if score < self.best:
            self.best = score
            self.chosen.append(epoch)
    def choose_by_total(self):
        self.choose(self.total)
run, history = Run(), []
"""


@pytest.mark.parametrize(
    "body",
    [
        "history.append(run.epoch())\n    if history[-1] < run.best: run.choose(history[-1])",
        "score = run.epoch(); history.append(score); run.choose(score)",
        "run.epoch(); history.append(run.total); run.choose_by_total()",
    ],
)
def test_a_partial_total_is_followed_through_lists_attributes_and_methods(kernel, body):
    kernel.ok(MODEL + EPOCHS)
    fix = kernel.fail(f"for epoch in range(3):\n    {body}").finding["fixes"][0]
    kernel.ok(steps_cell(kernel))
    assert kernel.value("[run.best, run.chosen, history]") == [1, [0], [1, 0.5, 1]]
    assert "`history` gets a figure for only a part" in fix["loses"]


@pytest.mark.parametrize(
    ("ending", "goes_on"),
    [
        ("model.load_state_dict(kept)", False),
        ("torch.save(kept, 'kept.pt')", False),
        ("print('done')", True),
    ],
)
def test_a_block_whose_exit_has_had_effects_is_not_entered_again(kernel, ending, goes_on):
    kernel.ok(MODEL + "import contextlib, copy")
    kernel.ok(f"""
        @contextlib.contextmanager
        def scratch():
            kept = copy.deepcopy(model.state_dict())
            try:
                yield
            finally:
                {ending}
        """)
    fix = kernel.fail(inside("with scratch():", "")).finding["fixes"][0]
    kernel.ok(steps_cell(kernel))
    assert kernel.value(UPDATES) == (9 if goes_on else 5)
    assert ("cannot be continued" in fix["loses"]) is not goes_on


def test_an_object_that_a_block_has_filled_is_not_replaced(kernel):
    kernel.ok(MODEL + "import contextlib")
    reply = kernel.fail(
        inside("with contextlib.nullcontext([]) as log:", "\n        log.append(1)")
    )
    assert "a new `log`" in reply.finding["fixes"][0]["loses"]
    kernel.ok(steps_cell(kernel))
    assert kernel.value("len(log)") == 5


def test_a_progress_bar_that_changes_meanwhile_costs_no_batch(kernel):
    kernel.ok(MODEL + "from tqdm import trange")
    kernel.ok("model.register_forward_hook(lambda *_: setattr(bar, 'miniters', bar.miniters + 1))")
    fix = kernel.fail(LOOP.replace("range(9)", "(bar := trange(9))")).finding["fixes"][0]
    kernel.ok(steps_cell(kernel))
    assert kernel.value(UPDATES) == 9 and "leave out" not in fix["loses"]


PLAIN = "net, X = nn.Linear(4, 1), torch.randn(8, 4)\nopt = torch.optim.SGD(net.parameters(), 0.1)"


def test_recorded_losses_are_kept_and_numpy_saves_them(kernel):
    kernel.ok(PLAIN + "\nimport numpy; seen = []")
    fix = kernel.fail("""
        for epoch in range(1):
            losses = []
            for x in X:
                opt.zero_grad(); loss = net(x).square().sum(); loss.backward(); opt.step()
                seen.append(loss.item())
                losses.append(loss)
            numpy.savetxt("curve.txt", numpy.array(losses))
        """).finding["fixes"][0]
    assert fix["grade"] != "untried" and not kernel.value(
        "__import__('os').path.exists('curve.txt')"
    )
    kernel.ok(steps_cell(kernel))
    assert kernel.value("numpy.loadtxt('curve.txt').tolist() == seen")


@pytest.mark.parametrize(
    ("term", "keyword"),
    [
        ("slope.square().sum()", "create_graph"),
        ("nn.MSELoss()(slope + out, X)", "create_graph"),
        ("model(X + 0.1 * slope.sign()).square().sum()", "retain_graph"),
    ],
)
def test_a_derivative_that_is_a_part_of_the_loss_gets_a_graph(kernel, term, keyword):
    kernel.ok("model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()); X = torch.randn(8, 4)")
    finding = kernel.fail(f"""
        x = X.clone().requires_grad_()
        out = model(x)
        slope = torch.autograd.grad(out.sum(), x)[0]
        (out.square().sum() + {term}).backward()
        """).finding
    (fix,) = finding["fixes"]
    assert f"{keyword}=True" in fix["edits"][0]["source"] and fix["grade"] != "untried"
    assert not fix["loses"]


@pytest.mark.parametrize(("use", "grade"), [("loss.item()", "runs"), ("int(loss)", "untried")])
def test_an_error_in_the_rest_of_the_iteration_is_mended_or_said(kernel, use, grade):
    kernel.ok(PLAIN)
    fix = kernel.fail(f"""
        for x in torch.utils.data.DataLoader(X, 2):
            loss = net(x).square()
            opt.zero_grad(); loss.backward(); opt.step()
            print({use})
        """).finding["fixes"][0]
    assert fix["grade"] == grade and ("raises" in fix["note"]) is (grade == "untried")


def test_data_that_a_write_has_given_a_graph_is_not_drawn_again(kernel):
    kernel.ok("data = torch.randn(8, 4)\nlabels = data[:, :1].clone()")
    kernel.ok("""
        class Coupling(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(2, 4)
            def forward(self, x):
                scale, shift = self.layer(x[:, :2]).chunk(2, 1)
                x[:, 2:] = x[:, 2:] * scale.tanh().exp() + shift
                return x.flip(1)
        flow = nn.Sequential(Coupling(), Coupling())
        opt = torch.optim.SGD(flow.parameters(), 0.01)
        """)
    kernel.fail("""
        for step in range(4):
            loss = (flow(data)[:, :1] - labels).square().mean()
            opt.zero_grad(); loss.backward(); opt.step()
        """)
    before = kernel.value("data.tolist()")
    kernel.ok(steps_cell(kernel))
    assert kernel.value("[step, data.tolist()]") == [3, before]


def test_a_constant_that_is_detached_keeps_its_old_values(kernel):
    kernel.ok(PLAIN)
    kernel.fail("""
        old = net(X).tanh()
        first = old.tolist()
        for step in range(3):
            opt.zero_grad(); (net(X) - old).square().sum().backward(); opt.step()
        """)
    kernel.ok(steps_cell(kernel))
    assert kernel.value("[step, old.tolist() == first]") == [2, True]


def test_a_state_that_moves_on_twice_is_said(kernel):
    kernel.ok("""
        class Memory(nn.LSTMCell):
            state = None
            def forward(self, x):
                self.state = super().forward(x, self.state)
                return self.state[0]
        cell = Memory(4, 4); opt = torch.optim.SGD(cell.parameters(), 0.1)
        """)
    fix = kernel.fail("""
        for step in range(3):
            opt.zero_grad(); cell(torch.ones(1, 4)).sum().backward(); opt.step()
        """).finding["fixes"][0]
    assert "running state of `cell` once more" in fix["loses"]


def test_a_state_that_the_next_iteration_reads_may_be_made_anew(kernel):
    kernel.ok("""
        field = nn.Linear(4, 4)
        def integrate(y):
            path = []
            for _ in range(3):
                path.append(y)
                y += 0.1 * field(y)
            return torch.stack(path)
        """)
    fixes = kernel.fail("integrate(torch.ones(4)).square().sum().backward()").finding["fixes"]
    assert any("y = y + " in fix["title"] and fix["grade"] == "runs" for fix in fixes)


def test_what_was_made_in_inference_mode_keeps_its_values(kernel):
    kernel.ok(PLAIN)
    kernel.ok("with torch.inference_mode():\n    rows = torch.randperm(8)\n    old = net(X[rows])")
    kernel.ok("inputs = X[rows].clone(); net.bias.data += 1")
    before = kernel.value("[rows.tolist(), old.tolist()]")
    kernel.fail("""
        for step in range(3):
            opt.zero_grad(); (net(inputs) * old).sum().backward(); opt.step()
        """)
    kernel.ok(steps_cell(kernel))
    assert kernel.value("[step, rows.tolist(), old.tolist()]") == [2, *before]


def test_steps_that_would_fail_on_a_part_of_a_loop_are_not_given(kernel):
    kernel.ok(PLAIN + "\nloader = torch.utils.data.DataLoader(X, 2)\nimport numpy")
    kernel.ok("""
        def score():
            rows = []
            for x in loader:
                rows.append(net(x).numpy())
            return numpy.concatenate(rows).reshape(8)
        """)
    fix = kernel.fail("scores = score()").finding["fixes"][0]
    assert fix["grade"] == "runs"
    kernel.ok(steps_cell(kernel))
    assert kernel.value("len(score())") == 8


def test_a_total_is_detached_only_in_the_branch_that_updates(kernel):
    kernel.ok(PLAIN)
    fix = kernel.fail("""
        total = 0
        for i in range(6):
            total = total + net(X).square().mean()
            if i % 2:
                total.backward(); opt.step(); opt.zero_grad()
        """).finding["fixes"][0]
    assert "\n        total = total.detach()" in fix["edits"][0]["source"]


def test_no_fix_makes_a_leaf_of_what_a_layer_has_computed(kernel):
    kernel.ok(PLAIN)
    fixes = kernel.fail("h = net(X)\nh.sum().backward()\nh.grad.norm()").finding["fixes"]
    assert [fix["title"] for fix in fixes] == ["keep the gradient of `h`"]


def test_a_constant_loss_is_found_beside_a_logged_number(kernel):
    kernel.ok(
        PLAIN
        + "\ndef loss_of(i):\n    if i < 2:\n        return net(X).sum()\n    return torch.tensor(0.0)"
    )
    body = "loss = loss_of(i)\n    log = net(X).sum().item(), loss.item()\n    loss.backward()"
    culprit = kernel.fail(f"for i in range(3):\n    {body}").finding["culprit"]
    assert culprit["frames"][-1]["source"].strip() == "return torch.tensor(0.0)"


def test_a_derivative_under_no_grad_in_a_function_without_updates(kernel):
    kernel.ok(
        PLAIN
        + "\ndef slope(x):\n    found, = torch.autograd.grad(net(x).sum(), x)\n    return found"
    )
    cell = "for i in range(2):\n    opt.step()\n    with torch.no_grad():\n        slope(X.requires_grad_())"
    assert kernel.fail(cell).finding["culprit"]["frames"][-1]["line"] == 3


def test_a_root_under_where_is_clamped_however_negative_its_input(kernel):
    kernel.ok(PLAIN)
    cell = "h = net(X) - 5\nh = torch.where(h > 0, h.sqrt(), h)\nh.sum().backward()"
    kernel.ok("%%autograd_check\n" + cell)
    finding = kernel.report()["findings"][0]
    assert "clamp_min" in finding["fixes"][0]["edits"][0]["source"]
    assert "no rounding error" not in finding["advice"]


def test_a_model_that_keeps_what_it_computes_gets_its_line(kernel):
    kernel.ok(
        PLAIN
        + "\nkept = {}\ndef tap(module, given, out):\n    kept.setdefault('a', []).append(out.norm())"
    )
    cell = "net.register_forward_hook(tap)\nfor _ in range(20):\n    opt.zero_grad(); net(X).sum().backward(); opt.step()"
    kernel.ok("%%autograd_check\n" + cell)
    (hint,) = kernel.report()["hints"]
    assert "kept.setdefault" in hint["culprit"]["frames"][-1]["source"]
