"""What the probe sees by changing the inputs, and the correct models that it must leave alone."""

import copy
import re

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ipy_autograd import probe
from ipy_autograd.probing import bounds, differences

B, T, D = 3, 6, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blamed(report, kind="information-leak"):
    assert [f.kind for f in report.findings] == [kind], str(report)
    assert report.findings[0].culprit, str(report)
    return report.findings[0].culprit.user_frame.source


def is_clear(report, causal=True):
    said = ["No output depends on another sample", *["No output depends on a later"] * causal]
    assert not report.findings and not report.hints, str(report)
    assert all(sentence in report.unchecked for sentence in said), str(report)
    return True


def detached_mean(x, axis):
    fixed = x.detach()
    mean = fixed.mean(axis, keepdim=True)  # guilty
    return (x - mean).tanh()


def above_the_median(x, axis):
    h = x.tanh()
    median = h.median(axis, keepdim=True).values  # guilty
    return h * (h > median)


def place_of_the_largest(x, axis):
    best = x.argmax(axis, keepdim=True)  # guilty
    return x + best


def scaled_by_a_number(x, axis):
    h = x.abs() * 2
    largest = h.max()  # guilty
    number = largest.item()
    return h / number


def statistics_without_grad(x, axis):
    with torch.no_grad():
        spread = x.std(axis, keepdim=True)  # guilty
    return x / spread


def integers_come_out(x, axis):
    h = x.flip(axis)  # guilty
    return h.argmax(-1)


def written_through_a_view(x, axis):
    h = x.tanh().detach()
    h[..., 0].copy_(h[..., 1].flip(axis))  # guilty
    return h * 2


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "function",
    [
        detached_mean,
        above_the_median,
        place_of_the_largest,
        scaled_by_a_number,
        statistics_without_grad,
        integers_come_out,
        written_through_a_view,
    ],
)
def test_a_leak_that_no_gradient_follows_is_named(function, axis):
    x = torch.randn(1 if axis else 4, 7, D)
    report = probe(lambda x: function(x, axis), x, causal=bool(axis))
    assert "# guilty" in blamed(report)
    assert report.findings[0].situation == ("sample", "position")[axis]


def test_the_size_of_the_change_is_the_one_measured():
    def model(x):
        return x + 0.01 * x.roll(-1, 1)

    report = probe(model, torch.randn(B, T, 64), causal=True)
    found = re.search(
        r"only position (\d+) .* for position (\d+) by (\S+)%", report.findings[0].why
    )
    assert int(found[1]) == int(found[2]) + 1 and 1 < float(found[3]) < 5


def test_a_leak_through_numpy_has_suspects_and_no_culprit():
    def model(x):
        values = x.detach().numpy()
        return torch.from_numpy(values - values.mean(0)).tanh()

    (finding,) = probe(model, torch.randn(B, D)).findings
    assert finding.culprit is None
    assert any("from_numpy" in site.user_frame.source for site in finding.suspects)


def test_a_loop_over_positions_blames_no_innocent_line():
    cell = nn.GRUCell(D, 5)

    def model(x, ahead):
        state, states = torch.zeros(len(x), 5), []
        for t in range(x.shape[1]):
            step = x[:, min(t + ahead, x.shape[1] - 1)]  # guilty
            state = cell(step, state)
            states.append(state)
        return torch.stack(states, 1)

    assert is_clear(probe(model, torch.randn(B, T, D), 0, causal=True))
    (finding,) = probe(model, torch.randn(B, T, D), 1, causal=True).findings
    assert finding.culprit is None and "# guilty" in finding.suspects[0].user_frame.source


def filled(q, k):
    scores = q @ k.mT
    allowed = torch.ones(k.shape[1], k.shape[1]).tril(1)  # made
    scores = scores / 3
    scores = scores.masked_fill(allowed == 0, -torch.inf)  # guilty
    return scores.softmax(-1) @ k


def inverted(q, k):
    scores = torch.einsum("bqd,bkd->bqk", q, k)
    places = torch.arange(k.shape[1])
    allowed = places[:, None] <= places  # made
    scores = torch.where(allowed, scores, -1e9)  # guilty
    return scores.softmax(-1) @ k


def ones_are_added(q, k):
    mask = torch.ones(k.shape[1], k.shape[1]).tril()  # made
    return F.scaled_dot_product_attention(q, k, k, mask)  # guilty


def padding_comes_after(q, k):
    scores = q @ k.mT
    bias = torch.full(scores.shape[1:], -torch.inf).triu(2)  # made
    scores += bias  # guilty
    scores = scores.masked_fill(torch.zeros(len(q), 1, k.shape[1], dtype=torch.bool), -1e9)
    return scores.softmax(-1) @ k


def masked_too_late(q, k):
    weights = (q @ k.mT).softmax(-1)
    mask = torch.ones(k.shape[1], k.shape[1]).tril()  # made
    weights = weights * mask  # guilty
    return weights @ k


@pytest.mark.parametrize("shape", [(B, T, D), (4, 4, 4), (1, 40, D)])
@pytest.mark.parametrize(
    "attend", [filled, inverted, ones_are_added, padding_comes_after, masked_too_late]
)
@pytest.mark.sampled(2)
def test_a_wrong_mask_is_blamed_where_it_is_applied_and_marked_where_it_is_made(attend, shape):
    def model(x):
        h = x + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return attend(h.tanh(), h.sin())

    report = probe(model, torch.randn(shape), causal=True)
    assert "# guilty" in blamed(report)
    assert "# made" in report.findings[0].origin.user_frame.source


def test_a_right_mask_is_not_blamed_for_a_leak_beside_it():
    hidden = torch.ones(T, T, dtype=torch.bool).triu(1)

    def over_the_queries(x):
        scores = (x @ x.mT / D).masked_fill(hidden, -torch.inf)
        weights = scores.softmax(-2)  # guilty
        return weights @ x

    def shifted_values(x):
        values = x.roll(-1, 1)  # guilty
        return (x @ x.mT / D).masked_fill(hidden, -torch.inf).softmax(-1) @ values

    for model in (over_the_queries, shifted_values):
        assert "# guilty" in blamed(probe(model, torch.randn(B, T, D), causal=True))


@pytest.mark.parametrize("source_length", [T, 9])
def test_an_encoders_input_need_not_be_causal(source_length):
    model = nn.Transformer(D, 2, 1, 1, 16, batch_first=True)
    source, target = torch.randn(B, source_length, D), torch.randn(B, T, D)
    mask = model.generate_square_subsequent_mask(T)
    padding = torch.arange(source_length) >= torch.tensor([[4], [T], [5]])

    def unnamed(a, b, c):
        return model(a, b, tgt_mask=mask, src_key_padding_mask=c, memory_key_padding_mask=c)

    report = probe(model, source, target, None, mask, causal=True)
    assert is_clear(report) and "a later position of `tgt`" in report.unchecked
    assert is_clear(probe(model.decoder, target, source, mask, causal=True))
    report = probe(unnamed, source, target, padding, causal=True)
    assert is_clear(report) and "a later position of `b`" in report.unchecked
    for call in (lambda a, b: model(a, b), lambda b, a: model(a, b)):
        inputs = (source, target) if call.__code__.co_varnames[0] == "a" else (target, source)
        (finding,) = probe(call, *inputs, causal=True).findings
        assert finding.headline.endswith("of `b`")


def test_the_probe_asks_if_it_cannot_tell_which_input_is_causal():
    def model(a, b):
        return a.flip(1).cumsum(1).flip(1) + b.cumsum(1)

    inputs = torch.randn(2, B, T, D)
    report = probe(model, *inputs, causal=True)
    assert not report.findings and "--causal-input" in report.hints[0].why
    assert "later position" not in report.unchecked
    assert probe(model, *inputs, causal_input="a").findings
    assert is_clear(probe(model, *inputs, causal_input=1))
    with pytest.raises(ValueError, match=r"no input 'c'. Its inputs are 0 \(`a`\) and 1 \(`b`\)"):
        probe(model, *inputs, causal_input="c")


def test_a_second_input_that_is_shifted_is_no_encoders_input():
    def model(a, b):
        ahead = F.pad(b[:, 1:], (0, 0, 0, 1))  # guilty
        return (a + ahead).cumsum(1)

    report = probe(model, *torch.randn(2, B, T, D), causal=True)
    assert "# guilty" in blamed(report) and report.findings[0].headline.endswith("of `b`")


class Experts(nn.Module):
    def __init__(self, count, capacity=None, noise=0.0):
        super().__init__()
        self.router, self.capacity, self.noise = nn.Linear(D, count), capacity, noise
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(D, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, D))
            for _ in range(count)
        )

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).max(-1)
        taken = F.one_hot(chosen, len(self.experts))
        if self.capacity:
            turn = taken.cumsum(0)  # guilty
            taken = taken * (turn <= self.capacity)
        result = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            if len(places := taken[:, index].nonzero()[:, 0]):
                out = expert(rows[places]) * weights[places, None]
                result.index_add_(
                    0, places, out + self.noise * torch.randn_like(out) if self.noise else out
                )
        return x + result.view_as(x), taken.sum(0).float()


@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16])
def test_routing_with_dropout_is_no_leak(dtype):
    """There are as many experts as samples, so their loads seem to have a batch axis."""
    report = probe(Experts(B).to(dtype), torch.randn(B, T, D).to(dtype), causal=True)
    assert is_clear(report) and "`output[1]` was not tested" in str(report)


def test_experts_that_drop_tokens_leak():
    assert "# guilty" in blamed(probe(Experts(4, capacity=3), torch.randn(B, T, D)))


def test_where_changes_cannot_be_compared_gradients_answer_and_the_report_says_so():
    def unseeded(x, mixing):
        return x + mixing * x.mean(0) + torch.from_numpy(numpy.random.default_rng().random(x.shape))

    for call in ((Experts(4, noise=0.1), torch.randn(B, T, D)), (unseeded, torch.randn(B, D), 0)):
        report = probe(*call)
        assert not report.findings and "No output depends" not in report.unchecked
        assert "No gradient reaches another sample" in report.unchecked
    assert "gradient" in probe(unseeded, torch.randn(B, D), 1).findings[0].why


def test_gradients_show_a_leak_that_is_as_small_as_rounding_error():
    def model(x):
        mean = x.mean(1, keepdim=True)  # guilty
        return x + mean / 100

    report = probe(model, torch.randn(B, T, 64).bfloat16(), causal=True)
    assert "# guilty" in blamed(report) and "1 backward pass" in report.checked


def test_gradients_are_asked_without_cudnn_whose_rnn_has_no_backward_in_eval_mode():
    rnn, lstm, uses_cudnn = nn.LSTM(D, 64, batch_first=True).eval().bfloat16(), torch.lstm, []

    class LikeCudnn(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is lstm and torch.backends.cudnn.enabled:
                result[0].register_hook(lambda gradient: uses_cudnn[0])
            return result

    with LikeCudnn():
        x = torch.randn(B, T, D).bfloat16()
        assert is_clear(probe(lambda x: rnn(x)[0], x, causal=True))
        report = probe(lambda x: (h := rnn(x)[0]) + h.roll(-1, 1) / 100, x, causal=True)
    assert report.findings and torch.backends.cudnn.enabled


class Remembering(nn.Module):
    def __init__(self, mixing):
        super().__init__()
        self.rnn, self.state, self.mixing = nn.GRU(D, D, batch_first=True), None, mixing
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(D, 4))
        self.generator = torch.Generator()

    def forward(self, x):
        h, state = self.rnn(x + torch.randn(x.shape, generator=self.generator), self.state)
        self.state = state.detach()
        h = h + self.mixing * h.detach().roll(1, 0)  # guilty
        return self.head(h)


@pytest.mark.parametrize("mixing", [0, 0.1])
def test_a_model_that_keeps_state_starts_each_pass_from_the_same(mixing):
    model, x = Remembering(mixing), torch.randn(B, T, D)
    before, random = copy.deepcopy(model.state_dict()), model.generator.get_state()
    report = probe(model, x, causal=True)
    assert "# guilty" in blamed(report) if mixing else is_clear(report)
    assert model.state is None and torch.equal(random, model.generator.get_state())
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_inputs_whose_length_equals_the_batch_size_by_chance():
    rnn = nn.LSTM(D, 5, B, batch_first=True)
    state = tuple(torch.randn(2, B, B, 5))
    assert is_clear(probe(rnn, torch.randn(B, T, D), state, causal=True))
    report = probe(lambda x, table: x @ table.T @ table, torch.randn(B, D), torch.randn(B, D))
    assert is_clear(report, False) and "`table` was not changed" in str(report)
    assert probe(lambda x, y: x + y.roll(1, 0), torch.randn(B, D), torch.randn(B, D)).findings


def test_changed_inputs_stay_in_their_domain():
    tables = nn.ModuleList(nn.Embedding(size, 4) for size in (2, 50, 3))
    columns = torch.tensor([[0, 49, 2], [1, 7, 0], [1, 30, 1], [0, 0, 0]])

    def tabular(x):
        return sum(table(x[:, at].long()) for at, table in enumerate(tables))

    rnn = nn.GRU(D, 4, batch_first=True)

    def packed(x, lengths):
        rows = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(rnn(rows)[0], batch_first=True)[0]

    assert is_clear(probe(tabular, columns), False)
    assert is_clear(probe(tabular, columns + 0.25), False)
    assert is_clear(probe(lambda x: x.acos().cumsum(1), torch.rand(B, T) * 2 - 1, causal=True))
    assert is_clear(probe(packed, torch.randn(B, T, D), torch.tensor([T, 4, 2]), causal=True))
    assert is_clear(probe(lambda x: x.mul_(2).cumsum(1), x := torch.ones(B, T), causal=True))
    assert torch.equal(x, torch.ones(B, T))


@pytest.mark.parametrize("make", [torch.zeros, torch.ones])
def test_a_leak_shows_on_a_dummy_batch(make):
    table = nn.Embedding(5, D)
    assert probe(lambda x: x + x.detach().mean(0), make(B, D)).findings
    ids = make(B, T, dtype=torch.long)
    assert probe(lambda ids: table(ids.roll(-1, 1)), ids, causal=True).findings


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("embedding", lambda x, at: (at, x)),
        ("gather", lambda x, at: (x, 0, at[:, None])),
        ("index_add_", lambda x, at: (x, 0, at, x[:2])),
        ("__getitem__", lambda x, at: (x.T[None], (None, ..., at))),
        ("one_hot", lambda x, at: (at, 3)),
        ("cross_entropy", lambda x, at: (x.T[:2], at)),
    ],
)
def test_an_index_out_of_range_never_reaches_a_kernel(name, call):
    bounds.check(name, call(torch.ones(3, 9), torch.tensor([0, 2])), {})
    with pytest.raises(IndexError):
        bounds.check(name, call(torch.ones(3, 9), torch.tensor([0, 3])), {})


def test_an_output_that_ignores_its_input_is_the_answer():
    first, last = nn.Linear(D, D), nn.Linear(D, 2)

    def dead(x):
        h = first(x.tanh()) - 100
        h = h.relu()  # guilty
        return last(h)

    for x in (torch.randn(B, T, D), torch.randn(1, D)):
        report = probe(dead, x, causal=x.dim() == 3)
        assert "# guilty" in blamed(report, "unused-input") and not report.unchecked
    (finding,) = probe(lambda x: last(torch.ones_like(x)), torch.randn(B, D)).findings
    assert finding.headline == "the output does not depend on `x`" and finding.culprit is None
    nn.init.zeros_(last.weight)
    report = probe(last, torch.randn(B, D))
    assert not report.findings and "all zeros" in report.hints[0].why


def test_an_output_that_is_nan_is_the_answer():
    layer = nn.Linear(D, 2)

    def model(x):
        unused = x.log().nan_to_num()
        h = (x.abs() - 1).sqrt()  # guilty
        return layer(h + unused.tanh())

    assert "# guilty" in blamed(probe(model, torch.randn(B, D)), "nan-gradient")
    x = torch.randn(B, D)
    x[0, 0] = torch.nan
    (finding,) = probe(layer, x).findings
    assert finding.why == "That is so for 2 of its 6 values. There is NaN in `input` already."
    layer.weight.data[0, 0] = torch.nan
    assert "holds NaN already" in probe(layer, torch.randn(B, D)).findings[0].why


def test_the_number_of_passes_does_not_grow_with_the_size():
    rnn = nn.GRU(4, 4, batch_first=True)
    report = probe(lambda x: rnn(x)[0], torch.randn(100, 700, 4), causal=True)
    assert is_clear(report) and report.checked == "15 forward passes"
    picture = report.dependences[-1]
    assert [[size > 0 for size in row] for row in picture.sizes] == torch.ones(
        6, 6
    ).tril().bool().tolist()


def test_large_outputs_are_compared_in_parts(monkeypatch):
    x = torch.randn(B, T, D)
    whole = probe(lambda x: x + x.roll(-1, 1) / 7, x, causal=True)
    monkeypatch.setattr(differences, "_CHUNK", 20)
    parts = probe(lambda x: x + x.roll(-1, 1) / 7, x, causal=True)
    assert parts.findings[0].why == whole.findings[0].why and parts.dependences == whole.dependences


def test_a_mask_that_hides_a_whole_row_leaks_unless_the_row_is_padding():
    def attend(x, diagonal, padding=None):
        hidden = torch.ones(T, T, dtype=torch.bool).triu(diagonal)
        hidden = hidden if padding is None else hidden | padding[:, None]
        scores = (x @ x.mT / D).masked_fill(hidden, -1e9)  # guilty
        return scores.softmax(-1) @ x

    x, padding = torch.randn(B, T, D), torch.arange(T) < torch.tensor([[0], [2], [3]])
    assert "# guilty" in blamed(probe(attend, x, 0, causal=True))
    assert is_clear(probe(attend, x, 1, padding, causal=True))
    assert "# guilty" in blamed(probe(attend, x, 2, padding, causal=True))


@pytest.mark.parametrize("dtype", [torch.long, torch.float])
def test_answers_that_are_used_as_numbers_are_changed_too(dtype):
    def model(x, answers):
        ahead = answers.roll(-1, 1)  # guilty
        return x + ahead[..., None]

    answers = torch.tensor(
        [[0, 1, 0, 0, 1, 0], [1, 0, 1, 1, 0, 1], [0, 1, 1, 0, 1, 0]], dtype=dtype
    )
    assert "# guilty" in blamed(probe(model, torch.randn(B, T, D), answers, causal=True))


def test_what_may_be_rounding_error_is_neither_a_finding_nor_denied():
    def stabilised(x):
        h = (x - x.max()).exp()
        return h / h.sum(-1, keepdim=True)

    for seed in range(4):
        torch.manual_seed(seed)
        assert not probe(stabilised, torch.randn(4, T, D).bfloat16(), causal=True).findings
    x = torch.randn(B, T, 64).bfloat16()
    report = probe(lambda x: x + x.detach().mean(1, keepdim=True) / 30, x, causal=True)
    assert "later position by more than rounding error" in report.unchecked


@pytest.mark.frameworks
def test_an_encoder_decoder_and_a_padded_decoder_of_transformers():
    transformers = pytest.importorskip("transformers")
    ids, labels = torch.randint(3, 50, (2, B, T))
    mask = (torch.arange(T) >= torch.tensor([[0], [2], [3]])).long()
    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(d_ff=16, decoder_start_token_id=0, **sizes)
    )
    report = probe(lambda batch: t5(**batch), {"input_ids": ids, "labels": labels}, causal=True)
    assert is_clear(report) and "position of `labels`" in report.unchecked
    assert is_clear(probe(lambda a, b: t5(a, decoder_input_ids=b), ids, labels[:, :4], causal=True))
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(intermediate_size=16, attn_implementation="eager", **sizes)
    )
    assert is_clear(probe(llama, ids * mask, mask, causal=True))
    cache = llama(ids).past_key_values
    assert is_clear(probe(lambda ids: llama(ids, past_key_values=cache).logits, ids, causal=True))
    assert cache.get_seq_length() == T


def test_the_magic_takes_its_options_on_either_side_and_knows_its_arguments_by_name(kernel):
    kernel.ok("def mix(a, b):\n    return a.flip(1) + b\nleft, right = torch.randn(2, 3, 6, 4)")
    for line, said in (
        ("mix(left, right) --causal-input right  # a note", "a later position of `right`, among 6"),
        ("--causal-input=a mix(left, right)", "an output depends on a later position of `left`"),
        ("torch.nn.Identity()(mix(left, left.detach() * 0)) --causal", "later position of `left`"),
        ("mix(left, right) --casual", "no option --casual"),
        ("mix(left, right) --time-axis", "--time-axis needs a value"),
    ):
        reply = kernel.run(f"%autograd_probe {line}")
        assert said in " ".join((reply.text if reply.panels else reply.printed).split())


def test_a_leak_that_only_the_picture_meets_is_reported():
    def model(x):
        h = x.clone()
        h[:, 3] += x[:, 4]
        return h

    (finding,) = probe(model, torch.randn(1, 500, D), causal=True).findings
    assert "only position 4 changes the output for position 3" in finding.why


def test_axes_of_equal_length_that_were_exchanged_give_suspects():
    def model(x):
        h = x.transpose(0, 1).contiguous().view(x.shape)  # guilty
        return h + x

    (finding,) = probe(model, torch.randn(T, T, D)).findings
    assert finding.culprit is None and "# guilty" in finding.suspects[0].user_frame.source
