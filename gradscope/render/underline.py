"""A source excerpt for the terminal: numbered lines, underlines and their labels."""

from __future__ import annotations

from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from gradscope.render.console import wrap
from gradscope.render.sources import Excerpt, MarkedLine, Sources

FRAME_STYLE = "bold blue"
_SECONDARY_STYLE = "cyan"
_KEPT_INDENT = 4
_LEAST_LABEL_ROOM = 32
_ELLIPSIS = "..."


@dataclass(frozen=True)
class _Underline:
    line: MarkedLine
    character: str
    style: str
    label: str


def excerpt_lines(excerpt: Excerpt, sources: Sources, gutter: int, width: int, cause_style: str) -> list[Text]:
    when = "" if excerpt.iteration is None else f", iteration {excerpt.iteration}"
    arrow = "--> " if excerpt.is_cause else "::: "
    lines = [Text.assemble((" " * gutter + arrow, FRAME_STYLE), sources.place(excerpt.span), (when, "dim"))]
    margin = Text(" " * gutter + " | ", FRAME_STYLE)
    room = width - margin.cell_len

    by_number: dict[int, list[_Underline]] = {}
    for site in excerpt.sites:
        is_cause = excerpt.is_cause and site is excerpt.sites[0]
        character, style = ("^", cause_style) if is_cause else ("-", _SECONDARY_STYLE)
        marked = sources.marked_lines(site.span)
        if not marked:
            lines += [Text.assemble(margin, (part, style)) for part in wrap(excerpt.label(site), room)]
        for line in marked:
            label = excerpt.label(site) if line is marked[-1] else ""
            by_number.setdefault(line.number, []).append(_Underline(line, character, style, label))

    texts = [underlines[0].line.text for underlines in by_number.values()]
    dedent = max(0, min((len(text) - len(text.lstrip(" ")) for text in texts), default=0) - _KEPT_INDENT)
    for number, underlines in sorted(by_number.items()):
        if number > min(by_number) and number - 1 not in by_number:
            lines.append(Text(_ELLIPSIS, FRAME_STYLE))
        shown, shift = _window(underlines[0].line, dedent, room)
        lines.append(Text.assemble((f"{number:>{gutter}} | ", FRAME_STYLE), shown))
        for underline in underlines:
            rows = _underline_rows(underline, shift, cell_len(shown), room)
            lines += [Text.assemble(margin, (row, underline.style)) for row in rows]
    return lines


def _window(line: MarkedLine, dedent: int, room: int) -> tuple[str, int]:
    """The part of a line that fits, with as much of the mark as can be, and how many cells it moved left."""
    text = line.text[dedent:]
    if cell_len(text) > room:
        text = text.lstrip(" ")
    if cell_len(text) > room:
        start = len(line.before) - (len(line.text) - len(text))
        tail = cell_len(line.marked) + min(cell_len(line.after), len(_ELLIPSIS))
        if tail > room - len(_ELLIPSIS):
            tail = room * 3 // 4
        if cell_len(text[:start]) + tail > room:
            context = room - tail - len(_ELLIPSIS)
            cut = max(0, start - context)
            while cell_len(text[cut:start]) > context:
                cut += 1
            text = _ELLIPSIS + text[cut:]
    shift = cell_len(line.text) - cell_len(text)
    if cell_len(text) > room:
        clipped = Text(text)
        clipped.truncate(room - len(_ELLIPSIS))
        text = clipped.plain + _ELLIPSIS
    return text, shift


def _underline_rows(underline: _Underline, shift: int, shown: int, room: int) -> list[str]:
    start = cell_len(underline.line.before) - shift
    end = min(start + cell_len(underline.line.marked), shown)
    start = max(0, min(start, shown - 1))
    row = " " * start + underline.character * max(1, end - start)
    if not underline.label:
        return [row]
    beside = room - len(row) - 1
    if beside >= min(cell_len(underline.label), _LEAST_LABEL_ROOM):
        first, *rest = wrap(underline.label, beside)
        if len(rest) <= 2 and all(cell_len(part) <= beside for part in (first, *rest)):
            return [f"{row} {first}", *(" " * (len(row) + 1) + part for part in rest)]
    parts = wrap(underline.label, max(room - start, room * 3 // 4))
    indent = max(0, min(start, room - max(map(cell_len, parts))))
    return [row, *(" " * indent + part for part in parts)]
