"""Turns live autograd nodes into plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp, Stamps, stamp_of
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import cut_ids
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AccumulateGrad, AutogradNode
from gradscope.capture.torchapi.walk import MOST_NODES
from gradscope.record.graph import Graph, Node, Saved


class Snapshots:
    def __init__(self, context: Context, clock: Clock, stamps: Stamps, leaves: Leaves, naming: Naming) -> None:
        self._context = context
        self._clock = clock
        self._stamps = stamps
        self._leaves = leaves
        self._naming = naming

    def graph_of(self, nodes: list[AutogradNode], roots: list[AutogradNode], limit: int = MOST_NODES) -> Graph:
        """Describe the nodes, which keep their indices, and measure what the nodes of each line save."""
        indices = {node: index for index, node in enumerate(nodes)}
        counted_storages: set[int] = set()
        shared: dict[Any, Any] = {}  # equal tuples are stored once
        saved_bytes: Counter[CallSite] = Counter()
        with_saved: Counter[CallSite] = Counter()
        described = []
        for node in nodes:
            name = type(node).__name__
            inputs = tuple([indices[child] for child, _ in node.next_functions if child in indices])
            plain = Node(node.name() if name == "CppFunction" else name, 0, inputs)
            described.append(plain)
            if type(node) is AccumulateGrad:
                leaf = self._leaves.of(node.variable)
                plain.stack, plain.shape, plain.parameter = leaf.facts.born or 0, leaf.facts.shape, leaf.id
                plain.cuts = tuple(cut_ids(leaf.value.cut_bits))
                continue
            shape = next(iter(internals.output_shapes(node)), None)
            plain.shape = shared.setdefault(shape, shape)
            saved = self._saved_by(node, counted_storages)
            plain.saved = shared.setdefault(saved, saved)
            if stamp := stamp_of(node):
                self._copy_stamp(self._stamps.adopt(stamp), plain)
                if not stamp.freed:
                    with_saved[stamp.site] += 1
                    saved_bytes[stamp.site] += sum([tensor.size for tensor in saved])
        for site, count in with_saved.items():
            site.bytes_per_node = saved_bytes[site] // count
        self._naming.name_new_leaves()
        return Graph(described, tuple(indices[root] for root in dict.fromkeys(roots)), len(nodes) >= limit)

    def saved_tensors(self, node: AutogradNode) -> list[tuple[str, Tensor]]:
        return internals.saved_tensors(node, self._context.saved_hooks_used)

    def _copy_stamp(self, stamp: Stamp, node: Node) -> None:
        iteration = self._clock.iteration
        node.stack, node.order, node.visits = stamp.site.id, stamp.order, stamp.visits
        node.age = max(iteration - stamp.phase.iteration, 0)
        if stamp.cut_bits:
            node.cuts = tuple(cut_ids(stamp.cut_bits))
        if stamp.freed:
            node.freed_by, node.freed_age = stamp.freed[0].id, iteration - stamp.freed[1]

    def _saved_by(self, node: AutogradNode, counted_storages: set[int]) -> tuple[Saved, ...]:
        saved = []
        for slot, tensor in self.saved_tensors(node):
            storage, base = internals.storage_of(tensor), internals.base_of(tensor)
            size = 0
            if storage not in counted_storages and not isinstance(tensor if base is None else base, Parameter):
                size = internals.storage_size(tensor)
            counted_storages.add(storage)
            saved.append(Saved(slot, () if tensor.is_nested else tuple(map(int, tensor.shape)), size))
        return tuple(saved)
