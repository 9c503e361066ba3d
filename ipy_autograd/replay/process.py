"""State of the whole process: random generators, torch's modes, environment, logging."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from ..evidence import internals
from .randomness import RandomState

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _contents(get: Callable[[], list[Any]]) -> Setting:
    return lambda: list(get()), lambda items: get().__setitem__(slice(None), items)


def _set_environment(wanted: dict[str, str]) -> None:
    for name in set(os.environ) - set(wanted):
        del os.environ[name]
    os.environ.update({k: v for k, v in wanted.items() if os.environ.get(k) != v})


def _loggers() -> dict[logging.Logger, Any]:
    every = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        logger: (logger.handlers[:], logger.level, logger.propagate)
        for logger in every
        if isinstance(logger, logging.Logger)
    }


def _set_loggers(wanted: dict[logging.Logger, Any]) -> None:
    kept = {handler for handlers, *_ in wanted.values() for handler in handlers}
    for logger in _loggers():
        for handler in logger.handlers[:]:
            if handler not in kept and isinstance(handler, logging.FileHandler):
                logger.removeHandler(handler)
                handler.close()
        if logger in wanted:
            logger.handlers[:], level, logger.propagate = wanted[logger]
            if logger.level != level:
                logger.setLevel(level)


def _settings() -> Iterator[Setting]:
    yield os.getcwd, os.chdir
    yield lambda: dict(os.environ), _set_environment
    yield _contents(lambda: sys.path)
    yield _contents(lambda: warnings.filters)  # type: ignore[arg-type,return-value]
    yield _loggers, _set_loggers
    yield from (_attribute(sys, name) for name in ("argv", "stdout", "stderr"))
    yield numpy.geterr, lambda wanted: numpy.seterr(**wanted)
    yield numpy.get_printoptions, lambda wanted: numpy.set_printoptions(**wanted)
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda wanted: torch.set_anomaly_enabled(*wanted),
    )
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_num_threads, torch.set_num_threads
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    yield from (_attribute(torch.backends.cudnn, name) for name in ("benchmark", "deterministic"))
    yield internals.modes, internals.set_modes
    yield internals.default_device, torch.set_default_device
    for device in ("cpu", "cuda") if hasattr(torch, "get_autocast_dtype") else ():
        for getter, setter in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            yield functools.partial(getter, device), functools.partial(setter, device)


def _put_back(setting: Setting, value: Any) -> None:
    read, write = setting
    with contextlib.suppress(OSError):  # the working directory may be gone
        if read() == value:
            return
    write(value)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(RandomState.capture().restore)
        for setting in _settings():
            with contextlib.suppress(OSError, RuntimeError):  # a setting that cannot be read
                undo.callback(_put_back, setting, setting[0]())
        undo.enter_context(internals.saved_hooks_preserved())
        yield
