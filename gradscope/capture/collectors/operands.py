"""Counts the unusual values in the tensors that a graph has saved."""

from __future__ import annotations

from torch import Tensor

from gradscope.capture.collectors.describe import TensorDescriber
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.tensors.writes import Writes
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.capture.torchapi.walk import walk
from gradscope.record.facts import Operand, Write

MOST_SCANNED_NODES = 20_000
MOST_NAMED = 8


class OperandScanner:
    def __init__(self, context: Context, writes: Writes, describer: TensorDescriber) -> None:
        self._context = context
        self._writes = writes
        self._describer = describer

    def operands_under(self, roots: list[AutogradNode], nodes: list[AutogradNode]) -> dict[int, list[Operand]]:
        """Scan what the roots and the nodes under them have saved. The result is by each node's index in `nodes`."""
        indices = {node: index for index, node in enumerate(nodes)}
        scanned = walk(roots, MOST_SCANNED_NODES)
        if len(scanned) >= MOST_SCANNED_NODES:
            self._context.gaps.note("nan-scans")
        found: dict[int, list[Operand]] = {}
        bad_constants: list[tuple[Operand, Tensor]] = []
        for node in scanned:
            operands = self._operands_of(node, indices, bad_constants)
            if operands and node in indices:
                found[indices[node]] = operands
        self._name(bad_constants[-MOST_NAMED:])
        return found

    def nonfinite_weights(self, leaves: list[tuple[Leaf, Tensor]]) -> dict[int, Write | None]:
        """Find the weights that hold NaN or inf, each with the latest write to it."""
        weights = [(leaf, tensor) for leaf, tensor in leaves if leaf.facts.declared or leaf.updated]
        verdicts = readback.are_finite([tensor for _, tensor in weights])
        found: dict[int, Write | None] = {}
        for (leaf, tensor), is_finite in zip(weights, verdicts, strict=True):
            if not is_finite:
                # A step of the user's own optimizer is logged after the write that it made.
                latest = self._writes.since(tensor, leaf.value.order)[-2:]
                writes = [write for write in latest if write.site.direct] or latest
                found[leaf.id] = writes[-1].facts() if writes else None
        return found

    def _operands_of(
        self, node: AutogradNode, indices: dict[AutogradNode, int], bad_constants: list[tuple[Operand, Tensor]]
    ) -> list[Operand]:
        operands = []
        for slot, tensor in internals.saved_tensors(node, self._context.saved_hooks_used):
            operand = readback.count_unusual_values(slot, tensor)
            if operand is None:
                continue
            operands.append(operand)
            if slot.startswith(("result", "output")):
                operand.source = indices.get(node)
            elif (source := internals.grad_fn_of(tensor)) is not None:
                operand.source = indices.get(source)
            elif operand.nan or operand.positive_inf or operand.negative_inf:
                bad_constants.append((operand, tensor))
        exponent = internals.saved_number(node, "exponent")
        if isinstance(exponent, (int, float)):
            operands.append(Operand("exponent", elements=1, lowest=float(exponent), highest=float(exponent)))
        return operands

    def _name(self, constants: list[tuple[Operand, Tensor]]) -> None:
        described = self._describer.describe([tensor for _, tensor in constants])
        for (operand, _), facts in zip(constants, described, strict=True):
            operand.names, operand.cuts = facts.names, facts.cuts
            operand.made = facts.made if facts.base_made is None else facts.base_made
