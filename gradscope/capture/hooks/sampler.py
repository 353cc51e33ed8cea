"""`--sample`: switches capture off between windows of iterations, and keeps a cheap watch meanwhile.

A quiet iteration has no function mode, no stamps and no walk. Only its backward calls and steps are counted, and its
loss is tested. Capture is switched just after a step that has always been the last of its iteration, so that every
observed iteration is seen whole.
"""

from __future__ import annotations

import cmath
import functools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.hooks.mode_stack import ModeStack
from gradscope.capture.hooks.stamper import Stamper
from gradscope.capture.loop import Loop
from gradscope.capture.schedule import Schedule
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.guard import has_no_modes, suspended, suspension
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.tracebacks import hide_own_frames
from gradscope.record.facts import UnobservedNonfinite

LOSSES_PER_TRANSFER = 16  # on a device
_LOSS = "--sample notices fewer changes"


class Sampler:
    def __init__(
        self,
        context: Context,
        clock: Clock,
        sites: CallSites,
        loop: Loop,
        mode_stack: ModeStack,
        stamper: Stamper,
        schedule: Schedule,
        forget_gradients: Callable[[], None],
    ) -> None:
        self._context = context
        self._clock = clock
        self._sites = sites
        self._loop = loop
        self._mode_stack = mode_stack
        self._stamper = stamper
        self._schedule = schedule
        self._forget_gradients = forget_gradients
        self._nodes_made = internals.nodes_made_in_thread()  # at the latest call
        self._steps: dict[int, CallSite] = {}  # that are running, by their optimizers' ids
        self._zero_rates: dict[CallSite, list[bool]] = {}  # which groups had a learning rate of zero at each step
        self._latest_step: tuple[CallSite, int] | None = None  # with its iteration, until the next call
        self._is_last: dict[CallSite, bool] = {}  # whether a step has always ended its iteration
        self._latest_chance = 0  # to switch
        self._stride = 1  # the most iterations from one such chance to the next
        self._backward_depth = 0
        self._unread_losses = 0

    def install(self, patches: Patches) -> None:
        """Install these last, so that they wake capture before its own hooks look at a call."""
        for owner in (torch.autograd, torch.autograd.graph):
            patches.wrap(owner, internals.ENGINE_SEAM, self._seam, _LOSS)
        patches.wrap(Module, "train", self._switcher, _LOSS)
        patches.wrap(Parameter, "__new__", lambda original: staticmethod(self._waking(original)), _LOSS)
        patches.wrap(Optimizer, "add_param_group", self._waking, _LOSS)
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)

    @property
    def uncounted_nodes(self) -> int:
        """Those made in a quiet stretch since the latest call. No stamp has counted them."""
        return max(internals.nodes_made_in_thread() - self._nodes_made, 0) if self._context.quiet else 0

    def count_nodes(self) -> int:
        """Bring the clock up to date, and give the number of nodes made since the latest call."""
        before, self._nodes_made = self._nodes_made, internals.nodes_made_in_thread()
        made = self._nodes_made - before
        if made > 0 and self._context.quiet:
            self._clock.nodes += made
        return made

    def _is_script_call(self) -> bool:
        """Ask `is_compiling()` first, or Dynamo would trace this."""
        return self._context.active and not (suspension.depth or self._backward_depth or internals.tracing_context())

    def _seam(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self._is_script_call():
                return original(outputs, *args, **kwargs)
            self._context.guarded(self._note_backward, sys._getframe(1), outputs)
            if self._context.quiet:
                self._loop.announce()
            self._backward_depth += 1
            try:
                return original(outputs, *args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                self._backward_depth -= 1

        return run_backward

    def _note_backward(self, caller: Any, outputs: Any) -> None:
        site = self._sites.locate(caller)
        nodes = self._note_call(site)
        if not self._context.quiet:
            return
        self._loop.quiet_backward(site, has_new_nodes=nodes > 0, may_be_last=not self._steps)
        if internals.is_transformed():
            return
        if has_no_modes() and (loss := readback.single_loss_on_cpu(outputs)) is not None:
            self._note_loss(site, self._clock.iteration, [loss])
            return
        with suspended():
            self._test_loss(site, outputs)

    def _note_call(self, site: CallSite) -> int:
        if self._latest_step is not None:
            step, iteration = self._latest_step
            self._is_last[step] = self._is_last.get(step, True) and self._clock.iteration > iteration
            self._latest_step = None
        nodes = self.count_nodes()
        self._schedule.note_call(site, nodes, self._clock.iteration, self._context.quiet)
        return nodes

    def _test_loss(self, site: CallSite, outputs: Any) -> None:
        totals = readback.sums_on_device(outputs)
        readback.read_later(totals, partial(self._note_loss, site, self._clock.iteration))
        self._unread_losses += 1
        if self._unread_losses >= LOSSES_PER_TRANSFER:
            readback.deliver()

    def _note_loss(self, site: CallSite, iteration: int, totals: list[complex]) -> None:
        self._unread_losses = 0
        record = self._context.record
        fact = record.unobserved_nonfinite
        if all(map(cmath.isfinite, totals)):
            if fact is not None and fact.stack == site.id:
                fact.recovered = True
        elif fact is None or fact.recovered:
            count = 1 if fact is None else fact.count + 1
            record.unobserved_nonfinite = UnobservedNonfinite(site.id, iteration, count)
            if count.bit_count() == 1:
                self._schedule.note_change(iteration, self._context.quiet)

    def _before_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not is_compiling() and self._is_script_call():
            self._context.guarded(self._note_step, optimizer, sys._getframe(1))
            if self._context.quiet:
                self._loop.announce()

    def _note_step(self, optimizer: Optimizer, caller: Any) -> None:
        site = self._steps[id(optimizer)] = self._sites.locate(caller)
        self._note_call(site)
        if self._context.quiet:
            self._loop.before_step(id(optimizer), site)
        zero_rates = []
        for group in optimizer.param_groups:
            rate = group.get("lr")
            zero_rates.append(isinstance(rate, (int, float)) and rate == 0)
        if self._zero_rates.setdefault(site, zero_rates) != zero_rates:
            self._zero_rates[site] = zero_rates
            self._schedule.note_change(self._clock.iteration, self._context.quiet)

    def _after_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not is_compiling() and self._is_script_call():
            self._context.guarded(self._finish_step, id(optimizer))

    def _finish_step(self, optimizer: int) -> None:
        site = self._steps.pop(optimizer, None)
        context, loop = self._context, self._loop
        if site is None or self._steps:  # one optimizer may step another
            return
        iteration = self._clock.iteration
        if context.quiet:
            loop.after_step(optimizer, site)
        elif context.thread.observer_left_for is None and len(loop.training_threads) == 1:
            self._latest_step = site, iteration
        else:
            return
        if not self._is_last.get(site):
            return
        if self._latest_chance:
            self._stride = max(self._stride, iteration - self._latest_chance)
        self._latest_chance = iteration
        should_observe = self._schedule.should_observe(iteration + 1, self._stride)
        if context.quiet:
            loop.end_after_step()
            if should_observe:
                self._wake()
        elif not should_observe:
            loop.end_after_step()
            self._sleep(iteration)

    def _switcher(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def train(module: Module, mode: Any = True) -> Any:
            if not is_compiling() and self._context.quiet and internals.is_training(module) is not mode:
                self._context.guarded(self._note_switch, sys._getframe(1))
            try:
                return original(module, mode)
            except BaseException as error:
                hide_own_frames(error)
                raise

        return train

    def _note_switch(self, caller: Any) -> None:
        if caller.f_code.co_name != "train" or not str(caller.f_globals.get("__name__")).startswith("torch."):
            self._schedule.note_switch(self._sites.locate(caller), self._clock.iteration, is_quiet=True)
            self._wake_between_iterations()

    def _waking(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that makes a parameter or an optimizer, as when a new model is about to be trained."""

        @functools.wraps(original)
        def wake_first(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and self._is_script_call():
                self._schedule.note_change(self._clock.iteration, self._context.quiet)
                self._context.guarded(self._wake_between_iterations)
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        return wake_first

    def _wake_between_iterations(self) -> None:
        """Wake at once if that is due and nothing of the next iteration has run, and else after the next step."""
        if not (self._context.quiet and self._schedule.is_wake_due and self._loop.is_between_iterations):
            return
        if self._is_script_call() and internals.nodes_made_in_thread() == self._nodes_made:
            self._wake()

    def _sleep(self, last_iteration: int) -> None:
        self._schedule.close_window(last_iteration)
        self._latest_step = None
        self._forget_gradients()
        self._context.quiet = True
        self._mode_stack.leave("quiet")
        self._stamper.apply()

    def _wake(self) -> None:
        self._schedule.open_window(self._clock.iteration)
        self._context.quiet = False
        self._clock.used_parameter_ids.clear()
        self._mode_stack.come_back("quiet")
        self._stamper.apply()
