"""Pillow, whose images keep their pixels in a native object."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..patches import loaded


def is_pixel_store(kind: type) -> bool:
    return kind.__name__ == "ImagingCore"


def is_pixel_handle(kind: type) -> bool:
    """Whether its instances write to the pixels of an image that they do not expose."""
    return kind.__name__ in ("PixelAccess", "ImagingDraw")


def saved_pixels(store: Any) -> Callable[[], None]:
    """A function that restores today's pixels. Unchanged ones may be mapped read-only."""
    copy = store.copy()

    def restore() -> None:
        if store.mode != copy.mode:  # `putalpha` changes the mode in place
            store.setmode(copy.mode)
        if _differ(store, copy):
            store.paste(copy, (0, 0, *copy.size))

    return restore


def _differ(store: Any, copy: Any) -> bool:
    image = loaded("PIL.Image:Image")()
    return image._new(store).tobytes() != image._new(copy).tobytes()
