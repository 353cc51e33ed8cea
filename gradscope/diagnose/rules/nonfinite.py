"""The loss or a gradient is NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.nan_origins import Origin, OriginSearch
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.spikes import Spike, batch_line, spike_before
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Highlight, Inference
from gradscope.record.facts import Failure, Nonfinite
from gradscope.record.graph import Graph
from gradscope.remedies import Remedy
from gradscope.torch_errors import FailureKind, classify

SKIPS_THAT_NO_SCALE_EXPLAINS = 20
MOST_HIGHLIGHTS = 5000
_LOSS_SCALING = Excuse("dismissed", "a GradScaler finds its scale by overflowing, and skips those steps")
_SPOILED_EARLIER = Excuse("dismissed", "it follows from a NaN in an iteration that --sample did not observe")
_FROM_A_PEER = Excuse("dismissed", "another rank first produced it, and the all-reduce brought it here")
_SKIPPED = Excuse("note", "no update applied it, and training went on with finite values")
_NOT_USED = Excuse("note", "it happened once, and backward was not called on it")


@dataclass(frozen=True)
class _Traced:
    fact: Nonfinite
    graph: Graph
    origin: Origin


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    """The finding for the error of the script's own anomaly mode."""
    graph = evidence.graph(failure.backward)
    if graph is None or failure.backward is None or failure.node is None:
        return None
    if classify(failure) is not FailureKind.NAN_IN_BACKWARD:
        return None
    fact = Nonfinite(failure.backward, "backward", failure.values, failure.node)
    return _finding(evidence, _Traced(fact, graph, OriginSearch(evidence, fact, graph).find()))


def _detect(evidence: Evidence) -> Iterator[Suspicion[_Traced]]:
    """The first NaN that was backpropagated, or else the first of all. Later ones follow from it."""
    for fact in sorted(evidence.record.nonfinite, key=lambda fact: not fact.backpropagated):
        graph = evidence.graph(fact.backward)
        if graph is None:
            continue
        origin = OriginSearch(evidence, fact, graph).find()
        excuses = _excuses(evidence, fact)
        if not _shows_origin(fact) and _began_in_a_peer(evidence, fact):
            excuses.append(_FROM_A_PEER)
        yield Suspicion(
            _Traced(fact, graph, origin),
            origin.span or evidence.span(origin.stack) or evidence.span(fact.backward.stack),
            fact.parameters,
            seen=1 if fact.applied else fact.count,
            iteration=fact.backward.iteration,
            excuses=excuses,
            proven=fact.applied,
        )
        if _LOSS_SCALING not in excuses:
            return


def _shows_origin(fact: Nonfinite) -> bool:
    """Whether this process's own loss or one of its own nodes was not finite, and not only its final gradients."""
    return fact.phase == "forward" or fact.node is not None


def _began_in_a_peer(evidence: Evidence, fact: Nonfinite) -> bool:
    if evidence.record.process.rank is None:
        return False
    others = (other for peer in evidence.peers for other in peer.record.nonfinite if other.backpropagated)
    return any(_shows_origin(other) and other.backward.iteration == fact.backward.iteration for other in others)


def _excuses(evidence: Evidence, fact: Nonfinite) -> list[Excuse]:
    unobserved = evidence.record.unobserved_nonfinite
    if fact.weights and unobserved is not None and unobserved.iteration < fact.backward.iteration:
        return [_SPOILED_EARLIER]
    if fact.applied:
        return []
    record = evidence.record
    went_on = any(optimizer.steps for optimizer in record.optimizers) and fact.backward.iteration < record.iterations
    recovered = went_on and fact.streak < record.iterations - 1
    ended_well = record.process.exit_status in (0, None)
    return excuses_that_hold(
        (_LOSS_SCALING, fact.scaled and fact.phase == "backward" and fact.streak < SKIPS_THAT_NO_SCALE_EXPLAINS),
        (_SKIPPED, recovered and (fact.parameters or not fact.backpropagated)),
        (_NOT_USED, not fact.backpropagated and ended_well and fact.count < 2),
    )


def _describe(evidence: Evidence, verdict: Verdict[_Traced]) -> Finding:
    return _finding(evidence, verdict.details)


def _finding(evidence: Evidence, traced: _Traced) -> Finding:
    fact, origin, iteration = traced.fact, traced.origin, traced.fact.backward.iteration
    title = f"{origin.title} in iteration {iteration}"
    produced = evidence.site(origin.stack, origin.label, "made", iteration, origin.span)
    what = "the loss is" if fact.phase == "forward" else "the loss is finite, and the gradients are"
    seen = evidence.site(fact.backward.stack, f"{what} NaN or inf here", "backward")
    cause, notes = produced or seen, list(origin.notes)
    remedy: Remedy | str = origin.remedy

    spike = spike_before(evidence, fact)
    if spike is not None and origin.is_overflow:
        title = f"training diverges from iteration {spike.iteration}, and reaches NaN or inf in iteration {iteration}"
        remedy, notes = _advise_for_spike(spike), [_rise(spike)]
        if spike.sudden and (line := batch_line(evidence, fact.backward, traced.graph)):
            label = f"the batch of iteration {spike.iteration} comes from here"
            cause = evidence.site(fact.backward.stack, label, "entered", spike.iteration, line)
            notes.append(Inference("that the batch is the cause is inferred from how suddenly it rose"))
    elif spike is not None:
        notes.append(f"{_rise(spike)}, which may be the cause")
    names = gather(
        origin.names, evidence.source.names_in(cause.span if cause else None), evidence.flow(origin.stack).names()
    )
    return Finding(
        "nonfinite",
        "error",
        title,
        cause,
        tuple(site for site in some(produced, seen) if site is not cause),
        names,
        remedy,
        (*notes, *_consequences(evidence, traced)),
        parameters=fact.parameters,
        excerpt=evidence.excerpt(fact.backward, *_highlights(traced)),
    )


def _rise(spike: Spike) -> str:
    change = f"from {spike.before:.3g} to {spike.after:.3g}"
    if spike.sudden:
        return f"{spike.quantity} jumped {change} in iteration {spike.iteration}"
    return f"{spike.quantity} grew {change}, beginning in iteration {spike.iteration}"


def _advise_for_spike(spike: Spike) -> str:
    if spike.sudden:
        return (
            f"check the batch of iteration {spike.iteration} for extreme values, and remove or rescale them; if it is"
            " ordinary, lower the learning rate. torch.nn.utils.clip_grad_norm_ limits the harm of either"
        )
    return (
        "lower the learning rate, tenfold at first, and check that the inputs and targets are normalised;"
        " torch.nn.utils.clip_grad_norm_ also limits each step"
    )


def _consequences(evidence: Evidence, traced: _Traced) -> Iterator[str]:
    if module := evidence.stack(traced.origin.stack).module:
        yield f"the first NaN or inf appears in `{module}`"
    if traced.origin.masked:
        yield (
            "the loss is finite because the value is dropped later, but backward multiplies zero by it:"
            " make the input safe, not the result"
        )
    if parameters := traced.fact.parameters:
        fate = "but no update was seen to apply it"
        if traced.fact.applied:
            fate = "and an update has put it into the weights"
        yield f"it reached the gradients of {listed(evidence.owners(parameters))}, {fate}"


def _highlights(traced: _Traced) -> list[Highlight]:
    node = traced.origin.node
    if node is None:
        return []
    onward = graphs.upstream if traced.fact.phase == "backward" else graphs.downstream
    spread = sorted(onward(traced.graph, [node]) - {node})[:MOST_HIGHLIGHTS]
    return [Highlight(node, "nonfinite", traced.origin.label), *(Highlight(index, "spread") for index in spread)]


RULES = (
    Rule(
        "nonfinite",
        "nonfinite",
        "a loss or a gradient that is NaN or infinite",
        "NaN and inf",
        _detect,
        _describe,
        unit="backward call",
    ),
)
