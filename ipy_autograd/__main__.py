"""`python -m ipy_autograd SCRIPT [ARGS]`: run a script, or with `-m` a module, under the check."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import functools
import importlib.util
import itertools
import os
import runpy
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .checking import ON_NAN, CheckedRun
from .pruning import hide_recorder, pruned
from .render import saving, text
from .render.words import counted
from .report import Report
from .rules import classify

if TYPE_CHECKING:
    from .recovery.last_good import LastGood


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ipy_autograd",
        usage="%(prog)s [-h] [--report FILE] [--watch] [--on-nan CHOICE] [--last-good FILE] "
        "[--fix | --no-replay] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a script, recorded, and explain its autograd errors and silent faults.",
        epilog="Exit status: 0 if all is well, 1 after an error or a finding, 2 for bad input. "
        "A script that exits with a status of its own keeps it.",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        action="append",
        default=[],
        help="also save the report as .html, .md or .json; under torchrun each rank adds .rankN",
    )
    parser.add_argument(
        "--watch",
        action="store_true",
        help="record lightly, as %%autograd_watch does, for a long run",
    )
    parser.add_argument(
        "--on-nan",
        choices=ON_NAN,
        default="continue",
        help="at a NaN, let the run go on, or raise before the update",
    )
    parser.add_argument(
        "--last-good",
        metavar="FILE",
        help="at a NaN, save the state from before the update here, for torch.load",
    )
    replays = parser.add_mutually_exclusive_group()
    replays.add_argument(
        "--fix",
        action="store_true",
        help="try the fixes, and print the best as a patch; all other output goes to stderr",
    )
    replays.add_argument(
        "--no-replay",
        dest="auto_replay",
        action="store_false",
        help="run no code twice, not even the step of a NaN under --watch",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("command", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER)
    return parser


def _compile(path: str) -> types.CodeType:
    """Compiling the bytes honours a BOM and a coding line, as Python itself does."""
    try:
        return compile(Path(path).read_bytes(), os.path.abspath(path), "exec", dont_inherit=True)
    except OSError as problem:
        raise ValueError(f"cannot read {path}: {problem.strerror}") from None
    except SyntaxError as problem:
        where = f", line {problem.lineno}" if problem.lineno else ""
        raise ValueError(f"{path}{where} is not valid Python: {problem.msg}") from None
    except ValueError as problem:
        raise ValueError(f"{path} is not valid Python: {problem}") from None


def _script(path: str) -> Callable[[], object]:
    code = _compile(path)

    def run() -> None:
        module = types.ModuleType("__main__")
        vars(module).update(__file__=code.co_filename, __builtins__=builtins, __cached__=None)
        sys.modules["__main__"] = module
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.path.dirname(os.path.realpath(code.co_filename))
        exec(code, vars(module))

    return run


def _module(name: str, *arguments: str) -> Callable[[], object]:
    sys.argv = ["-m", *arguments]  # as Python has it while it imports the packages around a module
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except ImportError as problem:
        raise ValueError(f"cannot find the module {name}: {problem}") from None
    if spec is None:
        raise ValueError(f"there is no module {name}")
    return lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run(
    program: Callable[[], object], argv: list[str], options: argparse.Namespace
) -> tuple[Report | None, BaseException | None]:
    sys.modules["ipy_autograd.__main__"] = sys.modules["__main__"]  # keep ourselves alive
    sys.argv = argv
    run = CheckedRun(
        options.watch,
        _tell,
        keeps_steps=options.fix,
        auto_replay=options.auto_replay,
        on_nan=options.on_nan,
    )
    if options.last_good:
        run.session.monitor.rescue.on_good_state = functools.partial(_save, options.last_good)
    finish = run.try_fixes if options.fix else run.finish
    with contextlib.redirect_stdout(sys.stderr) if options.fix else contextlib.nullcontext():
        try:
            program()
        except BaseException as error:
            return finish(error), error
        return finish(None), None


def _save(path: Path, last_good: LastGood) -> None:
    try:
        last_good.save(str(path))
        print(f"ipy_autograd: the last good state is saved in {path}.", file=sys.stderr)
    except (OSError, RuntimeError) as problem:  # torch raises either
        print(
            f"ipy_autograd: cannot save the last good state in {path}: {problem}", file=sys.stderr
        )


def _checkpoint_path(name: str, rank: str | None) -> Path:
    """It is absolute, since the script may change its working directory."""
    path = Path(name).expanduser().absolute()
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(
            f"cannot save the last good state as {name}: give a file in a folder that exists"
        )
    return path.with_stem(f"{path.stem}.rank{rank}") if rank else path


def _patch(report: Report) -> bytes:
    """The patch of the first fix that was tried."""
    fixes = (fix for finding in report.findings for fix in finding.fixes if fix.grade != "untried")
    edits = (edit for fix in itertools.islice(fixes, 1) for edit in fix.edits)
    return b"".join(edit.patch.encode(edit.encoding) for edit in edits)


def _tell(report: Report) -> None:
    print(text.for_stream(report, sys.stderr), file=sys.stderr, flush=True)


def _traceback(error: BaseException) -> str:
    if not classify(error):
        hide_recorder(error)
        return "".join(traceback.format_exception(error))
    short, hidden = pruned(error.__traceback__)
    count = f"({counted(hidden, 'frame')} of torch hidden)\n" if hidden else ""
    return "".join(traceback.format_exception(type(error), error, short)) + count + "\n"


def main() -> int:
    options = (parser := _parser()).parse_args()
    argv = [*(options.module or ()), *options.command]
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        parser.error("give a script, or -m and a module")
    if options.fix and options.module is not None:
        parser.error("--fix takes a script, not a module")
    rank = os.environ.get("RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else None
    try:
        program = _script(argv[0]) if options.module is None else _module(*argv)
        targets = [
            saving.checked_path(name, f".rank{rank}" if rank else "") for name in options.report
        ]
        options.last_good = options.last_good and _checkpoint_path(options.last_good, rank)
    except ValueError as problem:
        print(f"ipy_autograd: {problem}", file=sys.stderr)
        return 2
    report, error = _run(program, argv, options)
    status, output = int(bool(report and report.findings)), ""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, (int, type(None))):
            output, status = f"{error.code}\n", 1
        elif error.code:
            status = error.code
    elif error is not None:
        output, status = _traceback(error), 130 if isinstance(error, KeyboardInterrupt) else 1
    if report is not None:
        output += text.for_stream(report, sys.stderr) + "\n"
        if options.fix and (patch := _patch(report)):
            sys.stdout.buffer.write(patch)
        elif options.fix and report.findings:
            output += "ipy_autograd: no fix passed a trial, so there is no patch.\n"
        for target in targets:
            try:
                saving.save(report, target)
            except ValueError as problem:
                output, status = f"{output}ipy_autograd: {problem}\n", status or 2
    if rank is not None:
        output = "".join(f"[rank{rank}] {line}\n" for line in output.splitlines())
    sys.stdout.flush()
    sys.stderr.write(output)  # in one piece, so that the reports of several ranks do not mix
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    sys.exit(main())
