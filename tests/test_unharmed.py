"""Recording breaks no run, and a rollback is exact. These are the twins of `test_cuda.py`."""

import shutil
import sys
import threading
from unittest import mock

import pytest
import torch

from ipy_autograd import last_report
from ipy_autograd.record.evidence import health
from ipy_autograd.replay import verification
from ipy_autograd.torchapi import calls, internals, schemas

from . import sweep
from .notebooks import ROOT
from .programs import run

BUG = "y = model(X).exp()\ny += 1\ny.sum().backward()"
NET = """import torch, torch.nn.functional as F
from torch import nn
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
X, Y = torch.randn(16, 4), torch.randn(16, 1)
opt = torch.optim.SGD(net.parameters(), 0.01)
"""
LOOP = "for step in range({}):\n    opt.zero_grad()\n    loss = {}\n    loss.backward()\n    opt.step()"
LATE_NAN = LOOP.format(33, "(net(X) * (step - 30)).square().sum().sqrt()")


def test_our_mode_is_off_inside_a_compiled_backward():
    setup = """
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd
        modes = []
        def backward_compiler(graph, inputs):
            def run(*args):
                modes.append(torch._C._len_torch_function_stack())
                return graph(*args)
            return make_boxed_func(run)
        backend = aot_autograd(fw_compiler=lambda g, _: make_boxed_func(g), bw_compiler=backward_compiler)
        fast = torch.compile(nn.Linear(2, 2), backend=backend)
        """
    report, scope, error = run("fast(torch.ones(2)).sum().backward()", setup)
    torch._dynamo.reset()
    torch.distributions.Distribution.set_default_validate_args(True)
    assert (error, scope["modes"], report.findings) == (None, [0], ())


@pytest.mark.parametrize("offset", [0, 2])
def test_a_tensor_whose_memory_was_freed_is_not_dense(offset):
    tensor = torch.ones(8)[offset:]
    assert internals.is_dense(tensor) and internals.is_dense(tensor[:0])
    tensor.untyped_storage().resize_(0)
    assert not internals.is_dense(tensor)


SHARDED = """from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
fully_shard(net[0], mesh=mesh), fully_shard(net, mesh=mesh)
opt = torch.optim.SGD(net.parameters(), 0.01)
"""


@pytest.mark.frameworks
@pytest.mark.parametrize("start", ["%%autograd_check\n", "%autograd_watch on\n"])
@pytest.mark.parametrize(
    "loss", ["(net(X) * (step - 30)).square().sum().sqrt()", "F.mse_loss(net(X), Y) * 300"]
)
def test_the_freed_weights_of_a_sharded_model_are_never_read(kernel, start, loss):
    kernel.ok(NET + SHARDED)
    reply = kernel.ok(start + LOOP.format(40, loss))
    assert "ipy_autograd:" not in reply.printed
    assert kernel.report()["findings"][0]["kind"] in ("nan-gradient", "diverging")
    kernel.ok("%autograd_why net")


@pytest.mark.frameworks
def test_what_a_sharded_model_hides_is_reported_as_not_seen(kernel):
    kernel.ok(NET + SHARDED)
    reply = kernel.ok("%%autograd_check\n" + LOOP.format(4, "F.mse_loss(net(X), Y)"))
    report = kernel.report()
    assert not (report["findings"] or report["hints"]) and "nothing was learned" not in reply.text


def test_replicas_that_wait_for_each_other_meet_in_the_users_run():
    module = sys.modules["torch.nn.parallel.parallel_apply"]
    scope = run(
        "seen = module.threading", f"import sys; module = sys.modules[{module.__name__!r}]"
    )[1]
    assert scope["seen"] is threading


@pytest.mark.parametrize(
    ("message", "raises", "note"),
    [
        ("CUDA error: device-side assert triggered", True, "the device reported a failure"),
        ("CUDA out of memory. Tried to allocate 2.00 MiB", False, "not enough memory"),
    ],
)
def test_an_error_of_the_device_at_our_read_is_not_our_bug(message, raises, note):
    with mock.patch.object(health, "values_of", side_effect=RuntimeError(message)):
        report, _, error = run("torch.ones(2, requires_grad=True).sum().backward()")
    assert (str(error) == message) is raises
    assert note in report.notes[0] and "bug of its own" not in report.notes[0]


def test_a_captured_graph_runs_again_only_if_asked():
    setup = (
        "graph = object.__new__(torch.cuda.CUDAGraph)\nmodel = lambda x: graph.replay() or net(x)"
    )

    def ask(shell):
        shell.run_cell("%autograd_replay")
        return last_report()

    with (
        mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda self: None),
        mock.patch.object(torch.cuda.CUDAGraph, "__del__", lambda self: None, create=True),
    ):
        played = sweep.play([NET + setup, BUG], {"try_fixes": False}, look=ask)
    assert "would capture or run a device graph" in played.report["replay"]["reason"]
    assert played.seen.replay.status == "reproduced" and not played.seen.replay.restored


def test_an_rnn_is_replayed_without_cudnns_dropout_and_through_other_generators():
    setup = """rnn = nn.LSTM(4, 4, 2, dropout=0.5)
model = lambda x: rnn(x)[0]"""
    given, lstm, default = [], torch._VF.lstm, mock.Mock()

    def note(*args):
        given.append((args[5], torch.cuda.default_generators[0] is default))
        return lstm(*args)

    with (
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: True),
        mock.patch.object(torch.nn.RNNBase, "flatten_parameters", lambda self: None),
        mock.patch.object(torch._VF, "lstm", note, create=True),
        mock.patch.object(torch.cuda, "default_generators", (default,)),
    ):
        played = sweep.play(
            [NET + setup, BUG],
            {"try_fixes": False},
            look=lambda shell: shell.user_ns["rnn"].dropout,
        )
        assert torch.cuda.default_generators == (default,)
    assert given == [(0.5, True), (0.0, False)] and played.seen == 0.5


def test_the_observers_of_quantisation_aware_training_are_put_back(kernel):
    kernel.ok(NET)
    kernel.ok("""
        import copy
        from torch.ao import quantization as q
        model = nn.Sequential(q.QuantStub(), *net)
        model.qconfig = q.get_default_qat_qconfig("x86")
        q.prepare_qat(model, inplace=True)(X * 5)
        twin = copy.deepcopy(model)
        twin(X);
        """)
    assert kernel.fail(BUG).replay["status"] == "reproduced"
    assert kernel.value(
        "all(map(torch.equal, model.state_dict().values(), twin.state_dict().values()))"
    )


X, MEAN, VAR, OTHER = torch.ones(2, 2), torch.zeros(2), torch.ones(2), torch.ones(2)


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "written"),
    [
        (torch.batch_norm, (X, OTHER, OTHER, MEAN, VAR, True, 0.1, 1e-5, False), {}, [MEAN, VAR]),
        (torch.batch_norm, (X, OTHER, OTHER, MEAN, VAR, False, 0.1, 1e-5, True), {}, []),
        (torch.nn.functional.batch_norm, (X, MEAN, VAR), {"training": True}, [MEAN, VAR]),
        (torch.nn.functional.instance_norm, (X,), {"running_mean": MEAN}, [MEAN]),
        (
            torch.batch_norm_gather_stats,
            (X, OTHER, OTHER, MEAN, VAR, 0.1, 1e-5, 2),
            {},
            [MEAN, VAR],
        ),
        (torch.fused_moving_avg_obs_fake_quant, (X, OTHER, OTHER, MEAN, VAR), {}, [MEAN, VAR]),
        (torch.relu_, (), {"input": X}, [X]),
        (torch.Tensor.sort, (X,), {}, []),
        (torch.Tensor.record_stream, (X, None), {}, []),
        (torch.ops.aten.add.out, (X, X), {"out": MEAN}, [MEAN]),
    ],
)
def test_what_a_call_writes_comes_from_its_schema(function, args, kwargs, written):
    found = calls.targets_of(calls.describe(function), args, kwargs)
    assert set(map(id, found)) == set(map(id, written))


def unseen_write(size):
    """Batch norm stands for a kernel that writes what nothing declares, and counts no version."""
    setup = f"norm = nn.BatchNorm1d({size})\nmodel = lambda x: norm(net(x).expand(-1, {size}))"
    cells = [NET + setup, BUG]
    with mock.patch.object(schemas, "_STATISTICS", ()):
        played, plain = sweep.play(cells, {"try_fixes": False}), sweep.play(cells)
    return played, played.state["norm"] == plain.state["norm"]


def test_an_unseen_write_to_a_small_tensor_is_undone():
    played, is_same = unseen_write(10)
    assert is_same and "as the error left them" in " ".join(played.printed.split())


def test_an_unseen_write_to_a_large_tensor_is_told():
    played, is_same = unseen_write(100_000)
    assert not is_same and "as the error left them" not in " ".join(played.printed.split())
    assert "native code had written to a [100000] tensor unseen" in played.report["notes"][0]


def test_what_was_not_compared_is_not_said_to_be_unchanged(monkeypatch):
    monkeypatch.setattr(verification, "_MOST_READ_ON_HOST", 1000)
    played = sweep.play(
        [NET + "big = torch.ones(100_000)\nmodel = lambda x: net(x) * big[0]", BUG], {}
    )
    text = " ".join(played.printed.split())
    assert "as the error left them" not in text and "seen to make has been undone" in text


@pytest.mark.parametrize(
    ("settings", "arguments", "status"),
    [
        ({}, "", "reproduced"),
        ({"auto_replay": False}, "", "skipped"),
        ({}, ", auto_replay=False", "skipped"),
    ],
)
def test_either_switch_stops_the_replay_of_a_check(settings, arguments, status):
    block = f"import ipy_autograd\nwith ipy_autograd.check(watch=True{arguments}):\n    "
    played = sweep.play([NET, block + LATE_NAN.replace("\n", "\n    ")], settings)
    assert played.report["replay"]["status"] == status


@pytest.fixture
def sim(fresh):
    if not shutil.which("c++"):
        pytest.skip("the simulated device needs c++")
    fresh.ok(f"import sys; sys.path.insert(0, {str(ROOT)!r})")
    fresh.ok(
        "from tests.devices import simulated\ndevice = simulated.install()\n%load_ext ipy_autograd"
    )
    fresh.ok(NET + "net.to('sim'); X, Y = X.to('sim'), Y.to('sim')")
    return fresh


@pytest.mark.frameworks
def test_a_write_that_is_still_queued_on_a_side_stream_is_put_back(sim):
    sim.ok("""
        average = torch.full((1 << 17,), 100.0, device="sim")
        def model(x):
            torch.ops.sim.increment_on_side_stream(average)
            return net(x)
        """)
    sim.fail(BUG)
    sim.ok("%autograd_replay")
    assert sim.report()["replay"]["status"] == "reproduced"
    assert sim.value("[torch.sim.synchronize(), average[0].item()]") == [None, 101]


@pytest.mark.frameworks
def test_a_transaction_gives_the_device_no_probability_that_it_would_assert_on(sim):
    call = "F.binary_cross_entropy(net(X) * float('nan'), Y.sigmoid(), reduction='none')"
    assert "between 0 and 1" in sim.run(f"%autograd_probe {call}").printed
    assert sim.value("device.failures.value") == 0
    sim.run(f"%unload_ext ipy_autograd\n{call}")
    assert sim.value("device.failures.value") == 1
