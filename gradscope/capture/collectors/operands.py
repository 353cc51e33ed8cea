"""Counts the unusual values in the tensors that a graph has saved."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gradscope.capture.collectors.describe import TensorDescriber
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.tensors.writes import Writes
from gradscope.capture.torchapi import internals, readback, scans
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.capture.torchapi.walk import walk
from gradscope.record.facts import Operand, Write

MOST_SCANNED_NODES = 20_000
MOST_NAMED = 8


class _Saved(NamedTuple):
    operand: Operand
    tensor: Tensor
    values: Tensor  # the part of the tensor that can be read
    is_constant: bool


class OperandScanner:
    def __init__(self, context: Context, writes: Writes, describer: TensorDescriber) -> None:
        self._context = context
        self._writes = writes
        self._describer = describer

    def operands_under(self, roots: list[AutogradNode], nodes: list[AutogradNode]) -> dict[int, list[Operand]]:
        """Scan what the roots and the nodes under them have saved. The result is by each node's index in `nodes`."""
        scanned = walk(roots, MOST_SCANNED_NODES)
        if len(scanned) >= MOST_SCANNED_NODES:
            self._context.gaps.note("nan-scans")
        found, saved = self._operands_of(scanned, nodes)
        scans.scan([(entry.operand, entry.values) for entry in saved])
        bad_constants = [entry for entry in saved if entry.is_constant and _is_nonfinite(entry.operand)]
        self._name(bad_constants[-MOST_NAMED:])
        return found

    def ranges_later(self, chosen: list[AutogradNode], nodes: list[AutogradNode]) -> dict[int, list[Operand]]:
        """The operands of the chosen nodes alone, whose ranges arrive with the next transfer from the device."""
        found, saved = self._operands_of(chosen, nodes)
        scans.scan_ranges_later([(entry.operand, entry.values) for entry in saved])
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
        self, chosen: list[AutogradNode], nodes: list[AutogradNode]
    ) -> tuple[dict[int, list[Operand]], list[_Saved]]:
        """Make an empty operand for each tensor that the chosen nodes have saved."""
        indices = {node: index for index, node in enumerate(nodes)}
        found: dict[int, list[Operand]] = {}
        all_saved = []
        for node in chosen:
            saved = list(self._saved_by(node, indices))
            all_saved += saved
            operands = [entry.operand for entry in saved]
            exponent = internals.saved_number(node, "exponent")
            if isinstance(exponent, (int, float)):
                operands.append(Operand("exponent", elements=1, lowest=float(exponent), highest=float(exponent)))
            if operands and node in indices:
                found[indices[node]] = operands
        return found, all_saved

    def _saved_by(self, node: AutogradNode, indices: dict[AutogradNode, int]) -> Iterator[_Saved]:
        for slot, tensor in internals.saved_tensors(node, self._context.saved_hooks_used):
            values = scans.scannable(tensor)
            if values is not None:
                source = node if slot.startswith(("result", "output")) else internals.grad_fn_of(tensor)
                yield _Saved(Operand(slot, source=indices.get(source)), tensor, values, is_constant=source is None)

    def _name(self, constants: list[_Saved]) -> None:
        described = self._describer.describe([entry.tensor for entry in constants])
        for (operand, *_), facts in zip(constants, described, strict=True):
            operand.names, operand.cuts = facts.names, facts.cuts
            operand.made = facts.made if facts.base_made is None else facts.base_made


def _is_nonfinite(operand: Operand) -> bool:
    return bool(operand.nan or operand.positive_inf or operand.negative_inf)
