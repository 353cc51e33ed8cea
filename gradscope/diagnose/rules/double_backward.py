"""Two backward calls of one iteration run over the same nodes."""

from __future__ import annotations

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, named
from gradscope.diagnose.rules.stale_graph import runs_in_loop_of
from gradscope.findings import Finding, GraphExcerpt, Highlight
from gradscope.quantities import counted
from gradscope.record.facts import CallSummary, Failure
from gradscope.record.places import StackId
from gradscope.record.training import Event
from gradscope.remedies import Remedy
from gradscope.remedies.backward import AddLosses, CreateGraph, DetachShared, RetainFirst


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    graph, second = evidence.graph(failure.backward), failure.backward
    if graph is None or second is None or failure.node is None or not failure.freed:
        return None
    failing = graph.nodes[failure.node]
    first = next((call for call in evidence.record.calls if call.first.stack == failing.freed_by), None)
    if first is None:
        return None
    again = failing.freed_by == failure.stack
    in_closure = ["optimizer" in evidence.stack(stack).within for stack in (failing.stack, failure.stack)]
    if in_closure == [False, True]:
        return None  # a closure that runs again is a later pass of the optimizer's own loop
    between = _events_after(evidence, first)
    shared = {index for index, node in enumerate(graph.nodes) if node.freed_by == failing.freed_by}
    on_the_way = graphs.downstream(graph, [failure.node])
    edges = [edge for edge in graphs.border(graph, shared) if edge[1] in on_the_way]
    consumer, last = edges[0] if edges else (None, next(root for root in graph.roots if root in on_the_way))
    made = graph.nodes[last].stack
    if failing.freed_age and not _is_inner_loop(evidence, made, failure, between):
        return None

    binding = evidence.binding(made, len(evidence.stack(first.first.stack).frames) - 1)
    name = binding.target if binding else ""
    what = named(name, "the shared part")
    first_span, second_span = evidence.apart(first.first.stack, failure.stack)
    freed = evidence.site(first.first.stack, f"this call frees the graph of {what}", "freed", None, first_span)
    needed = evidence.site(failure.stack, "this call needs it again", "needed", None, second_span)
    behind = graphs.parameters_in(graph, graphs.upstream(graph, [last]))
    stepped = {event.optimizer for event in between if event.kind == "step"}
    moved = {one for one in behind if stepped & set(evidence.record.parameters[one].optimizers)}
    own = {one for one in graphs.parameters_in(graph, range(len(graph.nodes))) - behind if evidence.is_trained(one)}
    own = {one for one in own if not stepped & set(evidence.record.parameters[one].optimizers)}
    cause, notes = freed, []

    marks = (evidence.record.cuts[mark] for node in graph.nodes for mark in node.cuts)
    if not again and any(mark.kind == "gradient" and mark.stack == first.first.stack for mark in marks):
        remedy: Remedy | str = CreateGraph(name)
        notes.append("retain_graph=True alone would stop the error, and leave that part of the loss with no gradient")
    elif stepped and (not moved or own):
        entry = (
            _entry_in(evidence, first, made) if not moved else None if consumer is None else graph.nodes[consumer].stack
        )
        crossings = [one for one in evidence.record.crossings if one.made == made]
        depth = _depth_of_call(evidence, entry, failure.stack if moved else first.first.stack)
        frames = evidence.stack(entry).frames
        span = evidence.source.narrow(frames[depth], name) if frames else None
        name = name or next((evidence.spoken_name(one.names, one.entered)[0] for one in crossings), "")
        cause = evidence.site(entry, f"{what} enters this loss with its history", "entered", None, span) or freed
        remedy = DetachShared(name, listed(evidence.owners(behind)))
        notes.append("retain_graph=True would stop the error, and let this loss's gradients reach the wrong weights")
    elif stepped:
        remedy = f"the weights moved between the two calls: compute {what} again, or add the losses and step once"
        notes.append("retain_graph=True would only turn this into an in-place error")
    elif first.first.kind == second.kind == "backward" and not between and consumer is not None:
        remedy = AddLosses(name)
        notes.append("retain_graph=True on the first call only also works, and runs the shared part twice")
    else:
        remedy = RetainFirst(name, same_line=again)

    made_site = evidence.site(
        made,
        f"{what} is made here; both calls run through {counted(len(shared), 'node')}",
        "made",
        None,
        binding.span if binding else None,
    )
    highlights = Highlight(last, "shared", name), Highlight(failure.node, "failing", "needed again")
    boxed = dict.fromkeys(shared, f"freed at {evidence.place(first_span)}")
    return Finding(
        "double-backward",
        "error",
        f"two backward calls share the graph of {named(name, 'one forward pass')}, and the first one frees it",
        cause,
        tuple(site for site in some(made_site, freed, needed) if site is not cause),
        gather(name, evidence.flow(made).names()[:3], evidence.source.names_in(cause.span if cause else None)),
        remedy,
        tuple(notes),
        parameters=tuple(sorted(behind)) if isinstance(remedy, DetachShared) else (),
        excerpt=GraphExcerpt(graph, failure.iteration, boxed, highlights),
    )


def _events_after(evidence: Evidence, call: CallSummary) -> list[Event]:
    """What was done with a call's gradients before any other call added to them."""
    found: list[Event] = []
    for history in evidence.record.histories:
        start = Event("backward", call.first.stack)
        if start in history.events:
            following = history.events[history.events.index(start) + 1 :]
            kinds = [event.kind for event in following]
            found += following[: kinds.index("backward")] if "backward" in kinds else following
    if any(summary is not call and summary.count > 1 for summary in evidence.record.calls) or call.count > 1:
        latest = [event for _, event in evidence.record.timeline]
        if len(latest) > 1 and latest[-1] == Event("backward", call.first.stack):
            return []
    return found


def _is_inner_loop(evidence: Evidence, made: StackId, failure: Failure, between: list[Event]) -> bool:
    """A loop over heads or losses counts as iterations, yet its calls are those of one training step."""
    if runs_in_loop_of(evidence, made, failure.stack) or any(event.kind in ("step", "update") for event in between):
        return False
    by_hand = any(one.updated is not None for one in evidence.record.parameters)
    outer = [loop for _, loop in evidence.source.loops(evidence.stack(failure.stack).frames)]
    shares_a_loop = any(loop in outer for _, loop in evidence.source.loops(evidence.stack(made).frames))
    return bool(outer) and not by_hand and (shares_a_loop or not evidence.record.optimizers)


def _entry_in(evidence: Evidence, call: CallSummary, made: StackId) -> StackId | None:
    graph = evidence.graph(call.first)
    if graph is None:
        return None
    inside = graphs.upstream(graph, [index for index, node in enumerate(graph.nodes) if node.stack == made])
    edges = [edge for edge in graphs.border(graph, inside) if graph.nodes[edge[1]].stack == made]
    return graph.nodes[edges[0][0]].stack if edges else None


def _depth_of_call(evidence: Evidence, entry: StackId | None, call: StackId) -> int:
    """The innermost frame of the entry that is not inside a model, which other callers share."""
    frames = evidence.stack(entry).frames
    shared = len(evidence.stack(call).frames) - 1
    inside = (depth for depth, span in enumerate(frames) if depth > 0 and span.function == "forward")
    return max(min(next(inside, len(frames)) - 1, max(shared, len(frames) - 1)), 0)
