"""Loading and unloading: wires the parts into a shell."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell

from .. import checking
from ..patches import Patches
from .check_magic import strip_check_magic
from .hook import Hook
from .magics import AutogradMagics
from .settings import settings_for
from .steps_magic import steps_transformer

_loaded: dict[int, Patches] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    undo = _loaded[id(shell)] = Patches()
    settings = settings_for(shell)
    shell.configurables.append(settings)
    undo.callback(_remove, shell.configurables, settings)
    hook = Hook(shell, settings)
    magics = AutogradMagics(shell, hook)
    hook.install(undo)
    undo.enter_context(
        checking.inside(checking.Notebook(hook.history.find_cell, hook.budget_in_cell))
    )

    shell.register_magics(magics)
    undo.callback(_remove, shell.configurables, magics)
    undo.callback(shell.magics_manager.registry.pop, type(magics).__name__, None)
    for kind, names in magics.magics.items():
        for name in names:
            undo.callback(shell.magics_manager.magics[kind].pop, name, None)
    for transformer in (steps_transformer(hook.why_steps_are_skipped), strip_check_magic):
        shell.input_transformers_cleanup.append(transformer)
        undo.callback(_remove, shell.input_transformers_cleanup, transformer)


def unload(shell: InteractiveShell) -> None:
    if undo := _loaded.pop(id(shell), None):
        undo.close()


def _remove(items: list[object], item: object) -> None:
    items[:] = [other for other in items if other is not item]
