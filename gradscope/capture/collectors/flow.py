"""Measures the gradient at every node, in a line's first backward calls and then as their number doubles.

Measuring costs several steps of a graph with many small nodes. There most doublings are left out while the gradients
keep their size.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.core.context import Context
from gradscope.capture.graphs.archive import Archive
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.torchapi import internals, measures, readback
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.ops import Trait, of_node
from gradscope.record.flow import Flow, Norm, Units, rounded
from gradscope.record.graph import Backward
from gradscope.record.model import Record

MOST_NODES = 20_000
MOST_LINES = 16
FEW_NODES = 200
LONGEST_WAIT = 8  # as a factor of the number of calls
CHANGE_FACTOR = 10  # in the norm of any one gradient
LATEST_FLOWS = 3  # of each line, besides its first
_CHANNELS_FIRST = ("Convolution", "BatchNorm", "GroupNorm")

NodeGradients = tuple[Tensor | None, ...]


@dataclass
class _Pending:
    """One call's measurements, still on their device. Each norm is given by its place in `numbers`."""

    backward: Backward
    nodes: int
    scale: float
    numbers: list[Tensor] = field(default_factory=list)
    received: dict[int, list[int | None]] = field(default_factory=dict)
    passed: dict[int, list[list[int | None]]] = field(default_factory=dict)
    units: dict[int, tuple[int, int]] = field(default_factory=dict)  # their number, and the place of the blocked

    def add(self, number: Tensor | None) -> int | None:
        if number is None:
            return None
        self.numbers.append(number)
        return len(self.numbers) - 1

    def add_norms(self, gradients: NodeGradients) -> list[int | None]:
        return [self.add(measures.size_of(gradient)) for gradient in gradients if gradient is not None]


class _Measured(NamedTuple):
    calls: int  # that its line had made
    form: int
    norms: dict[int, float]  # by leaf


class GradientFlow(Collector):
    hears_routine = False

    def __init__(self, context: Context, archive: Archive) -> None:
        self._context = context
        self._archive = archive
        self._graphs: dict[int, int] = {}  # calls over the same operations and leaves share a graph
        self._pending: dict[BackwardCall, _Pending] = {}
        self._flows: dict[int, list[Flow]] = {}  # by line
        self._latest: dict[int, _Measured] = {}  # by line

    def before_backward(self, call: BackwardCall) -> None:
        if call.nested or call.number.bit_count() != 1 or internals.is_transformed() or self._can_wait(call):
            return
        is_new_line = call.site.id not in self._flows
        if len(call.nodes) > MOST_NODES or (is_new_line and len(self._flows) >= MOST_LINES):
            self._context.gaps.note("gradient-flow")
            return
        self._flows.setdefault(call.site.id, [])
        pending = _Pending(replace(call.facts, graph=self._graph_of(call)), len(call.nodes), call.loss_scale())
        for index, node in enumerate(call.nodes):
            if call.kinds[index] is not internals.AccumulateGrad:
                call.hook(node, partial(self._after_node, pending, node, index))
        self._pending[call] = pending
        call.cleanups.append(partial(self._pending.pop, call))

    def after_backward(self, call: BackwardCall) -> None:
        if pending := self._pending.get(call):
            readback.read_later(pending.numbers, partial(self._receive, pending))
            self._latest[call.site.id] = _Measured(call.number, call.form, _latest_norms(call))

    def iterations_merged(self) -> None:
        for flows in self._flows.values():
            for flow in flows:
                flow.backward.iteration = 1

    def snapshot(self, record: Record) -> None:
        flows = [flow for flows in self._flows.values() for flow in flows]
        record.flows = sorted(flows, key=lambda flow: flow.backward.iteration)

    def _can_wait(self, call: BackwardCall) -> bool:
        latest = self._latest.get(call.site.id)
        if latest is None or len(call.nodes) <= FEW_NODES or call.number >= LONGEST_WAIT * latest.calls:
            return False
        norms = _latest_norms(call)
        if call.form != latest.form or norms.keys() != latest.norms.keys():
            return False
        return all(old / CHANGE_FACTOR <= norms[leaf] <= old * CHANGE_FACTOR for leaf, old in latest.norms.items())

    def _graph_of(self, call: BackwardCall) -> int:
        indices = {node: index for index, node in enumerate(call.nodes)}
        edges = tuple(indices.get(child) for node in call.nodes for child, _ in node.next_functions)
        key = hash((call.form, edges, tuple(leaf.id for leaf, _ in call.reached)))
        if key not in self._graphs:
            self._graphs[key] = self._archive.keep(call.graph())
        return self._graphs[key]

    def _after_node(
        self, pending: _Pending, node: AutogradNode, index: int, results: NodeGradients, received: NodeGradients
    ) -> None:
        if not torch.compiler.is_compiling():
            with suspended():
                self._context.guarded(_measure, pending, node, index, results, received)

    def _receive(self, pending: _Pending, values: list[list[float]]) -> None:
        flows = self._flows[pending.backward.stack]
        flows.append(_flow_of(pending, values))
        del flows[1:-LATEST_FLOWS]


def _latest_norms(call: BackwardCall) -> dict[int, float]:
    return {leaf.id: leaf.facts.last_norm or 0.0 for leaf, _ in call.reached}


def _measure(
    pending: _Pending, node: AutogradNode, index: int, results: NodeGradients, received: NodeGradients
) -> None:
    pending.received[index] = pending.add_norms(received)
    edges = zip(node.next_functions, results, strict=False)
    pending.passed[index] = [pending.add_norms((result,)) for (child, _), result in edges if child is not None]
    if of_node(type(node).__name__).has(Trait.GATES) and received[0] is not None and results[0] is not None:
        axis = _unit_axis(node, received[0].dim())
        place = pending.add(measures.blocked_units(received[0], results[0], axis))
        if place is not None:
            pending.units[index] = received[0].shape[axis], place


def _unit_axis(node: AutogradNode, dimensions: int) -> int:
    """The axis of the features: the last after a linear layer, and the second after a convolution."""
    producer = type(node.next_functions[0][0]).__name__
    if dimensions > 2 and any(kind in producer for kind in _CHANNELS_FIRST):
        return 1
    if dimensions > 3 and not of_node(producer).has(Trait.VIEW):
        return 1
    return dimensions - 1


def _flow_of(call: _Pending, values: list[list[float]]) -> Flow:
    def norm_at(places: list[int | None]) -> Norm:
        known = [place for place in places if place is not None]
        if len(known) < len(places):
            return None
        return rounded(math.hypot(*(measures.norm_from(values[place]) for place in known)) / call.scale)

    flow = Flow(call.backward, [None] * call.nodes, [()] * call.nodes)
    for index, edges in call.passed.items():
        flow.received[index] = norm_at(call.received[index])
        flow.passed[index] = tuple(map(norm_at, edges))
    flow.units = {index: Units(total, int(values[place][0])) for index, (total, place) in call.units.items()}
    return flow
