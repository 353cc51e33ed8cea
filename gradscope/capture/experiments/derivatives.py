"""Compares the gradients that autograd gives for a function with central differences, one input at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from gradscope.capture.experiments.isolation import Inconclusive, Noise
from gradscope.record.experiments import GradientTest

Differentiable = Callable[[dict[int, Tensor]], list[Tensor]]
"""Takes the inputs that need gradients, by position. It must give the same outputs each time."""

AGREEMENT = 1e-3
_SEEDS = 4  # incoming gradients
_DIRECTIONS, _DIRECTIONS_FOR_SCALARS = 2, 6
_RESCALING = -1.7  # not a power of two, so that rounding in the backward shows
_TINY = 1e-6
_NONLINEAR = 0.1

# Steps relative to each element, by the bits of its type: the one to try first, and all of them.
_STEPS = {
    16: (0.03, (0.3, 0.1, 0.03, 0.01)),
    32: (1e-3, (0.1, 0.03, 0.01, 1e-3, 1e-4)),
    64: (1e-6, (0.1, 0.03, 0.01, 1e-4, 1e-6, 1e-7)),
}


@dataclass
class _Differences:
    """The central differences for one size of step."""

    moves: list[Tensor]  # of the input, after rounding, for each direction and for a step of 1
    slopes: Tensor  # [directions, outputs]
    asymmetry: float  # between the two sides, which a kink makes large
    changed: int  # output elements


class Comparison:
    def __init__(self, function: Differentiable, inputs: dict[int, Tensor]) -> None:
        self._function = function
        self._inputs = inputs
        self._noise = Noise()
        self.outputs = self._evaluate(inputs)
        self._center = _joined(self.outputs)
        if self._center.isnan().any():
            raise Inconclusive("its output holds NaN")
        if _distance(_finite(_joined(self._evaluate(inputs))), _finite(self._center)) > _TINY:
            raise Inconclusive("it gives another result each time")
        self._seeds = [[self._noise.normal(output) for output in self.outputs] for _ in range(_SEEDS)]
        self._gradients = [self._backward(seed) for seed in self._seeds]
        self._rescaled = self._backward([_RESCALING * part for part in self._seeds[0]])

    def test(self, position: int) -> GradientTest:
        gradients = [found[position] for found in self._gradients]
        if not all(gradient.isfinite().all() for gradient in gradients):
            return GradientTest(position, noise=1.0)
        test = GradientTest(position, absent=not any(gradient.any() for gradient in gradients))
        count = _DIRECTIONS if len(self._center) > _SEEDS else _DIRECTIONS_FOR_SCALARS
        directions = [self._direction(self._inputs[position]) for _ in range(count)]
        first_step, steps = _STEPS[torch.finfo(self._inputs[position].dtype).bits]

        differences = self._differences(position, directions, first_step)
        test.error = self._error(gradients, differences)
        if test.error < AGREEMENT and differences.changed:
            return test
        differences = self._least_noisy(test, directions, steps)
        test.error = self._error(gradients, differences)
        self._describe_use_of_seed(test, differences)
        if test.error > AGREEMENT and not (test.flat or test.absent):
            self._describe_error(test, gradients, differences)
        return test

    def _evaluate(self, inputs: dict[int, Tensor]) -> list[Tensor]:
        return [output.detach() for output in self._function(_as_leaves(inputs))]

    def _backward(self, seed: list[Tensor]) -> dict[int, Tensor]:
        """Each backward gets a forward of its own, since it may use up what that saved."""
        leaves = _as_leaves(self._inputs)
        pairs = [pair for pair in zip(self._function(leaves), seed, strict=True) if pair[0].requires_grad]
        if not pairs:
            return {position: torch.zeros_like(leaf) for position, leaf in self._inputs.items()}
        outputs, incoming = [output for output, _ in pairs], [part.clone() for _, part in pairs]
        found = torch.autograd.grad(outputs, list(leaves.values()), incoming, materialize_grads=True)
        return {position: gradient.detach().to_dense() for position, gradient in zip(leaves, found, strict=True)}

    def _direction(self, tensor: Tensor) -> Tensor:
        """A move in proportion to each element, which neither crosses a kink at zero nor leaves a positive domain."""
        direction = self._noise.normal(tensor).tanh() if not tensor.is_complex() else self._noise.normal(tensor)
        if tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] and torch.allclose(tensor, tensor.mH, atol=_TINY):
            direction = (direction + direction.mH) / 2  # a backward may rely on symmetry
        if tensor.any():
            return direction * _finite(tensor.abs())
        return direction

    def _differences(self, position: int, directions: list[Tensor], step: float) -> _Differences:
        moves, slopes, bends = [], [], []
        for direction in directions:
            ahead, behind = self._inputs[position] + step * direction, self._inputs[position] - step * direction
            above, below = (_joined(self._evaluate(self._inputs | {position: moved})) for moved in (ahead, behind))
            moves.append(_finite(_flat(ahead) - _flat(behind)) / (2 * step))
            slopes.append((above - below).where(self._center.isfinite(), 0.0) / (2 * step))
            bends.append(_finite((above - self._center) + (below - self._center)).norm() / (2 * step))
        stacked = torch.stack(slopes)
        asymmetry = _ratio(torch.stack(bends).norm(), stacked.norm())
        return _Differences(moves, stacked, asymmetry, int(stacked.count_nonzero()))

    def _least_noisy(self, test: GradientTest, directions: list[Tensor], steps: Sequence[float]) -> _Differences:
        """The differences that agree best with those of the next smaller step. That disagreement is the noise."""
        ladder = (self._differences(test.position, directions, step) for step in steps)
        best, most_changed, test.noise = None, 0, 1.0
        for coarse, fine in pairwise(ladder):
            most_changed = max(most_changed, coarse.changed, fine.changed)
            noise = max(_distance(coarse.slopes, fine.slopes), fine.asymmetry)
            if fine.changed and noise < test.noise:
                best, test.noise = fine, noise
        test.flat = not most_changed
        test.stepwise = 4 * fine.changed < most_changed
        return best or fine

    def _numerical(self, differences: _Differences) -> Tensor:
        """The derivative for each pair of a seed and a direction."""
        return torch.stack([differences.slopes @ _joined(seed) for seed in self._seeds])

    def _error(self, gradients: Sequence[Tensor], differences: _Differences) -> float:
        return _distance(_analytical(gradients, differences), self._numerical(differences))

    def _describe_use_of_seed(self, test: GradientTest, differences: _Differences) -> None:
        """A true backward is linear in the incoming gradient."""
        if test.absent:
            return
        first, second = (found[test.position] for found in self._gradients[:2])
        incoming = [part.to(first).view_as(first) for part in self._seeds[0] if part.numel() == first.numel()]
        test.ignores_incoming = torch.equal(first, second) and torch.equal(first, self._rescaled[test.position])
        test.passes_incoming = any(torch.equal(first, part) for part in incoming)
        nonlinearity = _distance(_flat(self._rescaled[test.position]), _RESCALING * _flat(first))
        test.nonlinear = nonlinearity > _NONLINEAR
        if not test.nonlinear:
            test.noise = max(test.noise, nonlinearity)
        elif not test.ignores_incoming:
            small = [self._backward([_TINY * part for part in seed])[test.position] / _TINY for seed in self._seeds]
            only_drops = any(bool(((first == part) | (first == 0)).all()) for part in incoming)
            test.clips_incoming = only_drops or self._error(small, differences) < _tolerance(test)

    def _describe_error(self, test: GradientTest, gradients: list[Tensor], differences: _Differences) -> None:
        """Look for a simple change that makes the gradient right."""
        tolerance = min(_tolerance(test), test.error / 3)
        numerical, analytical = self._numerical(differences), _analytical(gradients, differences)
        factor = float((analytical * numerical).sum() / numerical.square().sum())
        if _distance(analytical, factor * numerical) < tolerance:
            test.factor = factor
        shape = gradients[0].shape
        for other in self._inputs:
            others = [found[other] for found in self._gradients]
            if other != test.position and others[0].shape == shape and self._error(others, differences) < tolerance:
                test.swapped_with = other
        if len(shape) > 1 and shape[-1] == shape[-2]:
            test.transposed = self._error([gradient.mT for gradient in gradients], differences) < tolerance


def _tolerance(test: GradientTest) -> float:
    return max(3 * test.noise, AGREEMENT)


def _analytical(gradients: Sequence[Tensor], differences: _Differences) -> Tensor:
    moves = torch.stack(differences.moves)
    found = torch.stack([moves @ _flat(gradient).to(moves) for gradient in gradients])
    return found.to(differences.slopes)


def _as_leaves(inputs: dict[int, Tensor]) -> dict[int, Tensor]:
    return {position: tensor.detach().requires_grad_() for position, tensor in inputs.items()}


def _flat(tensor: Tensor) -> Tensor:
    """A real vector, of at least single precision."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_flat(tensor) for tensor in tensors])


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _distance(first: Tensor, second: Tensor) -> float:
    """Relative to the larger of the two; 1 if either is not finite."""
    return _ratio((first - second).norm(), torch.maximum(first.norm(), second.norm()))


def _ratio(part: Tensor, whole: Tensor) -> float:
    if not part:
        return 0.0
    return float((part / whole).nan_to_num(1.0, 1.0))
