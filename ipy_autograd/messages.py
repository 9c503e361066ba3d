"""From torch's error message to the kind of fault, and the facts that the message gives."""

from __future__ import annotations

import re
from dataclasses import dataclass

# (kind, situation, pattern): the first match wins. Patterns are searched, not anchored, because
# `load_state_dict` and DataParallel wrap torch's message in their own.
_VIEW = r"(?:Output \d+ of .+? is a view|A view was created in (?:no_grad|inference) mode) and "
_PATTERNS = [
    ("modified-after-save", "", r"needed for gradient computation has been modified by an inplace"),
    ("modified-after-save", "", r"cached during selective activation checkpoint has been mutated"),
    ("forbidden-view-write", "direct", _VIEW + r"is being modified inplace"),
    ("forbidden-view-write", "stale", _VIEW + r"its base or another view of its base has been"),
    ("leaf-write", "view", r"a view of a leaf Variable that requires grad is being used in an in"),
    ("leaf-write", "leaf", r"a leaf Variable that requires grad (?:is being|has been) used in an"),
    ("leaf-write", "moved", r"leaf variable has been moved into the graph interior"),
    ("memory-overlap", "self", r"more than one element of the written-to tensor refers to a sing"),
    ("memory-overlap", "operands", r"of the input tensor and the written-to tensor refer to a sin"),
    ("inference-tensor", "saved", r"Inference tensors (?:cannot be saved|do not track version)"),
    ("inference-tensor", "written", r"Inplace update to inference tensor outside InferenceMode"),
    ("inference-tensor", "flagged", r"Setting requires_grad=True on inference tensor outside"),
    ("backward-twice", "", r"Trying to backward (?:through the graph (?:a )?second|an extra) time"),
    ("backward-twice", "", r"Calling register_hooks on a saved tensor after it has been freed"),
    ("no-grad-path", "output", r"element \d+ of (?:tensors|variables) does not require grad"),
    ("no-grad-path", "input", r"(?:the|The) differentiated Tensors? (?:at \w+ \d+ )?does not req"),
    ("no-grad-path", "output", r"none of output has requires_grad=True, this checkpoint"),
    ("no-grad-path", "output", r"of the user-provided function does not require gradients"),
    ("unused-input", "", r"differentiated Tensors? .*appears to not have been used in the graph"),
    ("unused-input", "", r"of the user-provided function is independent of input \d+"),
    ("nan-gradient", "", r"Function '.+' returned nan values in its \d+th output"),
    ("api-misuse", "gradient-shape", r"Function \w+Backward\d returned an invalid gradient"),
    ("bad-custom-backward", "count", r"function \S+ returned an incorrect number of gradients"),
    ("bad-custom-backward", "shape", r"Function \S+ returned an invalid gradient at index"),
    ("bad-custom-backward", "extra", r"function \S+ returned a gradient different than None"),
    ("bad-custom-backward", "type", r"^expected Variable or None \(got"),
    ("bad-custom-backward", "missing", r"must implement (?:either )?the backward .*custom autogr"),
    ("api-misuse", "unpacked-twice", r"Unpack is being triggered for a tensor that was already"),
    ("checkpoint-mismatch", "", r"torch\.utils\.checkpoint: (?:Recomputed|A different|trying to)"),
    ("checkpoint-mismatch", "", r"An error happened while unpacking tensors; dumping logs"),
    ("checkpoint-mismatch", "", r"encountered during backward,? but not found in storage"),
    ("api-misuse", "non-scalar", r"grad can be implicitly created only for (?:real )?scalar"),
    ("api-misuse", "gradient-shape", r"Mismatch in (?:shape|dtype): grad_output"),
    ("api-misuse", "gradient-shape", r"^got \d+ tensors and \d+ gradients"),
    ("api-misuse", "gradient-shape", r"If `is_grads_batched=True`, we interpret"),
    ("api-misuse", "gradient-shape", r"attempting to assign a gradient of size"),
    ("api-misuse", "no-inputs", r"[`']inputs[`'] argument to \S+ cannot be empty"),
    ("api-misuse", "numpy", r"Can't call \w+\(\) on (?:Tensor|Variable) that requires grad"),
    ("api-misuse", "flag", r"you can only change requires_grad flags of leaf variables"),
    ("api-misuse", "dtype", r"[Oo]nly Tensors of floating point .*dtype can require gradients"),
    ("api-misuse", "dtype", r"data set to a tensor that requires gradients must be floating"),
    ("api-misuse", "deepcopy", r"\(graph leaves\) support the deepcopy protocol"),
    ("api-misuse", "optimize", r"can't optimize a non-leaf Tensor"),
    ("api-misuse", "derivative", r"derivative for .+ is not implemented"),
    ("api-misuse", "derivative", r"differentiate twice a function that was marked with @once_"),
    ("api-misuse", "derivative", r"In-place \w+ backward calculation is triggered with a negat"),
    ("api-misuse", "argument", r"is not differentiable with respect to argument"),
    ("api-misuse", "out", r"functions with out=\.\.\. arguments don't support automatic diff"),
    ("api-misuse", "resize", r"cannot resize variables that require grad"),
    ("api-misuse", "detach-view", r"Can't detach views in-place"),
    ("api-misuse", "detached", r"saved tensor that has been detached in-place"),
    ("api-misuse", "no-gradient", r"cannot register a hook on a tensor that doesn't require grad"),
    ("api-misuse", "no-gradient", r"can't retain_grad on \w+ that has requires_grad=False"),
    ("api-misuse", "hook", r"hook '.+' has changed the (?:size|type) of value"),
    ("api-misuse", "hook", r"A saved tensor pack hook is modifying its input in place"),
    ("api-misuse", "legacy", r"Legacy autograd function with non-static forward method"),
    ("api-misuse", "reentrant", r"(?:checkpoint|Checkpointing) is (?:in|not )compatible with \.gr"),
    ("api-misuse", "transform", r"backward\(\) called inside a functorch transform"),
    ("api-misuse", "transform", r"You are attempting to call Tensor\.requires_grad_\(\)"),
    ("api-misuse", "non-scalar", r"Expected f\(\*args\) to return a scalar Tensor"),
]
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")
_SHAPE = re.compile(r"inplace operation: \[\S+ \[([\d, ]*)\]\]")
_FUNCTION = re.compile(r"[Ff]unction '?([\w:]+)'? returned|[Oo]utput \d+ of ([\w:]+)")


@dataclass(frozen=True)
class Message:
    kind: str
    situation: str
    text: str

    @property
    def versions(self) -> tuple[int, int] | None:
        """The version that was saved, and the one that backward found."""
        found = _VERSIONS.search(self.text)
        return (int(found[2]), int(found[1])) if found else None

    @property
    def shape(self) -> tuple[int, ...] | None:
        found = _SHAPE.search(self.text)
        return tuple(map(int, re.findall(r"\d+", found[1]))) if found else None

    @property
    def function(self) -> str:
        found = _FUNCTION.search(self.text)
        return found[1] or found[2] if found else ""

    @property
    def gist(self) -> str:
        """What two runs of one fault agree on: no hint, and versions only as their difference."""
        text = self.text.partition(" Hint:")[0]
        return _VERSIONS.sub(lambda found: f"is {int(found[1]) - int(found[2])} ahead", text)


def classify(error: BaseException | None) -> Message | None:
    """The facts of an autograd error, or None for any other."""
    if not isinstance(error, (RuntimeError, ValueError, TypeError)):
        return None
    text = error.args[0] if error.args else None  # not str(error), which can run user code
    if not isinstance(text, str):
        return None
    for kind, situation, pattern in _PATTERNS:
        if re.search(pattern, text):
            return Message(kind, situation, text)
    return None
