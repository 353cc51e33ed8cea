"""Pictures on request: of a saved run for `gradscope graph`, and of one finding for a notebook."""

from __future__ import annotations

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

from gradscope.errors import GradscopeError
from gradscope.findings import Report
from gradscope.quantities import counted
from gradscope.record.model import Record
from gradscope.render.graphs.compare import comparison
from gradscope.render.graphs.dot import dot_source
from gradscope.render.graphs.layout import lay_out
from gradscope.render.graphs.overview import MOST_BOXES, Overview, kept_iterations
from gradscope.render.graphs.picture import Picture
from gradscope.render.graphs.story import story_picture
from gradscope.render.graphs.tree import tree_text
from gradscope.render.wording import printable, some_of


@dataclass(frozen=True)
class GraphOptions:
    iteration: int | None = None  # by default the last that was kept
    depth: int | None = None  # levels of modules to open
    expand: tuple[str, ...] = ()  # modules to open whatever the depth
    saved: bool = False
    compare: tuple[int, int] | None = None


def draw_record(record: Record, options: GraphOptions, format: Literal["svg", "png", "dot", "text"]) -> bytes:
    picture = record_picture(record, options)
    if format == "text":
        return tree_text(picture).encode()
    source = dot_source(picture)
    if format == "dot":
        return source.encode()
    layout = lay_out([source], format)
    if not layout.images:
        raise GradscopeError(f"{layout.problem}. `--format text` and `--format dot` need no layout.")
    return layout.images[0]


def finding_svg(report: Report, index: int) -> str | None:
    """None when the finding has no graph, or that cannot be laid out."""
    finding = report.findings[index]
    if finding.excerpt is None:
        return None
    layout = lay_out([dot_source(story_picture(report.records[finding.record], finding, finding.excerpt))])
    return layout.images[0].decode() if layout.images else None


def record_picture(record: Record, options: GraphOptions) -> Picture:
    iterations = _iterations(record, options)
    expand = [module for name in options.expand for module in _modules_named(record, iterations, name)]
    limit = MOST_BOXES // len(iterations)
    pictures = [
        (iteration, Overview(record, iteration, expand, show_saved=options.saved).picture(options.depth, limit))
        for iteration in iterations
    ]
    return comparison(record, *pictures) if options.compare else pictures[0][1]


def _iterations(record: Record, options: GraphOptions) -> tuple[int, ...]:
    kept = kept_iterations(record)
    if not kept:
        raise GradscopeError("this run has no graph to draw: no backward call was recorded")
    wanted = options.compare or (kept[-1] if options.iteration is None else options.iteration,)
    last = max(record.iterations, kept[-1])
    for iteration in wanted:
        if iteration not in kept and not 1 <= iteration <= last:
            raise GradscopeError(
                f"there is no iteration {iteration}: the run had {counted(last, 'iteration')}, counted from 1. "
                f"The record has the graphs of: {some_of(list(map(str, kept)), 20)}"
            )
        if iteration not in kept:
            raise GradscopeError(
                f"the graph of iteration {iteration} was not kept. The record has: {some_of(list(map(str, kept)), 20)}"
                f" (of {record.iterations:,}). To keep it, run `gradscope trace --keep-iteration {iteration} ...`"
            )
    if len(set(wanted)) < len(wanted):
        raise GradscopeError(f"--compare needs two different iterations, not {wanted[0]} twice")
    return wanted


def _modules_named(record: Record, iterations: tuple[int, ...], name: str) -> list[str]:
    """Pictures shorten names, so `layers.3` stands for `model.layers.3`."""
    graphs = {backward.graph for backward in record.backwards if backward.iteration in iterations}
    stacks = {node.stack for graph in graphs if graph is not None for node in record.graphs[graph].nodes}
    paths = [module.split(".") for stack in stacks if (module := record.stacks[stack].module)]
    known = sorted({".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)})
    if name in known:
        return [name]
    if matches := [module for module in known if module.endswith(f".{name}")]:
        return matches
    similar = get_close_matches(name, known) or sorted(known, key=lambda module: module.count("."))
    hint = f"Try {some_of(similar, 8)}" if similar else "It has no modules"
    raise GradscopeError(printable(f"no module `{name}` is part of this graph. {hint}"))
