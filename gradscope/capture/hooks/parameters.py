"""Sees parameters being made and swapped."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.sites import CallSites
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.patches import Patches


class ParameterHooks:
    def __init__(self, context: Context, clock: Clock, sites: CallSites, values: Values, cuts: Cuts) -> None:
        self._context = context
        self._clock = clock
        self._sites = sites
        self._values = values
        self._cuts = cuts

    def install(self, patches: Patches) -> None:
        patches.wrap(Parameter, "__new__", self._constructor, "parameters have no source lines")
        patches.wrap(torch.utils, "swap_tensors", self._swapper, "tensors cannot be swapped")

    def _constructor(self, original: Callable[..., Tensor]) -> object:
        context = self._context

        def __new__(cls: type, *args: Any, **kwargs: Any) -> Tensor:
            parameter = original(cls, *args, **kwargs)
            if not torch.compiler.is_compiling() and context.is_observing():
                data = args[0] if args else kwargs.get("data")
                context.guarded(self._note_creation, parameter, data, sys._getframe(1))
            return parameter

        return staticmethod(__new__)

    def _note_creation(self, parameter: Tensor, data: object, caller: FrameType) -> None:
        if internals.is_compiling():
            return
        site = self._sites.locate(caller)
        value = self._values.ensure(parameter)
        value.site, value.order = site, self._clock.tick()
        if isinstance(data, Tensor) and site.direct:
            with suspended():
                if data.requires_grad:
                    value.cut_bits = self._cuts.cut("parameter", "nn.Parameter", site, [data])
                elif source := self._values.get(data):
                    value.cut_bits = source.cut_bits

    def _swapper(self, original: Callable[[Tensor, Tensor], Any]) -> Callable[[Tensor, Tensor], Any]:
        """Wrap `torch.utils.swap_tensors`, which refuses tensors that have weak references."""

        def swap_tensors(t1: Tensor, t2: Tensor) -> Any:
            with self._values.without_references_to(t1, t2):
                return original(t1, t2)

        return swap_tensors
