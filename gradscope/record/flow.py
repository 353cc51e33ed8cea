"""The size of the gradient at every node of a graph, and of the updates that follow. All are unscaled."""

from __future__ import annotations

import math

from msgspec import Struct

from gradscope.record.graph import Backward, ParameterId

Norm = float | None
"""An L2 norm. It is 0 only if every element is. None stands for NaN or inf, and for a gradient that was not read."""


def rounded(norm: float) -> Norm:
    """A norm as the record holds it."""
    return float(f"{norm:.4g}") if math.isfinite(norm) else None


class Units(Struct, frozen=True, array_like=True):
    """The features or channels of an operation that can block a gradient, such as `relu` or `clamp`."""

    total: int
    blocked: int  # they were given a gradient, and passed on none for any sample of the batch


class Flow(Struct, omit_defaults=True):
    """The gradients of one backward call. Both lists are indexed as the nodes of its graph are."""

    backward: Backward
    received: list[Norm]  # by each node, summed over its consumers; None for a leaf
    passed: list[tuple[Norm, ...]]  # by each node to each of its `Node.inputs`; empty if the node did not run
    units: dict[int, Units] = {}


class UpdateSizes(Struct):
    """How far one update moved each weight. For a large tensor both norms are estimated from some of its elements."""

    iteration: int
    sizes: dict[ParameterId, tuple[float, float]]  # the norm of the change, and that of the weight before it


class NormSample(Struct):
    """The norm of each parameter's gradient at the end of one iteration."""

    iteration: int
    norms: dict[ParameterId, Norm]


class Jump(Struct):
    """A backward call whose loss or total gradient norm was far above those of its line's previous calls."""

    backward: Backward
    loss: tuple[float, float] | None  # the usual value and this call's, if it jumped
    norm: tuple[float, float] | None
    norms: dict[ParameterId, Norm]

    @property
    def factor(self) -> float:
        return max(value / usual for usual, value in filter(None, (self.loss, self.norm)))
