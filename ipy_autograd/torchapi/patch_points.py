"""Every attribute of torch that the package replaces while it records, replays or probes.

A point is an owner and the name of its attribute, which torch looks up at every use. Each is checked
when this module is imported. A patch that silently did nothing would give a wrong report, so on a
release that lacks one, nothing is recorded and the message names the attribute.
"""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

import torch
import torch.fx.traceback
import torch.utils.checkpoint
import torch.utils.hooks

from ..code.syntax import is_inplace_name
from ..patches import loaded

Point = tuple[Any, str]
_C: Any = torch._C


def _points(owner: object, names: str) -> list[Point]:
    for name in names.split():
        if not hasattr(owner, name):
            where = getattr(owner, "__name__", owner)
            raise ImportError(f"torch {torch.__version__} has no `{where}.{name}`")
    return [(owner, name) for name in names.split()]


# While recording

(ENGINE,) = _points(torch.autograd, "_engine_run_backward")
(FORMAT_STACK,) = _points(torch.fx.traceback, "format_stack")
"""Anomaly mode calls this for each new node."""
SET_ANOMALY, IS_ANOMALY, IS_ANOMALY_NAN = _points(
    torch, "set_anomaly_enabled is_anomaly_enabled is_anomaly_check_nan_enabled"
)
(MODE_RETURNS,) = _points(torch.overrides, "_push_mode")
"""With this, a function written in Python puts a mode back after the mode has handled it."""
(NEW_PARAMETER,) = _points(torch.nn.Parameter, "__new__")
ENTER_INFERENCE, EXIT_INFERENCE = _points(torch.inference_mode, "__enter__ __exit__")
NEW_OPTIMIZER, ZERO_GRAD = _points(torch.optim.Optimizer, "__init__ zero_grad")
(SET_MODE,) = _points(torch.nn.Module, "train")
(NEW_SCHEDULER,) = _points(torch.optim.lr_scheduler.LRScheduler, "__init__")
SCALE_LOSS, UPDATE_SCALE = _points(torch.amp.GradScaler, "scale update")
(NATIVE_APPLY,) = _points(torch.autograd.Function.__mro__[1], "apply")
(CUSTOM_BACKWARD,) = _points(torch.autograd.function.BackwardCFunction, "apply")
PUSH_SAVED_HOOKS, POP_SAVED_HOOKS = _points(
    _C._autograd, "_push_saved_tensors_default_hooks _pop_saved_tensors_default_hooks"
)
CHECKPOINT_FORWARD, CHECKPOINT_BACKWARD = _points(
    torch.utils.checkpoint.CheckpointFunction, "forward backward"
)
(DDP_FORWARD,) = _points(torch.nn.parallel.DistributedDataParallel, "forward")
CAPTURE_BEGIN, CAPTURE_END = _points(torch.cuda.CUDAGraph, "capture_begin capture_end")
(COMPILE,) = _points(torch, "compile")
FAST_PATHS = [
    *_points(torch.nn.TransformerEncoder, "__call__"),
    *_points(torch.nn.TransformerEncoderLayer, "__call__"),
    *_points(torch.nn.MultiheadAttention, "__call__"),
]
VALIDATIONS = _points(torch.distributions.Distribution, "__init__ _validate_sample")
SET_ITEM, DATA = _points(torch.Tensor, "__setitem__ data")


@functools.cache
def inplace_methods(operators: frozenset[str]) -> list[Point]:
    """The methods of a tensor that write its values. Light recording wraps only these."""
    names = (n for n in dir(torch.Tensor) if is_inplace_name(n) or n in operators)
    skipped = {"requires_grad_", "share_memory_", "detach_", "__setstate__"}
    return [(torch.Tensor, n) for n in names if n not in skipped and not re.match(r"_[a-z]", n)]


def optimizer_kernels() -> list[Point]:
    """The function of each built-in optimizer that updates the parameters, such as `adam`."""
    return [
        (sys.modules[name], name.rpartition(".")[2])
        for name in list(sys.modules)
        if name.startswith("torch.optim.") and has_kernel(name)
    ]


def has_kernel(module: str) -> bool:
    """Whether a module is that of a built-in optimizer with such a function."""
    package, _, name = module.rpartition(".")
    return package == "torch.optim" and callable(getattr(sys.modules[module], name, None))


def compiled_region_switch() -> Point | None:
    """What dynamo calls with its callback on entering compiled code, and without on leaving."""
    module = loaded("torch._dynamo.eval_frame")
    if module is None:
        return None
    name = "_maybe_set_eval_frame"
    return _points(module, name if hasattr(module, name) else "set_eval_frame")[0]


def frame_compilation() -> list[Point]:
    """Once dynamo is imported: what it asks whether to skip a frame, and what compiles one."""
    skips = _points(loaded("torch._dynamo.trace_rules"), "check")
    return skips + _points(loaded("torch._dynamo.convert_frame"), "_compile")


# In a replay. The call guard also wraps each method of `torch._C` that is not on its allowlist.

(FILE_WRITER,) = _points(_C, "PyTorchFileWriter")
(RETAIN_GRAD,) = _points(torch.Tensor, "retain_grad")
SCRIPT_CALLS = [*_points(_C.ScriptFunction, "__call__"), *_points(_C.ScriptMethod, "__call__")]
STORAGE_WRITES = _points(
    torch.UntypedStorage, "copy_ fill_ resize_ __setitem__ _byteswap _set_from_file"
)
_GRAPHS = filter(
    None, map(loaded, ("torch.cuda:CUDAGraph", "torch.xpu:XPUGraph", "torch.accelerator:Graph"))
)
GRAPH_LAUNCHES = [point for graph in _GRAPHS for point in _points(graph, "replay capture_begin")]
RNN_FORWARDS = [_points(rnn, "forward")[0] for rnn in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU)]
(NEW_DDP,) = _points(torch.nn.parallel.DistributedDataParallel, "__init__")
(REPLICA_THREADS,) = _points(sys.modules["torch.nn.parallel.parallel_apply"], "threading")
(SYNC_WEIGHTS,) = _points(torch.nn.parallel.distributed, "_sync_module_states")
(ITERATE_LOADER,) = _points(torch.utils.data.DataLoader, "__iter__")


def group_changes() -> list[Point]:
    """The functions that join or leave a process group, if torch was built with them."""
    if not torch.distributed.is_available():
        return []
    return _points(torch.distributed, "init_process_group new_group destroy_process_group")


def collectives() -> list[Point]:
    """The methods of a process group that take tensors, if there is a group."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    group = torch.distributed.ProcessGroup
    members = vars(group).items()
    return [(group, n) for n, m in members if callable(m) and "Tensor" in (m.__doc__ or "")]


# In the reference run of a trial, and in the probe

BACKWARD_HOOK_SETUPS = _points(torch.utils.hooks.BackwardHook, "setup_input_hook setup_output_hook")
(CUSTOM_FORWARD,) = _points(torch.autograd.Function, "apply")
(BATCH_NORM,) = _points(torch, "batch_norm")


def flex_attention() -> list[Point]:
    module = loaded("torch.nn.attention.flex_attention")
    return [(module, "flex_attention_hop")] if module else []
