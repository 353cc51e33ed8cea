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
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi.guard import suspended

NEVER = sys.maxsize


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
        """
        raise NotImplementedError


class Watch:
    """The collectors that chose one function, and when each wants to hear of each line again."""

    def __init__(self, context: Context, clock: Clock, collectors: list[OperationCollector]) -> None:
        self._context = context
        self._clock = clock
        self._schedules: dict[OperationCollector, dict[CallSite, int]] = {collector: {} for collector in collectors}
        self.due: dict[CallSite, int] = {}  # the earliest of the schedules, which the observer tests

    def tell(self, call: OperationCall) -> None:
        site, earliest = call.site, NEVER
        with suspended():
            for collector, schedule in self._schedules.items():
                due = schedule.get(site, 0)
                if due <= self._clock.iteration:
                    due = schedule[site] = self._context.guarded(collector.after_operation, call) or NEVER
                earliest = min(earliest, due)
        self.due[site] = earliest

    def wake(self, collector: OperationCollector) -> None:
        if self._schedules.get(collector):
            self._schedules[collector].clear()
            self.due.clear()


class Watches:
    """Makes the `Watch` of each function. Collectors are added before the first operation."""

    def __init__(self, context: Context, clock: Clock) -> None:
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
        for watch in list(self._by_name.values()):
            watch.wake(collector)
