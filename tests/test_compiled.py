"""Under the watch and the check, `torch.compile` makes the same graphs, and every pass is tested."""

import contextlib

import pytest
import torch
from torch import nn

import ipy_autograd

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


def writes(x):
    y = x * 2
    y += 1
    y[0] = 0
    torch.Tensor.add_(y, 1)
    return y.relu_()


def samples(x):
    return torch.distributions.Normal(x, 1.0, validate_args=False).log_prob(x * 2)


def compiler(graphs, name="aot_eager"):
    torch._dynamo.reset()

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    return backend


@pytest.mark.parametrize(
    ("function", "kind"), [(writes, torch.Tensor), (writes, Tagged), (samples, torch.Tensor)]
)
def test_a_whole_graph_is_compiled_once_and_the_same(function, kind):
    def behaviour():
        graphs = []
        fast = torch.compile(function, backend=compiler(graphs, "eager"), fullgraph=True)
        return [fast(torch.ones(2).as_subclass(kind)).tolist() for _ in range(2)], graphs

    plain, w = behaviour(), nn.Parameter(torch.ones(2))
    with ipy_autograd.check(watch=True):
        for _ in range(50):
            w.sum().backward()
        assert behaviour() == plain
        assert "add_" in vars(torch.Tensor)  # writes are noted again


def training(graphs):
    torch.manual_seed(0)
    net, x = nn.Linear(4, 2), torch.randn(3, 4)
    opt = torch.optim.Adam(net.parameters())

    @torch.compile(backend=compiler(graphs))
    def step():
        opt.zero_grad()
        net(x).square().mean().backward()
        opt.step()

    return net, step


@pytest.mark.parametrize("watch", [False, True])
def test_a_compiled_step_trains_as_it_would_have(watch):
    def trained(context):
        graphs = []
        net, step = training(graphs)
        with context as run:
            for _ in range(50):
                step()
        assert run is None or not (run.report.findings or run.report.hints), run.report
        return net.weight.tolist(), len(graphs)

    assert trained(ipy_autograd.check(watch=watch)) == trained(contextlib.nullcontext())


def test_a_step_that_was_compiled_before_is_not_compiled_again_in_each_cell():
    graphs = []
    _, step = training(graphs)
    step()
    with ipy_autograd.check(watch=True):
        step()
    with torch._dynamo.config.patch(error_on_recompile=True):
        with ipy_autograd.check(watch=True):
            for _ in range(50):
                step()
        step()
    assert len(graphs) == 2


def test_a_late_nan_in_a_compiled_step_of_a_file_is_told(kernel):
    culprit = "return (y.square().sum(1) * sign).sqrt().mean()"
    kernel.ok(f"""
        import pathlib, sys
        pathlib.Path("steps.py").write_text('''
        import torch
        def loss_of(y, sign):
            {culprit}
        @torch.compile(backend="aot_eager")
        def train(net, opt, x, sign):
            opt.zero_grad()
            loss_of(net(x), sign).backward()
            opt.step()
        ''')
        sys.path.insert(0, str(pathlib.Path.cwd()))
        from steps import train
        net = nn.Linear(4, 2)
        opt = torch.optim.SGD(net.parameters(), 0.01)
        """)
    kernel.ok("%config AutogradCheck.try_fixes = False\n%autograd_watch on")
    reply = kernel.ok("""
        for step in range(70):
            train(net, opt, torch.ones(3, 4), torch.tensor(-1.0 if step == 60 else 1.0))
        """)
    (finding,) = kernel.report()["findings"]
    assert finding["culprit"]["frames"][-1]["source"].strip() == culprit, reply.text
    assert "loss_of(net(x), sign).backward()" in reply.text


@pytest.mark.parametrize("replays", [True, False])
def test_an_error_of_the_compiler_is_not_blamed_on_the_call(kernel, replays):
    kernel.ok(f"""
        %config AutogradCheck.auto_replay = {replays}
        token = nn.Parameter(torch.ones(1, 4))
        @torch.compile(backend="aot_eager")
        def embed(x):
            rows = token.expand(len(x), -1)
            rows[..., 0] = 0
            return x + rows
        """)
    culprit = kernel.fail("embed(torch.ones(2, 4)).sum().backward()").finding["culprit"]
    assert (culprit and culprit["frames"][-1]["source"].strip()) == (
        "rows[..., 0] = 0" if replays else None
    )
