"""The page's table of loss terms by modules."""

from __future__ import annotations

from typing import Any

from gradscope.findings import Report
from gradscope.record.places import Span
from gradscope.render.sources import Sources
from gradscope.render.wording import some_of

MOST_CUTS = 3


def term_rows(report: Report) -> dict[str, Any] | None:
    """The table with its places as text. One term that trains every module needs no table."""
    table, sources = report.terms, Sources(report.records[0])
    effects = {effect for row in table.rows for effect in row.effects}
    if not table.modules or (len(table.rows) == 1 and effects == {"trains"}):
        return None

    def place(span: Span | None) -> str:
        return sources.short_place(span) if span else ""

    rows = [
        {
            "name": row.name,
            "place": place(row.span),
            "backward": place(row.backward),
            "effects": row.effects,
            "cuts": some_of(list(dict.fromkeys(map(place, row.cuts))), MOST_CUTS) if row.cuts else "",
        }
        for row in table.rows
    ]
    return {"modules": table.modules, "rows": rows, "left_out": table.left_out}
