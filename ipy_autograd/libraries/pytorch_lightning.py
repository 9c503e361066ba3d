"""Lightning, under both of its import names."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..patches import Patches, package_of
from ..report import Site

PACKAGES = ("lightning", "pytorch_lightning")
TRAINS = "fit"
RESUME_KEYWORD, RESUME_POSITION = "ckpt_path", 4
INFERENCE_MODE = (
    "Lightning's `validate`, `test` and `predict` run in inference mode unless the `Trainer` is "
    "given `inference_mode=False`."
)


def output_folder(trainer: Any) -> str:
    return trainer.default_root_dir


def save_checkpoint(trainer: Any, folder: str) -> str:
    trainer.save_checkpoint(path := os.path.join(folder, "resume.ckpt"), weights_only=False)
    return path


def hooks_that_ran(trainer: Any) -> list[tuple[object, str]]:
    """Lightning itself leaves out the start of an epoch that it resumes."""
    owners = (trainer.lightning_module, trainer.datamodule, *trainer.callbacks)
    names = ("prepare_data", "setup", "on_fit_start", "on_train_start")
    return [(owner, name) for owner in owners for name in names]


def finished_steps(trainer: Any) -> int:
    return trainer.global_step


def epoch(trainer: Any) -> int:
    return trainer.current_epoch


def saved_progress(trainer: Any) -> Callable[[Any], None]:
    state = copy.deepcopy(trainer.fit_loop.state_dict())
    return lambda later: later.fit_loop.load_state_dict(copy.deepcopy(state))


def lost_by_resuming(trainer: Any) -> str:
    if trainer.fit_loop.epoch_loop.batch_progress.current.completed:
        return (
            "Lightning does not keep a loader's place, so the steps that are left of this epoch "
            "take the loader's first batches."
        ) + " What it had accumulated for the failed step is lost." * (
            trainer.accumulate_grad_batches > 1
        )
    return ""


def has_called(site: Site | None) -> bool:
    """Whether the code at a site was called by Lightning."""
    return site is not None and any(frame.package in PACKAGES for frame in site.frames)


def only_draws(module: str) -> bool:
    """Whether a thread that runs this module's code does no more than refresh a progress bar."""
    return module.partition(".")[0] in PACKAGES and ".callbacks.progress." in module


def stage_of(callers: Iterable[object]) -> tuple[Any, object] | None:
    """The trainer that was running, and its stage. `callers` are the frames' `self`, outermost first."""
    found = None
    for caller in callers:
        loop = type(caller).__name__ if package_of(type(caller)) in PACKAGES else ""
        if loop == "_FitLoop":
            states = sys.modules[
                type(caller).__module__.replace("loops.fit_loop", "trainer.states")
            ]
            found = vars(caller)["trainer"], states.RunningStage.TRAINING
        elif loop == "_EvaluationLoop":
            found = vars(caller)["trainer"], vars(caller).get("_stage")
    return found


def undo_teardown(trainer: Any, stage: object, patches: Patches) -> None:
    """Let a step run again inside a transaction.

    When a run ends or fails, Lightning forgets its stage, which `self.log` needs, and moves the model
    and the optimizers' state to the CPU.
    """
    if trainer.state.stage is None:
        patches.set(trainer.state, "stage", stage)
        if trainer.strategy.root_device.type != "cpu":
            trainer.strategy.model_to_device()
            for optimizer in trainer.optimizers:
                optimizer.load_state_dict(optimizer.state_dict())  # each to its weight's device
