"""Tracing inside a process that gradscope did not start: a `with` block, a notebook or a test."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from gradscope.capture.handle import TracerHandle
from gradscope.capture.options import TraceOptions
from gradscope.process.imports import when_imported
from gradscope.record.model import Record
from gradscope.report.settings import Settings, checked_codes, load_settings


class Watching:
    """A process has one tracer at a time, so inside another trace this shares what that one observes."""

    def __init__(
        self,
        ignore: Iterable[str] = (),
        include: Iterable[str] = (),
        settings: Settings | None = None,
        sample: bool | None = None,
    ) -> None:
        settings = settings or load_settings(Path())
        self._ignore = (*settings.ignore, *checked_codes(ignore, "ignore"))
        packages = (*settings.include, *([include] if isinstance(include, str) else include))
        self._options = TraceOptions(packages, sample=settings.sample if sample is None else sample)
        self._directory = os.getcwd()
        self._run_id = os.urandom(6).hex()
        self._started = time.time()
        self._tracing = TracerHandle(self._options)
        self._stop_waiting: Callable[[], None] | None = None
        self._on_iteration: Callable[[int], None] | None = None

    @property
    def tracing(self) -> TracerHandle:
        return self._tracing

    @property
    def activity(self) -> tuple[int, int]:
        """Changes whenever a new snapshot could say something new."""
        return self._tracing.nodes, self._tracing.fact_count

    def start(self, on_iteration: Callable[[int], None] | None = None) -> None:
        if TracerHandle.current is not None:
            self._tracing = TracerHandle.current
        else:
            self._tracing = TracerHandle.current = TracerHandle(self._options)
            self._stop_waiting = when_imported("torch", self._tracing.attach)
        self._on_iteration = on_iteration
        if on_iteration is not None:
            self._tracing.iteration_listeners.append(on_iteration)

    def stop(self) -> None:
        if self._on_iteration is not None:
            self._tracing.iteration_listeners.remove(self._on_iteration)
            self._on_iteration = None
        if self._stop_waiting is not None:
            self._stop_waiting()
            self._stop_waiting = None
            self._tracing.detach()

    def note_ending(self, error: BaseException) -> None:
        self._tracing.note_ending(error)

    def rename_source(self, filename: str, shown: str) -> None:
        self._tracing.rename_source(filename, shown)

    def snapshot(self) -> Record:
        record = self._tracing.snapshot()
        if self._stop_waiting is None and self._tracing is TracerHandle.current:
            record = copy.deepcopy(record)  # the trace around this one goes on adding to its tables
        process = record.process
        process.run_id, process.directory, process.ignore = self._run_id, self._directory, self._ignore
        process.first, process.started, process.updated = True, self._started, time.time()
        return record


def _abandon_after_fork() -> None:
    # Under `gradscope trace`, the child may already have a tracer of its own.
    if TracerHandle.current is not None and TracerHandle.current.process_id != os.getpid():
        TracerHandle.current.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_after_fork)  # DataLoader workers must not observe
