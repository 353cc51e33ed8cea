"""Follows values through operations: into graphs, out of them, and from one backward call's time to the next."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.hooks.operations import Operation
from gradscope.capture.leaves.values import Value
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.stacks.variables import names_of
from gradscope.capture.torchapi import internals
from gradscope.record.facts import Crossing, CutKind

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_CROSSINGS = 2000
MOST_NAMED_CROSSINGS = 200


class Dataflow:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._crossed: set[tuple[int, int]] = set()

    def differentiable(
        self, operation: Operation, site: CallSite, tensors: list[Tensor], output: Tensor, replaced: Stamp | None
    ) -> None:
        """After an operation that built nodes. `replaced` is the stamp that an in-place target had before."""
        session = self._session
        phase, seen_tensor_ids, marks = session.clock.phase, session.clock.seen_tensor_ids, 0
        for tensor in tensors if operation.values_used is None else tensors[: operation.values_used]:
            if id(tensor) in seen_tensor_ids:
                continue
            if not tensor.is_leaf:
                stamp = stamp_of(tensor.grad_fn)
                if stamp is not None and stamp.phase is not phase:
                    self._note_crossing(stamp, site, tensor, tensors)
                if session.gradients.have_history:
                    session.gradients.note_possible_use(tensor, site, tensors)
                continue
            value = session.values.by_id.get(id(tensor))
            if value is not None and value.ref() is not tensor:
                value = None
            if tensor.requires_grad:
                if value is None or not value.used:
                    session.leaves.note_use(tensor, site)
                seen_tensor_ids.add(id(tensor))
                continue
            session.input_sizes += tensor.numel()
            if value is not None:
                marks |= value.cuts
                if value.gradient_of:
                    session.gradients.note_use(value, site, tensor, tensors)
        seen_tensor_ids.add(id(output))
        if replaced is not None and replaced.phase is not phase:
            self._note_crossing(replaced, site, output, None)
        if marks:
            self._note_constants(operation, marks, output)
        if site.made >= site.check_at:
            session.growth.check(site)
        if site.checkpoint:
            session.checkpoints.note(site, tensors, output)

    def constant(
        self,
        operation: Operation,
        site: CallSite,
        tensors: list[Tensor],
        outputs: list[Tensor],
        targets: list[Tensor],
        result: Any,
    ) -> None:
        """After an operation whose `outputs` have no history."""
        session = self._session
        inputs = tensors if operation.values_used is None else tensors[: operation.values_used]
        if not targets and inputs and result is inputs[0]:
            return
        first = session.values.get(inputs[0]) if inputs else None
        aliasing = bool(inputs and outputs) and not targets and _aliases(operation, inputs[0], outputs[0])
        marks, tracked = 0, []
        for tensor in inputs:
            value = session.values.get(tensor)
            written = any(tensor is target for target in targets)
            if value is not None and value.gradient_of and not aliasing:
                if written:
                    session.gradients.note_write(value, site, operation.name, tensor)
                else:
                    session.gradients.note_use(value, site, tensor, inputs)
            if tensor.requires_grad:
                tracked += [] if written else [tensor]
            elif value is not None and not (written and operation.name in ("copy_", "zero_", "fill_")):
                marks |= value.cuts
        if operation.escapes and site.stack.frames and (tracked or marks):
            session.cuts.escape(operation.name, site, inputs[0], marks)
            if tracked and type(result) is float and not math.isfinite(result):
                session.finiteness.seen_by_script(site, inputs[0])
        if not outputs:
            return
        if tracked:
            marks |= self._cut(operation, site, tracked, outputs[0], marks)
            if operation.name in ("isnan", "isfinite", "isinf") and inputs[0].numel() == 1:
                session.finiteness.seen_by_script(site, inputs[0])
        if operation.singular and site.direct and not targets:
            marks |= session.finiteness.check_constant(operation.name, site, inputs, outputs[0])
        for output in outputs:
            self._note_output(operation, site, output, marks, inputs[0] if aliasing else None, first, bool(targets))
        if site.checkpoint:
            session.checkpoints.note(site, tensors, outputs[0])

    def _note_output(
        self,
        operation: Operation,
        site: CallSite,
        output: Tensor,
        marks: int,
        aliased: Tensor | None,
        source: Value | None,
        written: bool,
    ) -> None:
        session = self._session
        value = session.values.of(output)
        if value.site is None:
            value.site, value.order = site, session.clock.order
        if written and (output.requires_grad or value.weight_of or value.leaf):
            weight = value.weight_of.value if value.weight_of else value
            if output.requires_grad or (value.weight_of and value.weight_of.facts.trainable):
                weight.cuts |= marks & session.cuts.computed  # only generated values start a new story
            return
        value.cuts = marks
        if written and value.base:
            value.base.cuts |= marks
        if aliased is not None:
            source = source or session.values.of(aliased)
            value.base = source.base or source
            value.unversioned = source.unversioned or operation.cut == "data"
            value.weight_of = source.leaf or source.weight_of
            if source.gradient_of:
                session.gradients.note_alias(value, source)

    def _cut(self, operation: Operation, site: CallSite, tracked: list[Tensor], output: Tensor, carried: int) -> int:
        session = self._session
        kind: CutKind
        if operation.cut:
            kind = operation.cut
        elif is_grad_enabled():
            kind = "cast" if operation.cast else "discrete" if not output.is_floating_point() else "copy"
        else:
            kind = "sample" if "sampling" in site.stack.within else "grad-mode"
            earlier = carried & session.thread.region
            if earlier and all(internals.history_of(tensor) is None for tensor in tracked):
                return session.cuts.go_on(earlier.bit_length() - 1, operation.name, site, tracked)
        bit = session.cuts.cut(kind, operation.name, site, tracked)
        if kind == "grad-mode":
            session.thread.region |= bit
        return bit

    def _note_constants(self, operation: Operation, marks: int, output: Tensor) -> None:
        if stamp := stamp_of(output.grad_fn):
            stamp.cuts |= marks
        if operation.additive and output.grad_fn is not None:
            nodes: list[Any] = [child for child, _ in output.grad_fn.next_functions if child is not None]
            nodes += [
                one for node in nodes if node.name().startswith(("AddB", "SubB")) for one, _ in node.next_functions
            ]
            operands = map(stamp_of, nodes)
            self._session.cuts.note_sum(marks, {operand.order for operand in operands if operand})

    def _note_crossing(self, stamp: Stamp, site: CallSite, tensor: Tensor, operands: list[Tensor] | None) -> None:
        """Without `operands`, the tensor was the target of a write."""
        key = self._session.anomaly.own(stamp).site.id, site.id
        if key in self._crossed or len(self._crossed) >= MOST_CROSSINGS:
            return
        self._crossed.add(key)
        crossing = Crossing(*key, declared=isinstance(tensor, Parameter))
        if len(self._crossed) <= MOST_NAMED_CROSSINGS:
            if operands is None:
                wanted = [one for one in (tensor, internals.base_of(tensor)) if one is not None]
            else:  # one call may have made several, such as an LSTM's two states
                wanted = [one for one in operands[:64] if (old := stamp_of(one.grad_fn)) and old.order == stamp.order]
            names = names_of(wanted, self._session.user.frames(sys._getframe()))
            crossing.names = tuple(dict.fromkeys(name for one in wanted for name in names[id(one)]))
        self._session.record.crossings.append(crossing)


def _aliases(operation: Operation, source: Tensor, output: Tensor) -> bool:
    if output.is_inference():  # views of these do not know their base
        return internals.storage_of(output) == internals.storage_of(source) != 0
    return operation.cut in ("detach", "data") or internals.base_of(output) is not None
