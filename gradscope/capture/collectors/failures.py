"""Gathers the facts around an exception while they still exist."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from types import FrameType, TracebackType
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradscope.capture.collectors.describe import TensorDescriber
from gradscope.capture.collectors.failure_log import FailureLog
from gradscope.capture.collectors.finiteness import Finiteness
from gradscope.capture.collectors.functions import Functions
from gradscope.capture.collectors.overwrites import Overwrites
from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.collectors.shortages import Shortages
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.graphs.snapshots import Snapshots
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.stacks.usercode import UserCode, frames_from
from gradscope.capture.stacks.variables import variables_of
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.capture.torchapi.walk import walk
from gradscope.process.tracebacks import entries_of
from gradscope.record.facts import Failure, TensorFacts
from gradscope.record.graph import Backward
from gradscope.record.memory import Shortage
from gradscope.torch_errors import FailureKind, classify, is_out_of_memory

MOST_OPERANDS = 16
NODES_OF_ONE_CALL = 8


class Failures(Collector):
    def __init__(
        self,
        context: Context,
        user: UserCode,
        sites: CallSites,
        leaves: Leaves,
        snapshots: Snapshots,
        log: FailureLog,
        describer: TensorDescriber,
        overwrites: Overwrites,
        functions: Functions,
        finiteness: Finiteness,
        shortages: Shortages,
    ) -> None:
        self._context = context
        self._user = user
        self._sites = sites
        self._leaves = leaves
        self._snapshots = snapshots
        self._log = log
        self._describer = describer
        self._overwrites = overwrites
        self._functions = functions
        self._finiteness = finiteness
        self._shortages = shortages
        self._missing_gradient: tuple[CallSite, weakref.ref[Tensor]] | None = None

    def in_operation(self, error: Exception, op: str, site: CallSite, operands: Sequence[Tensor], writes: bool) -> None:
        if is_out_of_memory(error):
            self._out_of_memory(error, site.id, op, frames_from(sys._getframe(1))[::-1], operands)
            return
        with suspended():
            concerns_autograd = op.startswith("requires") or op in ("register_hook", "retain_grad")
            concerns_autograd |= any(tensor.requires_grad or tensor.is_inference() for tensor in operands)
            if concerns_autograd and (failure := self._log.open(error, site.id, op)):
                failure.in_place = writes
                failure.operands = tuple(self._describer.describe(operands[:MOST_OPERANDS]))

    def backward_failed(self, call: BackwardCall, error: Exception) -> None:
        if is_out_of_memory(error):
            shortage = self._out_of_memory(
                error, call.site.id, call.facts.kind, frames_from(sys._getframe(1))[::-1], call.outputs
            )
            index = self._failing_node(call) if Stamp.shown else None
            if shortage and index is not None and (stamp := stamp_of(call.nodes[index])):
                shortage.node = call.nodes[index].name(), stamp.site.id
            return
        failure = self._log.open(error, call.site.id, call.facts.kind)
        if failure is None:
            return
        if self._log.is_full():
            failure.backward = replace(call.facts, graph=self._log.keep_graph(call.graph()))
        else:
            failure.backward = call.keep()
        self._describe_arguments(failure, call.outputs, call.seeds, call.inputs, call.nodes, None)
        failure.node = self._failing_node(call)
        if failure.node is not None:
            self._describe_node(failure, call, call.nodes[failure.node])
        entries = entries_of(error)
        if self._user_frames(entries):
            failure.raised_at = self._stack(entries)

    def before_engine(self, error: BaseException, entries: list[TracebackType], site: CallSite | None) -> None:
        """Note that torch refused the arguments of a backward call. They are still in its frame."""
        calls = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
        frame = next((entry.tb_frame for entry in reversed(entries) if entry.tb_frame.f_code in calls), None)
        if frame is None or any(entry.tb_frame.f_code.co_name == internals.ENGINE_SEAM for entry in entries):
            return
        kind: Any = frame.f_code.co_name
        if site is None:  # the error has left the user's frames
            stack, frames = self._stack(entries), self._user_frames(entries)
        else:
            stack, frames = site.id, None
        failure = self._log.open(error, stack, kind)
        if failure is None:
            return
        given = variables_of(frame)
        outputs = _as_list(given.get("tensors", given.get("outputs")))
        with suspended():
            roots = [output.grad_fn for output in outputs if isinstance(output, Tensor) and output.grad_fn is not None]
            nodes = walk(roots)
            graph = self._log.keep_graph(self._snapshots.graph_of(nodes, roots))
            failure.backward = Backward(failure.stack, failure.iteration, kind, graph)
            seeds = given.get("grad_tensors", given.get("grad_outputs"))
            self._describe_arguments(failure, outputs, seeds, _as_list(given.get("inputs")), nodes, frames)
            failure.rejected = True

    def note_missing_gradient(self, site: CallSite, tensor: Tensor) -> None:
        """Remember that the script fetched a `.grad` that is None, in case the statement then fails."""
        self._missing_gradient = site, weakref.ref(tensor)

    def at_exit(self, error: BaseException) -> None:
        """Mark the failure that ended the script."""
        failure = self._log.cause_of(error)
        if failure is None and isinstance(error, Exception):
            self._post_mortem(error)
            failure = self._log.cause_of(error)
        if failure is None and self._context.quiet and classify(str(error)) is not FailureKind.OTHER:
            failure = self._log.open(error, self._stack(entries_of(error)), "")
        if failure is not None:
            failure.fatal, failure.unobserved = True, self._context.quiet

    def _post_mortem(self, error: Exception) -> None:
        """Gather what is left of an error that passed through neither an operation nor the engine."""
        entries = entries_of(error)
        if not entries:
            return
        if is_out_of_memory(error):
            self._out_of_memory(error, self._stack(entries), "", [entry.tb_frame for entry in entries], ())
            return
        self.before_engine(error, entries, None)
        frame = entries[-1].tb_frame
        home = str(frame.f_globals.get("__name__"))
        operands: list[Tensor] = []
        local: dict[str, Any] = {}
        with suspended():
            if home.startswith("torch.") and not self._user.owns(frame):
                op, local = f"{home}.{frame.f_code.co_name}", variables_of(frame)
                tensors = tensors_in(local.values(), [])
                operands = [tensor for tensor in tensors if internals.is_plain(tensor) and tensor.requires_grad]
            elif (
                classify(str(error)) is FailureKind.NONE_USED
                and (tensor := self._tensor_without_gradient(entries)) is not None
            ):
                op, operands = "grad", [tensor]
            elif isinstance(error, AttributeError) and error.name == "backward":
                op = "missing backward"
            else:
                return
            failure = self._log.open(error, self._stack(entries), op)
            if failure is None:
                return
            failure.operands = tuple(self._describer.describe(operands[:MOST_OPERANDS], self._user_frames(entries)))
            failure.function = self._functions.facts_of_class(local.get("cls", local.get("self")))
            if isinstance(wrapper := local.get("self"), DistributedDataParallel):
                trained = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
                failure.parameters = tuple(self._leaves.of(parameter).id for parameter in trained)

    def _out_of_memory(
        self, error: Exception, stack: int, op: str, frames: list[FrameType], given: Sequence[Any]
    ) -> Shortage | None:
        failure = self._log.open(error, stack, op)
        if failure is None:
            return None
        with suspended():
            failure.shortage = self._shortages.measure(error, frames, given)
        return failure.shortage

    def _tensor_without_gradient(self, entries: list[TracebackType]) -> Tensor | None:
        """The tensor whose `.grad` was None in the statement that failed."""
        if self._missing_gradient is None:
            return None
        site, reference = self._missing_gradient
        failed, fetched = self._sites.stacks[self._stack(entries)].span, site.stack.span
        if failed and fetched and fetched.file == failed.file and failed.line <= fetched.line <= failed.end_line:
            return reference()
        return None

    def _describe_node(self, failure: Failure, call: BackwardCall, node: AutogradNode) -> None:
        stamp = stamp_of(node)
        refused = internals.refused_slots(node, self._context.saved_hooks_used)
        failure.freed = bool(stamp and stamp.freed and (refused or classify(failure) is FailureKind.GRAPH_FREED))
        if not failure.freed:
            failure.overwrite = self._overwrites.behind_failure(node, failure.message)
        failure.function = self._functions.facts_of(node)
        if stamp is not None:
            call.note_ran(after=stamp.order)
        if self._context.script_wants_anomaly_mode:
            failure.values = self._finiteness.operands_at(call, node)

    def _describe_arguments(
        self,
        failure: Failure,
        outputs: Sequence[Any],
        seeds: Any,
        inputs: Sequence[Any],
        nodes: list[AutogradNode],
        frames: list[FrameType] | None,
    ) -> None:
        seeds = _as_list(seeds)
        described = iter(self._describer.describe([*outputs, *seeds, *inputs], frames))
        failure.operands = tuple(next(described) for _ in outputs)
        given = [(seed, next(described)) for seed in seeds]
        failure.seeds = tuple(None if seed is None else facts for seed, facts in given)
        failure.inputs = tuple(described)
        _note_reach(inputs, failure.inputs, nodes)

    def _failing_node(self, call: BackwardCall) -> int | None:
        stamps = list(map(stamp_of, call.nodes))
        if Stamp.shown and Stamp.shown[0] in stamps:
            return stamps.index(Stamp.shown[0])
        # Anomaly mode was paused. The engine would have stopped at the newest node that cannot unpack.
        refusing = []
        for index, (node, stamp) in enumerate(zip(call.nodes, stamps, strict=True)):
            if stamp is None or (call.running is not None and node not in call.running):
                continue
            was_not_just_freed = stamp.freed or call.facts.retain_graph
            if was_not_just_freed and internals.refused_slots(node, self._context.saved_hooks_used):
                refusing.append((stamp.order, index))
        return max(refusing)[1] if refusing else None

    def _stack(self, entries: list[TracebackType]) -> int:
        return self._sites.of_positions([(entry.tb_frame, entry.tb_lasti) for entry in entries])

    def _user_frames(self, entries: list[TracebackType]) -> list[FrameType]:
        return [entry.tb_frame for entry in entries if self._user.owns(entry.tb_frame)]


def _note_reach(inputs: Sequence[Any], described: Sequence[TensorFacts], nodes: list[AutogradNode]) -> None:
    """Note for each input of `autograd.grad` whether the graph holds it, or what it was made from."""
    present = set(nodes)
    edges = {edge for node in nodes for edge in node.next_functions}
    leaf_ids = {id(node.variable) for node in nodes if type(node) is internals.AccumulateGrad}
    for tensor, facts in zip(inputs, described, strict=True):
        if not isinstance(tensor, Tensor):
            continue
        node = tensor.grad_fn
        if node is None:
            facts.reached = id(tensor) in leaf_ids
        else:
            facts.reached = (node, tensor.output_nr) in edges
            facts.base_reached = node in present or not present.isdisjoint(_operands_of_call(node))


def _operands_of_call(result: AutogradNode) -> list[AutogradNode]:
    """The inputs of all the nodes that one call into torch made on its way to `result`."""
    made = stamp_of(result)
    operands = []
    for node in walk([result], NODES_OF_ONE_CALL):
        stamp = stamp_of(node)
        if node is result or (made and stamp and stamp.order == made.order):
            operands += [child for child, _ in node.next_functions]
    return operands


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple)) else [value]
