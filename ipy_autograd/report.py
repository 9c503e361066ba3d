"""A diagnosis as frozen plain data. Nothing here holds a tensor, a frame or a graph node."""

from __future__ import annotations

import copy
import dataclasses
import types
import typing
from dataclasses import dataclass
from typing import Any

from .needs import ReplayNeeds

SCHEMA = 1
MAX_SUSPECTS = 5

Span = tuple[int, int, int, int]
"""First line, first column, last line, end column: lines as in the editor, columns in characters."""


@dataclass(frozen=True)
class Frame:
    """One line of a stack, in a cell or a file."""

    cell: int | None
    file: str | None
    line: int
    function: str
    source: str
    span: Span | None = None
    library: bool = False
    loop: tuple[tuple[str, str], ...] = ()
    """The enclosing loops' variables, with their values at the time."""

    package: str = ""
    """For a line of an installed package, its import name."""

    @property
    def place(self) -> tuple[int | None, str | None, int]:
        return self.cell, self.file, self.line


@dataclass(frozen=True)
class Site:
    """Where something happened: frames from outermost to innermost, without plumbing."""

    frames: tuple[Frame, ...]
    module: str | None = None
    """The innermost running `nn.Module`, such as "Linear `model.layers.4`"."""
    module_type: str = ""
    module_path: str = ""

    @property
    def user_frame(self) -> Frame:
        """The innermost frame of the user's own code, or the innermost one if none is."""
        return next((f for f in reversed(self.frames) if not f.library), self.frames[-1])

    @property
    def iteration(self) -> str:
        return ", ".join(f"{name}={value}" for f in self.frames for name, value in f.loop)


@dataclass(frozen=True)
class Lines:
    """The line that was seen to make a condition true, or else the lines that may have."""

    site: Site | None = None
    suspects: tuple[Site, ...] = ()


@dataclass(frozen=True)
class Label:
    """One event of the story. A finding lists its labels in the order in which they happened."""

    role: str
    text: str
    site: Site
    primary: bool = False


@dataclass(frozen=True)
class TensorFacts:
    """What the report says of one tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    version: int | None = None
    saved_version: int | None = None
    views: tuple[str, ...] = ()
    """The ops that lead from the base to the tensor in question."""


@dataclass(frozen=True)
class Node:
    """A box of a graph."""

    id: str
    role: str
    title: str
    subtitle: str = ""
    label: int | None = None
    """Index into the finding's labels."""
    details: tuple[tuple[str, str], ...] = ()
    group: str = ""
    """Title of the box around the node."""
    fold: str = ""
    """"summary" shows only while folded, "detail" only while unfolded."""
    site: Site | None = None
    """Where it was made, for a node that has no label."""


@dataclass(frozen=True)
class Edge:
    """An arrow of a graph. A broken one is where things go wrong."""

    source: str
    target: str
    text: str = ""
    broken: bool = False


@dataclass(frozen=True)
class Graph:
    """A picture of a finding."""

    nodes: tuple[Node, ...] = ()
    edges: tuple[Edge, ...] = ()


@dataclass(frozen=True)
class Region:
    """The part of a storage that one tensor covers."""

    role: str
    title: str
    runs: tuple[tuple[int, int], ...]
    """Half-open ranges of the map's cells."""
    ranges: tuple[tuple[int, int, int], ...] = ()
    """In a map by axes, the start, the stop and the step along each axis."""
    is_bound: bool = False
    """The tensor's elements lie within what is drawn, and need not be all of it."""


@dataclass(frozen=True)
class MemoryMap:
    """A storage, drawn by the axes of `shape` if it has one, and otherwise as cells.

    A cell is one element. Only in reports of earlier releases does it stand for `scale` of them.
    """

    name: str
    cells: int
    columns: int
    scale: int
    regions: tuple[Region, ...]
    note: str
    crossed: tuple[tuple[int, int], ...] | None = None
    """The cells with an element that both tensors use, or that one tensor uses at several indices."""
    row: int = 0
    """How many elements a row of the base has, if it has rows."""
    total: int = 0
    """If the map shows only the start of the storage, how many elements that has."""
    shape: tuple[int, ...] = ()
    shared: int | None = None
    """How many elements both tensors use, or one uses at several indices, if that is known."""
    shared_ranges: tuple[tuple[int, int, int], ...] = ()
    """In a map by axes, those elements, if they make one slice."""


@dataclass(frozen=True)
class Edit:
    """The whole new text of one cell or file."""

    cell: int | None
    file: str | None
    source: str
    diff: str = ""
    first_line: str = ""
    """Of the cell before the edit: its execution count changes with each run."""
    code: str = ""
    """For a file, the definitions or statements that change, as they are to be."""
    patch: str = ""
    """For a file, the edit as `git apply` takes it when run in `folder`."""
    folder: str = ""
    encoding: str = "utf-8"
    """That of the file, in which the patch must be saved too."""
    replacements: tuple[tuple[str, str], ...] = ()
    """For a file of the user's, the edit as `edit_file` takes it: old lines, and the new ones."""
    checksum: str = ""
    """Of the file's text before the edit."""


@dataclass(frozen=True)
class FixStep:
    """Code to run now, in the session that failed."""

    source: str
    note: str = ""


@dataclass(frozen=True)
class Fix:
    """Edits that end a fault, graded by their trial."""

    title: str
    grade: str
    edits: tuple[Edit, ...]
    note: str = ""
    """How the maths changes, or why the fix is untried."""
    steps: tuple[FixStep, ...] = ()
    """What makes the edits take effect in the session that failed, and continues its run."""
    loses: str = ""
    """What the steps cannot keep of the training so far."""
    stale: str = ""
    """Why the steps may no longer suit the session."""
    trial: str = ""
    """What its trial ran and compared."""


@dataclass(frozen=True)
class Facts:
    """What a diagnosis hands to its fixers, besides the sites."""

    op: str = ""
    count: int = 0
    names: tuple[str, ...] = ()
    """Code for the objects involved, in an order that the rule knows."""


@dataclass(frozen=True)
class Sample:
    """The size of the loss and the norm of the gradients at one backward pass; None if not finite."""

    step: int
    loss: float | None
    gradient: float | None


@dataclass(frozen=True)
class Part:
    """The bytes that one block of a model has of a holder's."""

    name: str
    bytes: int


@dataclass(frozen=True)
class Holder:
    """What keeps some of a device's memory. Each byte has one holder."""

    role: str
    """One of weights, gradients, optimizer, activations, tensors and other."""
    name: str
    bytes: int
    site: Site | None = None
    title: str = ""
    """What it is, in words."""
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes of the device that the holders share."""

    device: str
    total: int
    allocated: int
    """The sum of the holders."""
    reserved: int
    """With what the allocator keeps for later."""
    others: int
    """Those of other processes."""
    requested: int = 0
    """Those of the allocation that failed."""


@dataclass(frozen=True)
class Finding:
    """One fault: its lines, its explanation, its pictures and its fixes."""

    kind: str
    headline: str
    culprit: Site | None = None
    origin: Site | None = None
    fixes: tuple[Fix, ...] = ()
    situation: str = ""
    why: str = ""
    advice: str = ""
    unknown: str = ""
    """What could not be established, if anything."""
    evidence: str = ""
    """"recorded", "replayed" or "inferred"; empty in reports of the first release."""
    suspects: tuple[Site, ...] = ()
    """Where there is no culprit: the lines that it could be."""
    is_hint: bool = False
    """The behaviour may be on purpose."""
    incomplete: bool = False
    """The finding lacks a site, which a replay may find."""
    lesson: str = ""
    facts: Facts = Facts()
    notes: tuple[str, ...] = ()
    labels: tuple[Label, ...] = ()
    tensors: tuple[TensorFacts, ...] = ()
    carriers: tuple[str, ...] = ()
    """Variables and attributes that carry an old graph into new work. "[:]" ends a sequence."""
    chain: Graph = Graph()
    backward: Graph = Graph()
    memory: MemoryMap | None = None
    history: tuple[Sample, ...] = ()
    """The passes that led up to it."""
    needs: ReplayNeeds = dataclasses.field(default=ReplayNeeds(), compare=False, repr=False)
    """What a replay must do to complete it. This is not saved."""
    usage: tuple[tuple[Holder, ...], DeviceMemory] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )
    """What it has found out for its report's `holders` and `device_memory`."""

    def site(self, role: str) -> Site | None:
        return next((label.site for label in self.labels if label.role == role), None)


@dataclass(frozen=True)
class Answer:
    """One cell of the table of modules."""

    text: str
    is_no: bool = False
    reason: str = ""
    site: Site | None = None


@dataclass(frozen=True)
class ModuleRow:
    """Parameters that all get the same answers: a module, or like parts of several."""

    name: str
    tensors: int
    elements: int
    requires_grad: Answer
    gradient: Answer
    optimizer: Answer
    moved: Answer


@dataclass(frozen=True)
class LayerSizes:
    """The norm of one layer's gradient, and that of its latest update over that of its weights.

    Each is None if it is not known or not finite.
    """

    name: str
    gradient: float | None
    update: float | None


@dataclass(frozen=True)
class Term:
    """One of the terms that were added up to a loss."""

    source: str
    site: Site | None
    value: float | None
    """Its share of the loss, with its constant factors. None if that is not known or not finite."""
    gradients: dict[str, float | None]
    """By module, the norm of its gradient. None if that is not finite."""
    opposes: tuple[str, ...] = ()
    """The sources of the terms whose gradients point against its own."""


@dataclass(frozen=True)
class Dependence:
    """How strongly some outputs of a probe depend on some inputs, along one axis."""

    axis: str
    """"sample" or "position"."""
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    sizes: tuple[tuple[float, ...], ...]
    """For each output, how much it changes with each input, relative to the largest in its row."""
    length: int = 0
    """The size of the axis, of which `outputs` and `inputs` may be only a part."""

    def must_be_empty(self, output: int, given: int) -> bool:
        return given != output if self.axis == "sample" else given > output


@dataclass(frozen=True)
class Error:
    """The exception that the run raised."""

    type: str
    message: str


@dataclass(frozen=True)
class Replay:
    """What came of running the cells again."""

    status: str = "not-needed"
    reason: str = ""
    cells: tuple[int, ...] = ()
    seconds: float = 0.0
    offer: str = ""
    """What `%autograd_replay` would do that the automatic replay did not."""
    restored: bool = True
    verified: bool = True
    """After the rollback, each tensor in reach was compared with what it had held."""


@dataclass(frozen=True)
class BadStep:
    """The first step that was not finite, and what is kept of the training before it, in sentences."""

    when: str
    state: str
    unkept: str = ""
    bytes: int = 0
    """The size of the copy."""
    can_rewind: bool = False


@dataclass(frozen=True)
class Environment:
    """The versions that a run used, and the devices of its tensors."""

    python: str
    torch: str
    ipy_autograd: str
    device: str


@dataclass(frozen=True)
class Report:
    """All that is known of one run."""

    error: Error | None = None
    replay: Replay = Replay()
    findings: tuple[Finding, ...] = ()
    checked: str = ""
    """For a recorded run: how much was looked at."""
    notes: tuple[str, ...] = ()
    """What the recorder did not see."""
    anomaly_warning: str = ""
    hints: tuple[Finding, ...] = ()
    """What may be on purpose. A hint fails no test, and sets no exit status."""
    next_step: str = ""
    """What to do about a failure that is not explained yet."""
    modules: tuple[ModuleRow, ...] = ()
    """The table of `%autograd_why`."""
    layers: tuple[LayerSizes, ...] = ()
    """The data of the plot of `%autograd_why`."""
    dependences: tuple[Dependence, ...] = ()
    """The pictures of a probe."""
    ended_by: str = ""
    """The type of the exception that cut a recorded run short, if it was not autograd's."""
    environment: Environment | None = None
    unchecked: str = ""
    """For a recorded run or a probe: what it showed, and what it had no chance to show."""
    silenced: int = 0
    """How many findings and hints an `# autograd: ignore[kind]` comment has left out."""
    doubts: tuple[str, ...] = ()
    """For a recorded training: the weights that did not learn, or were not seen to, in sentences."""
    is_learning: bool = False
    """Every weight of a recorded training is accounted for."""
    terms: tuple[Term, ...] = ()
    """The grid of `%autograd_why`."""
    bad_step: BadStep | None = None
    holders: tuple[Holder, ...] = ()
    """What holds the memory of a device, largest first."""
    device_memory: DeviceMemory | None = None

    def to_dict(self) -> dict[str, object]:
        """The report as plain JSON data."""
        return {"schema": SCHEMA, **_dump(self)}

    @classmethod
    def from_dict(cls, data: dict[str, object]) -> Report:
        """Read what `to_dict` gave. Unknown keys are ignored."""
        schema = data.get("schema") if isinstance(data, dict) else None
        if schema != SCHEMA:
            raise ValueError(f"not an ipy_autograd report of schema {SCHEMA} (found {schema!r})")
        try:
            return _load(cls, _migrated(data))
        except (TypeError, AttributeError) as problem:
            raise ValueError(f"malformed ipy_autograd report: {problem}") from problem

    def __str__(self) -> str:
        from .render.text import to_text  # the one import that points up

        return to_text(self)

    def __repr__(self) -> str:
        return f"<Report: {'; '.join(f.headline for f in self.findings) or 'no findings'}>"


def _migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 described a fix by whole cells. This gives such a fix the same as steps."""
    data = copy.deepcopy(data)
    for fix in (fix for finding in data.get("findings", ()) for fix in finding.get("fixes", ())):
        if "steps" in fix:
            continue
        steps = fix["steps"] = []
        if reset := fix.get("reset"):
            steps.append({"source": reset, "note": f"Run `{'; '.join(reset.splitlines())}` once."})
        if fix.get("zero_grad"):
            steps.append({"source": "", "note": "Zero the gradients that the failed run left."})
        repaired = {edit["cell"]: edit["source"] for edit in fix["edits"]}
        for cell in fix.get("rerun", ()):
            steps.append({"source": repaired.get(cell, ""), "note": f"Run cell {cell} again."})
        if names := ", ".join(f"`{name}`" for name in fix.get("remakes", ())):
            fix["loses"] = f"That builds {names} anew: save any trained weights first."
    return data


def _dump(value: object) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            f.name: _dump(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare
        }
    return [_dump(item) for item in value] if isinstance(value, tuple) else value


def _load(hint: object, value: Any) -> Any:
    if value is None:
        return None
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return _load(typing.get_args(hint)[0], value)
    if typing.get_origin(hint) is tuple:
        return tuple(_load(typing.get_args(hint)[0], item) for item in value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        return hint(**{k: _load(hints[k], v) for k, v in value.items() if k in hints})
    return value
