"""`--pdb`: when to stop, in which frame, and in which of the run's processes."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING

from gradscope.capture.handle import TracerHandle
from gradscope.process.runner import flush_streams
from gradscope.process.shadowing import own_imports
from gradscope.process.tracebacks import entries_of, exception_chain
from gradscope.run.plan import Plan
from gradscope.run.terminal import Terminal

if TYPE_CHECKING:
    from gradscope.findings import Finding, Report

_HEAD_START_SECONDS = 2.0  # for a rank that saw the cause, when this one got only the NaN of an all-reduce


class DebuggerStops:
    """A run stops at most twice: at its first error or warning, and at a crash that has a diagnosis."""

    def __init__(self, plan: Plan, terminal: Terminal, tracing: TracerHandle) -> None:
        self._plan = plan
        self._terminal = terminal
        self._tracing = tracing
        self._training_code: set[CodeType] = set()  # the user's functions that lead to a backward call
        self.has_stopped = False

    def note_backward(self) -> None:
        self._training_code.update(frame.f_code for frame in self._tracing.user_frames(sys._getframe()))

    def at_backward(self, report: Report) -> None:
        """Before the step spreads a NaN to the weights. Other rules need the whole iteration."""
        self._stop_running(report, [alarm for alarm in report.alarms if alarm.code == "nonfinite"], "after backward")

    def between_iterations(self, report: Report) -> None:
        self._stop_running(report, report.alarms, f"after iteration {report.iterations:,}")

    def at_crash(self, report: Report, error: BaseException) -> None:
        with self._turn("crash", wanted=bool(report.alarms)) as is_ours:
            if not is_ours:
                return
            for link in reversed(exception_chain(error)):  # the first error, which others may have wrapped
                frames = [entry.tb_frame for entry in entries_of(link) if self._tracing.is_user_frame(entry.tb_frame)]
                if frames:
                    self._open(report, report.alarms[0], "at the crash", frames[-1], link.__traceback__)
                    return

    def _stop_running(self, report: Report, alarms: list[Finding], moment: str) -> None:
        frames = self._tracing.user_frames(sys._getframe())
        if self.has_stopped or not alarms or not frames:
            return
        self.has_stopped = True
        if alarms[0].is_inferred and report.records[0].process.rank is not None:
            time.sleep(_HEAD_START_SECONDS)
        # An iteration's end is noticed within the next forward pass, while the loop still holds the last one's tensors.
        loops = [frame for frame in frames if frame.f_code in self._training_code]
        with self._turn("finding", wanted=True) as is_ours:
            if is_ours:
                self._open(report, alarms[0], moment, (loops or frames)[-1], None)

    def _open(
        self, report: Report, finding: Finding, moment: str, frame: FrameType, traceback: TracebackType | None
    ) -> None:
        with own_imports():
            from gradscope.process.debugger import stop_in
            from gradscope.render.terminal import print_finding

        flush_streams()
        self._terminal.clear_status()
        with suppress(OSError), open(self._terminal.descriptor, "w", closefd=False) as screen:
            print_finding(report, finding, screen)
            rank = report.records[finding.record].process.rank
            who = "" if rank is None else f" in rank {rank}"
            print(f"gradscope: stopped{who} {moment}. `continue` goes on.", file=screen)
        with self._tracing.looking_away():
            stop_in(frame, traceback)

    @contextmanager
    def _turn(self, occasion: str, wanted: bool) -> Iterator[bool]:
        """Whether this process is the first to want this stop.

        The others wait here until its debugger is left, since a launcher ends all the ranks when one exits.
        """
        try:
            turns = Path(self._plan.turns_file).open("a+")  # noqa: SIM115 - only opening it may fail
        except OSError:
            yield wanted
            return
        with turns:
            if os.name == "posix":
                import fcntl

                with suppress(OSError):  # some network disks have no locks
                    fcntl.lockf(turns, fcntl.LOCK_EX)
            turns.seek(0)
            is_ours = wanted and occasion not in turns.read()
            if is_ours:
                with suppress(OSError):
                    os.write(turns.fileno(), occasion.encode())
            yield is_ours
