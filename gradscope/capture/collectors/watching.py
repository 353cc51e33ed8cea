"""Calls collectors with the arguments and the result of the operations that they choose."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.stacks.admissions import Admissions
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi.guard import suspended

NEVER = sys.maxsize
WITHOUT_GRAPH = -1


@dataclass(slots=True)
class OperationCall:
    """One call into torch that has returned. It holds tensors and a frame, so a collector must not keep it."""

    name: str  # as it was called: `sub`, `__rsub__`, `sub_`, `mse_loss`
    site: CallSite
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    caller: FrameType | None
    function: Callable[..., Any]

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        """An argument, whether it was given by position or by keyword."""
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword, default)


class OperationCollector(Collector):
    """A collector that also hears of chosen operations. What `torch.nn.functional` does inside is one operation."""

    def watches(self, name: str) -> bool:
        """Whether to hear of the calls of this name. This is asked once for each of torch's functions."""
        raise NotImplementedError

    def after_operation(self, call: OperationCall) -> int:
        """Hear of a call, under `suspended()`. Gives the first iteration in which to hear of its line again.

        That is the current one for every call, twice the current one for a doubling schedule, or `NEVER`.
        `WITHOUT_GRAPH` asks for the line's next call that builds no node.
        """
        raise NotImplementedError


class Watch:
    """The collectors that chose one function, and when each wants to hear of each line again."""

    def __init__(self, context: Context, clock: Clock, collectors: list[OperationCollector]) -> None:
        self._context = context
        self._clock = clock
        self._schedules: dict[OperationCollector, dict[CallSite, int]] = {collector: {} for collector in collectors}
        self.due: dict[CallSite, int] = {}  # the earliest iteration in the schedules
        self.due_without_graph: set[CallSite] = set()

    def is_due(self, site: CallSite, has_graph: bool) -> bool:
        return self.due.get(site, 0) <= self._clock.iteration or (not has_graph and site in self.due_without_graph)

    def tell(self, call: OperationCall, has_graph: bool) -> None:
        site = call.site
        with suspended():
            for collector, schedule in self._schedules.items():
                due = schedule.get(site, 0)
                if due <= self._clock.iteration and not (due == WITHOUT_GRAPH and has_graph):
                    schedule[site] = self._context.guarded(collector.after_operation, call) or NEVER
        wishes = {schedule.get(site, 0) for schedule in self._schedules.values()}  # one may have woken another
        self.due[site] = min(wishes - {WITHOUT_GRAPH}, default=NEVER)
        if WITHOUT_GRAPH in wishes:
            self.due_without_graph.add(site)
        else:
            self.due_without_graph.discard(site)

    def wake(self, collector: OperationCollector) -> list[CallSite]:
        """Gives the lines that the collector had heard."""
        sites = list(self._schedules.get(collector, ()))
        if sites:
            self._schedules[collector].clear()
            self.due.clear()
        return sites


class Watches:
    """Makes the `Watch` of each function. Collectors are added before the first operation."""

    def __init__(self, context: Context, clock: Clock, admissions: Admissions) -> None:
        self._admissions = admissions
        self._context = context
        self._clock = clock
        self._collectors: list[OperationCollector] = []
        self._by_name: dict[str, Watch] = {}

    def add(self, collectors: Sequence[Collector]) -> None:
        self._collectors += [collector for collector in collectors if isinstance(collector, OperationCollector)]

    def of(self, name: str) -> Watch | None:
        """The watch for the calls of this name; None if no collector chose them."""
        if name not in self._by_name:
            chosen = [collector for collector in self._collectors if collector.watches(name)]
            if chosen:
                self._by_name[name] = Watch(self._context, self._clock, chosen)
        return self._by_name.get(name)

    def wake(self, collector: OperationCollector) -> None:
        """Let a collector hear of the next call at every line, whatever it has asked for."""
        if sites := {site for watch in list(self._by_name.values()) for site in watch.wake(collector)}:
            self._admissions.revoke(sites)
