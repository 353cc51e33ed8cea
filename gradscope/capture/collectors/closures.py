"""Notes gradients that are carried from one call of a step's closure into the next."""

from __future__ import annotations

from typing import NamedTuple

from torch.optim import LBFGS

from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.state import Leaf
from gradscope.record.places import StackId
from gradscope.record.updates import CarriedGradients


class _Counts(NamedTuple):
    """Of one leaf, when a closure returned."""

    ended_histories: int
    gradients: int


class Closures(Collector):
    def __init__(self, context: Context, clock: Clock) -> None:
        self._record = context.record
        self._clock = clock
        self._latest: dict[int, tuple[int, dict[Leaf, _Counts]]] = {}  # by optimizer, with its number of steps
        self._facts: dict[tuple[int, StackId], CarriedGradients] = {}

    def closure_returned(self, step: OptimizerStep) -> None:
        counts = {leaf: _Counts(leaf.ended_histories, leaf.facts.gradients) for leaf in step.members}
        steps, earlier = self._latest.get(step.id, (None, {}))
        self._latest[step.id] = step.facts.steps, {leaf: counts[leaf] for leaf in counts if leaf.history.filled}
        if steps != step.facts.steps:
            return
        carried = []
        for leaf, now in counts.items():
            before = earlier.get(leaf)
            if before and now.ended_histories == before.ended_histories and now.gradients > before.gradients:
                carried.append(leaf)
        if carried:
            self._note(step, carried)

    def _note(self, step: OptimizerStep, carried: list[Leaf]) -> None:
        calls = [event.stack for event in carried[0].history.events if event.kind == "backward"]
        if not calls:  # the script fills them in place itself
            return
        fact = self._facts.get((step.id, calls[-1]))
        if fact is None:
            is_lbfgs = isinstance(step.optimizer, LBFGS)
            fact = CarriedGradients(step.id, step.site.id, calls[-1], self._clock.iteration, is_lbfgs)
            self._facts[step.id, calls[-1]] = fact
            self._record.carried_gradients.append(fact)
        fact.calls += 1
        fact.parameters.update(leaf.id for leaf in carried)
