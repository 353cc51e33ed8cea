"""The bytes of a storage that a tensor covers, and whether two such regions are certain to be apart."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradscope.capture.torchapi.guard import suspended


class Region(NamedTuple):
    start: int
    element_size: int
    axes: tuple[tuple[int, int], ...]  # the length and the stride in bytes of each axis that has several elements

    def span(self, period: int) -> range:
        """The offsets that it covers within one period of the storage. It may run past the period's end."""
        start = self.start % period
        length = sum((count - 1) * stride for count, stride in self.axes if stride % period)
        return range(start, start + length + self.element_size)


def region_of(tensor: Tensor, index: Any = ...) -> Region | None:
    """The region of `tensor[index]`, or of the whole tensor if that index gives no view. None if it has no strides."""
    with suspended():
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            return None
        if index is not ... and _gives_view(index) and not tensor.requires_grad:
            tensor = tensor[index]
        size = tensor.element_size()
        axes = [(count, stride * size) for count, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        return Region(int(tensor.storage_offset()) * size, size, tuple(axis for axis in axes if axis[0] > 1))


def are_apart(first: Region | None, second: Region | None) -> bool:
    """Different rows lie apart in the whole storage, and different columns lie apart within each row."""
    if first is None or second is None:
        return False
    whole_storage = 1 << 62
    for period in {whole_storage, *(stride for _, stride in (*first.axes, *second.axes) if stride)}:
        earlier, later = sorted((first.span(period), second.span(period)), key=lambda span: span.start)
        if earlier.stop <= later.start and later.stop <= period:
            return True
    return False


def _gives_view(index: Any) -> bool:
    if type(index) is tuple:
        return all(type(part) is not tuple and _gives_view(part) for part in index)
    if type(index) is slice:
        return all(bound is None or type(bound) is int for bound in (index.start, index.stop, index.step))
    return index is None or index is ... or type(index) is int
