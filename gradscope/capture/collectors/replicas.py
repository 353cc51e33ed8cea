"""Under DistributedDataParallel, takes checksums that show whether the ranks agree. It calls no collective."""

from __future__ import annotations

import weakref
import zlib
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import Module

from gradscope.capture.collectors.protocol import OptimizerStep
from gradscope.capture.collectors.watching import NEVER, OperationCall, OperationCollector
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import digests, internals, readback
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.record.replicas import Checksums, Wrapper

_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "broadcast", "allreduce", "allgather")


@dataclass
class _Passes:
    """A wrapper, and its forward passes since the latest step."""

    facts: Wrapper
    synced: bool = False
    unsynced: bool = False
    is_counted: bool = False  # no backward call came since a step of its parameters


class Replicas(OperationCollector):
    hears_routine = False

    def __init__(self, context: Context, clock: Clock, values: Values, leaves: Leaves) -> None:
        self._facts = context.record.replication
        self._clock = clock
        self._values = values
        self._leaves = leaves
        self._wrappers: weakref.WeakKeyDictionary[Module, _Passes] = weakref.WeakKeyDictionary()
        self._all: list[_Passes] = []
        self._trainable: set[Leaf] = set()
        self._stepped: set[Leaf] = set()

    def note_wrapper(self, wrapper: Module, site: CallSite) -> None:
        facts = Wrapper(site.id, self._clock.tick(), internals.ranks_of(wrapper), set(), set(), set())
        for parameter, is_ignored in internals.wrapped_parameters(wrapper):
            if is_ignored:
                facts.ignored.add(self._leaves.of(parameter).id)
            elif parameter.requires_grad:
                facts.averaged.add(self._leaves.of(parameter).id)
            else:
                facts.frozen.add(self._leaves.of(parameter).id)
        self._facts.wrappers.append(facts)
        self._facts.hides_collectives = not internals.are_collectives_visible()
        self._wrappers[wrapper] = _Passes(facts)
        self._all.append(self._wrappers[wrapper])
        self.hear_routine(True)

    def note_forward(self, wrapper: Module, syncs: bool) -> None:
        if passes := self._wrappers.get(wrapper):
            passes.synced |= syncs
            passes.unsynced |= not syncs

    def note_no_sync(self, wrapper: Module, site: CallSite) -> None:
        if passes := self._wrappers.get(wrapper):
            passes.facts.no_sync = site.id

    def watches(self, name: str) -> bool:
        return name.startswith(_COLLECTIVES) and name not in ("broadcast_to", "broadcast_tensors", "broadcast_shapes")

    def after_operation(self, call: OperationCall) -> int:
        if not self._all:
            return self._clock.iteration
        is_for_weights = False
        for tensor in tensors_in(call.kwargs.values(), tensors_in(call.args, [])):
            value = self._values.get(tensor)
            if value is None:
                continue
            leaf = value.leaf or value.weight_of
            if leaf is not None and leaf.facts.optimizers:
                is_for_weights = True
                if self._stepped:
                    self._facts.exchanged.add(leaf.id)
        if is_for_weights:
            return self._clock.iteration
        stack = call.site.stack
        self._facts.exchanges_activations |= "function" in stack.within or bool(stack.module and stack.frames)
        return NEVER

    def after_backward(self, call: BackwardCall) -> None:
        for passes in self._all:
            passes.is_counted = False

    def step_begins(self, step: OptimizerStep) -> None:
        if self._all and not self._trainable.issuperset(step.members):
            for leaf, tensor in zip(step.members, step.parameters, strict=True):
                if leaf not in self._trainable and tensor.requires_grad:
                    self._trainable.add(leaf)
                    self._put_checksum(self._facts.initial, leaf.id, tensor)

    def after_step(self, step: OptimizerStep) -> None:
        if not self._all:
            return
        is_due = step.facts.steps.bit_count() == 1 or not self._stepped.issuperset(step.with_gradient)
        self._stepped.update(step.with_gradient)
        for passes in self._all:
            if not passes.is_counted and any(leaf.id in passes.facts.averaged for leaf in step.with_gradient):
                is_due |= _count_step(passes)
        if is_due:
            checksums = Checksums(step.id, step.facts.steps, self._clock.iteration)
            self._facts.checksums.append(checksums)
            for leaf, tensor in zip(step.members, step.parameters, strict=True):
                if tensor.is_leaf and tensor.grad is not None and internals.is_plain(tensor):
                    self._put_checksum(checksums.weights, leaf.id, tensor)
                    self._put_checksum(checksums.gradients, leaf.id, tensor.grad)

    def _put_checksum(self, table: dict[int, int], parameter: int, tensor: Tensor) -> None:
        if (fingerprint := digests.fingerprint(tensor)) is not None:
            readback.read_later([fingerprint], partial(_store_checksum, table, parameter))


def _count_step(passes: _Passes) -> bool:
    """Count a step. Gives whether it was not averaged, and the number of such steps has just doubled."""
    facts, was_averaged = passes.facts, passes.synced
    facts.steps += 1
    if passes.unsynced and not passes.synced:
        facts.steps_under_no_sync += 1
    elif not passes.synced:
        facts.steps_without_forward += 1
    passes.synced, passes.unsynced, passes.is_counted = False, False, True
    return not was_averaged and (facts.steps_under_no_sync + facts.steps_without_forward).bit_count() == 1


def _store_checksum(table: dict[int, int], parameter: int, fingerprint: list[int]) -> None:
    # Shortened, since the record holds no tensor contents, and the hash of a scalar would give its value away.
    table[parameter] = zlib.crc32(str(fingerprint).encode()) >> 12
