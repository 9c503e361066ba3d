"""Hugging Face's tokenizers, peft and Trainer."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any

from ..patches import nothing
from ..report import Site

CHECKPOINTING = "gradient_checkpointing_enable"
WITHOUT_REENTRY = "gradient_checkpointing_kwargs", '{"use_reentrant": False}'
"""The keyword that this method and `TrainingArguments` take, with its value."""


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


TRAINS = "train"
RESUME_KEYWORD, RESUME_POSITION = "resume_from_checkpoint", 0


def output_folder(trainer: Any) -> str:
    return trainer.args.output_dir


def save_checkpoint(trainer: Any, folder: str) -> str:
    """The trainer has no public method for this, and its private one deletes older checkpoints."""
    trainer.save_model(folder, _internal_call=True)
    trainer._save_optimizer_and_scheduler(folder)
    trainer._save_rng_state(folder)
    getattr(trainer, "_save_scaler", nothing)(folder)
    trainer.state.save_to_json(os.path.join(folder, "trainer_state.json"))
    return folder


def hooks_that_ran(trainer: Any) -> list[tuple[object, str]]:
    names = ["on_train_begin", *["on_epoch_begin"] * bool((trainer.state.epoch or 0) % 1)]
    return [(callback, name) for callback in trainer.callback_handler.callbacks for name in names]


def finished_steps(trainer: Any) -> int:
    return trainer.state.global_step


def epoch(trainer: Any) -> int:
    return int(trainer.state.epoch or 0)


def saved_progress(trainer: Any) -> Callable[[Any], None]:
    state = copy.deepcopy(trainer.state)
    return lambda later: vars(later.state).update(vars(copy.deepcopy(state)))


def lost_by_resuming(trainer: Any) -> str:
    sentence = "Its means of the loss leave out the steps before that."
    if trainer.args.ignore_data_skip:
        sentence += " With `ignore_data_skip`, it takes this epoch's batches from the start."
    return sentence


def peft_situation(site: Site) -> str:
    """Why peft has frozen a weight, from the names of its functions that were running."""
    called = {f.function.rpartition(".")[2] for f in site.frames if f.package == "peft"}
    if {"from_pretrained", "load_adapter"} & called:
        return "adapter"
    return "inactive-adapter" if "add_adapter" in called else "frozen"
