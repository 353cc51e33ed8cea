"""A report to paste into a forum or an issue."""

from __future__ import annotations

import re

from gradscope.findings import Report
from gradscope.render import wording
from gradscope.render.console import PLAIN_WIDTH, wrap
from gradscope.render.sources import Sources
from gradscope.render.terminal import finding_lines


def report_markdown(report: Report) -> str:
    """All of the user's text stands in code fences, where no forum reads it as markup, a link or a mention."""
    blocks = [f"**gradscope:** {wording.verdict(report)}"]
    for finding in report.findings:
        lines = finding_lines(finding, Sources(report.records[finding.record]), PLAIN_WIDTH)
        blocks += [f"### {finding.severity}: `{finding.code}`", _fenced([line.plain.rstrip() for line in lines])]
    facts = [
        ("command", " ".join(report.records[0].process.command)),
        ("exit status", "" if report.exit_status is None else str(report.exit_status)),
        ("versions", wording.versions_text(report)),
        *wording.caveats(report),
        *((f"{check.name} ({wording.status_word(check)})", check.detail) for check in report.checks),
        *wording.coverage(report),
    ]
    rows = [row for topic, text in facts if text for row in wrap(f"{topic}: {text}", PLAIN_WIDTH)]
    return "\n\n".join([*blocks, "### The run", _fenced(rows)]) + "\n"


def _fenced(lines: list[str]) -> str:
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
