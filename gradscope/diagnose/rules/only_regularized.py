"""A cut leaves weights to a regularizer, whose gradient makes them look as if they learned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradscope.diagnose import cuts
from gradscope.diagnose.blame import CutInLoss, describe_cut
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence, gather
from gradscope.diagnose.excuses import KEPT_FIXED
from gradscope.diagnose.layers import is_penalty
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.priors import is_prior_term
from gradscope.diagnose.reach import fates_after, loss_terms, meant_to_train
from gradscope.diagnose.rules.graph_cut import EVALUATING, REENTRANT, TOPIC, has_backward_calls
from gradscope.diagnose.starvation import cuts_before
from gradscope.diagnose.suspicions import Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding
from gradscope.record.graph import ParameterId


def _detect_only_regularized(evidence: Evidence) -> Iterator[Suspicion[CutInLoss]]:
    """Weights whose only gradient comes from a regularizer, while their output enters the loss through a cut."""
    if not evidence.record.cuts or evidence.record.has_gap("compiled-region"):
        return

    def cuts_an_output(path: CutPath) -> bool:
        if cuts.is_comparison(path.cut) and evidence.stack(path.cut.stack).library:
            return False
        return path.cut.from_history or path.cut.kind == "grad-mode"

    for path, call, parameters in cuts_before(evidence, _only_regularized(evidence), cuts_an_output):
        if parameters & meant_to_train(evidence, call):
            excuses = excuses_that_hold(
                (REENTRANT, cuts.is_reentrant(evidence, path)), (EVALUATING, path.cut.evaluating)
            )
            span = evidence.span(path.cut.stack)
            yield Suspicion(CutInLoss(path, call), span, parameters, path.cut.count, 0, call.iteration, excuses)


def _only_regularized(evidence: Evidence) -> set[ParameterId]:
    regularized: set[ParameterId] = set()
    fitted: set[ParameterId] = set()
    for reach in loss_terms(evidence):
        if is_penalty(reach.graph, reach.nodes) or is_prior_term(evidence, reach):
            regularized |= reach.trains
        else:
            fitted.update(reach.fates)
    for summary in evidence.record.calls:
        if summary.first.graph is None:
            fitted.update(fates_after(evidence, summary.first))
    return {index for index in regularized - fitted if evidence.record.parameters[index].declared}


def _describe_only_regularized(evidence: Evidence, verdict: Verdict[CutInLoss]) -> Finding:
    owners = evidence.owners(verdict.parameters)
    terms = [reach.name for reach in loss_terms(evidence) if reach.trains & verdict.parameters]
    harm = f"{listed(owners)} {verb(owners, 'learns', 'learn')} only from the regularizer {listed(terms)}"
    finding = describe_cut(evidence, verdict.details, harm, verdict.severity)
    return replace(finding, names=gather(finding.names[:5], owners[:3], finding.names))


RULES = (
    Rule(
        "graph-cut",
        "only-regularized",
        "parameters that only a regularizer trains, because of a cut",
        TOPIC,
        _detect_only_regularized,
        _describe_only_regularized,
        excuses=KEPT_FIXED,
        rests_on_absence=True,
        blinded_by=("backward-calls", "graph-nodes"),
        applies=has_backward_calls,
    ),
)
