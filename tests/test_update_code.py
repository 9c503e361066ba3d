"""`update_code` swaps what was edited, leaves all else, and says what it cannot swap."""

import textwrap

import pytest

OLD = """
class Net(nn.Linear):
    def forward(self, x, scale=scale):
        return x * scale
    def predict(self, x):
        return "own"
    @property
    def size(self):
        return self._size
    @size.setter
    def size(self, value):
        self._size = value
"""


def again(text):
    return "@ipy_autograd.update_code\n" + text.lstrip("\n")


@pytest.fixture
def notebook(kernel):
    kernel.ok("import ipy_autograd\nscale = 2")
    return kernel


def test_older_classes_defaults_and_patches_stay(notebook):
    notebook.ok(OLD + "baseline = Net(1, 1)")
    notebook.ok(OLD + "model = Net(1, 1); bound = model.forward")
    notebook.ok("scale = 7\nNet.predict = lambda self, x: 'patched'")
    notebook.ok(again(OLD.replace("x * scale", "x * scale + 1").replace("= value", "= -value")))
    notebook.ok("model.size = 3")
    found = notebook.value(
        "model(1), bound(1), baseline(1), model.predict(0), model.size".join("[]")
    )
    assert found == [3, 3, 2, "patched", -3] and notebook.value("type(model) is Net")


def test_an_earlier_class_is_updated_when_it_is_named(notebook):
    notebook.ok(OLD + "model = Net(1, 1)")
    notebook.ok(OLD.replace("x * scale", "-x"))
    notebook.ok("ipy_autograd.update_code(Net, replacing=type(model))")
    assert notebook.value("model(1)") == -1


def test_a_model_of_an_earlier_run_of_the_cell_gets_the_fix(notebook):
    text = "class Net(nn.Linear):\n    def forward(self, x):\n        h = super().forward(x).exp()\n        h += 1\n        return h\n"
    notebook.ok(text)
    notebook.ok("model = Net(1, 1)")
    notebook.ok(text + "    def more(self): pass")
    assert (
        notebook.fail("model(torch.ones(1)).backward()").finding["fixes"][0]["grade"] != "untried"
    )
    notebook.ok(notebook.ok("%autograd_fix").payload[0]["text"])


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ("def f(x): return x", "def f(x, by=3): return x * by", 3),
        ("def f(x, by=2): return x * by", "def f(x, by=5): return x * by", 5),
        ("def f(x, *, by=scale): return x * by", "def f(x, *, by=scale): return -x * by", -2),
        ("@torch.no_grad()\ndef f(x): return 1", "@torch.no_grad()\ndef f(x): return 4", 4),
        ("@torch.no_grad()\ndef f(x): return 1", "def f(x): return torch.is_grad_enabled()", True),
    ],
)
def test_an_edited_header_takes_effect(notebook, old, new, wanted):
    notebook.ok(old)
    notebook.ok("scale = 7")
    notebook.ok(again(new))
    assert notebook.value("f(1)") == wanted


FILE = """from torch import nn
KIND = "relu"
if KIND == "tanh":
    def act(x):
        return "tanh"
else:
    def act(x):
        return "relu"
class Net(nn.Identity):
    def forward(self, x):
        return x
    def predict(self):
        return "own"
"""


@pytest.fixture
def edit(notebook, tmp_path):
    """Saves another text of an imported file as an editor would, and updates the module."""
    path = tmp_path / "edited_model.py"
    path.write_text(FILE)
    notebook.ok(f"sys.modules.pop('edited_model', None); sys.path.insert(0, {str(tmp_path)!r})")
    notebook.ok("import edited_model as m, linecache\nsys.path.pop(0); model = m.Net()")

    def save(text, is_known=True):
        notebook.ok("linecache.getlines(m.__file__)" if is_known else "linecache.checkcache()")
        path.write_text(text)
        return notebook.ok("ipy_autograd.update_code(m);").printed

    return save


def test_of_two_definitions_the_one_in_use_is_taken(notebook, edit):
    assert not edit("\n" * 3 + FILE.replace('return "relu"', 'return "leaky"'))
    assert notebook.value("m.act(0)") == "leaky"


def test_without_the_old_text_a_doubt_is_said(notebook, edit):
    assert "`act` keeps its code" in edit(FILE.replace('return "relu"', 'return "leaky"'), False)
    assert notebook.value("m.act(0)") == "relu"


@pytest.mark.parametrize("is_known", [True, False])
def test_super_parameters_helpers_and_imports_may_be_added(notebook, edit, is_known):
    notebook.ok("m.Net.predict = lambda self: 'patched'")
    body = "def forward(self, x, by=3):\n        return helper(super().forward(x)) * by"
    text = FILE.replace("def forward(self, x):\n        return x", body).replace("own", "new")
    edit(
        "import math\n" + text + textwrap.dedent("def helper(x):\n    return math.floor(x)\n"),
        is_known,
    )
    assert notebook.value("[model(1.5), model.predict()]") == [3, "patched"]


def test_a_change_outside_the_functions_is_said(notebook, edit):
    assert "need a new import" in edit(FILE.replace('KIND = "relu"', 'KIND = "gelu"'))
    assert notebook.value("m.KIND") == "relu"


def test_a_compiled_model_gets_the_new_code(notebook):
    head = "class Head(nn.Module):\n    def forward(self, x):\n        return x + 1\n"
    notebook.ok(
        head + "fast = torch.compile(nn.Sequential(Head()), backend='eager'); fast(torch.ones(1))"
    )
    notebook.ok(again(head.replace("+ 1", "+ 2")))
    assert notebook.value("fast(torch.ones(1)).item()") == 3
