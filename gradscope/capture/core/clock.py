"""Counts operations and infers iterations.

An iteration ends when, after a backward call or an optimizer step, the program jumps back and builds new nodes.
"""

from __future__ import annotations

from typing import ClassVar

from gradscope.capture.stacks.sites import CallSite


class ForwardPhase:
    """The time between two backward calls, within one iteration."""

    __slots__ = ("iteration",)

    def __init__(self, iteration: int) -> None:
        self.iteration = iteration


class Clock:
    resume_at: ClassVar[int] = 0  # the nodes of an earlier trace may live on, and must seem older

    def __init__(self) -> None:
        self.order = Clock.resume_at
        self.iteration = 1
        self.phase = ForwardPhase(1)
        # The ids of this phase's results and used weights: operands that tell nothing new. A tensor that is older
        # cannot have one of these ids, and one that is newer and has no history loses it as it gets its `Value`.
        self.seen_tensor_ids: set[int] = set()
        self.backward_depth = 0
        self.last_update_site: CallSite | None = None  # the latest call that may have been the iteration's last
        self.unannounced: list[int] = []  # iterations that are over; nothing of ours may be raised from a stamp
        self.stopped_at: int | None = None
        self.by_hand = False
        self._closers: list[CallSite] = []
        self._loop_ends: set[CallSite] = set()
        self._jumps: dict[tuple[CallSite, CallSite], bool] = {}

    def next_phase(self) -> None:
        self.phase = ForwardPhase(self.iteration)
        self.seen_tensor_ids.clear()

    def may_close(self, site: CallSite) -> None:
        if not self.by_hand:
            self.last_update_site = site
            if site not in self._closers:
                self._closers.append(site)

    def iterations_ended_at(self, site: CallSite) -> int:
        """How many iterations are over, given that new work begins at `site`."""
        if self.last_update_site is None or self.backward_depth or not self._jumped_back(self.last_update_site, site):
            return 0
        # One loop's last pass and the next loop's first have no jump between them.
        earlier = [
            last_update_site
            for last_update_site in self._closers
            if last_update_site in self._loop_ends and last_update_site is not self.last_update_site
        ]
        return 2 if any(not self._jumped_back(last_update_site, site) for last_update_site in earlier) else 1

    def end(self, count: int = 1) -> None:
        if self.iteration not in self.unannounced:
            self.unannounced += range(self.iteration, self.iteration + count)

    def stop_at(self, iteration: int) -> None:
        self.stopped_at, self.last_update_site = iteration, None
        self.unannounced.clear()

    def has_closed(self, site: CallSite) -> bool:
        return not self.backward_depth and site in self._closers

    def advance(self) -> None:
        if self.last_update_site is not None:
            self._loop_ends.add(self.last_update_site)
        self.iteration += 1
        self.next_phase()
        self.last_update_site = None
        self._closers.clear()

    def _jumped_back(self, earlier: CallSite, later: CallSite) -> bool:
        jumped = self._jumps.get((earlier, later))
        if jumped is None:
            jumped = True
            for (code, position, offset), (later_code, later_position, later_offset) in zip(
                earlier.path, later.path, strict=False
            ):
                if code != later_code:
                    break
                if position != later_position:
                    jumped = later_offset < offset
                    break
            jumped = self._jumps[earlier, later] = jumped or _calls_back(earlier, later)
        return jumped


def _calls_back(earlier: CallSite, later: CallSite) -> bool:
    """Whether a framework that made the backward call has entered the user's code again, by whichever branch."""
    outer, inner = earlier.stack.frames, later.stack.frames
    return len(inner) > len(outer) and inner[: len(outer)] == outer
