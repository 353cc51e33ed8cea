"""Cuts the places where history is dropped. A set of marks is an int with one bit for each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.snapshots import graph_of
from gradscope.capture.leaves.naming import is_evaluating
from gradscope.capture.leaves.values import bits
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.walk import leaves_under, walk
from gradscope.record.facts import Cut, CutKind

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_MARKS = 4096
SOURCE_SEARCHES = (1, 2, 16, 256)  # the occurrences at which the graph behind a cut is walked
SOURCE_SEARCH_NODES = 20_000
MOST_PICTURES, PICTURE_NODES = 12, 200


class Cuts:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._marks = session.record.cuts
        self._ids: dict[tuple[str, int], int] = {}
        self._pictures = 0
        self.computed = 0  # the marks of cuts that took a computed value, and not a leaf's or a gradient's
        self._kin: dict[int, set[int]] = {}  # by mark: when the values that it last cut were made

    def occur(self, kind: CutKind, op: str, site: CallSite) -> int:
        """The id of a mark that has just happened; -1 when there is no room for it."""
        index = self._ids.get((kind, site.id))
        if index is None:
            if len(self._marks) >= MOST_MARKS:
                self._session.limit(
                    "cuts", f"history was dropped at more than {MOST_MARKS:,} places: later ones are not followed"
                )
                return -1
            index = self._ids[kind, site.id] = len(self._marks)
            self._marks.append(Cut(kind, op, site.id))
        mark, clock = self._marks[index], self._session.clock
        mark.order, mark.iteration = clock.order, clock.iteration
        mark.count += 1
        return index

    def cut(self, kind: CutKind, op: str, site: CallSite, tensors: list[Tensor]) -> int:
        """Note that values were taken from these tensors without their history, and give the mark's bit."""
        index = self.occur(kind, op, site)
        if index < 0:
            return 0
        mark = self._marks[index]
        if mark.count == 1:
            mark.evaluating = is_evaluating()
        for tensor in tensors:
            self._add_source(index, tensor)
        if kind in ("grad-mode", "sample"):
            switch = self._session.thread.switch
            mark.switch = switch.id if switch else None
        return 1 << index

    def go_on(self, head: int, op: str, site: CallSite, weights: list[Tensor]) -> int:
        """With grad mode off, a further layer joins a value that is already cut. A deep model must not use up marks."""
        has_room = len(self._marks) < MOST_MARKS // 2 or ("grad-mode", site.id) in self._ids
        index = self.occur("grad-mode", op, site) if has_room else head
        if index != head:
            self._marks[index].head = head
        for weight in weights:
            self._add_source(index, weight)
        return 1 << index

    def _add_source(self, index: int, tensor: Tensor) -> None:
        mark, leaves = self._marks[index], self._session.leaves
        node = internals.history_of(tensor)
        if node is None:
            base = internals.base_of(tensor)
            mark.sources.add(leaves.of(tensor if base is None else base).id)
            return
        mark.from_history = True
        self.computed |= (mark.kind != "gradient") << index
        if mark.kind in ("detach", "data"):
            difference = node.name().startswith("Sub")
            kin = [node, *(child for child, _ in node.next_functions if difference)]
            self._kin[index] = {stamp.order for stamp in map(stamp_of, kin) if stamp}
        if mark.graph is None and self._pictures < MOST_PICTURES and self._session.sites.stacks[mark.stack].frames:
            self._pictures += 1
            graph = graph_of(self._session, walk([node], PICTURE_NODES), [node], PICTURE_NODES)
            mark.graph = self._session.archive.keep(graph)
        if mark.count in SOURCE_SEARCHES:
            mark.sources.update(leaves.of(leaf).id for leaf in leaves_under(node, SOURCE_SEARCH_NODES))

    def escape(self, op: str, site: CallSite, tensor: Tensor, carried: int) -> None:
        """A value left torch, as a Python number or a NumPy array."""
        if tensor.requires_grad:
            self.cut("escape", op, site, [tensor])
        elif (index := self.occur("escape", op, site)) >= 0 and self._marks[index].count in SOURCE_SEARCHES:
            self._marks[index].after.update(bits(carried))

    def note_sum(self, marks: int, orders: set[int]) -> None:
        """Constants with these marks were added to the values made at `orders`."""
        for index in bits(marks):
            if not orders.isdisjoint(self._kin.get(index, ())):
                self._marks[index].straight_through = True
