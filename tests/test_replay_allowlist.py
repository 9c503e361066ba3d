"""A replay runs what is known to be safe, stops before all else, and never overstates its rollback."""

import pytest

from .kernel import line_of
from .notebooks import in_step
from .test_replay_guard import files_in
from .test_replay_state import BUG

frameworks = pytest.mark.frameworks
TOKENIZER = """
from tokenizers import Tokenizer, models, pre_tokenizers
tok = Tokenizer(models.WordLevel({"a": 0, "[UNK]": 1, "[PAD]": 2}, unk_token="[UNK]")); tok.pre_tokenizer = pre_tokenizers.Whitespace()
"""
ORDINARY = {
    "hugging face": (
        TOKENIZER + "import transformers as t\n"
        "fast = t.PreTrainedTokenizerFast(tokenizer_object=tok, pad_token='[PAD]')\n"
        "lm = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1))",
        "batch = fast(['a a', 'a'], padding=True, truncation=True, max_length=4, return_tensors='pt')\n"
        "lm(batch.input_ids, labels=batch.input_ids).loss.backward(); fast.batch_decode(lm.generate(batch.input_ids, max_new_tokens=1))\n"
        "lm.save_pretrained('saved'); t.AutoModelForCausalLM.from_pretrained('saved')",
    ),
    "lightning": (
        "import lightning as L\nclass Model(L.LightningModule):\n    def __init__(self): super().__init__(); self.net = nn.Linear(1, 1); self.save_hyperparameters()\n"
        "    def training_step(self, x): self.log('a', 1.0); return self.net(x).sum()\n    def configure_optimizers(self): return torch.optim.Adam(self.parameters())",
        "L.seed_everything(0); L.Trainer(max_epochs=1).fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1)))",
    ),
    "transformers' trainer": (
        "import transformers as t\nlm = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1))",
        "t.Trainer(lm, t.TrainingArguments('out', max_steps=1, report_to=['tensorboard']), train_dataset=[{'input_ids': [0, 1], 'labels': [0, 1]}]).train()",
    ),
    "torchvision": (
        "import torchvision as tv\nfrom PIL import Image\nimage = Image.new('RGB', (8, 8))",
        "T = tv.transforms; x = T.Compose([T.RandomResizedCrop(4), T.ColorJitter(0.1), T.ToTensor()])(image)\n"
        "tv.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5); tv.utils.save_image(x, 'x.png')",
    ),
    "PIL": (
        "from PIL import Image, ImageDraw, ImageFilter, ImageOps\nImage.new('RGB', (8, 8)).save('a.jpg')",
        "image = ImageOps.mirror(Image.open('a.jpg').rotate(9).filter(ImageFilter.BLUR)); ImageDraw.Draw(image).text((0, 0), 'a'); image.save('b.png'); np.array(image)",
    ),
    "pandas": (
        "import pandas as pd\ndf = pd.DataFrame({'k': list('aab'), 'v': [1.0, 2, 3], 't': pd.date_range('2020', periods=3)})",
        "df.groupby('k').v.agg(['mean', 'std']).merge(df, on='k').to_csv('a.csv'); display(pd.read_csv('a.csv').describe()); df.t.dt.day; df.k.str.upper(); df.query('v > 1'); df.to_json()",
    ),
    "scipy": (
        "from scipy import integrate, linalg, ndimage, optimize, signal, sparse, spatial, special, stats",
        "stats.spearmanr([1, 2, 3], [1, 3, 2]); stats.norm(0, 1).cdf(0); linalg.expm(np.eye(2)); sparse.eye(2).tocsr() @ np.ones(2); special.expit(0)\n"
        "optimize.minimize(lambda v: v @ v, [1.0]); signal.butter(2, 0.1); ndimage.zoom(np.eye(2), 2); spatial.KDTree(np.eye(2)).query([0, 0]); integrate.quad(abs, 0, 1)",
    ),
    "sklearn": (
        "from sklearn import metrics as m, model_selection, preprocessing",
        "a = [0, 1, 1, 0]; m.roc_auc_score(a, a); m.classification_report(a, a); m.confusion_matrix(a, a); m.r2_score(a, a); m.pairwise.cosine_similarity(np.eye(2))\n"
        "model_selection.train_test_split(a); preprocessing.StandardScaler().fit_transform(np.eye(2))",
    ),
    "matplotlib": (
        "import matplotlib.pyplot as plt",
        "fig, (a, b) = plt.subplots(2, layout='constrained'); fig.colorbar(a.imshow(np.eye(2))); b.contourf(np.eye(2)); b.set_title('$x^2$'); fig.savefig('a.pdf'); display(fig)",
    ),
    "tqdm": (
        "from tqdm.auto import tqdm",
        "for _ in (bar := tqdm(range(3))): bar.set_postfix(loss=1); tqdm.write('a')",
    ),
    "einops": (
        "import einops\nfrom einops.layers.torch import Rearrange",
        "einops.reduce(Rearrange('a b -> b a')(torch.ones(2, 3)), 'a b -> a', 'mean')",
    ),
    "the standard library": (
        "import argparse, copy, dataclasses, datetime, glob, gzip, hashlib, json, pathlib, pickle, platform, re, socket, time, uuid",
        "argparse.ArgumentParser().parse_args([]); copy.deepcopy(dataclasses.make_dataclass('A', ['a'])(1)); datetime.datetime.now().strftime('%Y')\n"
        "glob.glob('*'); gzip.compress(pickle.dumps(1)); hashlib.md5(b'').hexdigest(); json.dumps({}); list(pathlib.Path().rglob('*')); platform.python_version()\n"
        "re.sub('a+', '', 'a'); socket.gethostname(); time.time(); uuid.uuid4(); os.getpid(); os.cpu_count()",
    ),
}
NEEDS = {
    "hugging face": "transformers",
    "transformers' trainer": "transformers",
    "PIL": "PIL",
    "the standard library": "os",
}


@frameworks
@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.sampled(2)
def test_an_ordinary_notebook_replays_unasked(kernel, tmp_path, name):
    pytest.importorskip(NEEDS.get(name, name))
    setup, use = ORDINARY[name]
    kernel.ok("%config AutogradCheck.try_fixes = False\n%config AutogradCheck.time_budget = 60")
    kernel.ok(setup)
    reply = kernel.fail(in_step(use))
    assert line_of(reply.finding["culprit"]) == "y += 1", reply.text
    assert "as the error left them" in reply.text


UNKNOWN = {
    "a native method": (TOKENIZER, "tok.save(f'{n}.json')", "tokenizers.Tokenizer.save"),
    "one in a partial": (TOKENIZER + "import functools; save = functools.partial(tok.save, 'a')", "save()", "Tokenizer.save"),
    "one that grows": (TOKENIZER, "tok.add_tokens([str(n)])", "add_tokens"),
    "torch's own saver": ("", "with torch.profiler.profile() as p: pass\np.export_chrome_trace(f'{n}.json')", "_ProfilerResult.save"),
    "a scripted module": ("m = torch.jit.script(nn.ReLU())", "m.save(f'{n}.pt')", "ScriptModule.save"),
    "a package with Cython": ("import h5py", "h5py.File(f'{n}.h5', 'w').close()", "h5py."),
    "a Cython function": ("from h5py.h5f import create", "create(b'%d.h5' % n).close()", "h5py.h5f.create"),
    "ctypes": ("import ctypes", "ctypes.CDLL(None).mkdir(b'%d' % n, 0o777)", "ctypes."),
    "the os module": ("", "os.mkfifo(f'{n}')", "os.mkfifo"),
    "beneath an open file": ("f = open('a', 'w')", "f.buffer.write(b'a'); f.buffer.flush()", "BufferedWriter.write"),
    "a spawned child": ("import multiprocessing as mp; __spec__ = None", "p = mp.get_context('spawn').Process(target=os.mkdir, args=(str(n),)); p.start(); p.join()", "multiprocessing."),
    "in a finally block": (TOKENIZER, "try:\n    tok.add_tokens(['x'])\nfinally:\n    tok.save(f'{n}.json')", "add_tokens"),
    "after a bare except": (TOKENIZER, "try:\n    tok.add_tokens(['x'])\nexcept:\n    pass\ntok.save(f'{n}.json')", "add_tokens"),
    "in a backward hook": (TOKENIZER, "t = torch.ones(1, requires_grad=True); t.register_hook(lambda g: tok.save(f'{n}.json')); t.backward()", "Tokenizer.save"),
}  # fmt: skip


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_call_is_named_and_not_made(kernel, tmp_path, name):
    setup, use, named = UNKNOWN[name]
    for package in ("tokenizers", "h5py"):
        if package in setup:
            pytest.importorskip(package)
    kernel.ok(f"n = 0\n{setup}", silent=True)
    reply = kernel.fail(in_step(f"n += 1\n{use}"))
    assert reply.replay["status"] == "stopped" and named in reply.replay["reason"], reply.text
    assert "%autograd_replay" in reply.text
    assert not [path for path in tmp_path.iterdir() if path.name.startswith("2")]
    assert kernel.value("[n, sys.getprofile(), sys.gettrace()]") == [1, None, None]


@frameworks
def test_an_asked_replay_makes_the_call_and_says_so(kernel):
    kernel.ok(TOKENIZER, silent=True)
    kernel.fail(in_step("tok.add_tokens([str(tok.get_vocab_size())])"))
    reply = kernel.ok("%autograd_replay")
    assert line_of(kernel.report()["findings"][0]["culprit"]) == "y += 1"
    assert "It did call `tokenizers.Tokenizer.add_tokens`." in reply.text
    assert "as the error left them" not in reply.text and kernel.value("tok.get_vocab_size()") == 5


LEAF = "w = torch.ones(3, requires_grad=True); w.sum().backward()\nw -= w.grad\n"


@pytest.mark.parametrize(
    ("cell", "line", "named"),
    [
        (BUG + "\nprint(y.sum().item(), max(1, 2))\npd.set_option('display.max_rows', 1)", 6, "pandas."),
        (BUG + "\nopen('out', 'w').write('a')", 5, "open"),
        (BUG + "\nos.system('touch out')", 5, "os.system"),
        (LEAF + "pd.Series([1]).to_csv('out')", 3, "pandas."),
        ("for i in range(3):\n    pd.Series([1])" + BUG.replace("\n", "\n    "), 2, "pandas."),
        ("for i in range(3):\n    pd.Series([1])\n    " + LEAF.replace("\n", "\n    "), 2, "pandas."),
    ],
)  # fmt: skip
def test_a_trial_ends_at_the_first_other_call_past_the_error(kernel, tmp_path, cell, line, named):
    kernel.ok("import pandas as pd")
    reply = kernel.fail(cell)
    fix = reply.finding["fixes"][0]
    assert fix["grade"] != "untried" and named in fix["trial"], reply.text
    ended = int(fix["trial"].partition("ended at line ")[2].split()[0])
    assert fix["edits"][0]["source"].split("\n")[ended - 1] == cell.split("\n")[line - 1]
    assert files_in(tmp_path) == {} and kernel.value("pd.get_option('display.max_rows')") != 1


@pytest.mark.parametrize(
    ("change", "look"),
    [
        ("torch.set_flush_denormal(True)", "(torch.tensor(1e-40) * 1).item()"),
        ("torch.multiprocessing.set_sharing_strategy('file_system')", "torch.multiprocessing.get_sharing_strategy()"),
        ("torch.autograd.set_multithreading_enabled(False)", "torch._C._is_multithreading_enabled()"),
        ("torch.__future__.set_overwrite_module_params_on_conversion(True)", "torch.__future__.get_overwrite_module_params_on_conversion()"),
        ("torch.sparse.check_sparse_tensor_invariants.enable()", "torch.sparse.check_sparse_tensor_invariants.is_enabled()"),
        ("torch.set_autocast_cache_enabled(False)", "torch.is_autocast_cache_enabled()"),
        ("net.share_memory()", "net.weight.is_shared()"),
    ],
)  # fmt: skip
def test_a_switch_past_the_error_is_not_left_set(kernel, change, look):
    kernel.ok("net = nn.Linear(1, 1)", silent=True)
    before = kernel.value(look)
    assert kernel.fail(f"{BUG}\n{change}").finding["fixes"][0]["grade"] != "untried"
    assert kernel.value(look) == before


def test_another_error_further_on_does_not_cost_the_fix(kernel):
    fix = kernel.fail(BUG + "\nprint(undefined)").finding["fixes"][0]
    assert fix["grade"] == "same-result" and "raise NameError" in fix["note"]


def test_a_trial_runs_to_the_end_through_pure_code(kernel):
    kernel.ok("import collections, json, math, time")
    after = "\nprint(json.dumps(collections.Counter('ab')), math.e, time.time(), np.sort([1]))"
    fix = kernel.fail(BUG + after).finding["fixes"][0]
    assert fix["grade"] == "same-result" and "ended" not in fix["trial"]


def test_a_replay_that_does_not_fail_stops_where_the_cell_did(kernel):
    kernel.ok("n = 0; import zlib", silent=True)
    cell = "y = (torch.ones(3, requires_grad=True) * (n := n + 1)).exp()\nif n == 1: y += 1\ny.sum().backward()\ninput()"
    assert kernel.fail(cell).replay["reason"] == "it ran without an error"


def test_an_unsafe_cell_is_left_out_of_the_trials(kernel):
    kernel.ok("import subprocess\nsize = len(subprocess.check_output(['echo', 'ab']))")
    reply = kernel.fail(BUG.replace("3", "size"))
    assert reply.finding["fixes"][0]["grade"] == "same-result", reply.text


def test_weights_come_back_when_comparing_runs_out_of_memory(kernel):
    kernel.ok(
        "from unittest import mock\nw = torch.zeros(10_000_000); sizes = []\n"
        "def equal(a, b):\n    sizes.append(a.nbytes); raise torch.cuda.OutOfMemoryError()\n"
        "full = mock.patch('torch.equal', equal); full.start()",
        silent=True,
    )
    reply = kernel.fail(in_step("w += 1"))
    kernel.ok("full.stop()")
    assert kernel.value("[w.min().item(), w.max().item(), max(sizes)]") == [1, 1, 16 << 20]
    assert "as the error left them" in reply.text


@pytest.mark.parametrize("run", ["replay", "trial of a fix"])
def test_a_failed_undo_is_told_and_the_others_still_run(kernel, run):
    kernel.ok(
        f"""
        from unittest import mock
        import ipy_autograd.replay.snapshot.tensors as tensors
        w, items, array, restore = torch.zeros(70_000), [], np.zeros(1), tensors._restore_values
        def failing(storage, copy, hook=get_ipython().events.callbacks["post_run_cell"]):
            import ipy_autograd
            if len(copy) == 280_000 and ({run == "replay"} or ipy_autograd.last_report().findings[0].culprit):
                raise MemoryError
            restore(storage, copy)
        broken = mock.patch.object(tensors, "_restore_values", failing); broken.start()
        """,
        silent=True,
    )
    reply = kernel.fail(in_step("w += 1; items.append(1); array += 1"))
    kernel.ok("broken.stop()")
    assert f"After the {run}, the values of a [70000] tensor could not be put back" in reply.text
    assert "as the error left them" not in reply.text and not reply.replay["restored"]
    assert kernel.value("[items, array.tolist(), w._version, w[0].item()]") == [[1], [1], 1, 2]
