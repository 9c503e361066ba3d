"""Saving a fix's edit in a file: `edit_file`, `%autograd_fix --write` and `--fix`."""

import subprocess
import sys

import pytest

from ipy_autograd import edit_file

TEXT = "# café\ndef squash(x):\n    y = x.tanh()\n    y *= 2\n    return y\n"
FIXED = TEXT.replace("y *= 2", "y = y * 2")
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "crlf with a bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "latin-1 without a last line end": lambda text: ("# coding: latin-1\n" + text[:-1]).encode(
        "latin-1"
    ),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
}


@pytest.fixture
def failed(kernel, tmp_path, request):
    (path := tmp_path / "squashing.py").write_bytes(
        SAVED_AS[getattr(request, "param", "plain")](TEXT)
    )
    kernel.ok(
        f"sys.modules.pop('squashing', 0); sys.path.insert(0, {str(tmp_path)!r})\nimport squashing\ndel sys.path[0]"
    )
    kernel.fail("squashing.squash(torch.ones(2, requires_grad=True)).sum().backward()")
    return path


@pytest.mark.parametrize("option", ["--write", ""])
@pytest.mark.parametrize("failed", SAVED_AS, indirect=True)
@pytest.mark.sampled(3)
def test_following_a_fix_saves_the_file_as_it_was_saved(kernel, failed, option, request):
    before, encode = failed.read_bytes(), SAVED_AS[request.node.callspec.params["failed"]]
    cell = kernel.ok(f"%autograd_fix 1 {option}").payload[0]["text"]
    assert (failed.read_bytes() == before) == (not option)
    for _ in range(2):
        kernel.ok(cell)
        assert failed.read_bytes() == encode(FIXED)


def test_a_file_that_has_changed_is_not_written(kernel, failed):
    failed.write_text(changed := TEXT + "# a note\n")
    assert "has changed since" in kernel.run("%autograd_fix --write").printed
    assert failed.read_text() == changed


@pytest.mark.parametrize(("old", "said"), [("c\n", "0 times"), ("a\n", "2 times")])
def test_lines_that_are_not_there_once_are_refused(tmp_path, old, said):
    (path := tmp_path / "a.py").write_text("a\nb\na\n")
    with pytest.raises(ValueError, match=said):
        edit_file(path, old, "d\n")
    with pytest.raises(ValueError, match="cannot read"):
        edit_file(tmp_path / "none.py", old, "d\n")
    assert path.read_text() == "a\nb\na\n"


SCRIPT = """import torch
net = torch.nn.RNNCell(3, 3); opt = torch.optim.SGD(net.parameters(), 0.1)
h = torch.zeros(2, 3)
print("started")
for step in range(5):
    h = net(torch.randn(2, 3), h)
    opt.zero_grad()
    h.sum().backward()
    opt.step()
"""


def test_the_command_line_prints_a_patch(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    line = [sys.executable, "-m", "ipy_autograd"]
    done = subprocess.run([*line, "--fix", "train.py"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1 and done.stderr.count(b"started\n") == 1
    subprocess.run(["git", "apply"], input=done.stdout, cwd=tmp_path, check=True)
    assert (tmp_path / "train.py").read_text() == SCRIPT + "    h = h.detach()\n"
