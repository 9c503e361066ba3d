"""Names the line behind a PyTorch autograd error. Start with `%load_ext ipy_autograd`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .checking import check
from .file_edits import edit_file
from .freeing import detach_all, free_failed_graph
from .latest import last_report
from .probing import probe
from .report import Finding, Fix, Report, Site
from .resuming import checkpoint_of, resume
from .rewinding import rewind
from .swapping import update_code
from .version import __version__ as __version__

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__all__ = [
    "Finding",
    "Fix",
    "Report",
    "Site",
    "check",
    "checkpoint_of",
    "detach_all",
    "edit_file",
    "free_failed_graph",
    "last_report",
    "probe",
    "resume",
    "rewind",
    "update_code",
]


def load_ipython_extension(shell: InteractiveShell) -> None:
    from .notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from .notebook import extension

    extension.unload(shell)
