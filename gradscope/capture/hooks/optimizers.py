"""Watches optimizers being made and stepping."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from types import FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradscope.capture.leaves.registry import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.stacks.variables import names_of
from gradscope.capture.torchapi import internals
from gradscope.record import training

if TYPE_CHECKING:
    from gradscope.capture.session import Session

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_FUNCTIONS = (FunctionType, MethodType, functools.partial)


class Stepping(NamedTuple):
    """The parameters that have a gradient as a step begins. No tensor is held, since the step may raise."""

    leaves: list[Leaf]
    versions: dict[int, int]  # by the tensors' ids


@dataclass
class Tracked:
    id: int
    facts: training.Optimizer
    ref: weakref.ref[Optimizer]
    site: CallSite | None = None  # of the step that is running
    noted: bool = False
    members: list[Leaf] | None = None
    stepping: Stepping | None = None
    last_step: tuple[int, int] = (0, 0)  # its iteration, and the nodes made until then


class Optimizers:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_id: dict[int, Tracked] = {}
        self._by_birth: dict[CallSite, list[Tracked]] = {}

    def install(self) -> None:
        patches = self._session.patches
        patches.wrap(Optimizer, "add_param_group", self._group_adder, "optimizers have no source lines")
        patches.wrap(Optimizer, "zero_grad", self._clearer, "clearing gradients is slower")
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)

    def _group_adder(self, original: Callable[[Optimizer, Any], None]) -> Callable[[Optimizer, Any], None]:
        @functools.wraps(original)
        def add_param_group(optimizer: Optimizer, param_group: Any) -> None:
            original(optimizer, param_group)
            if not torch.compiler.is_compiling():
                self._session.guarded(self._enrol, optimizer)

        return add_param_group

    def _clearer(self, original: Callable[..., None]) -> Callable[..., None]:
        """Seen call by call, `zero_grad` would be most of a model's operations."""
        session = self._session

        @functools.wraps(original)
        def zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
            if torch.compiler.is_compiling() or not set_to_none or session.thread.away:
                return original(optimizer, set_to_none)
            session.presence.leave("zero_grad")
            try:
                original(optimizer, set_to_none)
            finally:
                session.presence.come_back("zero_grad")
            session.guarded(self._note_clearing, optimizer, sys._getframe(1))

        return zero_grad

    def _note_clearing(self, optimizer: Optimizer, caller: FrameType) -> None:
        session = self._session
        leaves = [value.leaf for value in map(session.values.get, _parameters(optimizer)) if value and value.leaf]
        session.gradients.note_dropped(leaves, session.sites.locate(caller))

    def _enrol(self, optimizer: Optimizer) -> None:
        with internals.unobserved():
            self._members(_parameters(optimizer), self._track(optimizer))

    def _track(self, optimizer: Optimizer) -> Tracked:
        tracked = self._by_id.get(id(optimizer))
        if tracked is None or tracked.ref() is not optimizer:
            session = self._session
            site = session.sites.locate(sys._getframe())
            siblings = self._by_birth.setdefault(site, [])
            tracked = next((old for old in siblings[:64] if old.ref() is None), None)
            if tracked is None:
                session.clock.order += 1
                facts = training.Optimizer("", type(optimizer).__name__, site.id, session.clock.order)
                tracked = Tracked(len(session.record.optimizers), facts, weakref.ref(optimizer))
                session.record.optimizers.append(facts)
                siblings.append(tracked)
            tracked.ref = weakref.ref(optimizer)
            self._by_id[id(optimizer)] = tracked
        return tracked

    def _members(self, tensors: list[Tensor], tracked: Tracked) -> list[Leaf]:
        members = list(map(self._session.leaves.of, tensors))
        if members != tracked.members:
            tracked.members = members
            for leaf in members:
                if tracked.id not in leaf.facts.optimizers:
                    leaf.facts.optimizers += (tracked.id,)
        self._session.leaves.name_new()
        return members

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if torch.compiler.is_compiling():
            return None
        session = self._session
        session.trainers.add(get_ident())
        closure = session.guarded(_closure_of, optimizer, args, kwargs)
        tracked = session.guarded(self._count_step, optimizer)
        session.announce_iterations()
        if tracked is None:
            return None
        tracked.noted = closure is None
        if tracked.noted:
            session.guarded(self._note_step, optimizer, tracked)
        session.thread.stepping = tracked.id
        if is_torch := str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim."):
            session.presence.leave("step")  # torch's own steps hold no surprise, and many operations
        # Another step may ask more of a callable object than to be called.
        if closure is not None and (is_torch or isinstance(closure, _FUNCTIONS)):
            return self._with_closure(args, kwargs, closure, tracked)
        return None

    def _with_closure(self, args: tuple[Any, ...], kwargs: dict[str, Any], closure: Any, tracked: Tracked) -> Arguments:
        session = self._session

        def observed_closure(*inner_args: Any, **inner_kwargs: Any) -> Any:
            was_away = session.presence.come_back("step")
            session.thread.stepping = None
            loss = closure(*inner_args, **inner_kwargs)
            session.thread.stepping = tracked.id
            session.guarded(self._note_reading, tracked)
            if was_away:
                session.presence.leave("step")
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed_closure}
        return (args[0], observed_closure, *args[2:]), kwargs

    def _note_reading(self, tracked: Tracked) -> None:
        """A step may call its closure many times, as LBFGS does."""
        if tracked.site is not None:
            filled = [leaf for leaf in list(self._session.gradients.pending) if tracked.id in leaf.facts.optimizers]
            self._session.histories.note_all(filled, "read", tracked.site)

    def _count_step(self, optimizer: Optimizer) -> Tracked:
        session, clock = self._session, self._session.clock
        tracked = self._track(optimizer)
        site = tracked.site = session.sites.locate(sys._getframe())
        again = tracked.last_step[0] == clock.iteration and tracked.facts.stepped is not None
        if again and not (clock.by_hand or clock.unannounced or clock.backward_depth):
            same_line = session.sites.stacks[tracked.facts.stepped or 0].span == site.stack.span
            if clock.has_closed(site) or (same_line and session.nodes > tracked.last_step[1]):
                clock.end()
        if not tracked.facts.name:
            names = names_of([optimizer], session.user.frames(sys._getframe()))[id(optimizer)]
            tracked.facts.name = names[0].text if names else tracked.facts.kind
        tracked.facts.stepped = site.id
        return tracked

    def _note_step(self, optimizer: Optimizer, tracked: Tracked) -> None:
        session, histories, site = self._session, self._session.histories, tracked.site
        assert site is not None
        tracked.facts.steps += 1
        parameters = _parameters(optimizer)
        leaves, versions = [], {}
        with internals.unobserved():
            members = self._members(parameters, tracked)
            for leaf, tensor in zip(members, parameters, strict=True):
                if leaf.fingerprint is None:
                    session.leaves.watch_movement(leaf, tensor)
                if not tensor.is_leaf or tensor.grad is None:
                    session.gradients.note_absence(leaf)
                    continue
                if not (leaf.history.filled or leaf.zeroed):
                    leaf.facts.gradients += 1  # filled where we do not see, as FSDP does
                    histories.note(leaf, "assign", session.sites.unknown)
                leaves.append(leaf)
                versions[id(tensor)] = internals.version_of(tensor)
            tracked.stepping = Stepping(leaves, versions)
        fresh = [leaf for leaf in leaves if leaf.history.filled]
        histories.note_all(fresh, "step", site, tracked.id)
        if fresh and (others := session.gradients.pending.difference(members)):
            histories.note_all([other for other in others if other.facts.optimizers], "other-step", site, tracked.id)
        session.gradients.pending.clear()
        tracked.facts.empty_steps += not fresh
        histories.note_in_timeline("step", site, tracked.id)

    def _after_step(self, optimizer: Optimizer, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._session.guarded(self._finish_step, optimizer)
            self._session.thread.stepping = None
            self._session.presence.come_back("step")

    def _finish_step(self, optimizer: Optimizer) -> None:
        session, tracked = self._session, self._track(optimizer)
        if (site := tracked.site) is None:
            return
        if not tracked.noted:
            self._note_step(optimizer, tracked)
        session.clock.order += 1
        stepping, tracked.stepping, tracked.site = tracked.stepping, None, None
        if stepping is not None and stepping.leaves:
            versions = stepping.versions
            tensors = [tensor for tensor in _parameters(optimizer) if id(tensor) in versions]
            earlier = [versions[id(tensor)] if tracked.noted else None for tensor in tensors]
            with internals.unobserved():
                session.writes.by_step(site, tracked.id, tensors, earlier)
            order = session.gradients.last_update = session.clock.order
            for leaf in stepping.leaves:
                leaf.updated = order
            session.finiteness.note_updates(stepping.leaves)
        tracked.last_step = session.clock.iteration, session.nodes
        if not session.clock.backward_depth:
            session.clock.may_close(site)
        if tracked.facts.steps <= 2:
            session.leaves.check_movement()


def _closure_of(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure) or isinstance(closure, torch.nn.Module):
        return None
    if "closure" in kwargs:
        return closure
    given = inspect.signature(type(optimizer).step).bind_partial(*args).arguments
    return closure if "closure" in given or any(type(one) is tuple for one in given.values()) else None


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]
