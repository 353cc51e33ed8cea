"""Decides which iterations `--sample` observes in full. It knows nothing of torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

FIRST_ITERATIONS = 16  # are always observed
WINDOW = 8  # iterations in a row with nothing new; a leak needs 5 to show, and a reused graph 3
LONGEST_WINDOW = 32  # for graphs whose size never settles
FIRST_SCHEDULED = 64  # windows then lie around each power of two, when the collectors measure the most
LEAD = 4  # of a window's iterations come before the one that it is for
MOST_SIGNATURES = 1024


class Schedule:
    def __init__(self, wanted: Iterable[int]) -> None:
        """`wanted` are iterations that must be observed."""
        self._wanted = sorted(wanted, reverse=True)
        self._scheduled = FIRST_SCHEDULED
        self._window_start = 1
        self._window_end = FIRST_ITERATIONS
        self._quiet_since = 0
        self._patience = 0  # quiet iterations that must pass before a new signature wakes it again
        self._signatures: set[Hashable] = set()  # since the latest window began
        self._sites: set[Hashable] = set()
        self._switches: Counter[Hashable] = Counter()
        self.is_wake_due = False
        self.closed_windows: list[tuple[int, int]] = []

    def note_call(self, site: Hashable, nodes: int, iteration: int, is_quiet: bool) -> None:
        """A backward call or a step, with the number of nodes that were made since the one before."""
        signature = site, nodes
        if signature in self._signatures:
            return
        if len(self._signatures) < MOST_SIGNATURES:
            self._signatures.add(signature)
        if site not in self._sites:
            self._sites.add(site)
            self.note_change(iteration, is_quiet)
        elif not is_quiet:
            longest = self._window_start + LONGEST_WINDOW - 1
            if iteration > self._window_start + 1:  # the first two iterations of a window show what is usual
                self._window_end = max(self._window_end, min(iteration + WINDOW, longest))
        elif iteration - self._quiet_since >= self._patience:
            self._patience = 2 * max(self._patience, LONGEST_WINDOW)
            self.is_wake_due = True

    def note_switch(self, site: Hashable, iteration: int, is_quiet: bool) -> None:
        """A switch between train and eval mode. Some loops make one in every iteration, so their worth halves."""
        self._switches[site] += 1
        if self._switches[site].bit_count() == 1:
            self.note_change(iteration, is_quiet)

    def note_change(self, iteration: int, is_quiet: bool) -> None:
        """The program does a new thing, which deserves a whole window."""
        if is_quiet:
            self.is_wake_due = True
        else:
            self._window_end = max(self._window_end, iteration + WINDOW - 1)

    def should_observe(self, iteration: int, stride: int) -> bool:
        """Whether to observe from this iteration on, given that the next chance to switch may be `stride` later."""
        while self._next_target() - LEAD < iteration + stride:
            self._window_end = max(self._window_end, self._take_target() + WINDOW - LEAD - 1)
        return self.is_wake_due or iteration <= self._window_end

    def open_window(self, iteration: int) -> None:
        self._window_start, self.is_wake_due = iteration, False
        self._window_end = max(self._window_end, iteration + WINDOW - 1)
        self._signatures.clear()

    def close_window(self, last_iteration: int) -> None:
        self.closed_windows.append((self._window_start, last_iteration))
        self._quiet_since = last_iteration + 1

    def observed(self, iterations: int, is_quiet: bool) -> list[tuple[int, int]]:
        if is_quiet or iterations < self._window_start:
            return self.closed_windows.copy()
        return [*self.closed_windows, (self._window_start, iterations)]

    def _next_target(self) -> int:
        return min([self._scheduled, *self._wanted[-1:]])

    def _take_target(self) -> int:
        target = self._next_target()
        if target == self._scheduled:
            self._scheduled *= 2
        else:
            self._wanted.pop()
        return target
