"""These need a GPU, and have not been run on one."""

import pytest
import torch

from .kernel import line_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_foreach_step_is_found_and_rolled_back(kernel):
    kernel.ok("""
        %config AutogradCheck.auto_replay = False
        net = nn.Sequential(nn.Linear(600, 600), nn.Dropout(), nn.Linear(600, 1)).cuda()
        opt = torch.optim.Adam(net.parameters())
        """)
    kernel.fail(
        "loss = net(torch.rand(4, 600, device='cuda')).sum()\nloss.backward(retain_graph=True)\nopt.step()\nloss.backward()"
    )
    state = "[torch.cuda.get_rng_state().tolist(), [(p.sum().item(), p.grad.sum().item(), p._version) for p in net.parameters()]]"
    before = kernel.value(state)
    kernel.ok("%autograd_replay")
    assert line_of(kernel.report()["findings"][0]["culprit"]) == "opt.step()"
    assert kernel.value(state) == before


def test_a_write_on_the_devices_backward_thread(kernel):
    reply = kernel.fail("""
        from torch.utils.checkpoint import checkpoint
        def block(x):
            y = x.exp()
            y *= 2
            return y
        checkpoint(block, torch.ones(3, device="cuda", requires_grad=True), use_reentrant=True).sum().backward()
        """)
    assert line_of(reply.finding["culprit"]) == "y *= 2"
