"""Follows values through operations: into graphs, out of them, and from one forward phase to the next."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from gradscope.capture.collectors.checkpoints import Checkpoints
from gradscope.capture.collectors.constants import Constants
from gradscope.capture.collectors.crossings import Crossings
from gradscope.capture.collectors.finiteness import Finiteness
from gradscope.capture.collectors.growth import Growth
from gradscope.capture.collectors.protocol import Collectors
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.graphs.archive import Archive
from gradscope.capture.hooks.operations import Operation
from gradscope.capture.leaves.naming import Naming, is_evaluating
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Value
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.tensors.gradients import Gradients
from gradscope.capture.tensors.writes import Writes
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.record.facts import CutKind

_MOVES = ("to", "cpu", "cuda", "clone", "pin_memory")
# A result of these has no grad_fn only if its own argument has none.
_ONE_RESULT_FOR_EACH = ("broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d")
_FINITENESS_TESTS = ("isnan", "isfinite", "isinf")


class Dataflow:
    def __init__(
        self,
        context: Context,
        clock: Clock,
        values: Values,
        leaves: Leaves,
        naming: Naming,
        archive: Archive,
        cuts: Cuts,
        writes: Writes,
        gradients: Gradients,
        crossings: Crossings,
        checkpoints: Checkpoints,
        growth: Growth,
        finiteness: Finiteness,
        constants: Constants,
        collectors: Collectors,
    ) -> None:
        self._thread = context.thread
        self._clock = clock
        self._values = values
        self._leaves = leaves
        self._naming = naming
        self._archive = archive
        self._cuts = cuts
        self._writes = writes
        self._gradients = gradients
        self._crossings = crossings
        self._checkpoints = checkpoints
        self._growth = growth
        self._finiteness = finiteness
        self._constants = constants
        self._collectors = collectors

    def wrote(
        self, op: str, site: CallSite, targets: list[Tensor], unversioned: bool = False, made: int = 0, index: Any = ...
    ) -> None:
        """Follow a write in place to `target[index]`. `made` is when the `grad_fn` that it replaced was made."""
        weights = self._writes.by_operation(op, site, targets, unversioned, made, index)
        if weights:
            for leaf in weights:
                self._gradients.note_update(leaf, site)
            with suspended():
                self._collectors.weights_written(weights, site)

    def differentiable(
        self, operation: Operation, site: CallSite, tensors: list[Tensor], output: Tensor, replaced: Stamp | None
    ) -> None:
        """Follow an operation that built nodes. `replaced` is the stamp that an in-place target had before."""
        clock = self._clock
        seen_tensor_ids, used_parameter_ids = clock.seen_tensor_ids, clock.used_parameter_ids
        cut_bits = 0
        for tensor in tensors[: operation.values_used]:
            known_ids = used_parameter_ids if type(tensor) is Parameter else seen_tensor_ids
            if id(tensor) in known_ids:
                continue
            if not tensor.is_leaf:
                self._note_computed_operand(tensor, site, tensors)
                continue
            value = self._values.by_id.get(id(tensor))
            if value is not None and value.ref() is not tensor:
                value = None
            if tensor.requires_grad:
                if value is None or not value.used:
                    self._note_first_use(tensor, site)
                known_ids.add(id(tensor))
                continue
            self._archive.input_sizes += tensor.numel()
            if value is not None:
                cut_bits |= value.cut_bits
                if value.gradient_of:
                    self._gradients.note_use(value, site, tensor, tensors)
        seen_tensor_ids.add(id(output))
        if replaced is not None and replaced.phase is not clock.phase:
            self._crossings.note(replaced, site, output, None)
        if cut_bits:
            self._note_constants(operation, cut_bits, output)
        if site.made >= site.check_at:
            self._growth.check(site)
        if site.checkpoint:
            self._checkpoints.note(site, tensors, output)

    def constant(
        self,
        operation: Operation,
        site: CallSite,
        tensors: list[Tensor],
        outputs: list[Tensor],
        targets: list[Tensor],
        result: Any,
        args: tuple[Any, ...],
    ) -> None:
        """Follow an operation whose `outputs` have no `grad_fn`. It wrote to `targets`."""
        inputs = tensors[: operation.values_used]
        if not targets and inputs and result is inputs[0]:
            return
        is_alias = bool(inputs and outputs) and not targets and _is_alias(operation, inputs[0], outputs[0])
        cut_bits, tracked = self._read_inputs(operation, site, inputs, targets, is_alias, args)
        if operation.escapes and site.stack.frames and (tracked or cut_bits):
            self._cuts.escape(operation.name, site, inputs[0], cut_bits)
            if tracked and type(result) is float and not math.isfinite(result):
                self._finiteness.seen_by_script(site, inputs[0])
        if not outputs:
            return
        if tracked and operation.name not in _ONE_RESULT_FOR_EACH:
            cut_bits |= self._cut(operation, site, tracked, outputs[0], cut_bits)
            if operation.name in _FINITENESS_TESTS and inputs[0].numel() == 1:
                self._finiteness.seen_by_script(site, inputs[0])
        elif fed_back := cut_bits & site.cut_bits:
            self._cuts.note_fed_back(site, fed_back)
        if operation.singular and site.direct and not targets:
            cut_bits |= self._constants.test(operation.name, site, inputs, outputs[0])
        for output in outputs:
            value = self._note_output(site, output, cut_bits, is_written=bool(targets))
            if is_alias:
                self._note_alias(operation, value, self._values.get(inputs[0]) or self._values.ensure(inputs[0]))
            elif (
                operation.name in _MOVES and output.dtype is inputs[0].dtype and (source := self._values.get(inputs[0]))
            ):
                value.copy_of = source.leaf or source.weight_of or source.copy_of
        if site.checkpoint:
            self._checkpoints.note(site, tensors, outputs[0])

    def _note_computed_operand(self, tensor: Tensor, site: CallSite, operands: list[Tensor]) -> None:
        stamp = stamp_of(tensor.grad_fn)
        if stamp is not None and stamp.phase is not self._clock.phase:
            self._crossings.note(stamp, site, tensor, operands)
        if self._gradients.have_grad_fn and (value := self._values.get(tensor)):
            self._gradients.note_use(value, site, tensor, operands)

    def _note_first_use(self, tensor: Tensor, site: CallSite) -> None:
        leaf = self._leaves.of(tensor)
        leaf.value.used, facts = True, leaf.facts
        if facts.used is None:
            facts.used, facts.used_order, facts.trainable = site.id, self._clock.order, True
            facts.evaluating = is_evaluating()
            self._naming.name_new_leaves()

    def _read_inputs(
        self,
        operation: Operation,
        site: CallSite,
        inputs: list[Tensor],
        targets: list[Tensor],
        is_alias: bool,
        args: tuple[Any, ...],
    ) -> tuple[int, list[Tensor]]:
        """Note the gradients among the inputs. Gives the cuts that they carry, and the inputs that require grad."""
        cut_bits, tracked = 0, []
        target_ids = set(map(id, targets)) if targets else ()
        by_id = self._values.by_id
        for tensor in inputs:
            key = id(tensor)
            value = by_id.get(key)
            if value is not None and (value.gradient_of or value.cut_bits) and value.ref() is tensor:
                is_written = key in target_ids
                if value.gradient_of and not is_alias:
                    if is_written:
                        self._gradients.note_write(value, site, operation.name, tensor, args)
                    else:
                        self._gradients.note_use(value, site, tensor, inputs)
                if not (tensor.requires_grad or (is_written and operation.refills)):
                    cut_bits |= value.cut_bits
            if tensor.requires_grad and key not in target_ids:
                tracked.append(tensor)
        return cut_bits, tracked

    def _note_output(self, site: CallSite, output: Tensor, cut_bits: int, is_written: bool) -> Value:
        value = self._values.ensure(output)
        value.copy_of = None
        if value.site is None:
            value.site, value.order = site, self._clock.order
        if is_written and (output.requires_grad or value.weight_of or value.leaf):
            weight = value.weight_of.value if value.weight_of else value
            if output.requires_grad or (value.weight_of and value.weight_of.facts.trainable):
                weight.cut_bits |= cut_bits & self._cuts.computed  # generated values, and not an ordinary update
            return value
        value.cut_bits = cut_bits
        if is_written and value.base:
            value.base.cut_bits |= cut_bits
        return value

    def _note_alias(self, operation: Operation, alias: Value, source: Value) -> None:
        alias.base = source.base or source
        alias.unversioned = source.unversioned or operation.cut == "data"
        alias.weight_of = source.leaf or source.weight_of
        if source.gradient_of:
            self._gradients.note_alias(alias, source)

    def _cut(self, operation: Operation, site: CallSite, tracked: list[Tensor], output: Tensor, carried: int) -> int:
        kind = _kind_of_cut(operation, site, output)
        if kind not in ("grad-mode", "sample"):
            return self._cuts.cut(kind, operation.name, site, tracked)
        earlier = carried & self._thread.cuts_under_switch
        if earlier and not any(map(_has_grad_fn, tracked)):
            return self._cuts.extend(earlier.bit_length() - 1, operation.name, site, tracked)
        bit = self._cuts.cut(kind, operation.name, site, tracked)
        if kind == "grad-mode":
            self._thread.cuts_under_switch |= bit
        return bit

    def _note_constants(self, operation: Operation, cut_bits: int, output: Tensor) -> None:
        """Note that constants which derive from these cuts entered the node of `output`."""
        if stamp := stamp_of(output.grad_fn):
            stamp.cut_bits |= cut_bits
        if operation.additive and output.grad_fn is not None:
            addends: list[Any] = [child for child, _ in output.grad_fn.next_functions if child is not None]
            for addend in addends.copy():
                if addend.name().startswith(("AddB", "SubB")):
                    addends += [child for child, _ in addend.next_functions]
            self._cuts.note_sum(cut_bits, {stamp.order for stamp in map(stamp_of, addends) if stamp})


def _has_grad_fn(tensor: Tensor) -> bool:
    return not tensor.is_leaf if type(tensor) is Parameter else internals.grad_fn_of(tensor) is not None


def _kind_of_cut(operation: Operation, site: CallSite, output: Tensor) -> CutKind:
    if operation.cut:
        return operation.cut
    if not is_grad_enabled():
        return "sample" if "sampling" in site.stack.within else "grad-mode"
    if operation.cast:
        return "cast"
    return "copy" if output.is_floating_point() else "discrete"


def _is_alias(operation: Operation, source: Tensor, output: Tensor) -> bool:
    if output.is_inference():  # views of these do not know their base
        return internals.storage_of(output) == internals.storage_of(source) != 0
    return operation.cut in ("detach", "data") or internals.base_of(output) is not None
