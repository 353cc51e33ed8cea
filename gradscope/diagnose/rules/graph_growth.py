"""Graphs stay alive in growing numbers, and no backward call will consume them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence, gather, readable, some
from gradscope.diagnose.hooks import CollectingHook, collecting_hook
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.starvation import without_gradient
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Annotation, Finding, GraphExcerpt, Highlight, Inference
from gradscope.quantities import bytes_text, counted
from gradscope.record.facts import Holder, LiveNodes
from gradscope.record.graph import Backward, Graph
from gradscope.remedies.old_graphs import DetachCarried, DetachStored, EvaluateWithoutGrad, OldGraph, OldGraphRemedy
from gradscope.source.flow import Step

SHORTEST_GROWTH = 5  # iterations
LEVEL_WHEN_BOUNDED = 3  # iterations
LEAST_FREED_NODES = 4
NODES_WITHOUT_BACKWARD = 12

_CONSUMED_LATER = Excuse("dismissed", "a later backward call consumes these graphs")
_NO_LOOP = Excuse("dismissed", "no loop of the script builds these nodes")
_IN_MODULE = Excuse("dismissed", "the loop is part of one call of a module")
_TRAINED_ELSEWHERE = Excuse("dismissed", "in training, the same loop builds one graph that is backpropagated")
_ONE_FORWARD_PASS = Excuse("dismissed", "the loop only combines the outputs of one forward pass")
_OVER_PARAMETERS = Excuse("dismissed", "each pass computes with another parameter, so the model's size bounds them")
_CUT_LOSS = Excuse("dismissed", "the loss is cut off from these graphs, which is graph-cut")
_ROLLOUT = Excuse("note", "each pass feeds the next, and the graph ends with the rollout")
_BOUNDED = Excuse("note", "their number has stopped growing, as in a window of fixed size")


@dataclass(frozen=True)
class Growth:
    nodes: LiveNodes
    holder: Holder
    peers: tuple[Holder, ...]  # that hold parts of the same graphs, itself included
    iterations: int  # over which it grew; 0 if it did so within one, in a loop with no backward call


def _detect(evidence: Evidence) -> Iterator[Suspicion[Growth]]:
    growing = {nodes.stack: nodes for nodes in evidence.record.live_nodes if _is_growing(evidence, nodes)}
    holders = [holder for holder in evidence.record.holders if holder.made in growing]
    holders.sort(key=lambda holder: (-holder.repeats, -holder.tensors, holder.name.endswith(".grad")))
    # A holder with an excuse must not stand for one that has none.
    excuses = {id(holder): _excuses(evidence, growing[holder.made], holder) for holder in holders}
    holders.sort(key=lambda holder: sorted(excuse.outcome == "dismissed" for excuse in excuses[id(holder)])[::-1])
    suspected = [holder for holder in holders if _CONSUMED_LATER not in excuses[id(holder)]]
    covered: set[int] = set()
    for holder in holders:
        if holder.made not in covered:
            peers = [other for other in suspected if other is holder or set(other.stacks) & set(holder.stacks)]
            covered.update([holder.made], *(peer.stacks for peer in peers))
            yield _suspicion(evidence, growing[holder.made], holder, peers, excuses[id(holder)])
    if not any(_growing_iterations(evidence, growing[holder.made]) for holder in suspected):
        yield from _without_holder(evidence, [nodes for stack, nodes in growing.items() if stack not in covered])


def _without_holder(evidence: Evidence, growing: list[LiveNodes]) -> Iterator[Suspicion[Growth]]:
    """A leak whose holder the search of the script's variables did not reach."""
    leaking = [nodes for nodes in growing if _growing_iterations(evidence, nodes) and not _is_consumed_later(nodes)]
    if not leaking:
        return
    latest = max(leaking, key=lambda nodes: (not nodes.walked, nodes.stack))
    stores = [step.target for step in evidence.flow(latest.stack).steps if step.kind != "bind"]
    count = sum(nodes.peak for nodes in leaking)
    size = sum((nodes.peak - nodes.freed) * nodes.bytes_per_node for nodes in leaking)
    holder = Holder(next(iter(stores), ""), latest.stack, 0, count, size, _growing_iterations(evidence, latest), ())
    yield _suspicion(evidence, latest, holder, [holder], _excuses(evidence, latest, holder))


def _suspicion(
    evidence: Evidence, nodes: LiveNodes, holder: Holder, peers: list[Holder], excuses: list[Excuse]
) -> Suspicion[Growth]:
    iterations = _growing_iterations(evidence, nodes)
    growth = Growth(nodes, holder, tuple(peers), iterations)
    seen = iterations or holder.repeats
    return Suspicion(growth, evidence.span(holder.made), seen=seen, iteration=nodes.iteration, excuses=excuses)


def _growing_iterations(evidence: Evidence, nodes: LiveNodes) -> int:
    """For how many iterations the nodes of a line grew in number; 0 if that was too brief or too little for a leak."""
    threads, least_passes = evidence.record.training_threads, SHORTEST_GROWTH - 1
    if threads > 1:  # each has a graph or two of its own, and an iteration may see only a part of one being built
        least_passes *= 4 * threads
    if nodes.rising >= SHORTEST_GROWTH and nodes.passes >= least_passes:
        return nodes.rising
    return 0


def _is_growing(evidence: Evidence, nodes: LiveNodes) -> bool:
    many_unused = not nodes.walked and nodes.peak - nodes.accumulators >= NODES_WITHOUT_BACKWARD
    return many_unused or _growing_iterations(evidence, nodes) > 0


def _is_consumed_later(nodes: LiveNodes) -> bool:
    return nodes.freed < LEAST_FREED_NODES and nodes.rewalked < 2 * nodes.walked


def _excuses(evidence: Evidence, nodes: LiveNodes, holder: Holder) -> list[Excuse]:
    if _growing_iterations(evidence, nodes):
        return excuses_that_hold(
            (_CONSUMED_LATER, _is_consumed_later(nodes)), (_BOUNDED, nodes.level >= LEVEL_WHEN_BOUNDED)
        )
    loops = evidence.source.loops(evidence.stack(nodes.stack).frames)
    if not loops:
        return [_NO_LOOP]
    callers, loop = loops[-1]
    graph = _graph_of(evidence, holder) or Graph([], ())
    weights = graphs.parameters_in(graph, range(len(graph.nodes)))
    return excuses_that_hold(
        (_IN_MODULE, evidence.is_in_module_call(nodes.stack, len(callers))),
        (_TRAINED_ELSEWHERE, _is_backpropagated_whole(evidence, loop)),
        (_ONE_FORWARD_PASS, _only_combines(evidence, graph, loops[0][1])),
        (_OVER_PARAMETERS, _is_one_for_each_parameter(graph, holder)),
        (_CUT_LOSS, weights and weights <= without_gradient(evidence)),
        (_ROLLOUT, _is_recurrent(graph, holder) and _ends_with_rollout(evidence, nodes, loop)),
        (_BOUNDED, nodes.level >= LEVEL_WHEN_BOUNDED),
    )


def _graph_of(evidence: Evidence, holder: Holder) -> Graph | None:
    return None if holder.graph is None else evidence.record.graphs[holder.graph]


def _is_backpropagated_whole(evidence: Evidence, loop: ast.AST) -> bool:
    """Whether a backward call outside the loop ran through nodes that the loop had built."""
    for call in evidence.kept_calls:
        graph = evidence.graph(call)
        if graph is not None and loop not in evidence.loops(call.stack):
            stacks = {node.stack for node in graph.nodes if node.order}
            if any(loop in evidence.loops(stack) for stack in stacks):
                return True
    return False


def _only_combines(evidence: Evidence, graph: Graph, outermost: ast.AST) -> bool:
    """Whether the model ran before the loop, so that no operation inside the loop uses a weight."""
    users = [node for node in graph.nodes if any(graph.nodes[child].parameter is not None for child in node.inputs)]
    return bool(users) and not any(outermost in evidence.loops(node.stack) for node in users)


def _is_one_for_each_parameter(graph: Graph, holder: Holder) -> bool:
    """Whether no two of a line's results come from the same parameter, as with the fast weights of meta-learning."""
    results = [index for index in graph.roots if graph.nodes[index].stack == holder.made]
    sources = [graphs.parameters_in(graph, graphs.upstream(graph, [index])) for index in results]
    return len(results) > 1 and all(sources) and sum(map(len, sources)) == len(set().union(*sources))


def _is_recurrent(graph: Graph, holder: Holder) -> bool:
    """Whether the model computes each of a line's results from the one before, and does not only add them up."""
    results = [index for index, node in enumerate(graph.nodes) if node.stack == holder.made]
    if not results:
        return False
    earliest = min(graph.nodes[index].order for index in results)
    later = graphs.downstream(graph, [index for index in results if graph.nodes[index].order == earliest])
    from_weights = graphs.downstream(graph, [at for at, node in enumerate(graph.nodes) if node.parameter is not None])
    return any(
        graph.nodes[index].saved and graph.nodes[index].order > earliest
        for index in later & from_weights & graphs.upstream(graph, results)
    )


def _ends_with_rollout(evidence: Evidence, nodes: LiveNodes, loop: ast.AST) -> bool:
    """Whether the chain is dropped and begun again, or is the result that the loop's function returns."""
    if nodes.made >= 2 * nodes.peak:
        return True
    function = evidence.source.enclosing(loop, ast.FunctionDef)
    if function is None:
        return False
    carriers = evidence.flow(nodes.stack).carriers
    return any(isinstance(node, ast.Return) and node.value in carriers for node in ast.walk(function))


def _describe(evidence: Evidence, verdict: Verdict[Growth]) -> Finding:
    growth = verdict.details
    holder, unit = growth.holder, "iteration" if growth.iterations else "pass"
    if not holder.tensors and (hook := collecting_hook(evidence, holder.made)):
        return _describe_hook(evidence, verdict, hook)
    name, spoken = _plain_name(holder), _spoken_names(growth)
    binding = evidence.store(holder.made, [holder.name]) or next(
        (step for step in evidence.flow(holder.made).steps if step.target == holder.name.split("[")[0]), None
    )
    retained = None
    if growth.nodes.rewalked:
        retained = next((call for call in evidence.kept_calls if call.retain_graph), None)
    names = gather(binding.target if binding else "", name, _peer_names(growth), evidence.flow(holder.made).names())
    excerpt = _excerpt(evidence, holder, binding)
    remedy: OldGraphRemedy | str
    if name:
        title = f"{listed(spoken)} {verb(spoken, 'keeps', 'keep')} the graph of every {unit} alive"
        label = "it is kept here, with its graph"
        old = OldGraph(excerpt.graph, frozenset(excerpt.survivors)) if excerpt else None
        remedy = replace(_remedy(evidence, growth, binding, retained), aliases=names, old=old)
    else:
        title = f"the graph of every {unit} stays alive, and no variable of the script was found to hold it"
        label = "the nodes that this line creates are never released"
        remedy = "look for a hook, a logger or a cache that receives this result, and give it the result's .detach()"
    hidden = None
    if retained:
        hidden = evidence.site(
            retained.stack, "retain_graph=True hides it: each call walks the whole chain", "backward"
        )
    cause = evidence.site(holder.made, label, "stored", None, binding.span if binding else None)
    notes = (_cost(growth, unit),)
    return Finding(verdict.code, verdict.severity, title, cause, some(hidden), names, remedy, notes, excerpt=excerpt)


def _describe_hook(evidence: Evidence, verdict: Verdict[Growth], hook: CollectingHook) -> Finding:
    name = hook.store.target
    return Finding(
        verdict.code,
        verdict.severity,
        f"a hook keeps the graph of every iteration alive in `{name}`",
        evidence.site(None, "the hook stores a tensor here, with its graph", "stored", None, hook.store.span),
        some(evidence.site(None, "it runs on every call of the module until it is removed", "made", None, hook.span)),
        gather(name, evidence.source.names_in(hook.store.span)),
        "remove the hook with handle.remove() once you are done with it, and empty"
        f" `{name}` in each iteration while it is registered; if no loss uses the stored tensors, .detach() them",
        (_cost(verdict.details, "iteration"), Inference("that this hook is the holder is inferred from the source")),
    )


def _plain_name(holder: Holder) -> str:
    return readable(holder.name).removesuffix("[...]")


def _peer_names(growth: Growth) -> list[str]:
    peers = [peer for peer in growth.peers if peer.repeats == growth.holder.repeats]
    return [_plain_name(peer) for peer in peers if not peer.name.endswith(".grad")]


def _spoken_names(growth: Growth) -> list[str]:
    """At most two holders for the title. Several entries of one container are called by the container's name."""
    names = _peer_names(growth)
    containers = [re.sub(r"\[[^][]*\]$", "", name) for name in names]
    spoken = [box if containers.count(box) > 1 else name for name, box in zip(names, containers, strict=True)]
    return list(dict.fromkeys(spoken))[:2] or [_plain_name(growth.holder)]


def _remedy(evidence: Evidence, growth: Growth, binding: Step | None, retained: Backward | None) -> OldGraphRemedy:
    name = _plain_name(growth.holder)
    if retained:
        return DetachCarried(name, retained=True)
    if not growth.iterations or (growth.holder.size and not evidence.record.calls):
        return EvaluateWithoutGrad(name, in_evaluation=not growth.iterations)
    if binding and (isinstance(binding.statement, ast.AugAssign) or binding.kind == "collect"):
        return DetachStored(name, "log")
    return DetachStored(_spoken_names(growth)[0], "average")


def _cost(growth: Growth, unit: str) -> str:
    holder, passes = growth.holder, growth.holder.repeats
    if growth.nodes.rewalked and growth.iterations:  # the line may run several times in each iteration
        passes = passes * growth.iterations // max(growth.nodes.peak, 1)
    passes = max(passes, 1)
    added = f"each {unit} adds about {counted(round(holder.nodes / passes), 'node')}"
    if holder.size:
        return f"{added} and {bytes_text(holder.size / passes)} of saved tensors"
    return f"{added}, but no saved tensors"


def _excerpt(evidence: Evidence, holder: Holder, binding: Step | None) -> GraphExcerpt | None:
    graph, name = _graph_of(evidence, holder), _plain_name(holder)
    if graph is None:
        return None
    survivors = {at: f"iteration {holder.iteration - node.age}" for at, node in enumerate(graph.nodes) if node.age}
    newest = max(graph.roots, key=lambda root: graph.nodes[root].order)
    label = f"{name} holds {counted(holder.nodes, 'node')}"
    annotation = Annotation("holder", label, binding.span if binding else None, newest)
    return GraphExcerpt(graph, holder.iteration, survivors, (Highlight(newest, "held", name),), (annotation,))


RULES = (
    Rule(
        "graph-growth",
        "growth",
        "graphs that stay alive in growing numbers",
        "graph leaks",
        _detect,
        _describe,
        rests_on_absence=True,
        blinded_by=("backward-calls",),
        follows_from=("stale-graph", "needs-detach"),
    ),
)
