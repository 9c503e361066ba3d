"""Keeps a replay from the outside world. A guard against accidents, not a sandbox.

Common effects are skipped or diverted, so that the replay goes on. The call guard stops all others.
Python's audit events stop files, commands and the network even inside what the user has allowed.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import traceback
import types
from concurrent import futures
from typing import Any

import torch

from ...code.source import Role, Sources, is_ours, is_users, role_of
from ...libraries import rich
from ...patches import Function, Patches, loaded, nothing
from ...torchapi import internals, patch_points
from ..running import ReplayLoop
from ..snapshot.library_state import LibraryState, is_installed
from ..snapshot.standins import Sink
from ..snapshot.strategies import TRACKERS
from ..watchdog import Watchdog
from .overlay import WRITE_FLAGS, Overlay

_PATH_EVENTS = {
    f"os.{name}"
    for name in ("remove", "rename", "mkdir", "rmdir", "truncate", "link", "symlink", "chmod")
}
_EVENTS = {
    "start a command": "subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn "
    "os.spawn os.startfile os.kill os.killpg webbrowser.open _winapi.CreateProcess",
    "use the network": "socket.connect socket.bind socket.sendto socket.sendmsg socket.getaddrinfo "
    "socket.gethostbyname",
    "open a database": "sqlite3.connect",
}
_FORBIDDEN = {event: what for what, events in _EVENTS.items() for event in events.split()}
_WATCHED = frozenset({"open", *_PATH_EVENTS, *_FORBIDDEN})
_EVENT_WRITERS = ("torch.utils.tensorboard.writer:FileWriter", "tensorboardX.writer:FileWriter")

_audited: list[tuple[Watchdog, Overlay]] = []
_hook_installed = False


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _audited or event not in _WATCHED:
        return
    watchdog, overlay = _audited[-1]
    if not watchdog.applies():
        return
    if event == "open":
        if args[2] & WRITE_FLAGS and not overlay.owns(args[0]):
            watchdog.refuse(f"write to {os.fsdecode(args[0])}")
    elif event in _PATH_EVENTS:
        if not overlay.owns(args[0]) or (event == "os.rename" and not overlay.owns(args[1])):
            watchdog.refuse(f"change {args[0]}")
    elif args[:1] != (":memory:",):
        watchdog.refuse(_FORBIDDEN[event])


def obstacle() -> str | None:
    """A reason not to replay at all."""
    if sys.getprofile() is not None:
        return "a profiler is running, whose hook the guard needs"
    dist = torch.distributed
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return "this process is in a distributed group, whose other ranks would not join in"
    return None


def busy_thread(sources: Sources) -> str | None:
    """The name of another thread that is running the user's code, whose work a rollback may undo.

    A front end's own background code, such as VS Code's for hovers, is in no cell and no file.
    """
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, innermost in sys._current_frames().items():
        stack = traceback.walk_stack(innermost) if ident != threading.get_ident() else ()
        for code in (frame.f_code for frame, _ in stack if is_users(frame.f_code)):
            if sources.locate(code)[0].cell is not None or os.path.exists(code.co_filename):
                return names.get(ident, str(ident))
    return None


def install(patches: Patches, watchdog: Watchdog, libraries: LibraryState) -> Overlay:
    global _hook_installed
    overlay = Overlay(watchdog)
    overlay.install(patches)
    if not _hook_installed:  # Python cannot remove one, so there is only ever this one
        sys.addaudithook(_audit)
        _hook_installed = True
    _audited.append((watchdog, overlay))
    patches.callback(_audited.pop)
    patches.set(sys, "dont_write_bytecode", True)
    patches.enter_context(internals.eager_only())
    _Rules(patches, watchdog, libraries).install()
    return overlay


def _at_once(
    submit: Function, pool: object, work: Function, /, *args: object, **kwargs: object
) -> object:
    done: futures.Future[object] = futures.Future()
    try:
        with torch.enable_grad():  # as it is in a new thread
            done.set_result(work(*args, **kwargs))
    except Exception as error:
        done.set_exception(error)
    return done


class _InTurn:
    """A stand-in for a thread, which does its work when it is started."""

    def __init__(self, target: Function, args: tuple[object, ...] = ()) -> None:
        self.start = functools.partial(target, *args)

    def join(self) -> None:
        pass


class _Rules:
    """The calls that a replay skips, refuses or makes in another way."""

    def __init__(self, patches: Patches, watchdog: Watchdog, libraries: LibraryState) -> None:
        self.libraries = libraries
        self.patches = patches
        self.watchdog = watchdog

    def route(self, owner: object, names: str, around: Function) -> None:
        if owner is not None:
            for name in names.split():
                with contextlib.suppress(TypeError):  # a native class that cannot be patched
                    self.patches.wrap(owner, name, around, self.watchdog.applies)

    def skip(self, owner: object, names: str, result: object = None) -> None:
        def skipped(original: Function, *args: object, **kwargs: object) -> object:
            self.watchdog.diverted.append(f"what `{getattr(owner, '__name__', owner)}` acts on")
            return result

        self.route(owner, names, skipped)

    def refuse(self, owner: object, names: str, what: str) -> None:
        self.route(owner, names, lambda *args, **kwargs: self.watchdog.refuse(what))

    def install(self) -> None:
        self.skip(os, "system", 0)
        self.skip(subprocess, "call check_call", 0)
        self.route(subprocess, "run", self._run)
        self.route(os, "write", lambda original, descriptor, data: len(data))
        self.route(loaded("_frozen_importlib"), "_find_and_load", self._import)
        self.refuse(os, "_exit abort", "end the process")
        self.route(signal, "signal", lambda original, number, handler: signal.getsignal(number))
        self.route(atexit, "register", lambda original, function, *args, **kwargs: function)
        self.route(threading.Thread, "start join", self._thread)
        # `DataParallel` gives each replica a thread, which no function mode and no guard reaches.
        threads = types.SimpleNamespace(**{**vars(threading), "Thread": _InTurn})
        self.patches.set(*patch_points.REPLICA_THREADS, threads)
        for point in patch_points.group_changes():
            self.refuse(*point, "join or leave a distributed group")
        # On a GPU, hooks would run on the engine's own thread, where no guard or interrupt reaches.
        self.patches.enter_context(torch.autograd.set_multithreading_enabled(False))
        self.route(futures.ThreadPoolExecutor, "submit", _at_once)
        self.route(futures.ThreadPoolExecutor, "shutdown", nothing)
        self.route(*patch_points.ITERATE_LOADER, self._without_workers)
        self.route(asyncio.BaseEventLoop, "call_soon call_soon_threadsafe call_at", self._schedule)
        for path in _EVENT_WRITERS:
            if writer := loaded(path):
                methods = (name for name in vars(writer) if not name.startswith("_"))
                self.skip(writer, " ".join(methods), "")
                self.skip(writer, "__init__")
        for name in TRACKERS:
            members = vars(module) if (module := loaded(name)) else {}
            calls = (n for n, member in members.items() if callable(member) and n.islower())
            self.skip(module, " ".join(n for n in calls if n[0] != "_"), Sink(self.watchdog, name))

    def _run(self, original: Function, *args: Any, **kwargs: Any) -> object:
        if kwargs.get("capture_output") or kwargs.get("stdout") == subprocess.PIPE:
            self.watchdog.refuse("start a command, and needs its output")
        self.watchdog.diverted.append("what a command acts on")
        return subprocess.CompletedProcess(args[0] if args else kwargs.get("args", ""), 0)

    def _import(self, original: Function, name: str, *args: object) -> object:
        """An import cannot be undone, and one that ran under the guards would stay crippled."""
        if name in sys.modules:
            return original(name, *args)
        frame: Any = sys._getframe()
        while is_ours(frame.f_code.co_filename) or "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        package = name.partition(".")[0]
        harmless = package in ("torch", "numpy", "ipy_autograd", *sys.stdlib_module_names)
        with self.watchdog.released():
            asked = not harmless and role_of(frame.f_code.co_filename) is Role.USER
            if not (asked and is_installed(package)):  # a library's lazy import of its own parts
                return self.libraries.import_(original, name, *args)
        return self.watchdog.refuse(f"import `{name}` for the first time")

    def _thread(
        self, original: Function, thread: threading.Thread, *args: object, **kwargs: object
    ) -> None:
        if not rich.only_redraws(thread):
            self.watchdog.refuse(f"{original.__name__} a thread")

    def _schedule(
        self, original: Function, loop: object, *args: object, **kwargs: object
    ) -> object:
        if not isinstance(loop, ReplayLoop):
            self.watchdog.refuse("leave work on an event loop that outlives it")
        return original(loop, *args, **kwargs)

    def _without_workers(
        self, original: Function, loader: torch.utils.data.DataLoader[object]
    ) -> object:
        """The same batches in the same order, made in this process."""
        if not loader.num_workers:
            return original(loader)
        before = dict(vars(loader))
        vars(loader).update(num_workers=0, timeout=0, persistent_workers=False)
        try:
            return internals.SINGLE_PROCESS_ITERATOR(loader)
        finally:
            vars(loader).update(before)
