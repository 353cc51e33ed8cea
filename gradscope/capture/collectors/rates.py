"""Notes the learning rate of each group at each step."""

from __future__ import annotations

import math
from numbers import Real

from torch import Tensor
from torch.optim import Optimizer

from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.torchapi import readback
from gradscope.record.rates import GroupRate, RatePoint

MOST_POINTS = 64  # of one group


class LearningRates(Collector):
    def __init__(self, context: Context, clock: Clock) -> None:
        self._rates = context.record.rates
        self._clock = clock
        self._groups: dict[tuple[int, int], GroupRate] = {}
        self._spacing: dict[tuple[int, int], int] = {}  # the fewest steps between two points

    def step_begins(self, step: OptimizerStep) -> None:
        number, start = step.facts.steps + 1, 0
        for index, group in enumerate(step.optimizer.param_groups):
            end = start + len(group["params"])
            rate = step.rates.get(index)
            if rate is not None:
                key, point = (step.id, index), RatePoint(number, self._clock.iteration, rate)
                if key not in self._groups:
                    self._groups[key] = GroupRate(
                        step.id, index, (), [point], point, point, rate_in(group, "initial_lr")
                    )
                    self._rates.append(self._groups[key])
                facts = self._groups[key]
                if len(facts.parameters) != end - start or number.bit_count() == 1:
                    facts.parameters = tuple(leaf.id for leaf in step.members[start:end])
                self._note(key, facts, point)
            start = end

    def _note(self, key: tuple[int, int], facts: GroupRate, point: RatePoint) -> None:
        if point.rate > facts.last.rate:
            facts.rose_at = point.step
        if point.rate > facts.highest.rate:
            facts.highest = point
        if point.rate:
            facts.zero_since = None
        elif facts.zero_since is None:
            facts.zero_since = point.step
        facts.last = point
        latest = facts.points[-1]
        if point.rate != latest.rate and point.step - latest.step >= self._spacing.get(key, 1):
            facts.points.append(point)
            if len(facts.points) > MOST_POINTS:
                facts.points = facts.points[::2]
                self._spacing[key] = point.step // len(facts.points)


def rates_of(optimizer: Optimizer) -> dict[int, float]:
    """The learning rates that can be read, by group."""
    rates = {}
    for index, group in enumerate(optimizer.param_groups):
        if (rate := rate_in(group)) is not None:
            rates[index] = rate
    return rates


def rate_in(group: dict[str, object], key: str = "lr") -> float | None:
    """A group's learning rate; None if it has none, or if reading it would wait for a device."""
    rate = group.get(key)
    if type(rate) is float:
        return rate if math.isfinite(rate) else None
    if isinstance(rate, Tensor) and rate.is_cpu and rate.numel() == 1:
        rate = readback.read([rate.reshape(())])[0]
    if isinstance(rate, Real):
        return float(rate) if math.isfinite(rate) else None
    return None
