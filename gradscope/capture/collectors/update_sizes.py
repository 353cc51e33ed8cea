"""Measures how far an update moves each weight, whether an optimizer or the script itself makes it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.core.clock import Clock
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals, measures, readback
from gradscope.record.flow import UpdateSizes
from gradscope.record.model import Record


class _Before(NamedTuple):
    sample: Tensor
    updated: int  # `Leaf.updated` when it was taken


class UpdateSizeMeter(Collector):
    """Copies a sample of each weight as the number of backward calls doubles, and compares it after the next update."""

    hears_routine = False

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._before: dict[Leaf, _Before] = {}
        self._measured: list[UpdateSizes] = []
        self._is_due = False  # a backward call has taken samples, and no update has followed
        self._has_written = False

    def before_backward(self, call: BackwardCall) -> None:
        if not call.nested and call.number.bit_count() == 1 and not internals.is_transformed():
            self._is_due = True
            self.hear_routine(True)
            self._sample(call.receivers)

    def before_step(self, step: OptimizerStep) -> None:
        if self._is_due:  # shards, master weights and those inside a reentrant checkpoint are not in the graph
            stepped = set(step.with_gradient)
            self._sample(pair for pair in zip(step.members, step.parameters, strict=True) if pair[0] in stepped)

    def after_step(self, step: OptimizerStep) -> None:
        self._has_written = self.hears_routine

    def weights_written(self, weights: list[Leaf], site: CallSite) -> None:
        self._has_written = self.hears_routine

    def iteration_ended(self, iteration: int) -> None:
        if self._has_written:
            self._is_due = self._has_written = False
            self._compare(iteration)
            self.hear_routine(bool(self._before))

    def iterations_merged(self) -> None:
        for measured in self._measured:
            measured.iteration = 1

    def snapshot(self, record: Record) -> None:
        self._compare(self._clock.iteration)
        readback.deliver()
        record.update_sizes = self._measured.copy()

    def _sample(self, weights: Iterable[tuple[Leaf, Tensor]]) -> None:
        for leaf, tensor in weights:
            if leaf not in self._before and (sample := measures.sample_of(tensor)) is not None:
                self._before[leaf] = _Before(sample, leaf.updated)

    def _compare(self, iteration: int) -> None:
        factors, tensors = {}, []
        for leaf, (before, updated) in list(self._before.items()):
            if leaf.updated == updated or self._before.pop(leaf, None) is None:  # another thread may have taken it
                continue
            tensor = leaf.value.tensor()
            after = None if tensor is None else measures.sample_of(tensor)
            if (
                tensor is not None
                and after is not None
                and (after.shape, after.device) == (before.shape, before.device)
            ):
                factors[leaf.id] = math.sqrt(max(tensor.numel() / after.numel(), 1))
                tensors += [after - before, before]
        if tensors:
            readback.read_later(internals.foreach_norm(tensors), partial(self._receive, iteration, factors))

    def _receive(self, iteration: int, factors: dict[int, float], norms: list[float]) -> None:
        sizes = {
            leaf: (float(f"{change * factor:.4g}"), float(f"{weight * factor:.4g}"))
            for (leaf, factor), change, weight in zip(factors.items(), norms[::2], norms[1::2], strict=True)
            if math.isfinite(change + weight)
        }
        if sizes:
            self._measured.append(UpdateSizes(iteration, sizes))
