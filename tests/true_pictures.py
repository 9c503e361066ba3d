"""Whether a report's pictures agree with its text, and with the real tensors."""

import ast
import contextlib
import io
import re
import sys

import torch

from ipy_autograd.render import axes, expressions, memory

_SHAPE = re.compile(r"(?:.* → )?(\[[\d, ]*\])")
_ROLE_NAMES = {"base", "tensor", "view", "leaf", "input", "loss", "output", "target"}


def _layout(tensor):
    return str(list(tensor.shape)), str(list(tensor.stride())), str(tensor.storage_offset())


def _value(name, variables):
    with contextlib.suppress(Exception):
        if isinstance(value := eval(name, dict(variables)), torch.Tensor):
            return value
    return None


def _ever(names, cells):
    """Every layout that each name has while the cells run once more, on their own."""
    seen = {name: set() for name in names}

    def trace(frame, event, argument):
        if frame.f_code.co_filename != "<again>":
            return None
        for name in names:
            if (tensor := _value(name, frame.f_globals | frame.f_locals)) is not None:
                seen[name].add(_layout(tensor))
        return trace

    scope = {"__name__": "__main__"}
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        sys.settrace(trace)
        try:
            for cell in cells:
                exec(compile(cell, "<again>", "exec"), scope)
        finally:
            sys.settrace(None)
    return seen


def _claim(node):
    details = dict(node.details)
    in_subtitle = _SHAPE.fullmatch(node.subtitle)
    shape = details.get("shape") or (in_subtitle and in_subtitle[1])
    return shape and (shape, details.get("stride"), details.get("offset"))


def _fits(claim, layout):
    return all(said in (None, real) for said, real in zip(claim, layout, strict=True))


def _shapes(nodes, variables, cells):
    doubtful = []
    for node in nodes:
        if (claim := _claim(node)) and node.title not in _ROLE_NAMES:
            tensor = _value(node.title, variables)
            if tensor is None or not _fits(claim, _layout(tensor)):
                doubtful.append((node.title, claim))
            elif node.subtitle == "owns the memory" and tensor._base is not None:
                yield f"{node.title} is a view"
        if node.subtitle == "owns the memory" and claim and claim[1]:
            sizes, strides = map(ast.literal_eval, claim[:2])
            if any(size > 1 and step == 0 for size, step in zip(sizes, strides, strict=True)):
                yield f"{node.title} is expanded"
    seen = _ever({name for name, _ in doubtful}, cells) if doubtful else {}
    for name, claim in doubtful:
        # The trace sees no variable of a library or of compiled code.
        if seen[name] and not any(_fits(claim, layout) for layout in seen[name]):
            yield f"{name} is drawn as {claim}, and was {seen[name]}"


def _versions(report, finding, variables):
    said = re.search(r"at version (\d+); expected version (\d+)", str(report.error))
    drawn = [n for n in finding.chain.nodes if n.role == "tensor" and "version " in n.subtitle]
    if said and [n.subtitle for n in drawn] != [f"version {said[2]}", f"version {said[1]}"]:
        yield f"the versions are not those of {said[0]!r}"
    for node in drawn:
        if f"version {dict(node.details)['version']}" != node.subtitle:
            yield f"the card of {node.title} has another version"
    for node in drawn[-1:]:
        tensor = _value(node.title, variables)
        if tensor is not None and f"version {tensor._version}" != node.subtitle:
            yield f"{node.title} is at version {tensor._version}"


def _code(node, frame):
    """A node's code is its line's with parts left out, and those are not the op that ran."""
    if expressions.has_more_lines(frame):
        return  # the frame has only one of its lines
    if not re.search(".*".join(map(re.escape, node.subtitle.split("…"))), frame.source):
        yield f"{node.title} shows {node.subtitle!r}, which is not in its line"
    with contextlib.suppress(SyntaxError, TypeError):
        ran = ast.parse(frame.source[frame.span[1] : frame.span[3]], mode="eval").body
        op = getattr(ran, "func", ran)
        if (name := getattr(op, "attr", getattr(op, "id", ""))) not in node.subtitle:
            yield f"{node.title} shows {node.subtitle!r}, which lacks `{name}`"


def _lines(finding, text_of):
    for graph in (finding.chain, finding.backward):
        ids = {node.id for node in graph.nodes}
        if any({edge.source, edge.target} - ids for edge in graph.edges):
            yield "an edge has no node"
        for node in graph.nodes:
            label = None if node.label is None else finding.labels[node.label]
            site = label.site if label else node.site
            frame = site and site.user_frame
            if frame and frame.cell and frame.source != text_of(frame):
                yield f"{node.title} has another line's text"
            is_code = site and not _SHAPE.fullmatch(node.subtitle) and node.role != "tensor"
            if is_code:
                yield from _code(node, frame)
            is_marked = label.primary if label else node.role == "nan"
            if is_marked and finding.culprit and frame != finding.culprit.user_frame:
                yield f"{node.title} is marked, and the text blames another line"
    if unshown := set(range(len(finding.labels))) - {node.label for node in finding.chain.nodes}:
        yield f"labels {unshown} have no node"


def _causes(finding):
    guilty = {index for index, label in enumerate(finding.labels) if label.primary}
    for name in ("chain", "backward"):
        nodes = getattr(finding, name).nodes
        if finding.culprit and nodes and not any(n.label in guilty and not n.fold for n in nodes):
            yield f"the {name} graph does not mark the cause"
    fed = {edge.target for edge in finding.backward.edges}
    for node in finding.backward.nodes:
        if node.title == "t" and node.id not in fed:
            yield "a transpose hangs in the air"


def _memory(picture):
    if picture is None:
        return
    if "disjoint" in picture.note and (picture.crossed or picture.shared or _seems_shared(picture)):
        yield "disjoint tensors are drawn as overlapping"
    if len(picture.regions) == 1 and not picture.shared:
        yield "the map of one tensor shows no overlap"
    if picture.scale != 1:
        yield "a cell stands for several elements"


def _seems_shared(picture):
    """Whether the two drawings are coloured at the same spot: in one cell, or on every axis."""
    if len(picture.regions) != 2 or any(region.is_bound for region in picture.regions):
        return False
    if not picture.shape:
        first, second = (_in_cells(region.runs) for region in picture.regions)
        return bool(first & second)
    return all(
        any(
            min(left + width, other + length) - max(left, other) > 0.01
            for left, width in mine.taken
            for other, length in theirs.taken
        )
        for mine, theirs in zip(*(axes.bars(picture, r) for r in picture.regions), strict=True)
    )


def _in_cells(runs):
    return {cell for run in runs for cell in range(*run)}


def positions(tensor):
    """A tensor of the same shape, which holds each element's position in the storage."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return torch.arange(count).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def as_set(numbers):
    return set(numbers.flatten().tolist())


def shared_by(*tensors):
    """The positions that two tensors both use, or that one uses more than once."""
    if len(tensors) == 2:
        return as_set(positions(tensors[0])) & as_set(positions(tensors[1]))
    values, counts = positions(tensors[0]).unique(return_counts=True)
    return as_set(values[counts > 1])


def map_problems(picture, base, *tensors):
    """Holds a memory map against the tensors that it draws, which are views of `base`."""
    whole = positions(base)
    if picture.shape not in ((), base.shape):
        whole = whole.flatten().sort().values.view(picture.shape)

    def drawn(runs, ranges):
        if not picture.shape:
            return {base.storage_offset() + cell for cell in _in_cells(runs)}
        return as_set(whole[tuple(slice(*one) for one in ranges)]) if ranges else set()

    yield from _memory(picture)
    for region, tensor in zip(picture.regions, tensors, strict=True):
        real, shown = as_set(positions(tensor)), drawn(region.runs, region.ranges)
        if not (real < shown if region.is_bound else real == shown):
            yield f"{region.title} is drawn with other elements than it has"
    shared, marked = shared_by(*tensors), drawn(picture.crossed, picture.shared_ranges)
    if picture.shared != len(shared) or (marked != shared and (marked or not picture.shape)):
        yield f"{len(shared)} elements are shared, {picture.shared} counted and {len(marked)} marked"
    if not shared and _seems_shared(picture):
        yield "it shows an overlap that does not exist"
    if shared and "apart" in memory.caption(picture):
        yield "tensors that overlap are said to lie apart"


def sentence_problems(text, target, operand=None):
    """Holds what a finding says of an overlap against its tensors."""
    scope = {"target": positions(target)} | (
        {} if operand is None else {"operand": positions(operand)}
    )
    for one, other in re.findall(r"(target\[[^]]*\]) is (\w+\[[^]]*\])", text):
        if one == other or eval(one, scope) != eval(other, scope):
            yield f"{one} is not {other}"
    if re.search(r"\b1 (elements|places)", text):
        yield "one is counted as several"
    if operand is None:
        said = re.search(r"target's ([\d,]+) elements have only ([\d,]+) place", text)
        if not said or said.groups() != (
            f"{target.numel():,}",
            f"{len(as_set(scope['target'])):,}",
        ):
            yield f"the counts are not in {text!r}"
        return
    shared = shared_by(target, operand)
    said = re.search(
        r"Target(\[.*?\]) and operand(\[.*?\]) (share|are the same) ([\d,]*) ?element", text
    )
    if not said or (said[4] or "1") != f"{len(shared):,}":
        yield f"{len(shared)} elements are shared, which is not in {text!r}"
        return
    for name, index in (("target", said[1]), ("operand", said[2])):
        named = as_set(eval(name + index, scope))
        if not (shared <= named if said[3] == "share" else shared == named):
            yield f"{name}{index} is not what is shared"


def problems(report, variables, cells, history):
    def text_of(frame):
        return history[frame.cell].split("\n")[frame.line - 1]

    found = []
    for finding in report.findings:
        found += _lines(finding, text_of)
        found += (*_causes(finding), *_memory(finding.memory))
        found += _versions(report, finding, variables)
        found += _shapes((*finding.chain.nodes, *finding.backward.nodes), variables, cells)
    return found
