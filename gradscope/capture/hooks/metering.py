"""Connects the memory meter to torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling

from gradscope.capture.core.context import Context
from gradscope.capture.hooks.observer import Observer
from gradscope.capture.memory.meter import Meter
from gradscope.capture.torchapi import guard, internals
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.tracebacks import hide_own_frames

_BACKWARD_CALLS = ("backward", "autograd.grad")


class MeteredObserver(Observer):
    """An observer that also tells the meter of every operation."""

    def __init__(self, meter: Meter, *parts: Any) -> None:
        super().__init__(*parts)
        self._meter = meter

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        caller: FrameType | None = None,
    ) -> Any:
        if is_compiling():
            return func(*args, **(kwargs or {}))
        context, meter = self._context, self._meter
        caller = caller or sys._getframe().f_back
        activity = None
        if caller is not None and context.is_observing() and not internals.is_compiling():
            activity = context.guarded(self._begin, func, caller)
        try:
            result = super().__torch_function__(func, types, args, kwargs, caller)
        except BaseException as error:
            if activity is not None:
                context.guarded(meter.operation_failed, error)
            hide_own_frames(error)
            raise
        if activity is not None:
            with internals.no_function_modes():
                operands = tensors_in((kwargs or {}).values(), tensors_in(args, []))
                context.guarded(meter.after_operation, activity, operands, result)
        return result

    def _begin(self, function: Callable[..., Any], caller: FrameType) -> Any:
        operation = self._learn(function)
        if operation.inert or operation.name in _BACKWARD_CALLS or internals.is_jit_tracing():
            return None
        return self._meter.before_operation(operation.name, caller)


class Metering:
    def __init__(self, context: Context, meter: Meter) -> None:
        self._context = context
        self._meter = meter

    def install(self, patches: Patches) -> None:
        self._meter.start()
        patches.on_undo(self._meter.stop)
        guard.suspension_listeners.append(self._on_suspension)
        patches.on_undo(guard.suspension_listeners.clear)
        for name in internals.PROFILER_STARTS:
            patches.wrap(torch.autograd.profiler, name, self._yielding, "a script cannot use the profiler")

    def _on_suspension(self, begins: bool) -> None:
        self._context.guarded(self._meter.own_work, begins)

    def _yielding(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Only one profiler can run, and the script's own comes first."""

        @functools.wraps(original)
        def start_profiler(*args: Any, **kwargs: Any) -> Any:
            self._context.guarded(self._meter.stop)
            return original(*args, **kwargs)

        return start_profiler
