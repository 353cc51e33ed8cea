"""Puts the observer on torch's stack of function modes, and takes it off where a mode would change the program."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from gradscope.capture import internals

if TYPE_CHECKING:
    from gradscope.capture.session import Session


class Presence:
    def __init__(self, session: Session, observer: object) -> None:
        self._session = session
        self._observer = observer

    def install(self) -> None:
        patches = self._session.patches
        patches.wrap(torch.overrides, "has_torch_function", self._override_check, "inference fast paths are off")
        patches.wrap(threading.Thread, internals.THREAD_START, self._thread_starter, "threads are only partly seen")
        self._add()
        patches.on_undo(self._remove)

    def leave(self, reason: str) -> None:
        if self._remove():
            self._session.thread.away = reason

    def come_back(self, reason: str) -> bool:
        thread = self._session.thread
        if thread.away != reason:
            return False
        thread.away = None
        self._add()
        return True

    @contextlib.contextmanager
    def during_backward(self, wanted: bool) -> Iterator[None]:
        """torch takes a mode off while the mode handles a call, and `backward` is such a call."""
        if wanted and self._session.thread.away is None:
            undo = self._remove if self._add() else None
        else:
            undo = self._add if self._remove() else None
        try:
            yield
        finally:
            if undo:
                undo()

    def _add(self) -> bool:
        modes = internals.function_modes()
        if not self._session.active or any(mode is self._observer for mode in modes):
            return False
        # Below the script's own modes, so that each of them pops itself and not us.
        modes.insert(int(bool(modes) and internals.is_device_mode(modes[0])), self._observer)
        internals.set_function_modes(modes)
        return True

    def _remove(self) -> bool:
        modes = internals.function_modes()
        others = [mode for mode in modes if mode is not self._observer]
        if len(others) == len(modes):
            return False
        internals.set_function_modes(others)
        return True

    def _override_check(self, original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """Attention modules give up their fast path, which computes other numbers, when any mode is active."""

        def has_torch_function(relevant_args: Any) -> bool:
            if torch.compiler.is_compiling():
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
        """A thread gets the observer with its first node, and must not end with a Python object in torch's care."""

        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            self._session.thread.away = "new thread"
            try:
                original(thread)
            finally:
                if self._session.thread.away != "new thread":
                    self._remove()

        return start
