"""The seam through which every `.backward()` and `autograd.grad` reaches torch's engine."""

from __future__ import annotations

import functools
import re
import sys
import warnings
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradscope.capture.collectors.overwrites import HiddenWrites
from gradscope.capture.core.stamps import Stamp
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.registry import Leaf
from gradscope.capture.leaves.values import bits
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.process.tracebacks import hide_own_frames
from gradscope.record.facts import CallSummary, Reuse
from gradscope.record.graph import Backward

if TYPE_CHECKING:
    from gradscope.capture.session import Session

REUSE_VISITS = 3
MOST_SUMMARIES_WITH_GRAPHS = 64
_ANOMALY_WARNING = ("ignore", re.compile("(Error detected in |\\s*Previous calculation was induced)"), Warning, None, 0)
_ARGUMENTS = ("grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad")


class Engine:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._summaries: dict[int, CallSummary] = {}
        self._marks_seen: dict[int, int] = {}
        self._reused: set[int] = set()
        self._hidden_writes = HiddenWrites(session)
        self._running: dict[int, BackwardCall] = {}  # the calls that the script made, by thread

    def install(self) -> None:
        for owner in (torch.autograd, torch.autograd.graph):
            self._session.patches.wrap(owner, internals.ENGINE_SEAM, self._seam, "backward calls are not seen")

    def _seam(self, original: Callable[..., Any]) -> Callable[..., Any]:
        session = self._session

        @functools.wraps(original)
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or internals.is_compiling() or not session.active:
                return original(outputs, *args, **kwargs)
            arguments = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
            site = session.guarded(session.sites.locate, sys._getframe()) or session.sites.unknown
            session.trainers.add(thread := get_ident())
            if (
                (earlier := self._summaries.get(site.id))
                and session.clock.has_closed(site)
                and session.gradients.last_update > earlier.order
            ):
                session.clock.end()
            session.announce_iterations()
            with internals.unobserved():
                current = session.guarded(self._begin, site, outputs, arguments)
            if current is not None and not current.nested:
                self._running[thread] = current
            try:
                result = self._run(current, original, (outputs, *args), kwargs)
            except BaseException as error:
                if current is not None and isinstance(error, Exception):
                    with internals.unobserved():
                        session.guarded(session.failures.in_backward, error, current, arguments.get("grad_tensors"))
                hide_own_frames(error)
                raise
            finally:
                Stamp.shown.clear()
                if current is not None:
                    if not current.nested:
                        self._running.pop(thread, None)
                    session.finiteness.unhook(current)
            if current is not None:
                with internals.unobserved():
                    session.guarded(self._finish, current, result)
            return result

        return run_backward

    def _run(self, current: BackwardCall | None, engine: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        session, thread, anomaly = self._session, self._session.thread, self._session.anomaly
        # Nodes made under anomaly mode point back at the node that made them, which can close a cycle.
        paused = current is not None and current.call.create_graph
        observed = current is not None and not current.compiled
        outer_site, thread.site = thread.site, None
        session.clock.backward_depth += 1
        Stamp.shown.clear()
        # Not through `warnings.filterwarnings`, which would make warnings that were shown once appear again.
        filters: Any = warnings.filters if not anomaly.wanted else []
        filters.insert(0, _ANOMALY_WARNING)
        if paused:
            anomaly.paused += 1
            anomaly.apply()
            made = internals.nodes_made_in_thread()
        restore_modes = session.presence.enter_backward(observed)
        try:
            return engine(*args, **kwargs)
        finally:
            if restore_modes:
                restore_modes()
            if paused:
                anomaly.paused -= 1
                anomaly.apply()
                session.nodes += (internals.nodes_made_in_thread() - made) * (not anomaly.wanted)
            if _ANOMALY_WARNING in filters:
                filters.remove(_ANOMALY_WARNING)
            session.clock.backward_depth -= 1
            thread.site = outer_site

    def _begin(self, site: CallSite, outputs: Any, arguments: dict[str, Any]) -> BackwardCall:
        session = self._session
        session.clock.order += 1
        call = Backward(
            site.id,
            session.clock.iteration,
            "backward" if arguments.get("accumulate_grad") else "grad",
            retain_graph=bool(arguments.get("keep_graph")),
            create_graph=bool(arguments.get("create_graph")),
        )
        current = BackwardCall(session, site, call, outputs, tuple(arguments.get("inputs") or ()))
        session.leaves.name_new()
        if not current.nested:
            first = site.id not in self._summaries and len(self._summaries) < MOST_SUMMARIES_WITH_GRAPHS
            form = hash((current.form, current.revisited, current.cuts))
            session.archive.note(call, form, session.input_sizes, len(current.nodes), current.graph, first)
            session.input_sizes = 0
            if current.revisited and site.id not in self._reused:
                self._note_reuse(current)
            self._hidden_writes.check(current)
        if call.kind == "backward":
            busy = self._being_filled(current)
            for leaf, tensor in current.receivers:
                if (leaf.history.filled or leaf.zeroed) and leaf not in busy and tensor.grad is None:
                    session.gradients.note_absence(leaf)
        self._summarise(current)
        session.finiteness.before_backward(current, self._summaries[site.id].count)
        return current

    def _around(self) -> BackwardCall | None:
        """The call in which a nested one runs. A device's nodes run in a thread of torch's own."""
        running = dict(self._running)
        return running.get(get_ident()) or (running.popitem()[1] if len(running) == 1 else None)

    def _being_filled(self, current: BackwardCall) -> set[Leaf]:
        """The engine writes `.grad` without the GIL, so reading one that another thread's call fills can crash."""
        around = self._around() if current.nested else None
        others = [other for other in list(self._running.values()) if other is not around]
        return {leaf for other in others for leaf, _ in other.receivers}

    def _note_reuse(self, current: BackwardCall) -> None:
        worn = [stamp.order for stamp in current.stamps if stamp.visits >= REUSE_VISITS]
        updates = {leaf.id: leaf.updated for leaf, _ in current.reached} if worn else {}
        if updates and min(worn) < max(updates.values()):
            self._reused.add(current.site.id)
            self._session.record.reuses.append(Reuse(current.kept(), updates))

    def _summarise(self, current: BackwardCall) -> None:
        session, site = self._session, current.site
        summary = self._summaries.get(site.id)
        if summary is None:
            summary = self._summaries[site.id] = CallSummary(current.call)
            session.record.calls.append(summary)
        summary.count += 1
        summary.order = session.clock.order
        seen = self._marks_seen.get(site.id, 0)
        if current.cuts & ~seen:
            summary.cuts.update(bits(current.cuts))
            self._marks_seen[site.id] = seen | current.cuts
            if summary.count > 1 and len(summary.later) < 4 and not current.nested:
                summary.later.append(current.kept())
        for leaf, tensor in current.reached:
            leaf.facts.reached += 1
            if leaf.fingerprint is None:
                session.leaves.watch_movement(leaf, tensor)
        summary.parameters.update([leaf.id for leaf, _ in current.receivers])
        for leaf, _ in current.receivers if current.call.kind == "grad" else ():
            leaf.facts.differentiated = True
        if current.compiled:
            session.limit(
                "compiled-region",
                "inside torch.compile regions single operations are not seen, only the region as a whole",
            )

    def _finish(self, current: BackwardCall, result: Any) -> None:
        session, call, site = self._session, current.call, current.site
        current.note_ran()
        if current.nested:
            # A reentrant checkpoint: its leaves belong to the call that the user made.
            if call.kind == "backward" and (outer := self._around()):
                outer.receivers += current.receivers
                self._summaries[outer.site.id].parameters.update(leaf.id for leaf, _ in current.receivers)
            return
        session.clock.order += 1
        mark = 0 if call.create_graph else self._mark_gradients(current)
        gradients: list[tuple[Leaf | None, Tensor]] = []
        if call.kind == "backward":
            session.gradients.mark = mark
            filled, busy = {}, self._being_filled(current)
            for leaf, tensor in current.receivers:
                if leaf in busy:
                    continue
                if (gradient := tensor.grad) is not None:
                    filled[leaf] = gradient
                else:  # DDP and FSDP may already have taken the gradient away
                    leaf.facts.exposed |= session.is_distributed()
            session.gradients.after_backward(filled, site)
            gradients += filled.items()
            session.histories.note_in_timeline("backward", site)
        else:
            for target, gradient in zip(current.inputs, result or (), strict=False):
                if isinstance(gradient, Tensor):
                    value = session.values.of(gradient)
                    value.site, value.cuts = site, mark
                    owner = session.values.get(target) if isinstance(target, Tensor) else None
                    gradients.append((owner.leaf if owner else None, gradient))
        session.finiteness.after_backward(current, gradients)
        if call.create_graph:
            session.anomaly.late_site = site
        session.clock.next_phase()
        if "optimizer" not in site.stack.within and (call.kind == "backward" or not call.retain_graph):
            session.clock.may_close(site)

    def _mark_gradients(self, current: BackwardCall) -> int:
        index = self._session.cuts.occur("gradient", current.call.kind, current.site)
        if index < 0:
            return 0
        mark = self._session.record.cuts[index]
        mark.from_history = True
        if mark.count <= 2:
            mark.sources.update(leaf.id for leaf, _ in current.reached)
        return 1 << index
