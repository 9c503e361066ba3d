"""Judges each call of a replay by the allow-list, before it happens."""

from __future__ import annotations

import contextlib
import dis
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from ...code.source import Role, is_ours, is_torch, is_users, role_of
from ...libraries import huggingface, pytorch_lightning
from ...patches import WRAPPER_NAME, Function, Patches
from ...torchapi import internals
from ...torchapi.internals import is_any_mode_on
from .. import allowlist
from ..allowlist import Callee, Trust
from ..snapshot.library_state import LibraryState
from ..snapshot.python_objects import names_used
from ..snapshot.standins import MAY_HAVE_EFFECTS
from ..snapshot.tensors import TensorState
from ..watchdog import Watchdog

_NEVER = {
    "use the network": "socket _socket ssl _ssl http urllib",
    "start a command": "subprocess _posixsubprocess webbrowser",
    "use a pool of processes": "concurrent",
}
"""These are refused anyway. Naming them gives the plainer reason, and no offer to go ahead."""
_REFUSED = {package: action for action, packages in _NEVER.items() for package in packages.split()}
_SETTERS = ("set_", "enable", "disable", "use_", "__setattr__")
_NATIVE_SETTERS = ("_set_", "set_", "_cuda_set")
_NODE_HOOKS = ("register_hook", "register_prehook", "register_hooks")
_MAY_WRITE_ANYWHERE = (Trust.USER, Trust.PYTHON)
_STANDARD = sys.stdlib_module_names
_CHANGES_A_FILE = ("write", "writelines", "truncate", "close", "detach", "reconfigure")


class CallGuard:
    """A profile function sees calls of Python and of most native code. The snapshot puts tripwires
    on the rest, such as Cython's functions, which Python shows only from 3.12."""

    def __init__(self, watchdog: Watchdog, libraries: LibraryState, tensors: TensorState) -> None:
        self.watchdog = watchdog
        self.tensors = tensors
        self.libraries = libraries
        self.past_failure = False
        """The run has reached lines that the user's own run never did."""
        self.older = libraries.snapshot.has
        self._limit = Trust.PYTHON
        self._codes = libraries.codes
        self._kept: list[object] = []
        self._natives: dict[object, Trust] = {}
        self._opaque = allowlist.packages_with_native_code() | _packages_at_work()
        self._boundary: types.FrameType | None = None
        # Python 3.11 calls these through a borrowed reference. If a finalizer stops the replay just
        # before such a call, Python drops its own, and would then call freed memory.
        self._profile, self._trace = self._on_event, self._rearm

    def install(self, patches: Patches) -> None:
        def judged(method: Function, *args: object, **kwargs: object) -> object:
            callee = allowlist.native_callee(getattr(method, "__func__", method))
            self._judge(callee, Trust.UNKNOWN, None)
            return method(*args, **kwargs)

        for owner, name in allowlist.unknown_methods(internals.NATIVE):
            patches.wrap(owner, name, judged, self.watchdog.applies)

    def pass_failure(self) -> None:
        self.past_failure, self._limit = True, Trust.CORE

    @contextlib.contextmanager
    def watching(self, boundary: types.FrameType) -> Iterator[None]:
        """`boundary` is the frame that runs the block."""
        self.past_failure, self._limit = False, Trust.PYTHON
        tracer, self._boundary = sys.gettrace(), boundary
        self.watchdog.before_raising = self._rearm_soon
        try:
            with _monitored(self._on_any_call):
                sys.setprofile(self._profile)
                yield
        finally:
            self.watchdog.before_raising = lambda: None
            if sys.gettrace() == self._rearm:
                sys.settrace(tracer)
            sys.setprofile(None)
            self._boundary = None

    def _rearm_soon(self) -> None:
        """Python drops a profile function that raises, and `finally` blocks have yet to run."""
        frame: types.FrameType | None = sys._getframe()
        while frame is not None and frame is not self._boundary:
            frame.f_trace, frame.f_trace_opcodes = self._rearm, True
            frame = frame.f_back
        sys.settrace(self._trace)

    def _rearm(self, frame: types.FrameType, event: str, arg: object) -> None:
        if self._boundary is not None and sys.getprofile() is None:
            sys.setprofile(self._profile)

    def _on_event(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if event == "c_return":
            return
        if event == "c_call":
            if self._codes.get(id(frame.f_code)) is not Trust.OURS:
                self._on_native(frame, arg)
        elif event == "call":
            trust = self._codes.get(id(frame.f_code), Trust.UNKNOWN)
            if trust > self._limit or self.past_failure:
                self._on_python(frame)
                trust = self._codes.get(id(frame.f_code), Trust.UNKNOWN)
            if trust in _MAY_WRITE_ANYWHERE and not is_any_mode_on() and self.watchdog.engaged:
                codes = [one.f_code for one, _ in traceback.walk_stack(frame)]
                if not _is_in_librarys_operator(codes):
                    self.tensors.protect_all()  # it runs inside an op, where the recorder is off
        elif self.past_failure and event == "return":
            self._on_return(frame)

    def _on_any_call(self, frame: types.FrameType, function: object) -> None:
        function = function.__func__ if type(function) is types.MethodType else function
        if type(function) is types.BuiltinFunctionType:
            self._on_native(frame, function)
        elif self.watchdog.engaged and (callee := allowlist.unknown_callable(function)):
            self._judge(callee, Trust.UNKNOWN, frame)

    def _trust(self, frame: types.FrameType) -> Trust:
        code = frame.f_code
        trust = self._codes.get(id(code))
        if trust is None:
            trust = self._codes[id(code)] = self._learn(frame)
            self._kept.append(code)
        return trust

    def _learn(self, frame: types.FrameType) -> Trust:
        filename = frame.f_code.co_filename
        if is_ours(filename):
            return Trust.OURS
        if role_of(filename) is Role.USER:
            return Trust.USER
        if filename.startswith("<") and not filename.startswith("<frozen"):
            return Trust.PURE  # made by `exec`, as a dataclass's methods are
        callee = _callee_of(frame)
        trust = allowlist.trust_in(callee)
        package = callee.package
        is_library = not (package in sys.stdlib_module_names or role_of(filename) is Role.NOISE)
        if trust is Trust.UNKNOWN and is_library and package not in self._opaque:
            named = frame.f_globals.keys() & names_used(frame.f_code)
            if not allowlist.uses_foreign_functions(frame.f_globals[name] for name in named):
                trust = Trust.PYTHON
        if trust is Trust.CORE and frame.f_code.co_name.startswith(_SETTERS):
            self.libraries.note_globals(frame)
        if is_library and trust > Trust.CORE:
            with self.watchdog.released():
                self.libraries.note(frame, distrust=trust is Trust.PYTHON)
        return trust

    def _on_python(self, frame: types.FrameType) -> None:
        if not self.watchdog.engaged:
            return
        trust = self._trust(frame)
        if trust > self._limit:
            self._judge(_callee_of(frame), trust, frame.f_back)
        elif self.past_failure and frame.f_code.co_name == WRAPPER_NAME and trust is Trust.OURS:
            callee = allowlist.native_callee(frame.f_locals["original"])
            if callee.name.rpartition(".")[2] not in ("write", "flush", "_find_and_load"):
                trust = min(allowlist.trust_in(callee), Trust.LISTED)  # it is diverted or muted
                self._judge(callee, trust, frame.f_back)

    def _on_return(self, frame: types.FrameType) -> None:
        """The rest of a library's function has not run before either."""
        caller = frame.f_back
        if self.watchdog.stop is None and self.watchdog.engaged and caller and _is_returning(frame):
            mine, theirs = self._trust(frame), self._trust(caller)
            if mine <= Trust.CORE < theirs and _callee_of(caller).package not in _STANDARD:
                self.watchdog.refuse(f"go on inside `{_callee_of(caller)}`")

    def _on_native(self, frame: types.FrameType, function: types.BuiltinFunctionType) -> None:
        if not self.watchdog.engaged or internals.calls_operator(frame.f_code):
            return  # an operator is judged by its name, when the recorder sees it
        owner = function.__self__
        kind = type(owner)
        is_method = owner is not None and function.__module__ is None and not issubclass(kind, type)
        key = (kind, function.__name__) if is_method and kind is not types.ModuleType else function
        trust = self._natives.get(key)
        if trust is None:
            trust = self._natives[key] = allowlist.trust_in_native(function)
        is_switch = trust is Trust.CORE and function.__name__.startswith(_NATIVE_SETTERS)
        if is_switch and not self.libraries.note_setting(function):
            # Inside torch, such a switch is set and reset in pairs, except by a public setter.
            code = frame.f_code
            is_paired = is_torch(code.co_filename) and not code.co_name.startswith(_SETTERS)
            trust = Trust.LISTED if is_paired else Trust.UNKNOWN
        if function.__name__ in _NODE_HOOKS and internals.takes_hooks(owner):
            self.tensors.before_node_hook(owner)  # type: ignore[arg-type]
        if trust <= Trust.CORE:
            return
        if kind.__module__ == "_io" and function.__name__ in _CHANGES_A_FILE and self.older(owner):
            trust = Trust.UNKNOWN  # a way round the muted methods, as `file.buffer.write` is
        elif huggingface.only_changes_tokenizer(owner, function.__name__) and not self.older(owner):
            trust = Trust.LISTED
        if trust > self._limit:
            self._judge(allowlist.native_callee(function), trust, frame)

    def _judge(self, callee: Callee, trust: Trust, caller: types.FrameType | None) -> None:
        stack = traceback.walk_stack(caller) if caller else ()
        codes = [frame.f_code for frame, _ in stack]
        if any(internals.is_kernel_of_torch(code.co_filename) for code in codes):
            return
        if callee.package not in _STANDARD and _is_in_librarys_operator(codes):
            return
        is_standard = callee.package in _STANDARD
        while caller is not None and _callee_of(caller).package in _STANDARD:
            caller = caller.f_back
        asker = Trust.OURS if caller is None else self._trust(caller)
        if (
            is_standard
            and asker is Trust.OURS
            and caller
            and caller.f_code.co_name != "run_from_here"
        ):
            return  # our own plumbing
        if trust <= Trust.PYTHON:
            unwinding = self.watchdog.stop is not None and sys.exc_info()[0] is not None
            if trust <= self._limit or unwinding or (is_standard and asker is Trust.CORE):
                return
        if trust is Trust.UNKNOWN and (action := _REFUSED.get(callee.package)):
            self.watchdog.refuse(action)
        if trust is Trust.UNKNOWN and callee.package in self.watchdog.allowed:
            return
        why = "" if self.past_failure else MAY_HAVE_EFFECTS
        self.watchdog.refuse(f"call `{callee}`", why, callee.package)


def _callee_of(frame: types.FrameType) -> Callee:
    module = frame.f_globals.get("__name__")
    if role_of(frame.f_code.co_filename) is Role.USER or not isinstance(module, str):
        module = "__main__"  # the user's own file may be called `code` or `queue`
    name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
    return Callee(module, name.partition(".<locals>")[0])


def _is_in_librarys_operator(codes: list[types.CodeType]) -> bool:
    """Whether a stack, innermost first, is a library's code for an operator, which declares its writes."""
    outside_user = itertools.takewhile(lambda code: not is_users(code), codes)
    return any(map(internals.calls_operator, outside_user))


def _is_returning(frame: types.FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("RETURN_V", "RETURN_C"))


def _packages_at_work() -> set[str]:
    """A package with a running thread may act on a change before it is rolled back."""
    found = set()
    for ident, innermost in sys._current_frames().items():
        frame = innermost if ident != threading.get_ident() else None
        while frame is not None:
            if not pytorch_lightning.only_draws((callee := _callee_of(frame)).module):
                found.add(callee.package)
            frame = frame.f_back
    return found


@contextlib.contextmanager
def _monitored(on_call: Callable[[types.FrameType, object], None]) -> Iterator[None]:
    """From Python 3.12, a profile function misses pybind11's methods, and this sees every call."""
    monitoring: Any = getattr(sys, "monitoring", None)
    tool = monitoring and next((n for n in (3, 4, 2, 5) if monitoring.get_tool(n) is None), None)
    if tool is None:
        yield
        return
    thread = threading.get_ident()

    def callback(code: types.CodeType, offset: int, function: object, first: object) -> object:
        if is_ours(code.co_filename):
            return monitoring.DISABLE
        if type(function) is not types.FunctionType and threading.get_ident() == thread:
            on_call(sys._getframe(1), function)
        return None

    monitoring.use_tool_id(tool, "ipy_autograd")
    try:
        monitoring.register_callback(tool, monitoring.events.CALL, callback)
        monitoring.set_events(tool, monitoring.events.CALL)
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, monitoring.events.CALL, None)
        monitoring.free_tool_id(tool)
