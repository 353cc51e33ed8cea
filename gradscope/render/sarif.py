"""A report in SARIF 2.1.0, for code-scanning services."""

from __future__ import annotations

import re
import textwrap
from importlib.resources import files
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import quote

from gradscope.findings import Finding, Report, Site
from gradscope.record.model import Record
from gradscope.record.places import Span
from gradscope.render import wording
from gradscope.render.sources import Sources, character_offset

_LONGEST_DESCRIPTION = 1000  # GitHub's limit
_NOTEBOOK_CELL = re.compile(r"(?P<notebook>.*\.ipynb), (?P<cell>cell \d+)", re.IGNORECASE)
_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def sarif_data(report: Report) -> dict[str, Any]:
    codes = list(dict.fromkeys(finding.code for finding in report.findings))
    driver: dict[str, Any] = {
        "name": "gradscope",
        "rules": [_rule(code) for code in codes],
    }
    if version := report.records[0].process.versions.get("gradscope"):
        driver["version"] = version
    run = {
        "tool": {"driver": driver},
        "invocations": [_invocation(report)],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, report.records[finding.record]) for finding in report.findings],
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(code: str) -> dict[str, Any]:
    explanation = (files("gradscope") / "explanations" / f"{code}.md").read_text("utf-8")
    summary, detail = (" ".join(paragraph.split()) for paragraph in explanation.split("\n\n")[1:3])
    return {
        "id": code,
        "shortDescription": _message(summary),
        "fullDescription": _message(textwrap.shorten(f"{summary} {detail}", _LONGEST_DESCRIPTION)),
        "help": {"text": f"Run `gradscope explain {code}`."},
    }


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


def _result(finding: Finding, record: Record) -> dict[str, Any]:
    sources = Sources(record)
    paragraphs = [finding.title, *(f"note: {note}" for note in finding.notes)]
    if finding.help:
        paragraphs.insert(1, f"help: {finding.help}")
    return {
        "ruleId": finding.code,
        "level": finding.severity,
        "message": _message("\n".join(paragraphs)),
        "occurrenceCount": max(1, finding.count),
        "locations": [_location(finding.cause or _program(record), sources)],
        "relatedLocations": [{"id": index, **_location(site, sources)} for index, site in enumerate(finding.sites)],
    }


def _message(text: str) -> dict[str, str]:
    # In SARIF's plain text, `[text](target)` is a link.
    return {"text": text.replace("](", "] (")}


def _program(record: Record) -> Site:
    """A place for a finding that has none, since GitHub refuses a whole upload for one result without a location."""
    command = record.process.command or ("unknown",)
    file = command[1].replace(".", "/") + ".py" if command[0] == "-m" else command[0]
    return Site(Span(file, 1, 1), "no line of the program's own code is involved", "used")


def _location(site: Site, sources: Sources) -> dict[str, Any]:
    span = site.span
    if cell := _NOTEBOOK_CELL.fullmatch(sources.path(span.file)):  # its lines are not those of the file
        return {
            "physicalLocation": {"artifactLocation": _artifact(cell["notebook"]), "region": {"startLine": 1}},
            "message": _message(f"{cell['cell']}, line {span.line}: {site.label}"),
        }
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
