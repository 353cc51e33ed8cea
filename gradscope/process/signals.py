"""Gives gradscope a last word before SIGTERM or SIGHUP kills the process, unseen by the program's own handlers."""

from __future__ import annotations

import _thread
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import FrameType
from typing import Any

_FATAL = (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else ()
_SECONDS_FOR_MAIN_THREAD = 2.0
_SECONDS_TO_DIE = 10.0  # whatever the last words are waiting for


class FatalSignalHandler:
    """Stands in for the default action of the fatal signals. A handler that the program sets takes precedence."""

    def __init__(self, speak: Callable[[int], object]) -> None:
        self._speak = speak  # receives the exit status
        self._set_handler = signal.signal
        self._get_handler = signal.getsignal
        self._dying = _thread.allocate_lock()
        self._pipe: tuple[int, ...] = ()
        self._deferring = False
        self._deferred: int | None = None
        self._installed = False

    def install(self) -> None:
        with suppress(ValueError):  # only the main thread may
            for number in _FATAL:
                if self._get_handler(number) == signal.SIG_DFL:
                    self._set_handler(number, self._handle)
            if not self._installed:
                self._installed = True
                self._pass_for_default()

    def guard_against_hangs(self) -> None:
        """Python runs no handler while the main thread waits in C, as in a stuck collective, so watch from a thread."""
        if not _FATAL or self._pipe:
            return
        reading, writing = self._pipe = os.pipe()
        os.set_blocking(writing, False)
        with suppress(ValueError):
            previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
            if previous == -1:
                _thread.start_new_thread(self._watch, (reading,))  # unknown to `threading.enumerate`
            else:
                signal.set_wakeup_fd(previous)

    def reset_after_fork(self) -> None:
        self._dying = _thread.allocate_lock()
        self._deferring, self._deferred = False, None
        if self._pipe:
            previous = signal.set_wakeup_fd(-1)
            if previous != self._pipe[1]:
                signal.set_wakeup_fd(previous)
            self._pipe = ()
        for number in _FATAL:
            if self._get_handler(number) == self._handle:
                self._set_handler(number, signal.SIG_DFL)

    def defer(self) -> None:
        """Hold a fatal signal back until `resume`, while the process is already writing its last words."""
        self._deferring = True

    def resume(self) -> None:
        self._deferring = False
        if self._deferred is not None:
            _die(self._deferred)

    def _pass_for_default(self) -> None:
        # Lightning and others call the handler they find, and would die of ours where they meant to stop gracefully.
        def shown(handler: Any) -> Any:
            return signal.SIG_DFL if handler == self._handle else handler

        @wraps(self._get_handler)
        def get_handler(signalnum: int) -> Any:
            return shown(self._get_handler(signalnum))

        @wraps(self._set_handler)
        def set_handler(signalnum: int, handler: Any) -> Any:
            stand_in = signalnum in _FATAL and handler == signal.SIG_DFL
            return shown(self._set_handler(signalnum, self._handle if stand_in else handler))

        vars(signal).update(getsignal=get_handler, signal=set_handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            _thread.start_new_thread(_die_late, (number,))
        if self._deferring:
            self._deferred = number
        elif self._dying.acquire(blocking=False):
            try:
                self._speak(-number)
            finally:
                _die(number)

    def _watch(self, reading: int) -> None:
        with suppress(OSError):
            while received := os.read(reading, 1):
                if self._get_handler(received[0]) == self._handle:
                    time.sleep(_SECONDS_FOR_MAIN_THREAD)
                    self._handle(received[0], None)


def _die_late(number: int) -> None:
    time.sleep(_SECONDS_TO_DIE)
    _die(number)


def _die(number: int) -> None:
    import ctypes

    ctypes.pythonapi.PyOS_setsig(int(number), None)  # unlike `signal.signal`, this works in any thread
    os.kill(os.getpid(), number)
