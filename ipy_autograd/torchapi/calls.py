"""What we know about a torch function before it runs: its name, and what it will write."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, float16

from ..code.syntax import is_inplace_name, name_set
from ..patches import Function
from . import internals

Args = tuple[Any, ...]
Kwargs = dict[str, object]
Targets = Callable[[Args, Kwargs], list[object]]


_SCALARS = {int, float, bool, str, slice, type(None)}
_USUAL_TENSORS = {torch.Tensor, torch.nn.Parameter}
_QUERIES = internals.PRIVATE_QUERIES | name_set("""
    dim size numel nelement ndimension stride storage_offset is_contiguous is_floating_point
    is_complex element_size data_ptr untyped_storage __len__ __hash__ __repr__ __format__ __bool__
    is_inference get_device is_conj is_neg has_names __dir__ device __index__ is_tensor equal allclose
    """)
_VIEW_PROPERTIES = name_set("T mT H mH real imag data")
INPLACE_OPERATORS = name_set("""
    __setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__ __setstate__
    """)
_STATISTICS = {internals.PRIVATE_BATCH_NORM} | name_set("""
    batch_norm instance_norm native_batch_norm cudnn_batch_norm batch_norm_update_stats
    fused_moving_avg_obs_fake_quant
    """)
_SETTERS = name_set("data= grad=")
FLAG_SETTERS = name_set("requires_grad_ requires_grad=")
LOOKUPS = ("embedding", "embedding_bag")
"""They write to their table if they are given `max_norm`."""
METADATA_WRITES = name_set("""
    detach_ share_memory_ requires_grad_ requires_grad= data= grad= set_ resize_ resize_as_ t_
    transpose_ squeeze_ unsqueeze_ as_strided_ swapaxes_ swapdims_ rename_
    """)
ESCAPES = name_set("item tolist numpy __array__ __dlpack__ __float__ __int__ __complex__")
EXPORTS = name_set("numpy __array__ __dlpack__")
MAY_ALIAS = name_set("""
    detach data to cpu cuda float double half coalesce contiguous as_subclass as_tensor asarray t
    transpose sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor
    sparse_bsc_tensor sparse_compressed_tensor as_nested_tensor to_sparse to_sparse_csr
    """)
"""A sparse or wrapper tensor that these return may share the memory of their inputs."""
GATHERS = name_set("all_gather all_gather_into_tensor all_gather_single")
BACKWARDS = name_set("backward grad")
FROM_PYTHON = name_set("tensor as_tensor asarray new_tensor full scalar_tensor")
CUTTING_CALLS = name_set("detach data item numpy tolist no_grad inference_mode argmax argmin")
"""The calls with which people most often cut a path."""
GRAD_MODE_SWITCHES = name_set("no_grad inference_mode set_grad_enabled")
MIXES_INFINITIES = name_set("mul sub")  # 0 × inf, inf - inf
# These pass non-finite values on, but short of an overflow they never make one.
_TAME = name_set("""
    add sub rsub __rsub__ mul neg mm bmm matmul addmm linear conv1d conv2d conv3d einsum dot
    relu leaky_relu tanh sigmoid gelu silu dropout sum cat stack clone contiguous to float long t
    T mT transpose permute view reshape flatten squeeze unsqueeze expand __getitem__
    chunk split unbind narrow select detach data embedding max_pool2d avg_pool2d abs square copy
    zero fill zeros ones zeros_like ones_like randn rand randint arange eq ne lt le gt ge argmax
    layer_norm mse_loss addcmul lerp clamp unflatten pad roll sin cos
    """)


@dataclass(frozen=True, slots=True)
class Call:
    """What a torch function does, as far as its name and its schema say."""

    name: str
    passive: bool
    """It neither makes a tensor nor changes one."""
    targets: Targets | None
    cause: str
    """Why its writes raise no version, if they do not."""
    tame: bool
    special: bool
    """It is not a plain computation: the recorder has a rule for its name."""
    routine: bool = False
    """It writes nothing, and makes no NaN even of infinities that the user has asked for."""


def describe(func: Function) -> Call:
    name = getattr(func, "__name__", "") or type(func).__name__
    passive = name in _QUERIES
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        passive = name == "__get__" and attribute not in _VIEW_PROPERTIES
        passive |= name == "__delete__" and attribute != "grad"
        name = attribute if name == "__get__" else attribute + "="
    cause = "statistics" if name in _STATISTICS else ""
    cause = "fused" if name.startswith(internals.FUSED_PREFIX) else cause
    tame = (name[:-1] if is_inplace_name(name) else name) in _TAME
    special = name in FLAG_SETTERS | ESCAPES | BACKWARDS | {internals.SET_GRAD_MODE, *_SETTERS}
    targets = _targets(func, name)
    routine = tame and targets is None and name not in MIXES_INFINITIES
    return Call(name, passive, targets, cause, tame, special, routine)


def _targets(func: Function, name: str) -> Targets | None:
    if (written := internals.writes_of_operator(func)) is not None:
        if not written:
            return None
        return lambda args, kwargs: [
            args[index] if 0 <= index < len(args) else kwargs.get(key) for index, key in written
        ]
    if name.startswith((internals.FUSED_PREFIX, internals.SCALER_PREFIX)) and is_inplace_name(name):
        return lambda args, kwargs: list(args)
    if name in _STATISTICS:
        return _statistics
    if name in GATHERS:
        return lambda args, kwargs: [args[0] if args else next(iter(kwargs.values()), None)]
    if name in LOOKUPS:
        return lambda args, kwargs: [args[1]] if kwargs.get("max_norm") is not None else []
    if is_inplace_name(name) or name in INPLACE_OPERATORS or name.endswith("="):
        return lambda args, kwargs: [args[0] if args else next(iter(kwargs.values()), None)]
    return None


def _statistics(args: Args, kwargs: Kwargs) -> list[object]:
    flags = [value for value in args if isinstance(value, bool)]
    updating = kwargs.get("training", kwargs.get("use_input_stats", flags[0] if flags else True))
    if not updating:
        return []
    if "running_mean" in kwargs:
        return [kwargs["running_mean"], kwargs.get("running_var")]
    if "training" in kwargs:  # `F.batch_norm(input, running_mean, running_var, ...)`
        return list(args[1:3])
    return [t for t in args[1:] if isinstance(t, torch.Tensor) and not t.requires_grad]


def targets_of(call: Call, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors that a call is about to write."""
    found = call.targets(args, kwargs) if call.targets else []
    if kwargs:
        if kwargs.get("inplace") and args:
            found = [args[0]]
        found = [*found, kwargs.get("out")]
    return tensors_in(found)


def tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    """The tensors among some arguments or results, through lists and tuples."""
    found: list[Any] = []
    for value in values:
        if (kind := type(value)) in _SCALARS:
            continue
        if kind in _USUAL_TENSORS or isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
            found += tensors_in(value)
    return found


def stays_in_graph(args: Args, result: Any) -> bool:
    """Whether a call has made a new tensor that cannot overflow, of tensors that all have history."""
    for value in args:
        if type(value) in _USUAL_TENSORS:
            if not value.requires_grad:
                return False
        elif value is not None and type(value) is not int:
            return False
    return (
        type(result) is Tensor
        and result.requires_grad
        and result.dtype is not float16
        and internals.base_of(result) is None
    )
