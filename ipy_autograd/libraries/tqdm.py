"""tqdm's progress bars."""

from __future__ import annotations

import types

from ..patches import Patches, loaded, package_of


def is_bar(value: object) -> bool:
    return any(package_of(kind) == "tqdm" for kind in type(value).__mro__)


def makes_bar(callee: object) -> bool:
    """Whether calling it wraps its first argument in a bar."""
    kinds = callee.__mro__ if isinstance(callee, type) else ()
    return any(package_of(kind) == "tqdm" for kind in kinds)


def is_trange(callee: object) -> bool:
    is_function = type(callee) is types.FunctionType
    return is_function and package_of(callee) == "tqdm" and callee.__name__.endswith("range")  # type: ignore[arg-type, attr-defined]


def finished_items(bar: object) -> int | None:
    """How many iterations a bar has seen end. One that was disabled has not counted."""
    own = vars(bar)
    return own["n"] - own.get("initial", 0) if "start_t" in own else None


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
