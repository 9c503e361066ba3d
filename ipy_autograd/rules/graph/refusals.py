"""What autograd refuses to do: the messages, and what to say of each. The first match counts."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ...code.source import entries
from ...torchapi import internals


class Guilty(enum.Enum):
    """Which line is to blame."""

    FAILING_LINE = "the one that raised"
    MAKER = "the one that made the unsuitable tensor"
    NODE = "the forward line of the node that failed"
    CTX_CALL = "the call of a method of `ctx` in a Function's forward"
    COMPILATION = "the call of compiled code, or the one that compiled it"
    OPERAND = "the one that made an operand that has no history"
    UNKNOWN = "none that can be found"


class Refusal(NamedTuple):
    """The texts may hold `{name}` for the tensor, `{op}` and `{message}`."""

    patterns: tuple[str, ...]
    headline: str
    why: str
    advice: str
    guilty: Guilty = Guilty.FAILING_LINE


NOTHING_TO_HOOK = (
    r"cannot register a hook on a tensor that doesn't require grad",
    r"can't retain_grad on \w+ that has requires_grad=False",
)


def is_inside_a_model(error: BaseException) -> bool:
    """A tensor that a model has computed requires grad, unless something has cut its path."""
    return any(e.tb_frame.f_code is internals.MODULE_CALL for e in entries(error.__traceback__))


REFUSALS = {
    "attention": Refusal(
        (
            r"derivative for \S*_(?:scaled_dot_product|(?:efficient|flash)_attention)\w*backward",
            r"use forward AD with _scaled_dot_product",
        ),
        "the fused attention kernel can be differentiated only once, backwards",
        "It has no second derivative, and no forward-mode one.",
        "Run it under `with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):`.",
        Guilty.NODE,
    ),
    "rnn-twice": Refusal(
        (r"derivative for '_cudnn_rnn_backward' is not impl",),
        "the GPU's RNN kernel has no second derivative",
        "A gradient that came through it is being differentiated again.",
        "Set `torch.backends.cudnn.enabled = False` for its forward pass.",
        Guilty.NODE,
    ),
    "non-scalar": Refusal(
        (
            r"grad can be implicitly created only for (?:real )?scalar",
            r"Expected f\(\*args\) to return a scalar Tensor",
        ),
        "backward needs one real number, and {name} is not one",
        "A gradient is the slope of a single number.",
        "Reduce it with `.mean()` or `.sum()`, or pass the `gradient` to start from.",
    ),
    "gradient-shape": Refusal(
        (
            r"Function \w+Backward\d returned an invalid gradient",
            r"Mismatch in (?:shape|dtype): grad_output",
            r"^got \d+ tensors and \d+ gradients",
            r"attempting to assign a gradient (?:of size|with dtype|of type)",
            r"If `is_grads_batched=True`, we interpret",
        ),
        "a gradient does not match the tensor that it is for",
        "Each gradient must have its tensor's shape and dtype.",
        "Pass one gradient for each output, shaped like it, as `torch.ones_like(output)` is.",
    ),
    "no-inputs": Refusal(
        (r"[`']inputs[`'] argument to \S+ cannot be empty",),
        "`inputs` is empty",
        "There is nothing to take a gradient for. A generator such as `parameters()` is empty the "
        "second time.",
        "Pass a list of the tensors, or leave `inputs` out.",
    ),
    "numpy": Refusal(
        (r"Can't call \w+\(\) on (?:Tensor|Variable) that requires grad",),
        "{name} is part of a graph, so it cannot be handed to numpy",
        "Autograd could not follow what is done with it there.",
        "Use `.detach()` first, or keep `.item()` values when you only want to log them.",
    ),
    "device-numpy": Refusal(
        (r"can't convert \S+ device type tensor to numpy",),
        "{name} is part of a graph, so it cannot be handed to numpy",
        "Autograd could not follow what is done with it there. It also has to be on the CPU.",
        "Use `.detach().cpu()` first, or keep `.item()` values when you only want to log them.",
    ),
    "flag": Refusal(
        (r"you can only change requires_grad flags of leaf variables",),
        "{name} is a computed tensor, so its `requires_grad` cannot be set",
        "The flag can be set only on a leaf. A result requires grad because its inputs do.",
        "Start a new leaf with `.detach()`, or do the update under `torch.no_grad()`.",
    ),
    "dtype": Refusal(
        (
            r"[Oo]nly Tensors of floating point .*dtype can require gradients",
            r"data set to a tensor that requires gradients must be floating",
        ),
        "an integer or boolean tensor cannot require grad",
        "Whole numbers have no slope.",
        "Make it a float tensor. For token ids, take the gradient of their embeddings.",
    ),
    "deepcopy": Refusal(
        (r"\(graph leaves\) support the deepcopy protocol",),
        "{name} is a computed tensor, which `deepcopy` cannot copy",
        "It is attached to a graph, and only leaves can be deep-copied.",
        "Store it detached, or copy the `state_dict()` instead.",
        Guilty.MAKER,
    ),
    "optimize": Refusal(
        (r"can't optimize a non-leaf Tensor",),
        "{name} is a computed tensor, so an optimizer cannot update it",
        "An op such as `.to(device)` or `* 0.1` after `requires_grad=True` gives a result, not a "
        "leaf.",
        "Make the finished tensor a leaf: end with `.detach().requires_grad_()`.",
        Guilty.MAKER,
    ),
    "derivative": Refusal(
        (
            r"derivative for .+ is not implemented",
            r"differentiate twice a function that was marked with @once_",
            r"In-place \w+ backward calculation is triggered with a negat",
        ),
        "`{op}` has no derivative here",
        "Backward reached an op whose gradient torch does not provide.",
        "Use a differentiable equivalent, or detach its input if no gradient should pass.",
        Guilty.NODE,
    ),
    "argument": Refusal(
        (r"is not differentiable with respect to argument",),
        "this argument may not require grad",
        "The op has no derivative with respect to it.",
        "Detach it, or write the formula out with differentiable ops.",
    ),
    "out": Refusal(
        (r"functions with out=\.\.\. arguments don't support automatic diff",),
        "`out=` cannot be used with tensors that require grad",
        "Autograd does not track results that are written into a given tensor.",
        "Assign the result instead, or make the call under `torch.no_grad()`.",
    ),
    "resize": Refusal(
        (r"cannot resize variables that require grad",),
        "a tensor that requires grad cannot be resized",
        "Resizing can drop or invent elements, which has no gradient.",
        "Use `reshape`, a slice or `pad`.",
    ),
    "detach-view": Refusal(
        (r"Can't detach views in-place",),
        "a view cannot be detached in place",
        "Its history belongs to its base.",
        "Rebind the name: `x = x.detach()`.",
    ),
    "detached": Refusal(
        (r"saved tensor that has been detached in-place",),
        "a saved tensor was detached in place",
        "`detach_()` changed a tensor that backward still needs.",
        "Rebind the name instead: `x = x.detach()`.",
        Guilty.UNKNOWN,
    ),
    "no-gradient": Refusal(
        NOTHING_TO_HOOK,
        "{name} does not require grad, so it has no gradient to hook or keep",
        "It was made without grad mode, or only from tensors that do not require grad.",
        "Check `requires_grad` first, or make an input require grad before the forward pass.",
    ),
    "hook": Refusal(
        (
            r"hook '.+' has changed the (?:size|type) of value",
            r"A saved tensor pack hook is modifying its input in place",
            r"expected Variable, but hook returned",
        ),
        "a hook changed what it was given",
        "A gradient hook must keep shape and dtype, and a pack hook must not write to its input.",
        "Return a new tensor like the one that came in, or None.",
        Guilty.UNKNOWN,
    ),
    "legacy": Refusal(
        (r"Legacy autograd function with non-static forward method",),
        "a custom Function is called like an instance",
        "Functions have static `forward` and `backward` methods.",
        "Mark both with `@staticmethod`, and call `TheFunction.apply(...)`.",
    ),
    "reentrant": Refusal(
        (r"(?:checkpoint|Checkpointing) is (?:in|not )compatible with \.gr",),
        "reentrant checkpointing works only with a plain `backward()`",
        "It runs a backward pass of its own, which knows nothing of `inputs` or `autograd.grad`.",
        "Pass `use_reentrant=False` to `checkpoint`.",
        Guilty.NODE,
    ),
    "unpacked-twice": Refusal(
        (r"Unpack is being triggered for a tensor that was already",),
        "`ctx.saved_tensors` is read twice under checkpointing",
        "A recomputed tensor is handed out only once.",
        "Read `ctx.saved_tensors` once, into variables.",
        Guilty.NODE,
    ),
    "rnn-eval": Refusal(
        (r"(?:cudnn|miopen) RNN backward can only be called in training mode",),
        "an RNN ran in eval mode, and on a GPU that pass has no backward",
        "In eval mode, the GPU's RNN kernel does not keep what its backward needs.",
        "Call `.train()` on the RNN before the forward pass, which also turns on any dropout between "
        "its layers. Or set `torch.backends.cudnn.enabled = False` for that pass.",
        Guilty.NODE,
    ),
    "transform": Refusal(
        (
            r"backward\(\) called inside a functorch transform",
            r"You are attempting to call Tensor\.requires_grad_\(\)",
        ),
        "autograd is called inside a `torch.func` transform",
        "The transforms do their own differentiation.",
        "Use `torch.func.grad` or `torch.func.vjp` inside it.",
    ),
    "set-data": Refusal(
        (r"Attempted to call `variable\.set_data\(tensor\)`",),
        "a tensor cannot be given data of another type",
        "Assigning `.data` keeps the tensor itself, which cannot change to a sparse, meta or "
        "quantized one, or to another subclass.",
        "",
    ),
    "dirty": Refusal(
        (r"marked as dirty during the forward method were not returned",),
        "`forward` marks an input as dirty, and does not return it",
        "Autograd rewrites the history of an input that is written in place, and needs it back for "
        "that.",
        "Return the tensor that you pass to `mark_dirty`, or drop the call if nothing is written.",
        Guilty.CTX_CALL,
    ),
    "dirty-view": Refusal(
        (r"If your Function modifies inplace an input that is a view",),
        "a Function writes to a view, and returns several tensors",
        "Autograd can rewrite the history of a view's base only for a Function with one output.",
        "Pass it a clone of the view.",
    ),
    "not-a-tensor": Refusal(
        (r"^(?:save_for|mark)_\w+ (?:can only|only accepts) .*variable",),
        "`ctx` is given something that is not a tensor",
        "Its methods track tensors only.",
        "Keep other values as attributes: `ctx.size = size`.",
        Guilty.CTX_CALL,
    ),
    "gradcheck": Refusal(
        (r"Jacobian (?:computed with forward mode )?mismatch for output",),
        "the gradient differs from the finite differences",
        "`gradcheck` compares the two at the inputs that it is given.",
        "",
    ),
    "gradcheck-precision": Refusal(
        (r"Jacobian (?:computed with forward mode )?mismatch for output",),
        "`gradcheck` is given inputs that are not float64",
        "Its step of 1e-6 is lost in their rounding, so the mismatch says nothing about the gradient.",
        "Convert the inputs, and any model, with `.double()`.",
    ),
    "no-jvp": Refusal(
        (r"You must implement the jvp function for custom",),
        "a custom Function has no `jvp`",
        "Forward mode does not use `backward`.",
        "Define a static method `jvp(ctx, *tangents)`, or use reverse mode.",
    ),
    "forward-mode": Refusal(
        (r"Trying to use forward AD with \S+ that does not support it",),
        "`{op}` has no forward-mode derivative",
        "Torch does not provide one for it.",
        "",
    ),
    "dual": Refusal(
        (
            r"Trying to create a dual Tensor for forward AD but no level",
            r"Nested forward mode AD is not supported",
            r"Trying to set a forward gradient that has a different size",
            r"that already has a forward gradient at the same level",
        ),
        "a dual tensor cannot be made here",
        "It needs one open `dual_level()`, a primal that has no tangent yet, and a tangent of the "
        "same shape.",
        "",
    ),
    "captured": Refusal(
        (r"transform, the function provided attempted to call in-place",),
        "a `torch.func` transform meets a write to a tensor from outside its function",
        "A transform takes a function that changes nothing but its own tensors.",
        "Compute a new tensor and return it, or pass that tensor in as an argument.",
    ),
    "batch-norm": Refusal(
        (r"Batch norm got a batched tensor as input while the running",),
        "batch norm updates its statistics inside a `torch.func` transform",
        "In training mode it writes to its buffers, which a transform does not allow.",
        "Call `.eval()` on the model to use its running statistics, or "
        "`torch.func.replace_all_batch_norm_modules_(model)` to drop them.",
    ),
    "unbatched": Refusal(
        (
            r"vmap: \w+.*self, \*extra_args\) is not possible",
            r"vmap: \w+.* is not possible because .* vmapped over",
        ),
        "batched values are written to a tensor that `vmap` has not batched",
        "That tensor has room for one sample only.",
        "Make it from an argument, as `x.new_zeros(...)` does, or compute a new tensor.",
    ),
    "setup-context": Refusal(
        (r"it must override the setup_context staticmethod",),
        "a custom Function is not written for `torch.func`",
        "The transforms need a `forward` that takes no `ctx`.",
        "Move what uses `ctx` to a static method `setup_context(ctx, inputs, output)`.",
    ),
    "transformed-hooks": Refusal(
        (r"don't yet support saved tensor hooks",),
        "checkpointing or a saved-tensor hook runs inside a `torch.func` transform",
        "The transforms do not support saved-tensor hooks, which checkpointing uses.",
        "Turn it off for this call, or use `torch.autograd.grad`.",
    ),
    "compiled-twice": Refusal(
        (r"aot_autograd does not currently support double backward",),
        "a gradient that came through compiled code is differentiated again",
        "`torch.compile` builds a backward that has no derivative of its own.",
        "Leave this part uncompiled.",
        Guilty.COMPILATION,
    ),
    "compiled-retained": Refusal(
        (r"compiled with non-empty donated buffers",),
        "the graph of compiled code cannot be kept",
        "Its backward was compiled to reuse what the forward pass saved, so `retain_graph` and "
        "`create_graph` are refused.",
        "Leave this part uncompiled, or set `torch._functorch.config.donated_buffer = False` before "
        "its first call.",
        Guilty.COMPILATION,
    ),
    "mixed-dtypes": Refusal(
        (r"Found dtype \w+ but expected \w+",),
        "`{op}` takes mixed dtypes, and its backward does not",
        "{message}.",
        "Give its operands one dtype.",
        Guilty.NODE,
    ),
    "target-dtype": Refusal(
        (r"Found dtype (?:Long|Int|Bool|Byte|Short|Char) but expected \w+",),
        "the loss needs a floating-point target, and {name} is not one",
        "{message}. A tensor that is built from Python integers holds integers.",
        "Give it a floating-point dtype where it is made, or convert it with `.float()`.",
        Guilty.OPERAND,
    ),
    "in-backward": Refusal(
        ("",), "the backward of `{op}` has failed", "{message}.", "", Guilty.NODE
    ),
}
