"""What the benchmarks run inside the kernel. Each `make` returns a function that takes one step."""

import contextlib
import functools
import os
import runpy
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import ipy_autograd


def _on_device(make):
    """Only while it is built: a default device is a function mode, which would slow each step."""

    @functools.wraps(make)
    def made(*args):
        with torch.device(os.environ.get("BENCHMARK_DEVICE", "cpu")):
            return make(*args)

    return made


def _trainer(model, loss_of):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return step


@_on_device
def mlp():
    model = nn.Sequential(
        nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    )
    x = torch.randn(32, 4)
    return _trainer(model, lambda: nn.functional.mse_loss(model(x), x))


@_on_device
def rnn():
    """Written out, as researchers do: four small ops for each of the 100 time steps."""
    model = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)])
    inputs = torch.randn(100, 8, 32)

    def loss_of():
        feed, recur = model
        state = inputs.new_zeros(8, 32)
        for t in range(100):
            state = torch.tanh(feed(inputs[t]) + recur(state))
        return state.square().mean()

    return _trainer(model, loss_of)


@_on_device
def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 4), torch.randn(8, 64, 256)
    return _trainer(model, lambda: model(x).square().mean())


def _thin(loss_of, model):
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-4, fused=True
    )

    def step(fails=False):
        optimizer.zero_grad()
        y = loss_of().tanh()
        if fails:
            y *= 2
        y.mean().backward()
        optimizer.step()
        if y.is_cuda:
            torch.cuda.synchronize()

    return step


@_on_device
def thin_llama():
    """Deep and thin, so that Python sets the pace, as it does for a large model on a fast card."""
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=32,
        num_attention_heads=2,
        use_cache=False,
    )
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    model, ids = (
        peft.get_peft_model(transformers.LlamaForCausalLM(config), lora),
        torch.randint(99, (1, 8)),
    )
    return _thin(lambda: model(ids).logits, model)


@_on_device
def thin_resnet():
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 64, 64])
    model, images = transformers.ResNetForImageClassification(config), torch.randn(2, 3, 16, 16)
    return _thin(lambda: model(images).logits, model)


@_on_device
def faulty(width, depth):
    """A transformer and its loss, which overwrites a saved tensor when it is told to fail."""
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model, x = nn.TransformerEncoder(layer, depth), torch.randn(4, 128, width)

    def loss_of(fails, sample):
        y = model(x).tanh()
        if fails:
            y *= 2
        return y.square().mean()

    return model, loss_of


def bytes_of_step(model, loss_of):
    """The activations that a step saves, and the gradients that it writes."""
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
    saved = dict(weights)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of()
    return sum(saved.values())


def chain(nodes):
    def step():
        value = torch.ones(2, requires_grad=True)
        for _ in range(nodes):
            value = value + 1
        value.sum().backward()

    return step


def unrolled(steps):
    """Gradient descent that stays in the graph, as in meta-learning."""

    def step():
        value = torch.ones(4, requires_grad=True) * 1
        for _ in range(steps):
            (slope,) = torch.autograd.grad(value.sin().sum(), value, create_graph=True)
            value = value - 0.1 * slope
        value.sum().backward()

    return step


def finding_in_file(lines):
    """The seconds that `check()` takes over a fault in a module of this length."""
    filler = "".join(
        f"def f{i}(a):\n    b = a * {i}\n    c = b.sum() + 1\n    return c\n\n"
        for i in range(lines // 5)
    )
    bug = "def bug(x):\n    y = x.exp()\n    y += 1\n    y.sum().backward()\n"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model.py").write_text(filler + bug)
        fails = runpy.run_path(str(path))["bug"]
        started = time.perf_counter()
        with contextlib.suppress(RuntimeError), ipy_autograd.check():
            fails(torch.ones(2, requires_grad=True))
        return time.perf_counter() - started
