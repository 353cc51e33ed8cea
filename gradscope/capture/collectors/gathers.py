"""Follows values through `all_gather`, whose results have no `grad_fn`."""

from __future__ import annotations

from torch import Tensor

from gradscope.capture.collectors.watching import NEVER, OperationCall, OperationCollector
from gradscope.capture.core.clock import Clock
from gradscope.capture.leaves.values import Values
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.torchapi.arguments import tensors_in

_KEYWORDS = {  # of the results and of the input
    "all_gather": ("tensor_list", "tensor"),
    "all_gather_into_tensor": ("output_tensor", "input_tensor"),
    "all_gather_single": ("output_tensor", "input_tensor"),
}


class Gathers(OperationCollector):
    def __init__(self, clock: Clock, values: Values, cuts: Cuts) -> None:
        self._clock = clock
        self._values = values
        self._cuts = cuts

    def watches(self, name: str) -> bool:
        return name in _KEYWORDS

    def after_operation(self, call: OperationCall) -> int:
        results, sent = _KEYWORDS[call.name]
        tensor = call.argument(1, sent)
        if not isinstance(tensor, Tensor) or "function" in call.site.stack.within:
            return NEVER  # a custom Function has a backward of its own
        value = self._values.get(tensor)
        bits = self._cuts.gather("all_gather", call.site, tensor, value.cut_bits if value else 0)
        if bits:
            for result in tensors_in([call.argument(0, results)], []):
                copy = self._values.ensure(result)
                copy.cut_bits = bits
                if copy.base:
                    copy.base.cut_bits |= bits
        return self._clock.iteration
