"""Notices an operation without a graph that makes NaN or inf out of finite numbers, such as `x / x.std()`."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial

from torch import Tensor

from gradscope.capture.collectors.finiteness import Finiteness
from gradscope.capture.core.context import Context
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.guard import suspended

MOST_UNREAD = 8  # tests of one line that wait on a device; a loop without backward calls would pile them up


class Constants:
    def __init__(self, context: Context, cuts: Cuts, finiteness: Finiteness) -> None:
        self._context = context
        self._cuts = cuts
        self._finiteness = finiteness
        self._unread: Counter[CallSite] = Counter()

    def test(self, op: str, site: CallSite, inputs: list[Tensor], output: Tensor) -> int:
        """Give the bit of a cut by which to follow the result, or 0 if it is harmless."""
        if self._finiteness.weights_are_bad or self._context.thread.stepping is not None or internals.is_transformed():
            return 0
        with suspended():
            if not output.is_cpu:
                return self._test_later(op, site, inputs, output)
            values = readback.readable(output)
            if values is None or readback.has_finite_sum_on_cpu(values):
                return 0
            on_cpu = [tensor for tensor in inputs if tensor.is_cpu]
            if readback.all_finite([output]) or not readback.all_finite(on_cpu):
                return 0
        return self._cuts.nonfinite_constant(op, site, is_confirmed=True)

    def _test_later(self, op: str, site: CallSite, inputs: list[Tensor], output: Tensor) -> int:
        """Follow the result in any case, and confirm the cut when its values arrive."""
        if readback.readable(output) is None or not output.numel():
            return 0
        bit = self._cuts.nonfinite_constant(op, site, is_confirmed=False)
        if self._unread[site] >= MOST_UNREAD:
            self._context.gaps.note("nan-scans")
            return bit
        self._unread[site] += 1
        peaks = readback.peaks_on_device([output, *inputs])
        readback.read_later(list(peaks.values()), partial(self._conclude, site, bit))
        return bit

    def _conclude(self, site: CallSite, bit: int, peaks: list[float]) -> None:
        self._unread[site] = 0
        result, *operands = peaks
        if not math.isfinite(result) and all(map(math.isfinite, operands)):
            self._cuts.confirm(bit)
