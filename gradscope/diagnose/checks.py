"""The closing table of `gradscope check`: what became of each experiment, and why."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradscope.diagnose import cuts
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.outcomes import experiments_of
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.rules import batch_mixing, future_leak, wrong_backward
from gradscope.findings import CHECK_STATUSES, Check
from gradscope.quantities import counted
from gradscope.record.experiments import ExperimentName, TermGradient, TermTest
from gradscope.record.graph import ParameterId

TERMS, STOP_GRADIENTS = "loss terms", "stop-gradients"
MOST_MODULES = 8
_HIDES_CUTS = ("cuts", "operations", "compiled-region", "graph-replays")


def _summarize_terms(evidence: Evidence) -> Check:
    latest = {evidence.span(test.backward): test for test in experiments_of(evidence).terms}
    if not latest:
        return Check(TERMS, "not applicable", "no loss is a sum of several terms")
    lines = [line for test in latest.values() for line in _lines_of_terms(evidence, test)]
    return Check(TERMS, "passed", "\n".join(lines), is_listing=True)


def _lines_of_terms(evidence: Evidence, test: TermTest) -> list[str]:
    def norms(parameters: set[ParameterId]) -> str:
        return ", ".join(f"`{term.name}` {_norm(term, parameters)}" for term in test.terms)

    reached = {index for term in test.terms for index in term.norms}
    lines = [f"gradient norms at {evidence.place(test.backward)}, iteration {test.iteration}: {norms(reached)}"]
    if test.untested_terms:
        lines[0] += f"; {counted(test.untested_terms, 'further term')} not measured"
    modules = _by_module(evidence, reached)
    if len(modules) > 1:
        lines += [f"in `{module}`: {norms(parameters)}" for module, parameters in modules.items()][:MOST_MODULES]
    if len(modules) > MOST_MODULES:
        lines.append(f"and {counted(len(modules) - MOST_MODULES, 'more module')}")
    for first, second, cosine in sorted(test.cosines, key=lambda pair: pair[2]):
        lines.append(f"cosine of `{test.terms[first].name}` and `{test.terms[second].name}`: {cosine:.2f}")
    return lines


def _norm(term: TermGradient, parameters: set[ParameterId]) -> str:
    norms = [norm for index, norm in term.norms.items() if index in parameters]
    return f"{math.hypot(*norms):.3g}" if norms else "none"


def _by_module(evidence: Evidence, parameters: set[ParameterId]) -> dict[str, set[ParameterId]]:
    """Parameters by their model, or by its children where there is only one model."""
    models = {evidence.record.parameters[index].model for index in parameters}
    groups: dict[str, set[ParameterId]] = {}
    for index in sorted(parameters):
        name, model = evidence.parameter_name(index), evidence.record.parameters[index].model
        depth = model.count(".") + (2 if len(models) == 1 else 1)
        groups.setdefault(".".join(name.split(".")[:depth]) if model else name, set()).add(index)
    return groups


def _summarize_stop_gradients(evidence: Evidence) -> Check:
    summaries = evidence.record.calls
    paths = cuts.observed(evidence, sorted({cut for summary in summaries for cut in summary.cuts}))
    paths += [path for summary in summaries for path in cuts.inferred(evidence, summary.first.stack)]
    places: dict[tuple[str, str], set[ParameterId]] = {}
    for path in paths:
        trained = set(filter(evidence.is_trained, path.sources))
        if trained and not cuts.is_reentrant(evidence, path) and not _is_inside_function(evidence, path):
            account = cuts.account_of(evidence, path)
            place = evidence.place(account.cause.span if account.cause else None)
            places.setdefault((place, account.what), set()).update(trained)
    lines = [
        f"{place}: {what} cuts off {listed(evidence.owners(behind), 4)}" for (place, what), behind in places.items()
    ]
    if any(gap.kind in _HIDES_CUTS for gap in evidence.record.gaps):
        lines.append("the list may be incomplete, since not every cut could be followed")
        return Check(STOP_GRADIENTS, "inconclusive", "\n".join(lines))
    return Check(STOP_GRADIENTS, "passed", "\n".join(lines) or "none between a loss and trained weights", True)


def _is_inside_function(evidence: Evidence, path: cuts.CutPath) -> bool:
    """The forward of a custom Function runs with grad mode off, and its backward bridges that."""
    return "function" in evidence.stack(path.cut.stack).within


_ROWS: tuple[tuple[str, ExperimentName | None, Callable[[Evidence], Check]], ...] = (
    (wrong_backward.TOPIC, "functions", lambda evidence: wrong_backward.summarize(evidence, 1)),
    (wrong_backward.SECOND_TOPIC, "functions", lambda evidence: wrong_backward.summarize(evidence, 2)),
    (future_leak.TOPIC, "causality", future_leak.summarize),
    (batch_mixing.TOPIC, "samples", batch_mixing.summarize),
    (TERMS, "terms", _summarize_terms),
    (STOP_GRADIENTS, None, _summarize_stop_gradients),
)
NAMES = tuple(name for name, _, _ in _ROWS)


def check_of(name: str, evidence: Evidence) -> Check:
    """One row, for one process. An experiment that was cut short anywhere has not passed."""
    _, experiment, summarize = _ROWS[NAMES.index(name)]
    if not evidence.record.calls:
        return Check(name, "inconclusive", "the program made no backward call")
    check = summarize(evidence)
    reasons = _obstacles(evidence, experiment)
    if check.status == "failed" or not reasons:
        return check
    if check.status != "not applicable":
        reasons.append(f"where it could run: {check.detail}")
    return Check(name, "inconclusive", "\n".join(reasons))


def _obstacles(evidence: Evidence, experiment: ExperimentName | None) -> list[str]:
    """A loss whose terms could be measured at another time has none."""
    experiments = experiments_of(evidence)
    measured = {test.backward for test in experiments.terms}
    standing = [found for found in experiments.obstacles if found.backward not in measured]
    return list(dict.fromkeys(found.reason for found in standing if found.experiment == experiment))


def gravest(checks: Sequence[Check]) -> Check:
    """Of one row in several processes, the one that speaks for all."""
    return min(checks, key=lambda check: CHECK_STATUSES.index(check.status))
