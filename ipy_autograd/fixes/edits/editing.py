"""Edits to a cell or a file that keep its formatting and comments."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ...code import syntax
from ...code.index import Effects, effects_of
from ...code.source import Sources, Unit
from ...patches import LazyModule
from ...report import Edit, Finding, Frame, Site, Span
from .diffs import added_lines, edit_of
from .excerpt import Excerpt, definition_around
from .live import Live
from .tensorhood import Tensorhood
from .versions import carried

if TYPE_CHECKING:
    import libcst as cst
else:
    cst = LazyModule("libcst")  # it takes longer to import than the first facts may

N = TypeVar("N", bound="cst.CSTNode")
Changes = dict[Any, object]
"""For each node to change: its replacement, a list of statements, or a function of the node as
its own children's changes have left it."""


@dataclass(frozen=True)
class Candidate:
    """An edit that may be a fix."""

    title: str
    units: tuple[tuple[Unit, Unit], ...]
    """Each unit that it changes, before and after."""
    maths: str = ""
    """How it is expected to change the maths, if it does."""
    redirects: bool = False
    """The edit sends a write to another tensor, so it must be shown not to lose the write."""
    open_intent: bool = False
    """Whether the write was meant to reach the old tensor is the author's to say."""
    live: tuple[str, ...] = ()
    """Code that does to existing objects what the edit would do only to new ones."""
    covered: frozenset[str] = frozenset()
    """The new lines that need not run today, because `live` stands in for them."""
    needs_trial: bool = False
    """The edit is speculative, and is shown only if its trial passes."""
    is_last_resort: bool = False
    """It works round the fault, so it is offered only if no repair has passed its trial."""
    is_compared: bool = True
    """All its edits lie within the step on which it is compared with the code as written."""
    reloads: tuple[str, ...] = ()
    """Files to load again, though it does not edit them."""
    makes_room: bool = False
    """`live` frees memory, and so runs before all else."""

    def then(self, other: Candidate) -> Candidate:
        units = dict(self.units)
        for before, after in other.units:
            first = next((old for old, new in units.items() if new == before), before)
            units[first] = after
        title = self.title if other.title in self.title else f"{self.title}; {other.title}"
        return Candidate(
            title,
            tuple(units.items()),
            self.maths or other.maths,
            self.redirects or other.redirects,
            all(c.open_intent for c in (self, other) if c.redirects),
            tuple(dict.fromkeys((*self.live, *other.live))),
            self.covered | other.covered,
            self.needs_trial or other.needs_trial,
            self.is_last_resort or other.is_last_resort,
            self.is_compared and other.is_compared,
            self.reloads,
        )

    def edits(self) -> tuple[Edit, ...]:
        ordered = sorted(self.units, key=lambda pair: pair[0].cell or 0)
        return tuple(edit_of(old, new) for old, new in ordered)

    @property
    def new_lines(self) -> set[str]:
        """The lines that must run for the edit to have been tried."""
        return {line for pair in self.units for line in added_lines(*pair)} - self.covered


def merged_candidates(candidates: Sequence[Candidate]) -> Candidate | None:
    """One candidate with the edits of several, each of which was made to the unedited text."""
    units: dict[Unit, Unit] = {}
    for old, new in (pair for candidate in candidates for pair in candidate.units):
        if (moved := carried(old, new, units.get(old, old))) is None:
            return None
        units[old] = moved
    if not candidates:
        return None
    covered = frozenset().union(*(candidate.covered for candidate in candidates))
    return dataclasses.replace(candidates[0], units=tuple(units.items()), covered=covered)


def _applied(module: cst.Module, changes: Mapping[Any, object]) -> cst.Module:
    class Apply(cst.CSTTransformer):
        """Makes the changes, innermost first."""

        def on_leave(self, original: object, updated: object) -> Any:
            change = changes.get(original, updated)
            change = change(updated) if callable(change) else change
            return cst.FlattenSentinel(change) if isinstance(change, list) else change

    return module.visit(Apply())


class Document:
    """A cell or a file as a syntax tree that keeps its formatting."""

    def __init__(self, excerpt: Excerpt, tensors: Tensorhood) -> None:
        from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

        self.unit, self._excerpt, self._tensors = excerpt.unit, excerpt, tensors
        self._plain = Unit(None, None, excerpt.text)
        wrapper = MetadataWrapper(cst.parse_module(excerpt.text), unsafe_skip_copy=True)
        self.module = wrapper.module
        self._positions = wrapper.resolve(PositionProvider)
        self._parents = wrapper.resolve(ParentNodeProvider)

    def span(self, node: cst.CSTNode) -> Span:
        found = self._positions[node]
        return found.start.line, found.start.column, found.end.line, found.end.column

    def parent(self, node: cst.CSTNode) -> Any:
        return self._parents.get(node)

    def ancestors(self, node: cst.CSTNode) -> Iterator[object]:
        while (node := self.parent(node)) is not None:
            yield node

    def nodes(
        self, kind: type[N] | tuple[type[N], ...], within: cst.CSTNode | None = None
    ) -> list[N]:
        """In the order of the source."""
        found = [node for node in self._positions if isinstance(node, kind)]
        inside = [n for n in found if within in (None, n) or within in self.ancestors(n)]
        return sorted(inside, key=self.span)

    def at(self, frame: Frame) -> cst.CSTNode | None:
        """The expression or small statement that a frame was running."""
        node = self.unit.node_at(frame)
        if node is None:
            return None
        wanted = self._excerpt.moved(self.unit.span_of(node))
        kinds = (cst.BaseExpression, cst.BaseSmallStatement, cst.BaseCompoundStatement)
        for found in self.nodes(kinds):
            if self.span(found) == wanted and not isinstance(found, cst.Expr):
                return found
        statements = reversed(self.nodes(cst.BaseStatement))
        return next(
            (s for s in statements if self.span(s)[0] <= wanted[0] <= self.span(s)[2]), None
        )

    def statement_of(self, frame: Frame) -> cst.BaseStatement | None:
        node = self.at(frame)
        return None if node is None else self.statement(node)

    def effects(self, statement: cst.CSTNode) -> Effects:
        """What a statement reads and binds, from the index of the same code."""
        line = self.span(statement)[0]
        path = syntax.path_to(self._plain.tree or ast.Pass(), line)
        return effects_of(next((s for s in path if s.lineno == line), ast.Pass()))

    def statement(self, node: cst.CSTNode) -> cst.BaseStatement:
        """The whole line, or compound statement, that holds a node."""
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, cst.BaseStatement))

    def enclosing(self, node: cst.CSTNode, kind: type[N] | tuple[type[N], ...]) -> N | None:
        """The innermost statement of a kind around a node, within its function."""
        for outer in self.ancestors(node):
            if isinstance(outer, kind):
                return outer
            if isinstance(outer, cst.FunctionDef):
                break
        return None

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node).strip()

    def operand(self, node: cst.CSTNode) -> str:
        """An expression's code, fit to have a method called on it."""
        is_atom = may_be_tensor(node) or isinstance(
            node, (cst.BaseNumber, cst.List, cst.BaseString)
        )
        is_bracketed = isinstance(node, cst.BaseExpression) and node.lpar
        return self.code(node) if is_atom or is_bracketed else f"({self.code(node)})"

    def parse(self, code: str) -> cst.SimpleStatementLine | cst.BaseCompoundStatement:
        return cst.parse_statement(code, self.module.config_for_parsing)

    def parse_small(self, code: str) -> cst.BaseSmallStatement:
        return cst.ensure_type(self.parse(code), cst.SimpleStatementLine).body[0]

    # The edit verbs. Each gives changes, which `|` joins and `candidate` applies.

    def replace(self, node: cst.CSTNode, code: str) -> Changes:
        """Put other code in the place of an expression or a statement."""
        if isinstance(node, cst.BaseExpression):
            return {node: expression(code)}
        is_small = isinstance(node, cst.BaseSmallStatement)
        return {node: self.parse_small(code) if is_small else self.parse(code)}

    def call_on(self, node: cst.CSTNode, call: str) -> Changes:
        """Append a method call, such as `clone()`, to an expression."""
        return self.replace(node, f"{self.operand(node)}.{call}")

    def set_keyword(self, call: cst.Call, name: str, value: str) -> Changes:
        return {call: with_keyword(call, name, value)}

    def insert_after(self, node: cst.CSTNode, *lines: str) -> Changes:
        return {self.statement(node): lambda kept: [kept, *map(self.parse, lines)]}

    def insert_before(self, node: cst.CSTNode, *lines: str) -> Changes:
        return {self.statement(node): lambda kept: [*map(self.parse, lines), kept]}

    def wrap_with(self, node: cst.CSTNode, header: str) -> Changes:
        """Put a statement into a new `with` block."""
        return {self.statement(node): wrapped(self, self.statement(node), header)}

    def remove(self, node: cst.CSTNode) -> Changes:
        return {node: cst.RemovalSentinel.REMOVE}

    def subject(self, node: object) -> cst.BaseExpression | None:
        """The first operand of an op: `x` for `x.sqrt()`, `torch.sqrt(x)`, `sqrt(x)` and `x ** 2`."""
        if isinstance(node, cst.BinaryOperation):
            return node.left
        if not isinstance(node, cst.Call):
            return None
        if isinstance(node.func, cst.Attribute) and not self.is_module(node.func.value):
            return node.func.value
        return node.args[0].value if node.args else None

    def changed(self, changes: Mapping[Any, object]) -> tuple[Unit, Unit]:
        """The unit before and after. An edit that needs torch imports it if the code has not."""
        new = self._excerpt.applied(_applied(self.module, changes).code)
        if new.tree and "torch" in syntax.names_in(new.tree) and not self._tensors.has_torch(new):
            new = _with_import_of_torch(new)
        return self.unit, new

    def candidate(
        self, title: str, changes: Mapping[Any, object], covers: bool = True, **more: Any
    ) -> Candidate:
        """Build a candidate from changes. `more` sets its other fields.

        The candidate needs a trial if it calls a tensor's method on what may be something else. Its
        `live` lines stand in for the new ones, unless `covers` is off.
        """
        pair = self.changed(changes)
        covered = frozenset(added_lines(*pair) if more.get("live") and covers else ())
        subjects = (node for node, new in changes.items() if _is_method_call_on(node, new))
        more["needs_trial"] = more.get("needs_trial") or not all(map(self.is_tensor, subjects))
        return Candidate(title, (pair,), covered=covered, **more)

    def is_module(self, node: cst.CSTNode) -> bool:
        """Whether an expression is an imported module, under whatever name."""
        return self._tensors.is_module(self.unit, self.code(node))

    def name_of(self, module: str) -> str:
        """What this code calls one of torch's modules, such as "torch.nn"."""
        return self._tensors.name_of(self.unit, module)

    def is_model_call(self, call: cst.Call) -> bool:
        return self._tensors.is_model(self.code(call.func))

    @property
    def torch(self) -> str:
        return self.name_of("torch")

    def is_tensor(self, node: cst.CSTNode) -> bool:
        """Whether an expression is known to give a tensor."""
        return self._tensors.holds(self._plain, self.span(node))


def _is_method_call_on(node: cst.CSTNode, new: object) -> bool:
    while isinstance(new, cst.Call) and isinstance(new.func, cst.Attribute):
        method, new = new.func.attr.value, new.func.value
        if new.with_changes(lpar=(), rpar=()).deep_equals(node.with_changes(lpar=(), rpar=())):
            return method != "copy"
    return False


def _with_import_of_torch(unit: Unit) -> Unit:
    assert unit.tree is not None
    body = unit.tree.body[int(ast.get_docstring(unit.tree) is not None) :]
    first = next(s for s in body if getattr(s, "module", None) != "__future__")
    lines, at = unit.text.split("\n"), syntax.first_line(first) - 1
    margin = lines[at][: len(lines[at]) - len(lines[at].lstrip())]
    return dataclasses.replace(
        unit, text="\n".join([*lines[:at], f"{margin}import torch", *lines[at:]])
    )


class Documents:
    """The documents that a finding's fixes may edit."""

    def __init__(
        self, sources: Sources, cells: Sequence[Unit], live: Live, finding: Finding
    ) -> None:
        """`cells` has each cell's latest version, and the failing one last."""
        self.sources = sources
        self.cells = list(cells)
        self.live = live
        self._tensors = Tensorhood(finding, live)
        self._documents: dict[object, Document | None] = {}

    def document(self, unit: Unit, line: int = 0) -> Document | None:
        """A cell, or the part of a file that holds a line."""
        key = unit, definition_around(unit, line)
        if key not in self._documents:
            try:
                self._documents[key] = Document(Excerpt(*key), self._tensors) if unit.tree else None
            except cst.ParserSyntaxError:
                self._documents[key] = None
        return self._documents[key]

    def open(self, frame: Frame) -> tuple[Any, Any]:
        """A frame's document and node, or two Nones."""
        document = self.document(self.sources.unit_of(frame), frame.line)
        node = document and document.at(frame)
        return (document, node) if node is not None else (None, None)

    def open_site(self, site: Site | None) -> tuple[Any, Any]:
        return self.open(site.frames[-1]) if site else (None, None)

    def open_user_line(self, site: Site | None) -> tuple[Any, Any]:
        """The document and the node at the innermost line of the user's own code, or two Nones."""
        return self.open(site.user_frame) if site else (None, None)

    def mentioning(self, word: str, frames: Sequence[Frame] = ()) -> Iterator[Document]:
        """The cells, latest first, and the frames' own files, that contain a word."""
        files = [self.sources.unit_of(f) for f in frames if f.cell is None and not f.library]
        for unit in dict.fromkeys((*reversed(self.cells), *files)):
            lines = (n for n, text in enumerate(unit.text.split("\n"), 1) if word in text)
            yield from filter(None, dict.fromkeys(self.document(unit, line) for line in lines))


Fixer = Callable[[Finding, Documents], Iterator[Candidate]]


def only(fixer: Fixer, *situations: str) -> Fixer:
    return lambda finding, texts: (
        fixer(finding, texts) if finding.situation in situations else iter(())
    )


def redirecting(maths: str, open_intent: bool = True) -> dict[str, Any]:
    return {"maths": maths, "redirects": True, "open_intent": open_intent}


def may_be_tensor(node: object) -> bool:
    return isinstance(node, (cst.Name, cst.Attribute, cst.Subscript, cst.Call))


def expression(code: str) -> cst.BaseExpression:
    return cst.parse_expression(code)


def method_name(node: cst.CSTNode) -> str:
    func = node.func if isinstance(node, cst.Call) else None
    return func.attr.value if isinstance(func, cst.Attribute) else getattr(func, "value", "")


def keyword(call: cst.Call, name: str) -> cst.Arg | None:
    return next((a for a in call.args if a.keyword and a.keyword.value == name), None)


def without_argument(call: cst.Call, argument: cst.Arg) -> cst.Call:
    args = [a for a in call.args if a is not argument]
    if args and call.args[-1] is argument:
        last = {"comma": argument.comma, "whitespace_after_arg": argument.whitespace_after_arg}
        args[-1] = args[-1].with_changes(**last)
    return call.with_changes(args=args)


def with_keyword(call: cst.Call, name: str, value: str) -> cst.Call:
    old = keyword(call, name)
    new = cst.ensure_type(expression(f"f({name}={value})"), cst.Call).args[0]
    args = [a.with_changes(value=new.value) if a is old else a for a in call.args]
    return call.with_changes(args=args if old else [*args, new])


def wrapped(document: Document, statement: Any, header: str) -> cst.With:
    """A statement inside a new `with` block. Its comments stay above."""
    block = cst.ensure_type(document.parse(f"with {header}:\n    pass\n"), cst.With)
    body = cst.IndentedBlock([statement.with_changes(leading_lines=())])
    return block.with_changes(body=body, leading_lines=statement.leading_lines)
