"""Says each error and warning in one line while the run lasts. It reads saved records, so the program never waits."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gradscope.errors import GradscopeError
from gradscope.findings import Finding, Report
from gradscope.record import store
from gradscope.record.keys import FindingKey
from gradscope.render.wording import some_of
from gradscope.report.building import build_report
from gradscope.run.plan import Plan
from gradscope.run.terminal import Terminal

_QUIET_SECONDS = 1.0  # a run that ends sooner shows only its report
_SHARE_OF_A_CORE = 0.05


class LiveLog:
    def __init__(self, plan: Plan, terminal: Terminal) -> None:
        self._plan = plan
        self._terminal = terminal
        self._versions: dict[Path, int] = {}
        self._alarms: dict[FindingKey, str] = {}
        self._logged: dict[FindingKey, str] = {}
        self._quiet_until: float | None = None
        self._next_review = 0.0

    def poll(self) -> None:
        now = time.monotonic()
        if now >= self._next_review:
            began = time.process_time()
            self._review()
            self._next_review = now + (time.process_time() - began) / _SHARE_OF_A_CORE
        if self._quiet_until is not None and now >= self._quiet_until:
            self._log_changes()

    def flush(self) -> None:
        """The first process was killed, so these lines are all that the log will get."""
        self._review()
        self._log_changes()

    def _review(self) -> None:
        try:
            paths = [path for path, run in store.record_files(Path(self._plan.out)).items() if run == self._plan.run_id]
            versions = {path: path.stat().st_mtime_ns for path in paths}
            if versions == self._versions:
                return
            records = sorted(map(store.load, paths), key=lambda record: record.process.rank or 0)
        except (OSError, GradscopeError):  # the program may clean the folder
            return
        self._versions = versions
        if not any(record.nodes or record.failures for record in records):
            return
        if self._quiet_until is None:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
        report = build_report(records, None)
        self._alarms = {report.key_of(finding): _line(report, finding) for finding in report.alarms}

    def _log_changes(self) -> None:
        for key, line in self._alarms.items():
            if key not in self._logged:
                self._terminal.say(line)
        for key, line in self._logged.items():
            if key not in self._alarms:
                self._terminal.say(f"withdrawn after more of the run was seen: {line}")
        self._logged = self._alarms


def _line(report: Report, finding: Finding) -> str:
    details = []
    if finding.cause:
        details.append(f"{os.path.basename(finding.cause.file)}:{finding.cause.line}")
    if finding.ranks:
        ranks = some_of([str(rank) for rank in finding.ranks], 8)
        details.append(f"rank{'s' * (len(finding.ranks) > 1)} {ranks}")
    elif (rank := report.records[finding.record].process.rank) is not None:
        details.append(f"rank {rank}")
    line = f"{finding.severity}[{finding.code}]: {finding.title}"
    if details:
        line += f" ({', '.join(details)})"
    return line
