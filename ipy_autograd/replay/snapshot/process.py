"""State of the whole process: random generators, torch's modes, environment, logging."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import locale
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from ...patches import Function, Patches, nothing
from ...torchapi import internals, patch_points
from ..randomness import RandomState
from . import restoring
from .undo import UndoLog

Setting = tuple[Callable[[], object], Callable[[Any], object]]


def _attribute(owner: object, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _contents(get: Callable[[], list[Any]]) -> Setting:
    return lambda: list(get()), lambda items: get().__setitem__(slice(None), items)


def _set_environment(wanted: dict[str, str]) -> None:
    for name in set(os.environ) - set(wanted):
        del os.environ[name]
    os.environ.update({k: v for k, v in wanted.items() if os.environ.get(k) != v})


def _preserve_logging(undo: UndoLog, patches: Patches) -> None:
    """Loggers and handlers that exist keep their settings, and their files stay open."""
    registry = vars(logging)["_handlerList"]
    handlers = [handler for reference in registry if (handler := reference())]
    undo.add("the logging handlers", _close_new_files, handlers, registry, list(registry))
    for owner in (*_loggers(), *handlers):
        state = {k: v[:] if type(v) is list else v for k, v in vars(owner).items()}
        undo.add("the logging settings", restoring.put_dict, vars(owner), state)
    undo.add("the logging level", logging.disable, logging.root.manager.disable)
    for handler in handlers:
        patches.set(handler, "close", nothing)


def _loggers() -> list[logging.Logger]:
    every = [logging.root, *logging.root.manager.loggerDict.values()]
    return [logger for logger in every if isinstance(logger, logging.Logger)]


def _close_new_files(
    older: list[logging.Handler], registry: list[object], entries: list[Any]
) -> None:
    for logger in _loggers():
        logger._cache.clear()  # type: ignore[attr-defined]
        for handler in logger.handlers[:]:
            if handler not in older and isinstance(handler, logging.FileHandler):
                logger.removeHandler(handler)
                handler.close()
    registry += [entry for entry in entries if entry not in registry and entry()]


def _determinism() -> tuple[bool, bool]:
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warns_only


def _settings() -> Iterator[Setting]:
    yield asyncio._get_running_loop, asyncio._set_running_loop
    yield os.getcwd, os.chdir
    yield lambda: dict(os.environ), _set_environment
    yield _contents(lambda: sys.path)
    yield _contents(lambda: warnings.filters)  # type: ignore[arg-type,return-value]
    yield sys.getrecursionlimit, sys.setrecursionlimit
    yield gc.isenabled, lambda wanted: gc.enable() if wanted else gc.disable()
    yield (functools.partial(locale.setlocale, locale.LC_ALL),) * 2
    yield from (_attribute(sys, name) for name in ("argv", "stdout", "stderr"))
    yield numpy.geterr, lambda wanted: numpy.seterr(**wanted)
    yield numpy.get_printoptions, lambda wanted: numpy.set_printoptions(**wanted)
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda wanted: torch.set_anomaly_enabled(*wanted),
    )
    yield torch.get_default_dtype, torch.set_default_dtype
    yield lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal
    yield torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled
    yield torch.get_num_threads, torch.set_num_threads
    yield from internals.fp32_precisions()
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield _determinism, lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])
    if torch.cuda.is_initialized():
        yield torch.cuda.current_device, torch.cuda.set_device
        yield torch.cuda.current_stream, torch.cuda.set_stream
    yield from (_attribute(torch.backends.cudnn, name) for name in ("benchmark", "deterministic"))
    for name in ("flash", "math", "mem_efficient", "cudnn"):
        if read := getattr(torch.backends.cuda, f"{name}_sdp_enabled", None):
            yield read, getattr(torch.backends.cuda, f"enable_{name}_sdp")
    yield internals.modes, internals.set_modes
    yield internals.default_device, torch.set_default_device
    if hasattr(torch, "get_autocast_dtype"):
        for device in ("cpu", "cuda"):
            for getter, setter in (
                (torch.is_autocast_enabled, torch.set_autocast_enabled),
                (torch.get_autocast_dtype, torch.set_autocast_dtype),
            ):
                yield functools.partial(getter, device), functools.partial(setter, device)


def _preserve_rnn_dropout(undo: UndoLog, patches: Patches) -> None:
    """cuDNN keeps the state of an RNN's dropout where nothing can save it, so a replay leaves that
    dropout out. cuDNN also seeds it anew once a default generator has been set, so a replay sets
    other generators that share their state."""

    def forward(
        original: Function, rnn: torch.nn.RNNBase, *args: object, **kwargs: object
    ) -> object:
        with Patches() as dropout:
            if any(map(torch.backends.cudnn.is_acceptable, rnn.parameters())):
                dropout.set(rnn, "dropout", 0.0)
            return original(rnn, *args, **kwargs)

    for point in patch_points.RNN_FORWARDS:
        patches.wrap(*point, forward, lambda: True)
    generators = torch.cuda.default_generators
    if generators and hasattr(generators[0], "graphsafe_get_state"):
        undo.add("the random state", setattr, torch.cuda, "default_generators", generators)
        vars(torch.cuda)["default_generators"] = tuple(g.graphsafe_get_state() for g in generators)


def preserve(undo: UndoLog, patches: Patches) -> None:
    _preserve_rnn_dropout(undo, patches)
    undo.add("the random state", RandomState.capture().restore)
    for read, write in _settings():
        with contextlib.suppress(OSError, RuntimeError):  # a setting that cannot be read
            undo.add("a setting of the process", restoring.put_setting, read, write, read())
    _preserve_logging(undo, patches)
    patches.enter_context(internals.saved_hooks_preserved())
