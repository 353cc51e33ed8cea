"""A short log of the writes to each block of memory."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from operator import eq
from typing import Any, NamedTuple

from msgspec import Struct
from torch import Tensor

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi.internals import storage_of, storages_of, version_of, versions_of
from gradscope.capture.torchapi.regions import Region, region_of
from gradscope.record.facts import Write

WRITES_PER_STORAGE = 6
MOST_STORAGES = 8192
MOST_UNFILED = 256


class LoggedWrite(NamedTuple):
    order: int
    version: int
    op: str
    site: CallSite
    iteration: int
    optimizer: int | None
    unversioned: bool
    made: int = 0  # when the target's `grad_fn` was made, if the write replaced it
    region: Region | None = None  # of an unversioned write, which harms only the elements that it covers

    def facts(self) -> Write:
        return Write(self.op, self.site.id, self.iteration, self.optimizer, self.unversioned)


class LoggedStep(Struct):
    """An optimizer's writes to all its parameters, which are told apart only when they are asked for."""

    order: int
    site: CallSite
    iteration: int
    optimizer: int
    storages: list[int]
    versions_before: Sequence[int | None]  # where they are known
    versions: list[int]
    indices: dict[int, int] | None = None  # by storage

    def writes(self) -> list[LoggedWrite]:
        return [self._write(index) for index in range(len(self.storages))]

    def write_to(self, storage: int) -> LoggedWrite | None:
        if self.indices is None:
            self.indices = {address: index for index, address in enumerate(self.storages)}
        return self._write(self.indices[storage]) if storage in self.indices else None

    def _write(self, index: int) -> LoggedWrite:
        before, after = self.versions_before[index], self.versions[index]
        return LoggedWrite(self.order, after, "step", self.site, self.iteration, self.optimizer, before == after)


class Writes:
    """Logs the latest writes by the address of their storage.

    An address may be reused, but a write that came after a tensor was saved can only have been to that tensor.
    """

    def __init__(self, context: Context, clock: Clock, values: Values) -> None:
        self._thread = context.thread
        self._gaps = context.gaps
        self._clock = clock
        self._values = values
        # `LoggedWrite` as plain tuples, which are cheaper to make. They wait with their storages to be filed in bulk.
        self._unfiled: list[tuple[int, Any]] = []
        self._by_storage: dict[int, deque[Any]] = {}
        self._steps: dict[int, deque[LoggedStep]] = defaultdict(lambda: deque(maxlen=WRITES_PER_STORAGE))
        self.last_unversioned = 0

    def by_operation(
        self, op: str, site: CallSite, targets: list[Tensor], unversioned: bool, made: int, index: Any
    ) -> list[Leaf]:
        """Log an operation's writes, and give the weights that it wrote to outside any optimizer's step."""
        clock, optimizer = self._clock, self._thread.stepping
        weights = []
        for target in targets:
            value = self._values.get(target)
            hidden = unversioned or (value is not None and value.unversioned)
            region = None
            if hidden:
                self.last_unversioned = clock.order
                region = region_of(target, index)
            write = clock.order, version_of(target), op, site, clock.iteration, optimizer, hidden, made, region
            self._unfiled.append((storage_of(target), write))
            if value is not None and optimizer is None and (leaf := value.leaf or value.weight_of):
                weights.append(leaf)
        if len(self._unfiled) > MOST_UNFILED:
            self._file()
        return weights

    def by_step(self, site: CallSite, optimizer: int, targets: list[Tensor], earlier: Sequence[int | None]) -> None:
        """Log a step's writes. `earlier` has the targets' versions before it."""
        clock = self._clock
        versions = versions_of(targets)
        if any(map(eq, earlier, versions)):
            self.last_unversioned = clock.order
        step = LoggedStep(clock.order, site, clock.iteration, optimizer, storages_of(targets), earlier, versions)
        self._steps[optimizer].append(step)

    def since(self, tensor: Tensor, order: int) -> list[LoggedWrite]:
        storage = storage_of(tensor)
        if not storage:
            return []
        self._file()
        writes = [write for write in map(LoggedWrite._make, self._by_storage.get(storage, ())) if write.order > order]
        if len(writes) == WRITES_PER_STORAGE:  # earlier ones may have left the log
            self._gaps.note("write-log")
        writes += filter(None, (step.write_to(storage) for step in self._steps_since(order)))
        return sorted(writes, key=lambda write: write.order)

    def with_version(self, version: int, since: int, near: set[int]) -> LoggedWrite | None:
        """The first write after `since` that left some tensor at this version, preferring tensors made at `near`."""
        self._file()
        writes = [LoggedWrite._make(write) for log in self._by_storage.values() for write in log]
        writes += [write for step in self._steps_since(since) for write in step.writes()]
        matches = [write for write in writes if write.version == version and write.order > since]
        return min(matches, key=lambda write: (write.made not in near, bool(write.made), write.order), default=None)

    def _steps_since(self, order: int) -> list[LoggedStep]:
        return [step for steps in self._steps.values() for step in steps if step.order > order]

    def _file(self) -> None:
        unfiled, self._unfiled = self._unfiled, []
        for storage, write in unfiled:
            log = self._by_storage.get(storage)
            if log is None:
                if len(self._by_storage) >= MOST_STORAGES:
                    self._gaps.note("write-log")
                    newest = sorted(self._by_storage.items(), key=lambda item: item[1][-1][0])[MOST_STORAGES // 2 :]
                    self._by_storage = dict(newest)
                log = self._by_storage[storage] = deque(maxlen=WRITES_PER_STORAGE)
            log.append(write)
