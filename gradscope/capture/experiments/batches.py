"""Notes the sizes of the batches that the program draws, which tell the axis of the samples from that of time."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from gradscope.capture.collectors.watching import OperationCall
from gradscope.record.experiments import AxisEvidence


class BatchSizes:
    def __init__(self) -> None:
        self.seen: dict[int, AxisEvidence] = {}
        self._last_lookup: tuple[weakref.ref[Tensor], int] | None = None  # an index, and the id of what it indexed

    def note_batch(self, batch: Any, collate: object, size: int | None) -> None:
        """A DataLoader gave a batch. `size` is None if the data set makes its own batches."""
        if size is None:
            return
        if collate is default_collate:  # the last batch may be smaller
            while isinstance(batch, (list, tuple, Mapping)) and batch:
                batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
            if isinstance(batch, Tensor) and batch.dim():
                size = len(batch)
        self.seen[size] = "loader"

    def note_operation(self, call: OperationCall) -> None:
        """Recognize `x[index], y[index]` with a shuffled index: rows in a random order are no sequence."""
        if call.name != "__getitem__" or call.site.stack.module:
            return
        table, index = call.args
        if type(index) is not Tensor or index.dim() != 1 or index.dtype is not torch.int64 or table.requires_grad:
            return
        previous, self._last_lookup = self._last_lookup, (weakref.ref(index), id(table))
        if previous and previous[0]() is index and previous[1] != id(table) and bool((index.diff() < 0).any()):
            self.seen.setdefault(len(index), "index")
