"""Finds out whether each weight has changed since training began."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.torchapi import readback
from gradscope.record.model import Record

CHECKED_STEPS = 2  # of each optimizer; later checks come as the number of iterations doubles


class Movement(Collector):
    def __init__(self) -> None:
        self._watched: set[Leaf] = set()
        self._unmoved: dict[Leaf, str] = {}  # with their first fingerprints

    def watch(self, weights: Iterable[tuple[Leaf, Tensor]]) -> None:
        """Take the first fingerprint of those that have none."""
        new = {leaf: tensor for leaf, tensor in weights if leaf not in self._watched}
        if new:
            self._watched.update(new)
            self._unmoved.update(zip(new, readback.fingerprints(list(new.values())), strict=True))

    def before_backward(self, call: BackwardCall) -> None:
        self.watch(call.reached)

    def before_step(self, step: OptimizerStep) -> None:
        if not self._watched.issuperset(step.members):
            self.watch(zip(step.members, step.parameters, strict=True))

    def after_step(self, step: OptimizerStep) -> None:
        if step.facts.steps <= CHECKED_STEPS:
            self._check()

    def iteration_ended(self, iteration: int) -> None:
        if iteration.bit_count() == 1:
            self._check()

    def snapshot(self, record: Record) -> None:
        self._check()

    def _check(self) -> None:
        alive = {}
        for leaf, first in list(self._unmoved.items()):
            tensor = leaf.value.tensor()
            if tensor is None or leaf.facts.instances > 1 or not first:
                self._unmoved.pop(leaf, None)
            else:
                alive[leaf] = tensor
        for leaf, fingerprint in zip(alive, readback.fingerprints(list(alive.values())), strict=True):
            if fingerprint and fingerprint != self._unmoved.get(leaf, fingerprint):
                leaf.facts.moved = True
                self._unmoved.pop(leaf, None)
