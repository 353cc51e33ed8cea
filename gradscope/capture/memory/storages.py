"""What is known about the memory behind each tensor that was seen. No tensor is held."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.memory.moments import Activity, Moments
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.allocator import REPORTING_DEVICES
from gradscope.capture.torchapi.internals import AccumulateGrad, AutogradNode
from gradscope.record.memory import MemoryKind

_KEEPER_KEY = "gradscope_keeper"


@dataclass(slots=True)
class Keeper:
    """A node that saves tensors."""

    op: str
    ran: bool = False
    released: int | None = None  # the moment in which it let go of them


@dataclass(slots=True, eq=False)
class Storage:
    device: str
    address: int
    size: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    seen: int  # the moment; the memory was alive at its mark
    seen_in: Activity
    is_borrowed: bool = False  # from NumPy, a buffer or a mapped file
    died: int | None = None
    kind: MemoryKind | None = None  # if a tensor's role has settled it
    owner: str = ""  # the module of the parameter that it is, or belongs to
    is_gradient: bool = False  # of an activation
    entered_checkpoint: bool = False
    keepers: list[Keeper] = field(default_factory=list)
    watcher: weakref.ref[Any] | None = None


class _DiesWithNode:
    __slots__ = ("_moments", "keeper")

    def __init__(self, keeper: Keeper, moments: Moments) -> None:
        self.keeper = keeper
        self._moments = moments

    def __del__(self) -> None:
        if self.keeper.released is None:
            self.keeper.released = self._moments.now


class Storages:
    def __init__(self, moments: Moments) -> None:
        self._moments = moments
        self._alive: dict[int, Storage] = {}
        self.unmatched: deque[Storage] = deque()  # until the ledger has looked for their allocations
        self.live_bytes = 0
        self.accelerator = ""  # the latest that a tensor was seen on

    def of(self, tensor: Tensor, activity: Activity) -> Storage | None:
        """The memory of a tensor, which is followed from now on. Call it right after a mark."""
        tensor = internals.local_shard(tensor)
        if not _has_memory(tensor):
            return None
        memory = tensor.untyped_storage()
        key, address = internals.storage_of(tensor), memory.data_ptr()
        storage = self._alive.get(key)
        if storage is not None and storage.address != address:  # it was resized
            self._bury(key)
            storage = None
        if storage is None:
            if not address:
                return None
            storage = self._alive[key] = self._add(tensor, address, memory.nbytes(), activity)
            storage.is_borrowed = tensor.is_cpu and not memory.resizable()
            storage.watcher = weakref.ref(memory, lambda _: self._bury(key))
            self.live_bytes += storage.size
        if isinstance(tensor, Parameter):
            storage.kind = "parameters"
        return storage

    def of_gradient(self, tensor: Tensor, activity: Activity) -> Storage | None:
        """The memory of a gradient on its way. A storage object would keep the engine from adding to it in place."""
        if tensor.device.type not in REPORTING_DEVICES or internals.storage_of(tensor) in self._alive:
            return self.of(tensor, activity)
        if not _has_memory(tensor):
            return None
        address = tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
        return self._add(tensor, address, 0, activity)

    def note_saved(self, roots: list[AutogradNode], hooks_used: bool) -> None:
        """Note what the nodes under the roots save, down to those that were noted before."""
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node is None or type(node) is AccumulateGrad or _KEEPER_KEY in node.metadata:
                continue
            keeper, stamp = Keeper(node.name()), stamp_of(node)
            node.metadata[_KEEPER_KEY] = _DiesWithNode(keeper, self._moments)
            activity = Activity("forward", stamp.site if stamp else None)
            for _, tensor in internals.saved_tensors(node, hooks_used):
                storage = self.of(tensor, activity)
                if storage is not None and storage.kind != "parameters":
                    storage.keepers.append(keeper)
            pending += [child for child, _ in node.next_functions]

    def _add(self, tensor: Tensor, address: int, size: int, activity: Activity) -> Storage:
        shape = tuple(tensor.shape)
        if size and tensor.numel() * tensor.element_size() != size:  # a view says nothing of the whole's shape
            shape = (size // tensor.element_size(),)
        storage = Storage(str(tensor.device), address, size, shape, tensor.dtype, self._moments.now, activity)
        if not tensor.is_cpu:
            self.accelerator = storage.device
        self.unmatched.append(storage)
        return storage

    def _bury(self, key: int) -> None:
        storage = self._alive.pop(key, None)
        if storage is not None:
            storage.died, storage.watcher = self._moments.now, None
            self.live_bytes -= storage.size


def keeper_of(node: AutogradNode) -> Keeper | None:
    token = node.metadata.get(_KEEPER_KEY)
    return None if token is None else token.keeper


def _has_memory(tensor: Tensor) -> bool:
    if not internals.is_plain(tensor) or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    return not internals.is_batched(tensor) and not internals.is_functional(tensor)
