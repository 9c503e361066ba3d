"""After a replay, everything is as the failed run left it."""

import pytest

from .kernel import line_of
from .notebooks import in_step

BUG = "\ny = torch.ones(3, requires_grad=True).exp()\ny += 1\ny.sum().backward()"

# What an earlier cell makes, what the failing cell does to it, and how to look at it.
STATE = {
    "names": (
        "a, gone = 1, 2",
        "a += 1\nnew = a\nif a == 3: del gone; extra = 1",
        "[a, new, gone, 'extra' in globals()]",
    ),
    "containers": (
        "import collections as c\nbox = [[0], {'k': 0}, {0}, c.deque([0], 2), c.OrderedDict(a=0, b=1), bytearray(1), ([0],)]",
        "box[0].append(1); box[1]['k'] += 1; box[2].add(len(box[2])); box[3].append(box[3][-1] + 1)\n"
        "box[4].move_to_end(next(iter(box[4]))); box[5][0] += 1; box[6][0][0] += 1",
        "repr(box)",
    ),
    "objects": (
        "class A:\n    __slots__ = ('n', 'm')\nclass B:\n    total = 0\n    def bump(self):\n        B.total += 1; self.n = B.total\n"
        "a, b = A(), B(); a.n = 0",
        "a.n += 1; b.bump()\nif a.n == 2: a.m = B.late = 1",
        "[a.n, b.n, B.total, hasattr(a, 'm'), hasattr(B, 'late')]",
    ),
    "closures and defaults": (
        "def make():\n    n = 0\n    def f(seen=[]):\n        nonlocal n\n        global calls\n        n += 1; calls += 1; seen.append(n)\n    return f\nf, calls = make(), 0",
        "f()",
        "[f.__closure__[0].cell_contents, calls, f.__defaults__]",
    ),
    "tensor values and versions": (
        "t = torch.zeros(4); part = t[:2]; alias = t.numpy(); big = torch.zeros(1_000_000)",
        "part += 1; t.data.mul_(3); big[7] += 1; alias[3] += 1; t.unsqueeze_(0)",
        "[t.tolist(), t._version, alias.tolist(), big[7].item(), big._version, part._base is t]",
    ),
    "flags, data and grads": (
        "p = nn.Parameter(torch.ones(2)); q = torch.ones(2); n = 0",
        "n += 1; (p * n).sum().backward(); q.requires_grad_(n == 2); p.data = p.data + 1",
        "[p.grad.tolist(), p.grad._version, q.requires_grad, p.tolist()]",
    ),
    "training state": (
        "net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())\nopt = torch.optim.Adam(net.parameters())\n"
        "plan = torch.optim.lr_scheduler.StepLR(opt, 1); scaler = torch.amp.GradScaler('cpu', growth_interval=1)",
        "scaler.scale(net(torch.randn(4, 3)).sum()).backward(); scaler.step(opt); scaler.update(); plan.step(); net.train(not net.training)",
        "repr([net.state_dict(), opt.state_dict(), plan.state_dict(), scaler.state_dict(), net.training])",
    ),
    "fused optimizer on large weights": (
        "w = nn.Parameter(torch.ones(600, 600)); opt = torch.optim.Adam([w], fused=True); w.sum().backward(); opt.step()",
        "w.sum().backward(); opt.step()",
        "[w.sum().item(), w.grad.sum().item(), opt.state[w]['exp_avg'].sum().item(), opt.state[w]['step'].item()]",
    ),
    "hooks": (
        "net = nn.Linear(2, 2); h = net.weight * 2; seen = []",
        "net.register_forward_hook(lambda *a: seen.append('f')); net.bias.register_hook(lambda g: seen.append('b'))\nh.register_hook(lambda g: seen.append('h'))",
        "[(net(torch.ones(2)).sum() + h.sum()).backward(), sorted(seen)]",
    ),
    "numpy": (
        "small, large = np.zeros(3), np.zeros(3_000_000); view = large[:5]",
        "small += 1; view[0] += 1; torch.from_numpy(large)[1] += 1",
        "[small.tolist(), large[:2].tolist(), large.flags.writeable, view.flags.writeable]",
    ),
    "generators of numbers": (
        "g, r, old, own = torch.Generator().manual_seed(1), np.random.default_rng(1), np.random.RandomState(1), random.Random(1)",
        "torch.rand(1, generator=g), r.random(), old.rand(), own.random(), torch.rand(1), np.random.rand(), random.random()",
        "[torch.rand(1, generator=g).item(), r.random(), old.rand(), own.random(), torch.rand(1).item(), np.random.rand(), random.random()]",
    ),
    "modes and the process": (
        "n = 0; os.makedirs('a/a', exist_ok=True); start = os.getcwd()",
        "n += 1; os.chdir('a'); os.environ['RUNS'] = str(n)\nif n == 2: torch.set_default_dtype(torch.float64); torch.set_autocast_enabled('cpu', True); sys.path.append('x')",
        "[os.path.relpath(os.getcwd(), start), os.environ['RUNS'], str(torch.get_default_dtype()), torch.is_autocast_enabled('cpu'), 'x' in sys.path, torch.is_anomaly_enabled()]",
    ),
    "streams": (
        "import io\nopen('in.txt', 'w').write('abcdef')\nb, s, f = io.BytesIO(b'abcdef'), io.StringIO(), open('in.txt'); it = iter([1, 2, 3])",
        "b.read(1); s.write('x'); f.read(1); next(it)",
        "[b.tell(), s.getvalue(), f.read(), list(it)]",
    ),
    "an older graph": (
        "w = torch.tensor([1.0, 2.0], requires_grad=True); h = w * 3; view = h[:1]; other = (w.exp() * w).sum(); buffer = torch.zeros(2)",
        "h.mul_(2); view += 1; buffer += w; h.sum().backward(retain_graph=True)",
        "[torch.autograd.grad(t.sum(), w, retain_graph=True)[0].tolist() for t in (h, view, other, buffer)]",
    ),
    "a graph that only the replay would free": (
        "w = torch.ones(2, requires_grad=True); old = w.exp().sum(); n = 0",
        "n += 1\nif n == 2: old.backward()",
        "[old.backward(), w.grad.tolist()]",
    ),
    "a cache": (
        "import functools\n@functools.lru_cache\ndef f(n): return n\nn = 0",
        "n += 1; f(n)",
        "f.cache_info().currsize",
    ),
    "torchscript": (
        "net = torch.jit.script(nn.BatchNorm1d(2))",
        "net(torch.randn(4, 2))",
        "net.running_mean.tolist()",
    ),
    "what only a tensor's hook reaches": (
        "p = nn.Parameter(torch.ones(1)); norms = []; p.register_hook(lambda g: norms.append(1))",
        "p.sum().backward()",
        "norms",
    ),
    "a local module, by text": (
        "open('local.py', 'w').write('rate = 1; seen = []\\ndef log(): seen.append(1)')\nsys.path.insert(0, '.')\n"
        "import importlib; importlib.invalidate_caches(); import local; del sys.path[0], sys.modules['local']",
        "setattr(local, 'rate', getattr(local, 'rate') / 2); getattr(local, 'log')()",
        "[vars(local)['rate'], local.seen]",
    ),
    "odd corners": (
        "import contextvars, threading, weakref\nfrom PIL import Image\nclass Box: n = 0\nbox = Box(); holder = [weakref.proxy(box)]\n"
        "own, var, image, rng = threading.local(), contextvars.ContextVar('v', default=0), Image.new('L', (1, 1)), np.random.default_rng(0); own.n = 0",
        "holder[0].n += 1; own.n += 1; var.set(var.get() + 1); image.putpixel((0, 0), own.n); rng.spawn(1)",
        "[box.n, own.n, image.getpixel((0, 0)), rng.spawn(1)[0].random()]",
    ),
    "masked arrays": (
        "m = np.ma.array([1.0, 2, 3, 4], mask=False); n = np.ma.array([1.0, 2, 3, 4])",
        "m[m.argmax()] = n[n.argmax()] = np.ma.masked",
        "[m.tolist(), n.tolist()]",
    ),
    "structured arrays and subclasses": (
        "row = np.zeros(2, [('a', 'i4')])[0]; boxes = np.zeros(1, [('h', object)]); boxes['h'][0] = []\n"
        "class Tagged(np.ndarray): pass\ntagged = np.zeros(2).view(Tagged); tagged.n = 0",
        "row['a'] += 1; boxes['h'][0].append(1); tagged.n += 1",
        "repr([row, boxes, tagged.n])",
    ),
    "subclasses of native types": (
        "class Name(str): pass\nclass Dice(random.Random): pass\nclass Pair(tuple): pass\n"
        "things = [Name('a'), Dice(0), Pair()]\nfor thing in things: thing.log = []",
        "for thing in things: thing.log.append(things[1].random())",
        "[thing.log for thing in things]",
    ),
    "the shape of an array, the mode of a script": (
        "a = np.zeros(2); net = torch.jit.script(nn.Dropout())",
        "a.resize(len(a) + 1, refcheck=False); net.train(not net.training)",
        "[a.tolist(), net.training]",
    ),
    "what a script changes in its own attributes": (
        "open('counting.py', 'w').write('''import torch\nclass Counting(torch.nn.Module):\n"
        "    def __init__(self):\n        super().__init__()\n"
        "        self.n, self.log, self.a, self.b = 0, [1], torch.ones(1), torch.ones(1)\n"
        "    def forward(self):\n        self.n += 1; self.log.append(2); self.a = self.a + 1; self.b.add_(1)\n"
        "        return self.a''')\n"
        "from counting import Counting\ninner = torch.jit.script(nn.ModuleList([Counting()])); net = torch.jit.script(Counting())\n"
        "traced = torch.jit.trace(nn.Sequential(nn.BatchNorm1d(2)), torch.ones(2, 2), check_trace=False)",
        "net(); getattr(inner, '0')(); net.n += 10; traced(torch.ones(2, 2))",
        "[[m.n, m.log, m.a.item(), m.b.item()] for m in (net, getattr(inner, '0'))] + [b.tolist() for b in traced.buffers()]",
    ),
    "ufunc.at on a large array": ("big = np.zeros(3_000_000)", "np.add.at(big, [0], 1)", "big[0]"),
    **{
        f"pandas: {change}": (
            "import pandas as pd\ndf = pd.DataFrame({'a': np.zeros(3), 'b': np.ones(3), 's': list('xyz')})\n"
            "column, copy = df['b'], df.copy(deep=False)",
            change,
            "[repr([df, column, copy]), df.iloc.__setitem__((0, 1), df.iloc[1, 1] * 2), repr([df, column, copy])]",
        )
        for change in (
            "df['a'] += 1; column += 1",
            "df[f'new{df.shape[1]}'] = df.a + 1; df.loc[len(df)] = df.iloc[0]",
            "df.loc[0, 'b'] += 1; df.at[1, 's'] += '!'; df.iloc[:, 0] += 2",
            "df.drop(df.index[-1], inplace=True); df.index += 1; df.columns += '_'",
            "df.pop(df.columns[0]); df.index.name = f'{df.index.name}!'; df *= 2",
        )
    },
    "a library's options": (
        "import pandas as pd, matplotlib as mpl; pd.reset_option('display.max_rows'); mpl.rcdefaults()",
        "pd.set_option('display.max_rows', pd.get_option('display.max_rows') + 1); mpl.rc('font', size=mpl.rcParams['font.size'] + 1)",
        "[pd.get_option('display.max_rows'), mpl.rcParams['font.size']]",
    ),
    "switches of torch and Python": (
        "import decimal; decimal.getcontext().prec = 9; sys.setrecursionlimit(3000); torch.backends.cuda.enable_flash_sdp(True)",
        "decimal.getcontext().prec += 1; sys.setrecursionlimit(sys.getrecursionlimit() + 1)\n"
        "torch.backends.cuda.enable_flash_sdp(not torch.backends.cuda.flash_sdp_enabled())",
        "[decimal.getcontext().prec, sys.getrecursionlimit(), torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.enable_flash_sdp(True)]",
    ),
    "locks, exceptions and loggers": (
        "import logging, threading\nlocks = [threading.Lock(), threading.Lock()]; problem = KeyError(); problem.n = 0\n"
        "log = logging.getLogger('mine'); log.setLevel(1); log.n = 0",
        "locks[problem.n].acquire(); problem.n += 1; log.n += 1; log.setLevel(log.level + 1)",
        "[[lock.locked() for lock in locks], problem.n, log.n, log.level]",
    ),
    "logging that is configured again": (
        "import logging",
        "logging.basicConfig(filename='train.log', filemode='w', force=True); logging.warning('one')",
        "[logging.warning('two'), open('train.log').read(), logging.basicConfig(handlers=[], force=True)]",
    ),
    "tasks and timers": (
        "import asyncio\nran = []\nasync def upload(): ran.append('task')",
        "task = asyncio.create_task(upload()); asyncio.get_event_loop().call_later(0, ran.append, 'timer')",
        "sorted(ran)",
    ),
    "finalisers": (
        "import weakref\nfreed = []; t = torch.zeros(1)\nclass Scratch:\n    def __init__(self): self.me = self; open('cache', 'w').close(); weakref.finalize(self, freed.append, 1)\n"
        "    def __del__(self): freed.append(2); t.add_(1); os.remove('cache')\n"
        "def batches():\n    try: yield\n    finally: freed.append(3)",
        "scratch = Scratch(); source = batches(); next(source)",
        "[gc.collect() and 0, freed, t.item(), os.listdir(), delattr(Scratch, '__del__')]",
    ),
    "a pool of threads": (
        "from concurrent.futures import ThreadPoolExecutor\nseen = []",
        "with ThreadPoolExecutor(2) as pool: list(pool.map(seen.append, [1, 1]))",
        "seen",
    ),
    "long lists and dicts": (
        "rows = [{'t': torch.zeros(1), 'n': [0]} for _ in range(3000)]; table = {i: [0] for i in range(3000)}; pair = ([[0] for _ in range(3000)],)",
        "rows[5]['t'] += 1; rows[-1]['n'][0] += 1; rows.append(rows.pop(0)); rows[10:12][1]['n'].append(1); pair[0][1][0] += 1\n"
        "table[3][0] += 1; dict(table)[4][0] += 1; table.get(5)[0] += 1; table[len(table)] = [0]\nfor row in rows: row['n'][0] += 1",
        "repr([rows[:12], rows[-3:], list(table.values())[:6], len(table), pair[0][:2], type(rows) is list])",
    ),
    "a compiled model": (
        "net = nn.BatchNorm1d(2); fast = torch.compile(net, backend='aot_eager')",
        "fast(torch.randn(4, 2)).sum().backward()",
        "repr([net.running_mean, net.weight.grad])",
    ),
    "history": ("5", "6", "[len(In), len(Out), _]"),
}


@pytest.mark.parametrize("name", STATE)
@pytest.mark.sampled(2)
def test_state_is_as_without_the_extension(bare, tmp_path, name):
    from .conftest import RESET

    setup, change, look = STATE[name]
    seen = []
    for loading in ("pass", "%load_ext ipy_autograd"):
        bare.ok(RESET.format(folder=str(tmp_path)), silent=True)
        bare.ok(f"{loading}\nimport numpy as np\nfrom torch import nn")
        bare.ok(setup)
        reply = bare.run(in_step(change))
        assert "inplace operation" in reply.traceback
        seen.append(bare.value(look))
    assert seen[0] == seen[1]
    report = bare.report()
    assert report["replay"]["status"] == "reproduced", report["replay"]
    assert line_of(report["findings"][0]["culprit"]) == "y += 1"


def test_state_is_restored_when_our_code_crashes_in_the_replay(kernel):
    kernel.ok("""
        from unittest import mock
        import ipy_autograd.replay.transaction
        t, items = torch.zeros(2), []
        broken = mock.patch("ipy_autograd.replay.transaction.RunContext", side_effect=KeyError("in the replay"))
        lenient = mock.patch.dict(os.environ, IPY_AUTOGRAD_STRICT="")
        broken.start(), lenient.start()
        """)
    reply = kernel.run(in_step("t += 1; items.append(1)"))
    kernel.ok("broken.stop(), lenient.stop()")
    assert "hit a bug of its own" in reply.printed and reply.panels
    assert kernel.value("[t.tolist(), items, torch._C._len_torch_function_stack()]") == [
        [1, 1],
        [1],
        0,
    ]


@pytest.mark.parametrize("check", ["", "%%autograd_check\n"])
def test_del_frees_at_once(kernel, check):
    kernel.ok(
        "import weakref\nbig = nn.Linear(9, 9); data = torch.ones(9); refs = [weakref.ref(big.weight), weakref.ref(data)]"
    )
    kernel.ok("gc.disable()")
    try:
        kernel.fail(check + "big(data).sum().backward()" + BUG)
        kernel.ok(
            check
            + "big(data).sum().backward()\ndel big, data\nassert [r() for r in refs] == [None, None]"
        )
    finally:
        kernel.ok("gc.enable()")


def test_a_callback_of_the_collector_does_not_stop_a_replay(kernel):
    kernel.ok("import ctypes\ngc.callbacks.append(lambda *_: ctypes.CDLL(None).getpid())")
    reply = kernel.fail(in_step("gc.collect()"))
    assert kernel.value("gc.callbacks.pop().__name__") == "<lambda>"
    assert reply.replay["status"] == "reproduced"


def test_older_garbage_is_not_finalised_under_the_guards(kernel, tmp_path):
    kernel.ok("""
        gc.unfreeze(); gc.disable()
        class Log:
            def __del__(self):
                open("flushed", "w").close()
        log = Log(); log.cycle = log
        del log
        """)
    try:
        assert kernel.fail(BUG).replay["status"] == "reproduced"
    finally:
        kernel.ok("gc.enable(); gc.collect()")
    assert (tmp_path / "flushed").exists() and kernel.value("gc.get_freeze_count()") == 0


def test_the_failed_graph_is_not_kept(kernel):
    kernel.ok("import weakref")
    kernel.fail(
        "x = torch.ones(3, requires_grad=True); ref = weakref.ref(x.untyped_storage())\ny = x.exp()\ny += 1\ny.sum().backward()"
    )
    kernel.run("1 / 0")  # IPython itself keeps the last error
    kernel.ok("del x, y; gc.collect()")
    assert kernel.value("ref() is None")


@pytest.fixture
def no_fragmentation(monkeypatch):
    """glibc then returns each large block to the system, so the resident size shows only leaks."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")


def test_memory_is_flat_over_60_failures(no_fragmentation, fresh):
    fresh.ok("%load_ext ipy_autograd\nimport gc, psutil, torch")
    fresh.ok("%config AutogradCheck.try_fixes = False\n%xmode Minimal")
    cell = "y = torch.ones(500_000, requires_grad=True).exp()\ny += 1\ny.sum().backward()"
    sizes = []
    for _ in range(2):  # equal rounds, since uncollected tracebacks raise the allocator's peak
        for _ in range(30):
            assert fresh.run(cell).panels
        sizes.append(fresh.value("[gc.collect(), psutil.Process().memory_info().rss][1]"))
    assert sizes[1] - sizes[0] < 15e6  # one failure's tensors alone are 4 MB


def test_a_flag_that_an_interrupted_compilation_left_on_does_not_lift_the_guard(kernel):
    kernel.ok("import torch.fx.traceback as fx\nw = torch.ones(1_000_000, requires_grad=True)")
    kernel.ok("w.sum().backward()\nfx.should_preserve_node_meta = True")
    try:
        assert kernel.fail(in_step("w.sum().backward()")).replay["status"] == "reproduced"
    finally:
        kernel.ok("fx.should_preserve_node_meta = False")
    assert kernel.value("w.grad.max().item()") == 2
