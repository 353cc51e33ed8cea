"""What steps and clips did to the weights and their gradients."""

from __future__ import annotations

from msgspec import Struct

from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId


class Changes(Struct, frozen=True, array_like=True):
    """Counts among a fixed sample of a weight's elements."""

    with_gradient: int  # their gradient was not zero in this step
    by_step: int  # of those, the ones that this step changed
    since_start: int  # of those, the ones that differ from their value before the first step


class StepEffect(Struct, omit_defaults=True):
    """One step that was measured."""

    optimizer: int
    step: int
    iteration: int
    rates: dict[int, float]  # by group
    changes: dict[ParameterId, Changes] = {}


class WriteAfterStep(Struct, omit_defaults=True):
    """A line outside any optimizer that writes to weights between their steps."""

    stack: StackId
    optimizer: int
    iteration: int  # of the first write
    parameters: set[ParameterId]
    writes: int = 0  # how many of the gaps between steps it wrote in
    first_step: int = 0  # that it came after
    last_step: int = 0
    # For each write that was measured: the share of the weights that it kept, if it blended them with values that never
    # change; None if it did something else. It is 0 for a plain copy of those values.
    kept: list[float | None] = []
    used_before: bool = False  # a layer ran between the step and a measured write
    perturbed: StackId | None = None  # a line that wrote to the same weights between a backward call and the step


class CarriedGradients(Struct, omit_defaults=True):
    """Calls of a closure that added to the gradients of the call before them, within one step."""

    optimizer: int
    step: StackId
    backward: StackId
    iteration: int  # of the first such call
    is_lbfgs: bool  # the optimizer is torch's L-BFGS, or derives from it
    calls: int = 0
    parameters: set[ParameterId] = set()


class Clip(Struct, omit_defaults=True):
    """The calls of `clip_grad_norm_` from one place."""

    stack: StackId
    iteration: int  # of the first call
    limit: float | None  # the lowest `max_norm`; None for infinity
    calls: int = 0
    empty: int = 0  # the latest calls in a row that were given no tensor
    without_gradient: int = 0  # calls whose tensors all lacked a `.grad`
    parameters: set[ParameterId] = set()
