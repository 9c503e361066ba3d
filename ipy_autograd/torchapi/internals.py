"""Every private torch API that the package reads or calls. `patch_points` has those that it replaces.

Importing the module looks up most of them, so a renamed one fails there, inside the error boundary
of the caller. Those that some supported releases lack are tested for, and `missing` says what is lost.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard, TypeVar, cast

import torch
import torch.utils._python_dispatch
import torch.utils.checkpoint
from torch.fx import traceback as fx_traceback
from torch.utils import _device
from torch.utils.hooks import RemovableHandle

from ..patches import Function, Patches, loaded
from . import patch_points
from .message import Message

T = TypeVar("T")
_C: Any = torch._C
_autograd: Any = _C._autograd


class Node(Protocol):
    """A node of the backward graph."""

    next_functions: tuple[tuple[Node | None, int], ...]
    metadata: dict[str, Any]

    def name(self) -> str: ...
    def register_prehook(self, hook: Callable[..., object]) -> Any: ...

    def register_hook(self, hook: Callable[..., object]) -> RemovableHandle: ...


_OWN_OPERATORS = ("aten::", "prim::", "prims::", "profiler::", "quantized::", "quantization::")
_CLIPPING_DEPTH, _LIMITS = 5, ("max_norm", "clip_value")
_ORPHAN = "ipy_autograd.orphan"
_PRESERVES_STACKS = "should_preserve_node_meta"
SET_GRAD_MODE = "_set_grad_enabled"
FUSED_PREFIX, SCALER_PREFIX = "_fused_", "_amp_"
SPARSE_VALUES = "_values"
PRIVATE_QUERIES = frozenset(
    (
        "_is_view",
        "_has_compatible_shallow_copy_type",
        "_record_function_enter_new",
        "_record_function_exit",
    )
)
NO_GRAD_VIEW = "NO_GRAD_MODE"
"""The `restriction` of a view that was made while grad mode was off."""
CHECKPOINT_HOOK, RECOMPUTATION_HOOK = "_checkpoint_hook", "_recomputation_hook"
ACCUMULATOR: type = _C._functions.AccumulateGrad
"""The type of a leaf's node."""
PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
"""The types of tensor that add no behaviour of their own."""
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

unobserved = _C.DisableTorchFunction
"""A context in which no function mode and no subclass sees what we do."""
observed = _C._EnableTorchFunction
"""A context that undoes `unobserved`."""
push_mode = _C._push_on_torch_function_stack
is_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
is_any_mode_on: Callable[[], bool] = _C._is_torch_function_mode_enabled
next_sequence_nr: Callable[[], int] = _autograd._get_sequence_nr
"""The number that this thread's next node will get, which dates any node for free."""
SEES_SAVED = hasattr(getattr(_autograd, "SavedTensor", None), "data")
_UNPACKS_SAVED = hasattr(getattr(_autograd, "SavedTensor", None), "unpack")
_RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
MODES_SEE_INDEXING = _RELEASE >= (2, 4)


def missing() -> list[str]:
    """What reports lack on this release of torch."""
    needs = [
        (MODES_SEE_INDEXING, "hides the line that takes a view by indexing"),
        (
            SEES_SAVED,
            "hides saved tensors: only a recording names them, and it may miss "
            "a silent write inside a checkpoint",
        ),
    ]
    return [f"torch {torch.__version__} {loss}." for present, loss in needs if not present]


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_engine(frame: types.FrameType) -> bool:
    """Whether the frame hands a backward pass to the engine. Each pass has one."""
    return frame.f_code.co_name == patch_points.ENGINE[1]


def roots_of_pass(frame: types.FrameType) -> list[torch.Tensor]:
    """The tensors from which a frame starts a backward pass; none for any other frame."""
    if not is_engine(frame):
        return []
    return list(filter(is_tensor, frame.f_locals.get(frame.f_code.co_varnames[0], ())))


def trains(node: Node | None = None) -> bool:
    """Whether a node, by default the running one, is a batch norm's in training mode."""
    node = node or running_node()
    return getattr(node, "_saved_training", False) or getattr(node, "_saved_train", False)


running_node: Callable[[], Node | None] = _C._current_autograd_node
is_jit_tracing: Callable[[], bool] = _C._is_tracing
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def is_tracing_symbols() -> bool:
    """Whether `export`, `make_fx` or a fake mode runs the code, on tensors that have no values."""
    keys = _C._TorchDispatchModeKey
    modes = (_C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return any(mode is not None for mode in modes)


def is_traced(ignores_stacks: bool) -> bool:
    """Whether a compiler, an export or a `torch.func` transform is running the code."""
    if in_transform() or (dispatch_modes() and is_tracing_symbols()):
        return True
    return getattr(fx_traceback, _PRESERVES_STACKS, False) and not ignores_stacks


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keep our own ops from the user's dispatch modes, and out of a `torch.jit.trace`."""
    with contextlib.ExitStack() as undo:
        if (state := _C._get_tracing_state()) is not None:  # else indexing would refuse the switch
            _C._set_tracing_state(None)
            undo.callback(_C._set_tracing_state, state)
        undo.enter_context(torch.utils._python_dispatch._disable_current_modes())
        yield


# Tensors


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return issubclass(type(value), torch.Tensor)  # isinstance would run a proxy's `__class__`


def storage_of(tensor: Any) -> torch.UntypedStorage | None:
    """The tensor's storage; None for sparse, nested, meta, wrapper and `torch.func` tensors."""
    try:
        if tensor._python_dispatch:
            return None
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() and not tensor.is_nested else None
    except (RuntimeError, ValueError):  # the latter from a lazy module's parameter
        return None


def is_dense(tensor: Any) -> bool:
    """Whether ordinary ops work on it. Unlike `storage_of`, this leaves no mark on a gradient:
    once its storage has a Python object, the engine no longer adds to it in place.

    FSDP frees a gathered weight's memory and leaves its shape. A GPU would read past the end.
    """
    special = tensor._python_dispatch or tensor.is_nested or tensor.is_meta
    if special or tensor.layout is not torch.strided or not _C._has_storage(tensor):
        return False
    try:
        return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize or not tensor.numel()
    except RuntimeError:  # some releases refuse the address of memory that is gone
        return False


def is_wrapper(tensor: Any) -> bool:
    """Whether it is of a subclass that keeps its values in other tensors."""
    return tensor._python_dispatch


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Of a sharded tensor, the shard that this process holds. Any other is its own."""
    return getattr(tensor, "_local_tensor", tensor) if is_wrapper(tensor) else tensor


def dense_parts(tensor: Any) -> list[torch.Tensor]:
    """The ordinary tensors in which a tensor of any kind keeps its values."""
    if type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided:
        return [tensor]
    if is_lazy(tensor):
        return []
    if is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for one in inner if is_tensor(one) for part in dense_parts(one)]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]


def is_native_op(value: object) -> bool:
    """Whether it is one of torch's functions that are written in C++, or such a method of a tensor."""
    if type(value) is not types.BuiltinFunctionType:
        return False
    return (
        is_tensor(value.__self__) or getattr(_C._VariableFunctions, value.__name__, None) is value
    )


def is_lazy(tensor: torch.Tensor) -> bool:
    parameter: Any = torch.nn.parameter
    return isinstance(tensor, parameter.UninitializedTensorMixin)


def leaves_of(value: object) -> list[object]:
    """The items of nested tuples, lists, dicts and the output classes that libraries register."""
    return torch.utils._pytree.tree_leaves(value)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor behind one that `vmap` or another `torch.func` transform has wrapped."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


identity: Callable[[torch.Tensor | torch.UntypedStorage], int] = operator.attrgetter("_cdata")


outside_transforms: Callable[[], contextlib.AbstractContextManager[object]] = _C._DisableFuncTorch
"""Inside a `torch.func` transform, even `detach` would give a tensor that dies with the transform."""


def version(tensor: torch.Tensor) -> int | None:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return None


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    found = []
    for tensor in tensors:
        found.append(tensor._version)
    return found


_dtype_of = operator.attrgetter("dtype")


def norms(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor's norm, on its device. The fast kernel needs one dtype in each call."""
    found, dtypes = {}, set(map(_dtype_of, tensors))
    if len(dtypes) == 1:
        return list(without_grad(torch._foreach_norm, list(tensors)))
    for dtype in dtypes:
        alike = [tensor for tensor in tensors if tensor.dtype is dtype]
        found[dtype] = iter(without_grad(torch._foreach_norm, alike))
    return [next(found[tensor.dtype]) for tensor in tensors]


def scale_of(scaler: Any) -> torch.Tensor | None:
    """The factor by which a `GradScaler` multiplies the loss, on the device."""
    return scaler._scale if scaler.is_enabled() else None


def may_scale(node: Node | None) -> bool:
    """Whether it can be the op of a loss scaler, which is a multiplication."""
    return node is not None and (is_compiled(node) or node.name() == "MulBackward0")


def unscales_in_step(optimizer: object) -> bool:
    """Whether a `GradScaler` has left the division by its scale to the step, as it does for a fused one."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False)) and hasattr(
        optimizer, "found_inf"
    )


def without_grad(function: Callable[..., T], tensors: Sequence[torch.Tensor]) -> T:
    was_enabled = torch.is_grad_enabled()
    try:
        _C._set_grad_enabled(False)  # `no_grad` would cost as much as a few small norms
        return function(tensors)
    finally:
        _C._set_grad_enabled(was_enabled)


def set_version(tensor: torch.Tensor, value: int) -> None:
    try:
        _autograd._unsafe_set_version_counter((tensor,), (value,))
    except TypeError:  # older releases take one tensor
        _autograd._unsafe_set_version_counter(tensor, value)


base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


def sharers(storage: torch.UntypedStorage | None) -> int:
    """How many tensors use a storage."""
    count = getattr(_C, "_storage_Use_Count", None)
    return count(storage._cdata) - 1 if count and storage is not None else 1


def swap(one: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange what two Python objects stand for. Graphs keep pointing at what they saw."""
    _C._swap_tensor_impl(one, other)


def restriction(tensor: torch.Tensor) -> str:
    """Why a view may not be written: a `CreationMeta` name, or "" if it may."""
    return (
        "" if tensor._base is None else _restrictions()[_autograd._get_creation_meta(tensor).value]
    )


@functools.cache
def _restrictions() -> dict[int, str]:
    """Asking one of torch's enums for its name is slow."""
    members = _autograd.CreationMeta.__members__
    return {one.value: "" if name == "DEFAULT" else name for name, one in members.items()}


def grad_fn(tensor: torch.Tensor) -> Node | None:
    try:
        return cast("Node | None", tensor.grad_fn)
    except RuntimeError:  # a stale view
        return None


def is_stale_view(tensor: torch.Tensor) -> bool:
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return True
    return False


def when_made(view: torch.Tensor) -> tuple[int, Node | None] | None:
    """The version at which a stale view was made, and its node.

    The view gives up its node only at that version, so the counter is wound back and restored.
    """
    now = version(view)
    if now is None:
        return None
    try:
        for earlier in range(now, max(-1, now - 2000), -1):
            set_version(view, earlier)
            if not is_stale_view(view):
                return earlier, grad_fn(view)
    finally:
        set_version(view, now)
    return None


HOOK_SLOTS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def global_tables() -> list[object]:
    """Torch's process-wide containers: hooks for all modules and optimizers, pending seeds, printing."""
    owners = (torch.nn.modules.module, sys.modules["torch.optim.optimizer"])
    hooks = [
        table
        for owner in owners
        for name, table in vars(owner).items()
        if name.startswith("_global_") and isinstance(table, dict)
    ]
    return [*hooks, getattr(torch.cuda, "_lazy_seed_tracker", None), torch._tensor_str.PRINT_OPTS]


def step_hook_tables() -> list[dict[int, Function]]:
    """The hooks that run before, and those that run after, the step of every optimizer."""
    module = sys.modules["torch.optim.optimizer"]
    return [module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]


def accelerators() -> list[types.ModuleType]:
    """The modules of the backends that are in use, such as `torch.cuda`."""
    spare = getattr(_C, "_get_privateuse1_backend_name", lambda: "")()
    backends = (vars(torch).get(name) for name in ("cuda", "xpu", spare))
    found = [b for b in backends if b and getattr(b, "is_initialized", lambda: False)()]
    return found + ([torch.mps] if torch.backends.mps.is_available() else [])


def default_device() -> object:
    """What `torch.set_default_device` was last given."""
    holder = getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None)
    return getattr(getattr(holder, "device_context", holder), "device", None)


# Nodes


def sequence_nr(node: Node) -> int | None:
    """When a node was made. A leaf's accumulator has no date."""
    number = getattr(node, "_sequence_nr", lambda: None)()
    return None if number is None or number >= 2**63 else number


def leaf_of(node: Node) -> torch.Tensor | None:
    return getattr(node, "variable", None) if type(node) is ACCUMULATOR else None


def is_native_node_type(kind: type) -> bool:
    return getattr(_C._functions, kind.__name__, None) is kind


def takes_hooks(value: object) -> bool:
    """Whether a value is a node or a saved tensor, on which a hook stays for good."""
    return is_native_node_type(type(value)) or is_node(value) or is_saved_tensor(value)


def custom_function(node: Node | None) -> type | None:
    """The `autograd.Function` subclass behind a node, if it has one."""
    return getattr(type(node), "_forward_cls", None)


def is_node(value: Any) -> bool:
    """Whether it is the `ctx` of a custom Function whose node is alive."""
    try:
        return issubclass(type(value), _C._FunctionBase) and value.metadata is not None
    except RuntimeError:
        return False


def anomaly_trace(node: Node) -> object:
    """What `format_stack` returned when the node was made."""
    return node.metadata.get("traceback_")


def forward_node(node: Node | None) -> Node | None:
    """For a node that a backward pass made in anomaly mode, the one that it came from."""
    while node is not None and "parent_" in node.metadata:
        node = node.metadata["parent_"]
        if _is_dead(node):
            return None
    return None if node is None or _ORPHAN in node.metadata else node


def forget_dead_parent(node: Node) -> None:
    """Before torch 2.13, anomaly mode trips over one, and raises that instead of the real error."""
    if _is_dead(node.metadata.get("parent_")):
        node.metadata[_ORPHAN] = bool(node.metadata.pop("parent_"))


def _is_dead(node: object) -> bool:
    return isinstance(node, _C._FunctionBase) and not is_node(node)


def break_anomaly_cycles(node: Node) -> None:
    """To word its error, torch gives a stale saved view a new node. In anomaly mode that one holds
    the failing node, which holds the view, and the whole graph would never be freed."""
    for saved in saved_by(node):
        is_view = saved.problem and saved.tensor is not None and saved.tensor._base is not None
        if is_view and saved.tensor is not None and (rebuilt := grad_fn(saved.tensor)):
            rebuilt.metadata.pop("parent_", None)


def is_compiled(node: Node) -> bool:
    return node.name().startswith("CompiledFunctionBackward")


def is_from_compiler(error: BaseException | None) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def is_reentrant_checkpoint(node: Node) -> bool:
    return custom_function(node) is REENTRANT_CHECKPOINT


def gradchecked(frames: Iterable[types.FrameType]) -> tuple[object, object]:
    """The inputs and the outputs of the `gradcheck` that is running in these frames."""
    found = (f.f_locals for f in frames if f.f_code.co_name == "_gradcheck_helper")
    variables = next(found, {})
    return variables.get("tupled_inputs", ()), variables.get("outputs", ())


@dataclass
class Saved:
    """One tensor that a node keeps for backward."""

    slot: str
    tensor: torch.Tensor | None
    problem: Message | None
    """What reading it raises: it is stale, or it was freed."""


class StandIn:
    """What a node keeps in place of a saved tensor whose values we have taken out."""

    tensor: torch.Tensor | None = None

    @property
    def problem(self) -> Message | None:
        raise NotImplementedError

    def unpack(self) -> torch.Tensor:
        raise NotImplementedError


_NEEDS_NODE = Message("only the node can unpack it")
"""Marks a saved tensor that must be read through `node._saved_*`, because `unpack` cannot read it.
That is the case for a node's own output, and in some releases for every saved tensor."""


@functools.cache
def _slots(node_type: type) -> tuple[str, ...]:
    return tuple(name[11:] for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_by(node: Node, hooks_possible: bool = True) -> Iterator[Saved]:
    """A node's saved tensors, without running an unpack hook, which is user code."""
    if not SEES_SAVED and hooks_possible:
        return
    for slot in _slots(type(node)):
        try:
            raw = getattr(node, "_raw_saved_" + slot)
        except RuntimeError as error:
            yield Saved(slot, None, Message(str(error)))
            continue
        several = isinstance(raw, (tuple, list))
        kept = (
            [read_saved(one, slot) for one in (raw if several else [raw]) if one]
            if SEES_SAVED
            else []
        )
        if SEES_SAVED and all(one.problem is not _NEEDS_NODE for one in kept):
            yield from kept
            continue
        try:
            found = getattr(node, "saved_tensors" if custom_function(node) else "_saved_" + slot)
            problem = None
        except RuntimeError as error:
            found, problem = None, Message(str(error))
        for one in kept:
            if one.problem is _NEEDS_NODE:
                one.problem = problem if _is_about(problem, one.tensor) else None
        if SEES_SAVED:
            yield from kept
        else:
            yield from (
                Saved(slot, one, problem) for one in (found if several and found else [found])
            )


def raw_saved_by(node: Node) -> Iterator[Any]:
    """The `SavedTensor`s of a node, if this release of torch shows what is in them."""
    for slot in _slots(type(node)) if SEES_SAVED else ():
        with contextlib.suppress(RuntimeError):  # a backward pass has freed them
            raw = getattr(node, "_raw_saved_" + slot)
            yield from filter(None, raw if isinstance(raw, (tuple, list)) else [raw])


def inputs_of_checkpoint(value: object) -> list[Any]:
    """The `SavedTensor`s of the inputs, if a value is what a checkpointed region's hooks share."""
    if type(value) is not getattr(torch.utils.checkpoint, "_CheckpointFrame", None):
        return []
    saver = getattr(vars(value).get("input_saver"), "grad_fn", None)  # before torch 2.11
    return list(
        raw_saved_by(saver) if saver else filter(is_saved_tensor, vars(value).get("saved_args", ()))
    )


def _is_about(problem: Message | None, tensor: torch.Tensor | None) -> bool:
    if problem is None or tensor is None or not problem.versions:
        return False
    return (problem.versions[1], problem.shape) == (version(tensor), tuple(tensor.shape))


def is_saved_tensor(value: object) -> bool:
    return SEES_SAVED and type(value) is _autograd.SavedTensor


def read_saved(raw: Any, slot: str) -> Saved:
    if raw.unpack_hook is not None:
        kept = raw.data
        return Saved(
            slot, *((kept.tensor, kept.problem) if isinstance(kept, StandIn) else (None, None))
        )
    tensor = raw.data
    if not _UNPACKS_SAVED:
        return Saved(slot, tensor, None if tensor is None else _NEEDS_NODE)
    try:
        if tensor is not None:
            raw.unpack()
    except RuntimeError as error:
        problem = Message(str(error))
        return Saved(slot, tensor, problem if problem and problem.versions else _NEEDS_NODE)
    return Saved(slot, tensor, None)


# Function modes


def remove_mode(mode: object) -> bool:
    """Take one mode off the stack, leaving those that the user has put above it."""
    above = []
    found = False
    while not found and _C._len_torch_function_stack():
        top = _C._pop_torch_function_stack()
        found = top is mode
        if not found:
            above.append(top)
    for other in reversed(above):
        push_mode(other)
    return found


def insert_mode(mode: object) -> None:
    """Put a mode under the user's, each of whose blocks ends by popping the top of the stack.
    That of `set_default_device` stays at the bottom, in the releases that look for it there."""
    if not _C._len_torch_function_stack():
        push_mode(mode)
        return
    others = modes()
    is_default = isinstance(others[0], _device.DeviceContext) and hasattr(others[0], "old_device")
    place = int(is_default and hasattr(_device, "_len_torch_function_stack"))
    set_modes([*others[:place], mode, *others[place:]])


def modes() -> list[object]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def set_modes(wanted: Iterable[object]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in wanted:
        push_mode(mode)


@contextlib.contextmanager
def saved_hooks_preserved() -> Iterator[None]:
    """Drop the saved-tensor hooks that the block enters and never leaves."""
    depth = 0

    def count(step: int) -> Callable[..., object]:
        def around(original: Function, *args: object) -> None:
            nonlocal depth
            original(*args)
            depth += step

        return around

    with Patches() as patches:
        patches.wrap(*patch_points.PUSH_SAVED_HOOKS, count(1), lambda: True)
        patches.wrap(*patch_points.POP_SAVED_HOOKS, count(-1), lambda: True)
        try:
            yield
        finally:
            for _ in range(depth):
                _autograd._pop_saved_tensors_default_hooks()


# Classes, frames and switches

NATIVE: types.ModuleType = _C
REENTRANT_CHECKPOINT = torch.utils.checkpoint.CheckpointFunction
RECOMPUTED = "outputs"
"""The variable in which its `backward` holds what the function returned when it ran again."""
SCRIPT_INSTANCE = torch.jit._script.RecursiveScriptClass
BATCH_NORM = torch.nn.modules.batchnorm._NormBase
BATCH_NORM_FORWARD = torch.nn.modules.batchnorm._BatchNorm.forward.__code__
LOADER_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter
SINGLE_PROCESS_ITERATOR = torch.utils.data.dataloader._SingleProcessDataLoaderIter
MODULE_CALL = torch.nn.Module.__call__.__code__
BACKWARD_FRAMES = {"backward": "tensors", "grad": "outputs"}
"""The functions of `torch.autograd` that run a backward pass, and their names for its roots."""


def fx_is_tracing_stacks() -> bool:
    """While compiling, torch reads the stacks of nodes itself, and needs them as it made them."""
    return getattr(fx_traceback, _PRESERVES_STACKS, False)


def writes_only_in_kernel(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` runs nothing of the user's, and changes parameters only in one of those."""
    has_kernel = patch_points.has_kernel(type(optimizer).__module__)
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return has_kernel and not (has_hooks or optimizer.defaults.get("differentiable"))


def limit_of_clipping(frame: types.FrameType | None) -> float | None:
    """If a frame is entering one of torch's functions that clip gradients, the limit that it was given."""
    for _ in range(_CLIPPING_DEPTH):
        if frame is None:
            return None
        if (
            frame.f_code.co_filename == torch.nn.utils.clip_grad.__file__
            and "func" in frame.f_code.co_freevars
        ):
            own = frame.f_locals
            given = (*own["args"][1:2], *(v for k, v in own["kwargs"].items() if k in _LIMITS))
            is_clipping = own["func"].__name__.startswith("clip_grad")
            return next((one for one in given if is_clipping and type(one) in (int, float)), None)
        frame = frame.f_back
    return None


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It would trace our hooks on the nodes into its graph."""
    return bool(loaded("torch._dynamo.compiled_autograd:compiled_autograd_enabled"))


def never_compile(functions: Iterable[Function]) -> None:
    """Keep dynamo from compiling our callbacks, and what they call, after a graph break."""
    frames = getattr(getattr(_C, "_dynamo", None), "eval_frame", None)
    for function in functions:
        if hasattr(frames, "set_code_exec_strategy"):
            assert frames is not None
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        elif frames is not None:
            frames.skip_code(function.__code__)


@contextlib.contextmanager
def dynamo_off() -> Iterator[None]:
    """Inside a compiled function, keep dynamo from compiling what a block calls."""
    switch = _C._dynamo.eval_frame.set_eval_frame
    callback = switch(None)
    try:
        yield
    finally:
        switch(callback)


def eager_only() -> contextlib.AbstractContextManager[object]:
    """Run compiled functions uncompiled, so that their writes are seen and no cache changes."""
    if (switch := patch_points.compiled_region_switch()) and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    patches = Patches()
    if switch:  # before torch 2.6
        patches.wrap(*switch, lambda original, callback: original(None), lambda: True)
    return patches


def traced_by_dynamo(operator: Function, args: tuple[object, ...]) -> object:
    """Inside `eager_only`, call a higher-order operator as torch does outside `torch.compile`."""

    def call(*given: object) -> object:
        return operator(*given)

    stack = list(modes())
    try:
        for mode in stack:
            remove_mode(mode)
        with observed(), torch.compiler.set_stance("default"):  # it needs a mode of its own
            return torch.compile(call, backend="eager", fullgraph=True)(*args)
    finally:
        for mode in stack:
            push_mode(mode)
        torch._dynamo.reset_code(call.__code__)


def call_that_ends_iteration(module: object) -> str | None:
    """For a data-parallel wrapper, which a failed pass leaves in the middle of its iteration, the call
    that ends that. It is "" if this release has none, and None for any other module."""
    if type(module) is torch.nn.parallel.DistributedDataParallel:
        return "reducer._reset_state()" * hasattr(vars(module).get("reducer"), "_reset_state")
    is_sharded = any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)
    if is_sharded and module._get_fsdp_state()._is_root:  # type: ignore[attr-defined]
        return "reset_iter_state()" * hasattr(type(module), "reset_iter_state")
    return None


def schemas_of(func: Function) -> list[Any] | None:
    """The schemas of a `torch.ops` operator, or of the operator behind one of torch's native
    functions or methods. None for any other function."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return [getattr(func, name)._schema for name in func.overloads()]
    if isinstance(func, torch._ops.OpOverload):
        return [func._schema]
    if isinstance(func, (types.BuiltinFunctionType, types.MethodDescriptorType)):
        return _aten_schemas(func.__name__) or None
    return None


@functools.cache
def _aten_schemas(name: str) -> list[Any]:
    """Without TorchScript's own operators on lists and strings, which have the same names."""
    return [
        schema
        for schema in _C._jit_get_schemas_for_operator(f"aten::{name}")
        if _C._dispatch_has_kernel(f"aten::{name}.{schema.overload_name}".rstrip("."))
    ]


def is_operator_type(kind: type) -> bool:
    return issubclass(kind, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def calls_operator(code: types.CodeType) -> bool:
    """Whether some code is what hands a `torch.ops` operator to C++."""
    return code.co_filename == torch._ops.__file__


def acts_on_the_world(func: object) -> str:
    """The name "namespace::name" of a `torch.ops` operator whose schema does not account for what it
    does, or else "". Such a one takes a native object, or neither writes nor returns a tensor."""
    packet = func.overloadpacket if isinstance(func, torch._ops.OpOverload) else func
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return ""
    name = packet._qualified_op_name
    if name in getattr(torch.library, "_defs", ()) or name.startswith(_OWN_OPERATORS):
        return ""  # the guard sees what an operator does that is written in Python
    for schema in schemas_of(packet) or ():
        writes = any(one.alias_info and one.alias_info.is_write for one in schema.arguments)
        takes_object = any("torch.classes" in str(one.type) for one in schema.arguments)
        if takes_object or not (writes or any("Tensor" in str(r.type) for r in schema.returns)):
            return name
    return ""


def getter_for(module: types.ModuleType, setter: str) -> Callable[[], object] | None:
    """The function that reads what one of torch's native `set_x` functions sets."""
    name = setter.lstrip("_").removeprefix("set_")
    found = (
        getattr(module, prefix + name, None) for prefix in ("_get_", "get_", "_is_", "is_", "_")
    )
    return next((getter for getter in found if type(getter) is types.BuiltinFunctionType), None)


def is_restored_elsewhere(setter: str) -> bool:
    """Whether a switch is one that `with` blocks set and reset, or that a replay always puts back."""
    words = "autocast default eval_frame sdp_ _mode tracing fp32_precision deterministic_algorithms"
    return any(word in setter for word in (*words.split(), "setDevice", "setStream"))


def fp32_precisions() -> Iterator[tuple[Callable[[], object], Callable[[str], object]]]:
    """From torch 2.9, the getter and setter of each backend's float32 precision, the widest last."""
    if hasattr(_C, "_get_fp32_precision_getter"):
        backends = itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn", "all"))
        for key in (*backends, ("generic", "all")):
            getter, setter = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
            yield functools.partial(getter, *key), functools.partial(setter, *key)


def is_kernel_of_torch(filename: str) -> bool:
    """Whether a file holds one of torch's own ops that are written in Python, as with Triton."""
    return filename.startswith(os.path.join(os.path.dirname(torch.__file__), "_native", ""))


def script_attributes(module: torch.nn.Module) -> list[tuple[object, Callable[[object], None]]]:
    """What a TorchScript module keeps in C++, where its own code may change it, with setters."""
    native: Any = module._c
    attributes = _C._jit_debug_module_iterators(native)["named_attributes"]
    return [(value, functools.partial(native.setattr, name)) for name, value in attributes]


def loader_parts(iterator: object) -> dict[str, Any]:
    """What a `DataLoader`'s iterator makes its batches from."""
    names = (
        "_dataset_kind",
        "_dataset",
        "_auto_collation",
        "_collate_fn",
        "_drop_last",
        "_index_sampler",
    )
    return {name: vars(iterator)[name] for name in names}


def batches_of(parts: dict[str, Any]) -> Iterator[object]:
    *arguments, sampler = parts.values()
    fetcher = torch.utils.data.dataloader._DatasetKind.create_fetcher(*arguments)
    return map(fetcher.fetch, sampler)


def renew_reducer(wrapper: Any) -> None:
    """As unpickling does, but in the wrapper's own process group."""
    parameters, are_sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, are_sparse, names, wrapper.static_graph)
    if wrapper.static_graph:
        wrapper.static_graph = False
        wrapper._set_static_graph()
