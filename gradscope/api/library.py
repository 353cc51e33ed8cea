"""`gradscope.watch` and `gradscope.draw`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Literal

from gradscope.api.watching import Watching
from gradscope.errors import GradscopeError
from gradscope.findings import Report
from gradscope.process.pacing import Pace
from gradscope.process.tracebacks import hide_own_frames
from gradscope.record import store
from gradscope.record.folder import OutputFolder
from gradscope.record.keys import FindingKey
from gradscope.record.model import Record
from gradscope.record.runs import companions
from gradscope.render.folder import render_files
from gradscope.render.json_report import report_data
from gradscope.render.terminal import report_text
from gradscope.render.views import GraphOptions, draw_record
from gradscope.report.building import build_report

if TYPE_CHECKING:
    from torch import Tensor

_FORMATS: dict[str, Literal["svg", "png", "dot", "text"]] = {
    ".svg": "svg",
    ".png": "png",
    ".dot": "dot",
    ".txt": "text",
}


@dataclass(frozen=True)
class Site:
    """A line of your code."""

    file: str
    line: int
    label: str
    iteration: int | None


@dataclass(frozen=True)
class Finding:
    """An entry of `findings` in report.json."""

    code: str
    severity: Literal["error", "warning", "note"]
    title: str
    cause: Site | None
    sites: list[Site]
    names: list[str]
    help: str
    notes: list[str]


class Run:
    """What `watch` saw: so far, inside its block, and in all, after it. `print(run)` gives the diagnosis."""

    def __init__(self, watching: Watching, on_finding: Callable[[Finding], object] | None = None) -> None:
        self._watching = watching
        self._on_finding = on_finding
        self._told: set[FindingKey] = set()
        self._pace = Pace(urgent=True)
        self._last_record: Record | None = None
        self._last_report: Report | None = None

    def __enter__(self) -> Run:
        self._watching.start(None if self._on_finding is None else self._on_iteration)
        self._last_record = self._last_report = None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is not None:
                self._watching.note_ending(error)
                hide_own_frames(error)
            self._last_record = self._watching.snapshot()
            self._last_record.process.exit_status = int(error is not None)
        finally:
            self._watching.stop()
        if self._on_finding is not None:
            self._tell(self._report())

    def __str__(self) -> str:
        return report_text(self._report())

    @property
    def findings(self) -> list[Finding]:
        """Most important first."""
        return _findings_of(self._report())

    @property
    def iterations(self) -> int:
        return self._report().iterations

    @property
    def nodes(self) -> int:
        """How many autograd nodes were made. With 0, having no findings means nothing."""
        return self._report().nodes

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Fill a folder as `gradscope trace --out` does, for report.html and for the other commands."""
        path, report = Path(folder), self._report()
        record = report.records[0]
        output = OutputFolder(path)
        output.prepare()
        store.save(record, store.record_path(path, record.process.run_id, os.getpid()))
        companions(record, path)
        rendered = render_files(report)
        for message in (*rendered.messages, *output.write(rendered.files)):
            print(f"gradscope: {message}", file=sys.stderr)

    def _on_iteration(self, iteration: int) -> None:
        tracing, report = self._watching.tracing, None
        if self._pace.is_due(iteration, tracing.fact_count):
            with self._pace.timing(), tracing.containing_errors():
                report = self._report()
        if report is not None:
            with tracing.looking_away():
                self._tell(report)

    def _tell(self, report: Report) -> None:
        assert self._on_finding is not None
        for finding, public in zip(report.findings, _findings_of(report), strict=True):
            if finding.severity != "note" and report.key_of(finding) not in self._told:
                self._told.add(report.key_of(finding))
                self._on_finding(public)

    def _report(self) -> Report:
        if self._last_record is None:
            return build_report([self._watching.snapshot()], None)
        if self._last_report is None:
            self._last_report = build_report([self._last_record], self._last_record.process.exit_status)
        return self._last_report


def _findings_of(report: Report) -> list[Finding]:
    return [
        Finding(
            **{key: entry[key] for key in ("code", "severity", "title", "names", "help", "notes")},
            cause=entry["cause"] and Site(**entry["cause"]),
            sites=[Site(**site) for site in entry["sites"]],
        )
        for entry in report_data(report)["findings"]
    ]


class Drawing:
    """A tensor's graph. It shows itself in a notebook, and `print` gives it as a tree."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def __str__(self) -> str:
        return draw_record(self._record, GraphOptions(), "text").decode()

    def _repr_svg_(self) -> str:
        return draw_record(self._record, GraphOptions(), "svg").decode()

    def save(self, file: str | os.PathLike[str]) -> None:
        """The suffix chooses the format: .svg, .png, .dot or .txt."""
        path = Path(file)
        if path.suffix.lower() not in _FORMATS:
            raise GradscopeError(f"cannot save a graph as {path.name}: the name must end in {', '.join(_FORMATS)}")
        path.write_bytes(draw_record(self._record, GraphOptions(), _FORMATS[path.suffix.lower()]))


def watch(
    *,
    ignore: Iterable[str] = (),
    include: Iterable[str] = (),
    sample: bool | None = None,
    on_finding: Callable[[Finding], object] | None = None,
) -> Run:
    """Trace a block: `with gradscope.watch() as run:`. Afterwards everything in torch is as it was.

    `ignore` lists finding codes to silence, and `include` installed packages that count as your own code.
    With `sample`, only windows of iterations are observed, as under `gradscope trace --sample`.
    `on_finding` is called once with each error and warning: between iterations, or else when the block ends.
    """
    if on_finding is not None and not callable(on_finding):
        raise TypeError(f"on_finding must be a function that takes a finding, not {type(on_finding).__name__}")
    return Run(Watching(ignore, include, sample=sample), on_finding)


def draw(tensor: Tensor) -> Drawing:
    """The graph that `tensor.backward()` would run through. Nodes made while tracing show their source lines."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise TypeError(f"gradscope.draw needs a tensor, not {type(tensor).__name__}")
    if not tensor.requires_grad:
        raise GradscopeError("this tensor has no graph to draw: it does not require grad")
    from gradscope.capture.tracer import record_of

    record = record_of(tensor)
    record.process.directory = os.getcwd()
    return Drawing(record)
