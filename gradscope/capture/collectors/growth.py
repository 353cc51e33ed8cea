"""Counts live nodes by line, and finds out who holds them when they pile up."""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.graphs.snapshots import graph_of
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.stacks.variables import reachable
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.walk import walk
from gradscope.record.facts import Holder, LiveNodes
from gradscope.record.graph import Graph

if TYPE_CHECKING:
    from gradscope.capture.session import Session

SMALLEST_PILE = 8  # nodes of one line, within an iteration
SHORTEST_GROWTH = 5  # iterations
SURVEYED_NODES = 5000
MOST_SURVEYS = 24  # of each kind
HOLDERS_PER_SURVEY = 6


@dataclass
class Trend:
    live: int = 0
    made: int = 0
    rising: int = 0
    level: int = 0
    surveyed: int = 0  # how many were alive at the latest survey
    pile: LiveNodes | None = None


class Growth:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._trends: dict[CallSite, Trend] = {}
        self._active: dict[CallSite, Trend] = {}
        self._holders: dict[tuple[str, int], Holder] = {}
        self._surveys: Counter[bool] = Counter()

    @property
    def surveys(self) -> int:
        return self._surveys.total()

    def watch(self, site: CallSite) -> Trend:
        trend = self._active.get(site)
        if trend is None:
            trend = self._active[site] = self._trends.setdefault(site, Trend())
        return trend

    def check(self, site: CallSite) -> None:
        """Called now and then as a line makes nodes, for loops that have no backward call to end an iteration."""
        trend, live = self.watch(site), site.live_nodes()
        if site.walked or site.accumulators:
            site.check_at = sys.maxsize
            return
        site.check_at = site.made + max(1, min(SMALLEST_PILE - live, 4), live // 8)
        if live >= SMALLEST_PILE:
            self._note_pile(site, trend, live)
            if trend.surveyed < SMALLEST_PILE - 2 or trend.surveyed * 4 <= live <= 64:
                self._survey(across_iterations=False)

    def after_iteration(self) -> tuple[int, int]:
        """The live nodes, and about how many bytes they hold."""
        nodes = size = 0
        survey = False
        for site, trend in list(self._active.items()):
            intact = site.nodes_with_saved()
            live, made = intact + site.freed_nodes(), site.made - trend.made
            nodes += live
            size += intact * site.bytes_per_node
            if live > trend.live:
                trend.rising, trend.level = trend.rising + 1, 0
                if trend.rising >= 3:
                    pile = self._note_pile(site, trend, live)
                    passes = live / max(made, 1)
                    was_due = pile.rising >= SHORTEST_GROWTH and pile.passes >= SHORTEST_GROWTH - 1
                    is_due = trend.rising >= SHORTEST_GROWTH and passes >= SHORTEST_GROWTH - 1
                    survey |= is_due and (not was_due or trend.rising == 4 * SHORTEST_GROWTH > pile.rising)
                    pile.rising, pile.passes, pile.level = max(pile.rising, trend.rising), max(pile.passes, passes), 0
            elif live < trend.live:
                trend.rising = trend.level = 0
            elif made and trend.pile and trend.rising >= 3:
                trend.level += 1
                trend.pile.level = trend.level
            elif not (made or live):
                del self._active[site]
                site.check_at = 0
            trend.live, trend.made = live, site.made
        if survey:
            self._survey(across_iterations=True)
        return nodes, size

    def live(self) -> tuple[int, int]:
        sites = list(self._active)
        return sum(site.live_nodes() for site in sites), sum(
            one.nodes_with_saved() * one.bytes_per_node for one in sites
        )

    def so_far(self) -> tuple[list[LiveNodes], list[Holder]]:
        piles = []
        for site, trend in list(self._trends.items()):
            if pile := trend.pile:
                pile.made, pile.walked, pile.rewalked = site.made, site.walked, site.rewalked
                pile.accumulators = site.accumulators
                pile.peak, pile.bytes_per_node = max(pile.peak, site.live_nodes()), site.bytes_per_node
                piles.append(pile)
        return piles, list(self._holders.values())

    def _note_pile(self, site: CallSite, trend: Trend, live: int) -> LiveNodes:
        if trend.pile is None:
            trend.pile = LiveNodes(site.id, iteration=self._session.clock.iteration - max(trend.rising - 1, 0))
        if live >= trend.pile.peak:
            trend.pile.peak, trend.pile.freed = live, site.freed_nodes()
        return trend.pile

    def _survey(self, across_iterations: bool) -> None:
        session = self._session
        for site, trend in self._active.items():
            trend.surveyed = max(trend.surveyed, site.live_nodes())
        self._surveys[across_iterations] += 1
        # Unrolled loops look like piles until their first backward, so they must not use up every survey.
        if self._surveys[across_iterations] > MOST_SURVEYS * (2 if session.record.calls else 1):
            self._surveys[across_iterations] -= 1
            return
        with internals.unobserved():
            groups: dict[str, list[tuple[Stamp, Tensor]]] = {}
            for name, found in reachable(session.user.frames(sys._getframe())):
                if issubclass(type(found), Tensor) and found.requires_grad:
                    held = [(name.text, found)]
                    if found.is_leaf and found.grad is not None and found.grad.requires_grad:
                        held = [(f"{name.text}.grad", found.grad)]
                    for text, tensor in held:
                        stamp = stamp_of(internals.history_of(tensor))
                        if stamp and stamp.site.live_nodes() >= SHORTEST_GROWTH - 1:
                            groups.setdefault(re.sub(r"\[\d+\]", "[...]", text), []).append((stamp, tensor))
            holders = [self._measure(name, group) for name, group in list(groups.items())[:64]]
        for holder, graph in sorted(holders, key=lambda pair: -pair[0].repeats)[:HOLDERS_PER_SURVEY]:
            if holder.repeats >= SHORTEST_GROWTH - 1:
                holder.graph = session.archive.keep(graph)
                self._holders[holder.name, holder.made] = holder

    def _measure(self, name: str, group: list[tuple[Stamp, Tensor]]) -> tuple[Holder, Graph]:
        session = self._session
        roots = [internals.history_of(tensor) for _, tensor in group]
        nodes = walk(roots, SURVEYED_NODES)
        graph = graph_of(session, nodes, roots, SURVEYED_NODES)
        calls = Counter(stack for stack, _ in {(node.stack, node.order) for node in graph.nodes if node.order})
        newest = max(group, key=lambda pair: pair[0].order)[0]
        holder = Holder(
            name=name,
            made=newest.site.id,
            tensors=len(group),
            nodes=sum(node.parameter is None for node in graph.nodes),
            size=sum(saved.size for node in graph.nodes for saved in node.saved),
            repeats=calls[newest.site.id],
            stacks=tuple(calls),
            iteration=session.clock.iteration,
        )
        return holder, graph
