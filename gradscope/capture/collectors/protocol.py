"""The rare events that every collector can hear of. What happens for each operation is called directly instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from torch import Tensor
from torch.optim import Optimizer

from gradscope.capture.core.context import Context
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.record import training
from gradscope.record.model import Record


class OptimizerStep(Struct):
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
    """Fills one part of the record. It overrides the events that it needs, which come under `suspended()`.

    Most events of a run are routine: a backward call or a step that repeats the previous one, or the end of an
    iteration whose number is no power of two. A collector that has no use for those is spared them.
    """

    hears_routine = True
    on_hearing_changed: Callable[[], None] | None = None

    def hear_routine(self, wanted: bool) -> None:
        if wanted != self.hears_routine:
            self.hears_routine = wanted
            if self.on_hearing_changed is not None:
                self.on_hearing_changed()

    def before_backward(self, call: BackwardCall) -> None:
        """The graph has been walked, and the engine is about to run. This includes nested calls."""

    def after_backward(self, call: BackwardCall) -> None:
        """A call of the script's own has returned, and `call.gradients` is known."""

    def backward_failed(self, call: BackwardCall, error: Exception) -> None:
        """The engine raised."""

    def step_begins(self, step: OptimizerStep) -> None:
        """`step()` has been called, and its closure has not run. It is not counted yet, nor `with_gradient` known."""

    def closure_returned(self, step: OptimizerStep) -> None:
        """A step has called its closure, as it may do many times. It is not counted yet, nor `with_gradient` known."""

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
        self._note_internal_error = context.note_internal_error
        self._collectors = collectors
        self._routine_listeners: dict[str, list[Any]] = {}
        self.before_backward: Callable[[BackwardCall, bool], None] = self._routine_teller("before_backward")
        self.after_backward: Callable[[BackwardCall, bool], None] = self._routine_teller("after_backward")
        self.step_begins: Callable[[OptimizerStep, bool], None] = self._routine_teller("step_begins")
        self.before_step: Callable[[OptimizerStep, bool], None] = self._routine_teller("before_step")
        self.after_step: Callable[[OptimizerStep, bool], None] = self._routine_teller("after_step")
        self.iteration_ended: Callable[[int, bool], None] = self._routine_teller("iteration_ended")
        self.backward_failed: Callable[[BackwardCall, Exception], None] = self._teller("backward_failed")
        self.closure_returned: Callable[[OptimizerStep], None] = self._teller("closure_returned")
        self.weights_written: Callable[[list[Leaf], CallSite], None] = self._teller("weights_written")
        self.iterations_merged: Callable[[], None] = self._teller("iterations_merged")
        self.snapshot: Callable[[Record], None] = self._teller("snapshot")
        for collector in collectors:
            collector.on_hearing_changed = self._routine_listeners.clear

    def _listeners(self, event: str) -> list[Any]:
        methods = [getattr(collector, event) for collector in self._collectors]
        return [method for method in methods if method.__func__ is not getattr(Collector, event)]

    def _teller(self, event: str) -> Callable[..., None]:
        listeners = self._listeners(event)

        def tell(*arguments: Any) -> None:
            for listener in listeners:
                try:
                    listener(*arguments)
                except Exception as error:
                    self._note_internal_error(error)

        return tell

    def _routine_teller(self, event: str) -> Callable[[Any, bool], None]:
        everyone, by_event = self._listeners(event), self._routine_listeners

        def tell(subject: Any, is_routine: bool) -> None:
            listeners = by_event.get(event) if is_routine else everyone
            if listeners is None:
                listeners = by_event[event] = [method for method in everyone if method.__self__.hears_routine]
            for listener in listeners:
                try:
                    listener(subject)
                except Exception as error:
                    self._note_internal_error(error)

        return tell
