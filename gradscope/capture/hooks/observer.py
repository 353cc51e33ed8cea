"""The function mode through which every call into torch passes. This is the hot path."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import BatchNorm2d, Parameter
from torch.overrides import TorchFunctionMode

from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.hooks.accessors import Accessors
from gradscope.capture.hooks.dataflow import Dataflow
from gradscope.capture.hooks.operations import Operation, classify, tensors_in
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import history_of, is_jit_tracing, version_of
from gradscope.process.tracebacks import hide_own_frames

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_FUNCTIONS = 10_000
_NO_KEYWORDS: dict[str, Any] = {}
_NUMBERS = (int, float)
_BATCH_NORM = BatchNorm2d.forward.__code__  # shared by every dimension
Before = tuple[list[Tensor], list[int], Stamp | None]


class Observer(TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._operations: dict[Any, Operation] = {}
        self._dataflow = Dataflow(session)
        self._accessors = Accessors(session)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        caller: FrameType | None = None,
    ) -> Any:
        if kwargs is None:
            kwargs = _NO_KEYWORDS
        if is_compiling():
            return func(*args, **kwargs)
        try:
            try:
                operation = self._operations[func]
            except (KeyError, TypeError):
                operation = self._learn(func)
            session, ordinary = self._session, operation.ordinary
            if (not ordinary and operation.inert) or not session.active or is_jit_tracing():
                return func(*args, **kwargs)
            if caller is None:
                try:  # noqa: SIM105 - `suppress` is slow
                    caller = _getframe(1)
                except ValueError:  # a thread with no Python frame
                    pass
            if not ordinary:
                if operation.special:
                    return self._accessors.call(operation, func, args, kwargs, caller)
                if operation.writes and caller is not None and caller.f_code is _BATCH_NORM:
                    return func(*args, **kwargs)  # its only visible write is to its counter, which no node saves

            clock, thread = session.clock, session.thread
            seen_tensor_ids, is_routine = (
                clock.seen_tensor_ids,
                ordinary and not kwargs and clock.last_update_site is None,
            )
            for argument in args if is_routine else ():
                kind = type(argument)
                if id(argument) not in seen_tensor_ids if kind is Tensor or kind is Parameter else kind not in _NUMBERS:
                    is_routine = False
                    break
            tensors: list[Tensor] | None = None
            before: Before | None = None
            writes = subclassed = False
            try:
                site = session.sites.locate(caller)
                if not is_routine:
                    subclassed = bool(types) and (types[0] is not Tensor or types[-1] is not Tensor)
                    tensors, writes = tensors_in(args, []), operation.writes
                    if kwargs:
                        tensors_in(kwargs.values(), tensors)
                        writes = writes or kwargs.get("inplace") is True or kwargs.get("out") is not None
                    if (
                        writes
                        and args
                        and type(args[0]) is Tensor
                        and not (subclassed or clock.last_update_site or "out" in kwargs)
                    ):
                        before = [args[0]], [], stamp_of(history_of(args[0]))  # the commonest writes, the short way
                    elif writes or operation.may_write or clock.last_update_site is not None:
                        with internals.no_subclass_dispatch():
                            before = self._prepare(operation, site, tensors, args, kwargs)
            except Exception as error:
                session.fault(error)
                return func(*args, **kwargs)
            if clock.unannounced:
                session.announce_iterations()

            clock.order += 1
            nodes, outer = session.nodes, thread.site
            thread.site = site
            try:
                result = site.relay(func, args, kwargs)
            except RuntimeError as error:
                operands = tensors or tensors_in(args, [])
                session.guarded(session.failures.in_operation, error, operation.name, site, operands, writes)
                raise
            finally:
                thread.site = outer

            is_simple = session.nodes != nodes and type(result) is Tensor
            if is_routine and is_simple and site.made < site.check_at and site.checkpoint is None:
                seen_tensor_ids.add(id(result))
                return result
            try:
                tensors = tensors or tensors_in(args, [])
                if is_simple and before is None and not subclassed:
                    self._dataflow.differentiable(operation, site, tensors, result, None)
                elif not subclassed:
                    self._finish(operation, site, tensors, result, before, session.nodes != nodes)
                else:
                    with internals.no_subclass_dispatch():
                        self._finish(operation, site, tensors, result, before, session.nodes != nodes)
            except Exception as error:
                session.fault(error)
            return result
        except BaseException as error:
            hide_own_frames(error)
            raise

    def _learn(self, function: Callable[..., Any]) -> Operation:
        operation = classify(function)
        if len(self._operations) < MOST_FUNCTIONS and type(function).__hash__ is not None:
            self._operations[function] = operation
        return operation

    def _prepare(
        self, operation: Operation, site: CallSite, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Before | None:
        """What the call will destroy: its targets, the versions of its arguments, and the target's old stamp."""
        session = self._session
        builds = is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if builds and session.clock.last_update_site is not None and not (operation.cut or operation.escapes):
            session.clock.end(session.clock.iterations_ended_at(site))
        if operation.writes or kwargs.get("inplace") is True:
            targets = tensors_in(args[:1], []) if args else tensors[:1]
        elif kwargs.get("out") is not None:
            targets = tensors_in([kwargs["out"]], [])
        elif operation.may_write:
            return [], [version_of(tensor) for tensor in tensors], None
        else:
            return None
        return targets, [], stamp_of(history_of(targets[0])) if builds and targets else None

    def _finish(
        self,
        operation: Operation,
        site: CallSite,
        tensors: list[Tensor],
        result: Any,
        before: Before | None,
        made_nodes: bool,
    ) -> None:
        targets, versions, replaced = before or ([], [], None)
        outputs = targets or tensors_in([result], [])
        if versions:
            targets = [one for one, old in zip(tensors, versions, strict=True) if version_of(one) != old]
        if targets:
            self._session.writes.by_operation(operation.name, site, targets, made=replaced.order if replaced else 0)
        if len(outputs) == 1 and made_nodes and outputs[0].requires_grad:
            self._dataflow.differentiable(operation, site, tensors, outputs[0], replaced)
            return
        tracked = next((output for output in outputs if output.requires_grad), None) if made_nodes else None
        if tracked is not None:
            self._dataflow.differentiable(operation, site, tensors, tracked, replaced)
            outputs = [output for output in outputs if not output.requires_grad]
            if not outputs:
                return
        self._dataflow.constant(operation, site, tensors, outputs, targets, result)
