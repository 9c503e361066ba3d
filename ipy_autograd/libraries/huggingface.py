"""Hugging Face's tokenizers, peft and Trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def saved_tokenizer_settings(tokenizer: Any) -> Callable[[], None] | None:
    """For a fast tokenizer, a function that restores today's padding and truncation."""
    if not hasattr(type(tokenizer), "no_truncation"):
        return None
    settings = {"padding": tokenizer.padding, "truncation": tokenizer.truncation}

    def restore() -> None:
        for name, wanted in settings.items():
            if wanted is None:
                getattr(tokenizer, f"no_{name}")()
            else:
                getattr(tokenizer, f"enable_{name}")(**wanted)

    return restore


def only_changes_tokenizer(owner: object, method: str) -> bool:
    """Whether a native method changes nothing but its tokenizer, so that a new one may call it."""
    return type(owner).__module__ == "tokenizers" and method.startswith("add_")
