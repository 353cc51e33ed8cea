"""Watches optimizers being made, clearing gradients and stepping."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradscope.capture.collectors.protocol import Collectors, OptimizerStep
from gradscope.capture.collectors.rates import rates_of
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.hooks.mode_stack import ModeStack
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Leaf, Value
from gradscope.capture.leaves.values import Values
from gradscope.capture.loop import Loop
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.tensors.gradients import Gradients
from gradscope.capture.tensors.writes import Writes
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.patches import Patches
from gradscope.record import training

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
SEARCHED_SIBLINGS = 64
_FUNCTIONS = (FunctionType, MethodType, functools.partial)


@dataclass
class _Tracked:
    """An optimizer, and the step that it is running. No tensor is held, since the step may raise."""

    id: int
    facts: training.Optimizer
    ref: weakref.ref[Optimizer]
    members: list[Leaf] = field(default_factory=list)
    values: list[Value | None] = field(default_factory=list)  # of the members' tensors
    site: CallSite | None = None
    has_closure: bool = False
    # It has the previous step's weights, gradients and rates, and its number is no power of two.
    is_routine: bool = False
    rates: dict[int, float] = field(default_factory=dict)
    with_gradient: list[Leaf] = field(default_factory=list)
    versions: dict[int, int] = field(default_factory=dict)  # of those leaves before the step, by their tensors' ids


class Optimizers:
    def __init__(
        self,
        context: Context,
        clock: Clock,
        sites: CallSites,
        values: Values,
        leaves: Leaves,
        naming: Naming,
        writes: Writes,
        gradients: Gradients,
        collectors: Collectors,
        loop: Loop,
        mode_stack: ModeStack,
    ) -> None:
        self._context = context
        self._clock = clock
        self._sites = sites
        self._values = values
        self._leaves = leaves
        self._naming = naming
        self._writes = writes
        self._gradients = gradients
        self._collectors = collectors
        self._loop = loop
        self._mode_stack = mode_stack
        self._by_id: dict[int, _Tracked] = {}
        self._by_origin: dict[CallSite, list[_Tracked]] = {}

    def install(self, patches: Patches) -> None:
        patches.wrap(Optimizer, "add_param_group", self._group_adder, "optimizers have no source lines")
        patches.wrap(Optimizer, "zero_grad", self._clearer, "clearing gradients is slower")
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)

    def id_of(self, optimizer: Optimizer) -> int:
        return self._track(optimizer).id

    def _group_adder(self, original: Callable[[Optimizer, Any], None]) -> Callable[[Optimizer, Any], None]:
        @functools.wraps(original)
        def add_param_group(optimizer: Optimizer, param_group: Any) -> None:
            original(optimizer, param_group)
            if not torch.compiler.is_compiling() and self._context.is_observing():
                self._context.guarded(self._note_group, optimizer)

        return add_param_group

    def _clearer(self, original: Callable[..., None]) -> Callable[..., None]:
        """Wrap `zero_grad`, which seen call by call would be most of a model's operations."""
        context = self._context

        @functools.wraps(original)
        def zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
            if torch.compiler.is_compiling() or not set_to_none:
                return original(optimizer, set_to_none)
            if context.thread.observer_left_for or not context.is_observing():
                return original(optimizer, set_to_none)
            self._mode_stack.leave("zero_grad")
            try:
                original(optimizer, set_to_none)
            finally:
                self._mode_stack.come_back("zero_grad")
            context.guarded(self._note_clearing, optimizer, sys._getframe(1))

        return zero_grad

    def _note_clearing(self, optimizer: Optimizer, caller: FrameType) -> None:
        self._gradients.note_set_to_none(_parameters(optimizer), self._sites.locate(caller))

    def _note_group(self, optimizer: Optimizer) -> None:
        with suspended():
            self._update_members(self._track(optimizer), _parameters(optimizer))

    def _track(self, optimizer: Optimizer) -> _Tracked:
        """Find an optimizer's entry. Short-lived optimizers that one line makes again and again share one."""
        tracked = self._by_id.get(id(optimizer))
        if tracked is not None and tracked.ref() is optimizer:
            return tracked
        site = self._sites.locate(sys._getframe())
        siblings = self._by_origin.setdefault(site, [])
        tracked = next((sibling for sibling in siblings[:SEARCHED_SIBLINGS] if sibling.ref() is None), None)
        if tracked is None:
            optimizers = self._context.record.optimizers
            facts = training.Optimizer("", type(optimizer).__name__, site.id, self._clock.tick())
            tracked = _Tracked(len(optimizers), facts, weakref.ref(optimizer))
            optimizers.append(facts)
            siblings.append(tracked)
        tracked.ref = weakref.ref(optimizer)
        self._by_id[id(optimizer)] = tracked
        return tracked

    def _update_members(self, tracked: _Tracked, parameters: list[Tensor]) -> None:
        members = list(map(self._leaves.held_as, parameters))
        tracked.values = self._values.by_ids(parameters)
        if members != tracked.members:
            tracked.members = members
            for leaf in members:
                if tracked.id not in leaf.facts.optimizers:
                    leaf.facts.optimizers += (tracked.id,)
        self._naming.name_new_leaves()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        context = self._context
        if torch.compiler.is_compiling() or not context.is_observing():
            return None
        closure = None
        if kwargs or len(args) > 1:
            closure = context.guarded(_closure_of, optimizer, args, kwargs)
        tracked = context.guarded(self._begin_step, optimizer, sys._getframe(1))
        self._loop.announce()
        if tracked is None:
            return None
        tracked.has_closure = closure is not None
        with suspended():
            context.guarded(self._note_beginning, optimizer, tracked)
        context.thread.stepping = tracked.id
        is_torch = str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim.")
        if is_torch:
            self._mode_stack.leave("step")  # torch's own steps hold no surprise, and many operations
        # Another step may ask more of a callable object than to be called.
        if closure is None or not (is_torch or isinstance(closure, _FUNCTIONS)):
            return None
        if "closure" in kwargs:
            return args, {**kwargs, "closure": self._observed(closure, tracked)}
        return (args[0], self._observed(closure, tracked), *args[2:]), kwargs

    def _observed(self, closure: Callable[..., Any], tracked: _Tracked) -> Callable[..., Any]:
        context = self._context

        def observed_closure(*args: Any, **kwargs: Any) -> Any:
            had_left = self._mode_stack.come_back("step")
            context.thread.stepping = None
            loss = closure(*args, **kwargs)
            context.thread.stepping = tracked.id
            with suspended():
                context.guarded(self._note_closure_returned, tracked)
            if had_left:
                self._mode_stack.leave("step")
            return loss

        return observed_closure

    def _note_closure_returned(self, tracked: _Tracked) -> None:
        site, optimizer = tracked.site, tracked.ref()
        if site is None or optimizer is None:  # the closure has outlived its step
            return
        self._gradients.note_closure_returned(tracked.id, site)
        self._collectors.closure_returned(_step_of(tracked, optimizer, site))

    def _begin_step(self, optimizer: Optimizer, caller: FrameType) -> _Tracked:
        tracked = self._track(optimizer)
        site = tracked.site = self._sites.locate(caller)
        self._loop.before_step(tracked.id, site)
        if not tracked.facts.name:
            tracked.facts.name = self._naming.of_object(optimizer) or tracked.facts.kind
        tracked.facts.stepped = site.id
        return tracked

    def _note_beginning(self, optimizer: Optimizer, tracked: _Tracked) -> None:
        assert tracked.site is not None
        parameters, rates = _parameters(optimizer), rates_of(optimizer)
        number = tracked.facts.steps + 1
        tracked.is_routine = number.bit_count() > 1 and self._values.by_ids(parameters) == tracked.values
        if not tracked.is_routine:
            self._update_members(tracked, parameters)
        if rates != tracked.rates:
            tracked.rates, tracked.is_routine = rates, False
        step = OptimizerStep(tracked.id, tracked.facts, optimizer, tracked.site, tracked.members, parameters, [], rates)
        self._collectors.step_begins(step, tracked.is_routine)
        self._clock.is_in_step = True
        if not tracked.has_closure:
            self._note_gradients(tracked, step)

    def _note_gradients(self, tracked: _Tracked, step: OptimizerStep) -> None:
        """Note which gradients a step applies."""
        step.facts.steps += 1
        with_gradient, tensors = [], []
        for leaf, tensor in zip(step.members, step.parameters, strict=True):
            leaf.facts.last_stepped = self._clock.order
            if tensor.is_leaf and tensor.grad is not None:
                with_gradient.append(leaf)
                tensors.append(tensor)
            else:
                self._gradients.note_absence(leaf)
        if with_gradient != tracked.with_gradient:
            tracked.with_gradient, tracked.is_routine = with_gradient, False
        tracked.versions = dict(zip(map(id, tensors), internals.versions_of(tensors), strict=True))
        if not self._gradients.note_step(tracked.id, step.site, step.members, with_gradient):
            step.facts.empty_steps += 1
        step.with_gradient = with_gradient
        self._collectors.before_step(step, tracked.is_routine)

    def _after_step(self, optimizer: Optimizer, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._context.is_observing():
            with suspended():
                self._context.guarded(self._finish_step, optimizer)
            self._context.thread.stepping = None
            self._mode_stack.come_back("step")

    def _finish_step(self, optimizer: Optimizer) -> None:
        tracked = self._track(optimizer)
        site = tracked.site
        if site is None:
            return
        if tracked.has_closure:
            self._update_members(tracked, _parameters(optimizer))  # it may have added a group
        step = _step_of(tracked, optimizer, site)
        if tracked.has_closure:
            self._note_gradients(tracked, step)
        tracked.site = None
        self._clock.tick()
        self._clock.is_in_step, self._clock.is_after_step = False, True
        if step.with_gradient:
            self._log_writes(tracked, site, step.parameters)
            self._gradients.note_stepped(step.with_gradient)
        self._loop.after_step(tracked.id, site)
        self._collectors.after_step(step, tracked.is_routine)

    def _log_writes(self, tracked: _Tracked, site: CallSite, parameters: list[Tensor]) -> None:
        written = list(compress(parameters, map(tracked.versions.__contains__, map(id, parameters))))
        earlier: list[int | None] = [None] * len(written)
        if not tracked.has_closure:
            earlier = list(map(tracked.versions.get, map(id, written)))
        self._writes.by_step(site, tracked.id, written, earlier)


def _step_of(tracked: _Tracked, optimizer: Optimizer, site: CallSite) -> OptimizerStep:
    members, parameters = tracked.members, _parameters(optimizer)
    return OptimizerStep(
        tracked.id, tracked.facts, optimizer, site, members, parameters, tracked.with_gradient, tracked.rates
    )


def _closure_of(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure) or isinstance(closure, torch.nn.Module):
        return None
    if "closure" in kwargs:
        return closure
    given = inspect.signature(type(optimizer).step).bind_partial(*args).arguments
    is_in_varargs = any(type(argument) is tuple for argument in given.values())
    return closure if "closure" in given or is_in_varargs else None


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters.extend(group["params"])
    return parameters
