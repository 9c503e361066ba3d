"""A write to a view whose history autograd cannot rewrite, or to such a view's base."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from ...fixes.edits.editing import (
    Candidate,
    Document,
    Documents,
    cst,
    expression,
    keyword,
    method_name,
    only,
)
from ...fixes.policy import FixPolicy
from ...fixes.trials.reference import Meaning
from ...record.context import RunContext
from ...record.evidence.records import Event, TensorRecord, Write
from ...report import Finding, MemoryMap, Site
from ...torchapi import graphs, internals
from ...torchapi.internals import Node
from ...torchapi.layout import Layout
from .. import needs_for
from ..analysis import configuration
from ..builder import (
    Explanation,
    FindingBuilder,
    Missing,
    details_of,
    facts_of,
    filled,
    op_words,
    ownership,
    quoted,
)
from ..fixers import copies, order, paths, writes
from ..rule import Rule
from . import mapping

_VIEW = r"(?:Output \d+ of .+? is a view|A view was created in (?:no_grad|inference) mode) and "
_SINGLE_VIEWS = (
    *("view", "select", "slice", "squeeze", "unsqueeze", "transpose", "permute", "expand"),
    *("as_strided", "alias", "reshape_alias", "diagonal", "unfold", "t"),
)
_EXPLANATIONS = {
    "multi-output": (
        "one of several views from {maker}",
        "Autograd keeps one node for all the outputs of {maker}, and cannot rewrite it for a write.",
        "Take each part by indexing or `narrow`, or compute a new tensor instead of writing.",
    ),
    "custom-function": (
        "a view returned by {maker}",
        "A write would make autograd rebuild the view's history, and so skip the custom backward.",
        "Clone the output of {maker} before the write, or make the write out of place.",
    ),
    "backward-hook": (
        "a view made by a full backward hook",
        "A full backward hook wraps its module's inputs and outputs in views that may not be written.",
        "Make the write out of place (`inplace=False`), or use a tensor hook instead.",
    ),
    "broadcast": (
        "a replica's view of a parameter",
        "The first replica's weights are views of the real ones, made by Broadcast. The usual write "
        "is an optimizer step inside the replicated call.",
        "Step outside the replicated call, replicate again after the step, or use "
        "DistributedDataParallel.",
    ),
    "no-grad": (
        "a view taken under `no_grad`",
        "The view is outside the graph and the write is inside it, and torch will not guess which "
        "you meant.",
        "Take the view with grad mode on if the write should be tracked; else write under `no_grad`.",
    ),
    "inference": (
        "a view taken in inference mode",
        "The view is outside the graph and the write is inside it, and torch will not guess which "
        "you meant.",
        "Take the view outside inference mode if the write should be tracked; else write inside it.",
    ),
}


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    is_stale = context.message.situation == "stale"
    views = [t for t in context.operands if internals.restriction(t)]
    if is_stale:
        views = [t for t in [*views, *context.roots] if internals.is_stale_view(t)]
    view = views[0] if views else None
    version, node = (internals.when_made(view) if view is not None else None) or (None, None)
    record = None if view is None else context.record(view)
    lineage = record.lineage() if record else []
    restricted = next((b for b in lineage if b.restriction), None)
    made, maker = _maker(context, view, node, restricted)
    situation = _situation(context, view, maker, restricted)
    origin = context.site(made)

    write, memory = None, context.memory(view)
    if is_stale and memory and version is not None:
        write = memory.first_write_from(version, made.clock if made else -1)
    culprit = context.site(write.event if write else None) if is_stale else context.failure
    needs = needs_for.fault_in(context, view) | needs_for.paths_to(context, node)
    if is_stale:
        needs |= needs_for.writes_to(context, view)

    own = None if view is None else context.own_name(view)
    base = None if view is None else internals.base_of(view)
    base_name = context.own_name(base) if base is not None else None
    base_name = context.name(base) if base_name else None
    name = own or (None if is_stale else context.target_text(culprit))
    words = {"maker": quoted(maker, "the op")}
    what, why, advice = filled(_EXPLANATIONS[situation], **words)
    if is_stale:
        subject = quoted(base_name or context.target_text(culprit), "its base")
        headline = f"{quoted(name, 'a view')} went stale when {subject} was written in place"
        if not base_name and not culprit:
            headline = f"{quoted(name, 'a view')} went stale when its base was written in place"
        why = f"It is {what}, which autograd cannot bring up to date after a write to its base."
        if situation == "broadcast":
            why = _EXPLANATIONS[situation][1]
        else:
            advice = "Take the view again after the write, clone it before, or write out of place."
    else:
        headline = f"{quoted(name, 'the target')} is {what}, so it cannot be written in place"

    builder = FindingBuilder(context)
    if situation == "backward-hook":
        configuration.label_hook(builder)
    configuration.label_inplace_flag(builder, culprit)
    owner = builder.named(base_name, base) if base_name else base
    layout = Layout.of(owner) if owner is not None and details_of(owner) else None
    root = builder.tensor(base_name or "base", ownership(layout, True), owner)
    viewed = builder.event("viewed", name or "view", f"{what}", origin, details=details_of(view))
    builder.link(root, viewed, maker or "")
    if is_stale:
        _tell_stale(builder, root, viewed, culprit)
    else:
        is_maker = restricted is not None and restricted.event is made
        later = lineage[lineage.index(restricted) + 1 :] if restricted and is_maker else []
        last = builder.views(viewed, later)
        refused = builder.event("written", "write refused", "written in place here", culprit, True)
        builder.link(last, refused, broken=True)
    missing = Missing(
        "The failing line only uses the view. The line that wrote its base is not known.",
        "The line that made the view is not known.",
    )
    return [
        builder.finish(
            Explanation(headline, why, advice),
            situation,
            missing,
            culprit=culprit,
            origin=origin,
            tensors=() if view is None else (facts_of(name, view, views=(maker or "view",)),),
            memory=_memory_map(context, base_name, base, view, write),
            needs=needs,
        )
    ]


def _tell_stale(builder: FindingBuilder, root: str, view: str, culprit: Site | None) -> None:
    written = builder.event("written", "base written", "its base is written here", culprit, True)
    used = builder.event(
        "needed", "view used", "used here, which is not the fault", builder.context.failure
    )
    builder.link(root, written)
    builder.link(view, used)
    builder.link(written, used, "view is stale", broken=True)


def _maker(
    context: RunContext,
    view: torch.Tensor | None,
    node: Node | None,
    restricted: TensorRecord | None,
) -> tuple[Event | None, str | None]:
    """When the restriction arose, and the name of the op that caused it."""
    assert context.message is not None
    if view is not None and (custom := _custom_node(view, node)) is not None:
        return context.event_of(custom), graphs.op_name(custom)
    if restricted is not None and restricted.event is not None:
        older = restricted.parent is not None and restricted.parent.event is None
        base = None if view is None else internals.base_of(view)
        # A view of an older restricted view inherits the restriction, and is not its origin.
        if not older or base is None or restricted.parent.layout == Layout.of(base):  # type: ignore[union-attr]
            return restricted.event, op_words(restricted.event.op)
    while node is not None and graphs.op_name(node) in _SINGLE_VIEWS:
        node = node.next_functions[0][0]
    is_split = node is not None and graphs.op_name(node).startswith(("split", "unbind"))
    if node is not None and is_split and (event := context.event_of(node)):  # recorded lightly
        return event, graphs.op_name(node)
    name = re.sub(r"Backward\d*$", "", context.message.function.rpartition("::")[2])
    return None, (name.lower() if name in ("Split", "Unbind") else name) or None


def _custom_node(view: torch.Tensor, node: Node | None) -> Node | None:
    """The custom Function that returned the view, or the view that it was taken from."""
    if internals.restriction(view) not in ("IN_CUSTOM_FUNCTION", "MULTI_OUTPUT_NODE"):
        return None
    while node is not None and not internals.custom_function(node):
        if graphs.op_name(node) not in _SINGLE_VIEWS:
            return None
        node = node.next_functions[0][0]
    return node


def _situation(
    context: RunContext,
    view: torch.Tensor | None,
    maker: str | None,
    restricted: TensorRecord | None,
) -> str:
    assert context.message is not None
    text, maker = context.message.text, maker or ""
    if maker.startswith("Broadcast"):
        return "broadcast"
    if maker.startswith("BackwardHookFunction"):
        return "backward-hook"
    if "custom Function" in text:
        return "custom-function"
    if "multiple views" in text:
        return "multi-output"
    return "inference" if "inference mode" in text else "no-grad"


def _memory_map(
    context: RunContext, name: str | None, base: torch.Tensor | None, view: Any, write: Write | None
) -> MemoryMap | None:
    if base is None or internals.storage_of(base) is None:
        return None
    parts = [mapping.Part("viewed", "the view", Layout.of(view))]
    if write is not None:
        parts.append(mapping.written_by(write))
    elif (target := context.written) is not None and (call := context.call) is not None:
        is_bound = mapping.picks_elements(call.name, is_sliced=target is not call.targets[0])
        parts.append(mapping.Part("written", "to be written", Layout.of(target), is_bound))
    return mapping.memory_map(name, [Layout.of(base)], parts)


def drop_inplace_flag(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    node = documents.open_site(finding.culprit)[1]
    if isinstance(node, cst.Call) and keyword(node, "inplace"):
        yield from writes.out_of_place(finding, documents)


def view_with_grad_mode(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    if finding.situation not in ("no-grad", "inference") or finding.origin is None:
        return
    title = "take the view with grad mode on"
    for document, holder, _ in paths.switches(finding.origin, documents):
        if isinstance(holder, cst.Decorator):
            yield document.candidate(title, document.remove(holder))
            continue
        frames = [f for f in finding.origin.frames if documents.sources.unit_of(f) == document.unit]
        statement = document.statement_of(frames[-1])
        body: Any = getattr(holder.body, "body", ())
        if statement is body[-1]:
            rest = holder.with_changes(body=holder.body.with_changes(body=body[:-1]))
            yield document.candidate(
                title, {holder: [rest, statement] if body[:-1] else [statement]}
            )
        elif statement is not None and statement in body:
            yield document.candidate(
                title, {holder: [holder, statement.with_changes(leading_lines=())]}
            )


def single_views(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """Slices, which may be written, instead of `chunk`, `split`, `unbind` or iteration."""
    if finding.situation != "multi-output" or finding.origin is None:
        return
    document, node = documents.open(finding.origin.frames[-1])
    if isinstance(node, cst.Call) and (code := _sliced(document, node)):
        title = f"take slices instead of using `{method_name(node)}`"
        yield document.candidate(title, document.replace(node, code))
        return
    iterated: Any = node.iter if isinstance(node, cst.For) else node
    if isinstance(node, (cst.SimpleStatementLine, cst.Tuple)):
        iterated = getattr(document.statement(node).body[0], "value", None)
    wrapper = method_name(iterated) in ("zip", "enumerate", "list", "reversed")
    for part in [a.value for a in iterated.args] if wrapper else [iterated]:
        if isinstance(part, (cst.Name, cst.Attribute)):
            name = document.code(part)
            rows = expression(f"[{name}[i] for i in range(len({name}))]")
            title = f"index the rows of `{name}` instead of iterating"
            known = any(facts.name.partition("[")[0] == name for facts in finding.tensors)
            yield document.candidate(title, {part: rows}, needs_trial=wrapper and not known)


def slice_at_the_write(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For `parts[i].copy_(x)`, take that one part from the base right there."""
    if finding.situation != "multi-output" or not (finding.origin and finding.culprit):
        return
    document, call = documents.open(finding.origin.frames[-1])
    other, write = documents.open(finding.culprit.frames[-1])
    assignment = document.parent(call) if isinstance(call, cst.Call) else None
    if other is not document or not isinstance(assignment, cst.Assign):
        return
    if (parts := _splitting(document, call)) is None or parts[0] == "chunk":
        return
    name, base, size, dim = parts
    for use in document.nodes(cst.Subscript, document.statement(write)):
        if use.value.deep_equals(assignment.targets[0].target):
            index = document.operand(getattr(use.slice[0].slice, "value", None) or cst.Name("None"))
            start = index if size == "1" else f"{index} * {size}"
            view = (
                f"select({dim}, {index})" if name == "unbind" else f"narrow({dim}, {start}, {size})"
            )
            changes = document.replace(use, f"{document.operand(base)}.{view}")
            yield document.candidate(f"slice `{document.code(base)}` where it is written", changes)


def _splitting(
    document: Document, call: cst.Call
) -> tuple[str, cst.BaseExpression, str, str] | None:
    """Of a call of `chunk`, `split` or `unbind`: its name, tensor, size and dimension."""
    name = method_name(call)
    if name not in ("chunk", "split", "unbind") or (base := document.subject(call)) is None:
        return None
    values = [base, *(a.value for a in call.args if not a.keyword and a.value is not base)]
    positional = [document.code(value) for value in values[1:]]
    named = {a.keyword.value: document.code(a.value) for a in call.args if a.keyword}
    has_dim = len(positional) > (name != "unbind")
    dim = named.pop("dim", None) or (positional.pop() if has_dim else "0")
    return (
        (name, values[0], next(iter((*positional, *named.values())), ""), dim) if values else None
    )


def _sliced(document: Document, call: cst.Call) -> str | None:
    if (parts := _splitting(document, call)) is None:
        return None
    name, base, size, dim = parts
    x = document.operand(base)
    if name == "unbind":
        once = isinstance(base, (cst.Name, cst.Attribute))
        template = f"[{{0}}.select({dim}, i) for {{1}}i in range({{0}}.size({dim}))]"
        return template.format(x, "") if once else template.format("t", f"t in [{x}] for ")
    if name == "chunk":
        return f"{x}.tensor_split({size}, {dim})"
    if size.startswith(("[", "(")):
        sizes = [part.strip() for part in size[1:-1].split(",") if part.strip()]
        bounds = (" + ".join(sizes[:end]) for end in range(1, len(sizes)))
        return f"{x}.tensor_split([{', '.join(bounds)}], {dim})"
    if not isinstance(base, (cst.Name, cst.Attribute)):
        return None
    return f"{x}.tensor_split(list(range({size}, {x}.size({dim}), {size})), {dim})"


def view_after_write(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """A stale view that is a variable of the cell or function can simply be taken again."""
    document, statements = order.together(documents, finding.origin, finding.culprit)
    if document is not None and finding.site("needed") and order.binds(document, statements[0]):
        write = order.in_block(document, statements[1], order.common_block(document, statements))
        changes = {write: [write, *order.bare(statements[:1])]}
        yield document.candidate("take the view again after the write", changes)


def argument_after_write(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """The stale view came in as an argument, as in `step(replicate(model))`: make that again."""
    if not (finding.origin and finding.culprit and finding.site("needed")):
        return
    frames = finding.culprit.frames
    for made, calling, writing in zip(finding.origin.frames, frames, frames[1:], strict=False):
        if made.place != calling.place or writing.library:
            break
        (outer, argument), (_, call) = documents.open(made), documents.open(calling)
        document, write = documents.open(writing)
        values = [a.value for a in getattr(call, "args", ())]
        function = document and document.enclosing(write, cst.FunctionDef)
        if function and argument in values:
            names = [p.name.value for p in function.params.params if p.name.value != "self"]
            statement = document.statement(write)
            for name in names[values.index(argument) :][:1]:
                changes = {
                    statement: [statement, document.parse(f"{name} = {outer.code(argument)}")]
                }
                maths = "what follows sees the new values"
                yield document.candidate(
                    f"make `{name}` again after the write", changes, maths=maths
                )


RULE = Rule(
    "forbidden-view-write",
    "A write to a view changes its base, so autograd rewrites the history of "
    "both. It cannot do that for views that come several at a time, from a custom Function, or from "
    "outside grad mode.",
    (
        ("direct", _VIEW + r"is being modified inplace"),
        ("direct", r"is a view of a view which was created in .* and is being modified"),
        ("stale", r"is a view of a view which was created in .* and its base or another view"),
        ("stale", _VIEW + r"its base or another view of its base has been"),
    ),
    explain,
    fixing=FixPolicy(
        (
            writes.inplace_false,
            drop_inplace_flag,
            only(
                copies.clone_the_view, "custom-function", "backward-hook"
            ),  # the others must reach their base
            view_with_grad_mode,
            single_views,
            slice_at_the_write,
            writes.out_of_place,
            view_after_write,
            argument_after_write,
            copies.clone_the_argument,
            order.write_after_backward,
        ),
        meaning=Meaning(
            ordinary_views=("multi-output", "no-grad", "inference"),
            own_outputs=("custom-function",),
        ),
    ),
)
