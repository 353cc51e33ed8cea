"""Numbers, names and sentences that every output words alike."""

from __future__ import annotations

import re
import shlex
from collections import Counter

from gradscope.findings import SEVERITIES, Check, Finding, Report
from gradscope.quantities import counted
from gradscope.record.graph import Shape
from gradscope.record.keys import ParameterKey, parameter_keys
from gradscope.record.status import parameter_statuses

NEVER_CHECKED = "whether the data, the model and the hyperparameters suit the task"
NEXT_STEP = "`gradscope check` tests custom backwards, causality and sample mixing"
_INTERRUPTED = 130  # the exit status after Ctrl-C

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


def is_healthy(report: Report) -> bool:
    """Whether the run ended well and was traced in full, with nothing to report."""
    return saw_autograd(report) and not (report.findings or report.exit_status or report.internal_errors)


def verdict(report: Report) -> str:
    """The run in one sentence."""
    if not saw_autograd(report):
        return "No autograd was seen: the script built no graph, so nothing was checked."
    severities = Counter(finding.severity for finding in report.findings)
    tally = ", ".join(counted(severities[name], name) for name in SEVERITIES if severities[name])
    extent = counted(report.nodes, "autograd node")
    if report.iterations and tally:
        extent = counted(report.iterations, "iteration")
    elif report.iterations:
        extent = f"{counted(report.iterations, 'iteration')} ({extent})"
    if len(report.records) > 1:
        extent += f" of {len(report.records)} processes"
    silenced = f"; {report.silenced:,} silenced" if report.silenced else ""
    if report.exit_status and not report.alarms:
        cause = "" if report.silenced else "; no cause was found in autograd"
        return f"The run {_ending(report.exit_status)} after {extent}{cause}{'; ' if tally else ''}{tally}{silenced}."
    return f"{tally or _nothing_found(report)} in {extent}{silenced}."


def _ending(exit_status: int) -> str:
    if exit_status < 0 or exit_status == _INTERRUPTED:
        return "was interrupted"
    return f"failed with exit status {exit_status}"


def _nothing_found(report: Report) -> str:
    if report.internal_errors:
        return "No findings from an incomplete trace"
    if report.exit_status is None:
        return "No findings so far"
    return "No problems found"


def coverage(report: Report) -> list[tuple[str, str]]:
    """What a verdict with no error or warning rests on, as topic and text."""
    if report.alarms or not saw_autograd(report) or not (report.checked or report.unchecked):
        return []
    unchecked = NEVER_CHECKED
    if report.unchecked:
        unchecked = f"{', '.join(report.unchecked)} (too little of the run was seen); {NEVER_CHECKED}"
    lines = [("checked", ", ".join(report.checked)), ("not checked", unchecked)]
    if not (report.checks or report.exit_status):
        lines.append(("next", NEXT_STEP))
    return [(topic, text) for topic, text in lines if text]


def status_word(check: Check) -> str:
    """A listing judges nothing, so it does not pass."""
    return "listed" if check.is_listing else check.status


def caveats(report: Report) -> list[tuple[str, str]]:
    """Why the verdict may not be the whole truth, as topic and text."""
    found = [
        ("incomplete", f"gradscope itself failed, so findings may be missing: {error}")
        for error in report.internal_errors
    ]
    if report.exit_status is None:
        found.append(("unfinished", "the run has not ended, or was killed; this is what had been recorded by then"))
    if unchanged := _unchanged_parameters(report):
        found.append(("unchanged", unchanged))
    found += [("no effect", text) for text in report.ineffective]
    return found + [("limit", limit) for limit in report.limits]


def _unchanged_parameters(report: Report) -> str:
    """How many stepped parameters moved in no process, unless errors and warnings account for all of them."""
    stepped: set[ParameterKey] = set()
    moved: set[ParameterKey] = set()
    keys = [parameter_keys(record) for record in report.records]
    for record, record_keys in zip(report.records, keys, strict=True):
        for key, status in zip(record_keys, parameter_statuses(record), strict=True):
            if status.expects_gradient:
                stepped.add(key)
                if not status.never_moved:
                    moved.add(key)
    explained = {keys[finding.record][index] for finding in report.alarms for index in finding.parameters}
    unchanged = stepped - moved
    if unchanged <= explained or any(finding.fatal for finding in report.findings):
        return ""
    text = f"{len(unchanged):,} of {counted(len(stepped), 'parameter')} in an optimizer never moved"
    if names := sorted(key.name for key in unchanged - explained if key.name):
        text += f"; try `gradscope why {shlex.quote(names[0])}`"
    return text


def occurrence(finding: Finding) -> str:
    """How often and in which processes a finding was seen; empty for once, in the only process."""
    parts = []
    if finding.count <= finding.chances > 1:
        parts.append(f"in {finding.count:,} of {counted(finding.chances, finding.unit)}")
    elif finding.count > 1:
        parts.append(f"{finding.count:,} times")
    if parts and finding.iteration is not None:
        parts.append(f"first in iteration {finding.iteration}")
    if finding.ranks:
        ranks = some_of([str(rank) for rank in finding.ranks], 8)
        parts.append(f"on rank{'s' if len(finding.ranks) > 1 else ''} {ranks}")
    return ", ".join(parts)


def versions_text(report: Report) -> str:
    return ", ".join(f"{name} {version}" for name, version in report.records[0].process.versions.items())
