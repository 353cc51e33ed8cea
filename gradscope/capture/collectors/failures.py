"""Gathers the facts around an exception while they still exist."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradscope.capture.collectors.describe import describe
from gradscope.capture.collectors.operands import operands_under
from gradscope.capture.collectors.overwrites import overwrite_behind
from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.graphs.snapshots import graph_of
from gradscope.capture.hooks.operations import tensors_in
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.stacks.variables import variables_of
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.capture.torchapi.walk import walk
from gradscope.process.tracebacks import entries_of, exception_chain
from gradscope.record.facts import Failure, TensorFacts
from gradscope.record.graph import Backward, Graph

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_FAILURES = 32
MOST_OPERANDS = 16
LONGEST_MESSAGE = 4000


class Failures:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._failures = session.record.failures
        self._latest: tuple[Failure, int, int] | None = None  # with the id of its exception, and the nodes made
        self._passing_graph: int | None = None
        self._missing: tuple[CallSite, weakref.ref[Tensor]] | None = None

    def in_operation(self, error: Exception, op: str, site: CallSite, operands: Sequence[Tensor], writes: bool) -> None:
        with internals.unobserved():
            concerned = any(one.requires_grad or one.is_inference() for one in operands) or op.startswith("requires")
            if (concerned or op in ("register_hook", "retain_grad")) and (failure := self._open(error, site.id, op)):
                failure.in_place = writes
                failure.operands = tuple(describe(self._session, operands[:MOST_OPERANDS]))

    def in_backward(self, error: Exception, current: BackwardCall, seeds: Any) -> None:
        session = self._session
        failure = self._open(error, current.site.id, current.call.kind)
        session.clock.next_phase()
        session.clock.may_close(current.site)
        if failure is None:
            return
        if self._is_passing():
            failure.backward = replace(current.call, graph=self._keep_for_now(current.graph()))
        else:
            failure.backward = current.kept()
        self._describe_call(failure, current.outputs, seeds, current.inputs, current.nodes, None)
        failure.node = self._failing_node(current)
        if failure.node is not None:
            node = current.nodes[failure.node]
            stamp = stamp_of(node)
            refused = internals.refused_slots(node, session.saved_hooks_used)
            failure.freed = bool(stamp and stamp.freed and (refused or "second time" in failure.message))
            if not failure.freed:
                failure.overwrite = overwrite_behind(session, node, failure.message)
            failure.function = session.functions.facts_of(node)
            if stamp is not None:
                current.note_ran(after=stamp.order)
            if session.anomaly.wanted and current.watch:
                failure.values = current.watch.operands or operands_under(session, [node], current.nodes)
        inside = [(entry.tb_frame, entry.tb_lasti) for entry in entries_of(error)]
        if any(session.user.owns(frame) for frame, _ in inside):
            failure.raised_at = session.sites.of_positions(inside)

    def before_engine(self, error: BaseException, entries: list[TracebackType], site: CallSite | None) -> None:
        """torch checks the arguments of a backward call first. They are still in its frame."""
        calls = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
        frame = next((entry.tb_frame for entry in reversed(entries) if entry.tb_frame.f_code in calls), None)
        if frame is None or any(entry.tb_frame.f_code.co_name == internals.ENGINE_SEAM for entry in entries):
            return
        kind: Any = frame.f_code.co_name
        frames = None if site else self._user_frames(entries)
        failure = self._open(error, site.id if site else self._stack(entries), kind)
        if failure is None:
            return
        session, given = self._session, variables_of(frame)
        outputs = _as_list(given.get("tensors", given.get("outputs")))
        with internals.unobserved():
            roots = [one.grad_fn for one in outputs if isinstance(one, Tensor) and one.grad_fn is not None]
            nodes = walk(roots)
            keep = self._keep_for_now if self._is_passing() else session.archive.keep
            failure.backward = Backward(failure.stack, failure.iteration, kind, keep(graph_of(session, nodes, roots)))
            seeds = given.get("grad_tensors", given.get("grad_outputs"))
            self._describe_call(failure, outputs, seeds, _as_list(given.get("inputs")), nodes, frames)
            failure.rejected = True

    def note_missing_gradient(self, site: CallSite, tensor: Tensor) -> None:
        self._missing = site, weakref.ref(tensor)

    def at_exit(self, error: BaseException) -> None:
        """The exception that ended the script."""
        chain = exception_chain(error)
        known = [one for one in self._failures if any(_matches(one, link) for link in chain)]
        if isinstance(error, SystemExit):
            # A worker may catch the error, hand it on and exit.
            at_once = self._latest is not None and self._latest[2] == self._session.nodes
            known = [self._latest[0]] if self._latest and at_once and error.code not in (0, None) else known
            known = known if error.code not in (0, None) else []
        if not known and isinstance(error, Exception):
            self._post_mortem(error)
            known = [one for one in self._failures if _matches(one, error)]
        for failure in known[-1:]:
            failure.fatal = True

    def _post_mortem(self, error: Exception) -> None:
        """For errors that pass through neither an operation nor the engine."""
        session, entries = self._session, entries_of(error)
        if not entries:
            return
        self.before_engine(error, entries, None)
        frame = entries[-1].tb_frame
        home = str(frame.f_globals.get("__name__"))
        operands: list[Any] = []
        with internals.unobserved():
            if home.startswith("torch.") and not session.user.owns(frame):
                op, local = f"{home}.{frame.f_code.co_name}", variables_of(frame)
                operands = [
                    one for one in tensors_in(local.values(), []) if internals.is_plain(one) and one.requires_grad
                ]
            elif "NoneType" in str(error) and (tensor := self._tensor_without_gradient(entries)) is not None:
                op, local, operands = "grad", {}, [tensor]
            elif isinstance(error, AttributeError) and error.name == "backward":
                op, local = "missing backward", {}
            else:
                return
            if failure := self._open(error, self._stack(entries), op):
                failure.operands = tuple(describe(session, operands[:MOST_OPERANDS], self._user_frames(entries)))
                failure.function = session.functions.facts_of_class(local.get("cls", local.get("self")))
                if isinstance(wrapper := local.get("self"), DistributedDataParallel):
                    trained = (one for one in wrapper.parameters() if one.requires_grad)
                    failure.parameters = tuple(session.leaves.of(one).id for one in trained)

    def _tensor_without_gradient(self, entries: list[TracebackType]) -> Tensor | None:
        """The tensor whose `.grad` was None in the statement that failed."""
        failed = self._session.sites.stacks[self._stack(entries)].span
        if self._missing is None or failed is None or (fetched := self._missing[0].stack.span) is None:
            return None
        same_statement = fetched.file == failed.file and failed.line <= fetched.line <= failed.end_line
        return self._missing[1]() if same_statement else None

    def _open(self, error: BaseException, stack: int, op: str) -> Failure | None:
        """A new failure; None when this exception, or one like it, is already known."""
        session = self._session
        if self._latest and self._latest[1] == id(error) and _matches(self._latest[0], error):
            passing_through = self._latest[0].stack != stack or self._latest[2] == session.nodes
            if passing_through:
                return None
        failure = next((one for one in self._failures if one.stack == stack and _matches(one, error)), None)
        if failure is not None:
            failure.count += 1
            self._latest = failure, id(error), session.nodes
            return None
        failure = Failure(type(error).__name__, _message(error), stack, session.clock.iteration, op)
        del self._failures[MOST_FAILURES - 1 :]
        self._failures.append(failure)
        self._latest = failure, id(error), session.nodes
        return failure

    def _is_passing(self) -> bool:
        """Once the list is full, each failure takes the place of the one before, and so does its graph."""
        return len(self._failures) == MOST_FAILURES

    def _keep_for_now(self, graph: Graph) -> int:
        graphs = self._session.record.graphs
        if self._passing_graph is None:
            self._passing_graph = len(graphs)
            graphs.append(graph)
        graphs[self._passing_graph] = graph
        return self._passing_graph

    def _describe_call(
        self,
        failure: Failure,
        outputs: Sequence[Any],
        seeds: Any,
        inputs: Sequence[Any],
        nodes: list[AutogradNode],
        frames: list[FrameType] | None,
    ) -> None:
        seeds = _as_list(seeds)
        described = describe(self._session, [*outputs, *seeds, *inputs], frames)
        failure.operands = tuple(described[: len(outputs)])
        given = described[len(outputs) : len(outputs) + len(seeds)]
        failure.seeds = tuple(None if seed is None else facts for seed, facts in zip(seeds, given, strict=True))
        failure.inputs = tuple(described[len(outputs) + len(seeds) :])
        present = set(nodes)
        edges = {edge for node in nodes for edge in node.next_functions}
        leaves = {id(node.variable) for node in nodes if type(node) is internals.AccumulateGrad}
        for tensor, facts in zip(inputs, failure.inputs, strict=True):
            _note_reach(tensor, facts, present, edges, leaves)

    def _failing_node(self, current: BackwardCall) -> int | None:
        for shown in Stamp.shown[:1]:
            for index, node in enumerate(current.nodes):
                if stamp_of(node) is shown:
                    return index
        # Anomaly mode was paused. The engine would have stopped at the newest node that cannot unpack.
        session = self._session
        spoiled = [
            (stamp.order, index)
            for index, node in enumerate(current.nodes)
            if (stamp := stamp_of(node)) and (current.running is None or node in current.running)
            if (stamp.freed or current.call.retain_graph) and internals.refused_slots(node, session.saved_hooks_used)
        ]
        return max(spoiled)[1] if spoiled else None

    def _stack(self, entries: list[TracebackType]) -> int:
        return self._session.sites.of_positions([(entry.tb_frame, entry.tb_lasti) for entry in entries])

    def _user_frames(self, entries: list[TracebackType]) -> list[FrameType]:
        return [entry.tb_frame for entry in entries if self._session.user.owns(entry.tb_frame)]


def _note_reach(tensor: Any, facts: TensorFacts, nodes: set[Any], edges: set[Any], leaves: set[int]) -> None:
    if not isinstance(tensor, Tensor):
        return
    node = tensor.grad_fn
    facts.reached = id(tensor) in leaves if node is None else (node, tensor.output_nr) in edges
    if node is not None:
        stamp = stamp_of(node)
        call = [
            one
            for one in walk([node], 8)
            if one is node or (stamp and (other := stamp_of(one)) and other.order == stamp.order)
        ]
        facts.base_reached = node in nodes or any(child in nodes for one in call for child, _ in one.next_functions)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _message(error: BaseException) -> str:
    return str(error)[:LONGEST_MESSAGE].encode(errors="replace").decode()


def _matches(failure: Failure, error: BaseException) -> bool:
    return failure.error == type(error).__name__ and failure.message == _message(error)
