"""`Trainer(callbacks=[AutogradCallback()])`, for Hugging Face's trainer."""

from __future__ import annotations

import logging
import sys
import traceback
import weakref

from transformers import Trainer, TrainerCallback, TrainingArguments

from ..patches import Function, Patches
from .training_check import CheckOptions, TrainingCheck


class AutogradCallback(CheckOptions, TrainerCallback):
    """Checks the first `steps` optimizer steps of a `train`, and with `watch` records the rest lightly.

    The trainer tells its callbacks of no exception. So the recorder is on only inside the training
    step and the optimizer's step, and is never left on.
    """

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
        self._patches, self._epoch_patch = Patches(), Patches()
        self._is_in_epoch = False
        self._trainer: weakref.ref[Trainer] | None = None

    def __reduce__(self) -> tuple[type, tuple[int, bool], dict[str, object]]:
        options = {"auto_replay": self.auto_replay, "on_nan": self.on_nan}
        return type(self), (self.steps, self.watch), options

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        self._end(None)
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
        trainer = next(caller for caller in callers if isinstance(caller, Trainer))
        rank = args.process_index if args.world_size > 1 else None
        logger = logging.getLogger(Trainer.__module__)
        self._check = TrainingCheck(self, logger, rank)
        self._check.suspend()
        self._trainer = weakref.ref(trainer)
        self._epoch_patch.wrap(trainer, "_run_epoch", self._run_epoch, self._is_live)

    def _run_epoch(self, run: Function, *args: object, **kwargs: object) -> object:
        """Where the trainer has this method, the wrappers need not come and go at every step."""
        try:
            self._is_in_epoch = True
            return run(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise
        finally:
            self._is_in_epoch = False
            if self._check is not None:
                self._check.suspend()

    def _is_live(self) -> bool:
        return self._check is not None and not self._check.is_replaying

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        if self._is_live() and self._trainer and (trainer := self._trainer()):
            self._patches.close()
            self._patches.wrap(trainer, "training_step", self._record, self._is_live)
            self._patches.wrap(trainer.optimizer, "step", self._record, self._is_live)

    def _record(self, step: Function, *args: object, **kwargs: object) -> object:
        assert self._check is not None
        try:
            with self._check.recording(self._is_in_epoch):
                return step(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self._check is not None and self._is_live():
            self._patches.close()
            self._check.end_step()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        check, self._check = self._check, None
        self._patches.close()
        self._epoch_patch.close()
        if check is not None:
            check.end(error)
