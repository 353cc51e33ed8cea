"""Keeps the graph of a backward call whose loss or gradient norm is far above those just before it."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.core.context import Context
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.record.flow import Jump, rounded

# These only choose what is kept for `why`. No finding rests on them.
WINDOW = 20  # calls
FEWEST_CALLS = 5
ABOVE_HIGHEST = 3
ABOVE_MEDIAN = 5
FREE_JUMPS = 3  # a later one is kept only if it is the largest so far
MOST_JUMPS = 10


class Jumps(Collector):
    def __init__(self, context: Context) -> None:
        self._jumps = context.record.jumps
        self._gaps = context.gaps
        self._losses: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._norms: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))

    def after_backward(self, call: BackwardCall) -> None:
        scale, losses, read = call.loss_scale(), call.losses(), call.gradient_norms()
        loss = _rise(self._losses[call.site.id], abs(losses[0]) / scale) if losses else None
        norm = _rise(self._norms[call.site.id], math.hypot(*read.norms) / scale)
        if not (loss or norm):
            return
        sizes = zip(read.leaves, read.norms, strict=True)
        jump = Jump(call.facts, loss, norm, {leaf.id: rounded(size / scale) for leaf, size in sizes if leaf})
        is_largest = all(jump.factor > earlier.factor for earlier in self._jumps)
        if len(self._jumps) < FREE_JUMPS or (is_largest and len(self._jumps) < MOST_JUMPS):
            jump.backward = call.keep()
            self._jumps.append(jump)
        else:
            self._gaps.note("spikes")


def _rise(window: deque[float], value: float) -> tuple[float, float] | None:
    """Add a value to the window. Returns the usual value and this one, if it stands out."""
    if not 0 < value < math.inf:
        return None
    rise = None
    if len(window) >= FEWEST_CALLS and value > ABOVE_HIGHEST * window[-1] and value > ABOVE_HIGHEST * max(window):
        usual = statistics.median(window)
        if value > ABOVE_MEDIAN * usual:
            rise = usual, value
    window.append(value)
    return rise
