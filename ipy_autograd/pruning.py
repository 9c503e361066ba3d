"""Tracebacks without our frames, or without any of the noise."""

from __future__ import annotations

import os
import types

from .code.source import Role, entries, is_ours, role_of
from .patches import WRAPPER_NAME

_PASS_THROUGH = ("__torch_function__", "_stamp", WRAPPER_NAME)


def _linked(kept: list[types.TracebackType]) -> types.TracebackType | None:
    short = None
    for entry in reversed(kept):
        line = entry.tb_lineno or -1  # an interrupt may land on a jump that has no line
        short = types.TracebackType(short, entry.tb_frame, entry.tb_lasti, line)
    return short


def _file(entry: types.TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


def pruned(traceback: types.TracebackType | None) -> tuple[types.TracebackType | None, int]:
    """A new traceback without the noise, and how many frames that hid besides ours."""
    others = [entry for entry in entries(traceback) if not is_ours(_file(entry))]
    kept = [entry for entry in others if role_of(_file(entry)) is not Role.NOISE]
    return _linked(kept), len(others) - len(kept)


def shows_recorder(error: BaseException) -> bool:
    """Whether the recorder shows in an error that is not its own, or in one that led to it."""
    return any(
        is_ours(_file(entry))
        and (isinstance(link, KeyboardInterrupt) or entry.tb_frame.f_code.co_name in _PASS_THROUGH)
        for link in _chain(error)
        for entry in entries(link.__traceback__)
    )


def hide_recorder(error: BaseException) -> None:
    """Make an error, and those that led to it, read as they would with no recorder."""
    for link in _chain(error):
        full, kept = list(entries(link.__traceback__)), []
        for entry in full:
            if not is_ours(_file(entry)):
                kept.append(entry)
            elif isinstance(link, KeyboardInterrupt) and _is_own_work(entry):
                break
        hidden = {entry.tb_frame for entry in full} - {entry.tb_frame for entry in kept}
        while (context := link.__context__) is not None and _handler_of(context) in hidden:
            link.__context__ = context.__context__
        link.__traceback__ = _linked(kept)


def _is_own_work(entry: types.TracebackType) -> bool:
    """Whether all that this frame of ours calls, in any library, is called for the recording."""
    name = entry.tb_frame.f_code.co_name
    return name == "_stamp" or os.path.basename(_file(entry)) == "containment.py"


def _handler_of(error: BaseException) -> types.FrameType | None:
    return error.__traceback__.tb_frame if error.__traceback__ else None


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    for link in chain:
        earlier = (link.__cause__, link.__context__)
        chain += [e for e in earlier if e is not None and all(e is not seen for seen in chain)]
    return chain
