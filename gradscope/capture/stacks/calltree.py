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

    __slots__ = ("callees", "code", "latest", "module", "offset", "remembered", "root", "sites")

    def __init__(self, root: Call | None, code: CodeType | None, offset: int, module: weakref.ref[Any] | None) -> None:
        self.root = self if root is None else root
        self.code = code  # held, so that its id stays its own
        self.module = module  # the innermost running nn.Module
        self.offset = offset  # of the call that led here
        self.remembered = code is not None and code is not MODULE_CALL and not code.co_flags & _RESUMABLE
        self.latest: Call | None = None  # the callee that was entered last: most functions have only one
        self.callees: dict[tuple[int, int], Call] = {}
        self.sites: dict[int, Any] = {}  # by offset

    def __call__(self, *_event: object) -> None:
        return None

    def __bool__(self) -> bool:
        return False


class CallTree:
    def __init__(self) -> None:
        self.root = Call(None, None, 0, None)
        self._size = 0

    def enter(self, innermost: FrameType) -> Call:
        if self._size > MOST_CALLS:  # most of them are then of modules that are gone
            self.root, self._size = Call(None, None, 0, None), 0
        new = []
        frame: Any = innermost
        call = root = self.root
        offset = 0
        while frame is not None:
            known = frame.f_trace
            if known is not None and type(known) is Call and known.root is root:
                call, offset = known, frame.f_lasti
                break
            new.append(frame)
            frame = frame.f_back
        remember = sys.gettrace() is None
        for frame in new[::-1]:
            code, callee = frame.f_code, call.latest
            if code is MODULE_CALL:
                callee = self._module_callee(call, offset, frame.f_locals["self"])
            elif code is MODULE_DISPATCH:
                continue
            elif callee is None or callee.code is not code or callee.offset != offset:
                key = offset, id(code)
                if (callee := call.callees.get(key)) is None:
                    callee = self._add(call, key, Call(root, code, offset, call.module))
                call.latest = callee
            call, offset = callee, frame.f_lasti
            if call.remembered and remember and (frame.f_trace is None or type(frame.f_trace) is Call):
                frame.f_trace = call
        return call

    def _module_callee(self, call: Call, offset: int, module: object) -> Call:
        key = offset, id(module)
        callee = call.callees.get(key)
        if callee is None or callee.module is None or callee.module() is not module:
            return self._add(call, key, Call(call.root, MODULE_CALL, offset, weakref.ref(module)))
        return callee

    def _add(self, call: Call, key: tuple[int, int], callee: Call) -> Call:
        self._size += 1
        call.callees[key] = callee
        return callee

    def leave(self) -> None:
        frame: Any = sys._getframe()
        while frame is not None:
            if type(frame.f_trace) is Call:
                frame.f_trace = None
            frame = frame.f_back
