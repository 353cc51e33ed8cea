"""Styled lines, and how they reach a terminal or a pipe. Users' text never passes through rich's markup."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.text import Text

from gradscope.render.wording import printable

PLAIN_WIDTH = 80
_WIDTHS = (40, 120)
_WORD = re.compile("((?:`[^`]*`|[^ ])*) ")


def open_console(file: TextIO) -> Console:
    console = Console(
        file=file,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
    )
    narrowest, widest = _WIDTHS
    console.width = max(narrowest, min(console.width, widest)) if console.is_terminal else PLAIN_WIDTH
    return console


def write(console: Console, renderable: RenderableType, *, soft_wrap: bool = False) -> None:
    """Print without failing on a stream that cannot encode the user's text."""
    with console.capture() as captured:
        console.print(renderable, soft_wrap=soft_wrap)
    text = "".join(line.rstrip(" ") + "\n" for line in captured.get().splitlines())
    console.file.write(text.encode(console.encoding, errors="replace").decode(console.encoding))
    console.file.flush()


def write_lines(console: Console, lines: Iterable[Text]) -> None:
    write(console, Text("\n").join(lines), soft_wrap=True)


def wrap(text: str, width: int, first_width: int | None = None) -> list[str]:
    """Break at spaces only, and within `code` only if no line can hold it, so that paths and fixes can be copied."""
    lines: list[str] = []
    room = width if first_width is None else first_width
    for paragraph in text.split("\n"):
        line, *words = _words(printable(paragraph), width)
        for word in words:
            if line.strip() and cell_len(line) + 1 + cell_len(word) > room:
                lines.append(line.rstrip())
                line, room = word, width
            else:
                line += " " + word
        lines.append(line)
        room = width
    return lines


def _words(paragraph: str, width: int) -> list[str]:
    pieces = [match[1] for match in _WORD.finditer(paragraph + " ")]
    return [word for piece in pieces for word in ([piece] if cell_len(piece) <= width else piece.split(" "))]


def hanging(lead: Text, text: str, width: int, style: str = "", indent: int | None = None) -> list[Text]:
    """`text` after `lead`, with its further lines indented, by default to where it starts."""
    indent = lead.cell_len if indent is None else indent
    first, *rest = wrap(text, width - indent, width - lead.cell_len)
    return [Text.assemble(lead, (first, style)), *(Text.assemble(" " * indent, (line, style)) for line in rest)]
