"""Builds a finding: its labelled sites, and the small graph that ties them together."""

from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..code.source import unit_name
from ..record.context import RunContext
from ..record.evidence.records import Event, StorageRecord, TensorRecord
from ..render.words import counted
from ..report import Edge, Finding, Frame, Graph, Label, Node, Site, TensorFacts
from ..torchapi import internals
from ..torchapi.layout import Layout
from . import pictures

Details = Iterable[tuple[str, object]]
_MAX_VIEWS = 3
_OP_WORDS = {
    "__getitem__": "indexing",
    "__setitem__": "item assignment",
    "data": ".data",
    "data=": "assigning .data",
    "T": ".T",
    "mT": ".mT",
}


class Explanation(NamedTuple):
    """What a finding says in prose."""

    headline: str
    why: str
    advice: str


class Missing(NamedTuple):
    """What to say if a site is not known; None for a site that the fault does not have."""

    culprit: str | None
    origin: str | None = None


_NOTHING_MISSING = Missing(None)


def filled(texts: Iterable[str], **words: object) -> list[str]:
    return [text.format(**words) for text in texts]


def op_words(op: str) -> str:
    return _OP_WORDS.get(op, op.strip("_") if op.startswith("__") else op)


def quoted(name: str | None, otherwise: str = "a tensor") -> str:
    return f"`{name}`" if name else otherwise


def where(site: Site) -> str:
    frame = site.user_frame
    return f"{unit_name(frame)}, line {frame.line}"


def variable_of(context: RunContext, event: Event | None) -> str | None:
    """The variable that was given the very tensor that an op made, as `y` is in `y = x.t()`."""
    site = context.site(event)
    if site is None or event is None or site.frames[-1] is not site.user_frame:
        return None
    node = context.syntax_at(site)
    node = node.value if isinstance(node, ast.Assign) else node
    if isinstance(node, ast.Call):  # `y = model(x)` runs many ops, and a split makes many tensors
        called, op = ast.unparse(node.func).rpartition(".")[2], event.op
        is_layer = site.module_type.lower() == op.replace("_", "")
        is_layer &= (site.module or "").endswith((f".{called}`", f"`{called}`"))
        if not (called in (op, "apply") or is_layer) or op.endswith(("split", "chunk", "unbind")):
            return None
    return context.result_text(site)


def layout_details(layout: Layout) -> list[tuple[str, object]]:
    return [
        ("shape", list(layout.shape)),
        ("stride", list(layout.stride)),
        ("offset", layout.offset),
        ("dtype", str(layout.dtype).removeprefix("torch.")),
    ]


def ownership(layout: Layout | None, is_base: bool) -> str:
    """What a node says of the first tensor that is known on a storage."""
    if layout is not None and layout.overlaps_itself():
        return "its elements share memory"
    return "owns the memory" if is_base else "" if layout is None else str(list(layout.shape))


def details_of(tensor: torch.Tensor | None) -> list[tuple[str, object]]:
    if tensor is None or internals.storage_of(tensor) is None:
        return []
    version = ("version", internals.version(tensor))
    return [*layout_details(Layout.of(tensor)), ("device", tensor.device), version]


def facts_of(
    name: str | None, subject: torch.Tensor | StorageRecord | None, **more: object
) -> TensorFacts:
    known: dict[str, Any] = {"shape": (), "dtype": "", "device": ""}
    if isinstance(subject, torch.Tensor):
        known = {"dtype": subject.dtype, "device": str(subject.device)}
        known["shape"] = () if subject.is_nested else tuple(subject.shape)
        known["version"] = internals.version(subject)
    elif subject is not None and (storage := subject.storage()) is not None:
        known["device"] = str(storage.device)
    known |= more
    known["dtype"] = str(known["dtype"]).removeprefix("torch.")
    return TensorFacts(name or "", **known)


class FindingBuilder:
    """Collects a finding's labels and graph. Events must be told in the order in which they happened."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.labels: list[Label] = []
        self._nodes: list[Node] = []
        self._edges: list[Edge] = []

    def label(self, role: str, text: str, site: Site | None, primary: bool = False) -> int | None:
        if site is None:
            return None
        self.labels.append(Label(role, text, site, primary))
        return len(self.labels) - 1

    def node(
        self, role: str, title: str, subtitle: str = "", details: Details = (), **more: Any
    ) -> str:
        key = f"n{len(self._nodes)}"
        known = tuple((name, str(value)) for name, value in details if value not in (None, ""))
        self._nodes.append(Node(key, role, title, subtitle, details=known, **more))
        return key

    def event(
        self,
        role: str,
        title: str,
        text: str,
        site: Site | None,
        primary: bool = False,
        **more: Any,
    ) -> str:
        """A node for something that a line did, and that line's label."""
        subtitle = pictures.code_of(self.context, site) if site else "line unknown"
        label = self.label(role, text, site, primary)
        return self.node(role, title, subtitle, label=label, **more)

    def setting(self, title: str, text: str, site: Site) -> None:
        """A line that configured the model. `finish` links it to the guilty one."""
        self.event("configured", title, text, site)

    def tensor(
        self, name: str | None, note: str, tensor: torch.Tensor | None, **more: object
    ) -> str:
        return self.node("tensor", name or "tensor", note, details_of(tensor), **more)

    def named(self, name: str | None, memory: object) -> torch.Tensor | None:
        """The tensor that a name stands for, among those on a tensor's or a record's storage."""
        storage = memory.storage() if isinstance(memory, StorageRecord) else None
        storage = internals.storage_of(memory) if isinstance(memory, torch.Tensor) else storage
        names = self.context.names.on_storage(id(storage))
        return next((one.value for one in names if one.path == name), None)

    def link(self, source: str | None, target: str, text: str = "", broken: bool = False) -> None:
        if source is not None:
            self._edges.append(Edge(source, target, text, broken))

    def sequence(self, *nodes: str | None) -> None:
        for source, target in itertools.pairwise(node for node in nodes if node is not None):
            self.link(source, target)

    def chain(self, *nodes: str | None, breaks: str = "") -> None:
        """Like `sequence`. The last arrow is drawn as broken, with the text `breaks`."""
        *first, last = filter(None, nodes)
        self.sequence(*first)
        self.link(first[-1] if first else None, last, breaks, broken=True)

    def views(
        self, start: str, records: list[TensorRecord], texts: dict[TensorRecord, str] | None = None
    ) -> str:
        """Hang a chain of views on a node. Those in `texts` get a label. Returns the last."""
        texts = texts or {}
        shown = {*records[-_MAX_VIEWS:], *texts}
        skipped = 0
        for record in records:
            if record not in shown or record.event is None:
                skipped += 1
                continue
            site = self.context.site(record.event)
            label = self.label("viewed", texts[record], site) if record in texts else None
            node = self.node(
                "viewed",
                variable_of(self.context, record.event) or "view",
                f"{op_words(record.event.op)} → {list(record.layout.shape)}",
                layout_details(record.layout),
                label=label,
                site=site if label is None else None,
            )
            self.link(start, node, counted(skipped, "more view") if skipped else "")
            start, skipped = node, 0
        return start

    def finish(
        self,
        words: Explanation,
        situation: str = "",
        missing: Missing = _NOTHING_MISSING,
        *,
        origin: Site | None = None,
        **more: Any,
    ) -> Finding:
        """`more` sets the other fields. The culprit is by default the line of the primary label."""
        primary = next((label.site for label in self.labels if label.primary), None)
        culprit = more.pop("culprit", primary)
        unknown = missing.culprit if culprit is None else None
        unknown = missing.origin if unknown is None and origin is None else unknown
        guilty = [n.id for n in self._nodes if n.label is not None and self.labels[n.label].primary]
        for node in (node for node in self._nodes if node.role == "configured" and guilty):
            self.link(node.id, guilty[0])
        if "backward" in more:
            cause = next((node for node in self._nodes if node.id in guilty), None)
            more["backward"] = pictures.with_cause(more["backward"], self.labels, cause)
        more["notes"] = tuple(filter(None, more.get("notes", ())))
        more |= words._asdict() | {"unknown": unknown or "", "incomplete": unknown is not None}
        more |= {
            "labels": tuple(self.labels),
            "chain": Graph(tuple(self._nodes), tuple(self._edges)),
        }
        return Finding("", culprit=culprit, origin=origin, situation=situation, **more)


def with_frame(site: Site | None, frame: Frame) -> Site:
    """A site one call deeper."""
    return dataclasses.replace(site, frames=(*site.frames, frame)) if site else Site((frame,))
