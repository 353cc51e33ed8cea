"""Graphs pile up, and no backward call will consume them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from gradscope.diagnose.evidence import Evidence, gather, readable, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.starvation import without_gradient
from gradscope.findings import Annotation, Finding, GraphExcerpt, Highlight, Severity
from gradscope.quantities import bytes_text, counted
from gradscope.record.facts import Holder, LiveNodes
from gradscope.remedies.old_graphs import DetachCarried, DetachStored, EvaluateWithoutGrad, OldGraph, OldGraphRemedy
from gradscope.source.files import FUNCTIONS

SHORTEST_GROWTH = 5  # iterations
LEVEL_WHEN_BOUNDED = 3  # iterations
SPENT_NODES = 4
PASSES_WITHOUT_BACKWARD = 12


def find(evidence: Evidence) -> Iterator[Finding]:
    piles = {pile.stack: pile for pile in evidence.record.live_nodes if _leaks(evidence, pile)}
    holders = [holder for holder in evidence.record.holders if holder.made in piles]
    holders.sort(key=lambda one: (-one.repeats, -one.tensors, one.name.endswith(".grad")))
    explained: set[int] = set()
    for holder in holders:
        if holder.made not in explained:
            group = [one for one in holders if set(one.stacks) & set(holder.stacks)]
            explained.update(stack for one in group for stack in one.stacks)
            if _leaking_iterations(evidence, piles[holder.made]) or not _waits_for_a_cut_loss(evidence, holder):
                yield _tell(evidence, piles[holder.made], holder, group)
    unexplained = [
        pile for stack, pile in piles.items() if stack not in explained and _leaking_iterations(evidence, pile)
    ]
    if unexplained and not holders:
        pile = max(unexplained, key=lambda one: (not one.walked, one.stack))
        stores = [step for step in evidence.flow(pile.stack).steps if step.kind != "bind"]
        name = stores[0].target if stores else ""
        nodes, size = (
            sum(one.peak for one in unexplained),
            sum((one.peak - one.freed) * one.bytes_per_node for one in unexplained),
        )
        holder = Holder(name, pile.stack, 0, nodes, size, _leaking_iterations(evidence, pile), ())
        yield _tell(evidence, pile, holder, [holder])


def _leaking_iterations(evidence: Evidence, pile: LiveNodes) -> int:
    """For how many iterations the nodes of a line grew in number; 0 if that was too brief or too little for a leak."""
    threads = evidence.record.training_threads
    # Each thread has a graph or two of its own, and an iteration may have seen only a part of one made.
    least_passes = (SHORTEST_GROWTH - 1) * (4 * threads if threads > 1 else 1)
    return pile.rising if pile.rising >= SHORTEST_GROWTH and pile.passes >= least_passes else 0


def _leaks(evidence: Evidence, pile: LiveNodes) -> bool:
    if _leaking_iterations(evidence, pile):
        return pile.freed >= SPENT_NODES or not pile.walked or pile.rewalked >= 2 * pile.walked
    passes = pile.peak - pile.accumulators
    return not pile.walked and passes >= PASSES_WITHOUT_BACKWARD and not _is_unrolling(evidence, pile)


def _waits_for_a_cut_loss(evidence: Evidence, holder: Holder) -> bool:
    """No backward call consumes these graphs because the loss is cut off from them, which has its own finding."""
    nodes = [] if holder.graph is None else evidence.record.graphs[holder.graph].nodes
    weights = {node.parameter for node in nodes if node.parameter is not None}
    return bool(weights) and weights <= without_gradient(evidence)


def _is_unrolling(evidence: Evidence, pile: LiveNodes) -> bool:
    """Whether the loop that makes the pile is part of one forward pass."""
    loops = evidence.source.loops(evidence.stack(pile.stack).frames)
    if not loops:
        return True
    loop = loops[-1][1]
    function = next((one for one in evidence.source.ancestors(loop) if isinstance(one, FUNCTIONS)), None)
    if function is not None and function.name == "forward":
        return True
    for call in evidence.kept_calls:
        graph = evidence.graph(call)
        stacks = {node.stack for node in graph.nodes if node.order} if graph else set()
        around_call = [one for _, one in evidence.source.loops(evidence.stack(call.stack).frames)]
        if loop not in around_call and any(
            one is loop for stack in stacks for _, one in evidence.source.loops(evidence.stack(stack).frames)
        ):
            return True
    return False


def _container(name: str) -> str:
    return re.sub(r"\[[^][]*\]$", "", name)


def _tell(evidence: Evidence, pile: LiveNodes, holder: Holder, group: list[Holder]) -> Finding:
    store = evidence.store(holder.made, [holder.name])
    binding = store or next(
        (step for step in evidence.flow(holder.made).steps if step.target == holder.name.split("[")[0]), None
    )
    name = readable(holder.name).removesuffix("[...]")
    peers = [
        readable(one.name).removesuffix("[...]")
        for one in group
        if one.repeats == holder.repeats and not one.name.endswith(".grad")
    ]
    containers = [_container(one) for one in peers]
    spoken = list(
        dict.fromkeys(box if containers.count(box) > 1 else one for one, box in zip(peers, containers, strict=True))
    )[:2]
    who = listed(spoken or [name]) if name else "something"
    passes = (
        max(holder.repeats * (_leaking_iterations(evidence, pile) or pile.peak) // max(pile.peak, 1), 1)
        if pile.rewalked
        else holder.repeats
    )
    unit = "iteration" if _leaking_iterations(evidence, pile) else "pass"
    nodes, size = holder.nodes / max(passes, 1), holder.size / max(passes, 1)
    held = f"{bytes_text(size)} of saved tensors" if size else "no activations, which backward has freed"
    retained = next((call for call in evidence.kept_calls if call.retain_graph), None) if pile.rewalked else None
    severity: Severity = "note" if pile.level >= LEVEL_WHEN_BOUNDED else "warning"
    sites = some(
        evidence.site(retained.stack, "retain_graph=True hides it, and each call walks the whole chain", "backward")
        if retained
        else None
    )
    statement = binding.statement if binding else None
    remedy: OldGraphRemedy
    if retained:
        remedy = DetachCarried(name, retained=True)
    elif not _leaking_iterations(evidence, pile) or (size and not evidence.record.calls):
        remedy = EvaluateWithoutGrad(name, in_evaluation=not _leaking_iterations(evidence, pile))
    elif isinstance(statement, ast.AugAssign) or (store and store.kind == "collect"):
        remedy = DetachStored(name, "log")
    else:
        remedy = DetachStored(next(iter(spoken), name), "average")
    names = gather(binding.target if binding else "", name, peers, evidence.flow(holder.made).names())
    graph = None if holder.graph is None else evidence.record.graphs[holder.graph]
    story = None
    if graph is not None:
        survivors = {at: f"iteration {holder.iteration - node.age}" for at, node in enumerate(graph.nodes) if node.age}
        remedy = replace(remedy, old=OldGraph(graph, frozenset(survivors)))
        newest = max(graph.roots, key=lambda root: graph.nodes[root].order)
        aside = Annotation(
            "holder", f"{name} holds {counted(holder.nodes, 'node')}", binding.span if binding else None, newest
        )
        story = GraphExcerpt(graph, holder.iteration, survivors, (Highlight(newest, "held", name),), (aside,))
    return Finding(
        "graph-growth",
        severity,
        f"{who} {verb(spoken, 'keeps', 'keep')} the graph of every {unit} alive",
        evidence.site(holder.made, "kept here, with its history", "stored", None, binding.span if binding else None),
        sites,
        names,
        replace(remedy, aliases=names),
        (f"each {unit} adds about {counted(round(nodes), 'node')} and {held}",),
        count=_leaking_iterations(evidence, pile) or pile.peak,
        iteration=pile.iteration,
        excerpt=story,
    )
