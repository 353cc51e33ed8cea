"""Follows lines that write to weights between their steps, and measures how much of a step they leave.

A write that blends a weight with values that never change gives `after = (1 - kept) * fixed + kept * before`. Lookahead
and Reptile blend with values that follow the training, and a projection is no blend, so neither fits that equation.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradscope.capture.collectors.protocol import OptimizerStep
from gradscope.capture.collectors.step_effects import StepEffects
from gradscope.capture.collectors.watching import NEVER, OperationCall, OperationCollector, Watches
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import digests, readback
from gradscope.record.updates import WriteAfterStep

MOST_LINES = 16
MEASURED_WRITES = 5  # of each line
LONGEST_WAIT = 4096  # steps, for a line's next write
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "embedding", "matmul", "__matmul__", "lstm", "gru", "einsum")


@dataclass
class _Line:
    """One line that writes, and the samples of the one weight that stands for all that it writes to."""

    facts: WriteAfterStep
    leaf: Leaf
    has_written: bool = True  # since the latest step
    measured: int = 0
    before: Tensor | None = None  # after the latest step
    earlier: tuple[Tensor, Tensor] | None = None  # before and after the first write that was sampled
    fingerprint: Tensor | None = None  # after the first write of all
    at_backward: tuple[Tensor, Tensor] | None = None  # a sample and a fingerprint, at the first call since the step


class LateWrites(OperationCollector):
    hears_routine = False

    def __init__(self, context: Context, clock: Clock, watches: Watches, effects: StepEffects) -> None:
        self._effects = effects
        self._record = context.record
        self._gaps = context.gaps
        self._clock = clock
        self._watches = watches
        self._lines: dict[CallSite, _Line] = {}
        self._layer_ran = False  # since the latest step

    def watches(self, name: str) -> bool:
        return name in _LAYERS

    def after_operation(self, call: OperationCall) -> int:
        self._layer_ran = True
        return NEVER

    def weights_written(self, weights: list[Leaf], site: CallSite) -> None:
        if not self._clock.is_after_step:  # such a write is part of the update, or perturbs the weights for one pass
            if not self._clock.is_in_step:
                for written in self._lines.values():
                    if written.leaf in weights:
                        written.facts.perturbed = site.id
            return
        line = self._lines.get(site) or self._add_line(weights, site)
        if line is None:
            return
        facts = line.facts
        if not line.has_written or not facts.writes:
            line.has_written = True
            facts.writes += 1
            facts.last_step = self._record.optimizers[facts.optimizer].steps
            facts.used_before |= self._layer_ran and line.before is not None
        if facts.writes == 1:
            facts.parameters.update(leaf.id for leaf in weights)
            line.leaf = max([line.leaf, *filter(_is_learning, weights)], key=lambda leaf: len(leaf.facts.shape))

    def before_backward(self, call: BackwardCall) -> None:
        if self._clock.is_after_step:
            for line in self._lines.values():
                if line.has_written and line.measured < MEASURED_WRITES:
                    line.at_backward = _digest(line.leaf)

    def step_begins(self, step: OptimizerStep) -> None:
        """Measure only now, since a write may be taken back before the step, as with binary weights."""
        for line in self._lines.values():
            if line.facts.optimizer == step.id and line.has_written and line.measured < MEASURED_WRITES:
                self._measure(line)

    def after_step(self, step: OptimizerStep) -> None:
        for line in self._lines.values():
            if line.facts.optimizer != step.id:
                continue
            line.has_written, line.before, line.at_backward = False, None, None
            if line.measured < MEASURED_WRITES and step.facts.steps - line.facts.last_step < LONGEST_WAIT:
                line.before = digests.sample(line.leaf.value.tensor())
                if self._layer_ran:
                    self._layer_ran = False
                    self._watches.wake(self)

    def _add_line(self, weights: list[Leaf], site: CallSite) -> _Line | None:
        leaf = next(filter(_is_learning, weights), None)
        if leaf is None:
            return None
        if len(self._lines) >= MOST_LINES:
            self._gaps.note("step-effects")
            return None
        optimizer = leaf.facts.optimizers[-1]
        facts = WriteAfterStep(site.id, optimizer, self._clock.iteration, set())
        facts.first_step = self._record.optimizers[optimizer].steps
        self._record.writes_after_steps.append(facts)
        line = self._lines[site] = _Line(facts, leaf)
        self.hear_routine(True)
        return line

    def _measure(self, line: _Line) -> None:
        before, now, initial = line.before, _digest(line.leaf), self._effects.first_sample(line.leaf)
        if now is None or initial is None or not digests.are_alike(initial, now[0]):
            return
        if before is None and line.facts.perturbed is not None:
            return  # without the stepped values, it is not known whether the write was taken back
        after, fingerprint = _as_written(line, now)
        if line.fingerprint is None:
            line.fingerprint = fingerprint
        if before is None or not digests.are_alike(before, after):
            return
        if line.earlier is None or not digests.are_alike(line.earlier[1], after):
            line.earlier = before, after
            return
        line.measured += 1
        fits = [*_blend(before, after, *line.earlier), *_blend(before, after, initial, initial)]
        readback.read_later([fingerprint == line.fingerprint, *fits], partial(_note_share, line.facts))


def _digest(leaf: Leaf) -> tuple[Tensor, Tensor] | None:
    weight = leaf.value.tensor()
    sample, fingerprint = digests.sample(weight), digests.fingerprint(weight)
    return None if sample is None or fingerprint is None else (sample, fingerprint)


def _as_written(line: _Line, now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Leave out a later perturbation, as in sharpness-aware training, unless it takes the write back."""
    before, written = line.before, line.at_backward
    if before is None or written is None or not all(digests.are_alike(before, one[0]) for one in (written, now)):
        return now
    is_taken_back = 4 * (now[0].float() - before.float()).norm() < (written[0].float() - before.float()).norm()
    return torch.where(is_taken_back, now[0], written[0]), torch.where(is_taken_back, now[1], written[1])


def _is_learning(leaf: Leaf) -> bool:
    return bool(leaf.facts.optimizers) and leaf.facts.had_nonzero_grad and leaf.facts.instances == 1


def _blend(before: Tensor, after: Tensor, other_before: Tensor, other_after: Tensor) -> list[Tensor]:
    """Fit `kept` to two writes. Gives whether the steps show in the sample, whether it fits, and `kept` itself."""
    rounding = 4 * torch.finfo(after.dtype).eps * after.float().norm()
    stepped, left = before.float() - other_before.float(), after.float() - other_after.float()
    kept = (stepped @ left / (stepped @ stepped)).nan_to_num(0, 0, 0)
    misfit = (left - kept * stepped).norm()
    # Where the sample did not change, the rest of the weight may have: only the fingerprint can tell.
    fits = (misfit <= rounding) & left.any()
    return [stepped.norm() > 8 * rounding, fits, kept]


def _note_share(facts: WriteAfterStep, numbers: list[float]) -> None:
    is_restored, fits = numbers[0], (numbers[1:4], numbers[4:7])
    if not any(is_visible for is_visible, _, _ in fits):
        return
    shares = [round(kept, 6) for is_visible, does_fit, kept in fits if is_visible and does_fit]
    facts.kept.append(0.0 if is_restored else next(iter(shares), None))
