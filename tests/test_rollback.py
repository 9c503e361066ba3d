"""No guarantee weakens with the size of an object, or with the route to it. Seeded."""

import random

import pytest

from . import sweep
from .notebooks import in_step

START = (
    "import collections, functools, heapq, types, numpy as np, scipy.linalg, scipy.sparse, torch"
)
# How to make a value of some size, the routes by which to write to it, and how to look at it.
VALUES = [
    ("[[float(i), {'seen': 0}] for i in range(SIZE)]", ["IT[-1][1]['seen'] += 1", "heapq.heappush(IT, [-1.0 - len(IT), {}])", "IT.pop()", "list.append(IT, [0, {}])", "for row in IT: row[0] += 1"], "repr(IT)"),
    ("{i: [i] for i in range(SIZE)}", ["IT[len(IT) - 1].append(1)", "dict.update(IT, {len(IT): []})", "next(reversed(IT.values())).append(2)"], "repr(IT)"),
    ("collections.deque((torch.zeros(2) for _ in range(min(SIZE, 3000))), maxlen=5000)", ["IT[-1].add_(1)", "IT.append(torch.ones(2))", "IT.rotate(1); IT[0].numpy()[0] += 1"], "[t.tolist() for t in IT]"),
    ("set(range(SIZE))", ["IT.add(len(IT))", "set.pop(IT)"], "sorted(IT)"),
    ("bytearray(SIZE)", ["IT[0] += 1", "np.frombuffer(IT, 'u1')[-1] += 1"], "bytes(IT)"),
    ("np.ones(SIZE * 400)", ["IT.setflags(write=True); IT[-1] += 1", "np.add.at(IT, [0], 1)", "torch.from_numpy(IT).mul_(2)", "scipy.linalg.blas.dscal(2.0, IT)", "memoryview(IT)[0] += 1"], "IT.sum()"),
    ("torch.ones(SIZE * 400)", ["IT.data[-1] += 1", "IT.numpy()[0] += 1", "np.from_dlpack(IT).view().setflags(write=True); torch.from_dlpack(IT).add_(1)", "IT.untyped_storage()[3] -= 1", "torch.func.vmap(lambda t: t.add_(1))(IT)", "torch.add(IT, 1, out=IT)"], "IT.double().sum().item()"),
    ("torch.sparse_coo_tensor([range(SIZE)], torch.ones(SIZE)).coalesce()", ["IT.values().mul_(2)", "IT._values()[0] += 1", "IT.mul_(2)"], "IT.to_dense().sum().item()"),
    ("scipy.sparse.identity(SIZE, format='csr')", ["IT.data *= 2", "IT[0, 0] += 1"], "IT.sum()"),
]  # fmt: skip
# How to keep the value `made`, and the code that reaches it again.
HOLDERS = [
    ("box = made", "box"),
    ("box = [0, (made,)]", "box[1][0]"),
    ("box = types.SimpleNamespace(a={'k': made})", "box.a['k']"),
    ("class Box:\n    shared = made", "Box.shared"),
    ("class Slots:\n    __slots__ = ['a']\nbox = Slots(); box.a = made", "box.a"),
    ("box = (lambda kept: lambda: kept)(made)", "box()"),
    ("def box(kept=made): return kept", "box()"),
    ("@functools.lru_cache(None)\ndef load(key): return pending.pop()\npending = [made]; box = functools.partial(load, 'a'); box()", "box()"),
    ("box = torch.nn.Identity(); box.cache = {'a': made}", "box.cache['a']"),
    ("box = [None] * 9000 + [made]; alias = {'b': made}", "box[-1]"),
    ("box = {'a': made}.get", "box('a')"),
]  # fmt: skip
SIZES = (2, 60, 300, 2100, 3100, 12_000)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(2)
def test_a_session_is_the_same_with_and_without_the_extension(seed):
    pytest.importorskip("scipy")
    draw = random.Random(seed)
    make, writes, look = VALUES[seed % len(VALUES)]
    keep, reach = draw.choice(HOLDERS)
    write, make = (
        writes[seed // len(VALUES) % len(writes)],
        make.replace("SIZE", str(draw.choice(SIZES))),
    )
    cells = [START, f"made = {make}\n{keep}\ndel made", in_step(write.replace("IT", reach))]

    def state(shell):
        return eval(look.replace("IT", reach), shell.user_ns)

    plain = sweep.play(cells, look=state)
    extended = sweep.play(cells, {"try_fixes": seed % 4 == 0}, look=state)
    assert plain.error == extended.error == (3, "RuntimeError"), plain.printed
    assert extended.seen == plain.seen, cells
    assert (
        extended.report["findings"][0]["culprit"]
        or extended.report["replay"]["status"] != "reproduced"
    )


def test_a_hook_is_not_added_to_an_older_node():
    cells = [
        "import torch\nw = torch.ones(1, requires_grad=True); node = (w * 1).grad_fn.next_functions[0][0]",
        in_step("node.register_prehook(lambda g: (g[0] / 2,))"),
    ]
    run = sweep.play(
        cells, {}, look=lambda shell: eval("(w.sum().backward(), w.grad.item())", shell.user_ns)
    )
    assert run.seen[1] == 0.5
