"""Memory over one iteration, stacked by kind, and what holds it at the peak."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby

from gradscope.findings import Report
from gradscope.quantities import bytes_text
from gradscope.record.memory import KINDS, Level, MemoryKind
from gradscope.render.memory.breakdown import KIND_NAMES, Breakdown, Line, measured_record
from gradscope.render.memory.terminal import measured_changes

MOST_LINES = 20
MOST_MODULES = 12
LEAST_SHARE = 0.002  # of the peak, for a line or a part of one to be shown
LINES_OF_CONTEXT = 3
WIDTH, HEIGHT = 900, 300
LEFT, RIGHT, TOP, BOTTOM = 70, 890, 30, 270
_NARROWEST_LABELLED_PHASE = 56


@dataclass(frozen=True)
class Chart:
    areas: list[tuple[MemoryKind, str]]  # each with the points of its polygon, the lowest first
    ticks: list[tuple[float, str]]  # heights
    phases: list[tuple[float, float, str]]  # start, end and label
    peak: tuple[float, float]


def memory_section(report: Report) -> dict[str, object] | None:
    record = measured_record(report)
    if record is None:
        return None
    breakdown = Breakdown(report, record)
    profile = breakdown.profile
    least = LEAST_SHARE * profile.peak
    return {
        "breakdown": breakdown,
        "chart": _chart(profile.levels) if profile.levels and profile.peak else None,
        "box": {"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        "lines": [(line, _excerpt(breakdown, line)) for line in breakdown.lines[:MOST_LINES] if line.size >= least],
        "least": least,
        "modules": breakdown.modules[:MOST_MODULES],
        "savings": [(saving, measured_changes(profile, saving)) for saving in profile.savings],
        "kind_names": KIND_NAMES,
        "size": bytes_text,
    }


def _excerpt(breakdown: Breakdown, line: Line) -> list[tuple[int, str]]:
    if line.span is None:
        return []
    numbers = range(max(line.span.line - LINES_OF_CONTEXT, 1), line.span.end_line + LINES_OF_CONTEXT + 1)
    return [(number, breakdown.sources.line(line.span.file, number)) for number in numbers]


def _chart(levels: list[Level]) -> Chart:
    totals = [sum(level.sizes) for level in levels]
    highest = max(*totals, 1)

    def x(index: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * index / len(levels), 1)

    def y(size: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * size / highest, 1)

    def outline(kinds: int) -> list[str]:
        """The steps along the top of the first few kinds."""
        heights = [y(sum(level.sizes[:kinds])) for level in levels]
        return [f"{x(index + end)},{height}" for index, height in enumerate(heights) for end in (0, 1)]

    areas = [(kind, " ".join(outline(index + 1) + outline(index)[::-1])) for index, kind in enumerate(KINDS)]
    phases: list[tuple[float, float, str]] = []
    start = 0
    for phase, run in groupby(level.phase for level in levels):
        end = start + len(list(run))
        phases.append((x(start), x(end), phase if x(end) - x(start) >= _NARROWEST_LABELLED_PHASE else ""))
        start = end
    spacing = 2 ** max(math.ceil(math.log2(highest / 6)), 0)
    ticks = [(y(size), bytes_text(size)) for size in range(0, highest + 1, spacing)]
    return Chart(areas, ticks, phases, (x(totals.index(max(totals)) + 0.5), y(highest)))
