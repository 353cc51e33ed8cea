"""Watches the nodes of one backward call for the first that gives NaN or inf.

Only the nodes whose derivative can be singular are watched, but for the first calls of each line, when all are.
On the CPU each is tested as it runs, while its saved tensors can still be scanned. On an accelerator that would
wait for the device at every node. There the operands' ranges are taken before the call, and the results' peaks are
read after it, each with a transfer that happens anyway.
"""

from __future__ import annotations

import cmath
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from gradscope.capture.collectors.blockages import Blockages
from gradscope.capture.collectors.operands import OperandScanner
from gradscope.capture.collectors.singular import nodes_to_watch
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.record.facts import Operand

THOROUGH_NODES = 3000
MOST_SCANS = 8  # for each line
MOST_PLANS = 256

NodeGradients = Sequence[Tensor | None]


class _Peaks(NamedTuple):
    """The largest magnitudes that a node gave and received; None for a gradient that cannot be read."""

    node: int
    results: list[float | None]
    received: list[float | None]


class Sighting(Struct):
    """What was seen during one backward call. It holds no node, since a delayed read refers to it."""

    thorough: bool = False
    loss_is_bad: bool = False
    node: int | None = None  # the first whose backward gave NaN or inf
    received: bool = False  # that node was itself handed one
    operands: dict[int, list[Operand]] = {}
    peaks: list[_Peaks] = []  # of the nodes that ran on a device, in their order

    @property
    def is_settled(self) -> bool:
        return self.node is not None and not self.received

    def blame(self, node: int, received: bool) -> bool:
        """Take a node for the origin, unless it only passes on what an earlier one was seen to give."""
        if self.is_settled or (self.node is not None and received):
            return False
        self.node, self.received = node, received
        return True


class NodeChecks:
    def __init__(self, context: Context, scanner: OperandScanner, blockages: Blockages) -> None:
        self._context = context
        self._scanner = scanner
        self._blockages = blockages
        self._plans: dict[int, list[int]] = {}  # the nodes to watch, by the graph's form
        self._scans: Counter[CallSite] = Counter()
        self._nonfinite_operands: Counter[CallSite] = Counter()  # how often each line's nodes had saved one

    def choose(self, call: BackwardCall, sighting: Sighting) -> list[int]:
        """The nodes to watch. On a device their operands' ranges are asked for, to arrive with the loss."""
        if sighting.thorough and len(call.nodes) > THOROUGH_NODES:
            self._context.gaps.note("nan-hooks")
            sighting.thorough = False
        chosen = _computing(call, range(len(call.nodes))) if sighting.thorough else self._plans.get(call.form)
        if chosen is None:
            if len(self._plans) > MOST_PLANS:
                self._plans.clear()
            chosen = self._plans[call.form] = _computing(call, nodes_to_watch(call.nodes))
        if chosen and not call.is_on_cpu:
            sighting.operands = self._scanner.ranges_later([call.nodes[index] for index in chosen], call.nodes)
        return chosen

    def begin(self, call: BackwardCall, sighting: Sighting, chosen: list[int]) -> None:
        """Hook the chosen nodes, once the loss is known to be finite."""
        if sighting.operands:
            readback.deliver()
            self._scan_under_nonfinite_operands(call, sighting)
        for index in chosen:
            call.hook(call.nodes[index], self._hook(call, sighting, index))

    def conclude(self, call: BackwardCall, sighting: Sighting) -> None:
        """Go through what the hooks left on the device, as they would have on the CPU."""
        if not call.is_on_cpu:
            readback.deliver()
        for node, results, received in sighting.peaks:
            if not _are_finite(results):
                sighting.blame(node, received=not _are_finite(received))
            elif sighting.thorough and not sighting.is_settled and 0 in results:
                is_zero = [peak == 0 for peak in results]
                self._blockages.note(call, call.nodes[node], is_zero, any(peak != 0 for peak in received))

    def scan(self, call: BackwardCall, roots: list[AutogradNode], site: CallSite) -> dict[int, list[Operand]]:
        """Scan the saved tensors under these nodes, unless their line has had its share of scans."""
        self._scans[site] += 1
        if self._scans[site] > MOST_SCANS:
            self._context.gaps.note("nan-scans")
            return {}
        return self._scanner.operands_under(roots, call.nodes)

    def _scan_under_nonfinite_operands(self, call: BackwardCall, sighting: Sighting) -> None:
        """Find where a NaN that the loss does not show came from, before backward frees the evidence.

        An infinite mask does this harmlessly in every call, so each line is scanned at doubling intervals.
        """
        by_site: dict[CallSite, list[AutogradNode]] = {}
        for index, operands in sighting.operands.items():
            if any(operand.lowest is None for operand in operands):
                by_site.setdefault(_site_of(call, index), []).append(call.nodes[index])
        self._nonfinite_operands.update(by_site.keys())
        due = [site for site in by_site if self._nonfinite_operands[site].bit_count() == 1]
        if due:
            roots = [node for site in due for node in by_site[site]]
            sighting.operands.update(self._scanner.operands_under(roots, call.nodes))

    def _hook(self, call: BackwardCall, sighting: Sighting, index: int) -> Callable[[Any, Any], None]:
        def after_node(results: NodeGradients, received: NodeGradients) -> None:
            if not torch.compiler.is_compiling() and not sighting.is_settled:
                with suspended():
                    self._context.guarded(self._inspect, call, sighting, index, results, received)

        return after_node

    def _inspect(
        self, call: BackwardCall, sighting: Sighting, index: int, results: NodeGradients, received: NodeGradients
    ) -> None:
        given = [result for result in results if result is not None]
        if not all(result.is_cpu for result in given):
            _measure_later(sighting, index, given, [gradient for gradient in received if gradient is not None])
            return
        totals = readback.sums(given)
        if not all(map(cmath.isfinite, totals)) and not readback.all_finite(given):
            if sighting.blame(index, received=not readback.all_finite(received)):
                sighting.operands = self.scan(call, [call.nodes[index]], _site_of(call, index))
        elif sighting.thorough and not all(totals):
            has_received = not all(readback.are_zero([gradient for gradient in received if gradient is not None]))
            self._blockages.note(call, call.nodes[index], readback.are_zero(given), has_received)


def _computing(call: BackwardCall, indices: Iterable[int]) -> list[int]:
    return [index for index in indices if call.kinds[index] is not internals.AccumulateGrad]


def _measure_later(sighting: Sighting, node: int, results: list[Tensor], received: list[Tensor]) -> None:
    peaks = readback.peaks_on_device([*results, *received])
    receive = partial(_note_peaks, sighting, node, len(results), len(received), list(peaks))
    readback.read_later(list(peaks.values()), receive)


def _note_peaks(
    sighting: Sighting, node: int, results: int, received: int, indices: list[int], numbers: list[float]
) -> None:
    by_index = dict(zip(indices, numbers, strict=True))
    peaks = [by_index.get(index) for index in range(results + received)]
    sighting.peaks.append(_Peaks(node, peaks[:results], peaks[results:]))


def _are_finite(peaks: list[float | None]) -> bool:
    return all(peak is None or math.isfinite(peak) for peak in peaks)


def _site_of(call: BackwardCall, index: int) -> CallSite:
    stamp = stamp_of(call.nodes[index])
    return stamp.site if stamp else call.site
