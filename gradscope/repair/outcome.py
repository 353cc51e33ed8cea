"""What `gradscope fix --format json` writes. Other programs read it, so a key that is added here stays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradscope.findings import Finding, Report
from gradscope.render.json_report import finding_data
from gradscope.repair.pruning import Patch
from gradscope.trial.result import Trial

SCHEMA = 1


@dataclass(frozen=True)
class Attempt:
    """The search for one finding's patch."""

    report: Report
    finding: Finding
    patches: tuple[Patch, ...] = ()
    checks: tuple[str, ...] = ()  # that the patches passed
    failure: str = ""  # why there is no patch


@dataclass
class Outcome:
    attempts: list[Attempt] = field(default_factory=list)
    dropped: list[Patch] = field(default_factory=list)  # a later patch made them needless
    diff: bytes = b""
    files: Sequence[str] = ()
    applied: bool = False
    problem: str = ""  # why a run with no finding is still no pass


def outcome_data(outcome: Outcome, last: Trial) -> dict[str, Any]:
    """`last` has every patch in place."""
    failures = {attempt.report.key_of(attempt.finding): attempt.failure for attempt in outcome.attempts}
    return {
        "schema": SCHEMA,
        "patch": outcome.diff.decode(errors="surrogateescape"),
        "files": list(outcome.files),
        "applied": outcome.applied,
        "repairs": [
            {
                "finding": _finding_data(attempt.report, attempt.finding),
                "changes": [patch.summary for patch in attempt.patches if patch not in outcome.dropped],
                "checks": list(attempt.checks),
            }
            for attempt in outcome.attempts
            if attempt.patches
        ],
        "remaining": [
            {
                "finding": _finding_data(last.report, finding),
                "reason": failures.get(last.report.key_of(finding)) or "one run makes no more repairs; run it again",
            }
            for finding in last.alarms
        ],
        "iterations": last.report.iterations,
        "problem": outcome.problem or None,
    }


def _finding_data(report: Report, finding: Finding) -> dict[str, Any]:
    # The usual next command is the one that has just run.
    return finding_data(report, finding) | {"next": f"gradscope explain {finding.code}"}
