"""What two trials are compared by, besides their peaks: the gradients, the buffers and the time of a step."""

from __future__ import annotations

import math
import statistics
import time
import zlib
from collections.abc import Sequence

from torch import Tensor

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.memory.modules import ModuleCalls
from gradscope.capture.memory.storages import Storages
from gradscope.capture.torchapi import allocator, readback
from gradscope.record.memory import GradientDigest
from gradscope.record.model import Record

MOST_DIGESTS = 200


class Stopwatch:
    """Counts the program's time, without that of gradscope's longer work."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._since = time.perf_counter()
        self.seconds = 0.0

    def pause(self) -> None:
        if self._storages.accelerator:
            allocator.wait_for(self._storages.accelerator)
        self.seconds += time.perf_counter() - self._since

    def resume(self) -> None:
        self._since = time.perf_counter()


class Outcome(Collector):
    def __init__(self, modules: ModuleCalls, stopwatch: Stopwatch) -> None:
        self._modules = modules
        self._stopwatch = stopwatch
        self._digests: list[GradientDigest] = []
        self._buffers = 0
        self._durations: list[float] = []

    def after_backward(self, call: BackwardCall) -> None:
        if len(self._digests) == MOST_DIGESTS:
            return
        read = call.gradient_norms()
        # Sorted, since a checkpoint may change the order in which the graph reaches its leaves.
        norms = sorted(filter(math.isfinite, read.norms))
        others = [None] * (len(read.norms) - len(norms))
        self._digests.append(GradientDigest(_checksum(read.gradients), (*norms, *others)))
        self._buffers = _checksum(self._modules.buffers())

    def iteration_ended(self, iteration: int) -> None:
        self._durations.append(self._stopwatch.seconds)
        self._stopwatch.seconds = 0.0

    def snapshot(self, record: Record) -> None:
        profile = record.memory
        if profile is None:
            return
        profile.modules, profile.gradients, profile.buffers = self._modules.facts, self._digests, self._buffers
        durations = self._durations[1:]  # the first includes the setup
        if not durations and self._durations and not profile.failed:
            durations = [self._stopwatch.seconds]
        profile.step_seconds = statistics.median(durations) if durations else None


def _checksum(tensors: Sequence[Tensor]) -> int:
    """Of the tensors' sums, in any order."""
    return zlib.crc32(" ".join(sorted(map(repr, readback.sums(tensors)))).encode())
