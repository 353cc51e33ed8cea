"""Finds where per-sample values are broadcast to one value for each pair of samples, and what becomes of those."""

from __future__ import annotations

import math
from itertools import combinations, zip_longest

import torch
from msgspec.structs import replace
from torch import Tensor

from gradscope import op_families as families
from gradscope.capture.collectors.lineages import HeardCall, Inspector, Trail
from gradscope.capture.core.clock import Clock
from gradscope.capture.leaves.lineage import Lineage
from gradscope.capture.stacks.sites import CallSite
from gradscope.record.graph import Shape
from gradscope.record.loss_inputs import Broadcast, MatrixUse, MatrixUseKind, ShapedOperand
from gradscope.record.model import Record

_TOTALS = families.SUMS | {"max", "min", "amax", "amin", "std", "var", "norm", "median", "any", "all"}
_NORMS = frozenset({"norm", "linalg_norm", "linalg_vector_norm"})
_NEUTRAL = families.COPIES | families.RESHAPES | families.JOINS | families.ARITHMETIC | families.ELEMENTWISE_LOSSES
_CHECKS = frozenset({"isnan", "isinf", "isfinite"})
_ADDITIONS = frozenset({"add", "sub"})
_KEEP_THE_MEAN = _ADDITIONS | families.COPIES | families.RESHAPES | {"neg", "mean"}


class MatrixTrail(Trail):
    """Follows a matrix of pairs until it is a single number, or is used as only a matrix can be."""

    def __init__(self, facts: Broadcast, sources: tuple[object, object]) -> None:
        self.facts = facts
        self.sources = sources
        self.samples = max(facts.column.shape[0], facts.row.shape[0])
        self._size_of_operands = min(math.prod(facts.column.shape), math.prod(facts.row.shape))
        self.uses: dict[MatrixUse, None] = {}
        self.later_operands: dict[tuple[int, int], ShapedOperand] = {}
        self.merged_with: set[int] = set()
        self.totals: set[CallSite] = set()  # where it became a single number

    def passes_through(self, heard: HeardCall) -> bool:
        if not heard.outputs or heard.op in _CHECKS:
            return False
        carrier = next(tensor for tensor, lineage in heard.inputs if self in lineage.trails)
        output = heard.outputs[0][0]
        kind = self._kind_of_use(heard, carrier, output)
        self.uses[MatrixUse(kind, heard.op, heard.site.id)] = None
        if not _commutes_with_mean(heard, carrier):
            self.facts.is_averaged_sum = False
        if heard.op in families.ELEMENTWISE and carrier.numel() > self._size_of_operands:
            self._note_operands(heard, carrier)
        if kind == "total":
            self.totals.add(heard.site)
        return kind not in ("total", "as-matrix")

    def _kind_of_use(self, heard: HeardCall, carrier: Tensor, output: Tensor) -> MatrixUseKind:
        op = heard.op
        if op in _TOTALS | _NORMS | families.ELEMENTWISE_LOSSES and output.numel() == 1:
            return "total"
        if op in families.SUMS | _NORMS:
            if output.shape.count(self.samples) < carrier.shape.count(self.samples):
                return "row-sums"
            return "nonlinear" if op in _NORMS else "arithmetic"
        if op in _NEUTRAL or _selects_rows(heard) or heard.site.stack.library.startswith("torch.distributions"):
            return "arithmetic"
        if op in families.ELEMENTWISE and output.numel() >= carrier.numel():
            return "nonlinear"
        return "as-matrix"

    def _note_operands(self, heard: HeardCall, carrier: Tensor) -> None:
        for tensor, lineage in heard.inputs:
            if self in lineage.trails:
                continue
            others = [trail for trail in lineage.trails if isinstance(trail, MatrixTrail)]
            self.merged_with.update(trail.facts.stack for trail in others)
            if tensor.shape in (self.facts.column.shape, self.facts.row.shape):
                operand = _describe(heard, tensor, lineage)
                self.later_operands[operand.stack, operand.position] = operand
            elif not others and self._spans_all_pairs(tensor, carrier):
                self.uses[MatrixUse("other-matrix", heard.op, heard.site.id)] = None

    def _spans_all_pairs(self, tensor: Tensor, carrier: Tensor) -> bool:
        has_both_axes = tensor.shape.count(self.samples) >= self.facts.shape.count(self.samples)
        return has_both_axes or tensor.numel() >= carrier.numel()


class Broadcasts(Inspector):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._trails: dict[CallSite, MatrixTrail] = {}
        self._rectangular: set[object] = set()  # the lines that paired tensors of different lengths
        self._self_paired: set[object] = set()  # the sources of the tensors that were paired with themselves

    def inspect(self, heard: HeardCall) -> bool:
        if heard.op not in families.ELEMENTWISE or not heard.outputs or heard.op.endswith("_like"):
            return False
        for pair in combinations(heard.inputs, 2):
            column, row = sorted(pair, key=lambda operand: -operand[0].dim())
            shapes = tuple(column[0].shape), tuple(row[0].shape)
            if shapes[0] == shapes[1] or not _expand_each_other(*shapes):
                continue
            if _hold_the_same_samples(*shapes):
                self._note(heard, column, row)
                return True  # a later batch may show that the two lengths were equal by chance
            self._rectangular.add(_line_of(heard.site))
        return False

    def snapshot(self, record: Record) -> None:
        record.broadcasts = [
            replace(
                trail.facts,
                has_self_paired_operand=not self._self_paired.isdisjoint(trail.sources),
                was_rectangular=_line_of(site) in self._rectangular,
                uses=tuple(trail.uses),
                later_operands=tuple(trail.later_operands.values()),
                merged_with=tuple(sorted(trail.merged_with)),
                backpropagated=any(total.walked for total in list(trail.totals)),
            )
            for site, trail in list(self._trails.items())
        ]

    def _note(self, heard: HeardCall, column: tuple[Tensor, Lineage], row: tuple[Tensor, Lineage]) -> None:
        sources = column[1].source, row[1].source
        trail = self._trails.get(heard.site)
        if trail is None:
            shape = _broadcast_shape(tuple(column[0].shape), tuple(row[0].shape))
            operands = _describe(heard, *column), _describe(heard, *row)
            facts = Broadcast(heard.op, *operands, shape, self._clock.iteration, is_averaged_sum=heard.op in _ADDITIONS)
            trail = self._trails[heard.site] = MatrixTrail(facts, sources)
        if sources[0] is sources[1]:
            trail.facts.is_self_pair = True
            self._self_paired.add(sources[0])
        if heard.outputs[0][0].numel() == 1:  # a loss function has reduced the matrix already
            trail.totals.add(heard.site)
            trail.uses[MatrixUse("total", heard.op, heard.site.id)] = None
        else:
            heard.start(trail)


def _line_of(site: CallSite) -> object:
    """What the calls of one expression share, whoever their callers are."""
    return site.stack.span if site.direct else site


def _describe(heard: HeardCall, tensor: Tensor, lineage: Lineage) -> ShapedOperand:
    arguments = [*heard.call.args, *heard.call.kwargs.values()]
    position = next((index for index, argument in enumerate(arguments) if argument is tensor), len(arguments))
    origin = lineage.shaped_at
    is_known = origin is not None and origin.sources is heard.site.sources  # and not of an earlier trace
    return ShapedOperand(
        heard.site.id,
        position,
        tuple(tensor.shape),
        tensor.requires_grad,
        origin.id if origin and is_known else None,
        lineage.shaped_by,
    )


def _commutes_with_mean(heard: HeardCall, carrier: Tensor) -> bool:
    if heard.op in _KEEP_THE_MEAN:
        return heard.outputs[0][0].is_floating_point()
    factors = [argument for argument in heard.call.args if isinstance(argument, Tensor) and argument.numel() > 1]
    is_numerator = heard.call.name in ("div", "__truediv__") and heard.call.args[0] is carrier
    return len(factors) == 1 and (is_numerator or heard.op in ("mul", "rmul", "imul"))


def _selects_rows(heard: HeardCall) -> bool:
    """Whether this is `matrix[indices]` or `matrix[start:end]`, as for a minibatch."""
    if heard.op != "getitem":
        return False
    index = heard.call.args[1]
    if isinstance(index, Tensor):
        return index.dim() == 1 and index.dtype is not torch.bool
    return not isinstance(index, (tuple, int))


def _aligned(first: Shape, second: Shape) -> list[tuple[int, int]]:
    return list(zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]


def _broadcast_shape(first: Shape, second: Shape) -> Shape:
    return tuple(map(max, _aligned(first, second)))


def _expand_each_other(first: Shape, second: Shape) -> bool:
    sizes = _aligned(first, second)
    is_first_expanded = any(left == 1 and right > 1 for left, right in sizes)
    is_second_expanded = any(right == 1 and left > 1 for left, right in sizes)
    return is_first_expanded and is_second_expanded and all(1 in pair or pair[0] == pair[1] for pair in sizes)


def _hold_the_same_samples(column: Shape, row: Shape) -> bool:
    """Whether they differ only by axes of length 1, or begin with one length that broadcasting sets apart."""
    if [size for size in column if size != 1] == [size for size in row if size != 1]:
        return True
    offset = len(column) - len(row)
    return offset > 0 and column[0] == row[0] > 1 and column[offset] == 1
