"""Generated notebooks from real libraries, run with and without the extension. Seeded."""

import os
import random

import pytest

from .conftest import RESET
from .test_replay_guard import files_in

pytestmark = pytest.mark.frameworks

# A set-up, its effects, and how to look at them. `n` counts the runs, so a second one shows.
LIBRARIES = [
    (
        "from tokenizers import Tokenizer, models, normalizers\n"
        "tok = Tokenizer(models.WordLevel({'a': 0}, unk_token='a')); tok.normalizer = normalizers.BertNormalizer()",
        ["tok.add_tokens([f't{n}'])", "tok.save(f'tok{n}.json')", "tok.model.save('.', f'm{n}')", "tok.enable_padding(length=n)", "tok.normalizer.lowercase = n == 1", "tok.encode('a')"],
        "tok.to_str()",
    ),
    (
        "import pandas as pd; pd.reset_option('display.precision'); df = pd.DataFrame({'a': [0.0]})",
        ["pd.set_option('display.precision', n)", "pd.options.display.precision += 1", "df.loc[len(df)] = n", "df.to_csv('log.csv', mode='a')", "df.attrs[n] = 1"],
        "[pd.options.display.precision, df.to_dict(), df.attrs]",
    ),
    (
        "import h5py; h5 = h5py.File('data.h5', 'w'); h5['d'] = [0]; column = h5['d']",
        ["h5['d'][0] += 1", "column[0] += 1", "h5.attrs[str(n)] = 1", "h5py.File(f'{n}.h5', 'w').close()"],
        "[h5['d'][0], list(h5.attrs), h5.close(), os.remove('data.h5')]",
    ),
    (
        "import sqlite3, shelve; db = sqlite3.connect('a.db'); db.execute('create table t (n)')",
        ["db.execute('insert into t values (1)'); db.commit()", "with sqlite3.connect('a.db', 0) as c: c.execute('select 1')", "with shelve.open('s') as s: s[str(n)] = 1"],
        # A shelf is compared by its entries, because gdbm writes uninitialised memory into its file.
        "[db.execute('select count(*) from t').fetchone(), db.close(), sorted(shelf := shelve.open('s')), shelf.close(), [os.remove(name) for name in os.listdir() if name.partition('.')[0] == 's']]",
    ),
    (
        "import logging; logging.basicConfig(filename='old.log', force=True); logging.disable(0)",
        ["logging.basicConfig(filename='new.log', filemode='w', force=True)", "logging.warning(n)", "logging.disable(n * 20)", "logging.shutdown()", "logging.root.handlers[0].setFormatter(logging.Formatter(f'{n} %(message)s'))"],
        "[logging.warning('end'), logging.disable(0), logging.basicConfig(handlers=[], force=True)]",
    ),
    (
        "import queue, threading; lock, gate, jobs, flag = threading.RLock(), threading.Semaphore(9), queue.Queue(), threading.Event()",
        ["lock.acquire()", "gate.acquire()", "jobs.put(n)", "flag.clear() if flag.is_set() else flag.set()", "t = threading.Timer(0, jobs.put, [n]); t.start(); t.join()"],
        "[repr(lock).partition('count')[2][:2], gate._value, jobs.qsize(), flag.is_set()]",
    ),
    (
        "import asyncio; loop = asyncio.get_event_loop(); ran = []\nasync def later(): ran.append(1)",
        ["asyncio.ensure_future(later())", "loop.call_soon(ran.append, 2)", "get_ipython().kernel.io_loop.add_callback(ran.append, 3)"],
        "sorted(ran)",
    ),
    (
        "import matplotlib as mpl, matplotlib.figure; mpl.rcdefaults(); figure = mpl.figure.Figure((1, 1)); axes = figure.subplots()",
        ["axes.plot([n])", "figure.savefig(f'{n}.png')", "mpl.rcParams['lines.linewidth'] += 1", "axes.set_title(n)"],
        "[len(axes.lines), axes.get_title(), mpl.rcParams['lines.linewidth']]",
    ),
    (
        "import sklearn, scipy.io, scipy.sparse\nfrom sklearn import linear_model, preprocessing\n"
        "sklearn.set_config(working_memory=1); scaler, line, grid = preprocessing.StandardScaler(), linear_model.SGDRegressor(), scipy.sparse.csr_matrix([[1.0]])",
        ["scaler.partial_fit([[n]])", "line.partial_fit([[n]], [1])", "grid *= 2", "scipy.io.mmwrite(f'{n}.mtx', grid)", "sklearn.set_config(working_memory=n + 1)"],
        "[vars(scaler), vars(line).get('coef_'), grid.data, sklearn.get_config()['working_memory']]",
    ),
    (
        "import transformers, safetensors.torch; transformers.logging.set_verbosity(30); config = transformers.GPT2Config()",
        ["transformers.logging.set_verbosity(30 + n)", "config.n_head += 1; config.save_pretrained('config')", "safetensors.torch.save_file({'n': torch.tensor(n)}, 'n.safetensors')", "transformers.set_seed(n)"],
        "[transformers.logging.get_verbosity(), config.n_head]",
    ),
    (
        "import hashlib, mmap, shutil, zipfile\nopen('raw', 'wb').write(bytes(9)); raw = open('raw', 'r+b'); mapped = mmap.mmap(raw.fileno(), 0); digest = hashlib.md5(); fd = os.open('fd', os.O_CREAT | os.O_WRONLY)",
        ["mapped[0] += 1", "digest.update(b'a')", "os.write(fd, b'a')", "os.pwrite(fd, b'b', n)", "shutil.copy2('raw', f'copy{n}')", "raw.raw.write(b'c')", "os.mkdir(f'd{n}')"],
        "[digest.hexdigest(), os.close(fd), mapped.close(), raw.close()]",
    ),
]  # fmt: skip
START = "import numpy as np\nfrom torch import nn\nnet = nn.Linear(2, 2); opt = torch.optim.Adam(net.parameters()); n = 0"
BUGS = [
    "h = net(torch.ones(2)).sigmoid()\nh += 1\nh.sum().backward()\nopt.step()",
    "net(torch.ones(2)).sum().backward()\nnet.bias -= net.bias.grad",
    "a, b = net(torch.ones(2)).chunk(2)\na += 1\n(a * b).backward()",
    "loss = net(torch.ones(2)).exp().sum()\nloss.backward()\nloss.backward()",
    "loss = net(torch.ones(2)).sum().detach()\nloss.backward()",
]
FRAMES = ["{}", "for step in range(2):\n{}", "try:\n{}\nfinally:\n    n += 10"]
SEEDS = int(os.environ.get("TWIN_SEEDS", 8))


def notebook(seed):
    draw = random.Random(seed)
    chosen = [LIBRARIES[seed % len(LIBRARIES)]]
    chosen += [other for other in draw.sample(LIBRARIES, 1) if other not in chosen]
    effects = [effect for _, some, _ in chosen for effect in some]
    before, after = (draw.sample(effects, draw.randint(least, 2)) for least in (0, 1))
    body, frame = "\n".join(["n += 1", *before, draw.choice(BUGS), *after]), draw.choice(FRAMES)
    failing = frame.format(body if frame == "{}" else "    " + body.replace("\n", "\n    "))
    looks = ", ".join(look for *_, look in chosen)
    look = f"repr([n, {looks}, net.state_dict(), net.bias.grad, opt.state_dict(), torch.rand(1), random.random()])"
    return [START, *(setup for setup, *_ in chosen), "random.seed(0)"], failing, look


@pytest.mark.parametrize("seed", range(SEEDS))
def test_twin_runs_end_the_same(bare, tmp_path, seed):
    setups, failing, look = notebook(seed)
    seen = []
    for loading in ("pass", "%load_ext ipy_autograd"):
        (folder := tmp_path / str(len(seen))).mkdir()
        bare.ok(RESET.format(folder=str(folder)), silent=True)
        for cell in (loading, *setups):
            bare.ok(cell)
        reply = bare.run(failing)
        assert reply.content["ename"] == "RuntimeError", reply.traceback
        bare.ok("pass")
        state = bare.value(look)
        seen.append([state, {p.relative_to(folder): v for p, v in files_in(folder).items()}])
    assert reply.panels and seen[0] == seen[1], failing
