"""The commands that read a saved run. None of them imports torch."""

import json
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradscope.errors import GradscopeError

DEFAULT_FOLDER = Path("gradscope-out")
Folder = Annotated[Path, Argument(metavar="DIR", help="The output folder of a trace.")]


class ReportFormat(str, Enum):
    text = "text"
    json = "json"
    sarif = "sarif"
    markdown = "markdown"


class AnswerFormat(str, Enum):
    text = "text"
    json = "json"


class GraphFormat(str, Enum):
    svg = "svg"
    png = "png"
    dot = "dot"
    text = "text"


def report(
    folder: Folder = DEFAULT_FOLDER,
    format: Annotated[ReportFormat, Option(help="What to write to stdout.")] = ReportFormat.text,
    dismissed: Annotated[
        bool, Option("--dismissed", help="List what was suspected and not reported, with the reasons.")
    ] = False,
) -> None:
    """Print the report of a saved run again."""
    from gradscope.render.json_report import dismissed_data, report_data
    from gradscope.render.markdown import report_markdown
    from gradscope.render.sarif import sarif_data
    from gradscope.render.terminal import print_dismissed, print_report
    from gradscope.report.building import saved_pictures, saved_report

    if dismissed and format not in (ReportFormat.text, ReportFormat.json):
        raise GradscopeError(f"--dismissed is written as text or json, not as {format.value}")
    saved = saved_report(folder)
    graphs = saved_pictures(saved, folder)
    if dismissed and format is ReportFormat.json:
        print(json.dumps(dismissed_data(saved), indent=2))
    elif dismissed:
        print_dismissed(saved, sys.stdout)
    elif format is ReportFormat.text:
        print_report(saved, sys.stdout, None if graphs is None else folder, graphs or {})
    elif format is ReportFormat.markdown:
        sys.stdout.buffer.write(report_markdown(saved).encode())
    elif format is ReportFormat.sarif:
        print(json.dumps(sarif_data(saved), indent=2))
    else:
        print(json.dumps(report_data(saved, graphs or {}), indent=2))


def graph(
    folder: Folder = DEFAULT_FOLDER,
    iteration: Annotated[int | None, Option(metavar="N", help="Draw this iteration instead of the last.")] = None,
    depth: Annotated[int | None, Option(metavar="N", min=0, help="Open modules to this depth.")] = None,
    expand: Annotated[list[str] | None, Option(metavar="MODULE", help="Open this module in full.")] = None,
    saved: Annotated[bool, Option("--saved", help="Show saved tensors and their bytes.")] = False,
    compare: Annotated[tuple[int, int] | None, Option(metavar="A B", help="Set two iterations side by side.")] = None,
    format: Annotated[GraphFormat | None, Option(help="By default text on a terminal, and svg otherwise.")] = None,
) -> None:
    """Draw an iteration of a saved run, to stdout."""
    from gradscope.record.runs import latest_run
    from gradscope.render.views import GraphOptions, draw_record

    if compare and iteration is not None:
        raise GradscopeError("--compare names its own two iterations, so leave out --iteration")
    if format is None:
        format = GraphFormat.text if sys.stdout.isatty() else GraphFormat.svg
    if format is GraphFormat.png and sys.stdout.isatty():
        raise GradscopeError("a terminal cannot show a PNG: add `> graph.png`")
    records = latest_run(folder)
    record = next((record for record in records if record.backwards), records[0])
    options = GraphOptions(iteration, depth, tuple(expand or ()), saved, compare)
    sys.stdout.buffer.write(draw_record(record, options, format.value))


def why(
    name: Annotated[
        str | None,
        Argument(
            metavar="[NAME]", help="A parameter or a module, such as model.encoder. Without it, list all modules."
        ),
    ] = None,
    folder: Folder = DEFAULT_FOLDER,
    format: Annotated[AnswerFormat, Option(help="What to write to stdout.")] = AnswerFormat.text,
) -> None:
    """Say why a model, or a part of it, does or does not learn."""
    from gradscope.diagnose.why import explain_parameter, explain_spikes
    from gradscope.record.store import record_files
    from gradscope.render.why import answers_data, modules_data, print_answers, print_modules
    from gradscope.report.building import saved_report

    if name and folder == DEFAULT_FOLDER and record_files(Path(name)):
        folder, name = Path(name), None
    saved = saved_report(folder)
    if name is None and format is AnswerFormat.json:
        print(json.dumps(modules_data(saved, explain_spikes(saved)), indent=2))
    elif name is None:
        print_modules(saved, explain_spikes(saved), sys.stdout)
    elif format is AnswerFormat.json:
        print(json.dumps(answers_data(explain_parameter(saved, name)), indent=2))
    else:
        print_answers(explain_parameter(saved, name), sys.stdout)
