"""Searches the user's variables for those that keep many passes' nodes alive."""

from __future__ import annotations

import re
from collections import Counter

from torch import Tensor

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.graphs.archive import Archive
from gradscope.capture.graphs.snapshots import Snapshots
from gradscope.capture.stacks.variables import Variables
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.walk import walk
from gradscope.record.facts import Holder
from gradscope.record.graph import Graph

FEWEST_PASSES = 4
MEASURED_NODES = 5000
MEASURED_NAMES = 64
MOST_SEARCHES = 24  # of each kind, before the first backward call and again after it
HOLDERS_PER_SEARCH = 6

HeldTensors = list[tuple[Stamp, Tensor]]


class Holders:
    def __init__(
        self, context: Context, clock: Clock, variables: Variables, snapshots: Snapshots, archive: Archive
    ) -> None:
        self._context = context
        self._clock = clock
        self._variables = variables
        self._snapshots = snapshots
        self._archive = archive
        self._holders: dict[tuple[str, int], Holder] = {}
        self._searches: Counter[bool] = Counter()
        self.searches = 0

    def so_far(self) -> list[Holder]:
        return list(self._holders.values())

    def search(self, across_iterations: bool) -> None:
        # Unrolled loops pile nodes up until their first backward call, so they must not use up every search.
        allowed = 2 * MOST_SEARCHES if self._context.record.calls else MOST_SEARCHES
        if self._searches[across_iterations] >= allowed:
            self._context.gaps.note("holder-searches")
            return
        self._searches[across_iterations] += 1
        self.searches += 1
        with suspended():
            groups = list(self._held_tensors().items())
            measured = [self._measure(name, tensors) for name, tensors in groups[:MEASURED_NAMES]]
        measured = [(holder, graph) for holder, graph in measured if holder.repeats >= FEWEST_PASSES]
        if len(groups) > MEASURED_NAMES or len(measured) > HOLDERS_PER_SEARCH:
            self._context.gaps.note("holder-searches")
        for holder, graph in sorted(measured, key=lambda pair: -pair[0].repeats)[:HOLDERS_PER_SEARCH]:
            holder.graph = self._archive.keep(graph)
            self._holders[holder.name, holder.made] = holder

    def _held_tensors(self) -> dict[str, HeldTensors]:
        """The tensors whose lines have many live nodes, by name. The items of a list share one."""
        groups: dict[str, HeldTensors] = {}
        for name, tensor in self._variables.reachable():
            if not (issubclass(type(tensor), Tensor) and tensor.requires_grad):
                continue
            text = re.sub(r"\[\d+\]", "[...]", name.text)
            is_leaf = internals.grad_fn_of(tensor) is None and tensor.is_leaf
            if is_leaf and tensor.grad is not None and tensor.grad.requires_grad:
                text, tensor = f"{text}.grad", tensor.grad
            stamp = stamp_of(internals.grad_fn_of(tensor))
            if stamp and stamp.site.live_nodes() >= FEWEST_PASSES:
                groups.setdefault(text, []).append((stamp, tensor))
        return groups

    def _measure(self, name: str, tensors: HeldTensors) -> tuple[Holder, Graph]:
        roots = [internals.grad_fn_of(tensor) for _, tensor in tensors]
        graph = self._snapshots.graph_of(walk(roots, MEASURED_NODES), roots, MEASURED_NODES)
        operations = {(node.stack, node.order) for node in graph.nodes if node.order}
        runs_by_stack = Counter(stack for stack, _ in operations)
        newest = max((stamp for stamp, _ in tensors), key=lambda stamp: stamp.order)
        holder = Holder(
            name=name,
            made=newest.site.id,
            tensors=len(tensors),
            nodes=sum(node.parameter is None for node in graph.nodes),
            size=sum(saved.size for node in graph.nodes for saved in node.saved),
            repeats=runs_by_stack[newest.site.id],
            stacks=tuple(runs_by_stack),
            iteration=self._clock.iteration,
        )
        return holder, graph
