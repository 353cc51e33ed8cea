"""Opens the user's debugger in a frame that is not the running one."""

from __future__ import annotations

import os
import pdb
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType, TracebackType
from typing import Any, TextIO

from gradscope.process.tracebacks import is_own


def stop_in(frame: FrameType, traceback: TracebackType | None = None) -> None:
    """`frame` is on the stack, or else in `traceback`. Quitting pdb ends a program that is still running."""
    hook = os.environ.get("PYTHONBREAKPOINT", "")
    if hook not in ("", "pdb.set_trace") or sys.breakpointhook is not sys.__breakpointhook__:
        _call_breakpoint_as(frame)
        return
    with _keyboard() as keyboard:
        debugger = _Pdb(frame, keyboard)
        debugger.reset()
        if traceback is None:
            _interact_while_running(debugger, frame)
        else:
            debugger.interaction(None, traceback)


def _call_breakpoint_as(frame: FrameType) -> None:
    """A hook stops in its caller, so the caller is given the frame's file, line, name and variables."""
    code = compile("\n" * (frame.f_lineno - 1) + "breakpoint()", frame.f_code.co_filename, "exec")
    exec(code.replace(co_name=frame.f_code.co_name), frame.f_globals, frame.f_locals)


def _interact_while_running(debugger: _Pdb, frame: FrameType) -> None:
    # `set_trace` alone would stop at the next line, and a framework may not return to this frame until it has trained.
    debugger.set_trace(frame)
    tracer = sys.gettrace()
    sys.settrace(None)
    for running, _ in walk_stack(frame):
        running.f_trace_opcodes = False  # since Python 3.13 it is on, and the first `next` would stay on its line
    debugger.interaction(sys._getframe(), None)
    if debugger.quitting:
        raise SystemExit(1)
    if frame.f_trace is not None:  # the user is stepping, or has set a breakpoint
        sys.settrace(tracer)


@contextmanager
def _keyboard() -> Iterator[TextIO | None]:
    """None if `sys.stdin` will do. multiprocessing points it at the null device, and leaves the descriptor open."""
    if sys.stdin is sys.__stdin__:
        yield None
    else:
        with open(0, closefd=False) as keyboard:
            yield keyboard


class _Pdb(pdb.Pdb):
    def __init__(self, frame: FrameType, keyboard: TextIO | None) -> None:
        screen = None
        if keyboard is not None or (os.isatty(0) and not os.isatty(1)):  # the prompt must not vanish into a log
            screen = sys.__stderr__
        # With its handler, a later Ctrl-C would open pdb again and not end the program.
        super().__init__(stdin=keyboard, stdout=screen, skip=["gradscope.*"], nosigint=True)
        self._first_frame = frame

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        stack = [entry for entry in super().get_stack(f, t)[0] if not is_own(entry[0].f_code)]
        frames = [frame for frame, _ in stack]
        if (t is not None or (f is not None and is_own(f.f_code))) and self._first_frame in frames:
            return stack, frames.index(self._first_frame)
        return stack, len(stack) - 1

    def do_EOF(self, arg: str) -> Any:
        """A job with no terminal must not be lost for want of an answer."""
        if os.isatty(0):
            return super().do_EOF(arg)
        self.message("\nthere is no input for the debugger, so the program goes on")
        return self.do_continue(arg)
