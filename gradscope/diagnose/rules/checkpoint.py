"""Checkpointed code is recomputed differently, or a reentrant checkpoint hides its parameters."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradscope.diagnose import cuts, terms
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import first_sentence, listed, shape_text, verb
from gradscope.diagnose.starvation import cuts_before, without_gradient
from gradscope.diagnose.suspicions import Rule, Suspicion, Verdict
from gradscope.findings import Annotation, Finding, Highlight, Site
from gradscope.record.facts import Failure, Segment
from gradscope.record.graph import Backward, ParameterId
from gradscope.record.places import StackId
from gradscope.remedies.backward import BindLoopVariable, NonReentrant
from gradscope.torch_errors import FailureKind, classify


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    segments, kind = evidence.record.segments, classify(failure)
    if failure.backward is None or not segments:
        return None
    if kind is FailureKind.RECOMPUTED_DIFFERENTLY:
        return _recomputed_differently(evidence, failure)
    reentrant = [segment for segment in segments if segment.reentrant]
    if not reentrant:
        return None
    if kind is FailureKind.DDP_READY_TWICE:
        segment = max(reentrant, key=lambda segment: max(segment.forward.parameters.values(), default=0))
        owners = evidence.owners(segment.forward.parameters)
        title = f"DistributedDataParallel is given the gradient of {listed(owners)} twice"
        label = "each reentrant segment runs a backward of its own, and more than one uses these parameters"
        return _finding(evidence, segment, title, label, owners, failure.backward)
    if kind is FailureKind.REENTRANT_WITH_INPUTS:
        title = "a reentrant checkpoint works only with a plain .backward(), not with autograd.grad or inputs="
        return _finding(evidence, reentrant[0], title, "checkpointed here", [], failure.backward)
    roots = (root for root in failure.operands if not root.requires_grad)
    path = cuts.likeliest(evidence, [path for root in roots for path in cuts.observed(evidence, root.cuts)])
    if path is not None and (hiding := _hiding_segment(evidence, path)):
        return _hidden_finding(evidence, _Hidden(hiding, failure.backward), path.sources)
    return None


@dataclass(frozen=True)
class _Swapped:
    segment: Segment
    skipped: set[ParameterId]  # used in the forward pass only
    extra: set[ParameterId]  # used more often in the recomputation


def _detect_swapped(evidence: Evidence) -> Iterator[Suspicion[_Swapped]]:
    """Checkpoints that are recomputed with other weights than they ran with."""
    for segment in evidence.record.segments:
        forward, again = segment.forward.parameters, segment.recomputed.parameters
        skipped = set(forward) - set(again)
        extra = {parameter for parameter, uses in again.items() if uses > forward.get(parameter, 0)}
        if skipped and extra:
            yield Suspicion(_Swapped(segment, skipped, extra), evidence.span(segment.call), set(forward), proven=True)


def _describe_swapped(evidence: Evidence, verdict: Verdict[_Swapped]) -> Finding:
    swapped = verdict.details
    skipped, extra = evidence.owners(swapped.skipped), evidence.owners(swapped.extra)
    title = f"the checkpoint runs with {listed(skipped)}, and is recomputed with {listed(extra)}"
    label = "this function is called again during backward, and by then it sees other variables"
    finding = _finding(evidence, swapped.segment, title, label, skipped, next(iter(evidence.kept_calls), None))
    return replace(finding, remedy=BindLoopVariable(""))


@dataclass(frozen=True)
class _Hidden:
    segment: Segment
    call: Backward


def _detect_hidden(evidence: Evidence) -> Iterator[Suspicion[_Hidden]]:
    """Weights under a reentrant checkpoint none of whose arguments requires grad."""
    found = list(cuts_before(evidence, without_gradient(evidence)))
    found += [(path, call, path.sources) for path, call, _ in terms.dead_terms(evidence)]
    seen: set[StackId] = set()
    for path, call, parameters in found:
        segment = _hiding_segment(evidence, path)
        if segment is not None and segment.call not in seen:
            seen.add(segment.call)
            yield Suspicion(_Hidden(segment, call), evidence.span(segment.call), parameters)


def _describe_hidden(evidence: Evidence, verdict: Verdict[_Hidden]) -> Finding:
    return _hidden_finding(evidence, verdict.details, set(verdict.parameters))


def _hiding_segment(evidence: Evidence, path: CutPath) -> Segment | None:
    """The reentrant checkpoint that turned grad mode off for a cut."""
    if not cuts.is_reentrant(evidence, path):
        return None
    reentrant = [segment for segment in evidence.record.segments if segment.reentrant]
    return _segment_around(evidence, reentrant, path.cut.stack)


def _segment_around(evidence: Evidence, segments: list[Segment], stack: StackId | None) -> Segment | None:
    frames = evidence.stack(stack).frames
    for segment in segments:
        call = evidence.stack(segment.call).frames
        if frames[: len(call)] == call:
            return segment
    return None


def _hidden_finding(evidence: Evidence, hidden: _Hidden, parameters: set[ParameterId]) -> Finding:
    owners = evidence.owners(parameters)
    title = (
        f"{listed(owners)} {verb(owners, 'gets', 'get')} no gradient:"
        f" a reentrant checkpoint hides {verb(owners, 'it', 'them')} from the graph"
    )
    label = "no tensor argument requires grad, so the result has no grad_fn"
    finding = _finding(evidence, hidden.segment, title, label, owners, hidden.call)
    return replace(finding, parameters=tuple(sorted(parameters)))


def _finding(
    evidence: Evidence, segment: Segment, title: str, label: str, owners: list[str], call: Backward | None
) -> Finding:
    entry = _entry(evidence, segment, call)
    annotation = Annotation("cut", "checkpoint", evidence.span(segment.call), entry, ", ".join(owners[:3]))
    return Finding(
        "checkpoint",
        "error",
        title,
        evidence.site(segment.call, label, "used"),
        names=gather(owners[:3], evidence.names_at(segment.call)),
        remedy=NonReentrant(""),
        excerpt=evidence.excerpt(call, annotation),
    )


def _entry(evidence: Evidence, segment: Segment, call: Backward | None) -> int | None:
    """The first node that was made under the checkpoint call, or that took its result as a constant."""
    graph = evidence.graph(call)
    if graph is None:
        return None
    found = []
    for index, node in enumerate(graph.nodes):
        stacks = (node.stack, *(evidence.record.cuts[cut].stack for cut in node.cuts))
        if node.order and any(_segment_around(evidence, [segment], stack) for stack in stacks):
            found.append((node.order, index))
    return min(found)[1] if found else None


def _recomputed_differently(evidence: Evidence, failure: Failure) -> Finding:
    graph = evidence.graph(failure.backward)
    failing, excerpt = None, None
    if graph and failure.node is not None:
        failing = graph.nodes[failure.node].stack
        excerpt = evidence.excerpt(failure.backward, Highlight(failure.node, "failing", "recomputed differently"))
    segments = evidence.record.segments
    segments = [segment for segment in segments if segment.recomputed.operations] or segments
    segment = _segment_around(evidence, segments, failing) or segments[-1]
    stack, label = _first_difference(segment)
    differs: Site | None = evidence.site(stack, label, "used")
    called = evidence.site(segment.call, "checkpointed here, and run again during backward", "used")
    module = evidence.stack(stack).module
    return Finding(
        "checkpoint",
        "error",
        "checkpointed code runs differently when it is recomputed",
        differs or called,
        some(called if differs else None, evidence.site(failure.stack, "recomputed during this call", "needed")),
        gather(evidence.names_at(stack)[:4], module, evidence.names_at(segment.call)),
        "make it a pure function of its arguments: decide branches,"
        " sizes and Python or NumPy random draws outside it, and change no state that it reads before backward",
        (f"torch says: {first_sentence(failure.message.removeprefix('torch.utils.checkpoint: '))}",),
        excerpt=excerpt,
    )


def _first_difference(segment: Segment) -> tuple[StackId | None, str]:
    """The first line that ran differently in the recomputation, and how."""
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


def _has_checkpoints(evidence: Evidence) -> bool:
    return bool(evidence.record.segments)


RULES = (
    Rule(
        "checkpoint",
        "recomputed-with-other-weights",
        "a checkpoint that is recomputed with other weights",
        "checkpoints",
        _detect_swapped,
        _describe_swapped,
        applies=_has_checkpoints,
    ),
    Rule(
        "checkpoint",
        "hidden-by-checkpoint",
        "weights that a reentrant checkpoint hides from the graph",
        "checkpoints",
        _detect_hidden,
        _describe_hidden,
        follows_from=("recomputed-with-other-weights",),
        applies=_has_checkpoints,
    ),
)
