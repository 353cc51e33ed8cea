"""The learning rate that each parameter group was stepped with."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId


class RatePoint(Struct, frozen=True, array_like=True):
    step: int  # of the optimizer, from 1
    iteration: int
    rate: float


class GroupRate(Struct, omit_defaults=True):
    """One group of one optimizer. A group whose `lr` is missing, or lives on a device, has no entry."""

    optimizer: int
    group: int  # an index into `param_groups`
    parameters: tuple[ParameterId, ...]
    points: list[RatePoint]  # where it changed, from the first step on; thinned in a long run
    last: RatePoint  # the latest step
    highest: RatePoint  # the first step at that rate
    initial: float | None = None  # that a scheduler found, and multiplies
    rose_at: int = 0  # the latest step whose rate was above that of the step before it
    zero_since: int | None = None  # the step from which it has stayed at zero


class Scheduler(Struct, omit_defaults=True):
    kind: str
    optimizer: int
    born: StackId
    stepped: StackId | None = None
    steps: int = 0  # ReduceLROnPlateau is seen only when it lowers the rates
    last_epoch: int = 0  # its own count of its steps, when it was last seen
    optimizer_steps: int = 0  # at that time


def rate_of(rates: Iterable[GroupRate], parameter: ParameterId) -> GroupRate | None:
    """The group that stepped a parameter last."""
    holding = [rate for rate in rates if parameter in rate.parameters]
    return max(holding, key=lambda rate: rate.last.iteration, default=None)
