"""When each block of memory was allocated and freed, and which tensors used it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradscope.capture.memory.moments import Moments
from gradscope.capture.memory.storages import Storage, Storages
from gradscope.capture.torchapi.allocator import AllocatorEvent

Time = tuple[int, int]
"""A moment, and the number of an event."""
NEVER: Time = (sys.maxsize, 0)


@dataclass(slots=True, eq=False)
class Block:
    device: str
    address: int
    size: int
    start: Time
    freed: Time = NEVER
    is_reported: bool = True  # by the allocator; otherwise it is known only as a tensor's storage
    storages: list[Storage] = field(default_factory=list)  # several for a mapped file

    @property
    def end(self) -> Time:
        """When it was freed. The allocator does not report that from other threads, but its tensor's end shows it."""
        if self.freed is NEVER and len(self.storages) == 1 and not self.storages[0].is_borrowed:
            died = self.storages[0].died
            if died is not None:
                return died, sys.maxsize
        return self.freed


class Ledger:
    def __init__(self, moments: Moments, storages: Storages) -> None:
        self._moments = moments
        self._unmatched = storages.unmatched
        self._alive: dict[tuple[str, int], Block] = {}
        self._moment = 0
        self._events = 0
        self.blocks: list[Block] = []  # the program's own
        self.borrowed: list[Storage] = []

    def add(self, events: Iterable[AllocatorEvent | int]) -> None:
        for event in events:
            if isinstance(event, int):
                self._moment = event
                self._match_storages(event)
            else:
                self._enter(event)
        self._match_storages(self._moments.now)

    def _enter(self, event: AllocatorEvent) -> None:
        self._events += 1
        now, key = (self._moment, self._events), (event.device, event.address)
        if earlier := self._alive.pop(key, None):
            earlier.freed = now if event.size < 0 else min(earlier.end, now)
        if event.size > 0:
            block = self._alive[key] = Block(event.device, event.address, event.size, now)
            if not self._moments.activities[self._moment].is_own:
                self.blocks.append(block)

    def _match_storages(self, moment: int) -> None:
        while self._unmatched and self._unmatched[0].seen <= moment:
            storage = self._unmatched.popleft()
            if block := self._block_of(storage):
                block.storages.append(storage)
            elif storage.is_borrowed:
                self.borrowed.append(storage)
            elif storage.size:  # made in another thread, or by an allocator that does not report
                start = storage.seen, 0
                self.blocks.append(Block(storage.device, storage.address, storage.size, start, NEVER, False, [storage]))

    def _block_of(self, storage: Storage) -> Block | None:
        block = self._alive.get((storage.device, storage.address))
        if block is None and storage.is_borrowed:
            mapped = (other for other in self._alive.values() if 0 <= storage.address - other.address < other.size)
            block = next(mapped, None)
        if block is not None and block.end < (storage.seen, 0):
            return None
        return block
