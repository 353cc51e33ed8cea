"""Sums up the backward calls of each line, and has their graphs kept."""

from __future__ import annotations

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.graphs.archive import Archive
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.state import cut_ids
from gradscope.capture.torchapi import internals
from gradscope.record.facts import CallSummary
from gradscope.record.model import Record

MOST_LINES_WITH_GRAPHS = 64
MOST_LATER_GRAPHS = 4  # of one line
_COMPILED_AUTOGRAD = "under compiled autograd only the start and the end of the backward pass are seen"
_LAZY = "lazy tensors, as on XLA, are not read: NaN, gradient norms and weight updates are not checked"
_COMPILED = "inside torch.compile regions single operations are not seen, only the region as a whole"


class CallSummaries(Collector):
    def __init__(self, context: Context, clock: Clock, archive: Archive) -> None:
        self._record = context.record
        self._gaps = context.gaps
        self._clock = clock
        self._archive = archive
        self._summaries: dict[int, CallSummary] = {}
        self._known_cut_bits: dict[int, int] = {}

    def before_backward(self, call: BackwardCall) -> None:
        summary = self._summaries.get(call.site.id)
        if summary is None:
            summary = self._summaries[call.site.id] = CallSummary(call.facts)
            self._record.calls.append(summary)
        summary.count += 1
        summary.order = self._clock.order
        if not call.nested:
            self._archive_graph(call, is_first=summary.count == 1)
        if call.cut_bits:
            self._note_new_cuts(call, summary)
        for leaf, _ in call.reached:
            leaf.facts.reached += 1
        if call.is_under_compiled_autograd:
            self._gaps.note("compiled-autograd", _COMPILED_AUTOGRAD)
        if call.compiled:
            self._gaps.note("compiled-region", _COMPILED)
        if call.is_routine:
            return
        summary.parameters.update([leaf.id for leaf, _ in call.receivers])
        if call.facts.kind == "grad":
            for leaf, _ in call.receivers:
                leaf.facts.differentiated = True
        if not call.is_on_cpu and call.reached and internals.is_lazy(call.reached[0][1]):
            self._gaps.note("values", _LAZY)

    def after_backward(self, call: BackwardCall) -> None:
        if len(call.receivers) > len(call.reached):  # reentrant checkpoints have added theirs
            self._summaries[call.site.id].parameters.update(leaf.id for leaf, _ in call.receivers)

    def iterations_merged(self) -> None:
        self._archive.merge_iterations()

    def snapshot(self, record: Record) -> None:
        record.graphs, record.backwards = self._archive.so_far()

    def _archive_graph(self, call: BackwardCall, is_first: bool) -> None:
        if is_first and len(self._summaries) > MOST_LINES_WITH_GRAPHS:
            self._gaps.note("graphs")
            is_first = False
        form = hash((call.form, call.revisited, call.survivors, call.cut_bits))
        self._archive.note(call.facts, form, len(call.nodes), call.graph, is_first)

    def _note_new_cuts(self, call: BackwardCall, summary: CallSummary) -> None:
        known = self._known_cut_bits.get(call.site.id, 0)
        if not call.cut_bits & ~known:
            return
        summary.cuts.update(cut_ids(call.cut_bits))
        self._known_cut_bits[call.site.id] = known | call.cut_bits
        if summary.count == 1 or call.nested:
            return
        if len(summary.later) < MOST_LATER_GRAPHS:
            summary.later.append(call.keep())
        else:
            self._gaps.note("graphs")
