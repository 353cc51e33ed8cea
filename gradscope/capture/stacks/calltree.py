"""A tree of Python calls, so that finding an operation's stack costs only the frames that are new.

A frame's callers cannot move while it runs, so each frame can remember its place in the tree. Holding frames would
keep their variables alive. Instead each frame holds its place, in the one slot that a frame has to spare: `f_trace`.
"""

from __future__ import annotations

import sys
import weakref
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CodeType, FrameType
from typing import Any

from gradscope.capture.torchapi.internals import MODULE_CALL, MODULE_DISPATCH

MOST_CALLS = 100_000
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR  # each resumption may have another caller


class Call:
    """A function, reached by one way. To a debugger it is as good as no trace function."""

    __slots__ = ("callees", "code", "module", "remembered", "root", "sites")

    def __init__(self, root: Call | None, code: CodeType | None, module: weakref.ref[Any] | None) -> None:
        self.root = self if root is None else root
        self.code = code  # held, so that its id stays its own
        self.module = module  # the innermost running nn.Module
        self.remembered = code is not None and code is not MODULE_CALL and not code.co_flags & _RESUMABLE
        self.callees: dict[tuple[int, int, int], Call] = {}  # by offset, and the ids of their code and module
        self.sites: dict[int, Any] = {}  # by offset

    def __call__(self, *_event: object) -> None:
        return None

    def __bool__(self) -> bool:
        return False


class CallTree:
    def __init__(self) -> None:
        self.root = Call(None, None, None)
        self._size = 0

    def enter(self, innermost: FrameType) -> Call:
        """Find a frame's place. The two frames with which torch calls a module are not in the tree."""
        root = self.root
        frame: Any = innermost
        new_frames = []
        while True:
            caller, module = frame.f_back, None
            if caller is not None and caller.f_code is MODULE_DISPATCH:
                caller = caller.f_back
            if caller is not None and caller.f_code is MODULE_CALL:
                caller, module = caller.f_back, caller.f_locals["self"]
            if caller is None:
                new_frames.append((frame, 0, module))
                call = root
                break
            new_frames.append((frame, caller.f_lasti, module))
            call = caller.f_trace
            if type(call) is Call and call.root is root:
                break
            frame = caller
        remember = sys.gettrace() is None
        while new_frames:
            frame, offset, module = new_frames.pop()
            key = offset, id(frame.f_code), id(module)
            callee: Any = call.callees.get(key)
            if callee is None or (module is not None and callee.module() is not module):
                callee = call.callees[key] = self._make_callee(call, frame.f_code, module)
            call = callee
            if remember and call.remembered and (frame.f_trace is None or type(frame.f_trace) is Call):
                frame.f_trace = call
        return call

    def _make_callee(self, call: Call, code: CodeType, module: object) -> Call:
        self._size += 1
        if self._size > MOST_CALLS:  # most of them are then of modules that are gone
            self.root, self._size = Call(None, None, None), 0
        return Call(call.root, code, call.module if module is None else weakref.ref(module))

    def leave(self) -> None:
        frame: Any = sys._getframe()
        while frame is not None:
            if type(frame.f_trace) is Call:
                frame.f_trace = None
            frame = frame.f_back
