"""Finds the `Value` of a tensor by its identity."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from gradscope.capture.core.clock import Clock
from gradscope.capture.leaves.state import Value

FIRST_SWEEP = 4096  # entries


class Values:
    def __init__(self, clock: Clock) -> None:
        self._seen_tensor_ids = clock.seen_tensor_ids
        self._used_parameter_ids = clock.used_parameter_ids
        self.by_id: dict[int, Value] = {}
        self._sweep_at = FIRST_SWEEP

    def get(self, tensor: Tensor) -> Value | None:
        value = self.by_id.get(id(tensor))
        return value if value is not None and value.ref() is tensor else None

    def by_ids(self, tensors: list[Tensor]) -> list[Value | None]:
        """The entries under these tensors' ids. A tensor that was never looked at may have that of a dead one."""
        return list(map(self.by_id.get, map(id, tensors)))

    def ensure(self, tensor: Tensor) -> Value:
        """The tensor's value, new if need be. The caller may change it, so the tensor's next use is looked at."""
        key = id(tensor)
        self._seen_tensor_ids.discard(key)
        self._used_parameter_ids.discard(key)
        value = self.by_id.get(key)
        if value is None or value.ref() is not tensor:
            if len(self.by_id) > self._sweep_at:
                self._drop_dead_entries()
            value = self.by_id[key] = Value(weakref.ref(tensor))
        return value

    @contextmanager
    def without_references_to(self, *tensors: Tensor) -> Iterator[None]:
        known = [(value, tensor) for tensor in tensors if (value := self.get(tensor))]
        for value, _ in known:
            value.ref = lambda: None
        try:
            yield
        finally:
            for value, tensor in known:
                value.ref = weakref.ref(tensor)

    def _drop_dead_entries(self) -> None:
        self.by_id = {key: value for key, value in list(self.by_id.items()) if value.ref() is not None}
        self._sweep_at = max(FIRST_SWEEP, 2 * len(self.by_id))
