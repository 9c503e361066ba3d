"""The device "sim", which `simulated.cpp` adds to torch. It stays until the process ends."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import subprocess
import tempfile
import types
import warnings
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")


def build():
    """The compiled library, which is kept for the next process."""
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()
    library = Path(tempfile.gettempdir(), f"ipy_autograd-device-{key[:16]}.so")
    if not library.exists():
        part = f"{library}.{os.getpid()}"
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", abi, f"-I{home}/include", f"-L{home}/lib"]
        subprocess.run(["c++", SOURCE, *flags, "-lc10", "-ltorch_cpu", "-o", part], check=True)
        os.replace(part, library)
    return library


@functools.cache
def install():
    """Call it before the first backward pass, which is when the engine counts its devices."""
    library = ctypes.CDLL(str(build()))
    device = types.SimpleNamespace(
        **{
            name: ctypes.c_int64.in_dll(library, name)
            for name in ("used", "peak", "capacity", "failures")
        },
        like_mps=ctypes.c_bool.in_dll(library, "like_mps"),
    )
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
        get_rng_state=lambda device=0: torch.get_rng_state(),
        set_rng_state=lambda state, device=0: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        device=lambda device: contextlib.nullcontext(),
        mem_get_info=lambda _: (device.capacity.value - device.used.value, device.capacity.value),
        memory_reserved=lambda _: device.used.value,
        memory_allocated=lambda _: device.used.value,
        synchronize=lambda device=None: library.synchronize() and None,
    )
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    return device


class _Engine:
    """Starts each pass from a hook on a tensor of the device, so that it runs on that thread."""

    def __init__(self, engine):
        self._engine = engine
        self._leaf, self._seed = (
            torch.ones((), device="sim").requires_grad_(),
            torch.ones((), device="sim"),
        )
        self._leaf.register_hook(id).remove()
        self._hooks = self._leaf._backward_hooks

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        run, results = functools.partial(self._engine.run_backward, *args, **kwargs), []
        if torch._C._current_graph_task_id() != -1 or torch._C._are_functorch_transforms_active():
            return run()
        # Only native callables: on a GPU, no Python frame lies under a node.
        self._hooks[0] = functools.partial(next, map(results.append, itertools.starmap(run, [()])))
        leaves = (self._leaf,)
        try:
            self._engine.run_backward(leaves, (self._seed,), True, False, leaves, True, False)
        finally:
            self._hooks.clear()
        return results.pop()

    run_backward.__code__ = run_backward.__code__.replace(co_filename="<string>")  # not the user's


@contextlib.contextmanager
def device_thread():
    """Backward runs on the device's thread, even for CPU tensors."""
    install()
    variable = torch.autograd.Variable
    engine, variable._execution_engine = (
        variable._execution_engine,
        _Engine(variable._execution_engine),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Error detected in torch::autograd::AccumulateGrad")
            yield
    finally:
        variable._execution_engine = engine
