"""Works out what a replay needs in order to meet a node, a storage or a condition again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..needs import Condition, Question, ReplayNeeds
from ..objects import Name, last_attribute, look_up_path, split_path
from ..patches import nothing
from ..record.context import RunContext
from ..record.evidence.records import StorageRecord
from ..report import Finding, Lines, Site
from ..torchapi import graphs, internals
from ..torchapi.internals import Node
from ..torchapi.layout import sample

_COMPARED_NODES, _COMPARED_ELEMENTS = 50, 1024


def paths_to(context: RunContext, *nodes: Node | None) -> ReplayNeeds:
    """A replay has to build these nodes again, and the way from each to the loss."""
    running = [value for value in context.torch_locals() if internals.is_node(value)]
    paths = (one for node in nodes for one in graphs.path_to_root(context.graph, node))
    return building((*paths, *running))


def building(nodes: Iterable[Node]) -> ReplayNeeds:
    """A node that a device's thread has made is numbered there, but is newer than its inputs."""
    numbers = set()
    for node in nodes:
        near = [n for n in map(internals.sequence_nr, graphs.walk([node], 16)) if n is not None]
        numbers.update([max(near)] if near else [])
    return ReplayNeeds(sequence_nrs=frozenset(numbers))


def storages(
    context: RunContext, *subjects: torch.Tensor | StorageRecord | int | None
) -> ReplayNeeds:
    """A replay has to include what was done to these storages, which may be given by id."""
    names = (name.value for subject in subjects for name in context.names_on(subject, whole=True))
    return ReplayNeeds(variables=frozenset(context.names.variables_reaching(names)))


def fault_in(context: RunContext, tensor: torch.Tensor | None) -> ReplayNeeds:
    """This is the tensor at fault: a replay counts only if it finds the same one."""
    if tensor is None or internals.storage_of(tensor) is None:
        return ReplayNeeds()
    names, values = context.names_on(tensor), None
    if not (tensor.is_complex() or tensor.is_quantized):
        values = tuple(sample(tensor, _COMPARED_ELEMENTS).cpu().double().tolist())
    subject = names[0].path if names and names[0].is_global else ""
    return storages(context, tensor) | ReplayNeeds(subject=subject, values=values)


def writes_to(context: RunContext, tensor: torch.Tensor | None) -> ReplayNeeds:
    paths = [name.path for name in context.names_on(tensor)]
    owners = (path.partition(".param_groups[")[0] for path in paths if ".param_groups[" in path)
    return ReplayNeeds(
        written_names=frozenset(("<tensor>", *map(last_attribute, paths))),
        suspect_calls=frozenset(f"{owner.rpartition('.')[2]}.step" for owner in owners),
    )


def calls_of(*names: str) -> ReplayNeeds:
    return ReplayNeeds(suspect_calls=frozenset(names))


def same_graph(context: RunContext) -> ReplayNeeds:
    """A replay counts only if its graph holds the same numbers."""
    nodes = context.running_order[-_COMPARED_NODES:]
    kept = [saved.tensor for node in nodes for saved in context.saved_by(node)]
    dense = [t for t in (*context.roots, *kept) if t is not None and internals.is_dense(t)]
    sums = [t.detach().nan_to_num(1, 2, 3).sum().item() for t in dense if t.is_floating_point()]
    return ReplayNeeds(values=tuple(sums) if len(sums) > len(context.roots) else None)


def condition(
    context: RunContext,
    subject: Name | None,
    holds: Callable[[Any, Mapping[str, object]], bool],
    words: str,
    undo: Callable[[Any], object] = nothing,
    others: Iterable[object] = (),
) -> Condition | None:
    """None for a subject that no path leads to. `others` are what else `holds` looks at."""
    if subject is None or "[...]" in subject.path:
        return None
    modules = modules_on(context, subject)
    kinds = (type(look_up_path(path, context.namespace)).__qualname__ for path in modules)
    owners = [(type(subject.value).__qualname__, "")]
    owners += zip(kinds, map(subject.path.removeprefix, modules), strict=True)
    roots = {subject.root, *context.names.variables_reaching((subject.value, *others))}
    return Condition(subject.path, frozenset(roots), holds, words, tuple(owners), undo)


def modules_on(context: RunContext, name: Name) -> list[str]:
    """The paths of the modules through which a name leads, innermost first."""
    path, found = name.path, []
    while (parts := split_path(path))[1]:
        path = parts[0]
        found += [path] * isinstance(look_up_path(path, context.namespace), torch.nn.Module)
    return found


def asking(tell: Callable[..., Finding], *lines: Site | Condition | None) -> Finding:
    """A finding whose lines are recorded, unknown, or those that made a condition true.

    `tell` is given the `Lines` of each, now and after a replay. By then the run has ended, so it must
    use only plain data.
    """

    def answered(found: Mapping[Condition, Lines]) -> Finding:
        return tell(
            *(
                found.get(one, Lines()) if isinstance(one, Condition) else Lines(one)
                for one in lines
            )
        )

    asked = tuple(one for one in lines if isinstance(one, Condition))
    needs = ReplayNeeds(question=Question(asked, answered) if asked else None)
    return dataclasses.replace(answered({}), needs=needs, incomplete=False)


def prefixed(words: str, finding: Finding, needs: ReplayNeeds) -> Finding:
    """Another rule's finding under a longer headline, also once its question has been answered."""
    if asked := finding.needs.question:
        needs |= ReplayNeeds(
            question=Question(
                asked.conditions,
                lambda found: prefixed(words, asked.answered(found), ReplayNeeds()),
            )
        )
    return dataclasses.replace(finding, headline=words + finding.headline, needs=needs)
