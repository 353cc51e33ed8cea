"""The lives of gradients, kept as a tree of events with counts, so that a long run takes no more room."""

from __future__ import annotations

from collections.abc import Iterable

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.state import HistoryNode, Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.record.training import Event, EventKind, History

MOST_READS = 16  # in one history; the first of each kind after a change is kept beyond them
MOST_UPDATES_REPEATED = 3  # by one line in a row
UPDATES_BEFORE_CYCLE = 8  # from then on, a history takes only events that it does not hold yet
MOST_NODES = 20_000  # beyond them, events that change a gradient are kept without their lines
LONGEST_TIMELINE = 200
_READS = ("fetch", "read")
_UPDATES = ("step", "update")
_NO_LINE = 0  # the id of the empty stack


class Histories:
    def __init__(self, context: Context, clock: Clock) -> None:
        self._timeline = context.record.timeline
        self._gaps = context.gaps
        self._clock = clock
        self._nodes: list[HistoryNode] = []
        self._latest_in_timeline: object = None
        self.start = HistoryNode((), 0)

    def note(self, leaf: Leaf, kind: EventKind, site: CallSite, optimizer: int | None = None) -> None:
        following = leaf.history.onward.get((kind, site.id, optimizer))
        leaf.history = following or self._extend(leaf.history, Event(kind, site.id, optimizer))

    def note_unplaced(self, leaf: Leaf, kind: EventKind) -> None:
        """Note an event whose line is not known."""
        leaf.history = self._after_unplaced(leaf.history, kind, None)

    def note_all(self, leaves: Iterable[Leaf], kind: EventKind, site: CallSite, optimizer: int | None = None) -> None:
        """Note one event for many leaves, most of which share their history."""
        previous, following = None, self.start
        for leaf in leaves:
            if leaf.history is not previous:
                previous = leaf.history
                self.note(leaf, kind, site, optimizer)
                following = leaf.history
            leaf.history = following

    def end(self, leaves: Iterable[Leaf], cleared_at: CallSite | None = None) -> None:
        start = self.start
        previous = last = start
        for leaf in leaves:
            if leaf.history is start:
                continue
            if leaf.history is not previous:
                previous = leaf.history
                if cleared_at is not None:
                    self.note(leaf, "clear", cleared_at)
                last = leaf.history
            last.ended[leaf.id] += 1
            leaf.history = start
            leaf.ended_histories += 1

    def forget(self, leaf: Leaf) -> None:
        """End the history of a `.grad` tensor that went away unseen."""
        self.end([leaf])
        leaf.release_gradient()

    def note_in_timeline(self, kind: EventKind, site: CallSite, optimizer: int | None = None) -> None:
        entry = self._clock.iteration, kind, site, optimizer
        if entry == self._latest_in_timeline:
            return
        self._latest_in_timeline = entry
        if len(self._timeline) < LONGEST_TIMELINE:
            self._timeline.append((self._clock.iteration, Event(kind, site.id, optimizer)))
        else:
            self._gaps.note("timeline")

    def so_far(self, leaves: Iterable[Leaf]) -> list[History]:
        counts = {node: node.ended.copy() for node in self._nodes}
        for leaf in leaves:
            if leaf.history is not self.start:
                counts[leaf.history][leaf.id] += 1
        return [History(node.events, dict(count), node.iteration) for node, count in counts.items() if count]

    def _after_unplaced(self, node: HistoryNode, kind: EventKind, optimizer: int | None) -> HistoryNode:
        return node.onward.get((kind, _NO_LINE, optimizer)) or self._extend(node, Event(kind, _NO_LINE, optimizer))

    def _extend(self, node: HistoryNode, event: Event) -> HistoryNode:
        key = event.kind, event.stack, event.optimizer
        if _is_repeat(node.events, event):
            following = node
        elif event.kind in _READS and _has_enough_reads(node.events, event):
            self._gaps.note("gradient-reads")
            following = node
        elif len(self._nodes) >= MOST_NODES and event.stack != _NO_LINE:
            self._gaps.note("gradient-events")
            return self._after_unplaced(node, event.kind, event.optimizer)
        else:
            following = HistoryNode((*node.events, event), self._clock.iteration)
            self._nodes.append(following)
        node.onward[key] = following
        return following


def _is_repeat(events: tuple[Event, ...], event: Event) -> bool:
    """Whether an event tells nothing that the history does not hold."""
    updates = [index for index, earlier in enumerate(events) if earlier.kind in _UPDATES]
    if not updates or len(updates) >= UPDATES_BEFORE_CYCLE:
        return event in events
    since_update = events[updates[-1] :]
    if event == since_update[0]:
        was_refilled = any(earlier.kind == "backward" for earlier in since_update)
        return not was_refilled or len(updates) > MOST_UPDATES_REPEATED
    return event in since_update


def _has_enough_reads(events: tuple[Event, ...], read: Event) -> bool:
    """Whether a history is full of reads, and shows already that the gradient was read in its present state."""
    if sum(event.kind in _READS for event in events) < MOST_READS:
        return False
    for event in reversed(events):
        if event.kind == read.kind:
            return True
        if event.kind not in _READS:
            break
    return False
