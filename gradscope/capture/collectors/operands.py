"""Counts of the unusual values in the tensors that a graph has saved."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradscope.capture.collectors.describe import describe
from gradscope.capture.leaves.registry import Leaf
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.capture.torchapi.walk import walk
from gradscope.record.facts import Operand, Write

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_SCANNED_NODES = 20_000
MOST_NAMED = 8


def total_of(tensor: Tensor) -> Tensor | None:
    values = internals.readable(tensor)
    return values if values is None or not values.dim() else values.sum()


def is_finite(tensor: object) -> bool:
    total = total_of(tensor) if isinstance(tensor, Tensor) else None
    if total is None or math.isfinite(abs(total.item())):
        return True
    assert isinstance(tensor, Tensor)
    values = internals.readable(tensor)
    return values is None or bool(values.isfinite().all())  # the sum alone may have overflowed


def operands_under(session: Session, roots: list[AutogradNode], nodes: list[AutogradNode]) -> dict[int, list[Operand]]:
    """By each node's place in `nodes`."""
    index = {node: place for place, node in enumerate(nodes)}
    found: dict[int, list[Operand]] = {}
    given: list[tuple[Operand, Tensor]] = []
    for node in walk(roots, MOST_SCANNED_NODES):
        operands = []
        for slot, tensor in internals.saved_tensors(node, session.saved_hooks_used):
            if (operand := _count(slot, tensor)) is None:
                continue
            operands.append(operand)
            if slot.startswith(("result", "output")):
                operand.source = index.get(node)
            elif (source := internals.history_of(tensor)) is not None:
                operand.source = index.get(source)
            elif operand.nan or operand.positive_inf or operand.negative_inf:
                given.append((operand, tensor))
        exponent = internals.saved_number(node, "exponent")
        if isinstance(exponent, (int, float)):
            operands.append(Operand("exponent", elements=1, lowest=float(exponent), highest=float(exponent)))
        if operands and node in index:
            found[index[node]] = operands
    given = given[-MOST_NAMED:]
    for (operand, _), facts in zip(given, describe(session, [tensor for _, tensor in given]), strict=True):
        operand.names, operand.cuts = facts.names, facts.cuts
        operand.made = facts.base_made if facts.base_made is not None else facts.made
    return found


def spoiled_weights(session: Session, leaves: list[tuple[Leaf, Tensor]]) -> dict[int, Write | None]:
    found: dict[int, Write | None] = {}
    for leaf, tensor in leaves:
        if (leaf.facts.declared or leaf.updated) and not is_finite(tensor):
            # A step of the user's own optimizer is logged after the write that it made.
            writes = session.writes.since(tensor, leaf.value.order)[-2:]
            write = next((one for one in writes[::-1] if one.site.direct), writes[-1] if writes else None)
            found[leaf.id] = write.facts() if write else None
    return found


def _count(slot: str, tensor: Tensor) -> Operand | None:
    whole = tensor.layout is torch.strided and not (tensor.is_floating_point() or tensor.is_complex())
    values = internals.readable(tensor.float() if whole and tensor.numel() == 1 else tensor)
    if values is None or not values.numel():
        return None
    values = values.abs() if values.is_complex() else values
    operand = Operand(slot, elements=values.numel(), zeros=int((values == 0).sum()))
    if not is_finite(values):
        operand.nan = int(values.isnan().sum())
        operand.positive_inf, operand.negative_inf = int(values.isposinf().sum()), int(values.isneginf().sum())
        values = values[values.isfinite()]
    if values.numel():
        operand.lowest, operand.highest = float(values.min()), float(values.max())
    return operand
