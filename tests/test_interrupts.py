"""An interrupt stops a recorded program wherever it lands, and reads as it would without us."""

import gc
import sys
import traceback
import types

import pytest
import torch

import ipy_autograd
from ipy_autograd.pruning import hide_recorder, shows_recorder

from .programs import compiled, run
from .test_transparency import BUSY, SETUP, profiled

DEEP = """
h = w
for _ in range(1100): h = h.neg()
h.sum().backward()
"""
ENDING = """
net[0] = nn.Linear(3, 4); del h, t, opt, net, shared
gc.collect(1); w.sum().backward(); finished = True
"""


@pytest.fixture
def no_collections():
    """The collector would run the finalizers of other tests in the middle of a program."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def calls(source, checked, goal=None):
    """The Python functions that a program enters. The first entry into `goal` is interrupted."""
    scope, entered, error = (
        run("import gc; h0 = w.sum(); h = t = opt = shared = 0", SETUP)[1],
        {},
        None,
    )
    code = compiled(source + ENDING)
    gc.collect(1)

    def on_event(frame, event, arg):
        if event == "call" and frame.f_code is not code:
            entered[frame.f_code] = None
            if frame.f_code is goal:
                raise KeyboardInterrupt

    with ipy_autograd.check() if checked else torch.enable_grad():
        try:
            with torch.enable_grad(), profiled(on_event):
                exec(code, scope)
        except KeyboardInterrupt as raised:
            error = raised
    return entered, error, "finished" in scope


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("source", [BUSY, DEEP], ids=["busy", "deep"])
def test_no_interrupt_is_lost_or_shows_our_frames(source, no_collections):
    calls(source, True)  # which imports what it needs
    plain = calls(source, False)[0]
    added = [code for code in calls(source, True)[0] if code not in plain]
    goals = [code for code in added if "<" not in code.co_name or code.co_name == "<lambda>"]
    goals = [code for code in goals if code.co_name == "__del__"] if source is DEEP else goals
    # Interrupted on entry, any `__exit__` written in Python leaves its block open. So does torch's.
    goals = [code for code in goals if code.co_name not in ("_exit_inference_mode", "_pop")]
    reached = 0
    for goal in goals:
        entered, error, finished = calls(source, True, goal)
        if goal in entered:
            reached += 1
            assert error is not None and not finished, goal
            assert shows_recorder(error) or "ipy_autograd" not in goal.co_filename, goal
            hide_recorder(error)
            text = "".join(traceback.format_exception(error))
            assert "ipy_autograd/record" not in text and "During handling" not in text, text
            assert torch._C._len_torch_function_stack() == 0 and sys.gettrace() is None
            assert not torch.is_inference_mode_enabled(), goal
            assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None, goal
    assert reached > 0.9 * len(goals) > 0


@pytest.mark.parametrize("switch", [1, 2], ids=["entering", "leaving"])
def test_an_interrupt_at_a_no_grad_block_leaves_gradients_on(switch):
    switches = []

    def on_event(frame, event, arg):
        if event == "call" and frame.f_code.co_name == "_note_grad_mode":
            switches.append(event)
            if len(switches) == switch:
                raise KeyboardInterrupt

    with torch.enable_grad(), ipy_autograd.check():
        with pytest.raises(KeyboardInterrupt), profiled(on_event), torch.no_grad():
            pass
        assert torch.is_grad_enabled()


@pytest.mark.parametrize("function", ["describe", "_end_step", "_learn"])
def test_a_cell_shows_the_interrupt_alone(kernel, function):
    kernel.ok(f"""
        %autograd_watch on
        def interrupt(frame, event, arg):
            if frame.f_code.co_name == {function!r}: raise KeyboardInterrupt
        w = torch.ones(3, requires_grad=True); opt = torch.optim.SGD([w], 0.1)
    """)
    reply = kernel.run("sys.setprofile(interrupt)\nw.cosh().sum().backward(); opt.step()")
    assert reply.content["ename"] == "KeyboardInterrupt" and "w.cosh()" in reply.traceback
    assert "ipy_autograd" not in reply.traceback and "During handling" not in reply.traceback


def test_an_error_that_led_to_another_keeps_its_place_without_our_frames(kernel):
    cell = "try: torch.ones(2) @ torch.ones(3)\nexcept RuntimeError as e: raise ValueError from e"
    wanted = kernel.run(cell).traceback
    kernel.ok("%autograd_watch on")
    found = kernel.run(cell).traceback
    assert "direct cause" in found and found.count("\n") == wanted.count("\n")


def test_a_frame_without_a_line_is_kept():
    entry = types.TracebackType(None, sys._getframe(), 10**6, -1)
    error = KeyboardInterrupt().with_traceback(entry)
    hide_recorder(error)
    assert error.__traceback__.tb_frame is entry.tb_frame
    assert error.__traceback__.tb_lineno == entry.tb_lineno
