"""The seam through which every `.backward()` and `autograd.grad` reaches torch's engine."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from operator import itemgetter
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from gradscope.capture.collectors.protocol import Collectors
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp, Stamps
from gradscope.capture.graphs.backward import BackwardCall, GraphWalker
from gradscope.capture.hooks.mode_stack import ModeStack
from gradscope.capture.hooks.stamper import Stamper
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.leaves.values import Values
from gradscope.capture.loop import Loop
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.tensors.gradients import Gradients
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.tracebacks import hide_own_frames
from gradscope.record.graph import Backward
from gradscope.record.places import StackId

_ARGUMENTS = ("grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad")
_leaf_of = itemgetter(0)


class Engine:
    def __init__(
        self,
        context: Context,
        clock: Clock,
        sites: CallSites,
        stamps: Stamps,
        values: Values,
        naming: Naming,
        walker: GraphWalker,
        cuts: Cuts,
        gradients: Gradients,
        collectors: Collectors,
        loop: Loop,
        mode_stack: ModeStack,
        stamper: Stamper,
    ) -> None:
        self._context = context
        self._clock = clock
        self._sites = sites
        self._stamps = stamps
        self._values = values
        self._naming = naming
        self._walker = walker
        self._cuts = cuts
        self._gradients = gradients
        self._collectors = collectors
        self._loop = loop
        self._mode_stack = mode_stack
        self._stamper = stamper
        self._running: dict[int, BackwardCall] = {}  # the calls that the script made, by thread
        self._previous: dict[StackId, tuple[int, list[Leaf] | None]] = {}  # each line's call: number and leaves

    def install(self, patches: Patches) -> None:
        for owner in (torch.autograd, torch.autograd.graph):
            patches.wrap(owner, internals.ENGINE_SEAM, self._seam, "backward calls are not seen", "backward-calls")

    def _seam(self, original: Callable[..., Any]) -> Callable[..., Any]:
        context = self._context

        @functools.wraps(original)
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not context.is_observing() or internals.is_compiling():
                return original(outputs, *args, **kwargs)
            site = context.guarded(self._sites.locate_backward, sys._getframe(1)) or self._sites.unknown
            if "graphing" in site.stack.within:  # its gradients are uninitialised memory
                return original(outputs, *args, **kwargs)
            self._loop.before_backward(site, self._gradients.last_update)
            self._loop.announce()
            with suspended():
                call = context.guarded(self._begin, site, outputs, dict(zip(_ARGUMENTS, args, strict=False), **kwargs))
            try:
                if call is None:
                    context.gaps.note("backward-calls")
                    return self._run(None, original, (outputs, *args), kwargs)
                return self._run_observed(call, original, (outputs, *args), kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                while call and call.cleanups:
                    call.cleanups.pop()()

        return run_backward

    def _run_observed(self, call: BackwardCall, engine: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not call.nested:
            self._running[get_ident()] = call
        try:
            result = self._run(call, engine, args, kwargs)
        except Exception as error:
            with suspended():
                self._context.guarded(call.adopt_nested_receivers)
                self._context.guarded(self._collectors.backward_failed, call, error)
            self._loop.after_backward(call.site, may_be_last=True)
            raise
        finally:
            Stamp.shown.clear()
            if not call.nested:
                self._running.pop(get_ident(), None)
        with suspended():
            self._context.guarded(self._finish, call, result)
        self._loop.announce_backward()
        return result

    def _run(self, call: BackwardCall | None, engine: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        running = self._context.thread.running
        outer_site, running.site = running.site, None
        self._clock.backward_depth += 1
        Stamp.shown.clear()
        # Compiled autograd would trace the observer, and may refuse anomaly mode.
        is_compiled = call.is_under_compiled_autograd if call else internals.is_compiled_autograd_on()
        observed = call is not None and not (call.compiled or is_compiled)
        restore_modes = self._mode_stack.enter_backward(observed)
        try:
            without_stamps = is_compiled or (call is not None and call.facts.create_graph)
            return self._stamper.run_engine(without_stamps, engine, args, kwargs)
        finally:
            if restore_modes:
                restore_modes()
            self._clock.backward_depth -= 1
            running.site = outer_site

    def _begin(self, site: CallSite, outputs: Any, arguments: dict[str, Any]) -> BackwardCall:
        self._clock.tick()
        facts = Backward(
            site.id,
            self._clock.iteration,
            "backward" if arguments.get("accumulate_grad") else "grad",
            retain_graph=bool(arguments.get("keep_graph")),
            create_graph=bool(arguments.get("create_graph")),
        )
        call = self._walker.walk(site, facts, outputs, tuple(arguments.get("inputs") or ()))
        call.seeds = arguments.get("grad_tensors")
        self._naming.name_new_leaves()
        if facts.kind == "backward":
            busy = self._being_filled(call)
            for leaf, tensor in call.receivers:
                if (leaf.history.filled or leaf.zeroed) and leaf not in busy and tensor.grad is None:
                    self._gradients.note_absence(leaf)
        self._compare_with_previous(call)
        self._collectors.before_backward(call, call.is_routine)
        self._clock.is_after_step = False
        return call

    def _compare_with_previous(self, call: BackwardCall) -> None:
        number, previous_leaves = self._previous.get(call.site.id, (0, None))
        call.number, leaves = number + 1, list(map(_leaf_of, call.reached))
        is_plain = not (call.nested or call.inputs or call.revisited)
        self._previous[call.site.id] = call.number, leaves if is_plain else None
        call.is_routine = is_plain and leaves == previous_leaves and call.number.bit_count() > 1

    def _finish(self, call: BackwardCall, result: Any) -> None:
        facts, site = call.facts, call.site
        call.note_ran()
        if call.nested:
            # A reentrant checkpoint: its leaves belong to the call that the user made.
            if facts.kind == "backward" and (outer := self._enclosing_call()):
                outer.nested_receivers += [(leaf, self._values.ensure(tensor)) for leaf, tensor in call.receivers]
            return
        self._clock.last_backward = self._clock.tick()
        if facts.create_graph:
            self._stamps.late_site, cut_bit = site, 0
        else:
            cut_bit = self._cuts.gradient(facts.kind, site, call.reached)
        if facts.kind == "backward":
            self._note_filled(call, cut_bit)
        else:
            self._note_returned(call, result or (), cut_bit)
        self._collectors.after_backward(call, call.is_routine)
        is_final = facts.kind == "backward" or not facts.retain_graph
        self._loop.after_backward(site, may_be_last=is_final and "optimizer" not in site.stack.within)

    def _note_filled(self, call: BackwardCall, cut_bit: int) -> None:
        filled, busy = {}, self._being_filled(call)
        gone = call.adopt_nested_receivers()
        for leaf, tensor in call.receivers:
            if leaf in busy:
                continue
            if (gradient := tensor.grad) is not None:
                filled[leaf] = gradient
            else:  # DDP and FSDP may already have taken the gradient away
                leaf.facts.exposed |= self._context.is_distributed()
        self._gradients.after_backward(dict.fromkeys([*filled, *gone]), call.site, cut_bit)
        call.gradients += filled.items()

    def _note_returned(self, call: BackwardCall, gradients: Any, cut_bit: int) -> None:
        for target, gradient in zip(call.inputs, gradients, strict=False):
            if isinstance(gradient, Tensor):
                value = self._values.ensure(gradient)
                value.site, value.cut_bits = call.site, cut_bit
                owner = self._values.get(target)
                call.gradients.append((owner.leaf if owner else None, gradient))

    def _enclosing_call(self) -> BackwardCall | None:
        """The call in which a nested one runs. A device's nodes run in a thread of torch's own."""
        running = dict(self._running)
        if len(running) == 1:
            return running.popitem()[1]
        return running.get(get_ident())

    def _being_filled(self, call: BackwardCall) -> set[Leaf]:
        """The leaves that other threads' calls fill. The engine writes `.grad` without the GIL, so a read can crash."""
        if not self._running:
            return set()
        enclosing = self._enclosing_call() if call.nested else None
        others = [other for other in list(self._running.values()) if other is not enclosing]
        return {leaf for other in others for leaf, _ in (*other.receivers, *other.nested_receivers)}
