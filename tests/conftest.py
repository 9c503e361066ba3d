import collections
import functools
import os

import pytest

from .frontend import Server, chromium, find_chromium
from .kernel import Kernel

pytest.register_assert_rewrite("tests.golden")
os.environ["IPY_AUTOGRAD_STRICT"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
NO_BROWSER = (
    "there is no Chromium. Install it with your package manager, as in `apt-get install chromium`, "
    "or with `.venv/bin/python -m playwright install chromium`."
)

WARM_UP = "import torch, torch._dynamo"
MAX_BLOCKS = 2_000_000
"""Each replay scans the heap, so a kernel that has grown past this many objects is restarted."""
RESET = """
get_ipython().run_line_magic("unload_ext", "ipy_autograd")
with __import__("unittest.mock").mock.patch("gc.collect"): get_ipython().reset(new_session=True)
import gc, os, random, sys, numpy, torch
sys.last_value = sys.last_traceback = sys.last_exc = None
# In torch 2.10, a checkpoint that has failed leaves its hooks on until its frames are collected.
if getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", bool)(False):
    gc.collect()
torch.set_grad_enabled(True)
if torch.distributed.is_initialized(): torch.distributed.destroy_process_group()
if 'torch._dynamo' in sys.modules: torch._dynamo.reset()
torch.autograd.set_detect_anomaly(False)
torch.distributions.Distribution.set_default_validate_args(True)  # compiling turns it off
torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
get_ipython().config.pop("AutogradCheck", None)
get_ipython().run_line_magic("xmode", "Context")
os.chdir({folder!r})
"""


def pytest_addoption(parser):
    parser.addoption("--all-samples", action="store_true", help="leave out no sample")


def pytest_terminal_summary(terminalreporter):
    skipped = [
        r for r in terminalreporter.stats.get("skipped", ()) if NO_BROWSER in str(r.longrepr)
    ]
    if skipped:
        files = ", ".join(sorted({report.nodeid.partition("::")[0] for report in skipped}))
        terminalreporter.write_line(f"Skipped {len(skipped)} tests in {files}: {NO_BROWSER}")


@functools.cache
def rotation():
    """Each commit starts its samples elsewhere, so that every one runs sooner or later."""
    return int(os.popen("git rev-parse HEAD").read() or "0", 16)


@pytest.fixture
def is_sampled(request):
    keeps_all = request.config.getoption("--all-samples")
    return lambda index, every: keeps_all or (index + rotation()) % every == 0


def without_surplus_samples(items):
    """Of the parameters of a test that is marked `sampled(n)`, keep every nth."""
    counts = collections.Counter()
    for item in items:
        marker = item.get_closest_marker("sampled")
        if marker is None or (counts[item.function] + rotation()) % marker.args[0] == 0:
            yield item
        counts[item.function] += 1


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--all-samples") or config.getoption("keyword")):
        items[:] = without_surplus_samples(items)
    lacks_browser = any("browser" in item.fixturenames for item in items) and not find_chromium()
    for item in items:
        if lacks_browser and "browser" in item.fixturenames and not os.environ.get("CI"):
            item.add_marker(pytest.mark.skip(reason=NO_BROWSER))
        is_slow = {"shared_kernel", "fresh", "tmp_path"} & set(item.fixturenames)
        if not is_slow and not {"browser", "frameworks", "packaging"} & set(item.keywords):
            item.add_marker("quick")
    # The browser's tests run in one worker, so they start first. Each library that a process has
    # imported slows all its later replays, so the tests that import large ones come last.
    items.sort(key=lambda item: ("browser" not in item.keywords, "frameworks" in item.keywords))


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.ok(WARM_UP)
    yield kernel
    kernel.close()


@pytest.fixture
def bare(shared_kernel, tmp_path, request):
    """A kernel without the extension, emptied, in the test's own folder."""
    is_bloated = shared_kernel.value("__import__('sys').getallocatedblocks()") > MAX_BLOCKS
    if is_bloated and "frameworks" not in request.keywords:
        shared_kernel.restart()
        shared_kernel.ok(WARM_UP)
    shared_kernel.ok(RESET.format(folder=str(tmp_path)), silent=True)
    return shared_kernel


@pytest.fixture
def kernel(bare):
    bare.ok("%load_ext ipy_autograd\nimport numpy as np\nimport torch\nfrom torch import nn")
    return bare


@pytest.fixture
def fresh(tmp_path):
    """A kernel of the test's own, in which nothing has been imported."""
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running
