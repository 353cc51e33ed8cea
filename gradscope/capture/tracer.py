"""Attaches to torch, and gives what it has seen as a record."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from gradscope.capture.core.clock import Clock
from gradscope.capture.graphs.snapshots import graph_of
from gradscope.capture.hooks.compiler import Compiler
from gradscope.capture.hooks.engine import Engine
from gradscope.capture.hooks.optimizers import Optimizers
from gradscope.capture.options import TraceOptions
from gradscope.capture.session import Session
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.walk import walk
from gradscope.record.graph import Backward
from gradscope.record.model import Record


class Tracer:
    attached: list[Tracer] = []  # noqa: RUF012 - torch is patched for the whole process

    def __init__(self, options: TraceOptions, on_iteration: Callable[[int], None] | None = None) -> None:
        self._session = Session(options, on_iteration)
        self._parts = Engine(self._session), Optimizers(self._session), Compiler(self._session)
        self._session.record.process.versions = {"torch": str(torch.__version__)}

    def attach(self) -> None:
        session = self._session
        session.active = True
        Tracer.attached.append(self)
        for part in (session.anomaly, session.leaves, session.functions, *self._parts, session.presence):
            session.guarded(part.install)
        session.patches.wrap(torch.utils, "swap_tensors", session.values.swapper, "tensors cannot be swapped")
        if not internals.SAVED_DATA_IS_VISIBLE:
            loss = "saved tensors are not read"
            session.saved_hooks_used = not session.patches.wrap(
                internals.autograd_bindings, internals.SAVED_HOOKS_PUSH, self._hook_pusher, loss
            )

    def detach(self) -> None:
        session = self._session
        session.guarded(session.leaves.check_movement)
        session.active = False
        session.patches.undo()
        session.sites.calls.leave()
        Clock.resume_at = max(Clock.resume_at, session.clock.order)
        Tracer.attached[:] = [tracer for tracer in Tracer.attached if tracer is not self]

    def abandon(self) -> None:
        """In a forked child, which must compute nothing on the parent's behalf."""
        self._session.active = False
        self.detach()

    def note_exception(self, error: BaseException) -> None:
        self._session.guarded(self._session.failures.at_exit, error)

    def rename_source(self, filename: str, shown: str) -> None:
        self._session.user.rename(filename, shown)

    def step(self) -> None:
        """End an iteration by hand. From the first such call on, none is inferred."""
        clock = self._session.clock
        if not clock.by_hand:
            clock.iteration = clock.phase.iteration = 1
            self._session.archive.merge_iterations()
            self._session.series.restart()
        clock.by_hand, clock.last_update_site = True, None
        clock.end()
        self._session.announce_iterations()
        self._session.stepped_at = self._session.nodes

    @property
    def iterations(self) -> int:
        session = self._session
        if session.clock.stopped_at is not None:
            return session.clock.stopped_at
        return session.clock.iteration - (session.nodes == session.stepped_at and not session.clock.last_update_site)

    @property
    def nodes(self) -> int:
        return self._session.nodes

    @property
    def live_nodes(self) -> int:
        return self._session.growth.live()[0]

    @property
    def limits(self) -> list[str]:
        return [gap.message for gap in self._session.record.gaps if gap.message]

    @property
    def fact_count(self) -> int:
        record = self._session.record
        lists = (record.failures, record.nonfinite, record.hidden_writes, record.reuses, record.kept_gradients)
        return sum(len(facts) for facts in lists) + self._session.growth.surveys

    def snapshot(self) -> Record:
        session, record = self._session, self._session.record
        session.guarded(session.leaves.check_movement)
        session.guarded(session.is_distributed)
        graphs, backwards = session.archive.so_far()
        piles, holders = session.growth.so_far()
        return replace(
            record,
            process=copy.deepcopy(record.process),
            iterations=self.iterations,
            nodes=session.nodes,
            observed=[(1, self.iterations)] if self.iterations else [],
            training_threads=max(len(session.trainers), 1),
            internal_errors=list(record.internal_errors),
            sources=dict(session.user.sources),
            stacks=list(session.sites.stacks),
            graphs=graphs,
            backwards=backwards,
            samples=session.series.so_far(self.iterations, *session.growth.live()) if self.iterations else [],
            histories=session.histories.so_far(),
            live_nodes=piles,
            holders=holders,
        )

    def _hook_pusher(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Older torch does not tell which saved tensors have hooks, so once there are any, none is read."""

        def push_hooks(*args: Any) -> Any:
            self._session.saved_hooks_used = True
            return original(*args)

        return push_hooks


def record_of(tensor: Tensor) -> Record:
    """The graph of one tensor, with source lines if a tracer saw it being made."""
    watching = bool(Tracer.attached)
    session = Tracer.attached[-1]._session if watching else Session(TraceOptions())
    session.saved_hooks_used |= not watching
    with internals.unobserved():
        roots = [] if tensor.grad_fn is None else [tensor.grad_fn]
        graph = graph_of(session, walk(roots), roots)
    iteration = session.clock.iteration
    call = Backward(session.sites.locate(sys._getframe()).id, iteration, "backward", graph=0)
    return Record(
        iterations=iteration,
        nodes=len(graph.nodes),
        sources=dict(session.user.sources),
        stacks=list(session.sites.stacks),
        graphs=[graph],
        backwards=[call],
        parameters=list(session.record.parameters),
    )
