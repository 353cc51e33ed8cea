"""The rows of the table of modules, which `gradscope why` prints and the page shows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradscope.findings import Report
from gradscope.record import modules
from gradscope.record.parameters import last_norm
from gradscope.record.status import ParameterStatus, parameter_statuses

STATES = (
    "NaN or inf gradient", "no gradient", "zero gradient", "not stepped", "not moved", "unknown", "moved",
    "not trained", "frozen",
)  # fmt: skip
"""Worst first."""


@dataclass(frozen=True)
class ModuleRow:
    name: str
    path: str  # the name without the line that tells it from a namesake
    state: str
    elements: int
    gradient_norm: float | None  # at the end
    relative_update: float | None  # the latest that was measured
    moved: int  # how many of its tensors
    tensors: int
    saved_bytes: int
    blocked: str  # the activation after it, if that has units which passed no gradient
    blocked_share: float
    findings: tuple[int, ...]  # their numbers
    has_alarm: bool


def module_rows(report: Report) -> list[ModuleRow]:
    """The first process's modules that have parameters, worst first."""
    record = report.records[0]
    statuses, saved = parameter_statuses(record), modules.saved_bytes_by_module(record)
    blocked = modules.blocked_units_by_parameter(record)
    findings = [(number, finding) for number, finding in enumerate(report.findings, 1) if finding.record == 0]
    rows = []
    for name, members in modules.parameters_by_module(record).items():
        parameters = [record.parameters[index] for index in members]
        norms = [norm for norm in map(last_norm, parameters) if norm is not None]
        updates = modules.relative_updates(record, members)
        concerned = {number: finding for number, finding in findings if set(members) & set(finding.parameters)}
        activation, units = next((blocked[index] for index in members if index in blocked), ("", None))
        path = name.partition(modules.ORIGIN)[0]
        has_run = path == name or any(parameter.reached for parameter in parameters)
        rows.append(
            ModuleRow(
                name,
                path,
                state=_module_state([statuses[index] for index in members]),
                elements=sum(math.prod(parameter.shape) for parameter in parameters),
                gradient_norm=math.hypot(*norms) if norms else None,
                relative_update=updates[-1][1] if updates else None,
                moved=sum(parameter.moved for parameter in parameters),
                tensors=len(parameters),
                saved_bytes=saved[path] if has_run else 0,
                blocked=activation,
                blocked_share=units.blocked / units.total if units else 0.0,
                findings=tuple(concerned),
                has_alarm=any(finding.severity != "note" for finding in concerned.values()),
            )
        )
    return sorted(rows, key=_rank)


def number_text(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3g}" if math.isfinite(value) else "NaN or inf"


def remarks(row: ModuleRow) -> list[str]:
    """What qualifies a row's state."""
    found = []
    if 0 < row.moved < row.tensors:
        found.append(f"{row.moved} of {row.tensors} tensors moved")
    if row.blocked:
        found.append(f"{row.blocked} blocks {row.blocked_share:.0%} of its units")
    return found


def _module_state(statuses: list[ParameterStatus]) -> str:
    """That of the parameter that fares worst. A redundant bias has a zero gradient, and says nothing of its layer."""
    states = set(map(_state, statuses))
    if "moved" in states:
        states.discard("zero gradient")
    return min(states, key=STATES.index)


def _state(status: ParameterStatus) -> str:
    facts = status.facts
    if not facts.trainable:
        return "frozen"
    if math.isnan(last_norm(facts) or 0):
        return "NaN or inf gradient"
    if not (status.got_gradient or facts.moved):
        return "no gradient" if status.trained else "not trained"
    if facts.last_norm == 0:
        return "zero gradient"
    if facts.moved:
        return "moved"
    if not (status.stepped or facts.updated is not None):
        return "not stepped"
    return "not moved" if status.never_moved else "unknown"


def _rank(row: ModuleRow) -> tuple[bool, int, float, float]:
    """Within one state, the smallest update is the worst."""
    update = math.inf if row.relative_update is None else row.relative_update
    norm = row.gradient_norm or 0.0
    return not row.has_alarm, STATES.index(row.state), update, 0.0 if math.isnan(norm) else norm
