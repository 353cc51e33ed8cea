"""The terms that are added up to make a loss."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose import cuts, graphs
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.reach import meant_to_train
from gradscope.diagnose.uses import any_use
from gradscope.ops import node_stem
from gradscope.record.graph import Backward, CutId, Graph
from gradscope.record.places import Stack, StackId
from gradscope.source.calls import argument_for, parameters_of
from gradscope.source.files import Source, called_name, span_of
from gradscope.source.flow import Flow, drops_value, follow
from gradscope.source.syntax import reads
from gradscope.source.terms import LONGEST_NAME, is_single_number, sides_of

_SUMS = {"Add", "Sub", "Rsub", "Stack", "Cat"}


def sums_in(graph: Graph) -> set[int]:
    """The additions from which only linear steps lead to the loss."""

    def is_linear(index: int) -> bool:
        return graphs.is_linear(graph.nodes[index])

    spine = graphs.upstream(graph, filter(is_linear, graph.roots), is_linear)
    below = graphs.upstream(graph, {child for index in spine for child in graph.nodes[index].inputs} - spine)
    # A sum that also feeds something that is not linear matters to the gradient.
    return {index for index in spine - below if node_stem(graph.nodes[index].op) in _SUMS}


def _constants_in(evidence: Evidence, graph: Graph) -> set[int]:
    """The sums, and the leaves that only sums use: `torch.tensor(terms, requires_grad=True)` is as constant."""
    sums, users = sums_in(graph), graphs.consumers(graph)
    for index, node in enumerate(graph.nodes):
        if node.parameter is not None and node.cuts and not evidence.is_trained(node.parameter):
            wanted = evidence.record.parameters[node.parameter].differentiated or any(
                any_use(evidence, history.events) for history in evidence.histories[node.parameter]
            )
            onward = graphs.downstream(graph, users[index])
            if not wanted and onward & sums and all(graphs.is_linear(graph.nodes[later]) for later in onward):
                sums = sums | {index}
    return sums


def dead_terms(evidence: Evidence) -> Iterator[tuple[CutPath, Backward, int]]:
    """Constants that came from trained parameters, are added to a loss, and feed nothing differentiable."""
    calls = [(call, graph, _constants_in(evidence, graph)) for call, graph in evidence.kept_graphs]
    useful_to: dict[StackId, set[CutId]] = {}
    for call, graph, sums in calls:
        used = (cut for index, node in enumerate(graph.nodes) if index not in sums for cut in node.cuts)
        useful_to.setdefault(call.stack, set()).update(used)
    useful_anywhere = set().union(*useful_to.values())
    escapes = [pair for pair in cuts.escapes(evidence) if _could_train(evidence, pair[0])]
    for call, graph, sums in calls:
        if any(evidence.record.cuts[cut].straight_through for index in sums for cut in graph.nodes[index].cuts):
            continue  # the loss takes its value from one expression and its gradient from another
        useful_to_terms = _useful_cuts(evidence, call, useful_to)
        for index in sorted(sums):
            # A constant for each sample that another loss uses is a baseline.
            useful = useful_to_terms if is_single_number(graph.nodes[index]) else useful_anywhere
            idle = [cut for cut in graph.nodes[index].cuts if not {cut, evidence.record.cuts[cut].head} & useful]
            found = [path for path in cuts.observed(evidence, idle) if _could_train(evidence, path)]
            found += [path for path, flow in escapes if _only_added(evidence, flow, graph, index, sums)]
            if path := cuts.likeliest(evidence, found):
                yield path, call, index


def name_of_constant(evidence: Evidence, path: CutPath, addition: StackId) -> str:
    """The side of an addition that the source leads a cut value to, if that is short enough to quote."""
    flow = follow(evidence.source, evidence.stack(path.cut.stack).frames, drops_value)
    sides = sides_of(evidence.source.node_at(evidence.span(addition)))
    carrying = [ast.unparse(side) for side in sides if side in flow.carriers]
    if carrying and len(carrying[-1]) <= LONGEST_NAME:
        return carrying[-1]
    return ""


def _useful_cuts(evidence: Evidence, call: Backward, useful_to: dict[StackId, set[CutId]]) -> set[CutId]:
    """The cuts whose values are put to use. That another loss uses one is no excuse if this loss trains its source."""
    useful = set(useful_to[call.stack])
    elsewhere = set().union(*useful_to.values()) - useful
    if elsewhere:
        aims = meant_to_train(evidence, call)
        for index in elsewhere:
            if any(map(evidence.is_trained, evidence.record.cuts[index].sources - aims)):
                useful.add(index)
    return useful


def _could_train(evidence: Evidence, path: CutPath) -> bool:
    return path.cut.kind != "frozen" and any(map(evidence.is_trained, path.sources))


def _only_added(evidence: Evidence, flow: Flow, graph: Graph, index: int, sums: set[int]) -> bool:
    """Whether the source leads a Python number into this sum, and into no other operation of the graph."""
    source = evidence.source
    addition = source.node_at(evidence.span(graph.nodes[index].stack))
    is_addition = isinstance(addition, (ast.BinOp, ast.AugAssign)) or called_name(addition) == "sum"
    if len(graph.nodes[index].inputs) != 1 or not is_addition:
        return False
    if addition not in flow.carriers and not _is_passed_in(source, flow, evidence.stack(graph.nodes[index].stack)):
        return False
    later = graphs.downstream(graph, [index])
    stacks = {node.stack for at, node in enumerate(graph.nodes) if at not in later and at not in sums and node.order}
    places = {span for stack in stacks for span in evidence.stack(stack).frames}
    around = set(evidence.stack(graph.nodes[index].stack).frames)
    origins = {id(node) for node in flow.carriers if isinstance(node, ast.Call) and not _has_carrier(node, flow)}
    return not any(
        (node := source.node_at(span)) in flow.carriers and id(node) not in origins for span in places - around
    )


def _is_passed_in(source: Source, flow: Flow, addition: Stack) -> bool:
    """Whether the number is an argument of the function that makes the addition, and is led to it there."""
    if len(addition.frames) < 2:
        return False
    call, function = source.node_at(addition.frames[-2]), source.function_at(addition.span)
    if not isinstance(call, ast.Call) or function is None:
        return False
    passed = [name for name in parameters_of(function) if argument_for(call, function, name) in flow.carriers]
    starts = [span_of(read, addition.frames[-1]) for name in passed for read in reads(function, name)]
    # Any other use in the function may be the one that the number is for, as a weight or a threshold.
    return len(starts) == 1 and source.node_at(addition.span) in follow(source, (starts[0],), drops_value).carriers


def _has_carrier(node: ast.AST, flow: Flow) -> bool:
    return any(child in flow.carriers for child in ast.iter_child_nodes(node))
