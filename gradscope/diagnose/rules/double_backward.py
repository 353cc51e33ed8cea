"""Two backward calls of one iteration run over the same nodes."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.diagnose import graphs
from gradscope.diagnose.carriers import runs_in_loop_of
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, named
from gradscope.findings import Finding, GraphExcerpt, Highlight, Site
from gradscope.quantities import counted
from gradscope.record.facts import CallSummary, Failure
from gradscope.record.graph import Backward, Graph, ParameterId
from gradscope.record.places import StackId
from gradscope.record.training import Event
from gradscope.remedies import Remedy
from gradscope.remedies.backward import AddLosses, CreateGraph, DetachShared, RetainFirst


@dataclass(frozen=True)
class _Sharing:
    """Two backward calls, and the part of the second one's graph that the first has freed."""

    first: Backward
    second: Backward
    graph: Graph  # of the second
    consumer: int | None  # the second loss's own node that takes the shared value
    made: StackId  # where that value was made
    name: str
    behind: set[ParameterId]  # what it was computed from
    between: list[Event]  # what was done with the first call's gradients


@dataclass(frozen=True)
class _Advice:
    remedy: Remedy | str
    note: str = ""
    cause: Site | None = None  # where it is not the first call


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    graph, second = evidence.graph(failure.backward), failure.backward
    if graph is None or second is None or failure.node is None or not failure.freed:
        return None
    failing = graph.nodes[failure.node]
    first = next((call for call in evidence.record.calls if call.first.stack == failing.freed_by), None)
    if first is None or _is_reused_by_closure(evidence, failing.stack, failure.stack):
        return None
    shared = {index for index, node in enumerate(graph.nodes) if node.freed_by == failing.freed_by}
    consumer, last = graphs.entry_towards(graph, graphs.border(graph, shared), failure.node)
    made, between = graph.nodes[last].stack, _events_after(evidence, first)
    if failing.freed_age and not _is_inner_loop(evidence, made, failure, between):
        return None

    binding = evidence.binding(made, len(evidence.stack(first.first.stack).frames) - 1)
    name = binding.target if binding else _crossing_name(evidence, made)
    behind = graphs.parameters_in(graph, graphs.upstream(graph, [last]))
    advice = _advise(evidence, _Sharing(first.first, second, graph, consumer, made, name, behind, between))

    what = named(name, "the shared part")
    first_span, second_span = evidence.apart(first.first.stack, failure.stack)
    label = f"{what} is made here; both calls run through {counted(len(shared), 'node')}"
    origin = evidence.site(made, label, "made", None, binding.span if binding else None)
    freed = evidence.site(first.first.stack, f"this call frees the graph of {what}", "freed", None, first_span)
    needed = evidence.site(failure.stack, "this call needs it again", "needed", None, second_span)
    cause = advice.cause or freed
    highlights = Highlight(last, "shared", name), Highlight(failure.node, "failing", "needed again")
    boxes = dict.fromkeys(shared, f"freed at {evidence.place(first_span)}")
    return Finding(
        "double-backward",
        "error",
        f"two backward calls share the graph of {named(name, 'one forward pass')}, and the first one frees it",
        cause,
        tuple(site for site in some(origin, freed, needed) if site is not cause),
        gather(name, evidence.flow(made).names()[:3], evidence.source.names_in(cause.span if cause else None)),
        advice.remedy,
        (advice.note,) if advice.note else (),
        parameters=tuple(sorted(behind)) if isinstance(advice.remedy, DetachShared) else (),
        excerpt=GraphExcerpt(graph, failure.iteration, boxes, highlights),
    )


def _advise(evidence: Evidence, sharing: _Sharing) -> _Advice:
    first, second, name = sharing.first, sharing.second, sharing.name
    cuts = (evidence.record.cuts[cut] for node in sharing.graph.nodes for cut in node.cuts)
    if first.stack != second.stack and any(cut.kind == "gradient" and cut.stack == first.stack for cut in cuts):
        note = "retain_graph=True alone would stop the error, and leave that part of the loss with no gradient"
        return _Advice(CreateGraph(name), note)
    if stepped := {
        event.optimizer for event in sharing.between if event.kind == "step" and event.optimizer is not None
    }:
        return _advise_across_step(evidence, sharing, stepped)
    same_line = evidence.span(first.stack) == evidence.span(second.stack)
    in_one_helper = same_line and first.stack != second.stack
    has_own_loss = first.kind == second.kind == "backward" and sharing.consumer is not None
    if has_own_loss and not sharing.between and not in_one_helper:
        note = "retain_graph=True on every call but the last also works, and runs the shared part once for each"
        return _Advice(AddLosses(name), note)
    return _Advice(RetainFirst(name, same_line))


def _advise_across_step(evidence: Evidence, sharing: _Sharing, stepped: set[int]) -> _Advice:
    """Detach only where the script shows that one of the losses is not meant for the shared weights."""
    graph, parameters = sharing.graph, evidence.record.parameters
    in_graph = graphs.parameters_in(graph, range(len(graph.nodes)))
    moved = {index for index in in_graph if stepped & set(parameters[index].optimizers)}
    if not moved & sharing.behind:
        is_trained = any(map(evidence.is_trained, sharing.behind))
        if moved or not is_trained or _is_discarded(evidence, sharing):
            return _detach(evidence, sharing, _entry_in(evidence, sharing.first, sharing.made))
        note = f"detaching would keep the first loss from training {listed(evidence.owners(sharing.behind))}"
        return _Advice(RetainFirst(sharing.name), note)

    own = set(filter(evidence.is_trained, in_graph - sharing.behind - moved))
    later = {optimizer for index in own for optimizer in parameters[index].optimizers}
    trains_shared = any(later & set(parameters[index].optimizers) for index in sharing.behind)
    if own and not trains_shared and sharing.consumer is not None:
        return _detach(evidence, sharing, graph.nodes[sharing.consumer].stack)
    advice = (
        f"run the forward pass again after {evidence.optimizer_name(min(stepped))}.step(), which changes its weights,"
        " and compute the second loss from that"
    )
    return _Advice(advice, "retain_graph=True would only turn this into an in-place error")


def _is_discarded(evidence: Evidence, sharing: _Sharing) -> bool:
    """Whether the first call's gradients for the shared weights are cleared before any step uses them."""
    start = Event("backward", sharing.first.stack)
    for parameter in sharing.behind:
        for history in evidence.histories[parameter]:
            if start in history.events:
                kinds = {event.kind for event in history.events[history.events.index(start) :]}
                if "clear" in kinds and "step" not in kinds:
                    return True
    return False


def _detach(evidence: Evidence, sharing: _Sharing, entry: StackId | None) -> _Advice:
    frames, span, name = evidence.stack(entry).frames, None, sharing.name
    if frames:
        span = frames[_depth_outside_models(evidence, entry)]
        # The function that made the value may have another name for it than the one that uses it.
        spellings = (name, *evidence.flow(sharing.made).names())
        name = next((known for known in spellings if evidence.source.mentions(span, known)), name)
        span = evidence.source.narrow(span, name)
    label = f"{named(name, 'the shared part')} enters this loss with its graph"
    return _Advice(
        DetachShared(name, listed(evidence.owners(sharing.behind))),
        "retain_graph=True would let this loss's gradients reach the wrong weights",
        evidence.site(entry, label, "entered", None, span),
    )


def _is_reused_by_closure(evidence: Evidence, made: StackId, call: StackId) -> bool:
    """Whether an optimizer's closure uses a value from outside it. Each run of the closure is an iteration."""
    return "optimizer" in evidence.stack(call).within and "optimizer" not in evidence.stack(made).within


def _crossing_name(evidence: Evidence, made: StackId) -> str:
    crossing = next((crossing for crossing in evidence.record.crossings if crossing.made == made), None)
    return evidence.spoken_name(crossing.names, crossing.entered)[0] if crossing else ""


def _events_after(evidence: Evidence, call: CallSummary) -> list[Event]:
    """What was done with a call's gradients before any other call added to them."""
    record, start = evidence.record, Event("backward", call.first.stack)
    is_repeated = any(summary.count > 1 for summary in record.calls)
    if is_repeated and len(record.timeline) > 1 and record.timeline[-1][1] == start:
        return []  # the histories show earlier passes; in this one nothing came between
    found: list[Event] = []
    for history in record.histories:
        if start in history.events:
            for event in history.events[history.events.index(start) + 1 :]:
                if event.kind == "backward":
                    break
                found.append(event)
    return found


def _is_inner_loop(evidence: Evidence, made: StackId, failure: Failure, between: list[Event]) -> bool:
    """Whether the calls come from a loop over heads or losses. Its passes count as iterations, yet are one step."""
    if runs_in_loop_of(evidence, made, failure.stack) or any(event.kind in ("step", "update") for event in between):
        return False
    if any(parameter.updated is not None for parameter in evidence.record.parameters):
        return False
    outer = evidence.loops(failure.stack)
    shares_a_loop = any(loop in outer for loop in evidence.loops(made))
    return bool(outer) and (shares_a_loop or not evidence.record.optimizers)


def _entry_in(evidence: Evidence, call: Backward, made: StackId) -> StackId | None:
    """Where the value made at a stack enters the loss of a call."""
    graph = evidence.graph(call)
    if graph is None:
        return None
    inside = graphs.upstream(graph, [index for index, node in enumerate(graph.nodes) if node.stack == made])
    edges = graphs.border(graph, inside)
    return next((graph.nodes[user].stack for user, used in edges if graph.nodes[used].stack == made), None)


def _depth_outside_models(evidence: Evidence, entry: StackId | None) -> int:
    """The innermost frame of the entry that is not inside a model, whose code other callers share."""
    depths = range(len(evidence.stack(entry).frames))
    return max((depth for depth in depths if not evidence.is_in_module_call(entry, depth)), default=0)
