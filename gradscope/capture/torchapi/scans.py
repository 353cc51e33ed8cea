"""Counts the unusual values of tensors of any size, with a fixed amount of temporary memory.

Call these under `suspended()`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradscope.capture.torchapi import readback
from gradscope.record.facts import Operand

CHUNK_ELEMENTS = 2**21  # counting makes an int64 copy, so a chunk needs about 20 MiB


def scannable(tensor: Tensor) -> Tensor | None:
    """The values that a scan would look at; None if there are none. A single integer counts, as it may be a divisor."""
    is_integer = tensor.layout is torch.strided and not (tensor.is_floating_point() or tensor.is_complex())
    if is_integer and not tensor.is_nested and tensor.numel() == 1:
        tensor = tensor.float()
    values = readback.readable(tensor)
    if values is None or not values.numel():
        return None
    return values


def scan(scanned: Sequence[tuple[Operand, Tensor]]) -> None:
    """Fill in each operand's counts and range from its values, in two reads for all of them."""
    _note_ranges(scanned, readback.read(_ranges(scanned)))
    unusual = [(operand, values) for operand, values in scanned if operand.lowest is None]
    summaries = iter(readback.read([summary for _, values in unusual for summary in _nonfinite_summary(values)]))
    for (operand, _), counts, (lowest, highest) in zip(unusual, summaries, summaries, strict=False):
        operand.nan, operand.positive_inf, operand.negative_inf = counts
        if lowest <= highest:
            operand.lowest, operand.highest = lowest, highest


def scan_ranges_later(scanned: Sequence[tuple[Operand, Tensor]]) -> None:
    """Fill in the zeros and the range with the next transfer. An operand that is not finite gets no range."""
    without_tensors = [(operand, None) for operand, _ in scanned]
    readback.read_later(_ranges(scanned), partial(_note_ranges, without_tensors))


def _ranges(scanned: Sequence[tuple[Operand, Tensor]]) -> list[Tensor]:
    """For each tensor, its number of zeros, its minimum and its maximum. NaN spreads to both."""
    summaries: list[Tensor] = []
    for operand, values in scanned:
        operand.elements = values.numel()
        parts = [((chunk == 0).sum(), *chunk.aminmax()) for chunk in _chunks(values)]
        if len(parts) == 1:
            summaries += parts[0]
        else:
            zeros, lowest, highest = map(torch.stack, zip(*parts, strict=True))
            summaries += [zeros.sum(), lowest.min(), highest.max()]
    return summaries


def _note_ranges(scanned: Sequence[tuple[Operand, object]], numbers: list[Any]) -> None:
    for index, (operand, _) in enumerate(scanned):
        operand.zeros, lowest, highest = numbers[3 * index : 3 * index + 3]
        if math.isfinite(lowest) and math.isfinite(highest):
            operand.lowest, operand.highest = lowest, highest


def _nonfinite_summary(values: Tensor) -> tuple[Tensor, Tensor]:
    """The counts of NaN, inf and -inf, and the two ends of the finite values."""
    counts, lowest, highest = [], [], []
    for chunk in _chunks(values):
        is_unusual = ~chunk.isfinite()
        counts.append(torch.stack([chunk.isnan().sum(), chunk.isposinf().sum(), chunk.isneginf().sum()]))
        lowest.append(chunk.masked_fill(is_unusual, math.inf).min())
        highest.append(chunk.masked_fill(is_unusual, -math.inf).max())
    return torch.stack(counts).sum(0), torch.stack([torch.stack(lowest).min(), torch.stack(highest).max()])


def _chunks(values: Tensor) -> Iterator[Tensor]:
    """Views that cover a tensor, whatever its strides. Complex numbers become their magnitudes."""
    if values.numel() <= CHUNK_ELEMENTS:
        yield values.abs() if values.is_complex() else values
        return
    axis = next(axis for axis, size in enumerate(values.shape) if size > 1)
    rows = max(1, CHUNK_ELEMENTS * values.shape[axis] // values.numel())
    for part in torch.split(values, rows, axis):
        yield from _chunks(part)
