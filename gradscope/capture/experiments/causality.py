"""Changes a sequence from one position on, and sees whether the predictions for earlier positions change."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradscope import ops
from gradscope.capture.experiments.isolation import Inconclusive
from gradscope.capture.experiments.replay import ROUNDING, Change, Replay, differs
from gradscope.capture.experiments.scoring import Scoring
from gradscope.capture.experiments.sequences import Alignment
from gradscope.capture.experiments.tape import Value
from gradscope.capture.torchapi import readback
from gradscope.record.experiments import CausalityTest, Passage

_NORMAL_DRAWS = ("randn", "randn_like", "normal", "normal_")


@dataclass(frozen=True)
class _Spread:
    """Where the change has arrived in one tensor."""

    is_early: bool | None  # at a position before the change; None if the tensor has no axis of the sequence's length
    is_far: bool = False  # more than one position before


def measure_causality(replay: Replay, scoring: Scoring, alignment: Alignment, iteration: int) -> CausalityTest:
    source, axis, length = alignment.input, alignment.time_axis, alignment.length
    cut = _best_cut(alignment)
    test = CausalityTest(scoring.stack, source.stack, iteration, alignment.shift, source.is_tokens, cut, length, axis)
    # A leak within blocks of positions does not cross a cut that falls between two blocks.
    cuts = [cut, cut + 1] if alignment.shift and cut + 1 < length else [cut]
    changes = [Change(axis, range(start, length)) for start in cuts]
    if not alignment.shift:
        changes.append(Change(axis, range(cut)))
    original, *others = replay.run(source.value, changes)
    effects = [_effect(scoring, alignment, original, other) for other in others]
    del original, others
    if not any(effect.any() for effect in effects):
        raise Inconclusive("the predictions did not respond to a change of the input")

    for start, effect in zip(cuts, effects, strict=False):
        early = (effect * alignment.scored)[:, :start]
        if early.any():
            test.position, test.share = start, float(early.max() / effect.max())
            if alignment.shift:
                _locate(test, replay, scoring, alignment)
            return test
    replay.require_whole()
    if not alignment.shift and source.data.dim() <= 2:  # the order of an image's pixels is not that of one axis
        test.reads_past, test.reads_own = bool(effects[-1][:, cut:].any()), bool(effects[0][:, cut].any())
    return test


def _best_cut(alignment: Alignment) -> int:
    """The position near the middle whose predecessor is scored in the most sequences."""
    counts = readback.read([alignment.scored.sum(0)])[0][: alignment.length - 1]
    if not any(counts):
        raise Inconclusive("no position before the last is scored")
    return 1 + max(range(len(counts)), key=lambda at: (2 * counts[at] > max(counts), -abs(at + 1 - len(counts) / 2)))


def _effect(scoring: Scoring, alignment: Alignment, original: Tensor, other: Tensor) -> Tensor:
    """How much the prediction for each target changed, as [sequences, positions]."""
    changed = differs(original, other)
    effect = (original - other).abs().masked_fill_(~changed, 0.0)
    if scoring.class_axis is not None:
        effect = effect.amax(scoring.class_axis)
    if scoring.target is None or effect.numel() != scoring.target.numel():
        raise Inconclusive("the predictions do not have the shape of the targets")
    return effect.reshape(-1)[alignment.elements.to(effect.device)].to(alignment.scored.device)


def _locate(test: CausalityTest, replay: Replay, scoring: Scoring, alignment: Alignment) -> None:
    """Follow the early change back from the prediction, to the operation whose inputs do not have it yet."""
    length, cut = alignment.length, test.position
    sequences = len(alignment.elements)
    spreads: dict[Value, _Spread] = {}

    def watch(value: Value, tensors: list[Tensor]) -> None:
        changed = differs(tensors[0], tensors[1], ROUNDING / 3)
        if changed.any():
            is_far = _is_early(changed, length, sequences, cut - 1)
            spreads[value] = _Spread(_is_early(changed, length, sequences, cut), bool(is_far))

    replay.follow(alignment.input.value, [Change(alignment.time_axis, range(cut, length))], watch)
    value = replay.result
    while True:
        early, reshaped = _sources(value, spreads)
        if not early:
            break
        value = min(early, key=lambda source: source.order)
    test.has_latent = replay.has_step(*_NORMAL_DRAWS)
    if value.step is None or value not in spreads or not spreads[value].is_early:
        test.leak, test.misaligned = Passage(scoring.stack, scoring.op), True
        return
    test.reaches_far = spreads[value].is_far
    test.leak = Passage(value.step.stack, value.step.name, output_shape=value.shape)
    first = min(reshaped, key=lambda source: source.order, default=None)
    if first is None or first.step is None:
        return
    for source in reshaped:  # a final state, or packed sequences
        if source.step is not None and source.step.name in ops.RECURRENT:
            test.leak, test.is_summary = Passage(source.step.stack, source.step.name), source.index > 0
            return
    largest_input = max(math.prod(source.shape) for source in first.step.inputs if source in spreads)
    if math.prod(first.shape) * length <= 4 * largest_input and 2 * math.prod(first.shape) < largest_input:
        test.leak, test.is_summary = Passage(first.step.stack, first.step.name, output_shape=first.shape), True
    else:
        test.leak.prepared = first.step.stack


def _sources(value: Value, spreads: dict[Value, _Spread]) -> tuple[list[Value], list[Value]]:
    """The nearest ancestors that have the early change, and those on the way that have no axis for the sequence."""
    early: list[Value] = []
    reshaped: list[Value] = []
    pending, seen = [value], {value}
    for current in pending:
        if current.step is None:
            continue
        for source in (*current.step.inputs, *current.step.after):
            if source in seen or source not in spreads:
                continue
            seen.add(source)
            if spreads[source].is_early:
                early.append(source)
            elif spreads[source].is_early is None:
                reshaped.append(source)
                pending.append(source)
    return early, reshaped


def _is_early(changed: Tensor, length: int, sequences: int, cut: int) -> bool | None:
    """Whether the change shows before `cut`, however the tensor's axes are read."""
    readings = []
    if length in changed.shape:
        readings.append(changed)
    if sequences > 1 and sequences * length in changed.shape:
        axis = changed.shape.index(sequences * length)
        readings += [torch.unflatten(changed, axis, sizes) for sizes in ((sequences, length), (length, sequences))]
    if not readings:
        return None
    # Attention scores have two such axes, and only the block that is early on both must be unchanged.
    blocks = [
        reading[tuple(slice(cut) if size == length else slice(None) for size in reading.shape)] for reading in readings
    ]
    return all(block.any() for block in blocks)
