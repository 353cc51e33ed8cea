"""What checkpointed code did in the forward pass, and what it did when it was recomputed."""

from __future__ import annotations

from torch import Tensor

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.record.facts import Segment, SegmentRun
from gradscope.record.graph import Shape

SHAPES_PER_LINE = 4


class Checkpoints:
    def __init__(self, context: Context, clock: Clock, values: Values) -> None:
        self._record = context.record
        self._gaps = context.gaps
        self._clock = clock
        self._values = values
        self._segments: dict[int, Segment] = {}
        self._iterations: dict[int, int] = {}

    def note(self, site: CallSite, operands: list[Tensor], output: Tensor) -> None:
        """Note an operation that runs under a checkpoint call."""
        assert site.checkpoint is not None
        if site.stack.library == "torch.utils.checkpoint":
            return
        call, inside = site.checkpoint
        is_recomputing = "recomputation" in site.stack.within
        segment = self._recomputed_segment() if is_recomputing else self._segment_at(call, site)
        if segment is None:
            return
        if self._iterations.get(segment.call) != self._clock.iteration:
            self._iterations[segment.call] = self._clock.iteration
            segment.forward.operations, segment.recomputed.operations = {}, {}
        run = segment.recomputed if is_recomputing else segment.forward
        shapes = run.operations.setdefault(inside, [])
        if not output.is_nested:
            self._note_shape(shapes, tuple(output.shape))
        for tensor in operands:
            value = self._values.get(tensor)
            if value and value.leaf and value.leaf.facts.declared and tensor.requires_grad:
                run.parameters[value.leaf.id] = run.parameters.get(value.leaf.id, 0) + 1

    def _segment_at(self, call: int, site: CallSite) -> Segment:
        if call not in self._segments:
            self._segments[call] = Segment(call, "reentrant" in site.stack.within, SegmentRun(), SegmentRun())
            self._record.segments.append(self._segments[call])
        return self._segments[call]

    def _recomputed_segment(self) -> Segment | None:
        """Find the segment by the node that asked for its recomputation, which was made under the checkpoint call."""
        asking = stamp_of(internals.running_node())
        if asking is None or asking.site.checkpoint is None:
            return None
        return self._segments.get(asking.site.checkpoint[0])

    def _note_shape(self, shapes: list[Shape], shape: Shape) -> None:
        if shape in shapes:
            return
        if len(shapes) < SHAPES_PER_LINE:
            shapes.append(shape)
        else:
            self._gaps.note("checkpoint-shapes")
