"""Fixes for calls that autograd refuses."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator

import torch
from torch import nn

from ...fixes.edits.editing import Candidate, Documents, cst, expression, method_name
from ...report import Finding
from . import paths

_FOR_NUMPY = {"numpy": "detach()", "device-numpy": "detach().cpu()"}


def use_the_api(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    situation = finding.situation
    if situation == "non-scalar" and method_name(node) == "backward":
        changes, maths = document.call_on(node.func.value, "mean()"), "it differentiates the mean"
        name, block = document.code(node.func.value), document.parent(document.statement(node))
        if name.isidentifier() and re.search(
            rf"\b{name}\.item\(|float\({name}\)", document.code(block)
        ):
            changes = document.insert_before(node, f"{name} = {name}.mean()")
        yield document.candidate("call `.mean()` first", changes, maths=maths)
    elif (calls := _FOR_NUMPY.get(situation)) and method_name(node) == "numpy":
        yield document.candidate(f"call `.{calls}` first", document.call_on(node.func.value, calls))
    elif calls:
        yield from _detach_for_numpy(finding, documents, calls)
    elif situation == "flag" and node is not None:
        statement = document.statement(node)
        flagging = r"([\w.]+)\.requires_grad(?: *= *True|_\((?:True)?\))"
        if found := re.match(flagging, document.code(statement)):
            line = document.parse(f"{found[1]} = {found[1]}.detach().requires_grad_()").body[0]
            maths = "gradients stop at the new leaf"
            yield document.candidate("start a new leaf", {statement.body[0]: line}, maths=maths)
    elif situation == "optimize" and isinstance(node, cst.BaseExpression):
        outer = document.parent(node)
        flagged = isinstance(outer, cst.Attribute) and outer.attr.value == "requires_grad_"
        leaf = expression(
            f"{document.operand(node)}.detach()" + ("" if flagged else ".requires_grad_()")
        )
        yield document.candidate(
            "make the result the leaf", {node: leaf}, maths="it is what now learns"
        )
    elif situation == "deepcopy" and finding.tensors:
        yield from _store_detached(finding.tensors[0].name.rpartition(".")[2], finding, documents)
    elif situation == "derivative" and isinstance(getattr(node, "operator", None), cst.FloorDivide):
        quotient = f"{document.torch}.floor({document.operand(node.left)} / {document.operand(node.right)})"
        maths = "its gradient is zero"
        yield document.candidate("use `torch.floor`", document.replace(node, quotient), maths=maths)


def _detach_for_numpy(finding: Finding, documents: Documents, calls: str) -> Iterator[Candidate]:
    """A library call converts a tensor that it is given, or a list of them, such as a loss curve."""
    if finding.culprit is None:
        return
    document, node = documents.open(finding.culprit.user_frame)
    name = finding.tensors[0].name if finding.tensors else ""
    holder = re.sub(r"\[\d+\]$", "", name)
    if holder != name:
        for other in documents.mentioning(".append(", finding.culprit.frames):
            for call in other.nodes(cst.Call):
                if other.code(call.func).replace('"', "'") == f"{holder}.append" and call.args:
                    value = call.args[0].value
                    changes = other.call_on(value, calls)
                    live = (f"{holder}[:] = [value.{calls} for value in {holder}]",)
                    yield other.candidate(
                        f"put detached values into `{holder}`", changes, live=live
                    )
    if isinstance(node, cst.Call):
        for argument in node.args[:4]:
            if isinstance(
                value := argument.value, (cst.Name, cst.Attribute, cst.Subscript, cst.Call)
            ):
                changes = document.replace(value, f"{document.code(value)}.{calls}")
                yield document.candidate(f"detach `{document.code(value)}`", changes)


def _store_detached(attribute: str, finding: Finding, documents: Documents) -> Iterator[Candidate]:
    frames = finding.culprit.frames if finding.culprit else ()
    if attribute:
        for document in documents.mentioning(f".{attribute} =", frames):
            for assignment in document.nodes(cst.Assign):
                if document.code(assignment.targets[0].target).endswith("." + attribute):
                    changes = document.call_on(assignment.value, "detach()")
                    maths = f"no gradient flows through `{attribute}`"
                    yield document.candidate(f"store `{attribute}` detached", changes, maths=maths)


_PRECISIONS = ("allow_tf32", "fp32_precision")


def use_another_kernel(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.culprit)
    if document is None or finding.situation not in ("attention", "rnn-twice"):
        return
    attention = document.name_of("torch.nn.attention")
    title, header = "use the math backend", f"{attention}.sdpa_kernel({attention}.SDPBackend.MATH)"
    if finding.situation == "rnn-twice":
        # A flag that is not given is reset, and the precision also applies to matrix products.
        flags = inspect.signature(torch.backends.cudnn.flags).parameters
        kept = "".join(f", {name}=None" for name in _PRECISIONS if name in flags)
        title = "run it without cuDNN"
        header = f"{document.torch}.backends.cudnn.flags(enabled=False{kept})"
    statement = document.statement(node)
    yield document.candidate(title, document.wrap_with(statement, header))


def convert(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.culprit)
    if finding.situation == "target-dtype" and isinstance(node, cst.BaseExpression):
        yield document.candidate("convert it to float32", document.call_on(node, "float()"))
    if finding.situation != "mixed-dtypes" or not isinstance(node, cst.Call):
        return
    is_entry = len(finding.labels) > 2
    for part in [node] if is_entry else [argument.value for argument in node.args[1::-1]]:
        title = f"convert {'it' if is_entry else f'`{document.code(part)}`'} to float32"
        changes = document.call_on(part, "float()")
        yield document.candidate(
            title, changes, maths="it is rounded to float32", needs_trial=not is_entry
        )


def freeze_the_statistics(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation != "batch-norm" or finding.culprit is None:
        return
    model = re.split(r"[.\[]", finding.culprit.module_path)[0]
    document, node = documents.open(finding.culprit.frames[0])
    if document and issubclass(type(documents.live.look_up(model)), nn.Module):
        statement = document.statement(node)
        lines = [document.parse(f"{model}.eval()"), statement, document.parse(f"{model}.train()")]
        maths = "batch norm uses its running statistics, and dropout is off"
        yield document.candidate(
            f"put `{model}` in eval mode for it", {statement: lines}, maths=maths
        )


FIXERS = (
    use_the_api,
    use_another_kernel,
    convert,
    paths.checkpoint_without_reentry,
    freeze_the_statistics,
)
