"""The status line, for a person who is watching."""

from __future__ import annotations

import time

from gradscope.capture.handle import TracerHandle
from gradscope.quantities import counted
from gradscope.run.terminal import Terminal

_QUIET_SECONDS = 2.0  # a run that ends sooner shows only its report
_REDRAW_SECONDS = 0.5


class Progress:
    def __init__(self, terminal: Terminal, tracing: TracerHandle) -> None:
        self._terminal = terminal
        self._tracing = tracing
        self._next_redraw: float | None = None

    def is_due(self) -> bool:
        if not self._terminal.interactive:
            return False
        now = time.monotonic()
        if self._next_redraw is None:
            self._next_redraw = now + _QUIET_SECONDS
        return now >= self._next_redraw

    def show(self, iteration: int, alarms: int) -> None:
        self._next_redraw = time.monotonic() + _REDRAW_SECONDS
        nodes = self._tracing.live_nodes
        self._terminal.show_status(f"iteration {iteration:,}, {nodes:,} live nodes, {counted(alarms, 'finding')}")
