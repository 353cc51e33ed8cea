"""Turns live autograd nodes into plain data."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from torch.nn import Parameter

from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.leaves.values import bits
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AccumulateGrad, AutogradNode
from gradscope.capture.torchapi.walk import MOST_NODES
from gradscope.record.graph import Graph, Node, Saved

if TYPE_CHECKING:
    from gradscope.capture.session import Session


def graph_of(session: Session, nodes: list[AutogradNode], roots: list[AutogradNode], limit: int = MOST_NODES) -> Graph:
    """Nodes keep their places in the list."""
    index = {node: place for place, node in enumerate(nodes)}
    iteration = session.clock.iteration
    counted: set[int] = set()
    shared: dict[Any, Any] = {}  # equal tuples are stored once
    sizes: Counter[CallSite] = Counter()
    intact: Counter[CallSite] = Counter()
    described = []
    for node in nodes:
        name = type(node).__name__
        inputs = tuple([index[child] for child, _ in node.next_functions if child in index])
        plain = Node(node.name() if name == "CppFunction" else name, 0, inputs)
        described.append(plain)
        if type(node) is AccumulateGrad:
            leaf = session.leaves.of(node.variable)
            plain.stack, plain.shape, plain.parameter = leaf.facts.born or 0, leaf.facts.shape, leaf.id
            plain.cuts = tuple(bits(leaf.value.cuts))
            continue
        shape = next(iter(internals.output_shapes(node)), None)
        plain.shape = shared.setdefault(shape, shape)
        saved = _saved_by(session, node, counted)
        plain.saved = shared.setdefault(saved, saved)
        if stamp := stamp_of(node):
            session.anomaly.own(stamp)
            plain.stack, plain.order, plain.visits = stamp.site.id, stamp.order, stamp.visits
            plain.age = max(iteration - stamp.phase.iteration, 0)
            if stamp.cuts:
                plain.cuts = tuple(bits(stamp.cuts))
            if stamp.freed:
                plain.freed_by, plain.freed_age = stamp.freed[0].id, iteration - stamp.freed[1]
            else:
                intact[stamp.site] += 1
                sizes[stamp.site] += sum([one.size for one in saved])
    for site, count in intact.items():
        site.bytes_per_node = sizes[site] // count
    session.leaves.name_new()
    return Graph(described, tuple(index[root] for root in dict.fromkeys(roots)), len(nodes) >= limit)


def _saved_by(session: Session, node: AutogradNode, counted: set[int]) -> tuple[Saved, ...]:
    saved = []
    for slot, tensor in internals.saved_tensors(node, session.saved_hooks_used):
        storage, base = internals.storage_of(tensor), internals.base_of(tensor)
        is_new = storage not in counted and not isinstance(tensor if base is None else base, Parameter)
        counted.add(storage)
        size = internals.storage_size(tensor) if is_new else 0
        saved.append(Saved(slot, () if tensor.is_nested else tuple(map(int, tensor.shape)), size))
    return tuple(saved)
