"""The function mode through which every call into torch passes. This is the hot path."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import BatchNorm2d, Parameter
from torch.overrides import TorchFunctionMode

from gradscope.capture.collectors.failures import Failures
from gradscope.capture.collectors.watching import OperationCall, Watches
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.hooks.accessors import Accessors
from gradscope.capture.hooks.dataflow import Dataflow
from gradscope.capture.hooks.operations import Operation, classify
from gradscope.capture.loop import Loop
from gradscope.capture.stacks.calltree import Call
from gradscope.capture.stacks.relays import plain_relay, running_debugger
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.torchapi.arguments import PLAIN, tensors_in
from gradscope.capture.torchapi.guard import suspension
from gradscope.capture.torchapi.internals import grad_fn_of, is_jit_tracing, no_subclass_dispatch, version_of
from gradscope.process.tracebacks import hide_own_frames

MOST_FUNCTIONS = 10_000
_NO_KEYWORDS: dict[str, Any] = {}
_BATCH_NORM = BatchNorm2d.forward.__code__  # shared by every dimension
Before = tuple[list[Tensor], list[int], Stamp | None]
"""What a call will destroy: its targets, the versions of its arguments, and the old stamp of its target."""


class Observer(TorchFunctionMode):
    def __init__(
        self,
        context: Context,
        clock: Clock,
        sites: CallSites,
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
        self._failures = failures
        self._loop = loop
        self._dataflow = dataflow
        self._accessors = accessors
        self._watches = watches
        self._operations: dict[Any, Operation] = {}

    def __torch_function__(  # noqa: C901 - one more call for each operation would show in the step time
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        caller: FrameType | None = None,
    ) -> Any:
        """The short path: a line repeats an operation that writes nothing, on plain tensors. Else `_observe`."""
        if kwargs is None:
            kwargs = _NO_KEYWORDS
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        try:
            try:
                operation = self._operations[func]
            except (KeyError, TypeError):
                operation = self._learn(func)
            if operation.inert or not self._context.active:
                return func(*args, **kwargs)
            if caller is None:
                try:
                    caller = _getframe(1)
                except ValueError:  # a thread with no Python frame
                    return self._observe(operation, func, types, args, kwargs, None)
            loop = self._loop
            if not operation.ordinary or loop.last_update_site is not None or loop.unannounced:
                return self._observe(operation, func, types, args, kwargs, caller)

            call: Any = caller.f_trace  # as in `CallSites.locate`
            if type(call) is not Call or call.root is not self._calls.root:
                try:
                    call = self._calls.enter(caller)
                except Exception as error:
                    self._context.note_internal_error(error)
                    call = self._calls.root
            site = call.sites.get(caller.f_lasti)
            if site is None or site.operation is not operation:
                return self._observe(operation, func, types, args, kwargs, caller)
            operands = args
            if kwargs:
                if _asks_to_write(kwargs):
                    return self._observe(operation, func, types, args, kwargs, caller)
                operands = (*args, *kwargs.values())
            clock, running = self._clock, self._thread.running
            seen_tensor_ids = clock.seen_tensor_ids
            has_news = False  # in an operand that this forward phase has not seen yet
            for operand in operands:
                kind = type(operand)
                if kind is Tensor or kind is Parameter:
                    if id(operand) not in seen_tensor_ids:
                        has_news = True
                elif kind not in PLAIN and not (kind is tuple and PLAIN.issuperset(map(type, operand))):
                    if _has_subclass(types):
                        return self._observe(operation, func, types, args, kwargs, caller)
                    has_news = True

            clock.order += 1
            nodes, outer = clock.nodes, running.site
            running.site = site
            try:
                result = (site.relay if running_debugger() is None else plain_relay)(func, args, kwargs)
            except RuntimeError as error:
                tensors = tensors_in(operands, [])
                self._context.guarded(self._failures.in_operation, error, operation.name, site, tensors, False)
                raise
            finally:
                running.site = outer

            watch = operation.watch
            if watch is not None and watch.due.get(site, 0) <= clock.iteration:
                watch.tell(OperationCall(operation.name, site, args, kwargs, result, caller, func))
            try:
                if clock.nodes == nodes or type(result) is not Tensor:
                    self._finish(operation, site, args, tensors_in(operands, []), result, None, clock.nodes != nodes)
                elif has_news or site.made >= site.check_at:
                    self._dataflow.differentiable(operation, site, tensors_in(operands, []), result, None)
                else:
                    seen_tensor_ids.add(id(result))
            except Exception as error:
                self._context.note_internal_error(error)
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
        kwargs: dict[str, Any],
        caller: FrameType | None,
    ) -> Any:
        """Run any call. It admits a line to the short path, where that loses nothing."""
        if is_compiling() or suspension.depth or is_jit_tracing():
            return func(*args, **kwargs)
        if operation.special:
            return self._accessors.call(operation.name, func, args, kwargs, caller)
        if operation.writes and caller is not None and caller.f_code is _BATCH_NORM:
            return func(*args, **kwargs)  # its only visible write is to its counter, which no node saves

        clock, running, loop = self._clock, self._thread.running, self._loop
        before: Before | None = None
        try:
            site = self._locate(caller)
            subclassed = _has_subclass(types)
            tensors, writes = tensors_in(args, []), operation.writes
            if kwargs:
                tensors_in(kwargs.values(), tensors)
                writes = writes or _asks_to_write(kwargs)
            is_plain_write = writes and args and type(args[0]) is Tensor and "out" not in kwargs
            if is_plain_write and not subclassed and loop.last_update_site is None:
                before = [args[0]], [], stamp_of(grad_fn_of(args[0]))
            elif writes or operation.may_write or loop.last_update_site is not None:
                with no_subclass_dispatch():
                    before = self._prepare(operation, site, tensors, args, kwargs)
        except Exception as error:
            self._context.note_internal_error(error)
            return func(*args, **kwargs)
        if site.checkpoint is None:
            site.operation = operation
        if loop.unannounced:
            loop.announce()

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

        watch = operation.watch
        if watch is not None and watch.due.get(site, 0) <= clock.iteration:
            watch.tell(OperationCall(operation.name, site, args, kwargs, result, caller, func))
        try:
            if subclassed:
                with no_subclass_dispatch():
                    self._finish(operation, site, args, tensors, result, before, clock.nodes != nodes)
            elif before is None and clock.nodes != nodes and type(result) is Tensor:
                self._dataflow.differentiable(operation, site, tensors, result, None)
            else:
                self._finish(operation, site, args, tensors, result, before, clock.nodes != nodes)
        except Exception as error:
            self._context.note_internal_error(error)
        return result

    def _learn(self, function: Callable[..., Any]) -> Operation:
        operation = classify(function, self._watches)
        if len(self._operations) < MOST_FUNCTIONS and type(function).__hash__ is not None:
            self._operations[function] = operation
        return operation

    def _prepare(
        self, operation: Operation, site: CallSite, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Before | None:
        """Let the loop see an operation that may begin an iteration, and take what the call will destroy."""
        builds = is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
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
