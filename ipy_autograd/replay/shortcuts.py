"""For a failure late in a long run: the last iteration or call again, from the failed frames."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from ..code import syntax
from ..code.source import Role, Sources, Unit, entries, role_of
from .running import Plan, compile_unit
from .workspace import Workspace

_MAX_PASSES = 12
"""A piece that gets through this many backward passes has started the training over."""
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_Piece = tuple[str, types.FunctionType, Sequence[object], dict[str, object]]
"""A description, and a function with its arguments and keywords."""


def plans(error: BaseException, workspace: Workspace) -> Iterator[Plan]:
    """Innermost first: a loop's body once, then twice, then the whole call."""
    sources = workspace.sources
    stack = sources.stack_of(error.__traceback__)[::-1]
    shown = [
        entry
        for entry in entries(error.__traceback__)
        if role_of(entry.tb_frame.f_code.co_filename) is not Role.NOISE
    ]
    for depth, entry in reversed(list(enumerate(shown))):
        frame = entry.tb_frame
        if frame.f_code.co_flags & _RESUMABLE and frame.f_code.co_name != "<module>":
            continue
        outer = sources.frames(stack[:depth][::-1])
        pieces = _loop_bodies(frame, sources.line_of(frame.f_code, entry.tb_lasti), sources)
        for description, function, arguments, keywords in itertools.chain(pieces, _call(frame)):
            piece = functools.partial(function, *arguments, **keywords)
            yield Plan(
                workspace.cells[-1:], False, {}, piece, description, [piece], outer, _MAX_PASSES
            )


def _loop_bodies(frame: types.FrameType, line: int, sources: Sources) -> Iterator[_Piece]:
    unit = sources.locate(frame.f_code)[0]
    if unit.library or unit.tree is None:
        return
    scope, path = syntax.path_in_scope(unit.tree, line)
    is_module = not frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if not is_module and getattr(scope, "name", None) != frame.f_code.co_name:
        return  # a comprehension or a lambda
    loops = [(i, s) for i, s in enumerate(path[:-1]) if isinstance(s, (ast.For, ast.While))]
    for (index, loop), times in itertools.product(reversed(loops), (1, 2)):
        body: list[ast.stmt] = [_repeated(loop, times)]
        for outer in reversed(path[:index]):  # `no_grad` and `autocast` must still apply
            if isinstance(outer, ast.With):
                body = [ast.copy_location(ast.With(outer.items, body), outer)]
        try:
            function, keywords = _as_function(body, scope, frame, unit, sources, is_module)
        except SyntaxError:
            continue
        count = "iteration" if times == 1 else "iteration twice"
        yield f"the last {count} of the loop at line {loop.lineno}", function, (), keywords


def _repeated(loop: syntax.Loop, times: int) -> ast.stmt:
    turn = syntax.REPEAT if times > 1 else "_ipy_autograd_turn"
    header: Any = ast.parse(f"for {turn} in {(0,) * times}: pass").body[0]
    for node in ast.walk(header):
        ast.copy_location(node, loop)
    header.body = loop.body
    return header


def _as_function(
    body: list[ast.stmt],
    scope: Any,
    frame: types.FrameType,
    unit: Unit,
    sources: Sources,
    is_module: bool,
) -> tuple[types.FunctionType, dict[str, object]]:
    if is_module:
        code = compile_unit(unit, sources, ast.Module(body, []))
        if code.co_flags & _RESUMABLE:
            raise SyntaxError("top-level await")
        return types.FunctionType(code, frame.f_globals), {}
    variables = {name: value for name, value in frame.f_locals.items() if name.isidentifier()}
    header: Any = ast.parse(f"def {scope.name}({', '.join(variables)}): pass").body[0]
    for node in ast.walk(header):
        ast.copy_location(node, scope)
    declared = [copy.copy(n) for n in syntax.walk_scope(scope) if isinstance(n, ast.Global)]
    header.body = [*declared, *body]
    module = compile_unit(unit, sources, ast.Module([header], []))
    code = next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=frame.f_code.co_qualname)
    return types.FunctionType(code, frame.f_globals), variables


def _call(frame: types.FrameType) -> Iterator[_Piece]:
    """The frame's function, with its arguments as they are now."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or code.co_name.endswith("comp>"):
        return
    names, star, stars, variables = inspect.getargvalues(frame)
    if any(
        name not in variables for name in (*names, *code.co_freevars, *filter(None, (star, stars)))
    ):
        return
    cells = tuple(types.CellType(variables[name]) for name in code.co_freevars)
    function = types.FunctionType(code, frame.f_globals, closure=cells)
    arguments = [variables[name] for name in names[: code.co_argcount]]
    keywords = {name: variables[name] for name in names[code.co_argcount :]}
    arguments += variables[star] if star else ()
    keywords |= variables[stars] if stars else {}
    yield f"the last call of `{code.co_name}`", function, arguments, keywords
