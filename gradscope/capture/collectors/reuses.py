"""Notes backward calls that run through nodes which are older than the latest update of a weight."""

from __future__ import annotations

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.record.facts import Reuse
from gradscope.record.model import Record

NOTED_VISITS = (2, 3, 8)  # a line's graph is taken anew as its old nodes reach each of these; the latest stays


class Reuses(Collector):
    hears_routine = False

    def __init__(self) -> None:
        self._reuses: dict[int, Reuse] = {}
        self._times_noted: dict[int, int] = {}
        self.count = 0

    def before_backward(self, call: BackwardCall) -> None:
        if call.nested or not call.revisited:
            return
        times = self._times_noted.get(call.site.id, 0)
        if times == len(NOTED_VISITS):
            return
        reused = [stamp.order for stamp in call.stamps if stamp.visits >= NOTED_VISITS[times]]
        if not reused:
            return
        updates = {leaf.id: leaf.updated for leaf, _ in call.reached}
        if min(reused) < max(updates.values(), default=0):
            self._times_noted[call.site.id] = times + 1
            self.count += 1
            self._reuses[call.site.id] = Reuse(call.keep(), updates)

    def snapshot(self, record: Record) -> None:
        record.reuses = list(self._reuses.values())
