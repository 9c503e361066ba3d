"""Steps that fill the memory, today's kernels and wrappers, and large notebooks."""

import sys

import pytest

from .kernel import line_of

CAP = """
import psutil, resource, torch, torch._dynamo
from torch import nn
%load_ext ipy_autograd
def allow(megabytes):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + megabytes * 2**20, -1))
class Deep(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.scales = nn.ParameterList(torch.ones(1024) for _ in range(depth))
    def forward(self, x):
        for scale in self.scales:
            x = (x * scale).tanh()
        return x
big = torch.randn(10240, 1024)  # 40 MB, which each layer saves once
"""
GATED = """
class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 1)
    def forward(self, x):
        g = self.a(x).sigmoid()
        g *= 2
        return self.b(g)
X = torch.randn(16, 4)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")


def loop(*body, steps=3):
    lines = "\n    ".join(("opt.zero_grad()", *body, "loss.backward()", "opt.step()"))
    return f"for step in range({steps}):\n    {lines}"


def follow(kernel):
    fix = kernel.report()["findings"][0]["fixes"][0]
    assert fix["grade"] != "untried"
    for step in fix["steps"]:
        kernel.ok(step["source"])


@on_linux
def test_a_step_that_takes_most_of_the_memory_gets_its_line_and_then_its_fix(fresh):
    fresh.ok(CAP)
    fresh.ok("model = Deep(36); opt = torch.optim.SGD(model.parameters(), 0.1); allow(2200)")
    reply = fresh.fail(loop("h = model(big).sigmoid()", "h *= 2", "loss = h.mean()", steps=1))
    assert line_of(reply.finding["culprit"]) == "h *= 2"
    assert fresh.value("h.grad_fn.next_functions[0][0].next_functions[0][0]._saved_result.shape")
    assert "the failed graph had saved were freed" in fresh.ok("%autograd_replay").text
    follow(fresh)
    assert fresh.value("bool((model.scales[-1] != 1).any())")


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "wrap",
    [
        "model = nn.parallel.DistributedDataParallel(Gated())",
        "from torch.distributed.fsdp import fully_shard\n"
        "model = fully_shard(Gated(), mesh=torch.distributed.init_device_mesh('cpu', (1,)))",
    ],
)
def test_a_data_parallel_model_on_one_rank_is_replayed_and_goes_on(kernel, wrap):
    kernel.ok(f"{GATED}{wrap}\nopt = torch.optim.Adam(model.parameters())")
    assert (
        line_of(kernel.fail(loop("loss = model(X).square().mean()")).finding["culprit"]) == "g *= 2"
    )
    steps = 2 if "trains nothing" in kernel.report()["findings"][0]["fixes"][0]["loses"] else 3
    follow(kernel)
    assert kernel.value("[int(s['step']) for s in opt.state.values()]") == [steps] * 4


def test_what_an_operator_declares_that_it_writes_is_put_back(kernel):
    kernel.ok("""
        import uuid
        @torch.library.custom_op(f"test_{uuid.uuid4().hex}::count", mutates_args=["total"])
        def count(total: torch.Tensor) -> None:
            total.add_(1)
        net, total = nn.Linear(2, 2), torch.zeros(100_000)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        def forward():
            count(total)
            return net(torch.ones(2)).exp()
        """)
    reply = kernel.fail(loop("h = forward()", "h += 1", "loss = h.sum()"))
    assert line_of(reply.finding["culprit"]) == "h += 1"
    assert kernel.value("total.max().item()") == 1


def test_the_body_of_an_operator_is_guarded(kernel):
    kernel.ok("""
        import uuid, signal
        @torch.library.custom_op(f"test_{uuid.uuid4().hex}::ring", mutates_args=["x"])
        def ring(x: torch.Tensor) -> None:
            signal.alarm(0)
        net = nn.Linear(2, 2); opt = torch.optim.SGD(net.parameters(), 0.1)
        """)
    reply = kernel.fail(
        loop(
            "h = net(x := torch.ones(2)).exp() * 1 ** (ring(x * 1) is None)",
            "x += 1",
            "loss = h.sum()",
        )
    )
    assert reply.replay["status"] == "stopped" and "alarm" in reply.replay["reason"]


@pytest.mark.frameworks
def test_flex_attention_is_replayed(kernel):
    kernel.ok("""
        import torch.nn.attention.flex_attention as flex
        qkv, rows = nn.Linear(16, 48), torch.randn(1, 1, 128, 16)
        opt = torch.optim.SGD(qkv.parameters(), 0.1)
        """)
    body = "h = flex.flex_attention(*qkv(rows).chunk(3, -1)).sigmoid()", "h *= 2", "loss = h.mean()"
    kernel.ok("check, flex._validate_device = flex._validate_device, lambda *args: None")
    try:
        assert line_of(kernel.fail(loop(*body)).finding["culprit"]) == "h *= 2"
    finally:
        kernel.ok("flex._validate_device = check")


def test_a_step_that_samples_a_large_buffer_gets_a_tried_fix_in_small_updates(kernel):
    kernel.ok("""
        import random
        buffer = [(torch.ones(2), [i]) for i in range(100_000)]
        net = nn.Linear(2, 2); opt = torch.optim.SGD(net.parameters(), 0.1)
        """)
    reply = kernel.fail(loop("h = net(random.choice(buffer)[0]).exp()", "h += 1", "loss = h.sum()"))
    assert reply.finding["fixes"][0]["grade"] != "untried"
    shown = reply.of("display_data", "update_display_data")
    assert sum(len(str(text)) for one in shown for text in one["data"].values()) < 200_000
