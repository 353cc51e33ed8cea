"""Runs a recorded forward pass again: once as it was, and in step with that once for each change of an input.

All runs draw the same random numbers, so an element differs between them only if it depends on what was changed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradscope.capture.experiments.isolation import (
    Inconclusive,
    Noise,
    RandomSource,
    RandomState,
    TorchRandomState,
    failure_text,
)
from gradscope.capture.experiments.tape import Step, Value, ancestry, is_continuous, substitute
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.arguments import tensors_in

# Most kernels give the very same bits for what does not depend on a change. An FFT or an atomic sum does not.
ROUNDING = 3e-5
_MASK_VALUES = 1e4  # what is larger stands for minus infinity, and says nothing about the scale of a tensor
_WOKEN_WEIGHTS = 0.05

Watcher = Callable[[Value, list[Tensor]], None]
"""Is shown each value that depends on the input, as every run computed it. The unchanged run is first."""


@dataclass(frozen=True)
class Change:
    """Alter the input at these indices of one axis."""

    axis: int
    indices: Sequence[int]


class Replay:
    def __init__(self, result: Value, written: set[int], generators: Sequence[RandomSource]) -> None:
        self.result = result
        self.values = ancestry([result])
        self._written = written
        self._generators = generators
        self._outputs: dict[Step, list[Value]] = {}
        self._last_use: dict[Value, Step] = {}
        for value in self.values:
            if value.step is not None:
                self._outputs.setdefault(value.step, []).append(value)
                self._last_use.update(dict.fromkeys((*value.step.inputs, *value.step.after), value.step))

    def has_step(self, *names: str) -> bool:
        return any(step.name in names for step in self._outputs)

    def require_whole(self) -> None:
        """An experiment that found nothing proves nothing if a part of the model was not repeated."""
        if any(value.is_unseen for value in self.values):
            raise Inconclusive("a part of the model runs in TorchScript, an extension, torch.func or autograd.grad")

    def run(
        self, source: Value, changes: Sequence[Change], watcher: Watcher | None = None, fix_batch_norm: bool = False
    ) -> list[Tensor]:
        """The result as it was, and after each change of `source`."""
        noise, runs = Noise(), 1 + len(changes)
        live: dict[Value, list[Tensor]] = {}
        affected = {source}

        def store(value: Value, tensors: list[Tensor]) -> None:
            if value is source:
                tensors = [tensors[0].clone(), *(_changed(tensors[0], change, noise) for change in changes)]
            live[value] = tensors
            if watcher is not None and value in affected:
                watcher(value, tensors)

        with torch.no_grad():
            for step, outputs in self._outputs.items():
                for value in step.inputs:
                    if value.step is None and value not in live:
                        store(value, self._constant(value, runs, noise))
                if not affected.isdisjoint((*step.inputs, *step.after)):
                    affected.update(outputs)
                results = self._repeat(step, live, runs, fix_batch_norm)
                for value in outputs:
                    store(value, [_widened(result[value.index]) for result in results])
                for value in (*step.inputs, *step.after):
                    if self._last_use[value] is step:
                        live.pop(value, None)
        original, *others = live[self.result]
        if original.isnan().any() or any(other.isnan().any() for other in others):
            raise Inconclusive("the predictions hold NaN when the forward pass is repeated")
        return [original, *others]

    def follow(self, source: Value, changes: Sequence[Change], watcher: Watcher, fix_batch_norm: bool = False) -> None:
        """Show a watcher how changes spread, beside a control run: what differs without a change proves nothing."""

        def without_control(value: Value, tensors: list[Tensor]) -> None:
            watcher(value, tensors[:-1])

        original, *_, control = self.run(source, [*changes, Change(0, ())], without_control, fix_batch_norm)
        if differs(original, control).any():
            raise Inconclusive("the forward pass gives another result each time")

    def _constant(self, value: Value, runs: int, noise: Noise) -> list[Tensor]:
        tensor = value.constant
        assert tensor is not None
        is_freed = tensor.layout is torch.strided and tensor.numel() and not internals.storage_size(tensor)
        if not internals.is_plain(tensor) or is_freed:
            raise Inconclusive("the model uses sharded weights or a tensor subclass")
        is_written = internals.storage_of(tensor) in self._written or internals.version_of(tensor) != value.version
        tensor = _widened(tensor)
        if value.is_trainable and not tensor.any():
            # A projection that starts at zero hides what will pass through it after the first updates.
            tensor = _WOKEN_WEIGHTS * noise.normal(tensor).abs() * _signs_for(tensor, noise)
        if is_written and is_continuous(tensor):
            return [tensor.clone() for _ in range(runs)]
        return [tensor] * runs

    def _repeat(
        self, step: Step, live: dict[Value, list[Tensor]], runs: int, fix_batch_norm: bool
    ) -> list[list[Tensor]]:
        calls = [_arguments(step, live, run) for run in range(runs)]
        try:
            if step.name == "batch_norm" and step.kwargs.get("training"):
                return _batch_norms(calls, fix_batch_norm)
            state = (RandomState if step.is_opaque else TorchRandomState)(self._generators)
            results = []
            for args, kwargs in calls:
                state.restore()
                result = step.function(*args, **kwargs)
                results.append(tensors_in(args[:1] if result is None else [result], []))
        except Exception as error:
            raise Inconclusive(f"`{step.name}` could not be repeated ({failure_text(error)})") from error
        return results


def differs(original: Tensor, other: Tensor, tolerance: float = ROUNDING) -> Tensor:
    """Which elements differ by more than rounding explains."""
    if original.layout is not torch.strided:
        original, other = original.to_dense(), other.to_dense()
    if torch.equal(original, other):
        return torch.zeros_like(original, dtype=torch.bool)
    limit = original.abs().nan_to_num_(0.0, 0.0, 0.0)
    typical = limit.where(limit < _MASK_VALUES, 0.0).mean()
    return (original - other).abs() > limit.add_(typical).mul_(tolerance)


def _arguments(step: Step, live: dict[Value, list[Tensor]], run: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def tensor_of(value: Value) -> Tensor:
        return live[value][run]

    args, kwargs = substitute(step.args, Value, tensor_of), substitute(step.kwargs, Value, tensor_of)
    if step.name == "instance_norm" and kwargs.get("use_input_stats"):
        kwargs.update(running_mean=None, running_var=None)  # it would update the program's own
    return args, kwargs


def _batch_norms(calls: list[tuple[tuple[Any, ...], dict[str, Any]]], fixed: bool) -> list[list[Tensor]]:
    """Batch norm in training mode. If `fixed`, every run uses the statistics of the first."""
    mean = variance = None
    if fixed:
        first = calls[0][0][0]
        variance, mean = torch.var_mean(first, [0, *range(2, first.dim())], correction=0)
    results = []
    for args, kwargs in calls:
        kwargs["training"] = not fixed
        results.append([torch.nn.functional.batch_norm(args[0], mean, variance, **kwargs)])
    return results


def _changed(tensor: Tensor, change: Change, noise: Noise) -> Tensor:
    """Blend the chosen elements with others of the same tensor, which keeps them in the range of the data."""
    indices = torch.tensor(list(change.indices), dtype=torch.int64, device=tensor.device)
    blend = (tensor + noise.shuffled(tensor)) / 2
    return tensor.clone().index_copy_(change.axis, indices, blend.index_select(change.axis, indices))


def _signs_for(weight: Tensor, noise: Noise) -> Tensor | int:
    """A vector may be a scale that must not be negative. A matrix of one sign would blow its input up."""
    if weight.dim() < 2:
        return 1
    return noise.normal(weight).sgn()


def _widened(tensor: Tensor) -> Tensor:
    """In half precision, rounding would hide a weak dependence."""
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor
