"""Parameters or a term of the loss are cut off from the gradient, and nothing raises."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradscope.diagnose import cuts, terms
from gradscope.diagnose.blame import CutInLoss, describe_cut
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import GRADIENT_ELSEWHERE, KEPT_FIXED
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.starvation import cuts_before, lacking_gradient, without_gradient
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding
from gradscope.record.places import StackId

TOPIC = "graph cuts"

REENTRANT = Excuse("dismissed", "a reentrant checkpoint makes the cut, which the checkpoint rule reports")
EVALUATING = Excuse("note", "the module runs in eval mode, so it may be meant to stay fixed")
SAME_CUT = Excuse("dismissed", "the same cut leaves parameters without a gradient, and is reported for them")
_LIBRARY_COMPARISON = Excuse("dismissed", "a library makes the comparison for its own use, such as a bounds check")


def _detect_cut_parameters(evidence: Evidence) -> Iterator[Suspicion[CutInLoss]]:
    unfed = without_gradient(evidence)
    # Those that a hook or a moving average updates must not decide which cut is blamed for the others.
    for group in (unfed, lacking_gradient(evidence) - unfed):
        for path, call, parameters in cuts_before(evidence, group):
            yield Suspicion(
                CutInLoss(path, call),
                evidence.span(path.cut.stack),
                parameters,
                path.cut.count,
                iteration=call.iteration,
                excuses=excuses_that_hold(
                    (REENTRANT, cuts.is_reentrant(evidence, path)), (EVALUATING, path.cut.evaluating)
                ),
            )


def _describe_cut_parameters(evidence: Evidence, verdict: Verdict[CutInLoss]) -> Finding:
    owners = evidence.owners(verdict.parameters)
    harm = f"{listed(owners)} {verb(owners, 'gets', 'get')} no gradient"
    finding = describe_cut(evidence, verdict.details, harm, verdict.severity)
    note = f"if this is intended, freeze {listed(owners)} with requires_grad_(False)"
    return replace(finding, names=gather(finding.names[:5], owners[:3], finding.names), notes=(*finding.notes, note))


def _detect_dead_terms(evidence: Evidence) -> Iterator[Suspicion[CutInLoss]]:
    reported = {id(path.cut) for path, _, _ in cuts_before(evidence, without_gradient(evidence))}
    for path, call, node in terms.dead_terms(evidence):
        stack = evidence.stack(path.cut.stack)
        excuses = excuses_that_hold(
            (REENTRANT, cuts.is_reentrant(evidence, path)),
            (SAME_CUT, id(path.cut) in reported),
            (_LIBRARY_COMPARISON, cuts.is_comparison(path.cut) and stack.library),
        )
        graph = evidence.graph(call)
        assert graph is not None
        found = CutInLoss(path, call, node, terms.name_of_constant(evidence, path, graph.nodes[node].stack))
        yield Suspicion(found, stack.span, (), path.cut.count, 0, call.iteration, excuses)


def _describe_dead_term(evidence: Evidence, verdict: Verdict[CutInLoss]) -> Finding:
    harm = "a term of the loss is a constant and trains nothing"
    if verdict.details.term:
        harm = f"the term `{verdict.details.term}` is a constant and trains nothing"
    return describe_cut(evidence, verdict.details, harm, verdict.severity)


def _detect_all_frozen(evidence: Evidence) -> Iterator[Suspicion[StackId | None]]:
    """Backward runs, since some other tensor requires grad, and no optimizer ever has a gradient to apply."""
    record = evidence.record
    optimizers = [record.optimizers[index] for index in evidence.stepping_optimizers]
    held = evidence.parameters_where(lambda status: status.stepped)
    if not held or any(record.parameters[index].trainable for index in held):
        return
    if all(optimizer.empty_steps == optimizer.steps for optimizer in optimizers):
        frozen = next((cut.stack for cut in record.cuts if cut.kind == "frozen" and cut.sources & held), None)
        steps = min(optimizer.steps for optimizer in optimizers)
        yield Suspicion(frozen, evidence.span(frozen), held, steps, steps)


def _describe_all_frozen(evidence: Evidence, verdict: Verdict[StackId | None]) -> Finding:
    optimizer, owners = evidence.stepping_optimizers[0], evidence.owners(verdict.parameters)
    name = evidence.optimizer_name(optimizer)
    frozen = evidence.site(verdict.details, f"{listed(owners)} {verb(owners, 'is', 'are')} frozen here", "cut")
    stepped = evidence.site(
        evidence.record.optimizers[optimizer].stepped, "this step has no gradient to apply", "stepped"
    )
    return Finding(
        verdict.code,
        verdict.severity,
        f"everything in `{name}` is frozen, so nothing learns",
        frozen or stepped,
        some(frozen and stepped),
        gather(owners[:3], name, evidence.names_at(verdict.details)),
        "call requires_grad_(True) on the modules that should learn; `module.requires_grad = True` has no effect",
    )


def has_backward_calls(evidence: Evidence) -> bool:
    return bool(evidence.record.calls)


RULES = (
    Rule(
        "graph-cut",
        "cut-parameters",
        "parameters that reach the loss only through a cut",
        TOPIC,
        _detect_cut_parameters,
        _describe_cut_parameters,
        excuses=(*GRADIENT_ELSEWHERE, *KEPT_FIXED),
        rests_on_absence=True,
        blinded_by=("backward-calls",),
        follows_from=("checkpoint", "not-optimized", "shared-gradient"),
        applies=has_backward_calls,
    ),
    Rule(
        "graph-cut",
        "dead-term",
        "a term of the loss that is a constant",
        TOPIC,
        _detect_dead_terms,
        _describe_dead_term,
        rests_on_absence=True,
        applies=has_backward_calls,
    ),
    Rule(
        "graph-cut",
        "all-frozen",
        "an optimizer that holds only frozen parameters",
        TOPIC,
        _detect_all_frozen,
        _describe_all_frozen,
        unit="step",
        least_seen=2,
        rests_on_absence=True,
        follows_from=("not-optimized",),
        applies=has_backward_calls,
    ),
)
