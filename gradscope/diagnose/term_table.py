"""The table of loss terms by the modules that they train."""

from __future__ import annotations

from gradscope.diagnose import cuts
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.reach import TermReach, loss_terms
from gradscope.findings import TermRow, TermTable
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId

MOST_ROWS = 24
MOST_MODULES = 12
_EFFECTS = {"applied": "trains", "used": "used", "discarded": "discarded"}  # the most telling first


def term_table(evidence: Evidence) -> TermTable:
    latest: dict[tuple[StackId, str], TermReach] = {}
    for reach in loss_terms(evidence):
        if reach.call.kind == "backward" or any(map(evidence.is_trained, reach.fates)):
            latest[reach.call.stack, reach.name] = reach
    terms = list(latest.values())[:MOST_ROWS]
    columns = _columns(evidence, terms)
    rows = tuple(_row(evidence, reach, list(columns.values())) for reach in terms)
    return TermTable(tuple(columns), rows, len(latest) - len(terms))


def _cuts_of(evidence: Evidence, reach: TermReach) -> list[CutPath]:
    paths = cuts.observed(evidence, reach.cuts)
    return [path for path in paths if path.cut.kind not in ("frozen", "gradient")]


def _columns(evidence: Evidence, terms: list[TermReach]) -> dict[str, set[ParameterId]]:
    """The largest modules within which every term treats all parameters alike."""
    reached = {parameter for reach in terms for parameter in reach.fates}
    reached.update(parameter for reach in terms for path in _cuts_of(evidence, reach) for parameter in path.sources)
    alike: dict[tuple[str | None, ...], set[ParameterId]] = {}
    for index in sorted(reached):
        if evidence.record.parameters[index].declared or evidence.is_trained(index):
            alike.setdefault(tuple(reach.fates.get(index) for reach in terms), set()).add(index)
    columns: dict[str, set[ParameterId]] = {}
    for parameters in alike.values():
        for owner, members in evidence.by_owner(parameters).items():
            columns.setdefault(owner, set()).update(members)
    while len(columns) > MOST_MODULES and any("." in name for name in columns):
        columns = _one_level_up(columns)
    return dict(sorted(columns.items(), key=lambda column: min(column[1])))


def _one_level_up(columns: dict[str, set[ParameterId]]) -> dict[str, set[ParameterId]]:
    depth = max(name.count(".") for name in columns)
    parents = {name.rpartition(".")[0] for name in columns if name.count(".") == depth}
    merged: dict[str, set[ParameterId]] = {}
    for name, parameters in columns.items():
        parent = name.rpartition(".")[0]
        merged.setdefault(parent if parent in parents else name, set()).update(parameters)
    return merged


def _row(evidence: Evidence, reach: TermReach, columns: list[set[ParameterId]]) -> TermRow:
    paths = _cuts_of(evidence, reach)
    effects, places = [], []
    for parameters in columns:
        fates = {reach.fates[index] for index in parameters if index in reach.fates}
        effect = next((word for fate, word in _EFFECTS.items() if fate in fates), "")
        blocking = [path for path in paths if path.sources & parameters]
        if blocking and not effect:
            effect = "cut"
            places += [span for path in blocking if (span := evidence.span(path.cut.stack))]
        effects.append(effect)
    term, backward = evidence.span(reach.term.stack), evidence.span(reach.call.stack)
    return TermRow(reach.name, term, backward, tuple(effects), tuple(dict.fromkeys(places)))
