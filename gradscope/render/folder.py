"""The files of an output folder, in memory."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradscope.findings import Report
from gradscope.render.graphs.dot import dot_source
from gradscope.render.graphs.layout import lay_out
from gradscope.render.graphs.overview import Overview, kept_iterations
from gradscope.render.graphs.story import story_picture
from gradscope.render.json_report import report_data
from gradscope.render.page.build import View, page_html, page_template

if TYPE_CHECKING:
    from jinja2 import Template

LAST_ITERATION = -1
# The page has no layout engine, so each module that it can open costs one more layout now.
_MOST_MODULE_VIEWS = 24
_MOST_MODULE_BOXES = 500
_MOST_STEPS_TO_REFOLD = 5_000
_MOST_BOXES_OF_A_VIEW = 100


@dataclass(frozen=True)
class Rendered:
    files: dict[str, bytes]
    graphs: dict[int, str]  # the name of each finding's SVG, by its index; -1 is the last iteration
    messages: list[str]  # for the user


def render_files(report: Report, template: Callable[[], Template] = page_template) -> Rendered:
    views = [*_finding_views(report), *_iteration_views(report)]
    sources = [dot_source(view.picture) for view in views]
    layout = lay_out(sources)
    images = dict(enumerate(layout.images))

    files: dict[str, bytes] = {}
    graphs: dict[int, str] = {}
    stems = _file_stems(report)
    for position, view in enumerate(views):
        if view.module is not None or view.finding not in stems:
            continue
        if position in images:
            graphs[view.finding] = f"{stems[view.finding]}.svg"
            files[graphs[view.finding]] = images[position]
        else:
            files[f"{stems[view.finding]}.dot"] = sources[position].encode()

    messages = []
    if layout.problem:
        kept = " The graphs are kept as .dot files." if len(files) > len(graphs) else ""
        messages.append(f"{layout.problem}.{kept}")
    files["report.json"] = json.dumps(report_data(report, graphs), indent=2).encode() + b"\n"
    drawn = [(view, image.decode()) for view, image in zip(views, layout.images, strict=False)]
    files["report.html"] = page_html(template(), report, drawn, layout.problem).encode(errors="replace")
    return Rendered(files, graphs, messages)


def _file_stems(report: Report) -> dict[int, str]:
    stems = {}
    seen: Counter[str] = Counter()
    for index, finding in enumerate(report.findings):
        if finding.excerpt:
            seen[finding.code] += 1
            stems[index] = f"{finding.code}-{seen[finding.code]}"
    if not stems or all(finding.severity == "note" for finding in report.findings):
        stems[LAST_ITERATION] = "last-iteration"
    return stems


def _finding_views(report: Report) -> list[View]:
    return [
        View(story_picture(report.records[finding.record], finding, finding.excerpt), finding.record, index)
        for index, finding in enumerate(report.findings)
        if finding.excerpt
    ]


def _iteration_views(report: Report) -> list[View]:
    """The last iteration as a whole, then with every module closed, then with each one open."""
    index = next((index for index, record in enumerate(report.records) if kept_iterations(record)), None)
    if index is None:
        return []
    record = report.records[index]
    overview = Overview(record, kept_iterations(record)[-1])
    if not overview.steps:
        return []
    views = [View(overview.picture(), index, LAST_ITERATION)]
    modules = overview.modules()
    if modules and len(overview.steps) <= _MOST_STEPS_TO_REFOLD:
        boxes = 0
        for module in ["", *modules[:_MOST_MODULE_VIEWS]]:
            views.append(View(overview.opened(module, _MOST_BOXES_OF_A_VIEW), index, LAST_ITERATION, module))
            boxes += len(views[-1].picture.boxes)
            if boxes > _MOST_MODULE_BOXES:
                break
    return views
