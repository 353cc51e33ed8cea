"""The answer of `gradscope memory` in a terminal."""

from __future__ import annotations

from typing import TextIO

from rich.text import Text

from gradscope.quantities import bytes_text, counted
from gradscope.record.memory import MemoryProfile, Saving
from gradscope.render.console import hanging, open_console, write_lines
from gradscope.render.memory.breakdown import KIND_NAMES, Breakdown, Line, Part
from gradscope.render.underline import FRAME_STYLE
from gradscope.render.wording import printable

MOST_LINES = 8
MOST_PARTS = 3
MOST_MODULES = 5
LEAST_SHARE = 0.01
_BAR_WIDTH = 40
_INDENT = 16
_KIND_STYLES = dict(zip(KIND_NAMES, ("blue", "magenta", "cyan", "yellow", "bright_black"), strict=True))
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def print_breakdown(breakdown: Breakdown, file: TextIO) -> None:
    console = open_console(file)
    width = console.width
    style = "bold red" if breakdown.profile.failed else "bold"
    lines = hanging(Text("memory: ", style), breakdown.headline, width, "bold", indent=2)
    if breakdown.span is not None:
        place = f"{breakdown.sources.place(breakdown.span)}, in {breakdown.activity}"
        lines += hanging(Text("  --> ", FRAME_STYLE), place, width)
    lines.append(Text())
    block = "\u2588" if console.encoding.startswith("utf") else "#"
    for kind, size in breakdown.kinds.items():
        bar = block * round(min(_BAR_WIDTH, width - 33) * size / max(breakdown.profile.peak, 1))
        lines.append(Text.assemble(_amount(breakdown, size), f"{KIND_NAMES[kind]:<16}", (bar, _KIND_STYLES[kind])))
    lines += _by_line(breakdown, width) + _by_module(breakdown, width)
    if breakdown.notes:
        lines.append(Text())
    for note in breakdown.notes:
        lines += hanging(Text("note: ", "bold"), note, width)
    write_lines(console, lines)


def print_advice(breakdown: Breakdown, file: TextIO) -> None:
    console = open_console(file)
    lines = []
    for saving in breakdown.profile.savings:
        lines += [Text(), *hanging(Text("patch: ", "bold green"), saving.summary, console.width, "bold")]
        for check in (*measured_changes(breakdown.profile, saving), *saving.checks):
            lines += hanging(Text("  - "), check, console.width)
        for line in saving.diff.splitlines():
            lines.append(Text(printable(line), _DIFF_STYLES.get(line[:1], "")))
    if breakdown.verdict:
        lines += [Text(), *hanging(Text("help: ", "bold green"), breakdown.verdict, console.width)]
    write_lines(console, lines)


def measured_changes(profile: MemoryProfile, saving: Saving) -> list[str]:
    """The peak and the step time, before and after a patch."""
    if profile.failed:
        return [f"the peak is {bytes_text(saving.peak)}"]
    fall = 1 - saving.peak / profile.peak
    changes = [f"the peak falls from {bytes_text(profile.peak)} to {bytes_text(saving.peak)}, by {fall:.0%}"]
    if profile.step_seconds and saving.step_seconds:
        before, after = _duration(profile.step_seconds), _duration(saving.step_seconds)
        changes.append(f"a step takes {before} without it and {after} with it, under tracing")
    return changes


def _by_line(breakdown: Breakdown, width: int) -> list[Text]:
    least = LEAST_SHARE * breakdown.profile.peak
    shown = [line for line in breakdown.lines[:MOST_LINES] if line.size >= least]
    lines = [Text(), Text("By the line that made it", "bold")]
    for line in shown:
        lines.append(_heading(breakdown, line, width))
        parts = [line.parts[0], *(part for part in line.parts[1:MOST_PARTS] if part.size >= least)]
        for part in parts:
            lines += _part_lines(part, part.size < line.size - least, width)
        if (unshown := line.size - sum(part.size for part in parts)) >= least:
            lines.append(Text(f"{' ' * _INDENT}- {bytes_text(unshown)} more"))
    if rest := breakdown.lines[len(shown) :]:
        size = sum(line.size for line in rest)
        lines.append(Text.assemble(_amount(breakdown, size), counted(len(rest), "other line")))
    return lines


def _part_lines(part: Part, with_size: bool, width: int) -> list[Text]:
    lead = Text.assemble(" " * _INDENT, ("- ", _KIND_STYLES[part.kind]))
    reason = f"{bytes_text(part.size)}: {part.reason}" if with_size else part.reason
    lines = hanging(lead, reason, width)
    if part.tensors and lines[-1].cell_len + len(part.tensors) + 2 <= width:
        lines[-1].append(f"  {part.tensors}", "dim")
    elif part.tensors:
        lines += hanging(Text(" " * lead.cell_len), part.tensors, width, "dim")
    return lines


def _heading(breakdown: Breakdown, line: Line, width: int) -> Text:
    heading = Text(_amount(breakdown, line.size))
    if line.span is None:
        return heading.append("no line of yours was seen to make this")
    heading.append(breakdown.sources.place(line.span), FRAME_STYLE)
    code, room = printable(breakdown.sources.line(line.span.file, line.span.line).strip()), width - heading.cell_len - 2
    if len(code) > room:
        code = f"{code[: room - 3]}..." if room > 12 else ""
    return heading.append(f"  {code}", "bold")


def _by_module(breakdown: Breakdown, width: int) -> list[Text]:
    least = LEAST_SHARE * breakdown.profile.peak
    lines = []
    for share in breakdown.modules[:MOST_MODULES]:
        if share.size >= least:
            name = f"{share.name} ({share.detail})" if share.detail else share.name
            kinds = ", ".join(KIND_NAMES[kind] for kind, size in share.kinds.items() if 10 * size >= share.size)
            lines += hanging(Text(_amount(breakdown, share.size)), f"{name}: {kinds}", width)
    return [Text(), Text("By module", "bold"), *lines] if lines else []


def _amount(breakdown: Breakdown, size: int) -> str:
    return f"{bytes_text(size):>9} {breakdown.share(size):>4}  "


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
