"""The calls that compute nothing but change how autograd treats a tensor: `.grad`, `.data =`, `requires_grad`."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from gradscope.capture.collectors.failures import Failures
from gradscope.capture.collectors.movement import Movement
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.hooks.dataflow import Dataflow
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Leaf, Value
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.relays import plain_relay, running_debugger
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.tensors.gradients import Gradients
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.process.tracebacks import entries_of


class _Access(NamedTuple):
    """A call that has returned."""

    site: CallSite
    args: tuple[Any, ...]
    result: Any
    before: Any  # what `Accessors._before` took


class Accessors:
    def __init__(
        self,
        context: Context,
        clock: Clock,
        sites: CallSites,
        values: Values,
        leaves: Leaves,
        naming: Naming,
        cuts: Cuts,
        gradients: Gradients,
        movement: Movement,
        failures: Failures,
        dataflow: Dataflow,
    ) -> None:
        self._context = context
        self._clock = clock
        self._sites = sites
        self._values = values
        self._leaves = leaves
        self._naming = naming
        self._cuts = cuts
        self._gradients = gradients
        self._movement = movement
        self._failures = failures
        self._dataflow = dataflow
        self._handlers: dict[str, Callable[[Tensor, _Access], None]] = {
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
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None,
    ) -> Any:
        guarded = self._context.guarded
        module = "" if caller is None else str(caller.f_globals.get("__name__"))
        if name in ("grad", "grad=", "data=") and module.startswith(internals.FSDP_PACKAGE):
            return function(*args)  # it only moves values between the shards and the gathered parameters
        if name in ("grad", "grad=") and module.startswith(("torch.optim", "torch.nn")):
            # The commonest calls of all: torch's own loops make several for each parameter, and keep no reference.
            if name == "grad":
                gradient = function(*args)
                if gradient is not None:
                    guarded(self._gradients.note_fetch, args[0], gradient, None)
                return gradient
            if args[-1] is None:
                guarded(self._set_to_none, args[0], caller)
                return function(*args)
        site = guarded(self._sites.locate, caller) or self._sites.unknown
        self._clock.tick()
        before, calls_engine = None, name in ("backward", "autograd.grad")
        if not calls_engine:
            with internals.no_subclass_dispatch():
                before = guarded(self._before, name, site, args)
        relay = site.relay if running_debugger() is None else plain_relay
        try:
            result = relay(function, args, kwargs)
        except Exception as error:
            if calls_engine:
                guarded(self._failures.before_engine, error, entries_of(error), site)
            elif isinstance(error, RuntimeError):
                guarded(self._failures.in_operation, error, name, site, args[:1], False)
            raise
        if handler := self._handlers.get(name):
            with internals.no_subclass_dispatch():
                guarded(handler, args[0], _Access(site, args, result, before))
        return result

    def _set_to_none(self, tensor: Tensor, caller: FrameType | None) -> None:
        self._gradients.note_set_to_none([tensor], self._sites.locate(caller))

    def _before(self, name: str, site: CallSite, args: tuple[Any, ...]) -> Any:
        """Take what the call is about to change."""
        if name == internals.GRAD_MODE_SWITCH and args and bool(args[0]) != is_grad_enabled():
            thread = self._context.thread
            thread.grad_mode_switch = None if args[0] else site
            thread.cuts_under_switch = 0
        elif name == "grad=":
            return args[0].is_leaf and args[0].grad is args[-1]
        elif name == "data=":
            return internals.storage_of(args[0]), internals.storage_size(args[0])
        elif name.startswith("requires_grad"):
            return args[0].requires_grad
        elif name == "detach_" and args[0].requires_grad:
            return self._cuts.cut("detach", name, site, [args[0]])
        return None

    def _fetch_gradient(self, tensor: Tensor, access: _Access) -> None:
        if access.result is not None:
            self._gradients.note_fetch(tensor, access.result, access.site)
        elif access.site.direct:
            self._failures.note_missing_gradient(access.site, tensor)

    def _set_gradient(self, tensor: Tensor, access: _Access) -> None:
        if not tensor.is_leaf:
            return
        gradient = access.args[-1]
        if gradient is None:
            self._gradients.note_set_to_none([tensor], access.site)
            return
        self._gradients.note_assignment(tensor, gradient, access.site, unchanged=access.before)
        self._naming.name_new_leaves()
        with suspended():
            self._movement.watch([(self._leaves.of(tensor), tensor)])

    def _set_data(self, tensor: Tensor, access: _Access) -> None:
        storage, size = access.before
        if internals.storage_of(tensor) == storage:
            return
        site, data = access.site, access.args[-1]
        value, source = self._values.ensure(tensor), self._values.get(data)
        if source and source.gradient_of:
            self._gradients.note_use(source, site, data, [data])
        if data.requires_grad and internals.grad_fn_of(data) is not None:
            value.cut_bits |= self._cuts.cut("set-data", ".data =", site, [data])
        elif source and tensor.requires_grad:
            value.cut_bits |= source.cut_bits & self._cuts.computed
        if value.gradient_of:
            self._gradients.note_write(value, site, "copy_", tensor, ())
        # Offloading moves a weight's values, or puts an empty placeholder in their place for a while.
        is_offloading = not (size and internals.storage_size(tensor)) or _is_current_copy(source, value.leaf)
        if not is_offloading:
            self._dataflow.wrote(".data =", site, [tensor], unversioned=True)

    def _set_requires_grad(self, tensor: Tensor, access: _Access) -> None:
        if tensor.requires_grad == access.before:
            return
        value = self._values.ensure(tensor)
        if not tensor.requires_grad:
            value.cut_bits = self._cuts.cut("frozen", "requires_grad", access.site, [tensor])
            self._naming.name_new_leaves()
        elif value.leaf or isinstance(tensor, Parameter):
            if value.leaf:
                self._cuts.note_unfrozen(value.cut_bits, value.leaf)
                value.leaf.facts.unfrozen = access.site.id
            value.cut_bits = 0
        else:
            value.site, value.order, value.weight_of = access.site, self._clock.order, None
        if value.leaf:
            value.leaf.facts.trainable = tensor.requires_grad

    def _detached(self, tensor: Tensor, access: _Access) -> None:
        if access.before:
            self._values.ensure(tensor).cut_bits = access.before

    def _hooked(self, tensor: Tensor, _access: _Access) -> None:
        if tensor.is_leaf:
            self._leaves.of(tensor).facts.exposed = True
        else:
            self._context.record.watched = True


def _is_current_copy(source: Value | None, leaf: Leaf | None) -> bool:
    return source is not None and leaf is not None and source.copy_of is leaf and source.order > leaf.updated
