"""Shapes and activations on the way to a loss, as seen in the first calls of each line."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gradscope.record.graph import Shape
from gradscope.record.places import StackId

Scale = Literal["probabilities", "log-probabilities", "logits"]
"""What the values of a tensor are, by the operation that made them. `logits` are a layer's raw output."""

MatrixUseKind = Literal["arithmetic", "nonlinear", "row-sums", "total", "other-matrix", "as-matrix"]
"""
`row-sums` reduces one of the two axes of samples, and `total` gives a single number.
`other-matrix` combines it with a matrix that no such broadcast made. `as-matrix` is any other operation.
"""


class ShapedOperand(Struct, omit_defaults=True):
    """One argument of an elementwise operation."""

    stack: StackId  # of that operation
    position: int  # among its arguments
    shape: Shape
    has_graph: bool = False
    origin: StackId | None = None  # the operation that gave it this shape
    origin_op: str = ""  # empty when only the place is known


class MatrixUse(Struct, frozen=True, array_like=True):
    kind: MatrixUseKind
    op: str
    stack: StackId


class Broadcast(Struct, omit_defaults=True):
    """Two tensors with one entry for each sample, such as [B, 1] and [B], met and gave one for each pair."""

    op: str
    column: ShapedOperand  # the one with more dimensions
    row: ShapedOperand
    shape: Shape  # of the matrix
    iteration: int
    is_self_pair: bool = False  # both are one tensor
    has_self_paired_operand: bool = False  # another operation pairs one of the two with itself
    was_rectangular: bool = False  # in another call of this line, the two had different lengths
    uses: tuple[MatrixUse, ...] = ()
    later_operands: tuple[ShapedOperand, ...] = ()  # further per-sample tensors that the matrix meets
    merged_with: tuple[StackId, ...] = ()  # other broadcasts, whose matrices it meets
    backpropagated: bool = False  # a total of it is in a loss
    is_averaged_sum: bool = False  # the two were added or subtracted, and then only shifted, scaled and averaged

    @property
    def stack(self) -> StackId:
        return self.column.stack


class Activation(Struct, omit_defaults=True):
    """An operation that expects values on one scale was given them on another."""

    consumer: str  # "cross_entropy", "Categorical"
    stack: StackId
    position: int  # of the argument
    expected: Scale
    given: Scale
    producer: str  # "softmax", "linear"
    producer_stack: StackId
    iteration: int
    axis_from_end: int | None = None  # of the classes, in the consumer's argument; -1 is the last
    is_changed: bool = False  # the values were scaled or averaged between the two
    is_reduced: bool = True  # False for `reduction="none"`
    later_ops: tuple[str, ...] = ()  # that the consumer's result goes through, until it is a single number
    other_uses: tuple[tuple[str, StackId], ...] = ()  # operations that read the producer's values too
    backpropagated: bool = False  # the consumer is in a loss's graph
    is_in_loss_formula: bool = False  # no layer comes between the consumer and that loss
