"""Checkpointed code is recomputed differently, or a reentrant checkpoint hides its parameters."""

from __future__ import annotations

from collections.abc import Iterator

from gradscope.diagnose import cuts, terms
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import first_sentence, listed, shape_text, verb
from gradscope.diagnose.starvation import cuts_before, without_gradient
from gradscope.findings import Annotation, Finding, Highlight, Severity, Site
from gradscope.record.facts import Failure, Segment
from gradscope.record.graph import Backward, ParameterId
from gradscope.remedies import Remedy
from gradscope.remedies.backward import BindLoopVariable, NonReentrant

_NOT_REENTRANT = NonReentrant("")


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    segments = evidence.record.segments
    if failure.backward is None:
        return None
    if failure.error == "CheckpointError" and segments:
        return _recomputed_differently(evidence, failure)
    reentrant = [segment for segment in segments if segment.reentrant]
    if not reentrant:
        return None
    if "ready only once" in failure.message:
        segment = max(reentrant, key=lambda one: max(one.forward.parameters.values(), default=0))
        owners = evidence.owners(segment.forward.parameters)
        title = f"DistributedDataParallel is given the gradient of {listed(owners)} twice"
        label = "each reentrant segment runs a backward of its own, and more than one uses these parameters"
        return _finding(evidence, segment, "error", title, label, owners, failure.backward)
    if "use_reentrant" in failure.message:
        title = "a reentrant checkpoint works only with a plain .backward(), not with autograd.grad or inputs="
        return _finding(evidence, reentrant[0], "error", title, "checkpointed here", [], failure.backward)
    roots = (one for one in failure.operands if not one.requires_grad)
    cut = cuts.likeliest(evidence, [cut for root in roots for cut in cuts.observed(evidence, root.cuts)])
    if cut is not None and cuts.is_reentrant(evidence, cut):
        return _cut_off(evidence, cut, failure.backward, cut.sources, "error")
    return None


def find(evidence: Evidence) -> Iterator[Finding]:
    for segment in evidence.record.segments:
        forward, again = segment.forward.parameters, segment.recomputed.parameters
        skipped = set(forward) - set(again)
        extra = {one for one, uses in again.items() if uses > forward.get(one, 0)}
        if skipped and extra:
            owners = evidence.owners(extra)
            title = (
                f"the checkpoint runs with {listed(evidence.owners(skipped))}, and is recomputed with {listed(owners)}"
            )
            label = "this function is called again during backward, and by then it sees other variables"
            advice = BindLoopVariable("")
            call = next(iter(evidence.kept_calls), None)
            yield _finding(
                evidence, segment, "error", title, label, evidence.owners(skipped), call, advice, set(forward)
            )
    found = list(cuts_before(evidence, without_gradient(evidence)))
    found += (
        [(cut, call, cut.sources) for cut, call, _ in terms.dead_terms(evidence)] if evidence.record.segments else []
    )
    for cut, call, parameters in found:
        if cuts.is_reentrant(evidence, cut) and (finding := _cut_off(evidence, cut, call, parameters, "warning")):
            yield finding


def _cut_off(
    evidence: Evidence, cut: CutPath, call: Backward, parameters: set[ParameterId], severity: Severity
) -> Finding | None:
    frames = evidence.stack(cut.mark.stack).frames
    around = (one for one in evidence.record.segments if one.reentrant)
    segment = next(
        (one for one in around if frames[: len(evidence.stack(one.call).frames)] == evidence.stack(one.call).frames),
        None,
    )
    if segment is None:
        return None
    owners = evidence.owners(parameters)
    title = (
        f"{listed(owners)} {verb(owners, 'gets', 'get')} no gradient: a reentrant checkpoint hides it from the graph"
    )
    label = "no tensor argument requires grad, so the result has no history"
    return _finding(evidence, segment, severity, title, label, owners, call, parameters=parameters)


def _finding(
    evidence: Evidence,
    segment: Segment,
    severity: Severity,
    title: str,
    label: str,
    owners: list[str],
    call: Backward | None,
    advice: Remedy = _NOT_REENTRANT,
    parameters: set[ParameterId] | None = None,
) -> Finding:
    return Finding(
        "checkpoint",
        severity,
        title,
        evidence.site(segment.call, label, "used"),
        names=gather(owners[:3], evidence.names_at(segment.call)),
        remedy=advice,
        parameters=tuple(sorted(parameters or ())),
        excerpt=evidence.excerpt(
            call,
            Annotation(
                "cut", "checkpoint", evidence.span(segment.call), _entry(evidence, segment, call), ", ".join(owners[:3])
            ),
        ),
    )


def _entry(evidence: Evidence, segment: Segment, call: Backward | None) -> int | None:
    """The first node that was made under the checkpoint call, or that took its result as a constant."""
    graph, frames = evidence.graph(call), evidence.stack(segment.call).frames
    found = [
        (node.order, index)
        for index, node in enumerate(graph.nodes if graph else ())
        for stack in (node.stack, *(evidence.record.cuts[mark].stack for mark in node.cuts))
        if node.order and evidence.stack(stack).frames[: len(frames)] == frames
    ]
    return min(found)[1] if found else None


def _recomputed_differently(evidence: Evidence, failure: Failure) -> Finding:
    graph = evidence.graph(failure.backward)
    frames = evidence.stack(graph.nodes[failure.node].stack).frames if graph and failure.node is not None else ()
    segments = [one for one in evidence.record.segments if one.recomputed.operations] or evidence.record.segments
    around = (
        one for one in segments if frames[: len(evidence.stack(one.call).frames)] == evidence.stack(one.call).frames
    )
    segment = next(around, segments[-1])
    stack, label = _first_difference(segment)
    differs: Site | None = evidence.site(stack, label, "used")
    called = evidence.site(segment.call, "checkpointed here, and run again during backward", "used")
    module = evidence.stack(stack).module
    return Finding(
        "checkpoint",
        "error",
        "checkpointed code does something else when it is recomputed",
        differs or called,
        some(called if differs else None, evidence.site(failure.stack, "recomputed during this call", "needed")),
        gather(evidence.names_at(stack)[:4], module, evidence.names_at(segment.call)),
        "make it a pure function of its arguments: decide branches,"
        " sizes and Python or NumPy random draws outside it, and change no state that it reads before backward",
        (f"torch says: {first_sentence(failure.message.removeprefix('torch.utils.checkpoint: '))}",),
        excerpt=None
        if failure.node is None
        else evidence.excerpt(failure.backward, Highlight(failure.node, "failing", "recomputed differently")),
    )


def _first_difference(segment: Segment) -> tuple[int | None, str]:
    forward, again = segment.forward.operations, segment.recomputed.operations
    for stack, shapes in again.items():
        if stack not in forward:
            return stack, "this runs in the recomputation, and did not in the forward pass"
        if new := [shape for shape in shapes if shape not in forward[stack]]:
            return (
                stack,
                f"this gave {shape_text(forward[stack][0])} in the forward pass,"
                f" and {shape_text(new[0])} when recomputed",
            )
    skipped = next((stack for stack in forward if stack not in again), None)
    return skipped, "this ran in the forward pass, and not in the recomputation"
