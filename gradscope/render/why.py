"""The answers of `gradscope why`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TextIO

from rich.text import Text

from gradscope.findings import Answer, Report
from gradscope.render.console import hanging, open_console, write_lines
from gradscope.render.module_table import ModuleRow, module_rows, number_text, remarks
from gradscope.render.wording import printable, shorten

SCHEMA = 1
MOST_ROWS = 40
_LONGEST_NAME = 44


def print_answers(answers: Iterable[Answer], file: TextIO) -> None:
    console = open_console(file)
    lines: list[Text] = []
    for answer in answers:
        if lines:
            lines.append(Text())
        lines += _heading(answer, console.width)
        column = max((len(topic) for topic, _ in answer.lines), default=0)
        for topic, text in answer.lines:
            lines += hanging(Text(f"  {printable(topic):<{column}}  ", "blue"), text, console.width)
    write_lines(console, lines)


def print_modules(report: Report, spikes: Answer, file: TextIO) -> None:
    console, rows = open_console(file), module_rows(report)
    if not rows:
        write_lines(console, [Text("This run saw no parameters.")])
        return
    shown = rows[:MOST_ROWS]
    names = [shorten(printable(row.name), _LONGEST_NAME) for row in shown]
    column = max(map(len, ["module", *names]))
    lines = [Text(f"{'module':<{column}}  {'grad norm':>10}  {'update':>8}  state", "blue")]
    for name, row in zip(names, shown, strict=True):
        update = "" if row.relative_update is None else f"{row.relative_update:.2g}"
        lead = Text(f"{name:<{column}}  {number_text(row.gradient_norm):>10}  {update:>8}  ")
        state = "; ".join([row.state, *_codes(report, row), *remarks(row)])
        lines.append(Text.assemble(lead, (state, "" if row.state in ("moved", "not trained", "frozen") else "bold")))
    if len(rows) > len(shown):
        lines.append(Text(f"and {len(rows) - len(shown):,} more, which --format json and report.html list"))
    lines.append(Text())
    for topic, text in spikes.lines:
        lines += hanging(Text(f"{topic}  ", "blue"), text, console.width)
    legend = "Worst first. The update is that of one step, relative to the weights' norm."
    lines += hanging(Text(), f"{legend} For one module: `gradscope why NAME`", console.width, "dim")
    write_lines(console, lines)


def answers_data(answers: Iterable[Answer]) -> dict[str, Any]:
    """What `gradscope why NAME --format json` writes."""
    found = []
    for answer in answers:
        lines = [{"topic": topic, "text": text} for topic, text in answer.lines]
        found.append({"subject": answer.subject, "verdict": answer.verdict, **answer.measurements, "lines": lines})
    return {"schema": SCHEMA, "answers": found}


def modules_data(report: Report, spikes: Answer) -> dict[str, Any]:
    """What `gradscope why --format json` writes."""
    modules = [
        {
            "name": row.name,
            "state": row.state,
            "elements": row.elements,
            "gradient_norm": row.gradient_norm if math.isfinite(row.gradient_norm or 0) else None,
            "relative_update": row.relative_update,
            "dead_share": row.blocked_share,
            "saved_bytes": row.saved_bytes,
            "findings": _codes(report, row),
        }
        for row in module_rows(report)
    ]
    return {"schema": SCHEMA, "modules": modules, **spikes.measurements}


def _codes(report: Report, row: ModuleRow) -> list[str]:
    return list(dict.fromkeys(report.findings[number - 1].code for number in row.findings))


def _heading(answer: Answer, width: int) -> list[Text]:
    *full, last = hanging(Text(), answer.subject, width - 1, "bold cyan", indent=2)
    last.append(": ")
    if last.cell_len > width // 2:
        return [*full, last, *hanging(Text("  "), answer.verdict, width, "bold")]
    return [*full, *hanging(last, answer.verdict, width, "bold", indent=2)]
