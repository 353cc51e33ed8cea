"""Puts the observer on torch's stack of function modes, and takes it off where a mode would change the program."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.autograd import Variable
from torch.compiler import is_compiling, is_dynamo_compiling

from gradscope.capture.core.context import Context, ReasonToLeave
from gradscope.capture.hooks.observer import Observer
from gradscope.capture.stacks.usercode import frames_from
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import count_modes, mode_at, pop_mode, push_mode
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.tracebacks import DETOUR

_PLAIN_ARGUMENTS = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})


class ModeStack:
    def __init__(self, context: Context, observer: Observer) -> None:
        self._context = context
        self._observer = observer
        self._threads: set[int] = set()  # those beside the first that have the observer

    def install(self, patches: Patches) -> None:
        if not internals.HAS_MODE_STACK:
            return
        patches.on_undo(lambda: self._stay_for_threads(check))
        patches.wrap(torch.overrides, "has_torch_function", self._override_check, "inference fast paths are off")
        check = torch.overrides.has_torch_function
        for module in (torch.nn.functional, sys.modules[torch.Tensor.backward.__module__]):
            patches.wrap(module, DETOUR, self._handover, "tracing is slower")
        patches.wrap(type(Variable), "__call__", self._variable_maker, "a cut by Variable() is not seen")
        patches.wrap(threading.Thread, internals.THREAD_START, self._thread_starter, "threads are only partly seen")
        self._add()
        patches.on_undo(self._remove)

    def leave(self, reason: ReasonToLeave) -> None:
        if self._remove():
            self._context.thread.observer_left_for = reason

    def come_back(self, reason: ReasonToLeave) -> bool:
        thread = self._context.thread
        if thread.observer_left_for != reason:
            return False
        thread.observer_left_for = None
        self._add()
        return True

    def come_back_within(self, frame: FrameType | None, reason: ReasonToLeave) -> None:
        """Come back from inside an operation, unless torch has lifted a mode there that must stay the lowest."""
        if self._context.thread.observer_left_for == reason and not any(
            map(internals.runs_device_mode, frames_from(frame))
        ):
            self.come_back(reason)
            if reason == "new thread":
                self._threads.add(threading.get_ident())

    def enter_backward(self, observed: bool) -> Callable[[], object] | None:
        """Put the observer on or off for a backward call, within which torch has lifted it. Returns the undoing."""
        if observed and self._context.thread.observer_left_for is None:
            return self._remove if self._add() else None
        return self._add if self._remove() else None

    def _stay_for_threads(self, check: Callable[[Any], bool]) -> None:
        """Leave the check in place for threads that still have the observer, which only they can drop."""
        if self._threads - {threading.get_ident()}:
            torch.overrides.has_torch_function = check  # type: ignore[assignment]

    def _add(self) -> bool:
        if not (self._context.active and internals.HAS_MODE_STACK):
            return False
        if not count_modes():
            push_mode(self._observer)
            return True
        modes = internals.function_modes()
        if any(mode is self._observer for mode in modes):
            return False
        # Below the script's own modes, so that each of them pops itself and not us.
        modes.insert(int(internals.is_device_mode(modes[0])), self._observer)
        internals.set_function_modes(modes)
        return True

    def _is_alone(self) -> bool:
        return count_modes() == 1 and mode_at(0) is self._observer

    def _remove(self) -> bool:
        if self._is_alone():
            pop_mode()
            return True
        if not internals.HAS_MODE_STACK:
            return False
        modes = internals.function_modes()
        others = [mode for mode in modes if mode is not self._observer]
        if len(others) == len(modes):
            return False
        internals.set_function_modes(others)
        return True

    def _handover(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Give torch's Python functions a short way to the observer: torch's own costs more than the observer does."""
        observe, observer, is_alone = self._observer.__torch_function__, self._observer, self._is_alone

        @functools.wraps(original)
        def handle_torch_function(function: Any, relevant_args: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not (is_alone() and _PLAIN_ARGUMENTS.issuperset(map(type, relevant_args))):
                return original(function, relevant_args, *args, **kwargs)
            pop_mode()
            try:
                return observe(function, (), args, kwargs, sys._getframe(1).f_back)
            finally:
                push_mode(observer)

        return handle_torch_function

    def _variable_maker(self, _bound: object) -> Callable[..., Any]:
        """Show `Variable(x)` to the observer. It detaches `x`, and is the one such call that torch shows to no mode."""
        make: Any = functools.partial(type.__call__, Variable)
        make.__name__ = "Variable"

        def __call__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            is_plain = cls is Variable and args and type(args[0]) in _PLAIN_ARGUMENTS
            if is_compiling() or not (is_plain and self._is_alone()):
                return type.__call__(cls, *args, **kwargs)
            pop_mode()
            try:
                return self._observer.__torch_function__(make, (), args, kwargs, sys._getframe(1))
            finally:
                push_mode(self._observer)

        return __call__

    def _override_check(self, original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """Hide the observer from attention modules, which under any mode take a path that computes other numbers."""

        def has_torch_function(relevant_args: Any) -> bool:
            if is_compiling():
                return original(relevant_args)
            asked_by_module = str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.nn.modules.")
            removed = asked_by_module and self._remove()
            try:
                return original(relevant_args)
            finally:
                if removed:
                    self._add()

        internals.script_as(has_torch_function, original)
        return has_torch_function

    def _thread_starter(self, original: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
        """Let a thread get the observer with its first node, and drop it: no Python object may stay in torch's care."""

        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            self._context.thread.observer_left_for = "new thread"
            try:
                original(thread)
            finally:
                if self._context.thread.observer_left_for != "new thread":
                    self._remove()
                    self._threads.discard(threading.get_ident())

        return start
