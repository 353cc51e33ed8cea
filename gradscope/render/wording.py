"""Numbers, names and sentences that every output words alike."""

from __future__ import annotations

import re
from collections import Counter

from gradscope.findings import Finding, Report
from gradscope.quantities import counted
from gradscope.record.graph import Shape

# Control characters steer terminals, direction marks reorder text, and XML or UTF-8 cannot hold the rest.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_NAME = re.compile("`([^`]+)`")


def printable(text: str) -> str:
    """One line that is harmless in a terminal and valid in XML."""
    return _UNPRINTABLE.sub("\ufffd", text.replace("\t", "    ").replace("\n", " "))


def split_names(text: str) -> list[tuple[str, bool]]:
    """The pieces of a label, each with whether it stood in backticks."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_NAME.split(text)) if piece]


def shorten(text: str, limit: int) -> str:
    """Cut from the middle, since both ends of a dotted name or a path tell it from its neighbours."""
    if len(text) <= limit:
        return text
    head = (limit - 1) // 2
    return f"{text[:head]}…{text[head + 1 - limit :]}"


def some_of(names: list[str], limit: int) -> str:
    if len(names) <= limit + 1:  # "and 1 more" would save nothing
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"


def range_text(first: str, last: str) -> str:
    """Such as "iterations 2 to 18"."""
    if first == last:
        return first
    noun, _, start = first.partition(" ")
    if noun == "iteration" and last.startswith(noun):
        return f"iterations {start} to{last.removeprefix(noun)}"
    return f"{first} to {last}"


def shape_text(shape: Shape | None) -> str:
    if shape is None:
        return ""
    return str(list(shape)) if shape else "scalar"


def saw_autograd(report: Report) -> bool:
    return bool(report.nodes or report.findings or any(record.calls for record in report.records))


def verdict(report: Report) -> str:
    """The run in one sentence."""
    if not saw_autograd(report):
        return "No autograd was seen: the script built no graph, so nothing was checked."
    severities: Counter[str] = Counter(finding.severity for finding in report.findings)
    tally = [counted(severities[name], name) for name in ("error", "warning", "note") if severities[name]]
    extent = counted(report.iterations, "iteration") if report.iterations else counted(report.nodes, "autograd node")
    if not tally and report.iterations:
        extent += f" ({counted(report.nodes, 'autograd node')})"
    if len(report.records) > 1:
        extent += f" of {len(report.records)} processes"
    silenced = f"; {report.silenced:,} silenced" if report.silenced else ""
    return f"{', '.join(tally) or 'No problems found'} in {extent}{silenced}."


def caveats(report: Report) -> list[tuple[str, str]]:
    """Why the verdict may not be the whole truth, as topic and text."""
    found = [
        ("incomplete", f"gradscope itself failed, so findings may be missing: {fault}")
        for fault in report.internal_errors
    ]
    if report.exit_status is None:
        found.append(("unfinished", "the run has not ended, or was killed; this is what had been recorded by then"))
    elif report.exit_status == 1 and saw_autograd(report) and not (report.findings or report.silenced):
        found.append(("failed", "the run ended with an error, for which no cause in autograd was found"))
    found += [("no effect", text) for text in report.ineffective]
    return found + [("limit", limit) for limit in report.limits]


def occurrence(finding: Finding) -> str:
    """How often and in which processes a finding was seen; empty for once, in the only process."""
    parts = []
    if finding.count > 1:
        first = "" if finding.iteration is None else f", first in iteration {finding.iteration}"
        parts.append(f"{finding.count:,} times{first}")
    if finding.ranks:
        ranks = some_of([str(rank) for rank in finding.ranks], 8)
        parts.append(f"on rank{'s' if len(finding.ranks) > 1 else ''} {ranks}")
    return ", ".join(parts)


def versions_text(report: Report) -> str:
    return ", ".join(f"{name} {version}" for name, version in report.records[0].process.versions.items())
