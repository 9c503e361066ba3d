"""Generates training cells that fail late, for the property that following a fix repeats nothing."""

import random
import textwrap
from dataclasses import dataclass

SETUP = """import itertools, os, shutil, torch, torch.nn.functional as F
from torch import nn
from tqdm import tqdm, trange
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
opt = torch.optim.Adam(net.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.StepLR(opt, 3, 0.9)
X = torch.randn(48, 4); Y = X[:, :2].clone()
pairs = list(zip(X.split(4), Y.split(4)))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 4)
def batches():
    yield from pairs
events, updates = [], []
"""
EFFECTS = (
    "shutil.rmtree('saved', ignore_errors=True); events.append('emptied')",
    "X *= 0.5",
    "for group in opt.param_groups:\n    group['lr'] *= 0.5",
    "open('log', 'w').close(); events.append('opened')",
    "nn.init.zeros_(net[2].bias)",
)
ROW = "x, y = X[i * 4 : i * 4 + 4], Y[i * 4 : i * 4 + 4]"
LOOPS = {
    "range": ("for i in range(12):", ROW),
    "stride": ("for at in range(0, len(X), 4):", "x, y = X[at : at + 4], Y[at : at + 4]"),
    "down": ("for i in range(11, -1, -1):", ROW),
    "bar": ("for i in tqdm(range(12), desc='train'):", ROW),
    "trange": ("for i in (bar := trange(1, 12)):", ROW),
    "enumerate": ("for i, (x, y) in enumerate(loader, 1):", ""),
    "enumerated bar": ("for i, (x, y) in enumerate(tqdm(loader)):", ""),
    "named bar": ("bar = tqdm(enumerate(loader), total=12)\nfor i, (x, y) in bar:", ""),
    "counting bar": ("bar = tqdm(loader)\nfor x, y in bar:", ""),
    "generator": ("for i, (x, y) in enumerate(batches()):", ""),
    "iterator": ("source = iter(pairs)\nfor x, y in source:", ""),
    "list": ("for x, y in pairs:", ""),
    "zip": ("for i, (x, y) in zip(range(9), loader):", ""),
    "while": ("i = -1\nwhile i < 11:", "i += 1; " + ROW),
    "count": ("for i in itertools.count():", "if i == 12:\n    break\n" + ROW),
    "loader": ("for x, y in loader:", ""),
}
LOSES_ITS_PLACE = {"loader"}
FAULTS = {
    "saved": ("h = net(x).sigmoid()\nif len(updates) >= {at}:\n    h *= 2", "h = h * 2"),
    "view": (
        "a, b = net(x).chunk(2, 1)\nif len(updates) >= {at}:\n    a *= 2\nh = torch.cat([a, b], 1)",
        "a = a * 2",
    ),
}


@dataclass
class Program:
    cells: list
    repaired: list
    is_exact: bool
    """The loop's place is known, so the run must end as the clean one does."""


def _block(header, *lines):
    return header + "\n" + textwrap.indent("\n".join(filter(None, lines)), "    ")


def generate(seed):
    draw = random.Random(seed)
    shape = draw.choice(sorted(LOOPS))
    header, batch = LOOPS[shape]
    epochs = draw.choice((1, 2))
    forward, repair = FAULTS[draw.choice(sorted(FAULTS))]
    forward = forward.format(at=draw.randrange(8 * epochs))
    definitions = []
    if draw.random() < 0.5:
        definitions.append(_block("def head(x):", forward, "return h"))
        forward = "h = head(x)"
    forward += "\nloss = F.mse_loss(h, y)"
    if draw.random() < 0.3:
        forward = _block("with torch.enable_grad():", forward)
    accumulates = draw.random() < 0.3
    update = "opt.step(); opt.zero_grad(); schedule.step()"
    step = [
        draw.choice(("", "x = x * 1.5", "events.append(('begun', len(updates)))")),
        forward,
        draw.choice(("", "events.append(('loss', len(updates), round(loss.item(), 4)))")),
        "loss.backward()",
        _block("if len(updates) % 3 == 2:", update) if accumulates else update,
        "updates.append(len(updates))",
    ]
    if draw.random() < 0.3:
        definitions.append(_block("def update(x, y):", *step, "return loss.item()"))
        step = ["last = update(x, y)"]
    step += [
        "os.makedirs('saved', exist_ok=True); open(f'saved/{len(updates)}', 'x').close()",
        draw.choice(
            ("", "if len(updates) % 2:\n    continue\nevents.append(('even', len(updates)))")
        ),
    ]
    loop = _block(header, batch, *step)
    if draw.random() < 0.3:
        loop = _block("with open('log', 'a' if updates else 'w') as log:", _block(header, batch, "print(len(updates), file=log)", *step))  # fmt: skip
    if draw.random() < 0.4:
        definitions.append(_block("def one_epoch(epoch):", "events.append(('in', epoch))", loop, "return epoch"))  # fmt: skip
        loop = "events.append(('done', one_epoch(epoch)))"
    loop = _block(f"for epoch in range({epochs}):", "events.append(('epoch', epoch))", loop)
    cell = "\n".join([*draw.sample(EFFECTS, 2), loop, "events.append('end')"])
    together = draw.random() < 0.5
    cells = [SETUP, *(["\n".join([*definitions, cell])] if together else [*definitions, cell])]
    faulty = repair.replace(" = ", " *= ").replace(f"{repair[0]} * 2", "2")
    repaired = [text.replace(faulty, repair) for text in cells]
    return Program(cells, repaired, shape not in LOSES_ITS_PLACE)
