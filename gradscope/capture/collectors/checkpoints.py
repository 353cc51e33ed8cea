"""What checkpointed code did in the forward pass, and what it did when it was recomputed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.record.facts import Segment, SegmentRun

if TYPE_CHECKING:
    from gradscope.capture.session import Session

SHAPES_PER_LINE = 4


class Checkpoints:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._segments: dict[int, Segment] = {}
        self._iterations: dict[int, int] = {}

    def note(self, site: CallSite, tensors: list[Tensor], output: Tensor) -> None:
        assert site.checkpoint is not None
        session = self._session
        call, inside = site.checkpoint
        if site.stack.library == "torch.utils.checkpoint":
            return
        recomputing = "recomputation" in site.stack.within
        if recomputing:
            # The node that asked for it was made under the checkpoint call.
            asking = stamp_of(internals.running_node())
            if asking is None or asking.site.checkpoint is None or asking.site.checkpoint[0] not in self._segments:
                return
            call = asking.site.checkpoint[0]
        elif call not in self._segments:
            self._segments[call] = Segment(call, "reentrant" in site.stack.within, SegmentRun(), SegmentRun())
            session.record.segments.append(self._segments[call])
        segment = self._segments[call]
        if self._iterations.get(call) != session.clock.iteration:
            self._iterations[call] = session.clock.iteration
            segment.forward.operations, segment.recomputed.operations = {}, {}
        run = segment.recomputed if recomputing else segment.forward
        shapes = run.operations.setdefault(inside, [])
        if len(shapes) < SHAPES_PER_LINE and not output.is_nested and (shape := tuple(output.shape)) not in shapes:
            shapes.append(shape)
        for tensor in tensors:
            value = session.values.get(tensor)
            if value and value.leaf and value.leaf.facts.declared and tensor.requires_grad:
                run.parameters[value.leaf.id] = run.parameters.get(value.leaf.id, 0) + 1
