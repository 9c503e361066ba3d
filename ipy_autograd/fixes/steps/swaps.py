"""The steps that give the edited code to the objects that exist."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import os
import textwrap
import types
from collections.abc import Iterator, Sequence

from ...code import definitions, syntax
from ...code.definitions import Definition
from ...code.source import Unit, modules_from
from ...render.words import listed
from ..edits.editing import Candidate
from ..edits.live import Live
from .procedure import Piece

_DECORATOR = "ipy_autograd.update_code"


class Swaps:
    """What the edits of one candidate change in functions, and what they change outside them."""

    def __init__(self, candidate: Candidate, live: Live, has_session: bool) -> None:
        self.candidate, self.live, self._has_session = candidate, live, has_session
        self.files = {old.file: new for old, new in candidate.units if old.file}

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        found = list(self._of_files())
        for old, new in self.candidate.units:
            if old.cell and (edited := _edited_functions(old, new)):
                found.append(self._of_cell(new, edited))
        return found

    def _of_files(self) -> Iterator[Piece]:
        """In a notebook, `__main__` may claim the file of a script that `%run` has run."""
        for path in (*self.files, *self.candidate.reloads):
            for module in modules_from(path):
                if module.__name__ != "__main__" or not self._has_session:
                    yield self._of_module(module)

    def _of_module(self, module: types.ModuleType) -> Piece:
        variable = self.live.name_for(module)
        lines = ["import ipy_autograd", *([] if variable else ["import sys"])]
        lines.append(f"{_DECORATOR}({variable or f'sys.modules[{module.__name__!r}]'})")
        return Piece.of_text("\n".join(lines), _note([module.__name__]))

    def _of_cell(self, unit: Unit, edited: dict[definitions.Key, list[Definition]]) -> Piece:
        """A class is given with only its edited methods, so that nothing else of it runs again."""
        first = next(iter(edited.values()))[0]
        body, texts = [syntax.parsed_at("import ipy_autograd", first)], ["import ipy_autograd"]
        if "torch" not in self.live.namespace and "import torch" in self.candidate.new_lines:
            body.append(syntax.parsed_at("import torch", first))
            texts.append("import torch")
        for (*classes, _), nodes in edited.items():
            head = [f"{'    ' * depth}class {name}:" for depth, name in enumerate(classes)]
            source = "\n\n".join(_indented(unit, node, len(classes)) for node in nodes)
            texts.append("\n".join([f"\n@{_DECORATOR}", *head, source]))
            outer = definitions.inside_classes(tuple(classes), *nodes)
            outer = copy.copy(outer)
            # On one line, or else the last line of the function would count as having run.
            decorator = ast.parse(_DECORATOR, mode="eval").body
            ast.increment_lineno(decorator, syntax.first_line(nodes[0]) - 1)
            outer.decorator_list = [decorator, *outer.decorator_list]  # type: ignore[attr-defined]
            body.append(outer)
        note = _note([".".join(key) for key in edited])
        return Piece("\n".join(texts), note, unit, ast.Module(body, []))

    def live_lines(self, variables: Sequence[str]) -> list[str]:
        """The fix's own lines that can run where these variables exist."""
        found, known = [], {*variables, *dir(builtins)}
        for line in self.candidate.live:
            tree = syntax.parse(line)
            if syntax.reads_before_binding(tree.body) <= known:
                found.append(line)
                known |= syntax.bound_by(tree)
        return found

    def preparation(self, without: Sequence[str] = ()) -> list[Piece]:
        """All that applies the edit to the objects that exist. `without` are lines that run elsewhere."""
        lines = [line for line in self.live_lines([*self.live.namespace]) if line not in without]
        if not lines:
            return self.pieces
        shown, *rest = (one for one in "\n".join(lines).splitlines() if one[:7] != "import ")
        more = " and the lines after it" if rest else ""
        note = f"Run `{shown}`{more}, so that the objects in memory match the edit."
        live = Piece.of_text("\n".join(lines), note)
        return [live, *self.pieces] if self.candidate.makes_room else [*self.pieces, live]

    def needs_rebuilding(self) -> str:
        """If an edit cannot reach the objects that exist, a sentence that says so."""
        for old, new in () if self.candidate.live else self.candidate.units:
            where = f"cell {old.cell}" if old.cell else os.path.basename(old.file or "")
            is_imported = old.file and modules_from(old.file)
            if is_imported and not definitions.differ_only_in_functions(old.tree, new.tree):
                return f"This edit takes effect only when {where} is imported again."
            makers = [key[:-1] for key in _edited_functions(old, new) if key[-1] == "__init__"]
            built = [f"a new `{key[-1]}`" for key in makers if key] or [
                f"`{name}`"
                for statement in (edited_statements(old, new) if old.cell else ())
                if isinstance(statement, (ast.Assign, ast.AnnAssign))
                for name in sorted(syntax.bound_by(statement))
                if self.live.is_trained(name)
            ]
            if built:
                return (
                    f"This edit takes effect only when {built[0]} is built, which the steps never "
                    "do. Save what has been learned before you build it."
                )
        return ""


def _note(names: Sequence[str]) -> str:
    return f"Give the objects that exist the new code of {listed(names)}."


def _edited_functions(old: Unit, new: Unit) -> dict[definitions.Key, list[Definition]]:
    """With those of the same name in a class, since a property's setter needs its getter."""

    def functions(unit: Unit) -> list[tuple[definitions.Key, Definition]]:
        found = definitions.functions_in(unit.tree or ast.Pass())
        return [((*classes, node.name), node) for classes, node in found]

    before, edited = {(key, ast.dump(node)) for key, node in functions(old)}, {}
    for key, node in functions(new):
        is_rest = any(syntax.callee(decorator) == "resume" for decorator in node.decorator_list)
        if (key, ast.dump(node)) not in before and not is_rest:  # a rest is only ever continued
            edited[key] = [n for k, n in functions(new) if k == key] if key[1:] else [node]
    return edited


def edited_statements(old: Unit, new: Unit) -> list[ast.stmt]:
    """The top-level statements, other than definitions, that an edit adds, changes or removes."""
    before, after = (
        [s for s in (unit.tree.body if unit.tree else ()) if not isinstance(s, syntax.DEFINITIONS)]
        for unit in (old, new)
    )
    if list(map(ast.dump, before)) == list(map(ast.dump, after)):
        return []
    same = set(map(ast.dump, before)) & set(map(ast.dump, after))
    return [s for s in (*after, *before) if ast.dump(s) not in same] or after


def _indented(unit: Unit, node: Definition, depth: int) -> str:
    """As the user wrote it, unless moving its margin would change a string."""
    lines = (unit.line(n) for n in range(syntax.first_line(node), (node.end_lineno or 0) + 1))
    text = textwrap.indent(textwrap.dedent("\n".join(lines)), "    " * depth)
    tree = Unit(0, None, "if 1:\n" + text if depth else text).tree
    if tree is not None and ast.dump(node) in map(ast.dump, ast.walk(tree)):
        return text
    return ast.unparse(definitions.inside_classes(("_",) * depth, node)).split("\n", depth)[-1]
