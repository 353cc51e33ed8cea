"""Follows tensors through the first calls of each line, with or without a graph.

Shapes and activations are the same in every iteration, so a line is heard for one iteration and then left alone.
A line that first runs later has all lines heard once more, since its operands come from older ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from gradscope import op_families as families
from gradscope import ops
from gradscope.capture.collectors.compiled_outputs import CompiledOutputs
from gradscope.capture.collectors.watching import NEVER, OperationCall, OperationCollector, Watches
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.leaves.lineage import Lineage
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.record.model import Record

MOST_CALLS = 64  # of one line in one iteration, as in a loop over time steps
MOST_REPEATS = 10_000  # of all lines between two wakings; after these each line is heard once
MOST_REHEARINGS = 16
MOST_OPERANDS = 16  # from each end of a long list, as for torch.stack
MOST_TRAILS = 32  # through one tensor
_KEEP_VALUES = families.COPIES | families.RESHAPES | families.TRANSPOSES | families.ELEMENTWISE | {"getitem"}


@dataclass(slots=True)
class HeardCall:
    """An operation with the lineages of its tensors. It holds tensors, so it must not be kept."""

    call: OperationCall
    op: str  # without the marks of an in-place or reflected call
    inputs: list[tuple[Tensor, Lineage]]
    outputs: list[tuple[Tensor, Lineage]]

    @property
    def site(self) -> CallSite:
        return self.call.site

    def lineage_of(self, argument: object) -> Lineage | None:
        return next((lineage for tensor, lineage in self.inputs if tensor is argument), None)

    def start(self, trail: Trail) -> None:
        for _, lineage in self.outputs:
            lineage.trails |= {trail}


class Trail:
    """Hears of the operations that use one line's result, and of those that use theirs."""

    def passes_through(self, heard: HeardCall) -> bool:
        """Note one use. Gives whether to follow its outputs too."""
        raise NotImplementedError


class Inspector:
    """Looks at each operation that is heard."""

    def inspect(self, heard: HeardCall) -> bool:
        """Gives whether it needs further calls of this line."""
        raise NotImplementedError

    def snapshot(self, record: Record) -> None:
        raise NotImplementedError


class Lineages(OperationCollector):
    hears_routine = False

    def __init__(
        self,
        context: Context,
        clock: Clock,
        values: Values,
        watches: Watches,
        compiled: CompiledOutputs,
        inspectors: Sequence[Inspector],
    ) -> None:
        self._gaps = context.gaps
        self._clock = clock
        self._values = values
        self._watches = watches
        self._compiled = compiled
        self._inspectors = inspectors
        self._known_sites: set[CallSite] = set()
        self._hearings: dict[CallSite, tuple[int, int]] = {}  # since the last waking: first iteration, and calls
        self._repeats = 0
        self._woken_in = 1
        self._rehearings = 0
        self._has_late_line = False

    def watches(self, name: str) -> bool:
        return True

    def after_operation(self, call: OperationCall) -> int:
        iteration, site = self._clock.iteration, call.site
        if self._clock.backward_depth:
            return NEVER
        if site not in self._known_sites:
            self._known_sites.add(site)
            self._has_late_line |= iteration > self._woken_in
            self.hear_routine(self._has_late_line)
        heard = self._hear(call)
        wishes = [inspector.inspect(heard) for inspector in self._inspectors]
        first_iteration, calls = self._hearings.get(site, (iteration, 0))
        self._hearings[site] = first_iteration, calls + 1
        self._repeats += calls > 0
        if calls < MOST_CALLS and self._repeats < MOST_REPEATS and (iteration == first_iteration or any(wishes)):
            return iteration
        return NEVER

    def iteration_ended(self, iteration: int) -> None:
        if not self._has_late_line:
            return
        self._has_late_line = False
        self.hear_routine(False)
        self._rehearings += 1
        if self._rehearings > MOST_REHEARINGS:
            self._gaps.note("late-lines")
        else:
            self.hear_again()
            self._woken_in = iteration + 1

    def snapshot(self, record: Record) -> None:
        record.has_loss_inputs = bool(self._known_sites)
        for inspector in self._inspectors:
            inspector.snapshot(record)

    def hear_again(self) -> None:
        """Hear the next calls of every line."""
        self._hearings.clear()
        self._repeats = 0
        self._watches.wake(self)

    def of(self, tensor: Tensor) -> Lineage:
        """A tensor's lineage. One whose making was not heard gets a new one."""
        value = self._values.get(tensor) or self._values.ensure(tensor)
        if value.lineage is None:
            stamp = stamp_of(internals.grad_fn_of(tensor))
            value.lineage = Lineage(stamp.site if stamp else value.site, scaled=self._compiled.scale_of(tensor))
        return value.lineage

    def _hear(self, call: OperationCall) -> HeardCall:
        op, writes = ops.of_call(call.name).name, ops.writes_in_place(call.name) or call.kwargs.get("inplace") is True
        operands = followable([*call.args, *call.kwargs.values()])
        results = followable([call.result])
        if writes and call.result is None:
            results = operands[:1]
        heard = HeardCall(call, op, [(tensor, self.of(tensor)) for tensor in operands], [])
        for position, (tensor, lineage) in enumerate(heard.inputs):
            own_writes = int(writes and position == 0)
            if lineage.scaled and internals.version_of(tensor) > lineage.version + own_writes:
                lineage.scaled = None
        if results and not writes and all(map(heard.lineage_of, results)):  # as from `.to()` with nothing to convert
            return HeardCall(call, op, [], [])
        heard.outputs = [(tensor, _derive(heard, tensor)) for tensor in results]
        trails = cast("set[Trail]", {trail for _, lineage in heard.inputs for trail in lineage.trails})
        onward = [trail for trail in trails if trail.passes_through(heard)]
        if len(onward) > MOST_TRAILS:
            self._gaps.note("trails")
            onward = []
        for tensor, lineage in heard.outputs:
            lineage.trails = frozenset(onward)
            (self._values.get(tensor) or self._values.ensure(tensor)).lineage = lineage
        return heard


def followable(values: list[object]) -> list[Tensor]:
    """The tensors among these values whose shapes can be read without running a subclass's code."""
    tensors = tensors_in(values, [])
    if len(tensors) > 2 * MOST_OPERANDS:
        tensors = tensors[:MOST_OPERANDS] + tensors[-MOST_OPERANDS:]
    return [tensor for tensor in tensors if internals.is_plain(tensor) and not tensor.is_nested]


def _derive(heard: HeardCall, output: Tensor) -> Lineage:
    """The lineage of an output, but for its scale and its trails."""
    lineage = Lineage(heard.site, heard.op, heard.op, version=internals.version_of(output))
    if not heard.inputs:
        return lineage
    first, first_lineage = heard.inputs[0]
    if heard.op == "sum":
        lineage.sum_of = first_lineage.source
    if heard.op in _KEEP_VALUES and len(heard.inputs) == 1 and first.numel() == output.numel():
        lineage.source = first_lineage.source
    if heard.op in _KEEP_VALUES or heard.op in families.DROPOUTS or heard.op == "setitem":
        operands = heard.inputs if heard.op in families.ELEMENTWISE else heard.inputs[:1]
        for tensor, earlier in operands:
            if tensor.shape == output.shape and earlier.shaped_at is not None:
                lineage.shaped_at, lineage.shaped_by = earlier.shaped_at, earlier.shaped_by
                break
    return lineage
