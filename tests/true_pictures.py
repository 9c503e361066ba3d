"""Whether a report's pictures agree with its text, and with the real tensors."""

import ast
import contextlib
import io
import re
import sys

import torch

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
            if is_code and node.subtitle.removesuffix("…") not in frame.source:
                yield f"{node.title} shows {node.subtitle!r}, which is not in its line"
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
    if picture is not None:
        is_disjoint = "disjoint" in picture.note
        if is_disjoint and picture.crossed:
            yield "disjoint tensors have crossed cells"
        if len(picture.regions) == 1 and not picture.crossed:
            yield "the map of one tensor shows no overlap"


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
