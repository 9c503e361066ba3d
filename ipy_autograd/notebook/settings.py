"""The settings, which `%config AutogradCheck` lists."""

import sys

from IPython.core.interactiveshell import InteractiveShell
from traitlets import Bool, Enum, Float, Int, TraitError
from traitlets.config import Config, Configurable

from ..checking import ON_NAN


class AutogradCheck(Configurable):
    """Explains PyTorch's autograd errors."""

    auto_replay = Bool(
        True, help="Replay a failing cell, and try fixes, without being asked.", config=True
    )
    try_fixes = Bool(True, help="Try candidate fixes after the diagnosis.", config=True)
    time_budget = Float(
        10.0, min=0, help="The most seconds of automatic work for one failure.", config=True
    )
    watch = Bool(False, help="Record every cell, as `%autograd_watch on` does.", config=True)
    on_nan = Enum(
        ON_NAN,
        "continue",
        help="At a NaN in a recorded cell, keep the last good state and go on, or stop the run.",
        config=True,
    )
    record_cells = Int(
        20,
        min=0,
        help="The most cells to record after a failure that was not explained.",
        config=True,
    )
    memory_budget = Float(
        None,
        allow_none=True,
        min=0,
        help="The most megabytes that a replay may copy. By default, what is free is the limit.",
        config=True,
    )

    @property
    def memory(self) -> int | None:
        """`memory_budget` in bytes."""
        return None if self.memory_budget is None else int(self.memory_budget * 2**20)


def settings_for(shell: InteractiveShell) -> AutogradCheck:
    """`%config` keeps a value that it has refused, which must not stop the extension from loading."""
    given = shell.config.get("AutogradCheck", {})
    for name, value in list(given.items()):
        try:
            AutogradCheck(config=Config({"AutogradCheck": {name: value}}))
        except TraitError as problem:
            print(f"ipy_autograd: {problem} The default is used instead.", file=sys.stderr)
            del given[name]
    return AutogradCheck(parent=shell)
