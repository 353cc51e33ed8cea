"""From records to the report that every interface shows: diagnosed, with silenced findings counted and left out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from gradscope.diagnose import diagnose
from gradscope.findings import Report
from gradscope.record.gaps import Gap
from gradscope.record.model import Record
from gradscope.record.runs import exit_status_of, latest_run
from gradscope.report.silencing import faulty_comments, is_silenced

_LAST_ITERATION = "last-iteration.svg"


class _WrittenFinding(msgspec.Struct):
    code: str
    title: str
    graph: str | None


class _WrittenReport(msgspec.Struct):
    findings: list[_WrittenFinding]


def build_report(records: Sequence[Record], exit_status: int | None) -> Report:
    records = _without_launchers(records)
    report = diagnose(records if exit_status is None else list(map(_noting_early_end, records)), exit_status)
    kept = tuple(finding for finding in report.findings if not is_silenced(finding, report.records[finding.record]))
    missing = dict.fromkeys(package for record in report.records for package in record.process.missing_packages)
    ineffective = (*faulty_comments(report), *(f"there is no package {package!r} to include" for package in missing))
    return replace(report, findings=kept, silenced=len(report.findings) - len(kept), ineffective=ineffective)


def saved_report(folder: Path) -> Report:
    records = latest_run(folder)
    return build_report(records, exit_status_of(records))


def saved_pictures(report: Report, folder: Path) -> dict[int, str] | None:
    """The pictures of the report's findings, by index; None if the run was killed before it wrote its report."""
    try:
        written = msgspec.json.decode((folder / "report.json").read_bytes(), type=_WrittenReport).findings
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    pictures = {
        index: entry.graph
        for index, (entry, finding) in enumerate(zip(written, report.findings, strict=False))
        if entry.graph and (entry.code, entry.title) == (finding.code, finding.title)
    }
    return pictures | {-1: _LAST_ITERATION} if (folder / _LAST_ITERATION).exists() else pictures


def has_finding(report: Report, severity: str) -> bool:
    """Whether a finding is at least as grave as `severity`, which is `error` or `warning`."""
    return any(finding.severity in ("error", severity) for finding in report.findings)


def fails(report: Report, severity: str) -> bool:
    """The verdict of `--fail-on`. A run that showed nothing, or not everything, is no pass."""
    return has_finding(report, severity) or not report.nodes or bool(report.internal_errors)


def _noting_early_end(record: Record) -> Record:
    process = record.process
    if process.first or process.exit_status is not None:
        return record
    who = "a child process" if process.rank is None else f"rank {process.rank}"
    limit = f"{who} was killed or had not ended; its record stops at iteration {record.iterations}"
    return msgspec.structs.replace(record, gaps=[*record.gaps, Gap("ended-early", record.iterations, message=limit)])


def _without_launchers(records: Sequence[Record]) -> Sequence[Record]:
    """A launcher has a record only because it passed on a rank's error, or could not read a rank's record."""
    workers = [record for record in records if not _only_launched(record)]
    if not workers:
        return records
    faults = [fault for record in records if _only_launched(record) for fault in record.internal_errors]
    return [msgspec.structs.replace(workers[0], internal_errors=[*workers[0].internal_errors, *faults]), *workers[1:]]


def _only_launched(record: Record) -> bool:
    failed_in_autograd = any(failure.operands or failure.backward for failure in record.failures)
    return record.process.first and not (record.nodes or failed_in_autograd)
