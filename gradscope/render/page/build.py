"""Fill the page's template."""

from __future__ import annotations

import base64
import functools
import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradscope.findings import Report
from gradscope.quantities import bytes_text
from gradscope.render import wording
from gradscope.render.graphs.picture import BADGE_STYLES, Group, Picture
from gradscope.render.module_table import number_text, remarks
from gradscope.render.page import plots
from gradscope.render.page.sections import filled_sections
from gradscope.render.page.tables import LineTable, box_data, module_table, parameter_rows
from gradscope.render.sources import Sources, excerpts

if TYPE_CHECKING:
    from jinja2 import Template

_FOLDER = Path(__file__).parent
_SCRIPTS = (
    "common.js", "uplot/uPlot.iife.min.js", "tables.js", "plots.js", "heatmap.js", "viewport.js", "explorer.js",
    "findings.js",
)  # fmt: skip
_STYLES = ("uplot/uPlot.min.css", "report.css", "measurements.css")
_MOST_PARAMETERS = 1000


@dataclass(frozen=True)
class View:
    """One picture that the page can show."""

    picture: Picture
    record: int
    finding: int  # -1 for the last iteration
    module: str | None = None  # the open one, in a variant of the last iteration; "" when all are closed


@functools.cache
def page_template() -> Template:
    import jinja2  # late, so that a caller can have it load in the background

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(split_names=wording.split_names, printable=wording.printable)
    environment.filters.update(number=number_text, bytes=bytes_text, remarks=remarks)
    return environment.get_template("report.html")


def page_html(template: Template, report: Report, views: list[tuple[View, str]], layout_problem: str) -> str:
    """`views` come with their SVG."""
    lines = LineTable(report)
    script = _joined(_SCRIPTS)
    record = report.records[0]
    curves, marks, heat = plots.plots(record), plots.marks(report), plots.heat_map(record)
    parameters = parameter_rows(report)
    return template.render(
        report=report,
        wording=wording,
        excerpts=excerpts,
        sources=[Sources(record) for record in report.records],
        lines=lines,
        views=[_view_data(report, view, svg, lines) for view, svg in views],
        layout_problem=layout_problem,
        sections=filled_sections(report),
        plots=curves,
        marks=marks,
        heat=heat,
        iteration_note=plots.iteration_note(record),
        plot_data={
            "plots": [plots.plot_data(plot) for plot in curves],
            "marks": [asdict(mark) for mark in marks],
            "heat": heat and vars(heat),
            "steps": plots.steps_by_iteration(record),
        },
        modules=module_table(report),
        parameters=parameters[:_MOST_PARAMETERS],
        parameter_count=len(parameters),
        style=_joined(_STYLES),
        licence=_joined(["uplot/LICENSE.txt"]),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _joined(names: Iterable[str]) -> str:
    return "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in names)


def _view_data(report: Report, view: View, svg: str, lines: LineTable) -> dict[str, Any]:
    record = report.records[view.record]
    return {
        "finding": view.finding,
        "module": view.module,
        "svg": svg,
        "focus": _focus(view.picture),
        "remarks": " ".join(view.picture.remarks),
        "boxes": [box_data(box, record, view.record, lines) for box in view.picture.boxes],
        "groups": [_group_data(path) for path in view.picture.groups()],
    }


def _focus(picture: Picture) -> int | None:
    """The box to bring into view when the picture is too tall to be shown whole."""
    marked = (
        index
        for kind in BADGE_STYLES
        for index, box in enumerate(picture.boxes)
        if kind in box.badges.keys() - {"root"}
    )
    return next(marked, None)


def _group_data(path: tuple[Group, ...]) -> dict[str, str] | None:
    """Closing a module shows the view in which the module around it is open."""
    if path[-1].kind != "module":
        return None
    return {"module": path[-1].module, "around": path[-2].module if len(path) > 1 else ""}
