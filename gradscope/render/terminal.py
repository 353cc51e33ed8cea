"""A report as compiler-style diagnostics."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from rich.text import Text

from gradscope.findings import Finding, Report
from gradscope.quantities import counted
from gradscope.render import wording
from gradscope.render.checks import check_lines
from gradscope.render.console import PLAIN_WIDTH, hanging, open_console, write, write_lines
from gradscope.render.sources import Sources, excerpts
from gradscope.render.underline import FRAME_STYLE, excerpt_lines

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def print_report(report: Report, file: TextIO, out: Path | None = None, graphs: Mapping[int, str] = {}) -> None:
    """`graphs` gives, by the index of a finding, the name of its picture in `out`; -1 is the last iteration."""
    console = open_console(file)
    write_lines(console, _report_lines(report, console.width, out, graphs))


def report_text(report: Report) -> str:
    return "".join(line.plain.rstrip() + "\n" for line in _report_lines(report, PLAIN_WIDTH, None, {}))


def print_finding(report: Report, finding: Finding, file: TextIO) -> None:
    console = open_console(file)
    write_lines(console, [Text(), *finding_lines(finding, Sources(report.records[finding.record]), console.width)])


def print_dismissed(report: Report, file: TextIO) -> None:
    """List what the rules suspected and did not report, each with the reason."""
    console = open_console(file)
    sources = [Sources(record) for record in report.records]
    lines: list[Text] = []
    for dismissal in report.dismissed:
        text = dismissal.suspected
        if dismissal.names:
            text += ": " + wording.some_of([f"`{name}`" for name in dismissal.names], 3)
        lines += hanging(Text.assemble((f"dismissed[{dismissal.code}]", "bold"), ": "), text, console.width, indent=2)
        if dismissal.span:
            lines.append(Text.assemble(("  --> ", FRAME_STYLE), sources[dismissal.record].place(dismissal.span)))
        lines += hanging(Text.assemble(("   = ", FRAME_STYLE), ("because: ", "bold")), dismissal.reason, console.width)
        lines.append(Text())
    write_lines(console, [*lines, Text(f"{counted(len(report.dismissed), 'suspicion')} dismissed.")])


def print_explanation(markdown: str, file: TextIO) -> None:
    from rich.markdown import Markdown  # slow to import, and no trace needs it

    write(open_console(file), Markdown(markdown, code_theme="ansi_dark"))


def finding_lines(finding: Finding, sources: Sources, width: int, graph: Path | None = None) -> list[Text]:
    """The headline and the excerpts of a finding in full."""
    found = excerpts(finding)
    last_lines = [max(site.line, site.span.end_line) for excerpt in found for site in excerpt.sites]
    gutter = len(str(max([10, *last_lines])))
    lines = _headline(finding, width)
    for excerpt in found:
        lines += excerpt_lines(excerpt, sources, gutter, width, _SEVERITY_STYLES[finding.severity])
    remarks = [
        ("help", finding.help),
        *(("note", note) for note in finding.notes),
        ("seen", wording.occurrence(finding)),
        ("graph", str(graph or "")),
    ]
    for topic, text in remarks:
        if text:
            style = "bold green" if topic == "help" else "bold"
            lines += hanging(Text.assemble((" " * gutter + " = ", FRAME_STYLE), (f"{topic}: ", style)), text, width)
    return lines


def _report_lines(report: Report, width: int, out: Path | None, graphs: Mapping[int, str]) -> list[Text]:
    sources = [Sources(record) for record in report.records]
    paths = {index: out / name for index, name in graphs.items()} if out else {}
    lines: list[Text] = []
    for index, finding in enumerate(report.findings):
        if finding.severity == "note":
            lines += _brief(finding, sources[finding.record], width)
        else:
            lines += [*finding_lines(finding, sources[finding.record], width, paths.get(index)), Text()]
    for topic, text in wording.caveats(report):
        style = "bold" if topic == "limit" else "bold yellow"
        lines += hanging(Text(f"{topic}: ", style), text, width, indent=2)
    if report.checks:
        if lines and lines[-1].plain:
            lines.append(Text())
        lines += [*check_lines(report.checks, width), Text()]
    return lines + _closing(report, width, out, paths.get(-1))


def _headline(finding: Finding, width: int) -> list[Text]:
    lead = Text.assemble((f"{finding.severity}[{finding.code}]", _SEVERITY_STYLES[finding.severity]), ": ")
    return hanging(lead, finding.title, width, "" if finding.severity == "note" else "bold", indent=2)


def _brief(finding: Finding, sources: Sources, width: int) -> list[Text]:
    lines = _headline(finding, width)
    if finding.cause:
        lines.append(Text.assemble(("  --> ", FRAME_STYLE), sources.place(finding.cause.span)))
    return lines


def _closing(report: Report, width: int, out: Path | None, last_iteration: Path | None) -> list[Text]:
    seen = wording.saw_autograd(report)
    if report.findings:
        style = _SEVERITY_STYLES[report.findings[0].severity]
    else:
        style = "bold green" if wording.is_healthy(report) else "bold yellow"
    # With no finding above it, nothing else tells this line from the script's own output.
    lead = Text("" if report.findings else "gradscope: ", "bold")
    lines = hanging(lead, wording.verdict(report), width, style, indent=2)
    coverage = wording.coverage(report)
    for topic, text in coverage:
        lines += hanging(Text(f"{topic}: ", "bold"), text, width, indent=2)
    if out and seen:
        page = wording.printable(f"Open {out / 'report.html'}")
        if not coverage and lines[-1].cell_len + 1 + len(page) <= width:
            lines[-1].append(f" {page}")
        else:
            lines.append(Text(page))
    if last_iteration and not report.findings:
        lines.append(Text(wording.printable(f"The last iteration's graph: {last_iteration}")))
    return lines
