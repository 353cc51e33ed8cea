"""Per-sample values of two shapes are broadcast to a matrix of all pairs, which the loss then averages."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope import op_families as families
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import named, shape_text
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Site
from gradscope.record.graph import Shape
from gradscope.record.loss_inputs import Broadcast, ShapedOperand
from gradscope.remedies import Remedy
from gradscope.remedies.loss_inputs import MatchShapes, Reshaping
from gradscope.source.files import span_of, variables_in
from gradscope.source.operands import as_receiver, operand_at, spelled

_SETS_AXES = families.RESHAPES | families.TRANSPOSES | {"getitem"}
_SELF_PAIR = Excuse("dismissed", "a tensor is paired with itself, which shows that all pairs are wanted")
_RECTANGULAR = Excuse("dismissed", "the same line also pairs tensors of different lengths")
_AS_MATRIX = Excuse("dismissed", "the result is used as a matrix")
_TRANSPOSED = Excuse("dismissed", "one operand is a row and the other a column, as for an outer product")
_KERNEL = Excuse("dismissed", "a nonlinear function of each pair is summed along one axis, as for a kernel")
_NO_TOTAL = Excuse("dismissed", "the result was not seen to be reduced to one number")
_IN_LIBRARY = Excuse("dismissed", "a library makes this matrix within a model")
_CONSTANT = Excuse("dismissed", "a matrix of constants is summed along one axis, as in preparing data")
_STATISTIC = Excuse("dismissed", "the script sets up these axes itself, and does not backpropagate the result")
_RESHAPED = Excuse("note", "the script sets up these axes itself, as a pairwise loss would")
_NOT_TRAINED_ON = Excuse("note", "the result is not backpropagated, so only a reported number is affected")
_SAME_MEAN = Excuse("note", "the mean of all pairwise sums equals the mean of each sample's own sum")


def _detect(evidence: Evidence) -> Iterator[Suspicion[Broadcast]]:
    broadcasts = evidence.record.broadcasts
    intended = {found.stack for found in broadcasts if _signs_of_intent(evidence, found)}
    for found in sorted(broadcasts, key=lambda found: not found.backpropagated):
        excuses = _signs_of_intent(evidence, found) + excuses_that_hold(
            (_AS_MATRIX, intended.intersection(found.merged_with)),
            (_NO_TOTAL, all(use.kind != "total" for use in found.uses)),
            (_NOT_TRAINED_ON, not found.backpropagated),
            (_SAME_MEAN, found.is_averaged_sum),
        )
        yield Suspicion(found, evidence.span(found.stack), iteration=found.iteration, excuses=excuses)


def _signs_of_intent(evidence: Evidence, found: Broadcast) -> list[Excuse]:
    """The mean over all pairs of a product or a squared error has no use, so pairwise code does something more."""
    kinds = {use.kind for use in found.uses}
    is_kernel, has_row_sums = "nonlinear" in kinds, "row-sums" in kinds
    is_loss_function = found.op in families.ELEMENTWISE_LOSSES
    stack = evidence.stack(found.stack)
    is_symmetric = found.column.has_graph and found.row.has_graph
    is_reshaped = not is_loss_function and _is_reshaped_for_it(evidence, found, is_symmetric)
    is_distance = is_symmetric and found.op == "sub"
    has_two_axes = len(found.column.shape) == len(found.row.shape)
    return excuses_that_hold(
        (_SELF_PAIR, found.is_self_pair or found.has_self_paired_operand),
        (_RECTANGULAR, found.was_rectangular),
        (_AS_MATRIX, kinds & {"as-matrix", "other-matrix"}),
        (_TRANSPOSED, has_two_axes and not (is_loss_function and _has_unplanned_axes(found))),
        (_KERNEL, is_kernel and has_row_sums),
        (_IN_LIBRARY, stack.library and stack.module and not stack.library.startswith("torch.")),
        (_CONSTANT, has_row_sums and not (found.column.has_graph or found.row.has_graph or found.later_operands)),
        (_STATISTIC, is_reshaped and not found.backpropagated),
        (_RESHAPED, is_reshaped and ((is_kernel and found.op != "mul") or has_row_sums or is_distance)),
    )


def _has_unplanned_axes(found: Broadcast) -> bool:
    return not all(operand.origin_op in _SETS_AXES for operand in (found.column, found.row))


def _is_reshaped_for_it(evidence: Evidence, found: Broadcast, is_symmetric: bool) -> bool:
    """Whether the same statement reshapes an operand. For two outputs of a model, the same function will do."""
    frames = evidence.stack(found.stack).frames
    for operand in (found.column, found.row):
        origin = evidence.stack(operand.origin)
        if operand.origin_op not in _SETS_AXES or origin.library or not origin.frames or not frames:
            continue
        if evidence.source.statement_at(origin.span) is evidence.source.statement_at(frames[-1]):
            return True
        is_nearby = origin.frames[:-1] == frames[:-1] and origin.frames[-1].function == frames[-1].function
        if is_symmetric and is_nearby:
            return True
    return False


def _describe(evidence: Evidence, verdict: Verdict[Broadcast]) -> Finding:
    found = verdict.details
    operands = sorted((found.column, found.row), key=lambda operand: operand.position)
    names = [_name_of(evidence, operand) for operand in operands]
    first, second = (
        f"{named(name, 'a tensor of shape')} {shape_text(operand.shape)}"
        for name, operand in zip(names, operands, strict=True)
    )
    matrix = shape_text(found.shape)
    label = f"every sample is paired with every other, in a {matrix} result"
    if found.op in families.ELEMENTWISE_LOSSES:
        label = f"`{found.op}` compares every sample with every other"
    origins = [_origin_site(evidence, operand, name) for name, operand in zip(names, operands, strict=True)]
    totals = [use.stack for use in found.uses if use.kind == "total"]
    total = None
    if totals and evidence.place(totals[-1]) != evidence.place(found.stack):
        total = evidence.site(totals[-1], "all the pairs are reduced to one number here", "used")
    variables = [name for operand in operands for name in _variables_of(evidence, operand)]
    effect = "the result then depends on the batch as a whole, and not on which values belong to one sample"
    if found.is_averaged_sum:
        effect = "the mean is still right, but a sum or a weight for each sample would not be"
    return Finding(
        verdict.code,
        verdict.severity,
        f"{first} and {second} are broadcast to {matrix}" + (" on the way to the loss" * found.backpropagated),
        evidence.site(found.stack, label, "used"),
        some(*origins, total),
        gather(variables, names, evidence.names_at(found.stack), evidence.flow(found.stack).names()),
        _advise(evidence, found),
        notes=(effect,),
    )


def _expression(evidence: Evidence, operand: ShapedOperand) -> ast.expr | None:
    return operand_at(evidence.source, evidence.stack(operand.stack), operand.position)


def _variables_of(evidence: Evidence, operand: ShapedOperand) -> list[str]:
    expression = _expression(evidence, operand)
    return [] if expression is None else variables_in(expression)


def _name_of(evidence: Evidence, operand: ShapedOperand) -> str:
    if (expression := _expression(evidence, operand)) is not None:
        return spelled(expression)
    step = evidence.binding(operand.origin)
    return step.target if step and step.kind == "bind" else ""


def _origin_site(evidence: Evidence, operand: ShapedOperand, name: str) -> Site | None:
    stack = evidence.stack(operand.origin)
    label = f"{named(name, 'one operand')} gets the shape {shape_text(operand.shape)} here"
    if stack.library.startswith("torch.nn.") and stack.module:
        label += f", from `{stack.module}`"
    loop = evidence.source.node_at(stack.span)
    if isinstance(loop, ast.For) and stack.span is not None:  # a data loader made it
        return evidence.site(operand.origin, label, "made", span=span_of(loop.iter, stack.span))
    return evidence.site(operand.origin, label, "made")


def _advise(evidence: Evidence, found: Broadcast) -> Remedy | str:
    """Reshape the minority among all the per-sample tensors that meet, so that no later line broadcasts instead."""
    column, row = found.column.shape, found.row.shape
    axes = _extra_axes(column, row)
    if not axes:
        return (
            f"make the samples lie along the same axis of both: {shape_text(column)} does not match {shape_text(row)}"
        )
    operands = [found.column, found.row, *found.later_operands]
    columns = [operand for operand in operands if operand.shape == column]
    rows = [operand for operand in operands if operand.shape == row]
    changed, suffix, shape = columns, f".squeeze({axes[0] if len(axes) == 1 else axes})", row
    if len(rows) < len(columns) and len(axes) == 1:
        changed, suffix, shape = rows, f".unsqueeze({axes[0]})", column
    changes = []
    for operand in changed:
        expression, span = _expression(evidence, operand), evidence.span(operand.stack)
        if expression is None or span is None:
            return f"give both the same shape: apply `{suffix}` to the one of shape {shape_text(operand.shape)}"
        place = evidence.place(span)
        if place == evidence.place(found.stack):
            place = ""
        changes.append(Reshaping(span_of(expression, span), as_receiver(expression), suffix, place))
    return MatchShapes("", shape_text(shape), tuple(dict.fromkeys(changes)))


def _extra_axes(column: Shape, row: Shape) -> tuple[int, ...]:
    """The axes of length 1 without which the first shape is the second; none if there are no such axes."""
    axes, remaining = [], list(row)
    for axis, size in enumerate(column):
        if remaining and size == remaining[0]:
            del remaining[0]
        elif size == 1:
            axes.append(axis)
        else:
            return ()
    return () if remaining else tuple(axes)


RULES = (
    Rule(
        "loss-broadcast",
        "all-pairs",
        "per-sample values that are broadcast to all pairs of samples",
        "loss inputs",
        _detect,
        _describe,
        applies=lambda evidence: evidence.record.has_loss_inputs and bool(evidence.record.calls),
    ),
)
