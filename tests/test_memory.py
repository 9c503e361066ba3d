"""Running out of memory, `%autograd_memory`, and the census behind both."""

import gc
import re
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ipy_autograd
from ipy_autograd.memory.census import Census
from ipy_autograd.memory.usage import device_in, requested_in
from ipy_autograd.render import html

from .kernel import line_of
from .test_devices import needs_compiler, sim  # noqa: F401
from .test_real_size import CAP, follow, loop, on_linux

MB = 2**20
FULL = "raise torch.OutOfMemoryError('Device out of memory. Tried to allocate 2.00 MiB.')"
MODEL = f"""
class Full(nn.Module):
    room = 10**9
    def forward(self, x):
        Full.room -= 1
        if Full.room == 0:
            {FULL}
        return x
blocks = [nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)) for _ in range(4)]
model, x = nn.Sequential(*blocks, Full()), torch.randn(1024, 256)
opt = torch.optim.AdamW(model.parameters())
"""
pytestmark = pytest.mark.skipif(not hasattr(torch, "OutOfMemoryError"), reason="torch is too old")


@pytest.fixture
def filling(kernel):
    """Its model raises the error at a chosen call, and so leaves room for a trial."""
    kernel.ok(MODEL + "Full.room = 6")
    return kernel


KEEPERS = {
    "list": ("kept = []", "kept.append(model(x).mean())", "kept"),
    "total": ("total = 0", "total += model(x).mean()", "total"),
    "sum": ("total = 0", "total = total + model(x).mean() / 9", "total"),
    "table": (
        "log = {'a': [], 'b': []}",
        "log['b'].append(1.0 * i); log['a'].append(model(x).sum())",
        "log['a']",
    ),
    "keys": ("seen = {}", "seen[i] = model(x).sum()", "seen"),
    "tuples": (
        "import types; state = types.SimpleNamespace(rows=[])",
        "state.rows.append((i, model(x)[0]))",
        "state.rows",
    ),
}


@pytest.mark.parametrize("way", KEEPERS)
def test_what_keeps_graphs_gets_its_line_and_a_fix_that_goes_on(filling, way):
    setup, line, name = KEEPERS[way]
    filling.ok(setup)
    reply = filling.fail(f"for i in range(9):\n    {line}")
    first = reply.report["holders"][0 if reply.report["holders"][0]["role"] != "other" else 1]
    assert (first["name"], first["role"]) == (name, "activations"), reply.text
    assert 5 * 8 * MB <= first["bytes"] <= 5 * 13 * MB and "keeps 5 graphs" in reply.text
    assert line_of(reply.finding["culprit"]) == line_of(first["site"]) == line
    follow(filling)
    filling.ok("%autograd_memory")
    sizes = [one["bytes"] for one in filling.report()["holders"] if one["name"] == name]
    assert filling.value("i") == 8 and sum(sizes) < 12 * MB


@pytest.mark.parametrize(
    "use",
    [
        "torch.stack(kept).sum().backward()",
        "loss = 0\nfor one in kept: loss = loss - one\ntorch.autograd.grad(loss, x)",
        "def learn(terms):\n    sum(terms).backward()\nlearn(kept)",
    ],
)
def test_graphs_that_a_backward_pass_will_need_are_not_detached(filling, use):
    reply = filling.fail(f"kept = []\nfor i in range(9):\n    kept.append(model(x).mean())\n{use}")
    assert reply.finding["situation"] == "accumulated"
    assert not (reply.finding["culprit"] or reply.finding["fixes"])


def test_two_lines_that_add_to_a_list_are_only_suspects(filling):
    cell = (
        "kept = []\nfor i in range(9):\n    kept.append(model(x).mean())\n    kept.append(x.sum())"
    )
    reply = filling.fail(cell)
    assert reply.finding["culprit"] is None and len(reply.finding["suspects"]) == 2


def test_the_layers_of_one_pass_are_no_pile(filling):
    cell = "Full.room, hidden = 1, [x]\nfor block in model:\n    hidden.append(block(hidden[-1]))"
    assert filling.fail(cell).finding["situation"] == "too-large"


def test_an_evaluation_that_builds_a_graph(filling):
    filling.ok(
        "Full.room = 1; model.eval()\ndef test():\n    out = model(x)\n    return out.sum().item()"
    )
    assert line_of(filling.fail("score = test()").finding["culprit"]) == "out = model(x)"
    filling.ok("Full.room = 1")
    saliency = filling.fail("out = model(x)\nout.sum().backward()")
    assert saliency.finding["situation"] == "too-large"


def test_a_step_that_is_too_large_gets_figures(filling):
    reply = filling.fail("Full.room = 1\n" + loop("loss = model(x).mean()"))
    step = next(one for one in reply.report["holders"] if one["role"] == "activations")
    assert [part["name"] for part in step["parts"]] == [f"model[{n}]" for n in range(4)]
    assert "grow with the batch of 1,024, which is 12 kB for each sample" in reply.text
    assert "At its first step, `opt` adds 2 MB of state" in reply.text
    assert "checkpointing the 4 blocks of `model`" in reply.text and not reply.finding["culprit"]
    sizes = [one["bytes"] for one in reply.report["holders"]]
    assert (
        sizes == sorted(sizes, reverse=True)
        and sum(sizes) == reply.report["device_memory"]["allocated"]
    )
    freed = re.search(r"Freed ([\d.]+) MB", filling.ok("%autograd_memory --free").printed)
    assert float(freed[1]) >= 11  # with what earlier tests have left in this kernel


@pytest.mark.parametrize("rows", [64, 4096])
def test_a_loss_whose_step_was_finished_is_not_computed_again(filling, rows):
    """The larger graph is freed by the steps."""
    filling.ok(f"""
        x, kept, losses, Full.room = torch.randn({rows}, 256), [], [], 3
        def score():
            out = model[:4](x.repeat(2, 1)).mean()
            if len(kept) == Full.room:
                {FULL}
            return out
        """)
    body = (
        "loss = model[:4](x).mean()",
        "opt.zero_grad(); loss.backward(); opt.step()",
        "one = score()",
    )
    filling.fail(
        "\n    ".join(
            ("for i in range(4):", *body, "losses.append(loss.item())", "kept.append(one)")
        )
    )
    before = filling.value("loss.item()")
    filling.ok("Full.room = 0")
    filling.ok("%autograd_replay")
    follow(filling)
    assert filling.value("losses[3:]") == [before]


def test_an_optimizer_that_holds_an_older_model(filling):
    filling.ok("net = nn.Linear(2000, 2000)\nfirst = torch.optim.Adam(net.parameters())")
    reply = filling.fail("net, Full.room = None, 1\nmodel(x)")
    assert line_of(reply.finding["culprit"]).startswith("first =")
    assert reply.finding["fixes"][0]["steps"][0]["source"] == "del first"


@pytest.mark.parametrize(
    ("code", "shape"),
    [
        ("a[:, None] - a[None]", [3_000_000, 3_000_000, 4]),
        ("a @ a.T", [3_000_000, 3_000_000]),
        ("torch.zeros(len_a, len_a, dtype=torch.float64)", [3_000_000, 3_000_000]),
    ],
)
def test_an_absurd_allocation_has_its_shape(kernel, code, shape):
    kernel.ok("len_a = 3_000_000; a = torch.empty(len_a, 4)")
    reply = kernel.fail(f"d = {code}")
    assert f"has the shape {shape}" in reply.text and line_of(reply.finding["culprit"])


def test_freeing_spares_the_only_reference_to_a_trained_model(kernel):
    kernel.ok(f"""
        import weakref
        def train():
            global weight
            net = nn.Linear(999, 999); weight = weakref.ref(net)
            opt = torch.optim.Adam(net.parameters())
            net(torch.ones(999)).sum().backward(); opt.step()
            {FULL}
        """)
    kernel.fail("train()")
    assert "The variables of `train` stay" in kernel.ok("%autograd_memory --free").printed
    assert kernel.value("weight() is not None")
    assert "Freed" in kernel.ok("%autograd_memory --free --all").printed
    assert kernel.value("weight() is None")
    assert "takes --free" in kernel.run("%autograd_memory --fre").printed


def test_the_picture_names_outputs_and_tracebacks_and_keeps_nothing_alive(kernel):
    shown = kernel.ok("torch.ones(3_000_000)").number
    kernel.run("def f():\n    z = torch.ones(2_000_000); 1 / 0\nf()")
    kernel.ok("import weakref; t = torch.ones(1_000_000); ref = weakref.ref(t.untyped_storage())")
    kernel.ok("%autograd_memory")
    sizes = {one["name"]: one["bytes"] for one in kernel.report()["holders"]}
    assert [sizes[f"Out[{shown}]"], sizes["t"]] == [12_000_000, 4_000_000]
    assert sizes["earlier tracebacks"] >= 8_000_000
    kernel.ok("import gc; gc.disable(); del t; alive = ref() is not None; gc.enable()")
    assert not kernel.value("alive")


@on_linux
def test_a_smaller_batch_fits_after_freeing(fresh):
    fresh.ok(CAP)
    fresh.ok("model = Deep(40); allow(900)")
    assert fresh.fail("model(big).mean().backward()").report["holders"][0]["role"] == "activations"
    fresh.ok("%autograd_memory --free")
    fresh.ok("model(big[:1024]).mean().backward()")


@needs_compiler
@pytest.mark.frameworks
def test_on_a_device_a_tensor_that_was_moved_keeps_its_graph(sim):  # noqa: F811
    sim.ok("""
        net, x = nn.Sequential(nn.Linear(256, 256), nn.Tanh()).to("sim"), torch.ones(1024, 256, device="sim")
        device.capacity.value, outputs = device.used.value + 20 * 2**20, []
        """)
    reply = sim.fail("for i in range(50):\n    outputs.append(net(x).cpu())")
    first, memory = reply.report["holders"][0], reply.report["device_memory"]
    assert first["name"] == "outputs" and "still keeps its graph" in reply.text
    assert (
        memory["allocated"] == sim.value("device.used.value") and "not attributed" not in reply.text
    )


def test_the_messages_of_each_allocator():
    cuda = "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has a total capacity of 79.19 GiB"
    mps = "MPS backend out of memory (MPS allocated: 8.1 GB). Tried to allocate 256.00 MB on private pool."
    assert (requested_in(cuda), device_in(cuda)) == (3 << 29, torch.device("cuda", 1))
    assert (requested_in(mps), device_in(mps)) == (256 * MB, None)


def real_model(name):
    import peft
    import transformers

    ids = torch.randint(99, (4, 96))
    sizes = {
        "vocab_size": 99,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
    }
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
        return transformers.ResNetForImageClassification(config), {
            "pixel_values": torch.randn(8, 3, 64, 64),
            "labels": ids[0, :8] % 2,
        }
    if name == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**sizes)), {
            "input_ids": ids,
            "labels": ids,
        }
    if name == "t5":
        config = transformers.T5Config(
            vocab_size=99, d_model=64, d_ff=128, num_layers=2, decoder_start_token_id=0
        )
        return transformers.T5ForConditionalGeneration(config), {"input_ids": ids, "labels": ids}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
    if name == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model, {"input_ids": ids, "labels": ids}


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["resnet", "bert", "t5", "llama", "lora"])
def test_the_bytes_are_those_that_torchs_profiler_counts(name):
    real_model(name)  # its imports allocate too
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        model, batch = real_model(name)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        model(**batch).loss.backward()
        optimizer.step()
        with torch.autocast("cpu", torch.bfloat16, enabled=name == "llama"):
            loss = model.train()(**batch).loss
        gc.collect()
    events = profile.profiler.kineto_results.events()
    counted = sum(event.nbytes() for event in events if event.name() == "[memory]")
    census = Census(
        {"model": model, "batch": batch, "optimizer": optimizer, "loss": loss}, None, None
    )
    named = sum(share.size for share in census.shares if share.role != "other")
    assert named == pytest.approx(counted, rel=0.03)


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_inputs_of_checkpoints_are_counted(reentrant):
    h = torch.ones(1024, 256, requires_grad=True) * 1
    for _ in range(4):
        h = checkpoint(lambda t: t.sin().cos(), h, use_reentrant=reentrant)
    share = Census({"loss": h.sum()}, None, None).share("activations", "loss")
    assert share.size // MB == 5


def test_names_stay_text_and_the_report_survives_saving():
    rows = {"<img src=x onerror=alert(1)>": torch.ones(10**6)}
    with pytest.raises(RuntimeError), ipy_autograd.check() as run:
        torch.empty(2**46) + len(rows)
    page, saved = html.to_page(run.report), run.report.to_dict()
    assert "onerror" in page and "<img src=x" not in page
    assert ipy_autograd.Report.from_dict(saved).holders == run.report.holders


def test_a_script_gets_the_report(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import torch\nfrom torch import nn\n{MODEL}\nFull.room = 6\n"
        "def main():\n    kept = []\n    for i in range(9):\n        kept.append(model(x))\nmain()"
    )
    line = [sys.executable, "-m", "ipy_autograd", "train.py"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert "`kept` keeps 5 graphs alive" in done.stderr and "this keeps the tensor" in done.stderr


@on_linux
def test_a_host_without_room_for_the_analysis_can_still_be_freed(fresh):
    fresh.ok(CAP)
    fresh.ok("""
        class Greedy(nn.Module):
            def forward(self, x):
                while True:
                    x = x.exp()
        def step():
            return nn.Sequential(nn.Tanh(), Greedy())(torch.zeros(3 << 20, requires_grad=True))
        allow(400)
        """)
    assert "too little memory is left" in fresh.run("step()").printed
    assert "has been freed" in fresh.ok("%autograd_memory --free").printed
    fresh.ok("torch.ones(50 << 20).sum()")
