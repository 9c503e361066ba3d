"""`Trainer(callbacks=[AutogradCallback()])`, for `lightning` and for `pytorch_lightning`."""

from __future__ import annotations

import importlib.util
import logging
import sys
from typing import TYPE_CHECKING

from ..patches import Function, Patches
from .training_check import CheckOptions, TrainingCheck

_IS_OLD_NAME = "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
)
if TYPE_CHECKING or not _IS_OLD_NAME:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    from pytorch_lightning import Callback, LightningModule, Trainer


class AutogradCallback(CheckOptions, Callback):
    """Checks the first `steps` optimizer steps of a `fit`, and with `watch` records the rest lightly."""

    def __init__(
        self,
        steps: int = 3,
        watch: bool = True,
        *,
        auto_replay: bool = True,
        on_nan: str = "continue",
    ) -> None:
        super().__init__(steps, watch, auto_replay=auto_replay, on_nan=on_nan)
        self._check: TrainingCheck | None = None
        self._global_step = 0
        self._patches = Patches()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_check": None, "_patches": Patches()}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logger = logging.getLogger(Trainer.__module__)
        rank = trainer.global_rank if trainer.world_size > 1 else None
        self._check = TrainingCheck(self, logger, rank)
        self._patches.wrap(trainer.fit_loop, "run", self._run, lambda: True)

    def _run(self, run: Function) -> object:
        """A worker of `ddp_notebook` or `ddp_spawn` never calls `on_exception`."""
        try:
            return run()
        except BaseException as error:
            self._end(error)
            raise

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        if self._check is None or self._check.is_replaying:
            return
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self._check.end_step()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._end(exception)

    def _end(self, error: BaseException | None) -> None:
        check, self._check = self._check, None
        self._patches.close()
        if check is not None:
            check.end(error)
