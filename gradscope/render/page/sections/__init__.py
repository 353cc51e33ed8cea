"""The optional sections of the page. Each has a template `<id>.html` in this folder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradscope.findings import Report
from gradscope.render.page.sections.memory import memory_section
from gradscope.render.page.sections.terms import term_rows


@dataclass(frozen=True)
class Section:
    id: str  # of its element and its template
    title: str
    data: Callable[[Report], Any]  # what the template gets as `data`; with nothing, the section is left out
    leads: bool = False  # it answers the command that was run, so it opens the page; the others follow the plots


SECTIONS: tuple[Section, ...] = (
    Section("terms", "Loss terms", term_rows),
    Section("memory", "Memory at the peak", memory_section, leads=True),
)


def filled_sections(report: Report) -> list[tuple[Section, Any]]:
    return [(section, data) for section in SECTIONS if (data := section.data(report))]
