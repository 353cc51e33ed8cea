"""Follows one process from its start to its end. Every child interpreter imports this, so it imports little."""

from __future__ import annotations

import atexit
import signal
import sys
from typing import TYPE_CHECKING

from gradscope.process.imports import when_imported
from gradscope.process.processes import follow_processes
from gradscope.process.shadowing import own_imports
from gradscope.process.signals import FatalSignalHandler
from gradscope.run.plan import Plan

if TYPE_CHECKING:
    from gradscope.run.recorder import Recorder


class Supervisor:
    def __init__(self, plan: Plan, recorder: Recorder | None = None) -> None:
        """The first process of a run brings its recorder. A child gets one only if it imports torch."""
        self._plan = plan
        self._recorder = recorder
        self._begun = False
        self._signals = FatalSignalHandler(self._conclude)
        if recorder is not None:
            self._signals.install()
        follow_processes(self)

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._stop_waiting = when_imported("torch", self._attach)

    def forked(self) -> None:
        self._signals.reset_after_fork()
        self.stand_down()

    def stand_down(self) -> None:
        if self._begun:
            self._begun = False
            self._stop_waiting()
        if self._recorder is not None:
            self._recorder.abandon()
            self._recorder = None

    def note_ending(self, error: BaseException) -> None:
        if self._recorder is not None:
            self._recorder.note_ending(error)

    def finish(self, status: int) -> int:
        self._signals.defer()
        try:
            return self._conclude(status)
        except KeyboardInterrupt:
            return status or -signal.SIGINT.value
        finally:
            self._signals.resume()

    def _attach(self) -> None:
        if self._recorder is None:
            with own_imports():
                from gradscope.capture.handle import TracerHandle
                from gradscope.run.recorder import Recorder
                from gradscope.run.terminal import Terminal
            if TracerHandle.current is not None:  # this child watches itself, with the library
                return
            self._recorder = Recorder(self._plan, Terminal())
        self._signals.install()
        self._signals.guard_against_hangs()
        self._recorder.attach()

    def _conclude(self, status: int) -> int:
        recorder, self._recorder = self._recorder, None
        return status if recorder is None else recorder.finish(status)


def supervise_child() -> None:
    """Called as an interpreter starts that the traced program launched."""
    plan = Plan.inherited()
    if plan is None:
        return
    supervisor = Supervisor(plan)

    @atexit.register  # the first to be registered, and so the last to run
    def finish() -> None:
        error = getattr(sys, "last_value", None)
        if error is not None:
            supervisor.note_ending(error)
        supervisor.finish(int(error is not None))

    supervisor.begin()
