"""Finds, in the measured gradients of a graph, the nodes at which a gradient becomes zero."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose import graphs, terms
from gradscope.ops import node_name
from gradscope.record.flow import Flow
from gradscope.record.graph import Graph, Node, ParameterId

ROUNDING = 1e-5  # what float32 leaves of terms that cancel, as a share of those terms
_NORMALISATIONS = ("softmax", "native_layer_norm", "native_batch_norm", "native_group_norm")


@dataclass(frozen=True)
class Blocker:
    flow: Flow
    graph: Graph
    index: int
    parameters: frozenset[ParameterId]  # that lie behind it
    cancels: bool = False  # gradients of opposite sign meet; the node is the last that contributes one

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.index]

    @property
    def operation(self) -> str:
        return node_name(self.node.op)


def blockers(flow: Flow, graph: Graph, starved: set[ParameterId]) -> Iterator[Blocker]:
    """The nodes that were given a gradient, and passed on exactly zero towards these parameters."""

    def behind(starts: list[int]) -> frozenset[ParameterId]:
        idle = [start for start in starts if not flow.received[start]]
        nodes = graphs.upstream(graph, idle, lambda index: not flow.received[index])
        return frozenset(graphs.parameters_in(graph, nodes) & starved)

    for index, node in enumerate(graph.nodes):
        if flow.received[index]:
            edges = zip(node.inputs, flow.passed[index], strict=False)
            if parameters := behind([child for child, passed in edges if passed == 0]):
                yield Blocker(flow, graph, index, parameters)
    for index, senders in _senders(flow, graph).items():
        is_zero = flow.received[index] == 0 or graph.nodes[index].parameter in starved
        if is_zero and (parameters := behind([index])):
            yield Blocker(flow, graph, _latest(graph, senders), parameters, cancels=True)


def cancellations(flow: Flow, graph: Graph) -> Iterator[Blocker]:
    """Where only rounding error is left of a loss term's gradient, with the parameters that it reaches no other way."""
    for index, senders in _senders(flow, graph).items():
        received = flow.received[index]
        if len(senders) > 1 and received is not None and received <= ROUNDING * max(senders.values()):
            yield Blocker(flow, graph, _latest(graph, senders), _only_through(graph, index), cancels=True)
    for index, node in enumerate(graph.nodes):
        received, passed = flow.received[index], flow.passed[index]
        if node_name(node.op) in _NORMALISATIONS and received and passed and graph.nodes[node.inputs[0]].inputs:
            is_noise = passed[0] is not None and passed[0] <= ROUNDING / 10 * received
            if is_noise:
                own = graphs.parameters_in(graph, node.inputs[1:])
                yield Blocker(flow, graph, index, _only_through(graph, index) - own, cancels=True)


def _senders(flow: Flow, graph: Graph) -> dict[int, dict[int, float]]:
    """For each node, the consumers that sent it something other than zero, with the norms."""
    senders: dict[int, dict[int, float]] = {}
    for index, node in enumerate(graph.nodes):
        for child, passed in zip(node.inputs, flow.passed[index], strict=False):
            if passed:
                senders.setdefault(child, {})[index] = passed
    return senders


def _latest(graph: Graph, senders: dict[int, float]) -> int:
    return max(senders, key=lambda index: graph.nodes[index].order)


def _only_through(graph: Graph, barrier: int) -> frozenset[ParameterId]:
    """The parameters that the loss terms above a node reach only through it.

    The maximum that is subtracted for a stable softmax gets no gradient either, but what lies behind it does.
    """
    sums = terms.sums_in(graph)
    joins = {index for index in sums if graphs.is_scalar(graph.nodes[index])}
    above = graphs.downstream(graph, [barrier], lambda index: index not in joins) - {barrier}
    for index in joins:  # a sum in which the opposite terms themselves meet belongs to the term
        if sum(child in above or child == barrier for child in graph.nodes[index].inputs) > 1:
            above.add(index)
    otherwise = graphs.upstream(graph, above, lambda index: index != barrier)
    behind = graphs.upstream(graph, [barrier])
    return frozenset(graphs.parameters_in(graph, behind) - graphs.parameters_in(graph, otherwise))
