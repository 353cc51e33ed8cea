"""Finds out whether each weight has changed since training began, from a hash of all its bits."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.core.clock import Clock
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.torchapi import digests, internals, readback
from gradscope.record.model import Record

CHECKED_STEPS = 2  # of each optimizer; later checks come as the number of iterations doubles


class Movement(Collector):
    hears_routine = False

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._watched: set[Leaf] = set()
        self._unmoved: dict[Leaf, Tensor] = {}  # with their first fingerprints
        self._checked_at: dict[Leaf, tuple[int, int]] = {}  # the iteration and `Leaf.updated` at the latest check

    def watch(self, weights: Iterable[tuple[Leaf, Tensor]]) -> None:
        """Take the first fingerprint of those that have none."""
        for leaf, tensor in weights:
            if leaf in self._watched or internals.is_transformed():
                continue
            self._watched.add(leaf)
            leaf.facts.dtype = str(tensor.dtype).removeprefix("torch.")
            if (fingerprint := digests.fingerprint(tensor)) is not None:
                self._unmoved[leaf] = fingerprint

    def before_backward(self, call: BackwardCall) -> None:
        self.watch(call.reached)

    def before_step(self, step: OptimizerStep) -> None:
        if not self._watched.issuperset(step.members):
            weights = zip(step.members, step.parameters, strict=True)
            self.watch((leaf, tensor) for leaf, tensor in weights if tensor.requires_grad or tensor.grad is not None)
            if not self._watched.issuperset(step.members):  # a frozen one may be unfrozen at any step
                self.hear_routine(True)

    def after_step(self, step: OptimizerStep) -> None:
        if step.facts.steps <= CHECKED_STEPS:
            self.check(step.members)

    def iteration_ended(self, iteration: int) -> None:
        if iteration.bit_count() == 1:
            self.check([leaf for leaf in self._unmoved if self._checked_at.get(leaf) != (iteration, leaf.updated)])

    def snapshot(self, record: Record) -> None:
        self.check(list(self._unmoved))
        readback.deliver()

    def check(self, leaves: list[Leaf]) -> None:
        """Compare these weights with their first fingerprints, unless they are known to have moved."""
        for leaf in leaves:
            first = self._unmoved.get(leaf)
            if first is None:
                continue
            tensor = leaf.value.tensor()
            if tensor is None or leaf.facts.instances > 1:
                del self._unmoved[leaf]
                continue
            now = digests.fingerprint(tensor)
            if now is not None:
                self._checked_at[leaf] = self._clock.iteration, leaf.updated
                readback.read_later([first, now], partial(self._note, leaf, self._clock.iteration))

    def _note(self, leaf: Leaf, iteration: int, fingerprints: list[int]) -> None:
        first, now = fingerprints
        facts = leaf.facts
        facts.starts_at_zero = first == 0
        if now != first:
            facts.moved = True
            self._unmoved.pop(leaf, None)
        elif not facts.moved:
            facts.unmoved_until = iteration
