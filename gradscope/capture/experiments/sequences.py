"""Recognizes next-step prediction by its values: the targets repeat an input, one position later."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torch import Tensor

from gradscope.capture.experiments.scoring import Input, Scoring
from gradscope.capture.experiments.tape import Value

_LEAST_LENGTH = 3
_LEAST_PAIRS = 8
_MOST_CHANNELS = 16
_NO_TARGET = -1
_AGREEMENT = {1: 0.9, 0: 0.99}  # by shift; some of a decoder's inputs may have been dropped on purpose


@dataclass(frozen=True)
class Alignment:
    """How the elements of a target line up with the positions of an input."""

    input: Input
    time_axis: int  # of the input
    shift: int
    elements: Tensor  # [sequences, positions]: indices into the flattened target
    scored: Tensor  # of the same shape: whether the loss looks at that element

    @property
    def length(self) -> int:
        return self.input.data.shape[self.time_axis]


def alignments(scoring: Scoring, inputs: list[Input]) -> list[Alignment]:
    """Of the inputs that the target repeats, those that it shifts, or else those that it does not."""
    for shift in (1, 0):
        found: list[Alignment] = []
        for source in inputs:
            # Two axes can fit: any without a shift, and that of the batch if it holds sliding windows in order.
            found += islice(_align(scoring, source, shift), 2)
        if found:
            return found
    return []


def _align(scoring: Scoring, source: Input, shift: int) -> Iterator[Alignment]:
    if scoring.target is None:
        return
    target = scoring.target.reshape(-1)
    for series, axes in _series(source.data, target):
        for axis, time_axis in enumerate(axes):
            if series.shape[axis] < _LEAST_LENGTH:
                continue
            rows = series.movedim(axis, -1).reshape(-1, series.shape[axis])
            layouts = _layouts(tuple(series.shape), axis, target)
            if shift and source.is_tokens and axis == 1 == series.dim() - 1:
                layouts = chain(layouts, _endings(tuple(series.shape), target))
            for elements in layouts:
                wanted, scored = target[elements], _scored(scoring, target, elements)
                if _repeats(rows.to(wanted.device), wanted, scored, shift):
                    # Left padding has nothing to attend to, and masks then let it see everything.
                    has_begun = (rows != rows[:, :1]).cumsum(1).to(wanted.device) > 0
                    yield Alignment(source, time_axis, shift, elements, scored & has_begun[:, : wanted.shape[1]])
                    break


def time_axes(found: list[Alignment]) -> dict[Value, int]:
    """Of the inputs that have one axis along which the targets are shifted, and only one."""
    counts = Counter(alignment.input.value for alignment in found)
    return {one.input.value: one.time_axis for one in found if one.shift and counts[one.input.value] == 1}


def _scored(scoring: Scoring, target: Tensor, elements: Tensor) -> Tensor:
    scored = elements != _NO_TARGET
    if scoring.ignored is not None:
        scored &= target[elements] != scoring.ignored
    if scoring.counted is not None:
        scored &= scoring.counted.reshape(-1).to(elements.device)[elements]
    return scored


def _series(data: Tensor, target: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
    """What the target could repeat: all of the data, one channel, or the indices of a one-hot code; with its axes."""
    axes = list(range(data.dim()))
    if data.dim() > 4:
        return
    if data.is_floating_point() == target.is_floating_point():
        yield data, axes
    for axis in axes[1:]:
        others = [other for other in axes if other != axis]
        if abs(data.numel() / max(data.shape[axis], 1) - target.numel()) > target.numel() / 2:
            continue
        if target.is_floating_point() and 1 < data.shape[axis] <= _MOST_CHANNELS:
            for channel in data.unbind(axis):
                yield channel, others
        elif not target.is_floating_point() and bool((data.sum(axis) == 1).all()):
            yield data.argmax(axis), others


def _layouts(shape: tuple[int, ...], axis: int, target: Tensor) -> Iterator[Tensor]:
    """The ways to read a flat target as sequences along an axis of this shape. Its last position may be cut off."""
    for length in (shape[axis], shape[axis] - 1):
        sizes = [*shape[:axis], length, *shape[axis + 1 :]]
        if math.prod(sizes) != target.numel():
            continue
        elements = torch.arange(target.numel(), device=target.device)
        yield elements.view(sizes).movedim(axis, -1).reshape(-1, length)
        for first in range(len(sizes) - 1):  # the input was transposed, and the target was not
            swapped = [*sizes[:first], sizes[first + 1], sizes[first], *sizes[first + 2 :]]
            yield elements.view(swapped).transpose(first, first + 1).movedim(axis, -1).reshape(-1, length)


def _endings(shape: tuple[int, ...], target: Tensor) -> Iterator[Tensor]:
    """The ways to read a target as the ends of the sequences, where a prompt was sliced off."""
    sequences, length = shape
    kept, remainder = divmod(target.numel(), sequences)
    if remainder or not _LEAST_LENGTH <= kept < length:
        return
    elements = torch.arange(target.numel(), device=target.device).view(sequences, kept)
    for end in (length, length - 1):
        yield torch.nn.functional.pad(elements, (end - kept, 0), value=_NO_TARGET)


def _repeats(rows: Tensor, wanted: Tensor, scored: Tensor, shift: int) -> bool:
    """Only where neighbors differ can a shifted target be told from one that is not."""
    pairs = rows.shape[1] - 1
    telling = scored[:, :pairs] & (rows[:, 1:] != rows[:, :-1])
    count = int(telling.sum())
    matches = int((telling & (wanted[:, :pairs] == rows[:, shift : shift + pairs])).sum())
    return count >= _LEAST_PAIRS and matches >= _AGREEMENT[shift] * count
