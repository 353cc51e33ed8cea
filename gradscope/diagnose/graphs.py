"""Questions about a recorded graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from gradscope.ops import Trait, of_node
from gradscope.record.graph import Graph, Node, ParameterId


def is_view(node: Node) -> bool:
    return of_node(node.op).has(Trait.VIEW)


def is_linear(node: Node) -> bool:
    """Whether a node only adds, scales by a constant or rearranges, so that no value affects its derivative."""
    op = of_node(node.op)
    if op.name in ("mul", "div"):
        return len(node.inputs) == 1
    return op.name in ("sum", "mean", "neg", "to_copy") or op.has(Trait.ADDITIVE | Trait.VIEW | Trait.REARRANGES)


def is_scalar(node: Node) -> bool:
    return node.shape is not None and math.prod(node.shape) == 1


def upstream(graph: Graph, starts: Iterable[int], through: Callable[[int], bool] = lambda _: True) -> set[int]:
    """The starts and all that they were computed from, going only into nodes that `through` accepts."""
    return _closure(starts, lambda index: graph.nodes[index].inputs, through)


def downstream(graph: Graph, starts: Iterable[int], through: Callable[[int], bool] = lambda _: True) -> set[int]:
    users = consumers(graph)
    return _closure(starts, lambda index: users[index], through)


def consumers(graph: Graph) -> list[list[int]]:
    users: list[list[int]] = [[] for _ in graph.nodes]
    for index, node in enumerate(graph.nodes):
        for child in node.inputs:
            users[child].append(index)
    return users


def parameters_in(graph: Graph, nodes: Iterable[int]) -> set[ParameterId]:
    return {parameter for index in nodes if (parameter := graph.nodes[index].parameter) is not None}


def border(graph: Graph, inside: set[int]) -> list[tuple[int, int]]:
    """The edges from a consumer outside a part to a node in it, the earliest consumer first."""
    edges = [
        (index, child)
        for index, node in enumerate(graph.nodes)
        if index not in inside
        for child in node.inputs
        if child in inside
    ]
    return sorted(edges, key=lambda edge: graph.nodes[edge[0]].order)


def entry_towards(graph: Graph, edges: list[tuple[int, int]], node: int) -> tuple[int | None, int]:
    """The first of a border's edges that leads to a node. Where a root lies inside the border, there is no consumer."""
    on_the_way = downstream(graph, [node])
    for consumer, producer in edges:
        if producer in on_the_way:
            return consumer, producer
    return None, next(root for root in graph.roots if root in on_the_way)


def _closure(starts: Iterable[int], onward: Callable[[int], Iterable[int]], through: Callable[[int], bool]) -> set[int]:
    found = set(starts)
    pending = list(found)
    while pending:
        for index in onward(pending.pop()):
            if index not in found and through(index):
                found.add(index)
                pending.append(index)
    return found
