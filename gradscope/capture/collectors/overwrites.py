"""Finds the write that changed a tensor after a node had saved it."""

from __future__ import annotations

from torch import Tensor

from gradscope.capture.collectors.describe import TensorDescriber
from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.tensors.writes import LoggedWrite, Writes
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.capture.torchapi.regions import are_apart, region_of
from gradscope.record.facts import HiddenWrite, Overwrite, TensorFacts
from gradscope.torch_errors import FailureKind, classify, detail

MOST_HIDDEN_WRITES = 16


class Overwrites(Collector):
    def __init__(self, context: Context, clock: Clock, writes: Writes, describer: TensorDescriber) -> None:
        self._context = context
        self._clock = clock
        self._writes = writes
        self._describer = describer
        self._hidden: dict[int, HiddenWrite] = {}  # by the stack of the write
        self._counted_at: dict[int, int] = {}

    def behind_failure(self, node: AutogradNode, message: str) -> Overwrite | None:
        """Find the write because of which torch refused to run a node."""
        stamp = stamp_of(node)
        order = stamp.order if stamp else 0
        hooks_used = self._context.saved_hooks_used
        refused = internals.refused_slots(node, hooks_used)
        held = [(slot, tensor) for slot, tensor in internals.saved_tensors(node, hooks_used) if slot in refused]
        for since in (order, order - 1):  # a composite operation may overwrite what it saved itself
            for slot, tensor in held:
                if writes := [write for write in self._writes.since(tensor, since) if not write.unversioned]:
                    return Overwrite(slot, self._describer.describe([tensor])[0], writes[0].facts())
        # Some nodes hide what they saved. Then the version in torch's message is the only lead.
        if classify(message) is not FailureKind.SAVED_TENSOR_MODIFIED or not detail(message):
            return None
        candidates = {child.order for edge, _ in node.next_functions if (child := stamp_of(edge))} - {order}
        if not refused or any(slot.startswith("result") for slot in refused):
            candidates.add(order)
        write = self._writes.with_version(int(detail(message)), order, candidates)
        facts = self._describer.describe([held[0][1]])[0] if held else TensorFacts()
        return Overwrite(refused[0] if refused else "", facts, write.facts() if write else None, inferred=True)

    def before_backward(self, call: BackwardCall) -> None:
        """Look for writes that the version check will let through."""
        latest = self._writes.last_unversioned
        if call.nested or not latest or all(stamp.order >= latest for stamp in call.stamps):
            return
        for index, node in enumerate(call.nodes):
            stamp = stamp_of(node)
            if stamp is None or stamp.order >= latest or (call.running is not None and node not in call.running):
                continue
            for slot, tensor in internals.saved_tensors(node, self._context.saved_hooks_used):
                if write := self._first_hidden_write(tensor, stamp.order):
                    self._note_hidden(call, index, slot, tensor, write)

    def _first_hidden_write(self, tensor: Tensor, since: int) -> LoggedWrite | None:
        writes = [write for write in self._writes.since(tensor, since) if write.unversioned]
        if not writes:
            return None
        saved = region_of(tensor)
        return next((write for write in writes if not are_apart(write.region, saved)), None)

    def _note_hidden(self, call: BackwardCall, node: int, slot: str, tensor: Tensor, write: LoggedWrite) -> None:
        line = write.site.id
        if line not in self._hidden:
            if len(self._hidden) >= MOST_HIDDEN_WRITES:
                self._context.gaps.note("hidden-writes")
                return
            overwrite = Overwrite(slot, self._describer.describe([tensor])[0], write.facts())
            self._hidden[line] = HiddenWrite(call.keep(), node, overwrite, count=0)
            self._context.record.hidden_writes.append(self._hidden[line])
        if self._counted_at.get(line) != self._clock.order:
            self._counted_at[line] = self._clock.order
            self._hidden[line].count += 1
