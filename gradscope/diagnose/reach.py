"""What each term of each loss trains: the parameters that it reaches, and what becomes of their gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.uses import is_use
from gradscope.record.graph import Backward, CutId, Graph, ParameterId
from gradscope.record.places import StackId
from gradscope.record.training import Event
from gradscope.source.terms import Term, split_loss

Fate = Literal["applied", "used", "discarded"]
"""`applied` by an optimizer's step or an update by hand; `used` by the script in some other way; or neither."""


@dataclass(frozen=True)
class TermReach:
    """One term of the loss of one backward call."""

    term: Term
    call: Backward
    graph: Graph
    nodes: frozenset[int]  # all that it was computed from
    fates: dict[ParameterId, Fate]  # of the gradient of each leaf that the call gives one through this term
    cuts: dict[CutId, int]  # whose constants enter it, each with the first node at which one does

    @property
    def name(self) -> str:
        return self.term.name

    @property
    def trains(self) -> set[ParameterId]:
        return {parameter for parameter, fate in self.fates.items() if fate == "applied"}


_known: WeakKeyDictionary[Evidence, dict[bool, list[TermReach]]] = WeakKeyDictionary()


def loss_terms(evidence: Evidence, *, finest: bool = False) -> list[TermReach]:
    """The terms of every kept graph. A line whose graph changed during the run has some terms more than once."""
    known = _known.setdefault(evidence, {})
    if finest not in known:
        calls = distinct_graphs(evidence)
        known[finest] = [reach for call, graph in calls for reach in _terms_of(evidence, call, graph, finest)]
    return known[finest]


def terms_reaching(evidence: Evidence, parameters: set[ParameterId]) -> list[TermReach]:
    """The terms that give any of these parameters a gradient, each once."""
    found: dict[tuple[StackId, str], TermReach] = {}
    for reach in loss_terms(evidence):
        if not parameters.isdisjoint(reach.fates):
            found.setdefault((reach.call.stack, reach.name), reach)
    return list(found.values())


def fates_after(evidence: Evidence, call: Backward) -> dict[ParameterId, Fate]:
    """The best that ever became of each gradient that the backward calls of one line computed."""
    receivers = next(summary.parameters for summary in evidence.record.calls if summary.first.stack == call.stack)
    if call.kind == "grad":
        return dict.fromkeys(receivers, "used")
    fates: dict[ParameterId, Fate] = dict.fromkeys(receivers, "discarded")
    backward = Event("backward", call.stack)
    for history in evidence.record.histories:
        if backward not in history.events:
            continue
        later = history.events[history.events.index(backward) :]
        if any(event.kind in ("step", "update") for event in later):
            fates.update(dict.fromkeys(history.counts, "applied"))
        elif any(is_use(evidence, event) for event in later):
            fates.update({parameter: "used" for parameter in history.counts if fates.get(parameter) != "applied"})
    for parameter in receivers:
        if fates[parameter] == "discarded" and evidence.record.parameters[parameter].exposed:
            fates[parameter] = "used"
    return fates


def meant_to_train(evidence: Evidence, call: Backward) -> set[ParameterId]:
    """The parameters that a line's gradients are applied to. If there are none, those of the step that follows it."""
    applied = {parameter for parameter, fate in fates_after(evidence, call).items() if fate == "applied"}
    events = [event for _, event in evidence.record.timeline]
    backward = Event("backward", call.stack)
    if applied or backward not in events or call.kind == "grad":
        return applied
    step = next((event for event in events[events.index(backward) :] if event.kind == "step"), None)
    if step is None or step.optimizer is None:
        return set()
    return evidence.held_by(step.optimizer)


def distinct_graphs(evidence: Evidence) -> list[tuple[Backward, Graph]]:
    """Each line's first graph, those that brought a new cut, and its last, which has the terms that start late."""
    last = {call.stack: call for call in evidence.record.backwards if call.graph is not None}
    calls: dict[tuple[StackId, int | None], Backward] = {}
    for call in (*evidence.kept_calls, *last.values()):
        calls.setdefault((call.stack, call.graph), call)
    lines = {summary.first.stack for summary in evidence.record.calls}
    return [(call, graph) for call in calls.values() if call.stack in lines and (graph := evidence.graph(call))]


def _terms_of(evidence: Evidence, call: Backward, graph: Graph, finest: bool) -> list[TermReach]:
    fates = fates_after(evidence, call)
    hidden = fates.keys() - graphs.parameters_in(graph, range(len(graph.nodes)))
    found = []
    for term in split_loss(graph, evidence.record.stacks, evidence.source, finest=finest):
        nodes = graphs.upstream(graph, term.nodes)
        reached = graphs.parameters_in(graph, nodes)
        if any(graph.nodes[index].op.startswith("CheckpointFunction") for index in nodes):
            reached |= hidden  # a reentrant checkpoint keeps its parameters out of the graph
        cuts: dict[CutId, int] = {}
        for index in sorted(nodes or term.sums, key=lambda index: graph.nodes[index].order):
            for cut in graph.nodes[index].cuts:
                cuts.setdefault(cut, index)
        own_fates = {parameter: fates[parameter] for parameter in sorted(reached) if parameter in fates}
        found.append(TermReach(term, call, graph, frozenset(nodes), own_fates, cuts))
    return found
