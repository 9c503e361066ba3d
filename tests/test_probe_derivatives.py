"""The probe finds each custom derivative in the graph, and says which it could not check."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ipy_autograd import probe

B, D = 4, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def function(name, forward, backward):
    def run(ctx, x):
        ctx.x = x.detach()
        return forward(x)

    members = {
        "forward": staticmethod(run),
        "backward": staticmethod(backward),
        "__module__": __name__,
    }
    return type(name, (torch.autograd.Function,), members)


def square(factor, forward=torch.square):
    def backward(ctx, grad):
        return factor * grad * ctx.x  # guilty

    return function("Square", forward, backward).apply


def assert_verdict(report, factor, name="Square"):
    assert "No output depends on another sample" in report.unchecked and not report.hints
    if factor == 2:
        assert not report.findings and f"`{name}` agrees" in report.unchecked, str(report)
    else:
        (finding,) = report.findings
        assert name in finding.headline and "agrees" not in report.unchecked
        assert float(finding.headline.split()[-1]) == pytest.approx(factor / 2, abs=0.03)
        assert "# guilty" in finding.culprit.user_frame.source


@pytest.mark.parametrize("factor", [2, 1, 1.8])
def test_a_function_behind_an_alias(factor):
    assert_verdict(probe(square(factor), torch.randn(B, D)), factor)


@pytest.mark.parametrize("factor", [2, 1])
@pytest.mark.parametrize("takes_a_list", [False, True])
def test_an_operator_of_torch_library(factor, takes_a_list):
    def of_one(x: torch.Tensor, *, shift: float) -> torch.Tensor:
        return x * x + shift

    def of_list(xs: list[torch.Tensor], *, shift: float) -> torch.Tensor:
        return xs[0] * xs[0] + shift

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.save_for_backward(inputs[0][0] if takes_a_list else inputs[0])

    def gradient(ctx, grad):
        found = factor * grad * ctx.saved_tensors[0]
        return [found] if takes_a_list else found  # guilty

    name = f"square_{factor}_{int(takes_a_list)}"
    op = torch.library.custom_op(
        f"probed::{name}", of_list if takes_a_list else of_one, mutates_args=()
    )
    op.register_autograd(gradient, setup_context=setup)
    report = probe(lambda x: op([x] if takes_a_list else x, shift=1.0), torch.randn(B, D))
    assert_verdict(report, factor, f"probed.{name}")


@pytest.mark.parametrize("factor", [2, 1])
@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16])
def test_a_kernel_gets_only_the_dtype_that_it_was_given(factor, dtype):
    def kernel(x):
        x = x.contiguous()
        copy = torch.empty(x.shape, dtype=dtype)
        ctypes.memmove(copy.data_ptr(), x.data_ptr(), copy.nbytes)  # garbage for any other dtype
        return copy.square().to(x.dtype)

    assert_verdict(probe(square(factor, kernel), torch.randn(B, 64).to(dtype)), factor)


def test_a_forward_that_refuses_float64_in_its_own_way():
    scales = {torch.float: 1}
    assert_verdict(probe(square(1, lambda x: x * x * scales[x.dtype]), torch.randn(B, D)), 1)


def test_a_check_that_fails_costs_only_its_own_answer():
    broken, wrong = function("Broken", torch.sin, lambda ctx, grad: {}[0]).apply, square(1)
    report = probe(lambda x: wrong(broken(x - x.mean(0))), torch.randn(B, D))
    assert [f.kind for f in report.findings] == ["information-leak", "bad-custom-backward"]
    assert (
        "The backward of `Broken` was not checked: its backward raised KeyError (0)."
        in report.notes
    )


def test_a_backward_that_frees_its_state():
    def backward(ctx, grad):
        x = ctx.x
        del ctx.x
        return 2 * grad * x

    assert_verdict(probe(function("Square", torch.square, backward).apply, torch.randn(B, D)), 2)


def test_a_wrong_backward_is_no_leak():
    mixing = function("Mixing", torch.sin, lambda ctx, grad: (grad * ctx.x.cos()).flip(0, 1)).apply
    report = probe(mixing, torch.randn(B, 6, D), causal=True)
    assert [f.kind for f in report.findings] == ["bad-custom-backward"]
    assert "another sample" in report.unchecked and "later position" in report.unchecked


@pytest.mark.parametrize("factor", [1, 2])
def test_a_backward_need_only_be_right_for_what_its_argument_can_be(factor):
    def backward(ctx, grad):
        return factor * grad[:, None, None] * ctx.x.inverse()

    def of_unit_rows(ctx, grad):
        return factor * grad * ctx.x.cos()

    log_det = function("LogDet", lambda a: torch.linalg.eigvalsh(a).log().sum(-1), backward).apply
    sine = function("Sine", lambda x: (x / x.norm(dim=-1, keepdim=True)).sin(), of_unit_rows).apply
    x = torch.randn(B, 3, D)
    for report in (
        probe(lambda x: log_det(x @ x.mT + torch.eye(3)), x),
        probe(log_det, x @ x.mT + torch.eye(3)),
        probe(lambda x: sine(F.normalize(x, dim=-1)), x),
    ):
        assert [f.kind for f in report.findings] == ["bad-custom-backward"] * (factor - 1), str(
            report
        )


def test_a_function_under_autocast():
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.T, x.T @ grad

    layer = nn.Linear(D, D)

    def model(x):
        with torch.autocast("cpu"):
            return Product.apply(layer(x), layer.weight)

    assert_verdict(probe(model, torch.randn(B, D)), 2, "Product")


def test_each_function_is_checked_however_many_there_are():
    right = [
        function(f"Sine{n}", torch.sin, lambda ctx, g: g * ctx.x.cos()).apply for n in range(14)
    ]
    wrong = square(1)

    def model(x):
        for apply in right:
            x = apply(x)
        return wrong(x)

    report = probe(model, torch.randn(B, D))
    assert "Square" in report.findings[0].headline and "11 more agrees" in report.unchecked


def test_a_steep_forward_of_torchs_own_ops_is_estimated_in_float64():
    steep = function(
        "Square", lambda x: x.square() + 1000, lambda ctx, grad: 2 * grad * ctx.x
    ).apply
    assert "`Square` agrees" in probe(steep, torch.randn(B, 40).bfloat16()).unchecked


def test_a_derivative_that_cannot_be_estimated_is_named():
    def kernel(x):
        return torch.empty_like(x).copy_(x.square() + 1000)

    report = probe(square(2, kernel), torch.randn(B, 40).bfloat16())
    assert not report.findings and not report.hints and "agrees" not in report.unchecked
    assert any(note.startswith("The backward of `Square` was not checked") for note in report.notes)
