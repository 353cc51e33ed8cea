"""Keeps the record of one process up to date on disk."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gradscope.capture.handle import TracerHandle
from gradscope.capture.options import TraceOptions
from gradscope.process.pacing import Pace
from gradscope.process.shadowing import own_imports
from gradscope.record.model import Record
from gradscope.record.store import record_path, save
from gradscope.run.job_stop import JobStop
from gradscope.run.plan import Plan
from gradscope.run.progress import Progress
from gradscope.run.stopping import DebuggerStops
from gradscope.run.terminal import Terminal

if TYPE_CHECKING:
    from gradscope.findings import Report

Conclusion = Callable[[Record, int, bool], int]
"""Takes the last record, the program's status and whether a failure to save was told. Returns the run's status."""


class Recorder:
    def __init__(self, plan: Plan, terminal: Terminal, report: Conclusion | None = None) -> None:
        """Only the first process of a run has `report`."""
        self._plan = plan
        self._terminal = terminal
        self._report = report
        options = TraceOptions(plan.include, plan.keep_iterations, plan.loss_log, plan.study, plan.sample)
        self._tracing = TracerHandle.current = TracerHandle(options, self._on_backward if plan.pdb else None)
        self._tracing.iteration_listeners.append(self._on_iteration)
        self._progress = Progress(terminal, self._tracing)
        self._debugger = DebuggerStops(plan, terminal, self._tracing)
        self._pace = Pace(urgent=bool(plan.stop_on) or plan.pdb)
        self._is_count_stale = False  # a record was saved since the alarms were counted
        self._shows_status = not plan.pdb  # the debugger needs the whole terminal
        self._alarms = self._facts_at_backward = 0
        self._path = record_path(Path(plan.out), plan.run_id, os.getpid())
        self._save_failed = self._stopped = False
        self._job_stop = JobStop(plan, lambda: self._finish(0, may_wait=False))
        if report is not None:  # from now on, the folder no longer shows an earlier run
            self._save(self._snapshot())

    def attach(self) -> None:
        self._tracing.attach()
        if self._report is not None:
            for limit in self._tracing.limits:  # such as a seam that this torch lacks
                self._terminal.say(limit)

    def abandon(self) -> None:
        self._tracing.abandon()

    def note_ending(self, error: BaseException) -> None:
        self._terminal.clear_status()
        self._tracing.note_ending(error)
        if self._plan.pdb and _is_crash(error) and (report := self._diagnose(self._snapshot())):
            with self._tracing.containing_errors():
                self._debugger.at_crash(report, error)

    def finish(self, status: int) -> int:
        """A negative status is a signal. The job may be hanging then, so nothing waits for a device."""
        self._job_stop.leave_to_main_thread()
        return self._finish(status, may_wait=status >= 0)

    def _finish(self, status: int, may_wait: bool) -> int:
        self._terminal.clear_status()
        record = self._snapshot(may_wait)
        record.process.exit_status = status
        with self._tracing.containing_errors():
            self._tracing.detach()  # daemon threads and destructors may still use torch
        self._save(record)
        return status if self._report is None else self._report(record, status, self._save_failed)

    def _on_iteration(self, iteration: int) -> None:
        if self._plan.max_iterations is not None and iteration >= self._plan.max_iterations:
            self._stopped = True
            raise SystemExit(0)
        stop = self._job_stop.requested_at is not None
        if not stop and self._pace.is_due(iteration, self._tracing.fact_count) and (report := self._refresh()):
            if self._plan.pdb:
                self._debugger.between_iterations(report)
            stop = any(finding.code in self._plan.stop_on for finding in report.findings)
        if stop:
            self._stopped = True
            self._job_stop.stop()
            raise SystemExit(0)
        if self._shows_status and self._progress.is_due():
            if self._is_count_stale:
                with self._pace.timing():
                    self._diagnose(self._snapshot())
            self._progress.show(iteration, self._alarms)

    def _on_backward(self) -> None:
        if self._debugger.has_stopped:
            return
        self._debugger.note_backward()
        if self._facts_at_backward != self._tracing.fact_count:
            self._facts_at_backward = self._tracing.fact_count
            if report := self._refresh():
                self._debugger.at_backward(report)

    def _refresh(self) -> Report | None:
        """Save the record. It is diagnosed in this process only if the program may have to stop for a finding."""
        with self._pace.timing(), self._tracing.containing_errors():
            record = self._snapshot()
            self._save(record)
            self._is_count_stale = True
            if record.process.rank is not None:
                self._shows_status &= record.process.rank == 0
                if self._plan.stop_on:
                    self._job_stop.listen()
            if self._plan.stop_on or (self._plan.pdb and not self._debugger.has_stopped):
                return self._diagnose(record)
        return None

    def _diagnose(self, record: Record) -> Report | None:
        self._is_count_stale = False
        with self._tracing.containing_errors():
            report = _load_rules()([record], None)
            self._alarms = len(report.alarms)
            return report
        return None

    def _snapshot(self, may_wait: bool = True) -> Record:
        record = self._tracing.snapshot(may_wait)
        process, plan = record.process, self._plan
        process.run_id, process.command, process.directory = plan.run_id, plan.command, plan.directory
        process.ignore, process.first = plan.ignore, self._report is not None
        process.is_launcher = plan.is_launcher
        process.stopped = self._stopped or self._job_stop.requested_at is not None
        process.started, process.updated = plan.started, time.time()
        return record

    def _save(self, record: Record) -> None:
        if not (record.process.first or record.nodes or record.failures or record.internal_errors):
            return
        try:
            save(record, self._path)
        except OSError as error:
            if not self._save_failed:
                self._terminal.say(f"cannot save the run in {self._plan.out}: {error.strerror}")
                self._save_failed = True


@functools.cache
def _load_rules() -> Callable[[list[Record], None], Report]:
    """Most runs never need them in the program's own process."""
    with own_imports():
        from gradscope.report.building import build_report
    return build_report


def _is_crash(error: BaseException) -> bool:
    if isinstance(error, SystemExit):  # torch.multiprocessing.spawn catches the error, and exits
        return bool(error.code) and error.__context__ is not None
    return isinstance(error, Exception)
