"""These need a GPU. `test_unharmed.py` has a twin of each that does not."""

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


@pytest.fixture
def cuda(fresh):
    """A kernel of its own, since some of these tests end its CUDA context."""
    fresh.ok("""
        %load_ext ipy_autograd
        import ipy_autograd, torch, torch.nn.functional as F
        from torch import nn
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).cuda()
        X, Y = torch.randn(16, 4).cuda(), torch.randn(16, 1).cuda()
        opt = torch.optim.AdamW(net.parameters())
        def train(loss_at, steps):
            for step in range(steps):
                opt.zero_grad()
                loss_at(step).backward()
                opt.step()
        """)
    return fresh


BUG = "y = model(X).exp()\ny += 1\ny.sum().backward()"


def test_the_cuda_graphs_of_a_compiled_model_survive_recording(cuda):
    cuda.ok("fast = torch.compile(net, mode='reduce-overhead')")
    train = "train(lambda _: F.mse_loss(fast(X), Y), 12)"
    cuda.ok("%%autograd_check\n" + train)
    assert not cuda.report()["findings"]
    cuda.ok("%autograd_watch on")
    cuda.ok(train)


def test_a_sharded_model_survives_a_nan(cuda):
    cuda.ok("""
        from torch.distributed.fsdp import fully_shard
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        fully_shard(net[0]), fully_shard(net)
        opt = torch.optim.AdamW(net.parameters())
        %autograd_watch on
        """)
    cuda.ok("train(lambda step: (net(X) * (step - 30)).square().sum().sqrt(), 40)")
    cuda.ok("torch.cuda.synchronize()")
    assert cuda.report()["findings"][0]["kind"] == "nan-gradient"


def test_a_captured_graph_does_not_run_again(cuda):
    cuda.ok("""
        count, graph = torch.zeros(1).cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            count += 1
        model = lambda x: graph.replay() or net(x)
        """)
    assert cuda.fail(BUG).replay["status"] == "stopped"
    assert cuda.value("count.item()") == 1


def test_a_write_on_a_side_stream_is_put_back(cuda):
    cuda.ok("""
        side, average = torch.cuda.Stream(), torch.full((1 << 20,), 100.0).cuda()
        def model(x):
            with torch.cuda.stream(side):
                torch.cuda._sleep(500_000_000)
                average.add_(1)
            return net(x)
        """)
    assert cuda.fail(BUG).replay["status"] == "reproduced"
    assert cuda.value("[torch.cuda.synchronize(), average.unique().tolist()]") == [None, [101]]


def test_cudnns_dropout_state_does_not_move(cuda):
    cuda.ok("""
        rnn, rows = nn.LSTM(4, 8, 2, batch_first=True, dropout=0.5).cuda(), torch.randn(5, 7, 4).cuda()
        def sums(between):
            torch.manual_seed(1)
            return rnn(rows)[0].sum().item(), between() and None, rnn(rows)[0].sum().item()
        probe = lambda: ipy_autograd.probe(lambda x: F.dropout(rnn(x)[0]), rows)
        """)
    assert cuda.value("sums(lambda: 1) == sums(probe)")


def test_the_users_device_side_assert_is_not_our_bug(cuda):
    cuda.ok("%autograd_watch on\nlabels = torch.randint(8, (16,)).cuda()")
    reply = cuda.run("""
        def loss_at(step):
            torch.cuda._sleep(100_000_000)
            return F.cross_entropy(net[0](X), labels + step // 20 * 99)
        train(loss_at, 30)
        """)
    assert "device-side assert" in reply.traceback and "bug of its own" not in reply.printed


def test_the_transformers_callback_is_quiet_in_float16(cuda):
    cuda.ok("""
        import transformers as t
        from ipy_autograd.integrations.transformers import AutogradCallback
        model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=99, n_embd=64, n_layer=2, n_head=2))
        arguments = t.TrainingArguments("out", max_steps=8, optim="adamw_torch", fp16=True, report_to=[])
        data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(99, (64, 32))]
        t.Trainer(model, arguments, train_dataset=data, callbacks=[AutogradCallback()]).train()
        """)
    assert cuda.value("not getattr(ipy_autograd.last_report(), 'findings', ())")
