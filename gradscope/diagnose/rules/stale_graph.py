"""Nodes from an earlier iteration, or from before the loop, are backpropagated again."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence, gather, readable, some
from gradscope.diagnose.phrases import listed, named
from gradscope.findings import Finding, GraphExcerpt, Highlight, Site
from gradscope.quantities import counted
from gradscope.record.facts import Crossing, Failure
from gradscope.record.graph import Backward, Graph
from gradscope.record.places import Span, StackId
from gradscope.remedies.old_graphs import (
    DetachCarried,
    DetachStored,
    FreshDefault,
    MakeConstant,
    OldGraph,
    OldGraphRemedy,
    Recompute,
    ResetSum,
    UseFunctionalCall,
)
from gradscope.source.files import called_name, span_of
from gradscope.source.flow import Step, last_word
from gradscope.torch_errors import FailureKind, classify

BEFORE_THE_LOOP = "before the loop"


@dataclass(frozen=True)
class Carrier:
    """How the old graph gets into the new one."""

    made: StackId
    entered: StackId
    name: str
    names: list[str]
    entry: Span | None
    store: Step | None
    crossings: list[Crossing]
    from_outside: bool  # it was not made by the loop that needs it


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    graph = evidence.graph(failure.backward)
    if graph is None or failure.backward is None or failure.node is None:
        return None
    node, write = graph.nodes[failure.node], failure.overwrite and failure.overwrite.write
    outlived_step = bool(node.age and write and write.iteration < failure.iteration)
    if not (failure.freed or outlived_step):
        unseen = classify(failure) is FailureKind.GRAPH_FREED and not evidence.span(node.stack)
        return _older_than_the_trace(evidence, failure, graph, failure.node) if unseen else None
    finding = _tell(evidence, failure.backward, graph, failure.node)
    if failure.freed:
        earlier = failure.iteration - node.freed_age
        same_line = node.freed_by == failure.stack
        label = f"freed here in iteration {earlier}, needed again in iteration {failure.iteration}"
        label = label if node.freed_age and earlier else "freed here, and needed again when this line next runs"
        sites = some(
            None if same_line else evidence.site(node.freed_by, "freed here", "freed", earlier or None),
            evidence.site(failure.stack, label if same_line else "needed again here", "needed"),
        )
        note = "retain_graph=True, which torch suggests, would keep every old graph alive and use outdated values"
        return replace(
            finding,
            title=f"{finding.title}, which is already freed",
            sites=finding.sites + sites,
            notes=(*finding.notes, note),
        )
    assert write
    sites = some(
        evidence.site(write.stack, "what the old graph saved was changed here", "written", write.iteration),
        evidence.site(failure.stack, "and needed here", "needed", failure.iteration),
    )
    note = "torch reports an in-place write, but that write is not the fault"
    if failure.backward.retain_graph:
        note += "; retain_graph=True only hides the old graph, so remove it too"
    return replace(
        finding,
        title=f"{finding.title}, whose values have since changed",
        sites=finding.sites + sites,
        notes=(*finding.notes, note),
    )


def _older_than_the_trace(evidence: Evidence, failure: Failure, graph: Graph, culprit: int) -> Finding:
    """As in a notebook that loads gradscope only after the error."""
    on_the_way = graphs.downstream(graph, [culprit])
    old = {index for index in on_the_way if not evidence.span(graph.nodes[index].stack)}
    entered = next((graph.nodes[new].stack for new, _ in graphs.border(graph, old)), failure.stack)
    return Finding(
        "stale-graph",
        "error",
        "this backpropagates into a graph that was made and freed before tracing began",
        evidence.site(entered, "a tensor carries the old graph in here", "entered"),
        some(evidence.site(failure.stack, "needed again here", "needed") if entered != failure.stack else None),
        gather(evidence.names_at(entered)),
        "make that tensor anew, and detach it if it is carried from one iteration to the next",
        ("run the code that makes it under gradscope too, to learn its name and origin",),
        excerpt=GraphExcerpt(
            graph,
            failure.iteration,
            dict.fromkeys(old, "before tracing"),
            (Highlight(culprit, "failing", "needed again"),),
        ),
    )


def find(evidence: Evidence) -> Iterator[Finding]:
    """A value made once from weights that have moved since, and kept usable by `retain_graph` or by saving nothing."""
    for reuse in evidence.record.reuses:
        graph = evidence.graph(reuse.backward)
        if graph is None:
            continue
        fresh = {node.stack for node in graph.nodes if not node.age}
        worn = [index for index, node in enumerate(graph.nodes) if node.age > 1 and node.visits > 1]
        if any(graph.nodes[index].stack in fresh for index in worn):
            continue  # the loop's own old graphs pile up: that is graph-growth
        for index in sorted(worn, key=lambda one: graph.nodes[one].order)[:200]:
            node = graph.nodes[index]
            behind = graphs.parameters_in(graph, graphs.upstream(graph, [index]))
            moved = {one for one in behind if reuse.updates.get(one, 0) > node.order}
            if moved and not graphs.is_view(node):
                finding = _tell(evidence, reuse.backward, graph, index, failed=False)
                title = (
                    f"{named(finding.names[0] if finding.names else '', 'a value')} is computed once,"
                    f" and does not follow {listed(evidence.owners(moved))} as training changes it"
                )
                used = evidence.site(reuse.backward.stack, "backpropagated here in every iteration", "needed")
                yield replace(
                    finding, title=title, sites=finding.sites + some(used), iteration=reuse.backward.iteration
                )
                break


def runs_in_loop_of(evidence: Evidence, stack: StackId, call: StackId) -> bool:
    frames, call_frames = evidence.stack(stack).frames, evidence.stack(call).frames
    loops = evidence.source.loops(call_frames)
    if loops:
        return any(loop is loops[-1][1] for _, loop in evidence.source.loops(frames))
    return frames[:1] == call_frames[:1]  # the loop is a framework's


def _tell(evidence: Evidence, call: Backward, graph: Graph, culprit: int, failed: bool = True) -> Finding:
    old = {index for index, node in enumerate(graph.nodes) if node.age or node.freed_by is not None}
    on_the_way = graphs.downstream(graph, [culprit])
    all_edges = graphs.border(graph, old)
    edges = [edge for edge in all_edges if edge[1] in on_the_way]
    consumer, producer = edges[0] if edges else (None, next(root for root in graph.roots if root in on_the_way))
    node = graph.nodes[producer]
    carrier = _carrier(evidence, call, graph, consumer, producer, all_edges)
    made_in = call.iteration - node.age
    when = BEFORE_THE_LOOP if carrier.from_outside else f"iteration {made_in}"
    whose = "a graph made before the loop" if carrier.from_outside else f"the graph of iteration {made_in}"

    everything = graphs.parameters_in(graph, range(len(graph.nodes)))
    otherwise = graphs.parameters_in(graph, graphs.upstream(graph, set(graph.roots) - old, lambda one: one not in old))
    otherwise |= {
        one
        for other in evidence.record.calls
        if other.first.stack != call.stack and other.first.kind == "backward"
        for one in other.parameters
    }
    only_here = {
        one
        for one in everything - otherwise
        if evidence.is_trained(one) or evidence.record.parameters[one].differentiated
    }
    remedy, at = _advice(evidence, carrier, only_here)
    names = gather(carrier.name, carrier.names, evidence.flow(carrier.made).names())
    if isinstance(remedy, OldGraphRemedy):
        remedy = replace(remedy, old=OldGraph(graph, frozenset(old)), aliases=names)

    module = evidence.stack(carrier.made).module
    by = f" by `{module}`" if module else ""
    made_label = f"made here{by}; {counted(len(old), 'node')} {'survives' if len(old) == 1 else 'survive'}"
    who = named(carrier.name, "this")
    iteration = None if carrier.from_outside else made_in
    made = evidence.site(carrier.made, made_label, "made", iteration)
    entered = evidence.site(carrier.entered, f"{who} carries the old graph in here", "entered", None, carrier.entry)
    cause: Site | None = entered or made
    if at is not None:
        label = f"{who} is computed only once, here" if carrier.from_outside else f"{who} keeps its graph from here on"
        cause = evidence.site(carrier.made, label, "stored", iteration, at)
    others = [
        site for site in some(made, entered) if cause is None or (site.file, site.line) != (cause.file, cause.line)
    ]

    survivors = {}
    outside: dict[StackId, bool] = {}
    for index in old:
        one = graph.nodes[index]
        if one.stack not in outside:
            outside[one.stack] = carrier.from_outside and not runs_in_loop_of(evidence, one.stack, call.stack)
        survivors[index] = BEFORE_THE_LOOP if outside[one.stack] else f"iteration {call.iteration - one.age}"
    survivors[producer] = when
    highlights = [Highlight(producer, "carrier", carrier.name)]
    highlights += [Highlight(culprit, "failing", "needed again")] if failed else []
    notes = []
    if only_here and isinstance(remedy, (DetachCarried, DetachStored)):
        notes.append(
            f"{listed(evidence.owners(only_here))} would then get no gradient:"
            " use the value in the iteration that makes it"
        )
    return Finding(
        "stale-graph",
        "error",
        f"iteration {call.iteration} backpropagates into {whose}",
        cause,
        tuple(others),
        names,
        remedy,
        tuple(notes),
        excerpt=GraphExcerpt(graph, call.iteration, survivors, tuple(highlights)),
    )


def _carrier(
    evidence: Evidence, call: Backward, graph: Graph, consumer: int | None, producer: int, edges: list[tuple[int, int]]
) -> Carrier:
    made = graph.nodes[producer].stack
    entered = call.stack if consumer is None else graph.nodes[consumer].stack
    pairs = [(made, entered), *((graph.nodes[old].stack, graph.nodes[new].stack) for new, old in edges[:64])]
    known = {(one.made, one.entered): one for one in evidence.record.crossings}
    crossings = [known[pair] for pair in dict.fromkeys(pairs) if pair in known]
    crossings = crossings or [one for one in evidence.record.crossings if one.entered == entered]
    found = [name for crossing in crossings[:1] for name in crossing.names]
    name, entry = evidence.spoken_name(found, entered, outermost=True)
    texts = [readable(one.text) for one in found]
    store = evidence.store(made, texts or evidence.names_at(entered))
    if store is not None and store.kind == "accumulate" and entry is not None and "." not in store.target:
        store = None
    outside = not runs_in_loop_of(evidence, made, call.stack)
    if store is not None and outside and store.target.isidentifier():
        store = None
    binding = evidence.binding(made)
    name = store.target if store else name or (binding.target if binding else "")
    if store is None and entry is None and binding and any(binding.target in re.split(r"\W", one) for one in texts):
        name = binding.target
    others = [evidence.spoken_name(one.names, one.entered, outermost=True)[0] for one in crossings]
    return Carrier(made, entered, name, [*others, *texts], entry, store, crossings, outside)


def _advice(evidence: Evidence, carrier: Carrier, only_here: set[int]) -> tuple[OldGraphRemedy | str, Span | None]:
    """The remedy, and the line to change when that is not where the old graph enters."""
    name, store = carrier.name or evidence.source.text(evidence.span(carrier.made)) or "x", carrier.store
    trained = listed(evidence.owners(only_here))
    if any(crossing.declared for crossing in carrier.crossings):
        return UseFunctionalCall(name), store.span if store else evidence.span(carrier.made)
    binding = store or evidence.binding(carrier.made)
    bound = binding.span if binding else evidence.span(carrier.made)
    if name in map(evidence.parameter_name, only_here):
        advice = (
            f"change `{name}` in place under torch.no_grad(), as in `{name}.copy_(...)`:"
            " rebinding the name leaves the trained tensor behind"
        )
        return advice, bound
    if cache := _cache(evidence, carrier):
        return Recompute(name, True, trained) if only_here else DetachStored(name, "cache"), cache
    if carrier.from_outside:
        return Recompute(name, False, trained) if only_here else MakeConstant(name), bound
    if store is not None and store.kind == "collect":
        if default := _mutable_default(evidence, store):
            return FreshDefault(name), default
        return DetachStored(name, "entries"), store.span
    if store is not None:
        statement = store.statement
        if isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Subscript):
            return DetachStored(name, "state", f"{name} = {_detached(name, carrier.names)}"), store.span
        return DetachStored(name, "element"), store.span
    entering = evidence.source.statement_at(evidence.span(carrier.entered))
    if isinstance(entering, (ast.AugAssign, ast.Assign)) and _is_running_sum(entering):
        return ResetSum(name), None
    plain = [
        one
        for one in dict.fromkeys([name, *carrier.names])
        if carrier.entry and evidence.source.mentions(carrier.entry, one)
    ]
    return DetachCarried(name, tuple(f"{one} = {_detached(one, carrier.names)}" for one in plain or [name])), None


def _detached(name: str, known: list[str]) -> str:
    if any(re.fullmatch(rf"(.*\.)?{re.escape(last_word(name))}\[\d+\]", one) for one in known):
        return f"tuple(part.detach() for part in {name})"
    return f"{name}.detach()"


def _is_running_sum(statement: ast.AugAssign | ast.Assign) -> bool:
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.op, ast.Add)
    value = statement.value
    return (
        isinstance(value, ast.BinOp)
        and ast.unparse(value.left) == ast.unparse(statement.targets[0])
        and isinstance(value.op, ast.Add)
    )


def _cache(evidence: Evidence, carrier: Carrier) -> Span | None:
    """A store that runs only while its target is empty, or a function that is memoised."""
    source, store = evidence.source, carrier.store
    for span in evidence.stack(carrier.made).frames[::-1]:
        function = source.function_at(span)
        if function and any("cache" in called_name(decorator) for decorator in function.decorator_list):
            return span
    if store is None or store.kind != "store":
        return None
    tests = [ast.unparse(one.test) for one in source.within_function(store.statement) if isinstance(one, ast.If)]
    empty = (test for test in tests if " is not None" not in test)
    return store.span if any(last_word(store.target) in test for test in empty) else None


def _mutable_default(evidence: Evidence, store: Step) -> Span | None:
    function = evidence.source.function_at(store.span)
    if function is None:
        return None
    for argument, default in zip(function.args.args[::-1], function.args.defaults[::-1], strict=False):
        if argument.arg == store.target and isinstance(default, (ast.List, ast.Dict)):
            return span_of(default, store.span)
    return None
