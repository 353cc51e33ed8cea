"""The answers of `gradscope why`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TextIO

from rich.text import Text

from gradscope.findings import Answer
from gradscope.render.console import hanging, open_console, write_lines
from gradscope.render.wording import printable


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


def _heading(answer: Answer, width: int) -> list[Text]:
    *full, last = hanging(Text(), answer.subject, width - 1, "bold cyan", indent=2)
    last.append(": ")
    if last.cell_len > width // 2:
        return [*full, last, *hanging(Text("  "), answer.verdict, width, "bold")]
    return [*full, *hanging(last, answer.verdict, width, "bold", indent=2)]
