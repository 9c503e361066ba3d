"""Faults beyond the cases. A line marked `# culprit` or `# origin` is the right answer."""

import pytest

from ipy_autograd.torchapi.internals import SEES_SAVED

from .programs import blamed, marked, run

SETUP = """
    from torch.utils.checkpoint import checkpoint
    x = torch.rand(4, 3) + 0.5
    w = torch.ones(3, requires_grad=True)
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    early_alias = net[2].weight.data
    """
FAULTS = {
    "disjoint slices": (
        "modified-after-save",
        """
        loss = (x[:2] * w).sum()  # origin
        x[2:] = 0  # culprit
        loss.backward()""",
    ),
    "saved by a write through a view": (
        "modified-after-save",
        """
        h = x * w
        h[0].sigmoid_()  # origin
        h[1].sigmoid_()  # culprit
        h.sum().backward()""",
    ),
    "a gradient that accumulates": (
        "modified-after-save",
        """
        w.sum().backward()
        loss = (w * w.grad).sum()  # origin
        w.sum().backward()  # culprit
        loss.backward()""",
    ),
    "the first of a thousand writes": (
        "modified-after-save",
        """
        for _ in range(300): x += 1
        loss = (x * w).sum()  # origin
        x *= 1  # culprit
        for _ in range(1000): x -= 1
        loss.backward()""",
    ),
    "a view of a chunk": (
        "forbidden-view-write",
        """
        a, b = (x * w).chunk(2)  # origin
        flat = a.view(-1)
        flat += 1  # culprit""",
    ),
    "a parameter made from a tensor": (
        "leaf-write",
        """
        start = torch.zeros(3)
        p = nn.Parameter(start)  # origin
        p -= 1  # culprit""",
    ),
    "overlap that torch misses": (
        "memory-overlap",
        """
        m = torch.rand(2, 9)
        m[:, 3:].add_(m[:, :-3])  # culprit origin""",
    ),
    "an alias from before the recording": (
        "silent-write",
        """
        loss = net(x).sum()  # origin
        early_alias.mul_(2)  # culprit
        loss.backward()""",
    ),
    "assigning .data": (
        "silent-write",
        """
        loss = (w * w).sum()  # origin
        w.data = w.data * 2  # culprit
        loss.backward()""",
    ),
    "saved-tensor hooks": (
        "silent-write",
        """
        with torch.autograd.graph.save_on_cpu():
            h = (x * w).exp()  # origin
        h += 1  # culprit
        h.sum().backward()""",
    ),
    "inside a non-reentrant checkpoint": (
        "silent-write",
        """
        def block(t):
            h = t.sigmoid()  # origin
            h *= 2  # culprit
            return h.sin()
        checkpoint(block, x * w, use_reentrant=False).sum().backward()""",
    ),
    "weights that change under a checkpoint": (
        "silent-write",
        """
        loss = checkpoint(net, x * w, use_reentrant=False).sum()  # origin
        with torch.no_grad():
            net[0].weight.mul_(2)  # culprit
        loss.backward()""",
    ),
    "numpy through .numpy()": (
        "silent-write",
        """
        array = x.numpy()
        loss = (x * w).sum()  # origin
        total = array.sum()
        array *= 2  # culprit
        print(total)
        loss.backward()""",
    ),
    "nan without anomaly mode": (
        "nan-gradient",
        """
        masked = (x * w).masked_fill(x > 1.2, float("-inf")).exp()
        loss = (w - 1).abs().sqrt().sum() + masked.sum()  # culprit
        loss.backward()""",
    ),
    "a harmless infinity before the harmful one": (
        "nan-gradient",
        """
        safe = (w - 2).relu().sqrt()
        bad = (w - 1).log()  # culprit
        (safe + bad).sum().backward()""",
    ),
    "entropy of a masked distribution": (
        "nan-gradient",
        """
        logp = (x * w).masked_fill(torch.eye(4, 3).bool(), float("-inf")).log_softmax(1)
        entropy = logp.exp() * logp  # culprit
        entropy.sum().backward()""",
    ),
    "floats summed in Python": (
        "no-grad-path",
        """
        total = 0
        for row in x:
            print(net(row).mean().item())
            total += net(row).sum().item()  # culprit
        torch.tensor(total / 4).backward()""",
    ),
    "frozen": (
        "no-grad-path",
        """
        for p in net.parameters():
            p.requires_grad = False  # culprit
        net(x).sum().backward()""",
    ),
    "a decorator": (
        "no-grad-path",
        """
        @torch.no_grad()  # culprit
        def predict(t):
            return net(t)
        F.mse_loss(predict(x), net(x).detach()).backward()""",
    ),
    ".data": (
        "no-grad-path",
        """
        out = net(x).data  # culprit
        out.sum().backward()""",
    ),
    "requires_grad after the forward": (
        "unused-input",
        """
        out = net(x).sum()
        x.requires_grad_()  # culprit
        torch.autograd.grad(out, x)""",
    ),
    "one of two returns": (
        "bad-custom-backward",
        """
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                return t * 2
            @staticmethod
            def backward(ctx, g):
                if g.dim() == 5:
                    return g
                return g, g  # culprit
        Twice.apply(w).sum().backward()  # origin""",
    ),
    "a shape that differs on recompute": (
        "checkpoint-mismatch",
        """
        sizes = [2, 3]
        def block(t):
            t = t.sin()
            t = t[: sizes.pop()]  # culprit
            return t.cos()
        checkpoint(block, w * 1, use_reentrant=False).sum().backward()  # origin""",
    ),
    "a non-leaf for the optimizer": (
        "api-misuse",
        """
        scaled = torch.ones(3, requires_grad=True) * 0.1  # culprit
        torch.optim.SGD([scaled], lr=0.1)""",
    ),
    "a vector loss": (
        "api-misuse",
        """
        net(x).backward()  # culprit""",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name):
    if name == "inside a non-reentrant checkpoint" and not SEES_SAVED:
        pytest.skip("this torch hands back a tensor that its hook never saw")
    kind, source = FAULTS[name]
    report, _, error = run(source, SETUP)
    (finding,) = report.findings
    assert finding.kind == kind, error
    for role in ("culprit", "origin"):
        if marked(source, role):
            assert blamed(getattr(finding, role)) in marked(source, role), str(report)


HARMLESS = {
    "interleaved numpy columns": """
        table = np.ones((4, 6), dtype="float32")
        loss = (torch.from_numpy(table)[:, ::2] * w).sum()
        table[:, 1::2] = 7
        loss.backward()""",
    "write, then restore": """
        loss = net(x).sum()
        step = torch.randn(1, 3) * 0.01
        net[2].weight.data.add_(step)
        net[2].weight.data.sub_(step)
        loss.backward()""",
    "a write that changes nothing": """
        loss = net(x).sum()
        net[2].weight.data.clamp_(-9, 9)
        loss.backward()""",
    "a saved tensor that is never read": """
        loss = net(x).sum()
        net[2].weight.data.mul_(2)
        loss.backward(inputs=[net[2].weight])""",
    "an overlap with the right result": """
        m = torch.rand(2, 9)
        m[:, :-3].add_(m[:, 3:])""",
    "an intended mask": """
        scores = (x * w).masked_fill(torch.eye(4, 3).bool(), float("-inf"))
        (scores + torch.ones(4, 3).tril(1).log()).softmax(1).square().sum().backward()""",
    "an overflow that GradScaler skips": """
        opt, scaler = torch.optim.SGD(net.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=2.0**120)
        scaler.scale(net(x).sum() * 1e9).backward()
        assert not net[2].bias.grad.isfinite().all()
        scaler.step(opt), scaler.update()""",
    "a write through .data inside a custom forward": """
        class Rounded(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                out = t.clone()
                out.data.round_()
                ctx.save_for_backward(out)
                return out
            @staticmethod
            def backward(ctx, g):
                return g * ctx.saved_tensors[0]
        Rounded.apply(w * 0.3).sum().backward()""",
    "hooks that keep a copy": """
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
            h = w.exp()
        h += 1
        h.sum().backward()""",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm(name):
    report, _, error = run(HARMLESS[name], SETUP)
    assert error is None and not report.findings, str(report)


def test_disjoint_slices_are_drawn_and_called_disjoint():
    (finding,) = run(FAULTS["disjoint slices"][1], SETUP)[0].findings
    assert finding.situation == "disjoint" and "disjoint" in finding.memory.note
    assert [region.runs for region in finding.memory.regions] == [((0, 6),), ((6, 12),)]


def test_later_writes_are_folded():
    (finding,) = run(FAULTS["the first of a thousand writes"][1], SETUP)[0].findings
    assert [node.title for node in finding.chain.nodes if node.fold == "summary"] == ["× 1000 more"]


def test_two_possible_cuts_give_no_culprit():
    (finding,) = run("a = net(x).detach()\nb = net(x).data\n(a - b).sum().backward()", SETUP)[
        0
    ].findings
    assert finding.culprit is None and "Several lines" in finding.unknown


def test_independent_faults_are_reported_together_and_once():
    report, _, error = run(
        """
        m = torch.rand(2, 9)
        for _ in range(5):
            loss = net(x).sum()
            net[2].weight.data.mul_(2)
            loss.backward()
            m[:, 3:].add_(m[:, :-3])
            (w - 1).abs().sqrt().sum().backward()
        w += 1
        """,
        SETUP,
    )
    kinds = [finding.kind for finding in report.findings]
    assert kinds == ["leaf-write", "nan-gradient", "silent-write", "memory-overlap"]
    assert error.autograd_report is report


def test_nan_names_indices_and_inputs():
    (finding,) = run("(w * torch.tensor([1.0, -2.0, 1.0])).sqrt().sum().backward()", SETUP)[
        0
    ].findings
    assert finding.why == "Its result is nan at [1] (input = -2)."


@pytest.mark.skipif(not SEES_SAVED, reason="this torch shows only the stale tensor that raised")
def test_24_layers_are_one_finding():
    (finding,) = run("""
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(25)))
        loss = model(torch.ones(2, 3)).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        loss.backward()""")[0].findings
    assert len(finding.tensors) == 24 and "and 20 more" in finding.notes[0]


def test_data_parallel_is_recognised_from_the_message_alone():
    """A simulation: this is the message of a real DataParallel run, which needs two GPUs."""
    (finding,) = run("""
        raise RuntimeError(
            "Caught RuntimeError in replica 0 on device 0.\\nOriginal Traceback (most recent call last):\\n"
            "RuntimeError: Output 3 of BroadcastBackward is a view and its base or another view of its base has "
            "been modified inplace. This view is the output of a function that returns multiple views.")""")[
        0
    ].findings
    assert finding.culprit is None and "optimizer step inside the replicated call" in finding.why


def test_a_numpy_write_is_named_and_underlined_by_its_statement():
    source = """
        staging, other = np.ones(3, dtype="float32"), np.zeros(3)
        loss = (torch.from_numpy(staging) * w).sum()
        staging[:] = other[:3]
        loss.backward()"""
    report = run(source, SETUP)[0]
    assert report.findings[0].headline.startswith("`staging` changed")
    assert "^" * len("staging[:] = other[:3]") in str(report)
