"""What torch's allocators report. The CPU's has no statistics, but like CUDA's it tells the profiler of each call."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gradscope.capture.torchapi import internals

REPORTING_DEVICES = ("cpu", "cuda", "mps", "xpu")
_MARK = "gradscope:"


class AllocatorEvent(NamedTuple):
    device: str
    address: int
    size: int  # negative when the memory is freed


class AllocatorLog:
    """The allocations of the thread that starts it and of that thread's backward calls, between numbered marks."""

    def __init__(self) -> None:
        self._owner: tuple[int, int] | None = None

    @property
    def is_running(self) -> bool:
        return self._owner is not None

    @property
    def is_ours(self) -> bool:
        """Whether it is running, and this thread may stop it. A forked child inherits a profiler that it must not."""
        return self._owner == (os.getpid(), threading.get_ident())

    def start(self) -> None:
        internals.start_memory_profiler()
        self._owner = os.getpid(), threading.get_ident()

    def mark(self, number: int) -> None:
        if self._owner is not None:
            internals.annotate_profile(f"{_MARK}{number}")

    def stop(self) -> Iterator[AllocatorEvent | int]:
        """The events and the numbers of the marks since `start`, in order of time."""
        self._owner = None
        return _decoded(internals.stop_memory_profiler())


def _decoded(events: list[Any]) -> Iterator[AllocatorEvent | int]:
    for event in events:
        name = event.name
        if name == "[memory]":
            fields = event.extra_fields
            yield AllocatorEvent(str(fields.device), fields.ptr, fields.alloc_size)
        elif name.startswith(_MARK):
            yield int(name.removeprefix(_MARK))


def most_reserved(device: str) -> int | None:
    """The most memory that a device's caching allocator has held, if it keeps such statistics."""
    if device == "cpu":
        return None
    # `torch.accelerator` has the same function only from torch 2.9 on, and it raises for a device that keeps none.
    statistic = getattr(torch.get_device_module(device), "max_memory_reserved", None)
    return None if statistic is None else int(statistic(device))


def wait_for(device: str) -> None:
    """Wait until an accelerator has done the work that it was given."""
    if device.startswith("cuda") and torch.cuda.is_current_stream_capturing():
        return
    if device.partition(":")[0] in REPORTING_DEVICES:
        torch.accelerator.synchronize(device)
