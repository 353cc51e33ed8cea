"""Finds the weights that are loaded, filled with one number or converted to half precision before training."""

from __future__ import annotations

import torch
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
_CASTS = ("to", "type", "half", "bfloat16")


class Initialisation(OperationCollector):
    def __init__(self, clock: Clock, values: Values, leaves: Leaves) -> None:
        self._clock = clock
        self._values = values
        self._leaves = leaves
        self._filled_at: dict[Value, StackId] = {}
        self._cast_at: dict[Value, StackId] = {}
        self._loaded: set[Value] = set()  # a model is usually loaded before its parameters have entries

    def watches(self, name: str) -> bool:
        return name in _FILLS or name in _CASTS or name == "copy_"

    def after_operation(self, call: OperationCall) -> int:
        if self._clock.iteration > 1:
            return NEVER
        target = call.argument(0, "tensor")
        value = self._values.get(target) if isinstance(target, Tensor) else None
        owner = value and (value.base or value)
        if owner is None or not isinstance(owner.tensor(), Parameter):
            return 1
        if call.name == "copy_":
            if "loading" in call.site.stack.within:
                self._loaded.add(owner)
        elif call.name in _FILLS:
            self._filled_at[owner] = call.site.id
        elif getattr(call.result, "dtype", None) in {torch.float16, torch.bfloat16} - {target.dtype}:
            self._cast_at[owner] = call.site.id
        return 1

    def snapshot(self, record: Record) -> None:
        for leaf in self._leaves.all:
            leaf.facts.filled, leaf.facts.cast = self._filled_at.get(leaf.value), self._cast_at.get(leaf.value)
            born = leaf.value.site  # `load_state_dict(assign=True)` makes new parameters
            if leaf.value in self._loaded or (born is not None and "loading" in born.stack.within):
                leaf.facts.loaded = True
