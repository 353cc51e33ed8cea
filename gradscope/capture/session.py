"""The state that the parts of a tracer share."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from gradscope.capture.collectors.checkpoints import Checkpoints
from gradscope.capture.collectors.failures import Failures
from gradscope.capture.collectors.finiteness import Finiteness
from gradscope.capture.collectors.functions import Functions
from gradscope.capture.collectors.growth import Growth
from gradscope.capture.collectors.series import Series
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.stamps import Anomaly
from gradscope.capture.graphs.archive import Archive
from gradscope.capture.hooks.mode_stack import ModeStack
from gradscope.capture.hooks.observer import Observer
from gradscope.capture.leaves.histories import Histories
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.values import Values
from gradscope.capture.options import TraceOptions
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.stacks.usercode import UserCode
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.tensors.gradients import Gradients
from gradscope.capture.tensors.writes import Writes
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.tracebacks import PACKAGE_FOLDER
from gradscope.record.gaps import Gap, GapKind
from gradscope.record.model import Record

Result = TypeVar("Result")
MOST_FAULTS = 100  # after these the tracer only passes calls on


class ThreadState(threading.local):
    site: CallSite | None = None  # of the operation that is running
    switch: CallSite | None = None  # where grad mode was turned off
    region = 0  # the marks made since then
    stepping: int | None = None  # the optimizer whose step is running
    away: str | None = None  # why the observer is off this thread's stack
    compiled_call = 0


class Session:
    def __init__(self, options: TraceOptions, on_iteration: Callable[[int], None] | None = None) -> None:
        self._on_iteration = on_iteration
        self._faults = 0
        self.active = True
        self.nodes = 0
        self.stepped_at = 0  # the nodes made when an iteration was last ended by hand
        self.input_sizes = 0  # of the constants since the last backward call; tells graphs of one form apart
        self.saved_hooks_used = False
        self.trainers: set[int] = set()  # the threads that have called backward or stepped
        self.record = Record()
        self.thread = ThreadState()
        self.clock = Clock()
        self.patches = Patches(self.record.gaps)
        self.user = UserCode(options.include)
        self.naming = Naming(self)
        self.sites = CallSites(self.user, self.naming.of_module, self.record.gaps)
        self.anomaly = Anomaly(self)
        self.values = Values(self.clock.seen_tensor_ids)
        self.leaves = Leaves(self)
        self.cuts = Cuts(self)
        self.writes = Writes(self)
        self.histories = Histories(self)
        self.gradients = Gradients(self)
        self.archive = Archive(self.record, options.keep_iterations)
        self.series = Series()
        self.growth = Growth(self)
        self.finiteness = Finiteness(self)
        self.checkpoints = Checkpoints(self)
        self.functions = Functions(self)
        self.failures = Failures(self)
        self.presence = ModeStack(self, Observer(self))

    def guarded(self, action: Callable[..., Result], *args: Any) -> Result | None:
        """Run our own code so that a fault in it cannot reach the script."""
        try:
            return action(*args) if self.active else None
        except Exception as error:
            self.fault(error)
            return None

    def fault(self, error: Exception) -> None:
        self._faults += 1
        if not self.record.internal_errors:
            places = [one for one in traceback.extract_tb(error.__traceback__) if PACKAGE_FOLDER in one.filename]
            where = f" ({os.path.basename(places[-1].filename)}:{places[-1].lineno})" if places else ""
            self.record.internal_errors.append(f"{type(error).__name__}: {str(error)[:300]}{where}")
        self.active = self.active and self._faults < MOST_FAULTS

    def limit(self, kind: GapKind, message: str) -> None:
        if not self.record.has_gap(kind):
            self.record.gaps.append(Gap(kind, self.clock.iteration, message=message))

    def is_distributed(self) -> bool:
        if self.record.process.rank is None:
            self.record.process.rank = internals.distributed_rank()
        return self.record.process.rank is not None

    def unobserved_site(self, frame: FrameType | None) -> CallSite:
        """Where a node is being made outside any operation that the observer saw."""
        site, clock = self.sites.locate(frame), self.clock
        clock.order += 1
        for _ in range(0 if clock.last_update_site is None else clock.iterations_ended_at(site)):
            clock.unannounced.append(clock.iteration)
            self._close_iteration()
        # A step that raised never reaches the hook that would bring the observer back.
        if "optimizer" not in site.stack.within:
            self.thread.stepping = None
            self.presence.come_back_within(frame, "step")
        self.presence.come_back_within(frame, "new thread")
        self.growth.watch(site)
        return site

    def announce_iterations(self) -> None:
        """Tell of the iterations that are over, and close them. The callback may end the script from here."""
        clock = self.clock
        if not (clock.by_hand or threading.get_ident() in self.trainers):  # ending this thread would not end the loop
            while clock.iteration in clock.unannounced and self.active:
                self.guarded(self._close_iteration)
            return
        while clock.unannounced and not clock.backward_depth:
            iteration = clock.unannounced.pop(0)
            if self._on_iteration is not None:
                try:
                    self._on_iteration(iteration)
                except BaseException:
                    clock.stop_at(iteration)
                    raise
            if iteration == clock.iteration:
                self.guarded(self._close_iteration)

    def _close_iteration(self) -> None:
        iteration = self.clock.iteration
        self.series.close(iteration, *self.growth.after_iteration())
        self.clock.advance()
        self.thread.region = 0
        if iteration & (iteration - 1) == 0:
            self.leaves.check_movement()
            self.is_distributed()
