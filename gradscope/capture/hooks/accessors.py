"""The calls that compute nothing but change how autograd treats a tensor: `.grad`, `.data =`, `requires_grad`."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from gradscope.capture.hooks.operations import Operation
from gradscope.capture.leaves.values import bits
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.process.tracebacks import entries_of

if TYPE_CHECKING:
    from gradscope.capture.session import Session

Handler = Callable[[CallSite, Any, Any, Any], None]


class Accessors:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._handlers: dict[str, Handler] = {
            "grad": self._fetch_gradient,
            "grad=": self._set_gradient,
            "data=": self._set_data,
            "requires_grad=": self._set_requires_grad,
            "requires_grad_": self._set_requires_grad,
            "detach_": self._detached,
            "register_hook": self._hooked,
            "register_post_accumulate_grad_hook": self._hooked,
            "retain_grad": self._hooked,
        }

    def call(
        self,
        operation: Operation,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None,
    ) -> Any:
        session, name = self._session, operation.name
        if name in ("grad", "grad=") and caller is not None and _is_torch(caller):
            # The commonest calls of all: torch's own loops make several for each parameter, and keep no reference.
            if name == "grad":
                gradient = function(*args)
                if gradient is not None:
                    session.guarded(session.gradients.note_fetch, args[0], gradient, None)
                return gradient
            if args[-1] is None:
                session.guarded(self._drop_gradient, args[0], caller)
                return function(*args)
        site = session.guarded(session.sites.locate, caller) or session.sites.unknown
        session.clock.order += 1
        with internals.no_subclass_dispatch():
            before = session.guarded(self._before, name, site, args)
        try:
            result = site.relay(function, args, kwargs)
        except Exception as error:
            if name in ("backward", "autograd.grad"):
                session.guarded(session.failures.before_engine, error, entries_of(error), site)
            elif isinstance(error, RuntimeError):
                session.guarded(session.failures.in_operation, error, name, site, args[:1], False)
            raise
        if handler := self._handlers.get(name):
            with internals.no_subclass_dispatch():
                session.guarded(handler, site, args[0], result if name == "grad" else [*args, None][1], before)
        return result

    def _drop_gradient(self, tensor: Tensor, caller: FrameType) -> None:
        self._session.gradients.note_assignment(tensor, None, self._session.sites.locate(caller), False)

    def _before(self, name: str, site: CallSite, args: tuple[Any, ...]) -> Any:
        session = self._session
        if name == internals.GRAD_MODE_SWITCH and args and bool(args[0]) != is_grad_enabled():
            session.thread.switch = None if args[0] else site
            session.thread.region = 0
        elif name == "grad=":
            return args[0].is_leaf and args[0].grad is args[-1]
        elif name == "data=":
            return internals.storage_of(args[0])
        elif name.startswith("requires_grad"):
            return args[0].requires_grad
        elif name == "detach_" and args[0].requires_grad:
            return session.cuts.cut("detach", name, site, [args[0]])
        return None

    def _fetch_gradient(self, site: CallSite, tensor: Tensor, gradient: Tensor | None, _before: None) -> None:
        if gradient is not None:
            self._session.gradients.note_fetch(tensor, gradient, site)
        elif site.direct:
            self._session.failures.note_missing_gradient(site, tensor)

    def _set_gradient(self, site: CallSite, tensor: Tensor, gradient: Tensor | None, unchanged: bool) -> None:
        if tensor.is_leaf:
            self._session.gradients.note_assignment(tensor, gradient, site, unchanged)

    def _set_data(self, site: CallSite, tensor: Tensor, data: Tensor, old_storage: int) -> None:
        session = self._session
        if internals.storage_of(tensor) == old_storage:
            return
        value, source = session.values.of(tensor), session.values.get(data)
        if source and source.gradient_of:
            session.gradients.note_use(source, site, data, [data])
        if data.requires_grad and internals.history_of(data) is not None:
            value.cuts |= session.cuts.cut("set-data", ".data =", site, [data])
        elif source and tensor.requires_grad:
            value.cuts |= source.cuts & session.cuts.computed
        if value.gradient_of:
            session.gradients.note_write(value, site, "copy_", tensor)
        session.writes.by_operation(".data =", site, [tensor], unversioned=True)

    def _set_requires_grad(self, site: CallSite, tensor: Tensor, _wanted: object, had: bool) -> None:
        session = self._session
        if tensor.requires_grad == had:
            return
        value = session.values.of(tensor)
        if had:
            value.cuts = session.cuts.cut("frozen", "requires_grad", site, [tensor])
            session.leaves.name_new()
        elif isinstance(tensor, Parameter) or value.leaf:
            for mark in bits(value.cuts) if value.leaf else ():
                session.record.cuts[mark].sources.discard(session.leaves.of(tensor).id)
            value.cuts = 0
        else:
            value.site, value.order, value.weight_of = site, session.clock.order, None
        if value.leaf:
            value.leaf.facts.trainable = not had

    def _detached(self, _site: CallSite, tensor: Tensor, _argument: None, mark: int | None) -> None:
        if mark:
            self._session.values.of(tensor).cuts = mark

    def _hooked(self, _site: CallSite, tensor: Tensor, _hook: object, _before: None) -> None:
        if tensor.is_leaf:
            self._session.leaves.of(tensor).facts.exposed = True
        else:
            self._session.record.watched = True


def _is_torch(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.optim", "torch.nn"))
