"""The contents of report.json. Other programs read it, so a key that is added here stays."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from gradscope.findings import Finding, Report, Site
from gradscope.record.model import Process
from gradscope.remedies import Remedy
from gradscope.render.sources import Sources

SCHEMA = 1


def report_data(report: Report, graphs: Mapping[int, str] = {}) -> dict[str, Any]:
    """`graphs` gives, by the index of a finding, the name of its picture in the output folder."""
    return {
        "schema": SCHEMA,
        "exit_status": report.exit_status,
        "iterations": report.iterations,
        "nodes": report.nodes,
        "incomplete": bool(report.internal_errors),
        "silenced": report.silenced,
        "checked": list(report.checked),
        "unchecked": list(report.unchecked),
        "checks": [{"name": check.name, "status": check.status, "detail": check.detail} for check in report.checks],
        "findings": [finding_data(report, finding, graphs.get(index)) for index, finding in enumerate(report.findings)],
    }


def dismissed_data(report: Report) -> list[dict[str, Any]]:
    """What `gradscope report --dismissed --format json` writes."""
    return [
        {
            "code": dismissal.code,
            "suspected": dismissal.suspected,
            "reason": dismissal.reason,
            "names": list(dismissal.names),
            "file": dismissal.span and Sources(report.records[dismissal.record]).path(dismissal.span.file),
            "line": dismissal.span and dismissal.span.line,
        }
        for dismissal in report.dismissed
    ]


def finding_data(report: Report, finding: Finding, graph: str | None = None) -> dict[str, Any]:
    record = report.records[finding.record]
    sources = Sources(record)
    return {
        "code": finding.code,
        "severity": finding.severity,
        "title": finding.title,
        "cause": _site_data(finding.cause, sources) if finding.cause else None,
        "sites": [_site_data(site, sources) for site in finding.sites],
        "names": list(finding.names),
        "help": finding.help,
        "notes": list(finding.notes),
        "count": finding.count,
        "chances": finding.chances or None,
        "ranks": list(finding.ranks),
        "graph": graph,
        "basis": "inferred" if finding.is_inferred else "observed",
        "next": shlex.join(["gradscope", *_next_command(finding, record.process)]),
    }


def _next_command(finding: Finding, process: Process) -> list[str]:
    """For the folder in which the run started. It changes none of the user's files, and asks no questions."""
    command = process.command  # empty in a block, a notebook's kernel or a test
    if command and finding.unobserved:
        return ["trace", "--sample", "--keep-iteration", str(finding.iteration), *command]
    can_run_trials = bool(command) and not process.is_launcher and not command[0].endswith(".ipynb")
    if can_run_trials and finding.severity != "note":
        if isinstance(finding.remedy, Remedy):
            return ["fix", "--format", "json", *command]
        if finding.code == "out-of-memory":
            return ["memory", "--format", "json", *command]
    return ["explain", finding.code]


def _site_data(site: Site, sources: Sources) -> dict[str, Any]:
    return {"file": sources.path(site.file), "line": site.line, "label": site.label, "iteration": site.iteration}
