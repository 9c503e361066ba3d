"""Fixes: what is proposed, how it is graded, and `%autograd_fix`."""

import pytest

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
    "fast_weights_updated_in_a_dict": ("runs", "fast[name] = fast[name] - "),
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
}
NEVER = (".data", "allow_unused", "loss.requires_grad")


def added(fix):
    return "\n".join(
        line[1:] for edit in fix["edits"] for line in edit["diff"].splitlines() if line[0] == "+"
    )


@pytest.mark.parametrize("name", EXPECTED)
def test_the_fix_is_offered_and_works(kernel, name):
    case, (grade, code) = read_case(name), EXPECTED[name]
    case.cells[-1] = "%%autograd_check\n" * (case.kind == "silent-write") + case.cells[-1]
    numbers = [kernel.run(cell).number for cell in case.cells]
    fixes = kernel.report()["findings"][0]["fixes"]
    assert not any(word in added(fix) for fix in fixes for word in NEVER)
    assert grade == "same-result" or all("retain_graph=True" not in added(fix) for fix in fixes)
    chosen = next(fix for fix in fixes if fix["grade"] == grade and code in added(fix))
    assert chosen["note"]
    cells = dict(zip(numbers, case.cells, strict=True)) | {
        e["cell"]: e["source"] for e in chosen["edits"]
    }
    kernel.ok("torch.set_grad_enabled(True);")
    for cell in cells.values():
        reply = kernel.ok(cell)
    assert not reply.panels or "no faults" in reply.text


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


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize(
    "name",
    [
        "lstm_state_kept_on_the_module",
        "log_probabilities_never_cleared",
        "rnn_state_carried_across_updates",
        "kv_cache_reset_outside_inference_mode",
    ],
)
def test_the_instructions_work_in_the_session_that_failed(kernel, name, failures):
    case = read_case(name)
    cells = {
        kernel.run(cell).number: cell for cell in case.cells + case.cells[-1:] * (failures - 1)
    }
    fix = kernel.report()["findings"][0]["fixes"][0]
    assert fix["grade"] != "untried" and "retain_graph=True" not in added(fix)
    cells |= {edit["cell"]: edit["source"] for edit in fix["edits"]}
    for cell in (fix["reset"] or "pass", *(cells[number] for number in fix["rerun"])):
        kernel.ok(cell)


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
        and "This changes" in fixes["runs"]["note"]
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
    assert reply.payload[0]["text"] == "def f(x):\n    y = x.exp()\n    y = y + 1\n    return y"
    assert "use it in place of that cell" in reply.printed
    assert (
        f"run cells {first}, {failing} again" in reply.printed
        and "zero the gradients" in reply.printed
    )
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


def test_it_warns_before_a_model_is_built_anew(kernel):
    kernel.ok("net = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.ReLU(inplace=True))")
    kernel.fail("net(torch.ones(2)).sum().backward()")
    assert "That builds `net` anew" in kernel.ok("%autograd_fix 1").printed


def test_a_cell_that_shares_only_a_constant_need_not_run_again(kernel):
    edited = kernel.ok("WIDTH = 2\ndef f(h):\n    h += 1\n    return h").number
    kernel.ok("net = nn.Linear(WIDTH, WIDTH)")
    reply = kernel.fail("f(net(torch.ones(2)).exp()).sum().backward()")
    assert reply.finding["fixes"][0]["rerun"] == [edited, reply.number]
