"""A short log of the writes to each block of memory."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from gradscope.capture import internals
from gradscope.capture.sites import Site
from gradscope.record.facts import Write

if TYPE_CHECKING:
    from gradscope.capture.session import Session

WRITES_PER_STORAGE = 6
MOST_STORAGES = 8192


class Logged(NamedTuple):
    order: int
    version: int
    op: str
    site: Site
    iteration: int
    optimizer: int | None
    unversioned: bool
    made: int = 0  # when the target's history was made, if the write replaced it

    def facts(self) -> Write:
        return Write(self.op, self.site.id, self.iteration, self.optimizer, self.unversioned)


class Writes:
    """An address may be reused, but a write that came after a tensor was saved can only have been to that tensor."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_storage: dict[int, deque[Any]] = {}  # `Logged` as plain tuples, which are cheaper to make
        self._prune_at = MOST_STORAGES
        self.last_unversioned = 0

    def by_operation(
        self, op: str, site: Site, targets: list[Tensor], unversioned: bool = False, made: int = 0
    ) -> None:
        session = self._session
        for target in targets:
            value = session.values.get(target)
            optimizer = session.thread.stepping
            self.log(op, site, target, optimizer, unversioned or (value is not None and value.unversioned), made)
            if value is not None and (leaf := value.leaf or value.weight_of) and optimizer is None:
                session.gradients.note_update(leaf, site)

    def log(self, op: str, site: Site, target: Tensor, optimizer: int | None, unversioned: bool, made: int = 0) -> None:
        clock, storage = self._session.clock, internals.storage_of(target)
        log = self._by_storage.get(storage)
        if log is None:
            if len(self._by_storage) >= self._prune_at:
                newest = sorted(self._by_storage.items(), key=lambda item: item[1][-1][0])[self._prune_at // 2 :]
                self._by_storage = dict(newest)
            log = self._by_storage[storage] = deque(maxlen=WRITES_PER_STORAGE)
        log.append((clock.order, internals.version_of(target), op, site, clock.iteration, optimizer, unversioned, made))
        if unversioned:
            self.last_unversioned = clock.order

    def since(self, tensor: Tensor, order: int) -> list[Logged]:
        storage = internals.storage_of(tensor)
        log = self._by_storage.get(storage, ()) if storage else ()
        return [write for write in map(Logged._make, log) if write.order > order]

    def with_version(self, version: int, since: int, near: set[int]) -> Logged | None:
        """The first write after `since` that left some tensor at this version, preferring tensors made at `near`."""
        writes = (Logged._make(write) for log in self._by_storage.values() for write in log)
        matches = [write for write in writes if write.version == version and write.order > since]
        return min(matches, key=lambda write: (write.made not in near, bool(write.made), write.order), default=None)
