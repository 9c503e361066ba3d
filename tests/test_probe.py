"""The probe: leaks between samples and from later positions, and wrong custom derivatives."""

import copy
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ipy_autograd import Report, probe

B, T, D = 4, 6, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blamed(report):
    assert [f.kind for f in report.findings] == ["information-leak"], report
    return report.findings[0].culprit.user_frame.source


def passes(report):
    return int(re.search(r"(\d+) forward", report.checked)[1])


def view_for_transpose(x):
    h = x.transpose(0, 1).contiguous().tanh()
    h = h.view(len(x), x.shape[1], -1)  # guilty
    return (h + x).relu()


def centred_on_the_batch(x):
    mean = x.mean(0)  # guilty
    return (x - mean).tanh()


def rolled(x):
    h = x.tanh()
    other = h.roll(1, 0)  # guilty
    return h + 0.01 * other


def softmax_down_the_batch(x):
    scores = x.sum(-1)
    weights = scores.softmax(0)  # guilty
    return (weights[..., None] * x).sum(1)


def mixed_between_two_sorts(x):
    order = torch.arange(len(x)).flip(0)
    h = x[order]
    h = h - h.mean(0, keepdim=True)  # guilty
    return h[order]


def flattened_time_first(x):
    """Either line is right if the other is changed."""
    rows = x.transpose(0, 1).reshape(-1, x.shape[-1]).tanh()  # guilty
    return rows.view(len(x), -1, x.shape[-1]) * 2  # guilty


def attention_along_the_batch(x):
    layer = nn.MultiheadAttention(x.shape[-1], 2)
    h = x.sigmoid()
    out = layer(h, h, h, need_weights=False)[0]  # guilty
    return {"plain": h, "attended": out}


def scaled_by_the_largest(x):
    h = x.exp()
    norm = h.norm()  # guilty
    return h / norm


@pytest.mark.parametrize("shape", [(B, T, D), (5, 7, 8), (64, 3, 8), (2, 6, 8)])
@pytest.mark.parametrize(
    "function",
    [
        view_for_transpose,
        centred_on_the_batch,
        rolled,
        softmax_down_the_batch,
        mixed_between_two_sorts,
        flattened_time_first,
        attention_along_the_batch,
        scaled_by_the_largest,
    ],
)
@pytest.mark.sampled(3)
def test_a_leak_between_samples_is_named(function, shape):
    report = probe(function, torch.randn(shape))
    assert "# guilty" in blamed(report)
    assert passes(report) <= 22


def padded_on_both_sides(x):
    conv = nn.Conv1d(x.shape[-1], 4, 3)
    h = F.pad(x.mT, (1, 1))
    return conv(h).mT  # guilty


def bidirectional(x):
    rnn = nn.GRU(x.shape[-1], 4, batch_first=True, bidirectional=True)
    return rnn(x.tanh())[0]  # guilty


def normalised_over_time(x):
    h = x.cumsum(1)
    mean = h.mean(1, keepdim=True)  # guilty
    return h - mean


def shifted_the_wrong_way(x):
    ahead = x.roll(-1, 1)  # guilty
    return (x + ahead).cumsum(1)


def unmasked_within_chunks(x):
    h = x.cumsum(1).unflatten(1, (-1, 3))
    mixed = F.scaled_dot_product_attention(h, h, h)  # guilty
    return mixed.flatten(1, 2)


@pytest.mark.parametrize("shape", [(B, T, D), (1, 12, D), (6, 6, 4), (2, 300, D)])
@pytest.mark.parametrize(
    "function",
    [
        padded_on_both_sides,
        bidirectional,
        normalised_over_time,
        shifted_the_wrong_way,
        unmasked_within_chunks,
    ],
)
@pytest.mark.sampled(3)
def test_a_leak_from_a_later_position_is_named(function, shape):
    report = probe(function, torch.randn(shape) / 4, causal=True)
    assert "# guilty" in blamed(report)
    assert passes(report) <= 24
    picture = report.dependences[-1]
    cells = [
        size
        for output, row in zip(picture.outputs, picture.sizes, strict=True)
        for given, size in zip(picture.inputs, row, strict=True)
        if picture.must_be_empty(output, given)
    ]
    assert any(cells)


def test_a_causal_convolution_is_not_blamed_for_a_leak_after_it():
    convolution, norm = nn.Conv1d(4, 4, 3), nn.GroupNorm(2, 4)

    def block(x):
        hidden = convolution(F.pad(x.mT, (2, 0)))
        return norm(hidden).mT  # guilty

    assert "# guilty" in blamed(probe(block, torch.randn(3, 9, 4), causal=True))


def fft_convolution(x):
    size = 2 * x.shape[1]
    kernel = torch.fft.rfft(torch.randn(x.shape[1], 1), size, 0)
    return torch.fft.irfft(torch.fft.rfft(x, size, 1) * kernel, size, 1)[:, : x.shape[1]]


def lstm_with_its_state(x):
    return nn.LSTM(x.shape[-1], 5, num_layers=len(x) if len(x) < 9 else 1, batch_first=True)(x)


def masked_encoder(x):
    layer = nn.TransformerEncoderLayer(x.shape[-1], 2, 16, batch_first=True)
    return layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))


def checkpointed(x):
    layer = nn.Sequential(nn.Linear(x.shape[-1], 5), nn.Dropout(), nn.ReLU(inplace=True))
    return checkpoint(layer, x, use_reentrant=True) + checkpoint(layer, x, use_reentrant=False)


def stabilised_by_the_largest(x):
    h = (x - x.max()).exp()
    return h / h.sum(-1, keepdim=True)


@pytest.mark.parametrize("shape", [(B, T, D), (4, 4, 4), (100, 40, D)])
@pytest.mark.parametrize(
    "function",
    [fft_convolution, lstm_with_its_state, masked_encoder, checkpointed, stabilised_by_the_largest],
)
@pytest.mark.sampled(2)
def test_a_causal_model_is_clean(function, shape):
    report = probe(function, torch.randn(shape), causal=True)
    assert not report.findings, report
    assert "another sample" in report.unchecked and "later position" in report.unchecked
    assert passes(report) <= 22


def test_the_axes_can_be_chosen():
    rnn, x = nn.GRU(D, 3), torch.randn(T, B, D)
    assert not probe(lambda x: rnn(x)[0], x, causal=True, batch_axis=1, time_axis=0).findings
    assert probe(lambda x: rnn(x)[0], x).findings


def test_batch_norm_is_seen_past_and_nothing_changes():
    model = nn.Sequential(nn.Linear(D, D), nn.BatchNorm1d(D), nn.Dropout(), nn.Linear(D, 2))
    x = torch.randn(B, D)
    model(x).sum().backward()
    state, gradients = (
        copy.deepcopy(model.state_dict()),
        [p.grad.clone() for p in model.parameters()],
    )
    random = torch.get_rng_state()
    report = probe(model, x)
    assert not report.findings and "Batch norm" in str(report)
    assert "x.mean(0)" in blamed(probe(lambda x: model(x - x.mean(0)), x))
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert all(map(torch.equal, gradients, (p.grad for p in model.parameters())))
    assert torch.equal(random, torch.get_rng_state()) and not x.requires_grad
    assert Report.from_dict(report.to_dict()) == report


@pytest.mark.parametrize(
    ("function", "shape", "causal", "cause"),
    [
        (torch.tanh, (1, D), False, "one sample"),
        (torch.sum, (B, D), False, "no output has axis 0 of length 4"),
        (lambda x: x.sum(1), (B, T, D), True, "axis 1 of length 6"),
        (lambda x: x.tolist(), (B, D), False, "returns no tensor"),
        (lambda x: x @ x, (B, D), False, "failed at line .* RuntimeError"),
        (lambda x: x.t(), (B, B), False, "another axis"),
    ],
)
def test_a_call_that_cannot_be_tested_names_the_cause(function, shape, causal, cause):
    with pytest.raises(ValueError, match=cause):
        probe(function, torch.randn(shape), causal=causal)


def custom(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x, scale)
            return forward(x, scale)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    scale = nn.Parameter(torch.rand(D) + 1)
    return lambda x: Custom.apply(x.relu(), scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("forward", "backward", "finding", "hint"),
    [
        (lambda x, s: x**2 * s, lambda g, x, s: (2 * g * x * s, (g * x**2).sum(0)), "", ""),
        (
            lambda x, s: x**2 * s,
            lambda g, x, s: (g * x * s, (g * x**2).sum(0)),
            "`x` is off by a factor of 0.5",
            "",
        ),
        (
            lambda x, s: x * s,
            lambda g, x, s: (g * s, (g * x).mean(0)),
            "`scale` is off by a factor of 0.25",
            "",
        ),
        (
            lambda x, s: x.sin() * s,
            lambda g, x, s: (g * x.sin() * s, (g * x.sin()).sum(0)),
            "`x` is not the",
            "",
        ),
        (lambda x, s: -x * s, lambda g, x, s: (g * s, -(g * x).sum(0)), "factor of -1", ""),
        (
            lambda x, s: x.abs() * s,
            lambda g, x, s: (g * x.sign() * s, (g * x.abs()).sum(0)),
            "",
            "",
        ),
        (
            lambda x, s: (x.float() * s.float()).to(x),
            lambda g, x, s: (g * s, (g * x).sum(0)),
            "",
            "",
        ),
        (lambda x, s: x.round() * s, lambda g, x, s: (g * s, (g * x).sum(0)), "", "surrogate"),
        (
            lambda x, s: x.view_as(x),
            lambda g, x, s: (-0.3 * g, None),
            "",
            "changed on its way back",
        ),
        (lambda x, s: x * s, lambda g, x, s: (g * s, None), "", "None or zero"),
    ],
)
@pytest.mark.sampled(2)
def test_a_custom_backward_is_compared_with_finite_differences(
    forward, backward, finding, hint, dtype
):
    report = probe(custom(forward, backward), torch.randn(B, D).to(dtype))
    assert [finding in f.headline for f in report.findings] == [True] * bool(finding), report
    assert [hint in h.headline for h in report.hints] == [True] * bool(hint), report
    for one in report.findings:
        assert one.kind == "bad-custom-backward"
        assert "return backward(" in one.culprit.user_frame.source


SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "llama": ("LlamaForCausalLM", {"vocab_size": 50, **SMALL}),
    "bert": ("BertForMaskedLM", {"vocab_size": 50, **SMALL}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "vocab_size": 50,
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 32,
            "num_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "vit": ("ViTForImageClassification", {"image_size": 16, "patch_size": 8, **SMALL}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
}


def real_model(name, folder=None, old="", new=""):
    """With a `folder`, from a copy of its source in which `new` takes the place of `old`."""
    pytest.importorskip("transformers")
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    if folder is not None:
        text = Path(module.__file__).read_text()
        assert old in text
        (path := folder / "my_model.py").write_text(text.replace(old, new, 1))
        spec = importlib.util.spec_from_file_location(f"{module.__name__}_copy", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    kind = getattr(module, MODELS[name][0])
    model = kind(kind.config_class(**MODELS[name][1], attn_implementation="eager"))
    if name in ("vit", "resnet"):
        return model, {"pixel_values": torch.randn(3, 3, 16, 16)}
    ids = torch.randint(3, 50, (3, 7))
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.frameworks
def test_real_models_are_clean(name):
    model, batch = real_model(name)
    report = probe(lambda batch: model(**batch), batch, causal=name in ("gpt2", "llama"))
    assert not report.findings and not report.hints, report


@pytest.mark.parametrize(
    ("name", "old", "new", "line"),
    [
        (
            "llama",
            "attn_output.transpose(1, 2).contiguous()",
            "attn_output.transpose(0, 2).reshape(len(query), -1, 2, 8)",
            "transpose(0, 2)",
        ),
        (
            "llama",
            "pow(2).mean(-1, keepdim=True)",
            "pow(2).mean((0, -1), keepdim=True)",
            "mean((0, -1)",
        ),
        (
            "llama",
            "pow(2).mean(-1, keepdim=True)",
            "pow(2).mean((1, -1), keepdim=True)",
            "mean((1, -1)",
        ),
        (
            "llama",
            "attn_weights + attention_mask",
            "attn_weights + attention_mask.roll(1, -1).triu(2)",
            "attention_mask.roll(",
        ),
        ("gpt2", "softmax(attn_weights, dim=-1)", "softmax(attn_weights, dim=0)", "dim=0"),
        (
            "vit",
            "flatten(2).transpose(1, 2)",
            "flatten(2).permute(2, 0, 1).reshape(-1, 4, 16)",
            "permute(2, 0, 1)",
        ),
        (
            "bert",
            "embeddings = self.dropout(embeddings)",
            "embeddings = embeddings - embeddings.mean(0)",
            "embeddings.mean(0)",
        ),
    ],
)
@pytest.mark.frameworks
def test_a_leak_that_is_planted_in_a_real_model_is_named(name, old, new, line, tmp_path):
    model, batch = real_model(name, tmp_path, old, new)
    assert line in blamed(
        probe(lambda batch: model(**batch), batch, causal=name in ("gpt2", "llama"))
    )
