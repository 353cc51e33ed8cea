"""Cuts a run into moments: one for each operation, node and step, and for the time between them."""

from __future__ import annotations

from typing import NamedTuple

from gradscope.capture.core.clock import Clock
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi.allocator import AllocatorLog
from gradscope.record.memory import Phase


class Activity(NamedTuple):
    """What the program does in a moment. Between operations it has neither a site nor a name."""

    phase: Phase
    site: CallSite | None = None
    op: str = ""
    is_own: bool = False  # gradscope is at work, and what it allocates does not count


class Moments:
    def __init__(self, clock: Clock, log: AllocatorLog) -> None:
        self._clock = clock
        self._log = log
        self.activities = [Activity("setup")]  # by moment, as is the next list
        self.iterations = [1]
        self.latest_work = 0  # the latest moment in which an operation, a node or a step began

    @property
    def now(self) -> int:
        return len(self.activities) - 1

    @property
    def activity(self) -> Activity:
        return self.activities[-1]

    def begin(self, activity: Activity) -> None:
        self.resume(activity)
        self.latest_work = self.now

    def resume(self, activity: Activity) -> None:
        self.activities.append(activity)
        self.iterations.append(self._clock.iteration)
        self._log.mark(self.now)
