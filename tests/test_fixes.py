"""Fixes: what is proposed, how it is graded, and `%autograd_fix`."""

import subprocess

import pytest

from .kernel import line_of
from .notebooks import read_case

EXPECTED = {
    "masked_fill_after_softmax": (
        "same-result",
        "weights = weights.masked_fill(pad[:, :, None], 0.0)",
    ),
    "gradient_reversal_then_inplace_activation": (
        "same-result",
        "nn.LeakyReLU(0.2, inplace=False)",
    ),
    "visited_mask_updated_while_decoding": ("same-result", "visited = visited.clone()"),
    "inspection_cell_centres_data_before_backward": ("same-result", "table.clone() @ weights"),
    "recurrent_block_writes_custom_function_view": ("same-result", "Delay.apply(rate).clone()"),
    "box_sides_unbound_then_boxes_clipped": ("same-result", "boxes.select(1, i)"),
    "distance_table_filled_through_split": ("same-result", "table.narrow(1, b, 1).copy_(gap)"),
    "padding_row_zeroed_in_embedding": ("same-result", "with torch.no_grad():"),
    "padding_mask_overlap_on_last_batch": ("same-result", "add_(keep.narrow(-1, 0, n).clone())"),
    "kv_cache_reset_outside_inference_mode": ("same-result", "@torch.no_grad()"),
    "fused_optimizer_step_goes_unnoticed": ("same-result", "generator_loss.backward"),
    "two_heads_backward_one_at_a_time": ("same-result", "kind_loss.backward(retain_graph=True)"),
    "forward_hook_ablates_units_in_place": ("same-result", "return output"),
    "rotary_halves_overwritten_by_helper": ("same-result", "q[..., 1::2].clone()"),
    "backward_omits_none_in_the_middle": ("runs", "return g, None, grad_step"),
    "fast_weights_updated_in_a_dict": ("same-result", "fast[name] = fast[name] - "),
    "log_probabilities_never_cleared": ("runs", "policy.rewards.clear()"),
    "running_baseline_keeps_graph": ("runs", "center.c = center.c.detach()"),
    "expanded_parameter_fails_in_step": ("same-result", "expand(n, -1).clone()"),
    "time_stepping_reuses_graph": ("runs", "current = current.detach()"),
    "lstm_state_carried_across_chunks": ("runs", "part.detach() for part in state"),
    "gan_step_makes_broadcast_views_stale": ("runs", "replica = replicate(gan)"),
    "list_of_losses_rebuilt_with_torch_tensor": ("runs", "torch.stack(terms)"),
    "loss_terms_summed_as_floats": ("runs", "total = total + nll"),
    "first_derivative_without_create_graph": ("runs", "create_graph=True"),
    "loss_history_keeps_tensors_for_numpy": ("runs", "append(loss.detach())"),
    "grad_mode_left_off_by_earlier_cell": ("runs", "with torch.no_grad():"),
    "gan_critic_loss_frees_the_generators_graph": ("runs", "D(fake.detach())"),
    "critic_score_serves_both_losses": ("runs", "score = D(fake)"),
    "ppo_rollout_list_keeps_its_graphs": ("runs", "part.detach() for part in old"),
    "pinn_points_scaled_once": ("runs", "x = x.detach().requires_grad_()"),
    "bias_table_cached_on_first_call": ("runs", "self.table = "),
    "deviation_computed_in_the_constructor": ("runs", "Normal(self.mean(x), self.log_std.exp())"),
    "reentrant_checkpoint_closes_over_the_loop": ("runs", "def segment(h, i=i)"),
    "gradient_penalty_through_fused_attention": ("runs", "SDPBackend.MATH"),
    "scaler_given_half_precision_adapters": ("runs", "-model.to(torch.float16)"),
    "heads_kept_in_a_plain_dict": ("runs", "nn.ModuleDict("),
    "second_optimizer_never_zeroed": ("runs", "opt_d.zero_grad()"),
    "embeddings_collected_with_their_graphs": ("runs", ".cpu().detach()"),
    "rotation_built_with_torch_tensor": ("runs", "torch.stack([torch.stack("),
}
NEVER = (".data", "allow_unused", "loss.requires_grad")


def added(fix):
    return "\n".join(
        line[1:] for edit in fix["edits"] for line in edit["diff"].splitlines() if line[0] == "+"
    )


def changed(fix):
    """The added lines, and the removed ones with their minus sign."""
    lines = (line for edit in fix["edits"] for line in edit["diff"].splitlines())
    return "\n".join([added(fix), *(line for line in lines if line[0] == "-")])


def follow(kernel, number=1):
    """Run the cell that `%autograd_fix` makes."""
    return kernel.ok(kernel.ok(f"%autograd_fix {number}").payload[0]["text"])


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.sampled(2)
def test_the_fix_is_offered_and_works(kernel, name):
    case, (grade, code) = read_case(name), EXPECTED[name]
    case.cells[-1] = "%%autograd_check\n" * (not case.raises) + case.cells[-1]
    numbers = [kernel.run(cell).number for cell in case.cells]
    fixes = kernel.report()["findings"][0]["fixes"]
    assert not any(word in added(fix) for fix in fixes for word in NEVER)
    assert grade == "same-result" or all("retain_graph=True" not in added(fix) for fix in fixes)
    chosen = next(fix for fix in fixes if fix["grade"] == grade and code in changed(fix))
    assert chosen["trial"]
    follow(kernel, fixes.index(chosen) + 1)
    cells = dict(zip(numbers, case.cells, strict=True)) | {
        e["cell"]: e["source"] for e in chosen["edits"]
    }
    kernel.ok("%unload_ext ipy_autograd\n%load_ext ipy_autograd")
    for cell in cells.values():
        reply = kernel.ok(cell)
    assert not reply.panels or not kernel.report()["findings"]


def test_a_fix_that_loses_the_write_is_not_shown(kernel):
    kernel.ok("w = torch.ones(3, requires_grad=True); table = torch.ones(2, 3)")
    reply = kernel.fail(
        "loss = (table * w).sum()\nfor row in table:\n    row += 1\nloss.backward()"
    )
    assert reply.finding["fixes"]
    assert all("row = row" not in added(fix) for fix in reply.finding["fixes"])


def test_a_helper_that_exists_for_its_write_keeps_it(kernel):
    for cell in read_case("rotary_halves_overwritten_by_helper").cells:
        kernel.run(cell)
    assert all("q = q.clone()" not in added(f) for f in kernel.report()["findings"][0]["fixes"])


@pytest.mark.parametrize(
    "name", ["lstm_state_kept_on_the_module", "kv_cache_reset_outside_inference_mode"]
)
def test_the_steps_work_after_two_failures(kernel, name):
    case = read_case(name)
    for cell in case.cells + case.cells[-1:]:
        kernel.run(cell)
    fix = kernel.report()["findings"][0]["fixes"][0]
    assert fix["grade"] != "untried" and "retain_graph=True" not in added(fix)
    follow(kernel)


def test_an_untried_fix_is_no_stab_in_the_dark(kernel):
    kernel.ok("%config AutogradCheck.try_fixes = False")
    kernel.ok("w = torch.ones(3, requires_grad=True); queue = torch.ones(3)")
    reply = kernel.fail("q = w * 2\nloss = q @ queue\nqueue[0] = 2\nloss.backward()")
    titles = " ".join(fix["title"] for fix in reply.finding["fixes"])
    assert "clone `queue`" in titles and "clone `q`" not in titles
    assert "`%autograd_replay` will try the fixes" in reply.text


def test_open_intent_shows_both_and_their_difference(kernel):
    for cell in read_case("second_decoder_adds_into_shared_latent").cells:
        kernel.run(cell)
    fixes = {fix["grade"]: fix for fix in kernel.report()["findings"][0]["fixes"]}
    assert "tokens.clone()" in added(fixes["same-result"])
    assert (
        "tokens = tokens + self.position" in added(fixes["runs"])
        and "This changes" in fixes["runs"]["trial"]
    )


def test_one_fix_uncovers_the_next_and_comments_stay(kernel):
    cell = "x = torch.ones(3, requires_grad=True)\na = x.exp()\na  +=  1  # first\n# then\nb = a.tanh()\nb *= 2\nb.sum().backward()"
    fix = kernel.fail(cell).finding["fixes"][0]
    assert fix["edits"][0]["source"] == cell.replace("a  +=  1", "a = a + 1").replace(
        "b *= 2", "b = b * 2"
    )


def test_autograd_fix(kernel):
    first = kernel.ok("def f(x):\n    y = x.exp()\n    y += 1\n    return y").number
    failing = kernel.fail("x = torch.ones(3, requires_grad=True)\nf(x).sum().backward()").number
    reply = kernel.ok("%autograd_fix 1")
    code = reply.payload[0]["text"]
    assert (
        "y = y + 1" in code and code.endswith("f(x).sum().backward()") and f"cell {failing}" in code
    )
    assert f"change cell {first}, the one that starts with the line `def f(x):`" in reply.printed
    assert kernel.value("f(x).grad_fn.name() and f(x)._version") == 1  # it was not run
    for word in ("0", "99", "one", "-1"):
        assert "there is no fix" in kernel.run(f"%autograd_fix {word}").printed


def test_untried_fixes_are_tried_when_asked(kernel):
    kernel.ok("%config AutogradCheck.try_fixes = False")
    reply = kernel.fail(
        "x = torch.ones(3, requires_grad=True)\ny = x.exp()\ny += 1\ny.sum().backward()"
    )
    assert {fix["grade"] for fix in reply.finding["fixes"]} == {"untried"}
    assert any(
        m["content"]["data"]["state"].get("description") == "Try the fixes"
        for m in reply.messages
        if m["msg_type"] == "comm_open"
    )
    kernel.ok("%autograd_replay")
    assert kernel.report()["findings"][0]["fixes"][0]["grade"] == "same-result"


def test_earlier_tries_at_the_same_cell_do_not_lower_the_grade(kernel):
    kernel.ok("net = nn.Linear(2, 2)\nseen = []")
    cell = "seen.append(1)\ny = net(torch.ones(2)).exp()\ny += 1\ny.sum().backward()"
    for text in (cell, cell, cell + "  # again"):
        assert kernel.fail(text).finding["fixes"][0]["grade"] == "same-result"


TRAINED = """
opt = torch.optim.Adam(net.parameters())
with torch.no_grad():
    for p in net.parameters(): p.fill_(0.25)
kept = [id(p) for p in net.parameters()]
"""


@pytest.mark.parametrize(
    "build",
    [
        "net = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.ReLU(inplace=True))",
        "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n        self.fc = nn.Linear(2, 2)\n"
        "        self.act = nn.ReLU(inplace=True)\n    def forward(self, x): return self.act(self.fc(x).tanh())\nnet = Net()",
    ],
)
def test_a_layer_is_changed_where_it_lives_and_the_weights_stay(kernel, build):
    kernel.ok(build)
    kernel.ok(TRAINED)
    reply = kernel.fail("net(torch.ones(2)).sum().backward()")
    first = reply.finding["labels"][0]
    assert first["role"] == "configured" and "inplace=True" in line_of(first["site"])
    assert ".inplace = False" in str(reply.finding["fixes"][0]["steps"])
    follow(kernel)
    assert kernel.value("[id(p) for p in net.parameters() if (p == 0.25).all()] == kept")


def test_a_cell_that_shares_only_a_constant_need_not_run_again(kernel):
    kernel.ok("WIDTH = 2\ndef f(h):\n    h += 1\n    return h")
    kernel.ok("net = nn.Linear(WIDTH, WIDTH)")
    reply = kernel.fail("f(net(torch.ones(2)).exp()).sum().backward()")
    assert "nn.Linear" not in str(reply.finding["fixes"][0]["steps"])


@pytest.mark.parametrize(
    ("later", "said"),
    [
        ("print(w, len(rows))", ""),
        ("other = 1", ""),
        ("w = w * 2", "`w`"),
        ("rows.append(1)", "`rows`"),
    ],
)
def test_a_fix_is_stale_only_when_what_it_relies_on_has_changed(kernel, later, said):
    kernel.ok("w, rows = torch.ones(3, requires_grad=True), [2]")
    kernel.fail("y = (w * rows[0]).exp()\ny += 1\ny.sum().backward()")
    kernel.ok(later)
    printed = kernel.ok("%autograd_fix  # the first").printed
    assert ("out of date" in printed) == bool(said) and said in printed
    reply = kernel.fail("torch.ones(1, requires_grad=True).add_(1)")
    older = reply.of("update_display_data")[0]["data"]
    assert ("out of date" in " ".join(older["text/plain"].split())) == bool(said)
    assert "%autograd_fix" not in older["text/html"]


def test_an_edit_to_a_file_is_tried_in_memory(kernel, tmp_path):
    source = "def squash(x):\r\n    y = x.tanh()\r\n    y *= 2\r\n    return y\r\n"
    (tmp_path / "crlf_model.py").write_bytes(source.encode())
    kernel.ok(f"sys.path.insert(0, {str(tmp_path)!r})\nfrom crlf_model import squash")
    kernel.fail(
        "y = torch.ones(2, requires_grad=True).exp(); y += 1; y.sum().backward()"
    )  # our imports
    kernel.ok("__import__('importlib').invalidate_caches()", silent=True)  # as a new file does
    fix = kernel.fail("squash(torch.ones(2, requires_grad=True)).sum().backward()").finding[
        "fixes"
    ][0]
    assert fix["grade"] == "same-result" and fix["edits"][0]["patch"], fix
    assert (tmp_path / "crlf_model.py").read_bytes() == source.encode()
    subprocess.run(
        ["git", "apply"], input=fix["edits"][0]["patch"].encode(), cwd=tmp_path, check=True
    )
    follow(kernel)
    kernel.ok("sys.path.pop(0); del sys.modules['crlf_model']")


@pytest.mark.parametrize(
    ("body", "title"),
    [
        ("y = self.fc(x).tanh(); y += 1; return y", "let torch copy"),
        ("return self.act(self.fc(x).tanh())", "turn `inplace` off"),
    ],
)
def test_a_library_gets_a_way_round(kernel, tmp_path, body, title):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "zoo.py").write_text(
        "from torch import nn\nclass Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        self.fc, self.act = nn.Linear(2, 2), nn.ReLU(True)\n    def forward(self, x):\n        {body}\n"
    )
    kernel.ok(f"sys.modules.pop('zoo', None); sys.path.insert(0, {str(folder)!r})\nimport zoo")
    kernel.ok("sys.path.pop(0)\nnet = zoo.Net()")
    reply = kernel.fail("out = net(torch.ones(2))\nout.sum().backward()")
    fix = reply.finding["fixes"][0]
    assert fix["grade"] != "untried" and title in fix["title"], reply.text
    follow(kernel)


def test_a_fix_that_fails_on_a_later_iteration_gets_no_grade(kernel):
    kernel.ok("w = torch.ones(3, requires_grad=True)")
    reply = kernel.fail("""
        for step in range(9):
            y = w.exp()
            y += 1
            if step == 5:
                y = y.sigmoid()
                y.clamp_(max=0.5)
            y.sum().backward()
        """)
    assert reply.finding["fixes"][0]["grade"] != "untried"
    follow(kernel)


def test_an_untried_fix_suits_what_it_edits(kernel):
    kernel.ok("%config AutogradCheck.try_fixes = False")
    for cell in read_case("hook_rescales_inside_a_model_with_named_outputs").cells:
        kernel.run(cell)
    assert all(".clone().logits" not in added(f) for f in kernel.report()["findings"][0]["fixes"])


def test_a_slow_model_cell_does_not_cost_the_fix(kernel):
    kernel.ok("import time\ntime.sleep(3)\nnet = nn.Linear(2, 2)")
    reply = kernel.fail("y = net(torch.ones(2)).exp()\ny += 1\ny.sum().backward()")
    assert reply.finding["fixes"][0]["grade"] == "same-result"


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "name", ["lightning_manual_step_zeroes_first", "saved_adapter_reloaded_frozen"]
)
def test_fixes_under_a_library_are_tried(kernel, name):
    kernel.ok("%config AutogradCheck.time_budget = 100")
    case = read_case(name)
    for cell in (*case.cells[:-1], "%%autograd_check\n" * (not case.raises) + case.cells[-1]):
        kernel.run(cell)
    assert kernel.report()["findings"][0]["fixes"][0]["grade"] == "runs"
    follow(kernel)


def test_a_write_to_a_split_inside_a_checkpoint_gets_a_fix_with_the_same_result(kernel):
    kernel.ok("""
        from torch.utils.checkpoint import checkpoint
        net = nn.Linear(3, 4)
        def block(x):
            query, key = net(x).split(2, 1)
            key *= 0.5
            return (query * key).tanh()
        """)
    reply = kernel.fail("checkpoint(block, torch.ones(2, 3), use_reentrant=False).sum().backward()")
    fixes = reply.finding["fixes"]
    assert any(f["grade"] == "same-result" and "key = key * 0.5" in added(f) for f in fixes), fixes


def test_weights_that_are_nan_are_rewound_and_not_built_again(kernel):
    kernel.ok("net = nn.Linear(2, 2)\nopt = torch.optim.SGD(net.parameters(), 0.1)")
    kernel.ok("""
        def fit():
            for step in range(3):
                opt.zero_grad()
                h = net(torch.ones(2))
                ((h - h).pow(2).sum().sqrt() + h.sum()).backward()
                opt.step()
        """)
    (fix,) = kernel.fail("%%autograd_check\nfit()").finding["fixes"]
    assert fix["grade"] == "runs" and "rewind(" in fix["steps"][0]["source"]
    kernel.ok("before = net")
    follow(kernel)
    assert kernel.value("net is before and bool(net.weight.isfinite().all())")


def test_a_set_up_step_is_not_offered_as_a_forward_pass(kernel):
    for cell in read_case("pruned_attention_projection_never_refreshed").cells:
        kernel.run(cell)
    assert not any("sparsify" in added(fix) for fix in kernel.report()["findings"][0]["fixes"])


NANS = {
    "p = z.softmax(1)\n    return -p.log().mean()": "z.log_softmax(1)",
    "return -torch.log(torch.sigmoid(z)).mean()": "logsigmoid(z)",
    "return torch.log(1 + torch.exp(z)).mean()": "softplus(z)",
    "e = z.exp()\n    return (e / e.sum(dim=1, keepdim=True))[:, 0].sum()": "z.softmax(1)",
    "return z.exp().sum(1).log().mean()": "z.logsumexp(1)",
    "return nn.functional.nll_loss(z.log(), labels)": "z.log_softmax(1)",
    "v = z * 0\n    return (v / v.norm(dim=1, keepdim=True)).sum()": "clamp_min(1e-8)",
    "return z[:1].var(0).sum()": "correction=0",
    "s = z.masked_fill(z == z, float('-inf'))\n    return s.softmax(1).sum()": "finfo(z.dtype).min",
    "return nn.functional.cross_entropy(z, labels * 0 - 100)": "!= -100).sum().clamp_min(1)",
    "return z.sqrt().sum()": None,
}


@pytest.mark.parametrize("body", NANS)
def test_a_nan_gets_the_stable_form_and_no_clamp_that_hides_it(kernel, body):
    kernel.ok(
        "w = torch.tensor([[200.0, -200.0], [1.0, 2.0]], requires_grad=True); labels = torch.tensor([1, 0])"
    )
    kernel.ok(f"def loss_of(z):\n    {body}")
    finding = kernel.fail("%%autograd_check\nloss_of(w * 1).backward()").finding
    if NANS[body] is None:
        assert not finding["fixes"] and "as far as -200" in finding["advice"]
        return
    assert NANS[body] in added(finding["fixes"][0]) and finding["fixes"][0]["grade"] == "runs"
    follow(kernel)
    kernel.ok("w.grad = None; loss = loss_of(w * 1); loss.backward()")
    assert kernel.value("bool(loss.isfinite() and w.grad.isfinite().all())")


@pytest.mark.parametrize(
    "name", ["ddp_auxiliary_head_left_out_of_the_loss", "ddp_shared_layer_checkpointed_twice"]
)
def test_a_fix_under_ddp_is_tried_and_the_training_goes_on(kernel, name):
    for cell in read_case(name).cells:
        kernel.run(cell)
    report = kernel.report()
    assert report["findings"][0]["fixes"][0]["grade"] == "runs" and report["replay"]["restored"]
    follow(kernel)
    assert kernel.value("step") >= 2
