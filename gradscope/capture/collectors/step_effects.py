"""Counts the elements that a step changes: as the number of steps doubles, and whenever a rate changes tenfold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import sub
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradscope.capture.collectors.movement import Movement
from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.torchapi import digests, internals, readback
from gradscope.record.updates import Changes, StepEffect

RATE_FACTOR = 10
MOST_STEPS_FOR_RATES = 24  # of one optimizer
MOST_FIRST_STEPS = 64  # later optimizers are measured from their second step, since no rule rests on one alone


class _Samples(NamedTuple):
    parameter: int
    first: Tensor
    before: Tensor
    after: Tensor
    gradient: Tensor


class StepEffects(Collector):
    hears_routine = False

    def __init__(self, context: Context, clock: Clock, movement: Movement) -> None:
        self._effects = context.record.step_effects
        self._gaps = context.gaps
        self._clock = clock
        self._movement = movement
        self._measured_rates: dict[int, dict[int, float]] = {}  # by optimizer, at its latest measured step
        self._steps_for_rates: Counter[int] = Counter()
        self._running: dict[int, tuple[StepEffect, dict[Leaf, Tensor]]] = {}  # with the samples before the step
        self._first: dict[Leaf, Tensor] = {}

    def first_sample(self, leaf: Leaf) -> Tensor | None:
        """A sample of a weight before its first step."""
        return self._first.get(leaf)

    def step_begins(self, step: OptimizerStep) -> None:
        number = step.facts.steps + 1
        rates = step.rates
        self._running.pop(step.id, None)
        if number.bit_count() != 1 and not self._is_due_for_rates(step.id, rates):
            return
        self._measured_rates[step.id] = rates
        samples = {}
        for leaf, tensor in zip(step.members, step.parameters, strict=True):
            is_trained = tensor.requires_grad or tensor.grad is not None
            if is_trained and leaf.facts.instances == 1 and (before := digests.sample(tensor)) is not None:
                samples[leaf] = before
        self._running[step.id] = StepEffect(step.id, number, self._clock.iteration, rates), samples

    def after_step(self, step: OptimizerStep) -> None:
        if step.id not in self._running:
            return
        effect, samples = self._running.pop(step.id)
        if effect.step != step.facts.steps:  # that step raised
            return
        step.facts.keeps_own_state = _keeps_own_state(step.optimizer)
        if effect.step == 1 and step.id >= MOST_FIRST_STEPS:
            for leaf, sample in samples.items():
                self._first.setdefault(leaf, sample)
            return
        self._effects.append(effect)
        self._movement.check(step.members)
        groups: dict[object, list[_Samples]] = {}
        for leaf, tensor in zip(step.members, step.parameters, strict=True):
            before = samples.get(leaf)
            if before is None or not tensor.is_leaf:
                continue
            first = self._first.get(leaf)
            if first is None or not digests.are_alike(first, before):
                first = self._first[leaf] = before
            after, gradient = digests.sample(tensor), digests.sample(tensor.grad)
            if after is None or gradient is None or not digests.are_alike(after, before):
                continue
            if gradient.numel() == after.numel():
                kind = after.device, after.dtype, gradient.dtype
                groups.setdefault(kind, []).append(_Samples(leaf.id, first, before, after, gradient))
        for group in groups.values():
            _count_changes(effect, group)

    def _is_due_for_rates(self, optimizer: int, rates: dict[int, float]) -> bool:
        measured = self._measured_rates.get(optimizer, rates)
        if rates == measured or all(_are_near(rate, measured.get(group, rate)) for group, rate in rates.items()):
            return False
        self._steps_for_rates[optimizer] += 1
        if self._steps_for_rates[optimizer] > MOST_STEPS_FOR_RATES:
            self._gaps.note("step-effects")
            return False
        return True


def _keeps_own_state(optimizer: Optimizer) -> bool:
    if str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim."):
        return False
    extras = [value for name, value in vars(optimizer).items() if name not in ("defaults", "param_groups")]
    return any(isinstance(value, Tensor) or (isinstance(value, (dict, list)) and value) for value in extras)


def _are_near(rate: float, other: float) -> bool:
    return rate == other or (rate < other * RATE_FACTOR and other < rate * RATE_FACTOR)


def _count_changes(effect: StepEffect, group: list[_Samples]) -> None:
    """Count for all the weights at once: running totals are taken at the end of each sample."""
    parameters, *columns = zip(*group, strict=True)
    with internals.no_autocast():  # it refuses to join the other half-precision type
        first, before, after, gradient = map(torch.cat, columns)
    pushed = (gradient != 0) & gradient.isfinite()  # a scaler may skip the step for a gradient that is not finite
    totals = torch.stack([pushed, pushed & (after != before), pushed & (after != first)], 1).cumsum(
        0, dtype=torch.int32
    )
    ends = accumulate(samples.after.numel() for samples in group)
    readback.read_later([totals[end - 1] for end in ends], partial(_note_changes, effect, parameters))


def _note_changes(effect: StepEffect, parameters: Sequence[int], totals: list[list[int]]) -> None:
    for parameter, (earlier, later) in zip(parameters, pairwise([[0, 0, 0], *totals]), strict=True):
        effect.changes[parameter] = Changes(*map(sub, later, earlier))
