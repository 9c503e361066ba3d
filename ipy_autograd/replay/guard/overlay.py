"""Diverts a replay's writes to a scratch folder, where it can read them back."""

from __future__ import annotations

import builtins
import functools
import io
import os
import re
import shutil
import tempfile
import types
from collections.abc import Iterable
from typing import Any

from ...code.source import Role, role_of
from ...patches import Function, Patches, loaded, nothing
from ...torchapi import patch_points
from ..snapshot.strategies import is_file
from ..watchdog import Watchdog

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_LARGE = 64 << 20
_OPENERS = [  # modules that took their own reference to `open`
    ("_io", "open"),
    ("IPython.core.interactiveshell", "io_open"),
    ("tarfile", "bltn_open"),
    ("bz2", "_builtin_open"),
    ("numpy.lib._datasource", "open"),
]
_SKIPPED = ("chmod", "chown", "utime", "link", "symlink", "truncate", "setxattr", "fsync")


def file_words(path: Any) -> str:
    return f"the file `{os.fsdecode(path)}`"


class Overlay:
    """Each path has a mirror in the scratch folder. Writes go there, and reads look there first."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.root = os.path.realpath(tempfile.mkdtemp(prefix="ipy_autograd-"))
        self.has_read = False
        """The run has looked at the disk, which the failed run may have changed."""
        self._busy = False
        self._descriptors: set[int] = set()

    def install(self, patches: Patches) -> None:
        patches.callback(shutil.rmtree, self.root, ignore_errors=True)

        def when() -> bool:
            return not self._busy and self.watchdog.applies()

        for owner, name in [
            (builtins, "open"),
            (io, "open"),
            *((loaded(m), n) for m, n in _OPENERS),
        ]:
            patches.wrap(owner, name, self._open, when)
        patches.wrap(*patch_points.FILE_WRITER, self._torch_writer, when)
        patches.wrap(shutil, "rmtree", self._remove, when)
        for name in ("copyfile", "copy2"):  # which have native short cuts
            patches.wrap(shutil, name, self._copy, when)
        patches.wrap(loaded("_winapi"), "CopyFile2", self._copy, when)
        for name in ("exists", "lexists", "isdir", "isfile"):  # native on Windows
            if isinstance(getattr(os.path, name), types.BuiltinFunctionType):
                patches.wrap(os.path, name, self._read, when)
        for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            patches.wrap(loaded(name), "serialize_file", self._safetensors_writer, when)
        routes: dict[str, Any] = {"open": self._os_open, "mkdir": self._mkdir, "close": self._close}
        routes |= dict.fromkeys(("stat", "lstat", "listdir", "scandir", "chdir"), self._read)
        routes |= dict.fromkeys(("remove", "unlink", "rmdir"), self._remove)
        routes |= dict.fromkeys(("rename", "replace"), self._rename)
        routes |= dict.fromkeys(_SKIPPED, nothing)
        for name, route in routes.items():
            patches.wrap(os, name, route, when)
        if accessor := loaded("pathlib:_normal_accessor"):  # Python 3.10 binds these early
            for name in routes:
                patches.wrap(accessor, name, self._open if name == "open" else routes[name], when)

    def owns(self, path: str) -> bool:
        """Whether writing there harms nothing."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return path in self._descriptors
        name = os.path.abspath(os.fsdecode(path))
        return name == os.path.abspath(os.devnull) or name.startswith(self.root + os.sep)

    def _mirror(self, path: str) -> str:
        drive, rest = os.path.splitdrive(os.path.abspath(os.fsdecode(path)))
        return os.path.join(self.root, re.sub(r"\W", "", drive), rest.lstrip("\\/"))

    def _unguarded(self, function: Function, *args: object, **kwargs: object) -> object:
        self._busy = True
        try:
            return function(*args, **kwargs)
        finally:
            self._busy = False

    def for_reading(self, path: str) -> str:
        if isinstance(path, int) or self.owns(path):
            return path
        mirror = self._mirror(path)
        self.has_read |= (
            not mirror.endswith((".py", ">")) and role_of(os.fsdecode(path)) is Role.USER
        )
        if self._unguarded(os.path.isdir, mirror):
            return path if self._unguarded(os.path.exists, path) else mirror
        return mirror if self._unguarded(os.path.exists, mirror) else path

    def for_writing(self, path: str, keep: bool = False) -> str:
        """With `keep`, the mirror starts as a copy of the file."""
        if self.owns(path):
            return path
        if isinstance(path, int):
            self.watchdog.refuse("write to an open file directly")
        mirror = self._mirror(path)
        self.watchdog.diverted.append(file_words(path))
        self._unguarded(os.makedirs, os.path.dirname(mirror), exist_ok=True)
        if keep and self.for_reading(path) is path and os.path.isfile(path):
            if os.path.getsize(path) > _LARGE:
                self.watchdog.refuse(f"change the large file {os.fsdecode(path)}")
            self._unguarded(shutil.copyfile, path, mirror)
        return mirror

    def _open(
        self, original: Function, file: Any, mode: str = "r", *args: object, **kwargs: Any
    ) -> object:
        if opener := kwargs.get("opener"):  # it calls `os.open`, which is diverted too
            kwargs["opener"] = lambda _, flags: opener(file, flags)
            return original(os.devnull, mode, *args, **kwargs)
        writes, keep = not set(mode).isdisjoint("wax+"), set(mode).isdisjoint("wx")
        file = self.for_writing(file, keep) if writes else self.for_reading(file)
        return original(file, mode, *args, **kwargs)

    def _os_open(
        self, original: Function, path: str, flags: int, *args: object, **kwargs: object
    ) -> object:
        if kwargs.get("dir_fd") is None:
            if hasattr(os, "O_TMPFILE") and flags & os.O_TMPFILE == os.O_TMPFILE:
                path = os.path.dirname(self.for_writing(os.path.join(path, "file")))
            elif flags & WRITE_FLAGS:
                path = self.for_writing(path, keep=not flags & (os.O_TRUNC | os.O_EXCL))
            else:
                path = self.for_reading(path)
        descriptor = original(path, flags, *args, **kwargs)
        self._descriptors.add(descriptor)
        return descriptor

    def _close(self, original: Function, descriptor: int) -> None:
        if descriptor in self._descriptors:
            self._descriptors.remove(descriptor)
            original(descriptor)

    def _copy(
        self, original: Function, src: str, dst: str, *flags: int, **kwargs: object
    ) -> object:
        if os.path.isdir(dst):
            dst = os.path.join(dst, os.path.basename(src))
        self._unguarded(shutil.copyfile, self.for_reading(src), self.for_writing(dst))
        return dst

    def _safetensors_writer(
        self, original: Function, tensors: object, filename: str, **kwargs: object
    ) -> None:
        original(tensors, self.for_writing(filename), **kwargs)

    def _read(self, original: Function, *args: Any, **kwargs: object) -> object:
        if args and args[0] is not None and kwargs.get("dir_fd") is None:
            args = (self.for_reading(args[0]), *args[1:])
        return original(*args, **kwargs)

    def _mkdir(self, original: Function, path: str, *args: object, **kwargs: object) -> None:
        """Never "exists": the first run of the cell has usually made the folder."""
        mirror = path if self.owns(path) else self._mirror(path)
        self._unguarded(os.makedirs, mirror, exist_ok=True)

    def _remove(self, original: Function, path: str, *args: object, **kwargs: object) -> None:
        self.watchdog.diverted.append(file_words(path))
        found = self.for_reading(path)
        if kwargs.get("dir_fd") is None and self.owns(found) and os.path.isfile(found):
            self._unguarded(os.remove, found)

    def _rename(self, original: Function, source: str, target: str, **kwargs: object) -> None:
        self.watchdog.diverted.append(file_words(source))
        found = self.for_reading(source)
        if self.owns(found):
            self._unguarded(os.replace, found, self.for_writing(target))

    def _torch_writer(
        self, original: Function, target: object, *args: object, **kwargs: object
    ) -> object:
        """`torch.save` opens its file in C++."""
        if not isinstance(target, str):
            return original(target, *args, **kwargs)
        mirror = self.for_writing(target)
        return _BoundedWriter(original(mirror, *args, **kwargs), mirror)


class _BoundedWriter:
    """Gives up on a large checkpoint, so that reading it back finds the first run's file."""

    def __init__(self, writer: Any, path: str) -> None:
        self._writer, self._path, self._size = writer, path, 0

    def __getattr__(self, name: str) -> object:
        return getattr(self._writer, name)

    def write_record(self, name: str, data: object, size: int) -> None:
        self._size += size
        if self._size <= _LARGE:
            self._writer.write_record(name, data, size)

    def write_end_of_file(self) -> None:
        self._writer.write_end_of_file()
        if self._size > _LARGE:
            os.remove(self._path)


def mute_open_files(files: Iterable[Any], patches: Patches, watchdog: Watchdog) -> None:
    """Writes to files that are already open go nowhere, and the files stay open."""
    usable, modes = {}, {}
    for file in files:
        try:
            if is_file(file) and not file.closed:
                usable[id(file)], modes[id(file)] = file, (file.writable(), file.readable())
        except ValueError:  # detached, never initialised, or just closed by another thread
            continue
    # Only the outermost layer: an inner one may be handed text that was written before the replay.
    inner = {id(getattr(f, name, None)) for f in usable.values() for name in ("buffer", "raw")}
    inner |= {id(getattr(getattr(f, "buffer", None), "raw", None)) for f in usable.values()}

    def refuse(original: Function) -> object:
        number = original()
        return number if number <= 2 else watchdog.refuse("write to an open file directly")

    def skip_write(file: Any, original: Function, data: Any) -> int:
        name = getattr(file, "name", 0)
        if isinstance(name, str) and not name.startswith("<"):
            watchdog.diverted.append(file_words(name))
        return len(data) if original.__name__ == "write" else 0

    for key, file in usable.items():
        if key in inner:
            continue
        patches.wrap(file, "close", lambda original: None, watchdog.applies)
        writable, readable = modes[key]
        if writable:
            for name in ("write", "writelines"):
                patches.wrap(file, name, functools.partial(skip_write, file), watchdog.applies)
            patches.wrap(file, "fileno", refuse, watchdog.applies)
            for name in ("truncate", "flush", "seek"):
                if name != "seek" or not readable:
                    patches.wrap(file, name, lambda *args: None, watchdog.applies)
