"""The user's source as the record holds it. No file is read: a report may be opened on another machine."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from gradscope.findings import Finding, Site
from gradscope.record.model import Record
from gradscope.record.places import Span
from gradscope.render.wording import printable

# `str.splitlines` also breaks at form feeds, which Python's line numbers do not count.
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_MOST_LINES_OF_A_SPAN = 4


@dataclass(frozen=True)
class MarkedLine:
    """A printable source line, split around the part that a span covers."""

    number: int
    before: str
    marked: str
    after: str

    @property
    def text(self) -> str:
        return self.before + self.marked + self.after


class Sources:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._lines: dict[str, list[str]] = {}

    def path(self, file: str) -> str:
        """Relative to where the run started, when below it. The record may come from another operating system."""
        directory = self._record.process.directory
        for separator in "/\\":
            prefix = directory.rstrip(separator) + separator
            if directory and file.startswith(prefix):
                return file[len(prefix) :].replace(separator, "/")
        return file

    def place(self, span: Span) -> str:
        return printable(f"{self.path(span.file)}:{span.line}")

    def short_place(self, span: Span) -> str:
        return re.split(r"[/\\]", self.place(span))[-1]

    def line(self, file: str, number: int) -> str:
        """Empty when the record lacks it."""
        if file not in self._lines:
            self._lines[file] = _LINE_BREAK.split(self._record.sources.get(file, "").removeprefix("\ufeff"))
        lines = self._lines[file]
        return lines[number - 1].rstrip() if 0 < number <= len(lines) else ""

    def marked_lines(self, span: Span) -> list[MarkedLine]:
        """The lines of a span that are not blank, leaving out the middle of a long one."""
        last = max(span.line, span.end_line)
        numbers = list(range(span.line, last + 1))
        if len(numbers) > _MOST_LINES_OF_A_SPAN:
            numbers = [*numbers[:2], last]
        marked = []
        for number in numbers:
            text = self.line(span.file, number)
            start, end = len(text) - len(text.lstrip()), len(text)
            if number == span.line and span.column is not None:
                start = character_offset(text, span.column)
            if number == last and span.end_column is not None:
                end = max(start, character_offset(text, span.end_column))
            if text:
                marked.append(MarkedLine(number, *map(printable, (text[:start], text[start:end], text[end:]))))
        return marked

    def expression(self, span: Span) -> str:
        return " ".join(line.marked for line in self.marked_lines(span))

    def full_expression(self, span: Span) -> str:
        """To be parsed, not shown. Empty when only the line is known."""
        if span.column is None or span.end_column is None:
            return ""
        lines = [
            self.line(span.file, number).encode(errors="replace") for number in range(span.line, span.end_line + 1)
        ]
        if lines:
            lines[-1] = lines[-1][: span.end_column]
        return b"\n".join(lines)[span.column :].decode(errors="ignore")


def character_offset(line: str, byte_offset: int) -> int:
    return len(line.encode(errors="replace")[:byte_offset].decode(errors="ignore"))


@dataclass
class Excerpt:
    """The sites of one finding that start on the same line."""

    span: Span
    is_cause: bool  # its first site is the finding's cause
    sites: list[Site] = field(default_factory=list)

    @property
    def iteration(self) -> int | None:
        """The one that all its sites share."""
        iterations = {site.iteration for site in self.sites}
        return iterations.pop() if len(iterations) == 1 else None

    def label(self, site: Site) -> str:
        """A site's label, with its iteration where the heading cannot give it."""
        if self.iteration is not None or site.iteration is None or "iteration" in site.label:
            return site.label
        return f"{site.label} (iteration {site.iteration})"


def excerpts(finding: Finding) -> list[Excerpt]:
    """The cause first, then the other sites in order of time."""
    by_line: dict[tuple[str, int], Excerpt] = {}
    for site in dict.fromkeys(site for site in (finding.cause, *finding.sites) if site):
        by_line.setdefault((site.file, site.line), Excerpt(site.span, site is finding.cause)).sites.append(site)
    return list(by_line.values())
