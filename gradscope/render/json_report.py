"""The contents of report.json. Other programs read it, so a key that is added here stays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradscope.findings import Finding, Report, Site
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
        "findings": [
            _finding_data(finding, Sources(report.records[finding.record]), graphs.get(index))
            for index, finding in enumerate(report.findings)
        ],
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


def _finding_data(finding: Finding, sources: Sources, graph: str | None) -> dict[str, Any]:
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
    }


def _site_data(site: Site, sources: Sources) -> dict[str, Any]:
    return {"file": sources.path(site.file), "line": site.line, "label": site.label, "iteration": site.iteration}
