"""Record in, findings out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from msgspec import structs

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.rules import (
    autograd_error,
    backward_seed,
    checkpoint,
    custom_function,
    double_backward,
    grad_aliasing,
    grad_lifecycle,
    graph_cut,
    graph_growth,
    illegal_inplace,
    modified_inplace,
    needs_detach,
    nonfinite,
    not_optimized,
    stale_graph,
    unused_input,
    unused_parameter,
)
from gradscope.findings import Finding, Report
from gradscope.record.facts import Failure
from gradscope.record.model import Record

# The first rule that knows a failure explains it.
_CRASH_RULES: tuple[Callable[[Evidence, Failure], Finding | None], ...] = (
    double_backward.explain, stale_graph.explain, checkpoint.explain, modified_inplace.explain, nonfinite.explain,
    custom_function.explain, backward_seed.explain, graph_cut.explain, unused_input.explain, illegal_inplace.explain,
    needs_detach.explain, unused_parameter.explain, not_optimized.explain, autograd_error.explain,
)  # fmt: skip
# A fault often shows in several ways. The earlier rule is nearer its root, and keeps the parameters that it names.
_SILENT_RULES: tuple[Callable[[Evidence], Iterable[Finding]], ...] = (
    nonfinite.find, checkpoint.find, stale_graph.find, graph_growth.find, modified_inplace.find, grad_aliasing.find,
    not_optimized.find, graph_cut.find, unused_parameter.find, grad_lifecycle.find,
)  # fmt: skip
_RESTS_ON_ABSENCE = {"not-optimized", "unused-parameter", "graph-cut", "grad-lifecycle", "graph-growth"}
_ITERATIONS_FOR_ABSENCE = 3
_SEVERITIES = ("error", "warning", "note")


def diagnose(records: Sequence[Record], exit_status: int | None) -> Report:
    """One report for all the processes of a run. A finding that several of them share is given once."""
    records = [record for record in records if record.nodes or record.failures or record.internal_errors] or records[:1]
    merged: dict[object, Finding] = {}
    checked = []
    for index, record in enumerate(records):
        findings, faults = _findings_of(record, ended_well=exit_status == 0)
        checked.append(structs.replace(record, internal_errors=[*record.internal_errors, *faults[:1]]))
        rank = index if record.process.rank is None else record.process.rank
        for finding in findings:
            key = finding.code, (finding.cause.file, finding.cause.line) if finding.cause else finding.title
            first = merged.setdefault(key, replace(finding, record=index))
            if len(records) > 1:
                merged[key] = replace(first, ranks=tuple(sorted({*first.ranks, rank})))
    ordered = sorted(merged.values(), key=lambda finding: (not finding.fatal, _SEVERITIES.index(finding.severity)))
    return Report(tuple(checked), tuple(ordered), exit_status=exit_status)


def _findings_of(record: Record, ended_well: bool) -> tuple[list[Finding], list[str]]:
    evidence = Evidence(record)
    faults: list[str] = []
    crashes, silent = [], []
    for failure in sorted(record.failures, key=lambda one: not one.fatal):
        explanations = (_attempt(faults, lambda r=rule, f=failure: [r(evidence, f)]) for rule in _CRASH_RULES)
        if finding := next((found[0] for found in explanations if found), None):
            crashes.append(_as_it_ended(finding, failure))
    fatal = [finding for finding in crashes if finding.fatal]
    for find in _SILENT_RULES:
        silent += _attempt(faults, lambda f=find: f(evidence))
    if not ended_well and record.iterations < _ITERATIONS_FOR_ABSENCE:
        silent = [finding for finding in silent if finding.code not in _RESTS_ON_ABSENCE]
    if any(finding.code in ("stale-graph", "needs-detach") for finding in fatal):
        silent = [finding for finding in silent if finding.code not in ("graph-growth", "stale-graph")]
    blamed = {(finding.cause.file, finding.cause.line) for finding in fatal if finding.cause}
    silent = [one for one in silent if one.cause is None or (one.cause.file, one.cause.line) not in blamed]
    kept = list(fatal)
    for finding in silent:
        claimed = {one for old in kept if old.severity != "note" and old.code != finding.code for one in old.parameters}
        if not finding.parameters or not claimed.issuperset(finding.parameters):
            kept.append(finding)
    return kept + [finding for finding in crashes if not finding.fatal], faults


def _attempt(faults: list[str], rule: Callable[..., Iterable[Finding | None]]) -> list[Finding]:
    """A rule that fails must not take the others' findings with it."""
    try:
        return [finding for finding in rule() if finding is not None]
    except Exception as error:
        faults.append(f"a rule failed with {type(error).__name__}: {error}")
        return []


def _as_it_ended(finding: Finding, failure: Failure) -> Finding:
    finding = replace(finding, count=failure.count, iteration=failure.iteration, fatal=failure.fatal)
    if failure.fatal:
        return finding
    return replace(finding, severity="note", notes=("the script caught this error and went on", *finding.notes))
