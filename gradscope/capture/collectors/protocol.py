"""The rare events that every collector can hear of. What happens for each operation is called directly instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradscope.capture.core.context import Context
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.record import training
from gradscope.record.model import Record


@dataclass(slots=True)
class OptimizerStep:
    """One call of `optimizer.step()`. It holds tensors, so a collector must not keep it."""

    id: int  # of the optimizer
    facts: training.Optimizer
    optimizer: Optimizer
    site: CallSite
    members: list[Leaf]
    parameters: list[Tensor]  # the members' tensors
    with_gradient: list[Leaf]
    rates: dict[int, float]  # by group, as the step began


class Collector:
    """Fills one part of the record. It overrides the events that it needs, which come under `suspended()`."""

    def before_backward(self, call: BackwardCall) -> None:
        """The graph has been walked, and the engine is about to run. This includes nested calls."""

    def after_backward(self, call: BackwardCall) -> None:
        """A call of the script's own has returned, and `call.gradients` is known."""

    def backward_failed(self, call: BackwardCall, error: Exception) -> None:
        """The engine raised."""

    def step_begins(self, step: OptimizerStep) -> None:
        """`step()` has been called, and its closure has not run. It is not counted yet, nor `with_gradient` known."""

    def before_step(self, step: OptimizerStep) -> None:
        """A step is about to run. With a closure its gradients are not known yet, so this comes when it has run."""

    def after_step(self, step: OptimizerStep) -> None:
        """A step has run."""

    def weights_written(self, weights: list[Leaf], site: CallSite) -> None:
        """An operation outside any optimizer's step wrote to these leaves."""

    def iteration_ended(self, iteration: int) -> None:
        """An iteration is over. The clock still shows it."""

    def iterations_merged(self) -> None:
        """The script has begun to mark iterations by hand, so all that came before was the first."""

    def snapshot(self, record: Record) -> None:
        """Put what has been gathered so far into this shallow copy of the record."""


class Collectors:
    """Tells each event to the collectors in their order. An error in one does not keep it from the others."""

    def __init__(self, context: Context, collectors: Sequence[Collector]) -> None:
        self._context = context
        self._collectors = collectors
        self.before_backward: Callable[[BackwardCall], None] = self._teller("before_backward")
        self.after_backward: Callable[[BackwardCall], None] = self._teller("after_backward")
        self.backward_failed: Callable[[BackwardCall, Exception], None] = self._teller("backward_failed")
        self.step_begins: Callable[[OptimizerStep], None] = self._teller("step_begins")
        self.before_step: Callable[[OptimizerStep], None] = self._teller("before_step")
        self.after_step: Callable[[OptimizerStep], None] = self._teller("after_step")
        self.weights_written: Callable[[list[Leaf], CallSite], None] = self._teller("weights_written")
        self.iteration_ended: Callable[[int], None] = self._teller("iteration_ended")
        self.iterations_merged: Callable[[], None] = self._teller("iterations_merged")
        self.snapshot: Callable[[Record], None] = self._teller("snapshot")

    def _teller(self, event: str) -> Callable[..., None]:
        unheard = getattr(Collector, event)
        listeners = [getattr(collector, event) for collector in self._collectors]
        listeners = [listener for listener in listeners if listener.__func__ is not unheard]
        note_internal_error = self._context.note_internal_error

        def tell(*arguments: Any) -> None:
            for listener in listeners:
                try:
                    listener(*arguments)
                except Exception as error:
                    note_internal_error(error)

        return tell
