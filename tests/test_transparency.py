"""With and without `check()`, each public feature of torch's autograd behaves the same."""

import contextlib
import sys

import pytest
import torch

from ipy_autograd.code.source import is_ours

from .programs import run

SETUP = """
import io, warnings
from torch import autograd, func
from torch.autograd import forward_ad, functional, graph
from torch.utils import checkpoint as cp
from torch.utils._python_dispatch import TorchDispatchMode
x = torch.rand(4, 3); w = torch.rand(3, requires_grad=True); d = torch.rand(3, dtype=torch.double, requires_grad=True)
net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 3))
def f(v): return (v.sin() * v).exp()
def total(v): return f(v).sum()
def grads(): return [p.grad for p in net.parameters()]
class Cube(autograd.Function):
    generate_vmap_rule = True
    @staticmethod
    def forward(v): return v ** 3
    @staticmethod
    def setup_context(ctx, inputs, output): ctx.save_for_backward(*inputs); ctx.save_for_forward(*inputs)
    @staticmethod
    def backward(ctx, g): return 3 * ctx.saved_tensors[0] ** 2 * g
    @staticmethod
    def jvp(ctx, t): return 3 * ctx.saved_tensors[0] ** 2 * t
"""
GROUP = """
import torch.distributed as dist
import torch.distributed.nn.functional  # inside a group, it would keep that one as its default
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
try:
    {}
finally:
    dist.destroy_process_group()
"""
DISTRIBUTED = {
    "all_gather": "h = f(w); parts = [torch.empty(3)]; dist.all_gather(parts, h); h.sum().backward(); result = [parts, w.grad]",
    "all_gather into views": "h = f(w); out = torch.empty(1, 3); dist.all_gather(list(out), h.detach()); dist.all_gather_into_tensor(out, h[None].detach()); result = out",
    "all_reduce": "total(w).backward(); dist.all_reduce(w.grad, async_op=True).wait(); dist.broadcast(x, 0); dist.barrier(); result = [w.grad, x]",
    "objects": "found = [None]; dist.all_gather_object(found, {'a': 1}); result = found",
    "differentiable": "import torch.distributed.nn.functional as df; (df.all_gather(f(w))[0].sum() + df.all_reduce(f(w)).sum()).backward(); result = w.grad",
    "ddp": "m = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True, gradient_as_bucket_view=True); [m(x).sum().backward() for _ in range(3)]; result = grads()",
    "fsdp": "from torch.distributed.fsdp import fully_shard; fully_shard(net, mesh=dist.init_device_mesh('cpu', (1,))); o = torch.optim.Adam(net.parameters()); [(net(x).sum().backward(), o.step()) for _ in range(2)]; result = [g.full_tensor() for g in grads()]",
    "dtensor": "from torch.distributed.tensor import distribute_tensor, Shard; t = distribute_tensor(w, dist.init_device_mesh('cpu', (1,)), [Shard(0)]); f(t).full_tensor().sum().backward(); result = t.grad.full_tensor()",
}
FEATURES = {
    "grad": "result = [autograd.grad(f(w), w, torch.eye(3), is_grads_batched=True), autograd.grad(total(w), [w, d], materialize_grads=True)]",
    "backward inputs": "h = f(w); h.retain_grad(); autograd.backward([h.sum(), total(w)], inputs=[h, w]); result = [h.grad, w.grad]",
    "create_graph": "(g,) = autograd.grad(Cube.apply(f(w)).sum(), w, create_graph=True); g.norm().backward(create_graph=True); result = w.grad; w.grad = None",
    "gradient edges": "h = f(w); result = autograd.grad(graph.get_gradient_edge(h.sum()), graph.get_gradient_edge(h), torch.ones(()))",
    "functional": "result = [getattr(functional, n)(total, w, *v) for n, *v in [('vjp',), ('jvp', x[0]), ('jacobian',), ('hessian',), ('vhp', x[0]), ('hvp', x[0])]] + [functional.jacobian(f, w, vectorize=True, strategy='forward-mode')]",
    "gradcheck": "result = [autograd.gradcheck(g, d, check_forward_ad=True, check_batched_grad=True, fast_mode=m) for g in (f, Cube.apply) for m in (False, True)]",
    "gradgradcheck": "result = [autograd.gradgradcheck(g, d) for g in (f, Cube.apply, torch.log)]",
    "a failing gradcheck": "result = autograd.gradcheck(lambda v: v * v.detach(), d, raise_exception=False)",
    "forward mode": "with forward_ad.dual_level(): result = forward_ad.unpack_dual(Cube.apply(forward_ad.make_dual(w, x[0])).log().mul_(2))",
    "tensor hooks": "seen = []; h = f(w); h.register_hook(lambda g: g * 2); w.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone())); graph.register_multi_grad_hook([h, w], seen.append); h.sum().backward(); result = seen",
    "node hooks": "seen = []; h = w.log(); h.grad_fn.register_prehook(seen.append); h.grad_fn.register_hook(lambda a, b: (a[0] * 2,)); h.sum().backward(); result = [seen, w.grad, h.grad_fn.name()]",
    "module hooks": "seen = []; net[3].register_full_backward_hook(lambda m, a, b: seen.append(a)); net(x).sum().backward(); result = seen",
    "saved hooks": "seen = []\nwith graph.saved_tensors_hooks(lambda t: seen.append(t.shape) or t.detach(), lambda t: t), graph.save_on_cpu(): h = f(w)\nwith graph.saved_tensors_hooks(lambda t: seen.append(t.shape) or t.detach(), lambda t: t): f(h).sum().backward()\nresult = [seen, w.grad]",
    "raw saved hooks": "h = w.exp(); h.grad_fn._raw_saved_result.register_hooks(lambda t: t.detach(), lambda t: t); h.sum().backward(); result = w.grad",
    "hooks disabled": "with graph.disable_saved_tensors_hooks('no'), graph.save_on_cpu(): result = 1",
    "allow mutation": "with graph.allow_mutation_on_saved_tensors(): h = w.clone(); k = h.sin(); h.mul_(2); k.sum().backward()\nresult = w.grad",
    "versions": "h = w.clone(); graph.increment_version(h)\nwith autograd._unsafe_preserve_version_counter(h), torch.no_grad(): h.mul_(1)\nresult = [h._version, w._version]",
    "grad modes": "with torch.inference_mode(): a = f(x).add_(1)\nwith torch.no_grad(), torch.enable_grad(), autograd.set_multithreading_enabled(False): total(w).backward()\nresult = [a, w.grad, torch.is_anomaly_enabled()]",
    "deleting": "total(w).backward(); del w.grad; result = w.grad; del w.data",
    "setting wrongly": "w.data = 1",
    "anomaly mode": """
        with warnings.catch_warnings(record=True) as caught, autograd.detect_anomaly():
            warnings.simplefilter("always")
            h = w.clone()
            h.register_hook(lambda g: g)
            k = Cube.apply(h)
            k.grad_fn.register_hook(lambda *a: 1 / 0)
            try: k.sum().backward()
            except ZeroDivisionError: pass
        result = [[l.strip() for l in str(c.message).splitlines()[-5:] if "File" not in l] for c in caught]
        assert "k = Cube.apply(h)" in str(result)""",
    "dispatch mode": """
        class Log(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                result.append(str(op))
                return op(*args, **kwargs or {})
        result = []
        with Log():
            h = net(x).log_softmax(1); h.data.mul_(1); k = h * 1; k[0] = k[1]; k.sum().backward(); torch.optim.SGD(net.parameters(), fused=True).step()""",
    "function mode": """
        class Log(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, op, types, args=(), kwargs=None):
                result.append(op.__name__)
                return op(*args, **kwargs or {})
        result = []
        with Log(), torch.device("cpu"):
            net(x).log_softmax(1).add(1).mul_(2).sum().backward()""",
    "flop counter": "from torch.utils.flop_counter import FlopCounterMode\nwith FlopCounterMode(display=False) as m: net(x).sum().backward()\nresult = m.get_total_flops()",
    "fake tensors": "from torch._subclasses import FakeTensorMode\nwith FakeTensorMode(): t = torch.ones(3, requires_grad=True); f(t).log().mul_(2).sum().backward(); result = t.grad.shape",
    "profiler": "with torch.profiler.profile() as p: total(w).backward()\nresult = w.grad",
    "func transforms": "result = [func.vmap(func.grad(total))(x), func.jacrev(Cube.apply)(w), func.jacfwd(f)(w), func.hessian(total)(w), func.jvp(f, (w,), (w,)), func.vjp(f, w)[1](w), func.grad_and_value(total)(w)]",
    "func modules": "net.eval(); ps, bs = func.stack_module_state([net, net]); func.vmap(lambda p: func.functional_call(net, p, x))(ps).sum().backward(); result = [p.grad for p in ps.values()]",
    "functionalize": "result = [func.functionalize(lambda v: v.clone().view(-1).add_(1).log())(x), func.linearize(f, x)[1](x)]",
    "checkpoints": "[cp.checkpoint(net, x * w, use_reentrant=r).sum().backward() for r in (True, False)]; cp.checkpoint_sequential(net, 2, x * w, use_reentrant=False).sum().backward(); result = grads()",
    "nested checkpoints": "with cp.set_checkpoint_early_stop(False): h = cp.checkpoint(lambda v: cp.checkpoint(f, v, use_reentrant=False).log(), w, use_reentrant=False)\n(g,) = autograd.grad(h.sum(), w, create_graph=True); g.sum().backward(); result = w.grad",
    "checkpoint debugging": "cp.checkpoint(f, w, use_reentrant=False, debug=True).sum().backward(); result = w.grad",
    "selective checkpoints": "cp.checkpoint(lambda v: net(v).softmax(1).log().sum(0), x, use_reentrant=False, context_fn=lambda: cp.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default, torch.ops.aten.sum.default])).sum().backward(); result = grads()",
    "jit script": "g = torch.jit.CompilationUnit('def g(v):\\n  return (v.sin() * v).exp()\\n').g; [g(w).sum().backward() for _ in range(3)]; m = torch.jit.script(net)\nwith torch.jit.optimized_execution(False): m(x).sum().backward()\nresult = [w.grad, grads()]",
    "jit trace": "t = torch.jit.trace(net.eval(), x); t(x).sum().backward(); result = [grads(), t.code.count('\\n'), torch.jit.freeze(t)(x)]",
    "jit fork": "@torch.jit.script\ndef a(v): return v.exp()\n@torch.jit.script\ndef g(v): return torch.jit.wait(torch.jit.fork(a, v))\n(g(w) + torch.jit.wait(torch.jit.fork(f, w))).sum().backward(); result = w.grad",
    "compile": "torch._dynamo.reset(); m = torch.compile(net, backend='aot_eager', fullgraph=True); [m(x).sum().backward() for _ in range(2)]; result = grads()",
    "compile with breaks": "torch._dynamo.reset(); torch.compile(lambda v: Cube.apply(cp.checkpoint(f, v, use_reentrant=False)).sum().backward(), backend='aot_eager')(w); result = w.grad",
    "export and fx": "from torch.fx.experimental.proxy_tensor import make_fx; result = [torch.export.export(net.eval(), (x,)).module()(x), torch.fx.symbolic_trace(net)(x), len(make_fx(lambda v: autograd.grad(total(v), v))(w).graph.nodes)]",
    "autocast": "with torch.autocast('cpu'): h = net(x).float().log_softmax(1) + net(x)\nh.sum().backward(); result = grads()",
    "grad scaler": "s = torch.amp.GradScaler('cpu', 2.0 ** 127); o = torch.optim.SGD(net.parameters(), 0.1)\nfor _ in range(8): o.zero_grad(); s.scale(net(x).sum()).backward(); s.unscale_(o); s.step(o); s.update()\nresult = [list(net.parameters()), s.get_scale()]",
    "custom operators": "op = torch.library.custom_op('tests::twice', lambda v: v * 2, mutates_args=(), schema='(Tensor v) -> Tensor'); op.register_autograd(lambda ctx, g: g * 2); op(w).sum().backward(); result = w.grad",
    "closure optimizer": "o = torch.optim.LBFGS([w], max_iter=3); o.step(lambda: (o.zero_grad(), l := total(w), l.backward())[1]); result = w",
    "parametrizations": "from torch.nn.utils import parametrizations as p; p.weight_norm(net[0]); p.orthogonal(net[3]); net(x).sum().backward(); result = grads()",
    "swapping": "a, b = nn.Parameter(x.clone()), nn.Parameter(x * 2); total(a).backward(); torch.utils.swap_tensors(a, b); result = [a, b.grad]",
    **{f"distributed {name}": GROUP.format(code) for name, code in DISTRIBUTED.items()},
}
RAISES = ("hooks disabled", "deleting", "setting wrongly")


def plain(value):
    if isinstance(value, torch.Tensor):
        return repr(value.tolist()), value.dtype, value.requires_grad
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def outcome(source, checked):
    report, scope, error = run(source, SETUP, checked)
    return report, (plain(scope.get("result")), repr(error), torch.rand(1).item())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_is_undisturbed(name):
    _, wanted = outcome(FEATURES[name], checked=False)
    if wanted[1] != "None" and name not in RAISES and torch.__version__ < "2.13":
        pytest.skip(f"this torch lacks it: {wanted[1]}")
    assert (wanted[1] != "None") == (name in RAISES), wanted[1]
    report, found = outcome(FEATURES[name], checked=True)
    assert found == wanted
    assert not report.findings and "bug" not in str(report), str(report)


BUSY = """
array = np.ones(3, "f4"); shared = torch.from_numpy(array); opt = torch.optim.Adam([w, *net.parameters()], fused=True)
for _ in range(2):
    with torch.no_grad(): t = nn.Parameter(x * w); t[1:] += t[:-1].clone()
    with torch.inference_mode(): nn.MultiheadAttention(3, 1).eval()(x, x, x)
    h = cp.checkpoint(net, x * shared, use_reentrant=False) + Cube.apply(w).log_softmax(0) * h0.item()
    h[:, 1:].mul_(2); t.data.add_(1); h.detach().numpy()
    autograd.grad(h.sum(), w, create_graph=True)[0].sum().backward(retain_graph=True)
    h.sum().backward(); opt.step()
result = [w, grads()]
"""


def test_a_bug_anywhere_in_the_recorder_costs_one_line(monkeypatch, capsys):
    """Each function that runs inside the program is made to fail in turn, at its first call."""
    monkeypatch.setenv("IPY_AUTOGRAD_STRICT", "")
    source, steps, contained = "h0 = w.sum()" + BUSY, {}, []

    def survey(frame, event, arg):
        code = frame.f_code
        if code.co_name in ("run", "clean_up") and code.co_filename.endswith("containment.py"):
            contained.append(frame) if event == "call" else event == "return" and contained.pop()
        elif event == "call" and is_ours(code.co_filename) and "<" not in code.co_name:
            steps[code] = steps.get(code, True) and bool(contained)

    wanted = outcome(source, checked=False)[1]
    with profiled(survey):
        outcome(source, checked=True)
    targets = [
        code
        for code, is_contained in steps.items()
        if is_contained and code.co_name not in ("close", "remove", "undo", "let_go", "remove_mode")
    ]
    failed = []  # not every target: some run only when the process's count of nodes is round
    for target in targets:

        def sabotage(frame, event, arg, target=target):
            if event == "call" and frame.f_code is target:
                failed.append(target)
                raise KeyError("planted")

        with profiled(sabotage):
            report, found = outcome(source, checked=True)
        assert found == wanted, target
        said = " ".join(report.notes) + capsys.readouterr().err
        assert said.count("bug of its own") == failed.count(target), target
        assert torch._C._len_torch_function_stack() == 0 and not torch.is_anomaly_enabled()
    assert len(failed) > max(40, 0.95 * len(targets))


@contextlib.contextmanager
def profiled(function):
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    "line",
    ["torch.add(x, 1, out=torch.ones(2))", "F.softmax(x)", "F.mse_loss(x, x[:1])", "(w * 2).grad"],
)
def test_a_warning_points_where_it_would_have(line):
    source = f"with warnings.catch_warnings(record=True) as seen:\n    warnings.simplefilter('always')\n    {line}"
    plain, checked = (run(source, SETUP, checked)[1]["seen"] for checked in (False, True))
    places = [[(w.filename.startswith("program"), w.lineno) for w in s] for s in (plain, checked)]
    assert places[0] == places[1] != []
