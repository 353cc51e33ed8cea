"""From records to the report that every interface shows: diagnosed, with silenced findings counted and left out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradscope.diagnose import diagnose
from gradscope.findings import Finding, Report
from gradscope.record.model import Record
from gradscope.record.runs import exit_status_of, latest_run

_IGNORE_COMMENT = re.compile(r"#\s*gradscope:\s*ignore\[([^\]]*)\]")


def build_report(records: Sequence[Record], exit_status: int | None) -> Report:
    report = diagnose(records, exit_status)
    kept = tuple(finding for finding in report.findings if not _is_silenced(finding, report.records[finding.record]))
    return replace(report, findings=kept, silenced=len(report.findings) - len(kept))


def saved_report(folder: Path) -> Report:
    records = latest_run(folder)
    return build_report(records, exit_status_of(records))


def has_finding(report: Report, severity: str) -> bool:
    """Whether a finding is at least as grave as `severity`, which is `error` or `warning`."""
    return any(finding.severity in ("error", severity) for finding in report.findings)


def fails(report: Report, severity: str) -> bool:
    """The verdict of `--fail-on`. A run that showed nothing, or not everything, is no pass."""
    return has_finding(report, severity) or not report.nodes or bool(report.faults)


def _is_silenced(finding: Finding, record: Record) -> bool:
    if finding.code in record.process.ignore:
        return True
    if finding.cause is None:
        return False
    span = finding.cause.span
    lines = record.sources.get(span.file, "").split("\n")[span.line - 1 : max(span.line, span.end_line)]
    comments = _IGNORE_COMMENT.findall("\n".join(lines))
    return any(finding.code in re.split(r"[,\s]+", codes) for codes in comments)
