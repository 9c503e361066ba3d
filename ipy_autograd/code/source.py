"""Cells, files and frames: where a piece of code came from, and what counts as noise."""

from __future__ import annotations

import ast
import contextlib
import difflib
import dis
import enum
import functools
import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..patches import loaded
from ..report import Frame, Span
from . import syntax

StackEntry = tuple[types.CodeType, int, tuple[tuple[str, object], ...]]
"""One frame of a stack, without the frame: code, instruction offset and loop variables."""
Stack = tuple[StackEntry, ...]
"""Entries from innermost to outermost."""
_FOR_ITER = dis.opmap["FOR_ITER"]

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_KERNEL = ("IPython", "ipykernel", "traitlets", "decorator")
_CHANGED = "# this file has changed since it was imported\n"
_PLUMBING_FILES = ("contextlib.py", "runpy.py", "functools.py", "copy.py")


class Role(enum.Enum):
    """Whose code a file is."""

    NOISE = "kernel and torch plumbing, and our own code"
    LIBRARY = "an installed package, which is shown"
    USER = "a cell, or a file outside the installed packages"


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def is_torch(filename: str) -> bool:
    torch_file = loaded("torch:__file__")
    return bool(torch_file) and filename.startswith(os.path.dirname(torch_file) + os.sep)


def _caseless(path: str) -> str:
    return path.lower().replace("/", "\\") if os.sep == "\\" else path


@functools.cache
def _standard_folders() -> frozenset[str]:
    """Homebrew's Python reaches its library through a link, and Windows spells it `Lib` or `lib`."""
    folders = sysconfig.get_paths()["stdlib"], os.path.dirname(inspect.getfile.__code__.co_filename)
    spellings = (*folders, *map(os.path.realpath, folders))
    return frozenset(_caseless(os.path.join(folder, "")) for folder in spellings)


def role_of(filename: str) -> Role:
    if is_ours(filename) or is_torch(filename):
        return Role.NOISE
    if filename.startswith(("<frozen", "<decorator-gen", "<eval_with_key", "<string>")):
        return Role.NOISE
    for marker in ("site-packages", "dist-packages"):
        if inside := filename.partition(os.sep + marker + os.sep)[2]:
            package = inside.partition(os.sep)[0].removesuffix(".py")
            return Role.NOISE if package in _KERNEL else Role.LIBRARY
    for folder in _standard_folders():
        if (name := _caseless(filename)).startswith(folder):
            return Role.NOISE if name[len(folder) :] in _PLUMBING_FILES else Role.LIBRARY
    if package := installed_elsewhere(filename):
        return Role.NOISE if package in _KERNEL else Role.LIBRARY
    return Role.NOISE if "torchinductor_" in filename else Role.USER


def installed_elsewhere(filename: str) -> str:
    """The package of a file that pip installed outside `site-packages`, as with `--target`."""
    for folder in _folders_above(filename):
        inside = filename[len(folder) + 1 :]
        if inside.replace(os.sep, "/") in _installed_in(folder):
            return inside.partition(os.sep)[0].removesuffix(".py")
    return ""


def package_of_file(filename: str) -> str:
    """The import name of the installed package that a file belongs to, if any."""
    _, found, inside = filename.replace("\\", "/").rpartition("-packages/")
    return inside.partition("/")[0].removesuffix(".py") if found else installed_elsewhere(filename)


@functools.lru_cache(4096)
def _folders_above(filename: str) -> tuple[str, ...]:
    """The folders around a file into which a package was installed."""
    parents = map(str, Path(filename).parents) if os.path.isabs(filename) else ()
    return tuple(filter(_installed_in, parents))


@functools.lru_cache(1024)
def _installed_in(folder: str) -> frozenset[str]:
    """The files that the `RECORD`s in a folder list. An editable install lists no source files."""
    records = Path(folder).glob("*.dist-info/RECORD")
    with contextlib.suppress(OSError):
        lines = (line for record in records for line in record.read_text("utf-8").splitlines())
        return frozenset(line.partition(",")[0] for line in lines)
    return frozenset()


def modules_from(path: str) -> list[types.ModuleType]:
    """The imported modules that were loaded from a file."""
    modules = (m for m in list(sys.modules.values()) if type(m) is types.ModuleType)
    return [module for module in modules if vars(module).get("__file__") == path]


def function_name(name: str) -> str:
    """Colab's IPython names each statement of a cell "<cell line: N>", where others say "<module>"."""
    return "<module>" if name.startswith("<cell line") else name


def is_users(code: types.CodeType) -> bool:
    return role_of(code.co_filename) is Role.USER


def is_users_module(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and role_of(file) is Role.USER


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or (module is not None and is_users_module(module))


@dataclass(frozen=True)
class Unit:
    """A cell or a file, with its text as the editor shows it."""

    cell: int | None
    file: str | None
    text: str
    library: bool = False

    @property
    def is_outdated(self) -> bool:
        """Whether this unit stands for a file's text as it was imported, which is gone."""
        return self.text.startswith(_CHANGED)

    @functools.cached_property
    def python(self) -> str | None:
        return self.text if self.cell is None else syntax.as_python(self.text)

    @functools.cached_property
    def tree(self) -> ast.Module | None:
        try:
            return None if self.python is None else syntax.parse(self.python)
        except (SyntaxError, ValueError):
            return None

    @functools.cached_property
    def code(self) -> types.CodeType | None:
        try:
            return syntax.compiled(self.tree or "")
        except SyntaxError:
            return None

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    def line(self, number: int) -> str:
        return self._lines[number - 1].rstrip("\r") if 0 < number <= len(self._lines) else ""

    def column(self, line: int, offset: int) -> int:
        """Python counts columns in UTF-8 bytes; we count characters."""
        return len(self.line(line).encode()[:offset].decode(errors="ignore"))

    def span_of(self, node: Any) -> Span:
        start, end = node.lineno, node.end_lineno
        return (
            start,
            self.column(start, node.col_offset),
            end,
            self.column(end, node.end_col_offset),
        )

    def node_at(self, frame: Frame) -> ast.AST | None:
        """The expression or statement that a frame was running."""
        path = syntax.path_to(self.tree, frame.line) if self.tree else []
        if not path or frame.span is None or self.tree is None:
            return path[-1] if path else None
        return self._innermost(frame.line, frame.span) or path[-1]

    def _innermost(self, line: int, span: Span) -> ast.AST | None:
        assert self.tree is not None
        path = syntax.path_to(self.tree, line)
        headers = [node for node in path[:-1] if node.lineno == line]  # as in `if x: y += 1`
        best = None
        for statement in (*headers, *syntax.statements_at(self.tree, line)):
            for node in ast.walk(statement):  # breadth first, so the last match is the innermost
                if isinstance(node, (ast.expr, ast.stmt)) and node.end_lineno == span[2]:
                    found = self.span_of(node)
                    if found[3] == span[3] and found[:2] <= span[:2]:
                        best = node
        return best


CellFinder = Callable[[types.CodeType], "tuple[Unit, int] | None"]


class Sources:
    """Finds the unit behind a code object, and the shift from its line numbers to the editor's."""

    _serial = itertools.count()

    def __init__(self, find_cell: CellFinder = lambda code: None) -> None:
        self._find_cell = find_cell
        self._virtual: dict[str, Unit] = {}
        self._located: dict[int, tuple[types.CodeType, Unit, int]] = {}
        self._files: dict[str, Unit] = {}
        self._nodes: dict[int, ast.AST | None] = {}
        self._units: dict[int, tuple[Frame, Unit]] = {}  # by id: an edited cell has equal frames

    def afresh(self) -> Sources:
        return Sources(self._find_cell)

    def filename_for(self, unit: Unit) -> str:
        """A name under which to compile a unit, so that its frames lead back to exactly it."""
        name = f"<replay-{next(self._serial)}>"
        self._virtual[name] = unit
        lines = (unit.python or "").splitlines(keepends=True)
        linecache.cache[name] = (len(unit.text), None, lines, name)
        return name

    def adopt(self, code: types.CodeType, unit: Unit) -> None:
        """Make code that was compiled under a real file name lead back to another text of that file."""
        self._located[id(code)] = code, unit, 0
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                self.adopt(inner, unit)

    def close(self) -> None:
        for name in self._virtual:
            linecache.cache.pop(name, None)

    def locate(self, code: types.CodeType) -> tuple[Unit, int]:
        if id(code) not in self._located:
            unit = self._virtual.get(code.co_filename)
            found = (unit, 0) if unit else self._find_cell(code)
            self._located[id(code)] = code, *(found or (self._file_as_loaded(code), 0))
        return self._located[id(code)][1:]

    def _file_as_loaded(self, code: types.CodeType) -> Unit:
        unit = self._file(code.co_filename)
        if unit.library or code.co_name.startswith("<") or not unit.text or _is_rewritten(code):
            return unit
        bare = code.replace(co_consts=(None,) * len(code.co_consts))  # which can always be hashed
        if _still_says(unit, bare):
            return unit
        last = max(line or 0 for *_, line in code.co_lines())
        return Unit(None, unit.file, _CHANGED * last)

    def _file(self, name: str) -> Unit:
        if name not in self._files:
            text = "".join(linecache.getlines(name))
            self._files[name] = _file_unit(name, text)
        return self._files[name]

    def unit_of(self, frame: Frame) -> Unit:
        """The unit that a frame made by `frames` came from."""
        return self._units[id(frame)][1]

    def node_at(self, frame: Frame) -> ast.AST | None:
        if id(frame) not in self._nodes:
            self._nodes[id(frame)] = self.unit_of(frame).node_at(frame)
        return self._nodes[id(frame)]

    def line_of(self, code: types.CodeType, lasti: int) -> int:
        lines = (line for start, end, line in code.co_lines() if start <= lasti < end)
        return (next(lines, None) or code.co_firstlineno) + self.locate(code)[1]

    def loop_names(self, code: types.CodeType, lasti: int) -> tuple[str, ...]:
        """The variables of the loops around an instruction, outermost first."""
        unit = self.locate(code)[0]
        if unit.library or _FOR_ITER not in code.co_code[::2] or unit.tree is None:
            return ()
        if syntax.REPEAT in (*code.co_names, *code.co_varnames):
            return ()  # the variables stand still, so they would give each turn the same count
        line = self.line_of(code, lasti)
        path = syntax.path_in_scope(unit.tree, line)[1]
        loops = [s for s in path if isinstance(s, ast.For) and line >= s.body[0].lineno]
        return tuple(n for loop in loops for n in syntax.names_in(loop.target) if n != "_")

    def frame_at(self, unit: Unit, node: ast.AST, function: str) -> Frame:
        """A frame that points at a piece of syntax."""
        span = unit.span_of(node)
        return self._frame(unit, span[0], function, span, ())

    def frames(self, stack: Stack, exact: bool = True) -> tuple[Frame, ...]:
        """Without `exact`, only the line of the innermost step is known, not its expression."""
        frames = []
        for depth, (code, lasti, loop) in reversed(list(enumerate(stack))):
            unit, shift = self.locate(code)
            line = self.line_of(code, lasti)
            source = unit.line(line).lstrip()
            if unit.text and not source.startswith("%%") and (line > 0):
                plain = not source.startswith(("%", "!", "#")) or code.co_filename in self._virtual
                span = _span(code, lasti, unit, shift) if plain and (exact or depth) else None
                name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
                values = tuple((n, repr(v)) for n, v in loop)
                frames.append(self._frame(unit, line, name, span, values))
        return tuple(frames)

    def frames_from_text(self, stack: list[str]) -> tuple[Frame, ...]:
        """From a stack as `traceback.format_stack` gives it, starting at the user's code."""
        frames: list[Frame] = []
        for file, line, name in re.findall(
            r'(?m)^  File "(.*)", line (\d+), in (.*)', "".join(stack)
        ):
            role = role_of(file)
            if role is Role.USER or (frames and role is Role.LIBRARY):
                unit, shift = self.locate(compile("", file, "exec"))
                frames.append(self._frame(unit, int(line) + shift, name, None, ()))
        return tuple(frames)

    def _frame(
        self, unit: Unit, line: int, name: str, span: Span | None, loop: tuple[tuple[str, str], ...]
    ) -> Frame:
        name = function_name(name)
        source, package = unit.line(line), package_of_file(unit.file or "")
        frame = Frame(unit.cell, unit.file, line, name, source, span, unit.library, loop, package)
        self._units[id(frame)] = frame, unit
        return frame

    def stack_of(self, traceback: types.TracebackType | None) -> Stack:
        steps = []
        for entry in entries(traceback):
            code = entry.tb_frame.f_code
            if role_of(code.co_filename) is not Role.NOISE:
                names = self.loop_names(code, entry.tb_lasti)
                loop = loop_values(names, entry.tb_frame.f_locals) if names else ()
                steps.append((code, entry.tb_lasti, loop))
        return tuple(reversed(steps))


@functools.lru_cache(256)
def _file_unit(name: str, text: str) -> Unit:
    """Shared between sessions, so that a test suite parses each file once."""
    return Unit(None, name, text, role_of(name) is not Role.USER)


def _is_rewritten(code: types.CodeType) -> bool:
    """Whether `torch.compile` has made it, of a function whose names it no longer has."""
    names = code.co_name, *code.co_names
    return any(name.startswith(("torch_dynamo_", "__compiled_fn", "__resume_at")) for name in names)


@functools.lru_cache(4096)
def _still_says(unit: Unit, code: types.CodeType) -> bool:
    """Whether a file's text fits a function that was loaded from it. Import hooks may add to it."""

    def names_by_line(function: types.CodeType) -> set[tuple[int | None, str]]:
        lines = {
            at: line for start, end, line in function.co_lines() for at in range(start, end, 2)
        }
        named = (
            i for i in dis.get_instructions(function) if i.opcode in dis.hasname + dis.haslocal
        )
        return {(lines.get(i.offset), i.argval) for i in named if isinstance(i.argval, str)}

    pending = [unit.code] if unit.code else []
    for function in pending:
        if (function.co_name, function.co_firstlineno) == (code.co_name, code.co_firstlineno):
            rewritten = any(name.startswith("@") for name in code.co_varnames)  # by pytest
            return rewritten or names_by_line(function) <= names_by_line(code)
        pending += [c for c in function.co_consts if isinstance(c, types.CodeType)]
    return False


@functools.lru_cache(32)
def line_changes(old: str, new: str) -> list[tuple[str, int, int, int, int]]:
    """Difflib's opcodes for the lines of two texts. The common start and end are cut off first,
    because difflib takes long over a whole file."""
    before, after = old.split("\n"), new.split("\n")
    head = len(os.path.commonprefix([before, after]))
    tail = len(os.path.commonprefix([before[head:][::-1], after[head:][::-1]]))
    end, last = len(before) - tail, len(after) - tail
    matcher = difflib.SequenceMatcher(None, before[head:end], after[head:last], autojunk=False)
    middle = [(tag, *(n + head for n in places)) for tag, *places in matcher.get_opcodes()]
    return [("equal", 0, head, 0, head), *middle, ("equal", end, len(before), last, len(after))]  # type: ignore[list-item]


@functools.lru_cache(8)
def unedited_lines(old: str, new: str) -> dict[int, int]:
    """For each line that an edit left alone, the number that it had."""
    blocks = (change[1:] for change in line_changes(old, new) if change[0] == "equal")
    return {
        first + n + 1: start + n + 1 for start, end, first, _ in blocks for n in range(end - start)
    }


def line_after_edit(old: str, new: str, line: int) -> int:
    """Where a line is after an edit. If the edit changed or moved it, the line that is most like it."""
    lines, text = new.split("\n"), old.split("\n")[line - 1].strip()
    changes = line_changes(old, new)
    for tag, start, end, first, _ in changes:
        if tag == "equal" and start < line <= end:
            return first + line - start
    added = [n for tag, _, _, first, last in changes if tag != "equal" for n in range(first, last)]
    likeness = {n: difflib.SequenceMatcher(None, text, lines[n].strip()).ratio() for n in added}
    return max(likeness, key=likeness.__getitem__, default=min(line, len(lines)) - 1) + 1


def unit_name(frame: Frame) -> str:
    return f"cell {frame.cell}" if frame.file is None else os.path.basename(frame.file)


def clear(frame: types.FrameType) -> None:
    """Let go of the variables of a function that has ended."""
    with contextlib.suppress(RuntimeError):
        frame.clear()
        frame.f_locals  # noqa: B018  # before Python 3.13, this empties its copy of them


def entries(traceback: types.TracebackType | None) -> Iterator[types.TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def failing_node(entry: types.TracebackType) -> ast.AST | None:
    """The expression or statement that raised, if the source is at hand."""
    import executing

    found = executing.Source.executing(entry)
    return found.node or next(iter(found.statements or ()), None)


def top_level_steps(error: BaseException | None) -> Stack:
    """Where an error left the user's cells. It holds no frame."""
    steps = (
        (entry.tb_frame.f_code, entry.tb_lasti, ())
        for entry in entries(error.__traceback__ if error else None)
        if not entry.tb_frame.f_code.co_flags & inspect.CO_OPTIMIZED
        and role_of(entry.tb_frame.f_code.co_filename) is Role.USER
    )
    return tuple(steps)[::-1]


def loop_values(
    names: tuple[str, ...], variables: Mapping[str, object]
) -> tuple[tuple[str, object], ...]:
    """The variables of a loop that tell one iteration from another at a glance."""
    found: tuple[tuple[str, object], ...] = ()
    for name in names:
        value = variables.get(name)
        if type(value) is int or type(value) is float or (type(value) is str and len(value) < 24):
            found += ((name, value),)
    return found


def _span(code: types.CodeType, lasti: int, unit: Unit, shift: int) -> Span | None:
    if hasattr(code, "co_positions"):
        position: Any = next(itertools.islice(code.co_positions(), lasti // 2, None), (None,))
        if None in position:
            return None
        first, last, start, end = position
    elif node := _executing_node(code, lasti):
        first, last, start, end = node.lineno, node.end_lineno, node.col_offset, node.end_col_offset
    else:
        return None
    first, last = first + shift, last + shift
    return first, unit.column(first, start), last, unit.column(last, end)


def _executing_node(code: types.CodeType, lasti: int) -> Any:
    """Python 3.10 keeps no columns, so `executing` works the expression out from the bytecode."""
    import executing

    line = next((line for start, end, line in code.co_lines() if start <= lasti < end), None)
    frame: Any = types.SimpleNamespace(f_code=code, f_lasti=lasti, f_lineno=line, f_globals={})
    return executing.Source.executing(frame).node if line else None
