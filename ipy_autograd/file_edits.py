"""`edit_file`: saves an edit in a source file, and leaves every other byte of it as it is."""

from __future__ import annotations

import io
import linecache
import os
import tokenize
import zlib
from collections.abc import Iterable
from pathlib import Path

from .report import Edit


def edit_file(path: str | os.PathLike[str], old: str, new: str) -> None:
    """Put the lines `new` in the place of the lines `old`, which must occur once in the file.

    The file keeps its encoding and its line ends. If it has the new lines already, nothing happens.
    Otherwise, if the old lines are not there, it raises `ValueError` and changes nothing.
    """
    lines, encoding = read_lines(path)
    _write(path, replaced(path, lines, [(old, new)]), lines, encoding)


def save_edits(edits: Iterable[Edit]) -> None:
    """Save the edits of one fix. If a file has changed since the fix was made, none is saved."""
    pending = []
    for edit in edits:
        if edit.file is None:
            continue
        if not edit.replacements:
            raise ValueError(f"{edit.file} is not a file of yours that can be edited")
        lines, encoding = read_lines(edit.file)
        if has_changed(edit, lines):
            raise ValueError(
                f"{edit.file} has changed since this fix was made, so nothing was saved"
            )
        pending.append((edit.file, replaced(edit.file, lines, edit.replacements), lines, encoding))
    for arguments in pending:
        _write(*arguments)


def are_saved(edits: Iterable[Edit]) -> bool:
    """Whether every file is as its edit leaves it."""
    try:
        return all(text_of(read_lines(e.file)[0]) == e.source for e in edits if e.file)
    except ValueError:
        return False


def has_changed(edit: Edit, lines: list[str]) -> bool:
    """Whether a file is neither as the edit found it, nor as the edit leaves it."""
    return checksum(text_of(lines)) not in (edit.checksum, checksum(edit.source))


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def read_lines(path: str | os.PathLike[str]) -> tuple[list[str], str]:
    """A source file's lines with their own ends, and its encoding."""
    try:
        content = Path(path).read_bytes()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        return io.StringIO(content.decode(encoding), newline="").readlines(), encoding
    except (OSError, SyntaxError, UnicodeError) as problem:
        raise ValueError(f"cannot read {path}: {getattr(problem, 'strerror', problem)}") from None


def text_of(lines: list[str]) -> str:
    """As Python reads them."""
    return "".join(line.rstrip("\r\n") + "\n" for line in lines)


def replaced(path: object, lines: list[str], replacements: Iterable[tuple[str, str]]) -> list[str]:
    lines = list(lines)
    for pair in replacements:
        old, new = (part.removesuffix("\n") + "\n" for part in pair)
        text = "\n" + text_of(lines)
        if text.count("\n" + new) == 1 and (old in new or "\n" + old not in text):
            continue
        if (count := text.count("\n" + old)) != 1:
            raise ValueError(
                f"{path} has the old lines {count} times, not once, so it was not changed"
            )
        start = text.count("\n", 0, text.index("\n" + old))
        before = lines[start : start + old.count("\n")]
        ends = (line[len(line.rstrip("\r\n")) :] for line in (*before, *lines))
        ending, own = (
            next(filter(None, ends), "\n"),
            {line.rstrip("\r\n"): line for line in before[:-1]},
        )
        after = [own.get(line, line + ending) for line in new.split("\n")[:-1]]
        after[-1] = after[-1].rstrip("\r\n") + before[-1][len(before[-1].rstrip("\r\n")) :]
        lines[start : start + len(before)] = after
    return lines


def _write(
    path: str | os.PathLike[str], lines: list[str], before: list[str], encoding: str
) -> None:
    try:
        if lines != before:
            linecache.getlines(os.path.abspath(path))  # `update_code` compares with the old text
            Path(path).write_bytes("".join(lines).encode(encoding))
    except (OSError, UnicodeError) as problem:
        raise ValueError(f"cannot write {path}: {getattr(problem, 'strerror', problem)}") from None
