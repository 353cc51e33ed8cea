"""Finds the line that initialised a weight with zeros."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.collectors.watching import NEVER, OperationCall, OperationCollector
from gradscope.capture.core.clock import Clock
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Value
from gradscope.capture.leaves.values import Values
from gradscope.record.model import Record
from gradscope.record.places import StackId

_FILLS = ("zero_", "fill_", "constant_")


class Fills(OperationCollector):
    def __init__(self, clock: Clock, values: Values, leaves: Leaves) -> None:
        self._clock = clock
        self._values = values
        self._leaves = leaves
        self._filled_at: dict[Value, StackId] = {}

    def watches(self, name: str) -> bool:
        return name in _FILLS

    def after_operation(self, call: OperationCall) -> int:
        if self._clock.iteration > 1:
            return NEVER
        target = call.argument(0, "tensor")
        value = self._values.get(target) if isinstance(target, Tensor) else None
        if value is not None:
            owner = value.base or value
            if isinstance(owner.tensor(), Parameter):
                self._filled_at[owner] = call.site.id
        return 1

    def snapshot(self, record: Record) -> None:
        for leaf in self._leaves.all:
            leaf.facts.filled = self._filled_at.get(leaf.value)
