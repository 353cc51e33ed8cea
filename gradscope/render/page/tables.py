"""The rows of the page: parameters, source lines and what is known of each box."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

from gradscope.findings import Report
from gradscope.quantities import bytes_text
from gradscope.record.model import Record
from gradscope.record.modules import saved_bytes_by_module
from gradscope.record.parameters import Origin, is_template, last_norm, origins
from gradscope.record.places import Span
from gradscope.record.status import ParameterStatus, parameter_statuses
from gradscope.record.training import Parameter
from gradscope.render.graphs.calls import Tally
from gradscope.render.graphs.labels import saved_rows
from gradscope.render.graphs.picture import BADGE_STYLES, Box
from gradscope.render.module_table import STATES, ModuleRow, module_rows, number_text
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
    norm_value: float | None
    optimizers: str
    moved: bool | None  # None when it is not known
    findings: list[int]  # their numbers

    @property
    def learns(self) -> bool:
        return self.gradient and bool(self.moved)


@dataclass(frozen=True)
class ModuleTable:
    rows: list[ModuleRow]
    others: list[tuple[str, int]]  # modules with no parameter of their own, with the bytes that they save
    saved_bytes: int
    classes: dict[str, str]
    states: tuple[str, ...] = STATES


def module_table(report: Report) -> ModuleTable:
    record, rows = report.records[0], module_rows(report)
    saved, listed = saved_bytes_by_module(record), {row.path for row in rows}
    others = [(name, size) for name, size in saved.most_common() if name not in listed]
    return ModuleTable(rows, others, saved.total(), record.module_classes)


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
            number_text(last_norm(parameter)),
            last_norm(parameter),
            _optimizer_names(record, parameter),
            _has_moved(statuses[index]),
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


def _has_moved(status: ParameterStatus) -> bool | None:
    if status.facts.moved or status.never_moved or not status.expects_gradient:
        return status.facts.moved
    return None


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
        if len(modules) == 1:  # a tied weight is recorded under the name of its other module
            names += [f"{modules[0]}.{name.rpartition('.')[2]}" for name in names]
        classes = list(dict.fromkeys(record.module_classes.get(module, "") for module in modules))
        names += classes
        blocks = prod(group.repeats for group in (*box.groups, box.closed) if group)
        module = box.closed.module if box.closed else some_of(modules, 3)
        if box.closed and blocks > 1:
            module += f" and {blocks - 1:,} more like it"
        facts += [
            ("shape", box.shape),
            ("nodes", f"{tally.nodes:,}" if tally.nodes > 1 else ""),
            ("operations", some_of(operations, _MOST_ROWS_OF_A_BOX) if box.folded else ""),
            ("module", module),
            ("class", record.module_classes.get(box.closed.module, "") if box.closed else some_of(classes, 3)),
            ("parameters", _rows([f"{parameter.name} {shape_text(parameter.shape)}" for parameter in parameters])),
            ("saved tensors", _rows(saved_rows(tally)) or "none held"),
            ("saved in all", _saved_text(tally, blocks)),
        ]
    return {
        "title": box.title,
        "facts": [(topic, text) for topic, text in facts if text],
        "stack": [lines.id_of(span, record_index) for span in frames],
        "lines": sorted({lines.id_of(span, record_index) for span in spans}),
        "words": " ".join([box.variable, box.title, *box.lines, *modules, *operations, *names]).lower(),
        "opens": box.closed.module if box.closed else None,
    }


def _saved_text(tally: Tally, blocks: int) -> str:
    total = bytes_text(tally.saved_bytes)
    if blocks > 1 and tally.saved_bytes:
        return f"{total} in {blocks:,} blocks, {bytes_text(tally.saved_bytes / blocks)} in each"
    return total if len(tally.saved) > 1 else ""


def _rows(rows: list[str]) -> str:
    rest = len(rows) - _MOST_ROWS_OF_A_BOX
    return "\n".join([*rows[:_MOST_ROWS_OF_A_BOX], *([f"and {rest:,} more"] if rest > 0 else [])])
