"""Decides when a running process refreshes its record."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE_OF_RUN = 0.01
_FREE_SECONDS = 0.05  # so that the first iterations of a short run are not starved
_SLOW_CLOCK_SECONDS = 5.0
_LAST_MILESTONE = 8


class Pace:
    """Due at new facts, at iterations 1, 2, 4 and 8, and on a slow clock, while that stays a small share of the run."""

    def __init__(self, urgent: bool) -> None:
        self._urgent = urgent  # milestones go on doubling, and they and new facts are looked at whatever it costs
        self._started = self._last = time.monotonic()
        self._spent = 0.0
        self._fact_count = 0
        self._milestone = 1
        self._last_milestone = math.inf if urgent else _LAST_MILESTONE

    def is_due(self, iteration: int, fact_count: int) -> bool:
        now = time.monotonic()
        affordable = self._spent <= _FREE_SECONDS + _SHARE_OF_RUN * (now - self._started)
        if fact_count != self._fact_count or self._milestone <= iteration <= self._last_milestone:
            due = self._urgent or affordable
        else:
            due = affordable and now - self._last >= _SLOW_CLOCK_SECONDS
        if due:
            self._fact_count, self._milestone = fact_count, 1 << iteration.bit_length()
        return due

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._last = time.monotonic()
        self._spent += self._last - began
