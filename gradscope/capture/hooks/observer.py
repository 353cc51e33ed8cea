"""The function mode through which every call into torch passes. This is the hot path."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from sys import _getframe
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import BatchNorm2d, Parameter
from torch.overrides import TorchFunctionMode

from gradscope.capture.collectors.failures import Failures
from gradscope.capture.collectors.watching import NEVER, OperationCall, Watches
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.hooks.accessors import Accessors
from gradscope.capture.hooks.dataflow import Dataflow
from gradscope.capture.hooks.operations import Operation, classify
from gradscope.capture.loop import Loop
from gradscope.capture.stacks.admissions import Admissions
from gradscope.capture.stacks.relays import plain_relay, running_debugger
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.torchapi.arguments import PLAIN, tensors_in
from gradscope.capture.torchapi.guard import suspension
from gradscope.capture.torchapi.internals import grad_fn_of, is_jit_tracing, no_subclass_dispatch, version_of
from gradscope.process.tracebacks import hide_own_frames

MOST_FUNCTIONS = 10_000
_NO_KEYWORDS: dict[str, Any] = {}
_requires_grad = attrgetter("requires_grad")
_BATCH_NORM = BatchNorm2d.forward.__code__  # shared by every dimension
Before = tuple[list[Tensor], list[int], Stamp | None]
"""What a call will destroy: its targets, the versions of its arguments, and the old stamp of its target."""


class Observer(TorchFunctionMode):
    def __init__(
        self,
        context: Context,
        clock: Clock,
        sites: CallSites,
        admissions: Admissions,
        failures: Failures,
        loop: Loop,
        dataflow: Dataflow,
        accessors: Accessors,
        watches: Watches,
    ) -> None:
        self._context = context
        self._thread = context.thread
        self._clock = clock
        self._locate = sites.locate
        self._calls = sites.calls
        self._admissions = admissions
        self._admitted = admissions.sites
        self._failures = failures
        self._loop = loop
        self._dataflow = dataflow
        self._accessors = accessors
        self._watches = watches
        self._operations: dict[Any, Operation] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        caller: FrameType | None = None,
    ) -> Any:
        """The short path: a line repeats an operation that writes nothing. All else goes to `_observe`.

        It is one long function, since each further call or test shows in the step time of small operations.
        """
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        try:
            try:
                caller = caller or _getframe(1)
                site = self._admitted.get((func, caller.f_trace, caller.f_lasti))
            except (ValueError, TypeError):  # a thread with no Python frame, or a function with no hash
                return self._observe(self._learn(func), func, types, args, kwargs, caller)
            clock = self._clock
            if site is None or clock.may_be_at_boundary:
                operation = self._operations.get(func) or self._learn(func)
                if operation.inert:
                    return func(*args, **kwargs) if kwargs else func(*args)
                site = None
                is_new_frame = caller.f_trace is None and running_debugger() is None
                if is_new_frame and operation.ordinary and not clock.may_be_at_boundary:
                    try:
                        site = self._admitted.get((func, self._calls.enter(caller), caller.f_lasti))
                    except Exception as error:
                        self._context.note_internal_error(error)
                if site is None:
                    return self._observe(operation, func, types, args, kwargs, caller)

            operands = args
            has_news = site.takes_containers  # in an operand that this forward phase has not seen yet
            if kwargs:
                if kwargs.get("inplace") is True or kwargs.get("out") is not None:
                    return self._observe(self._learn(func), func, types, args, kwargs, caller)
                operands = (*args, *kwargs.values())
            seen_tensor_ids = clock.seen_tensor_ids
            for operand in operands:
                if id(operand) in seen_tensor_ids:
                    continue
                kind = type(operand)
                if kind in PLAIN or (kind is Parameter and id(operand) in clock.used_parameter_ids):
                    continue
                if kind is not tuple or not PLAIN.issuperset(map(type, operand)):
                    has_news = True

            clock.order += 1
            nodes = clock.nodes
            running = self._thread.running
            running.site = site
            try:
                result = site.relay(func, args, kwargs)
            except RuntimeError as error:
                name, tensors = self._learn(func).name, tensors_in(operands, [])
                self._context.guarded(self._failures.in_operation, error, name, site, tensors, False)
                raise
            finally:
                running.site = None  # no operation is seen inside another, but for those of a backward call

            if clock.nodes > nodes and type(result) is Tensor and not has_news and site.made < site.check_at:
                seen_tensor_ids.add(id(result))
                return result
            operation, has_graph = self._operations[func], clock.nodes > nodes
            if has_graph and type(result) is Tensor and not types:
                try:
                    self._dataflow.differentiable(operation, site, tensors_in(operands, []), result, None)
                except Exception as error:
                    self._context.note_internal_error(error)
                return result
            if not has_graph and operation.watch is not None and site in operation.watch.due_without_graph:
                call = OperationCall(operation.name, site, args, kwargs or {}, result, caller, func)
                operation.watch.tell(call, has_graph)
            self._follow(operation, site, types, args, tensors_in(operands, []), result, None, has_graph)
            return result
        except BaseException as error:
            hide_own_frames(error)
            raise

    def _observe(
        self,
        operation: Operation,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        caller: FrameType | None,
    ) -> Any:
        """Run any call. It admits a line to the short path, where that loses nothing."""
        kwargs = kwargs or _NO_KEYWORDS
        if operation.inert or not self._context.active or is_compiling() or suspension.depth or is_jit_tracing():
            return func(*args, **kwargs)
        if operation.special:
            return self._accessors.call(operation.name, func, args, kwargs, caller)
        if operation.writes and caller is not None and caller.f_code is _BATCH_NORM:
            return func(*args, **kwargs)  # its only visible write is to its counter, which no node saves

        clock, running, loop = self._clock, self._thread.running, self._loop
        before: Before | None = None
        try:
            site = self._locate(caller)
            tensors, writes = tensors_in(args, []), operation.writes
            if kwargs:
                tensors_in(kwargs.values(), tensors)
                writes = writes or _asks_to_write(kwargs)
            is_plain_write = writes and args and type(args[0]) is Tensor and "out" not in kwargs
            if is_plain_write and not _has_subclass(types) and loop.last_update_site is None:
                before = [args[0]], [], stamp_of(grad_fn_of(args[0]))
            elif writes or operation.may_write or loop.last_update_site is not None:
                with no_subclass_dispatch():
                    before = self._prepare(operation, site, tensors, args, kwargs)
        except Exception as error:
            self._context.note_internal_error(error)
            return func(*args, **kwargs)
        if loop.unannounced:
            loop.announce()
        was_at_boundary = clock.may_be_at_boundary
        clock.may_be_at_boundary = loop.last_update_site is not None or len(loop.unannounced) > 0

        clock.order += 1
        nodes, outer = clock.nodes, running.site
        running.site = site
        relay = site.relay if running_debugger() is None else plain_relay
        try:
            result = relay(func, args, kwargs)
        except RuntimeError as error:
            self._context.guarded(self._failures.in_operation, error, operation.name, site, tensors, writes)
            raise
        finally:
            running.site = outer

        watch, has_graph = operation.watch, clock.nodes != nodes
        if watch is not None and watch.is_due(site, has_graph):
            watch.tell(OperationCall(operation.name, site, args, kwargs, result, caller, func), has_graph)
        if operation.ordinary and not (writes or was_at_boundary) and caller is not None:
            self._context.guarded(self._admit, operation, func, site, (*args, *kwargs.values()), caller)
        self._follow(operation, site, types, args, tensors, result, before, has_graph)
        return result

    def _admit(
        self, operation: Operation, func: Callable[..., Any], site: CallSite, operands: Any, caller: FrameType
    ) -> None:
        """Admit a line to the short path, if no collector waits for it."""
        if site.checkpoint is not None or (operation.watch is not None and operation.watch.due.get(site) != NEVER):
            return
        if type(func).__hash__ is not None and func in self._operations:
            if tensors_in([operand for operand in operands if issubclass(type(operand), (list, tuple))], []):
                site.takes_containers = True
            self._admissions.admit(func, caller, site)

    def _learn(self, function: Callable[..., Any]) -> Operation:
        if type(function).__hash__ is None:
            return classify(function, self._watches)
        operation = self._operations.get(function) or classify(function, self._watches)
        if len(self._operations) < MOST_FUNCTIONS:
            self._operations[function] = operation
        return operation

    def _prepare(
        self, operation: Operation, site: CallSite, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Before | None:
        """Let the loop see an operation that may begin an iteration, and take what the call will destroy."""
        builds = is_grad_enabled() and any(map(_requires_grad, tensors))
        if builds and not (operation.cut or operation.escapes):
            self._loop.before_operation(site)
        if operation.writes or kwargs.get("inplace") is True:
            targets = tensors_in(args[:1], []) if args else tensors[:1]
        elif kwargs.get("out") is not None:
            targets = tensors_in([kwargs["out"]], [])
        elif operation.may_write:
            return [], [version_of(tensor) for tensor in tensors], None
        else:
            return None
        if builds and targets:
            return targets, [], stamp_of(grad_fn_of(targets[0]))
        return targets, [], None

    def _follow(
        self,
        operation: Operation,
        site: CallSite,
        types: Any,
        args: tuple[Any, ...],
        tensors: list[Tensor],
        result: Any,
        before: Before | None,
        has_graph: bool,
    ) -> None:
        """Tell `Dataflow` of a call that has returned."""
        try:
            if types and _has_subclass(types):
                with no_subclass_dispatch():
                    self._finish(operation, site, args, tensors, result, before, has_graph)
            elif before is not None or type(result) is not Tensor:
                self._finish(operation, site, args, tensors, result, before, has_graph)
            elif has_graph:
                self._dataflow.differentiable(operation, site, tensors, result, None)
            else:
                self._dataflow.constant(operation, site, tensors, [result], [], result, args)
        except Exception as error:
            self._context.note_internal_error(error)
            self._clock.may_be_at_boundary = True  # too many errors end the trace

    def _finish(
        self,
        operation: Operation,
        site: CallSite,
        args: tuple[Any, ...],
        tensors: list[Tensor],
        result: Any,
        before: Before | None,
        made_nodes: bool,
    ) -> None:
        targets, versions, replaced = before or ([], [], None)
        outputs = targets or tensors_in([result], [])
        if versions:
            targets = [tensor for tensor, old in zip(tensors, versions, strict=True) if version_of(tensor) != old]
        if targets:
            index = args[1] if operation.name == "__setitem__" else ...
            self._dataflow.wrote(operation.name, site, targets, made=replaced.order if replaced else 0, index=index)
        if made_nodes:
            if len(outputs) == 1 and outputs[0].requires_grad:
                self._dataflow.differentiable(operation, site, tensors, outputs[0], replaced)
                return
            tracked = next((output for output in outputs if output.requires_grad), None)
            if tracked is not None:
                self._dataflow.differentiable(operation, site, tensors, tracked, replaced)
                outputs = [output for output in outputs if not output.requires_grad]
                if not outputs:
                    return
        self._dataflow.constant(operation, site, tensors, outputs, targets, result, args)


def _asks_to_write(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("inplace") is True or kwargs.get("out") is not None


def _has_subclass(types: Any) -> bool:
    return bool(types) and (types[0] is not Tensor or types[-1] is not Tensor)
