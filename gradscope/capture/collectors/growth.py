"""Counts the live nodes of each line, and keeps the numbers of lines at which they pile up."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from operator import attrgetter

from gradscope.capture.collectors.holders import Holders
from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.core.clock import Clock
from gradscope.capture.stacks.sites import CallSite, CallSites, count_tokens
from gradscope.record.facts import LiveNodes
from gradscope.record.model import Record

# These only keep the record small and ration the searches. They lie below what any rule reports.
FEWEST_NODES = 8  # of one line, within an iteration
SHORTEST_RISE = 3  # iterations
RISES_TO_SEARCH = (5, 20)  # iterations
PASSES_TO_SEARCH = 4
MOST_NODES_TO_SEARCH_AGAIN = 64
LONGEST_SERIES = 16
_made_by = attrgetter("made")

Saving = dict[CallSite, int]
"""The nodes of each line that backward has not freed."""


@dataclass
class _Trend:
    live: int = 0  # at the end of the latest iteration
    rising: int = 0  # iterations since the number last fell, in which it grew
    level: int = 0
    searched: int = 0  # how many were alive at the latest search for holders
    searches: int = 0  # across iterations
    facts: LiveNodes | None = None


class Growth(Collector):
    def __init__(self, clock: Clock, sites: CallSites, holders: Holders) -> None:
        self._clock = clock
        self._active = sites.active
        self._holders = holders
        self._trends: dict[CallSite, _Trend] = {}
        self._made: dict[CallSite, int] = {}  # up to the end of the latest iteration
        self._settled_counts: tuple[list[CallSite], list[int]] | None = None
        self.at_iteration_end: tuple[int, Saving] = 0, {}  # as from `live`

    def check(self, site: CallSite) -> None:
        """Look at a line as it makes nodes, for loops that have no backward call to end an iteration."""
        self._active[site] = None
        trend, live = self._trend(site), site.live_nodes()
        if site.walked or site.accumulators:
            site.check_at = sys.maxsize
            return
        site.check_at = site.made + max(1, min(FEWEST_NODES - live, 4), live // 8)
        if live >= FEWEST_NODES:
            self._note(site, trend, live)
            if trend.searched < FEWEST_NODES - 2 or trend.searched * 4 <= live <= MOST_NODES_TO_SEARCH_AGAIN:
                self._search(across_iterations=False)

    def iteration_ended(self, iteration: int) -> None:
        """No trend changes while the numbers of live nodes stay as they were."""
        sites = list(self._active)
        counts = sites, count_tokens(sites)
        if counts != self._settled_counts or iteration.bit_count() == 1:
            self._follow_trends(iteration)
            has_risen = any(trend.facts and trend.facts.rising for trend in list(self._trends.values()))
            self._settled_counts = None if has_risen else counts
        self._made.update(zip(sites, map(_made_by, sites), strict=True))

    def _follow_trends(self, iteration: int) -> None:
        nodes = 0
        saving: Saving = {}
        is_search_due = False
        for site in list(self._active):
            trend = self._trends.get(site) or self._trend(site)
            live, made = site.live_nodes(), site.made - self._made.get(site, 0)
            nodes += live
            if live and (with_saved := site.nodes_with_saved()):
                saving[site] = with_saved
            if live > trend.live:
                is_search_due |= self._note_rise(site, trend, live, made)
            elif live < trend.live:
                trend.rising = trend.level = 0
            elif made and trend.facts and trend.rising >= SHORTEST_RISE:
                trend.level += 1
                trend.facts.level = trend.level
            elif not (made or live):
                self._active.pop(site, None)
                site.check_at = 0
            if trend.facts and trend.facts.rising:
                _extend_series(trend.facts.series, iteration, live)
            trend.live = live
        self.at_iteration_end = nodes, saving
        if is_search_due:
            self._search(across_iterations=True)

    def live(self) -> tuple[int, Saving]:
        """How many nodes are alive now, and which of them still have their saved tensors."""
        sites = list(self._active)
        nodes = sum(site.live_nodes() for site in sites)
        return nodes, {site: count for site in sites if (count := site.nodes_with_saved())}

    def snapshot(self, record: Record) -> None:
        record.live_nodes = []
        for site, trend in list(self._trends.items()):
            if facts := trend.facts:
                facts.made, facts.walked, facts.rewalked = site.made, site.walked, site.rewalked
                facts.accumulators, facts.bytes_per_node = site.accumulators, site.bytes_per_node
                facts.peak = max(facts.peak, site.live_nodes())
                record.live_nodes.append(facts)
        record.holders = self._holders.so_far()

    def _trend(self, site: CallSite) -> _Trend:
        return self._trends.setdefault(site, _Trend())

    def _note_rise(self, site: CallSite, trend: _Trend, live: int, made: int) -> bool:
        """Note an iteration in which a line's nodes grew in number. Returns whether to search for their holders."""
        trend.rising, trend.level = trend.rising + 1, 0
        passes = live / max(made, 1)
        if trend.rising < SHORTEST_RISE or passes < SHORTEST_RISE - 1:
            return False
        facts = self._note(site, trend, live)
        facts.rising, facts.passes, facts.level = max(facts.rising, trend.rising), max(facts.passes, passes), 0
        if trend.searches == len(RISES_TO_SEARCH):
            return False
        is_due = trend.rising >= RISES_TO_SEARCH[trend.searches] and passes >= PASSES_TO_SEARCH
        if is_due:
            trend.searches += 1
        return is_due

    def _note(self, site: CallSite, trend: _Trend, live: int) -> LiveNodes:
        if trend.facts is None:
            trend.facts = LiveNodes(site.id, iteration=self._clock.iteration - max(trend.rising - 1, 0))
        if live >= trend.facts.peak:
            trend.facts.peak, trend.facts.freed = live, site.freed_nodes()
        return trend.facts

    def _search(self, across_iterations: bool) -> None:
        for site in list(self._active):
            trend = self._trend(site)
            trend.searched = max(trend.searched, site.live_nodes())
        self._holders.search(across_iterations)


def _extend_series(series: list[tuple[int, int]], iteration: int, live: int) -> None:
    """Add a point, at a spacing that doubles each time that the series is full."""
    if len(series) >= 2 and iteration - series[-1][0] < series[1][0] - series[0][0]:
        return
    series.append((iteration, live))
    if len(series) > LONGEST_SERIES:
        del series[1::2]
