"""The record and the few flags that all parts of a tracer share. It holds none of those parts."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from gradscope.capture.gaps import GapLog
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspension
from gradscope.capture.torchapi.transfers import RefusedRead
from gradscope.process.tracebacks import PACKAGE_FOLDER, print_if_debugging
from gradscope.record.model import Record

Result = TypeVar("Result")
ReasonToLeave = Literal["step", "zero_grad", "compiled", "new thread", "quiet"]
MOST_INTERNAL_ERRORS = 100  # after these the tracer only passes calls on


@dataclass(slots=True)
class RunningOperation:
    """It is set twice for each operation, which on a thread-local object would cost ten times as much."""

    site: CallSite | None = None


class ThreadState(threading.local):
    grad_mode_switch: CallSite | None = None  # where grad mode was turned off
    cuts_under_switch = 0  # the bits of the cuts made since then
    stepping: int | None = None  # the optimizer whose step is running
    observer_left_for: ReasonToLeave | None = None  # why the observer is off this thread's stack of modes
    compiled_call = 0  # the id of the frame that entered a compiled function

    def __init__(self) -> None:
        self.running = RunningOperation()


class Context:
    def __init__(self, gaps: GapLog) -> None:
        self.record = Record()
        self.gaps = gaps
        self.thread = ThreadState()
        self.active = True
        self.quiet = False  # `--sample` is between two windows
        self.saved_hooks_used = False
        self.script_wants_anomaly_mode = torch.is_anomaly_enabled()
        self._internal_errors = 0

    def is_observing(self) -> bool:
        """Whether a hook should record the call that it was given."""
        return self.active and not (self.quiet or suspension.depth)

    def guarded(self, action: Callable[..., Result], *args: Any) -> Result | None:
        """Run gradscope's own code so that an error in it cannot reach the script."""
        if not self.active:
            return None
        try:
            return action(*args)
        except Exception as error:
            self.note_internal_error(error)
            return None

    def note_internal_error(self, error: Exception) -> None:
        if isinstance(error, RefusedRead):
            self.gaps.note("values", f"some values on the device were not read: {error}")
            return
        print_if_debugging(error)
        self._internal_errors += 1
        if not self.record.internal_errors:
            entries = traceback.extract_tb(error.__traceback__)
            places = [entry for entry in entries if PACKAGE_FOLDER in entry.filename]
            description = f"{type(error).__name__}: {str(error)[:300]}"
            if places:
                description += f" ({os.path.basename(places[-1].filename)}:{places[-1].lineno})"
            self.record.internal_errors.append(description)
        if self._internal_errors >= MOST_INTERNAL_ERRORS:
            self.active = False

    def is_distributed(self) -> bool:
        """Whether this process is a rank of a process group, which the record then says too."""
        if self.record.process.rank is None:
            self.record.process.rank = internals.distributed_rank()
        return self.record.process.rank is not None
