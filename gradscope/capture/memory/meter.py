"""Follows the program through its operations, nodes and steps, and notes which tensors it sees in each."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.memory.ledger import Ledger
from gradscope.capture.memory.modules import ModuleCalls
from gradscope.capture.memory.moments import Activity, Moments
from gradscope.capture.memory.outcome import Outcome, Stopwatch
from gradscope.capture.memory.peak import PeakFinder
from gradscope.capture.memory.searches import Searches
from gradscope.capture.memory.storages import Keeper, Storages, keeper_of
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.stacks.usercode import UserCode
from gradscope.capture.stacks.variables import Variables
from gradscope.capture.torchapi import allocator, internals
from gradscope.capture.torchapi.allocator import AllocatorLog
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.internals import AccumulateGrad, AutogradNode
from gradscope.record.memory import MemoryKind, Phase
from gradscope.record.model import Record
from gradscope.torch_errors import is_out_of_memory

MOMENTS_PER_READING = 20_000  # the profiler needs far more memory for an event than the ledger does


class Meter(Collector):
    def __init__(
        self,
        context: Context,
        clock: Clock,
        user: UserCode,
        variables: Variables,
        sites: CallSites,
        leaves: Leaves,
        naming: Naming,
    ) -> None:
        self._context = context
        self._clock = clock
        self._sites = sites
        self._leaves = leaves
        self._log = AllocatorLog()
        self._moments = Moments(clock, self._log)
        self._storages = Storages(self._moments)
        self._ledger = Ledger(self._moments, self._storages)
        self._searches = Searches(user, variables, sites, self._moments, self._storages)
        self._modules = ModuleCalls(user, sites, naming)
        self._stopwatch = Stopwatch(self._storages)
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, Activity] = weakref.WeakKeyDictionary()
        self._surroundings = self._moments.activity  # the node or step that an operation returns to, if any
        self._running_keeper: Keeper | None = None
        self._own_work = 0
        self._interrupted = self._moments.activity  # by our own work
        self._read_until = 0
        self._failed_in: int | None = None
        self.outcome = Outcome(self._modules, self._stopwatch)

    def start(self) -> None:
        self._log.start()

    def stop(self) -> None:
        """Give up the profiler. From then on only tensors are counted."""
        if self._log.is_ours:
            self._ledger.add(self._log.stop())

    def own_work(self, begins: bool) -> None:
        """Note that gradscope's own work begins or ends."""
        self._own_work += 1 if begins else -1
        if begins and self._own_work == 1:
            self._stopwatch.pause()
            self._interrupted = self._moments.activity
            self._moments.resume(self._interrupted._replace(is_own=True))
        elif not self._own_work:
            self._moments.resume(self._interrupted)
            self._stopwatch.resume()

    def before_operation(self, op: str, caller: FrameType) -> Activity:
        site = self._sites.locate(caller)
        if self._moments.now - self._read_until > MOMENTS_PER_READING:
            with suspended():
                self._read_log()
        if not self._clock.backward_depth:
            self._modules.note(site, caller)
        if site.stack.span is None:  # on a device, backward runs in a thread that has none of the user's frames
            site = self._surroundings.site or site
        activity = Activity(self._phase(bool(site.stack.module)), site, op)
        self._moments.begin(activity)
        return activity

    def after_operation(self, activity: Activity, operands: list[Tensor], result: Any) -> None:
        self._return_from_operation()
        is_checkpointed = activity.site is not None and "checkpoint" in activity.site.stack.within
        for tensor in operands:
            if (storage := self._storages.of(tensor, activity)) and is_checkpointed:
                storage.entered_checkpoint = True
        nodes = []
        for tensor in tensors_in([result], []):
            storage, node = self._storages.of(tensor, activity), internals.grad_fn_of(tensor)
            if storage and node is not None and storage.kind is None and storage.seen == self._moments.now:
                storage.kind = "activations"
            nodes.append(node)
        self._storages.note_saved(nodes, self._context.saved_hooks_used)
        if activity.phase in ("setup", "forward") and self._searches.is_due():
            with suspended():
                self._searches.search()

    def operation_failed(self, error: BaseException) -> None:
        if is_out_of_memory(error):  # a checkpoint, for one, ends each recomputation with an exception
            self._failed_in = self._moments.latest_work
            with suspended():
                self._searches.search()
        self._return_from_operation()

    def before_compiled_call(self, caller: FrameType) -> None:
        """Operations are not seen in compiled code, so this lasts until the next one outside it."""
        if not self._clock.backward_depth and self._context.thread.stepping is None:
            self._moments.begin(Activity("forward", self._sites.locate(caller), "compiled"))

    def step_begins(self, step: OptimizerStep) -> None:
        activity = Activity("step", step.site, step.facts.kind)
        self._optimizers[step.optimizer] = activity
        self._searches.begin_stretch()
        self._searches.search()
        self._enter(activity)

    def after_step(self, step: OptimizerStep) -> None:
        self._note_optimizers()
        self._searches.begin_stretch()
        self._enter(Activity("backward" if self._clock.backward_depth else "forward"))

    def before_backward(self, call: BackwardCall) -> None:
        self._moments.resume(self._moments.activity)
        self._storages.note_saved(call.roots, self._context.saved_hooks_used)
        for node in call.nodes:
            if type(node) is not AccumulateGrad:
                stamp = stamp_of(node)
                activity = Activity("backward", stamp.site if stamp else call.site, node.name())
                hook = partial(
                    self._before_node, activity, keeper_of(node), _weight_size(node), call.facts.retain_graph
                )
                call.cleanups.append(node.register_prehook(hook).remove)
        self._note_parameters(call)
        if not call.nested:
            self._searches.begin_stretch()
            self._searches.search()
            self._enter(Activity("backward", call.site, "backward"))

    def after_backward(self, call: BackwardCall) -> None:
        self._release_keeper()
        self._note_gradients(call)
        self._searches.begin_stretch()
        self._enter(Activity("forward"))

    def backward_failed(self, call: BackwardCall, error: Exception) -> None:
        self._failed_in = self._moments.latest_work
        self._running_keeper = None
        if not call.nested:
            self._moments.resume(self._moments.activity)
            for leaf, tensor in call.receivers:
                if tensor.grad is not None:
                    self._assign(tensor.grad, "gradients", leaf, call.site)
            self._enter(Activity("forward"))

    def snapshot(self, record: Record) -> None:
        self._note_optimizers()
        self._read_log()
        shortage = next((failure.shortage for failure in record.failures if failure.fatal and failure.shortage), None)
        failed_in = None
        if shortage is not None:
            failed_in = self._moments.latest_work if shortage.stepping else self._failed_in or self._moments.now
        finder = PeakFinder(self._moments, self._ledger, self._searches.all)
        record.memory = finder.profile(failed_in, shortage.device if shortage else "")
        if record.memory is not None:
            record.memory.reserved = allocator.most_reserved(record.memory.device)

    def _phase(self, is_in_module: bool) -> Phase:
        if self._clock.backward_depth:
            return "backward"
        if self._context.thread.stepping is not None:
            return "step"
        return "forward" if is_in_module or self._clock.nodes else "setup"

    def _return_from_operation(self) -> None:
        if self._surroundings.phase == "setup" and self._clock.nodes:
            self._surroundings = Activity("forward")
        self._moments.resume(self._surroundings)

    def _enter(self, activity: Activity) -> None:
        """From within our own work, say what the program does when that ends."""
        self._surroundings = self._interrupted = activity
        if activity.site is not None:
            self._moments.latest_work = self._moments.now + 1

    def _read_log(self) -> None:
        self._read_until = self._moments.now
        if not self._log.is_running:
            self._ledger.add(())
        elif self._log.is_ours and not self._clock.backward_depth:  # the engine would restore the old profiler
            self._ledger.add(self._log.stop())
            self._log.start()

    def _before_node(
        self, activity: Activity, keeper: Keeper | None, weight_size: int, retained: bool, gradients: Sequence[Any]
    ) -> None:
        self._context.guarded(self._note_node, activity, keeper, weight_size, retained, gradients)

    def _note_node(
        self, activity: Activity, keeper: Keeper | None, weight_size: int, retained: bool, gradients: Sequence[Any]
    ) -> None:
        self._release_keeper()
        producer, self._surroundings = self._surroundings, activity
        self._moments.begin(activity)
        if keeper is not None:
            keeper.ran = True
            self._running_keeper = None if retained else keeper
        with internals.no_function_modes():
            for gradient in tensors_in(gradients, []):
                if gradient.numel() != weight_size and (storage := self._storages.of_gradient(gradient, producer)):
                    storage.is_gradient = True

    def _release_keeper(self) -> None:
        if self._running_keeper is not None and self._running_keeper.released is None:
            self._running_keeper.released = self._moments.now
        self._running_keeper = None

    def _note_parameters(self, call: BackwardCall) -> None:
        activity = Activity("forward", call.site)
        for leaf, tensor in call.reached:
            storage = self._storages.of(tensor, activity)
            if storage is None:
                continue
            is_made_by_hand = storage.seen_in.phase == "setup" and not call.nested
            if leaf.facts.declared or leaf.facts.optimizers or is_made_by_hand:
                storage.kind, storage.owner = "parameters", _owner(leaf)

    def _note_gradients(self, call: BackwardCall) -> None:
        self._moments.resume(self._moments.activity)
        for owner, gradient in call.gradients:
            if owner is not None:
                self._assign(gradient, "gradients", owner, call.site)

    def _note_optimizers(self) -> None:
        self._moments.resume(self._moments.activity)
        for optimizer, step in list(self._optimizers.items()):
            for parameter, state in list(optimizer.state.items()):
                if isinstance(parameter, Tensor) and isinstance(state, dict):
                    for tensor in tensors_in(state.values(), []):
                        self._assign(tensor, "optimizer", self._leaves.of(parameter), step.site)

    def _assign(self, tensor: Tensor, kind: MemoryKind, leaf: Leaf, site: CallSite | None) -> None:
        activity = Activity("step" if kind == "optimizer" else "backward", site)
        storage = self._storages.of(tensor, activity)
        if storage is not None and storage.kind not in ("parameters", kind):
            storage.kind, storage.owner = kind, _owner(leaf)
            if kind == "gradients":
                storage.seen_in = activity


def _owner(leaf: Leaf) -> str:
    return leaf.facts.name.rpartition(".")[0] or leaf.facts.name or "unnamed"


def _weight_size(node: AutogradNode) -> int:
    """For a node that may only transpose or cast a weight, the weight's number of elements; otherwise -1."""
    children = [child for child, _ in node.next_functions]
    if len(children) == 1 and type(children[0]) is AccumulateGrad:
        return int(children[0].variable.numel())
    return -1
