"""The rows of the page: parameters, source lines and what is known of each box."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gradscope.findings import Report
from gradscope.quantities import bytes_text
from gradscope.record.model import Record
from gradscope.record.parameters import Origin, is_template, last_norm, origins
from gradscope.record.places import Span
from gradscope.record.status import parameter_statuses
from gradscope.record.training import Parameter
from gradscope.render.graphs.labels import saved_rows
from gradscope.render.graphs.picture import BADGE_STYLES, Box
from gradscope.render.sources import Sources
from gradscope.render.wording import printable, shape_text, some_of

_MOST_ROWS_OF_A_BOX = 6


@dataclass(frozen=True)
class ParameterRow:
    name: str
    origin: str  # where it was made, if the name does not tell
    shape: str
    trainable: bool
    gradient: bool
    norm: str
    optimizers: str
    moved: bool
    findings: list[int]  # their numbers

    @property
    def learns(self) -> bool:
        return self.gradient and self.moved


def parameter_rows(report: Report) -> list[ParameterRow]:
    """Of the first process, with those that deserve a look first."""
    record = report.records[0]
    concerned: dict[int, list[int]] = {}
    for number, finding in enumerate(report.findings, 1):
        if finding.record == 0:
            for parameter in finding.parameters:
                concerned.setdefault(parameter, []).append(number)
    made, sources, statuses = origins(record), Sources(record), parameter_statuses(record)
    rows = [
        ParameterRow(
            printable(parameter.name) or "unnamed",
            _origin_text(record, parameter, made.get(index), sources),
            shape_text(parameter.shape),
            parameter.trainable,
            statuses[index].got_gradient,
            _norm_text(last_norm(parameter)),
            _optimizer_names(record, parameter),
            parameter.moved,
            concerned.get(index, []),
        )
        for index, parameter in enumerate(record.parameters)
        if index in concerned
        or (not is_template(parameter) and (parameter.declared or parameter.optimizers or parameter.moved))
    ]
    return sorted(rows, key=lambda row: (not row.findings, row.learns or not row.trainable))


def _origin_text(record: Record, parameter: Parameter, origin: Origin | None, sources: Sources) -> str:
    span = origin.span if origin else None
    if not parameter.name and parameter.born is not None:
        span = record.stacks[parameter.born].span
    return printable(f"created at {sources.short_place(span)}") if span else ""


def _norm_text(norm: float | None) -> str:
    if norm is None:
        return ""
    return "NaN or inf" if math.isnan(norm) else f"{norm:.3g}"


def _optimizer_names(record: Record, parameter: Parameter) -> str:
    """An optimizer gets its name at its first step, so one that never took any is given only if there is no other."""
    optimizers = [record.optimizers[index] for index in parameter.optimizers]
    names = [facts.name for facts in optimizers if facts.name] or [facts.kind for facts in optimizers]
    return printable(", ".join(dict.fromkeys(names)))


class LineTable:
    """The source lines that the page refers to. No other line of the user's files gets into it."""

    def __init__(self, report: Report) -> None:
        self._sources = [Sources(record) for record in report.records]
        self._ids: dict[tuple[str, int], int] = {}
        self.rows: list[dict[str, Any]] = []

    def id_of(self, span: Span, record: int) -> int:
        key = (span.file, span.line)
        if key not in self._ids:
            self._ids[key] = len(self.rows)
            sources = self._sources[record]
            self.rows.append(
                {
                    "file": printable(sources.path(span.file)),
                    "number": span.line,
                    "function": printable(span.function),
                    "text": printable(sources.line(span.file, span.line)),
                }
            )
        return self._ids[key]


def box_data(box: Box, record: Record, record_index: int, lines: LineTable) -> dict[str, Any]:
    """What the page's script shows of a chosen box, and finds it by."""
    facts = [(BADGE_STYLES[kind].word, box.badges[kind] or BADGE_STYLES[kind].meaning) for kind in box.badge_kinds]
    frames = spans = [box.span] if box.span else []
    modules: list[str] = []
    operations: list[str] = []
    names: list[str] = []
    if tally := box.tally:
        stacks = [record.stacks[stack] for stack in tally.stacks]
        frames = list(stacks[0].frames)
        spans = [span for stack in stacks for span in stack.frames]
        modules = list(dict.fromkeys(stack.module for stack in stacks if stack.module))
        operations = list(dict.fromkeys(op for _, op in tally.operations))
        parameters = [record.parameters[index] for index in tally.parameters]
        names = [parameter.name for parameter in parameters]
        facts += [
            ("shape", box.shape),
            ("nodes", f"{tally.nodes:,}" if tally.nodes > 1 else ""),
            ("operations", some_of(operations, _MOST_ROWS_OF_A_BOX) if box.folded else ""),
            ("module", box.closed.module if box.closed else some_of(modules, 3)),
            ("parameters", _rows([f"{parameter.name} {shape_text(parameter.shape)}" for parameter in parameters])),
            ("saved tensors", _rows(saved_rows(tally)) or "none held"),
            ("saved in all", bytes_text(tally.saved_bytes) if len(tally.saved) > 1 else ""),
        ]
    return {
        "title": box.title,
        "facts": [(topic, text) for topic, text in facts if text],
        "stack": [lines.id_of(span, record_index) for span in frames],
        "lines": sorted({lines.id_of(span, record_index) for span in spans}),
        "words": " ".join([box.title, *box.lines, *modules, *operations, *names]).lower(),
        "opens": box.closed.module if box.closed else None,
    }


def _rows(rows: list[str]) -> str:
    rest = len(rows) - _MOST_ROWS_OF_A_BOX
    return "\n".join([*rows[:_MOST_ROWS_OF_A_BOX], *([f"and {rest:,} more"] if rest > 0 else [])])
