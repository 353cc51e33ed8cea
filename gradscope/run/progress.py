"""Diagnoses a run while it lasts, for `--stop-on` and for a person who is watching."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from gradscope.capture.handle import TracerHandle
from gradscope.findings import Report
from gradscope.process.shadowing import own_imports
from gradscope.record.keys import FindingKey
from gradscope.record.model import Record
from gradscope.run.plan import Plan
from gradscope.run.terminal import Terminal

_QUIET_SECONDS = 2.0  # a run that ends sooner shows only its report
_REDRAW_SECONDS = 0.5


class Progress:
    def __init__(self, plan: Plan, terminal: Terminal) -> None:
        self._plan = plan
        self._terminal = terminal
        self._build_report: Callable[[list[Record], None], Report] | None = None
        self._next_redraw: float | None = None
        self._rank: int | None = None
        self._seen: set[FindingKey] = set()
        self._announcements: list[str] = []
        self._alarms = 0

    def prepare(self) -> None:
        """Import the rules now, so that no iteration pays for that."""
        if self._plan.stop_on or self._terminal.interactive:
            with own_imports():
                from gradscope.report.building import build_report
            self._build_report = build_report

    def review(self, record: Record) -> bool:
        """Returns whether the run has a finding that it should stop on."""
        self._rank = record.process.rank
        if self._build_report is None:
            return False
        report = self._build_report([record], None)
        self._alarms = len(report.alarms)
        for finding in report.alarms:
            if report.key_of(finding) not in self._seen:
                self._seen.add(report.key_of(finding))
                place = f" ({os.path.basename(finding.cause.file)}:{finding.cause.line})" if finding.cause else ""
                rank = "" if self._rank is None else f"rank {self._rank}: "
                self._announcements.append(f"{rank}{finding.severity}[{finding.code}]: {finding.title}{place}")
        return any(finding.code in self._plan.stop_on for finding in report.findings)

    def show(self, iteration: int, tracing: TracerHandle) -> None:
        if not self._terminal.interactive:
            return
        now = time.monotonic()
        if self._next_redraw is None:
            self._next_redraw = now + _QUIET_SECONDS
        if now < self._next_redraw:
            return
        self._next_redraw = now + _REDRAW_SECONDS
        while self._announcements:
            self._terminal.say(self._announcements.pop(0))
        if not self._rank:
            findings = f"{self._alarms} finding{'' if self._alarms == 1 else 's'}"
            self._terminal.show_status(f"iteration {iteration:,}, {tracing.live_nodes:,} live nodes, {findings}")
