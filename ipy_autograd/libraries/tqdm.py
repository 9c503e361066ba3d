"""tqdm's progress bars."""

from __future__ import annotations

import ast

from ..code import syntax
from ..patches import Patches, loaded


def is_bar(value: object) -> bool:
    return type(value).__module__.startswith("tqdm")


def without_bar(node: ast.AST, bars: set[str]) -> str | None:
    """If an expression is a progress bar, the code of what it iterates over.

    `bars` are the variables that hold one.
    """
    if isinstance(node, ast.Name) and node.id in bars:
        return f"{node.id}.iterable"
    if not (isinstance(node, ast.Call) and node.args):
        return None
    given = [ast.unparse(argument) for argument in node.args]
    return {"tqdm": given[0], "trange": f"range({', '.join(given)})"}.get(syntax.callee(node))


def confine_bars(patches: Patches) -> None:
    """Close the bars that are opened before `patches` closes, and let none start a thread."""
    if (tqdm := loaded("tqdm.std:tqdm")) is None:
        return
    patches.set(tqdm, "monitor_interval", 0)
    before = {id(bar) for bar in tqdm._instances}

    def close_new() -> None:
        for bar in list(tqdm._instances):
            if id(bar) not in before:
                bar.close()

    patches.callback(close_new)
