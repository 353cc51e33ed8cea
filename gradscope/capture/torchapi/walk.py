"""Walks `next_functions`, without recursion."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from gradscope.capture.torchapi.internals import AccumulateGrad, AutogradNode

MOST_NODES = 2_000_000


def walk(roots: Iterable[AutogradNode], limit: int = MOST_NODES) -> list[AutogradNode]:
    """The nodes under the roots, nearest first. The list keeps their wrappers, and so their identities, stable."""
    nodes = list(dict.fromkeys(roots))
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
        if len(nodes) >= limit:
            break
    return nodes


def leaves_under(root: AutogradNode, limit: int) -> list[Tensor]:
    return [node.variable for node in walk([root], limit) if type(node) is AccumulateGrad]


def leading_to(nodes: list[AutogradNode], edges: set[tuple[AutogradNode, int]]) -> set[AutogradNode]:
    """The nodes that run when gradients are wanted along these edges only."""
    consumers: dict[AutogradNode, list[AutogradNode]] = {}
    pending = []
    for node in nodes:
        for edge in node.next_functions:
            consumers.setdefault(edge[0], []).append(node)
            if edge in edges:
                pending.append(node)
    running: set[AutogradNode] = set()
    while pending:
        node = pending.pop()
        if node not in running:
            running.add(node)
            pending += consumers.get(node, ())
    return running
