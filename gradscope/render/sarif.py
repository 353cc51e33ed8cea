"""A report in SARIF 2.1.0, for code-scanning services."""

from __future__ import annotations

from pathlib import PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import quote

from gradscope.findings import Finding, Report, Site
from gradscope.render import wording
from gradscope.render.sources import Sources, character_offset

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def sarif_data(report: Report) -> dict[str, Any]:
    codes = list(dict.fromkeys(finding.code for finding in report.findings))
    driver: dict[str, Any] = {
        "name": "gradscope",
        "rules": [{"id": code, "help": {"text": f"Run `gradscope explain {code}`."}} for code in codes],
    }
    if version := report.records[0].process.versions.get("gradscope"):
        driver["version"] = version
    run = {
        "tool": {"driver": driver},
        "invocations": [_invocation(report)],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, Sources(report.records[finding.record])) for finding in report.findings],
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _invocation(report: Report) -> dict[str, Any]:
    notices = [
        ("note" if topic in ("limit", "unchanged") else "warning", text) for topic, text in wording.caveats(report)
    ]
    if not wording.saw_autograd(report) or (report.exit_status and not report.alarms):
        notices.append(("warning", wording.verdict(report)))
    return {
        "executionSuccessful": not report.internal_errors,
        "toolExecutionNotifications": [{"level": level, "message": _message(text)} for level, text in notices],
    }


def _result(finding: Finding, sources: Sources) -> dict[str, Any]:
    paragraphs = [finding.title, *(f"note: {note}" for note in finding.notes)]
    if finding.help:
        paragraphs.insert(1, f"help: {finding.help}")
    return {
        "ruleId": finding.code,
        "level": finding.severity,
        "message": _message("\n".join(paragraphs)),
        "occurrenceCount": max(1, finding.count),
        "locations": [_location(finding.cause, sources)] if finding.cause else [],
        "relatedLocations": [{"id": index, **_location(site, sources)} for index, site in enumerate(finding.sites)],
    }


def _message(text: str) -> dict[str, str]:
    # In SARIF's plain text, `[text](target)` is a link.
    return {"text": text.replace("](", "] (")}


def _location(site: Site, sources: Sources) -> dict[str, Any]:
    span = site.span
    region = {"startLine": max(1, span.line), "endLine": max(1, span.line, span.end_line)}
    first, last = sources.line(span.file, span.line), sources.line(span.file, span.end_line)
    if first and last and span.column is not None and span.end_column is not None:
        region["startColumn"] = character_offset(first, span.column) + 1
        region["endColumn"] = character_offset(last, span.end_column) + 1
    return {
        "physicalLocation": {"artifactLocation": _artifact(sources.path(span.file)), "region": region},
        "message": _message(site.label),
    }


def _artifact(path: str) -> dict[str, str]:
    for absolute in (PurePosixPath(path), PureWindowsPath(path)):
        if absolute.is_absolute():
            return {"uri": "file:///" + quote(absolute.as_posix().lstrip("/"), safe="/:", errors="replace")}
    return {"uri": quote(path, errors="replace"), "uriBaseId": "%SRCROOT%"}
