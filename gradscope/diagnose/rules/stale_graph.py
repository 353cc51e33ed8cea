"""Nodes from an earlier iteration, or from before the loop, are backpropagated again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradscope.diagnose import graphs
from gradscope.diagnose.carriers import Carrier, MixedGraph, carrier_of, runs_in_loop_of
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, named
from gradscope.diagnose.stale_advice import StaleAdvisor
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict
from gradscope.findings import Finding, GraphExcerpt, Highlight, Site
from gradscope.quantities import counted
from gradscope.record.facts import Failure, Reuse, Write
from gradscope.record.graph import Graph, ParameterId
from gradscope.record.places import Span
from gradscope.remedies.old_graphs import CollectWithoutGrad, OldGraph, OldGraphRemedy
from gradscope.torch_errors import FailureKind, classify

BEFORE_THE_LOOP = "before the loop"
MOST_NODES_TRIED = 200
_PILES_UP = Excuse("dismissed", "the loop's own graphs pile up, which is graph-growth")


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    graph = evidence.graph(failure.backward)
    if graph is None or failure.backward is None or failure.node is None:
        return None
    node, mixed = graph.nodes[failure.node], MixedGraph(failure.backward, graph, failure.node)
    if failure.freed:
        return _already_freed(evidence, failure, mixed)
    write = failure.overwrite.write if failure.overwrite else None
    if node.age and write and write.iteration < failure.iteration:
        return _changed_since(evidence, failure, mixed, write)
    if classify(failure) is FailureKind.GRAPH_FREED and not evidence.span(node.stack):
        return _older_than_the_trace(evidence, failure, graph, failure.node)
    return None


def _already_freed(evidence: Evidence, failure: Failure, mixed: MixedGraph) -> Finding:
    node = mixed.graph.nodes[mixed.culprit]
    earlier = failure.iteration - node.freed_age
    if node.freed_by != failure.stack:
        sites = some(
            evidence.site(node.freed_by, "freed here", "freed", earlier or None),
            evidence.site(failure.stack, "needed again here", "needed"),
        )
    else:
        label = "freed here, and needed again when this line next runs"
        if node.freed_age and earlier:
            label = f"freed here in iteration {earlier}, needed again in iteration {failure.iteration}"
        sites = some(evidence.site(failure.stack, label, "needed"))
    note = "retain_graph=True, which torch suggests, would keep every old graph alive and use outdated values"
    finding = _old_graph_finding(evidence, mixed, failed=True)
    return replace(
        finding, title=f"{finding.title}, which is already freed", sites=finding.sites + sites, notes=(note,)
    )


def _changed_since(evidence: Evidence, failure: Failure, mixed: MixedGraph, write: Write) -> Finding:
    sites = some(
        evidence.site(write.stack, "what the old graph saved was changed here", "written", write.iteration),
        evidence.site(failure.stack, "and needed here", "needed", failure.iteration),
    )
    note = "torch reports an in-place write, but that write is not the fault"
    finding = _old_graph_finding(evidence, mixed, failed=True)
    title = f"{finding.title}, whose values have since changed"
    return replace(finding, title=title, sites=finding.sites + sites, notes=(note,))


def _older_than_the_trace(evidence: Evidence, failure: Failure, graph: Graph, culprit: int) -> Finding:
    """The finding for a graph that was never seen being made, as in a notebook that loads gradscope late."""
    old = {index for index in graphs.downstream(graph, [culprit]) if not evidence.span(graph.nodes[index].stack)}
    entered = next((graph.nodes[new].stack for new, _ in graphs.border(graph, old)), failure.stack)
    failing = Highlight(culprit, "failing", "needed again")
    return Finding(
        "stale-graph",
        "error",
        "this backpropagates into a graph that was made and freed before tracing began",
        evidence.site(entered, "a tensor carries the old graph in here", "entered"),
        some(evidence.site(failure.stack, "needed again here", "needed") if entered != failure.stack else None),
        gather(evidence.names_at(entered)),
        "compute that tensor again, and detach it if it is carried from one iteration to the next",
        ("run the code that makes it under gradscope too, to learn its name and origin",),
        excerpt=GraphExcerpt(graph, failure.iteration, dict.fromkeys(old, "before tracing"), (failing,)),
    )


@dataclass(frozen=True)
class _Outdated:
    mixed: MixedGraph
    moved: set[ParameterId]  # the weights that have changed since the culprit was computed from them


def _detect(evidence: Evidence) -> Iterator[Suspicion[_Outdated]]:
    """Values made once from weights that have moved since, and kept usable by `retain_graph` or by saving nothing."""
    for reuse in evidence.record.reuses:
        graph = evidence.graph(reuse.backward)
        if graph is None:
            continue
        reused = [index for index, node in enumerate(graph.nodes) if node.age > 1 and node.visits > 1]
        outdated = _first_outdated(reuse, graph, reused)
        if outdated is None:
            continue
        fresh = {node.stack for node in graph.nodes if not node.age}
        piles_up = any(graph.nodes[index].stack in fresh for index in reused)
        yield Suspicion(
            outdated,
            evidence.span(graph.nodes[outdated.mixed.culprit].stack),
            iteration=reuse.backward.iteration,
            excuses=[_PILES_UP] if piles_up else [],
            proven=True,
        )


def _first_outdated(reuse: Reuse, graph: Graph, reused: list[int]) -> _Outdated | None:
    for index in sorted(reused, key=lambda index: graph.nodes[index].order)[:MOST_NODES_TRIED]:
        node = graph.nodes[index]
        if graphs.is_view(node):  # it follows its base
            continue
        behind = graphs.parameters_in(graph, graphs.upstream(graph, [index]))
        if moved := {parameter for parameter in behind if reuse.updates.get(parameter, 0) > node.order}:
            return _Outdated(MixedGraph(reuse.backward, graph, index), moved)
    return None


def _describe(evidence: Evidence, verdict: Verdict[_Outdated]) -> Finding:
    mixed = verdict.details.mixed
    finding = _old_graph_finding(evidence, mixed, failed=False)
    value = named(next(iter(finding.names), ""), "a value")
    weights = listed(evidence.owners(verdict.details.moved))
    used = evidence.site(mixed.call.stack, "backpropagated here in every iteration", "needed")
    title = f"{value} is computed once, and does not follow {weights} during training"
    return replace(finding, title=title, sites=finding.sites + some(used))


def _old_graph_finding(evidence: Evidence, mixed: MixedGraph, failed: bool) -> Finding:
    call, (_, producer) = mixed.call, mixed.entry
    carrier = carrier_of(evidence, mixed)
    made_in = None if carrier.from_outside else call.iteration - mixed.graph.nodes[producer].age
    names = gather(carrier.name, carrier.names, evidence.flow(carrier.made).names())
    remedy, place = StaleAdvisor(evidence, mixed, carrier).advise()
    if isinstance(remedy, OldGraphRemedy):
        # With several backward calls, one of them may need the flag for another reason.
        retained = call.retain_graph and not call.create_graph and len(evidence.record.calls) == 1
        remedy = replace(remedy, old=OldGraph(mixed.graph, frozenset(mixed.old)), aliases=names, retained=retained)
    cause, sites = _sites(evidence, mixed, carrier, made_in, place, isinstance(remedy, CollectWithoutGrad))

    highlights = [Highlight(producer, "carrier", carrier.name)]
    if failed:
        highlights.append(Highlight(mixed.culprit, "failing", "needed again"))
    whose = "a graph made before the loop" if made_in is None else f"the graph of iteration {made_in}"
    return Finding(
        "stale-graph",
        "error",
        f"iteration {call.iteration} backpropagates into {whose}",
        cause,
        sites,
        names,
        remedy,
        excerpt=GraphExcerpt(mixed.graph, call.iteration, _boxes(evidence, mixed, carrier), tuple(highlights)),
    )


def _sites(
    evidence: Evidence, mixed: MixedGraph, carrier: Carrier, made_in: int | None, place: Span | None, collected: bool
) -> tuple[Site | None, tuple[Site, ...]]:
    """The cause, and the other places on lines of their own."""
    module, who = evidence.stack(carrier.made).module, named(carrier.name, "this")
    by = f" by `{module}`" if module else ""
    survive = "survives" if len(mixed.old) == 1 else "survive"
    made = evidence.site(carrier.made, f"made here{by}; {counted(len(mixed.old), 'node')} {survive}", "made", made_in)
    entered = evidence.site(carrier.entered, f"{who} carries the old graph in here", "entered", None, carrier.entry)
    cause = entered or made
    if place is not None:
        label = f"{who} keeps its graph from here on"
        if collected:
            label = "this runs with grad mode on, and its results are reused in the loop"
        elif carrier.from_outside:
            label = f"{who} is computed only once, here"
        cause = evidence.site(carrier.made, label, "stored", made_in, place)
    line = (cause.file, cause.line) if cause else None
    return cause, tuple(site for site in some(made, entered) if (site.file, site.line) != line)


def _boxes(evidence: Evidence, mixed: MixedGraph, carrier: Carrier) -> dict[int, str]:
    """The label of the box that each old node is drawn in."""
    nodes, call = mixed.graph.nodes, mixed.call
    outside = set()
    if carrier.from_outside:
        stacks = {nodes[index].stack for index in mixed.old}
        outside = {stack for stack in stacks if not runs_in_loop_of(evidence, stack, call.stack)}
    boxes = dict.fromkeys(mixed.old, BEFORE_THE_LOOP)
    for index in mixed.old:
        if nodes[index].stack not in outside:
            boxes[index] = f"iteration {call.iteration - nodes[index].age}"
    return boxes


RULES = (
    Rule(
        "stale-graph",
        "computed-once",
        "a value that is computed once and does not follow its weights",
        "stale graphs",
        _detect,
        _describe,
        follows_from=("stale-graph", "needs-detach"),
    ),
)
