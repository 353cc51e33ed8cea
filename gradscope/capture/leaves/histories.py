"""The lives of gradients, kept as a tree of events with counts, so that a long run takes no more room."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradscope.record.training import Event, EventKind, History

if TYPE_CHECKING:
    from gradscope.capture.leaves.registry import Leaf
    from gradscope.capture.session import Session
    from gradscope.capture.stacks.sites import CallSite

LONGEST_HISTORY = 32
MOST_TRAILS = 20_000
LONGEST_TIMELINE = 200
_UPDATES = ("step", "update")


class HistoryNode:
    def __init__(self, events: tuple[Event, ...], iteration: int) -> None:
        self.events = events
        self.iteration = iteration
        self.filled = any(event.kind in ("backward", "assign", "overwritten") for event in events)
        self.onward: dict[tuple[str, int, int | None], HistoryNode] = {}
        self.ended: defaultdict[int, int] = defaultdict(int)


class Histories:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.start = HistoryNode((), 0)
        self._trails: list[HistoryNode] = []
        self._latest: object = None
        self.leaves: list[Leaf] = []

    def note(self, leaf: Leaf, kind: EventKind, site: CallSite, optimizer: int | None = None) -> None:
        trail = leaf.history
        leaf.history = trail.onward.get((kind, site.id, optimizer)) or self._extend(
            trail, Event(kind, site.id, optimizer)
        )

    def note_all(self, leaves: Iterable[Leaf], kind: EventKind, site: CallSite, optimizer: int | None = None) -> None:
        """A model's parameters mostly share one trail."""
        previous, following = None, self.start
        for leaf in leaves:
            if leaf.history is not previous:
                previous = leaf.history
                self.note(leaf, kind, site, optimizer)
                following = leaf.history
            leaf.history = following

    def end(self, leaves: Iterable[Leaf], kind: EventKind | None, site: CallSite) -> None:
        start = self.start
        begun = [leaf for leaf in leaves if leaf.history is not start]
        if kind is not None:
            self.note_all(begun, kind, site)
        for leaf in begun:
            leaf.history.ended[leaf.id] += 1
            leaf.history = start

    def note_in_timeline(self, kind: EventKind, site: CallSite, optimizer: int | None = None) -> None:
        timeline = self._session.record.timeline
        entry = self._session.clock.iteration, kind, site, optimizer
        if entry != self._latest and len(timeline) < LONGEST_TIMELINE:
            timeline.append((entry[0], Event(kind, site.id, optimizer)))
        self._latest = entry

    def so_far(self) -> list[History]:
        counts = {trail: trail.ended.copy() for trail in self._trails}
        for leaf in self.leaves:
            if leaf.history is not self.start:
                counts[leaf.history][leaf.id] += 1
        return [History(trail.events, dict(count), trail.iteration) for trail, count in counts.items() if count]

    def _extend(self, trail: HistoryNode, event: Event) -> HistoryNode:
        events = trail.events
        updates = [index for index, old in enumerate(events) if old.kind in _UPDATES]
        repeat = event in (events[updates[-1] :] if updates else events)
        if repeat and updates and event == events[updates[-1]]:
            repeat = not any(old.kind == "backward" for old in events[updates[-1] :]) or len(updates) > 3
        full = len(events) >= LONGEST_HISTORY or len(self._trails) >= MOST_TRAILS
        if repeat or (full and event.kind != "clear"):
            following = trail
        else:
            following = HistoryNode((*events, event), self._session.clock.iteration)
            self._trails.append(following)
        trail.onward[event.kind, event.stack, event.optimizer] = following
        return following
