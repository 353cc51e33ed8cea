"""Sees modules being switched between train mode and eval mode."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module

from gradscope.capture.collectors.switches import Switch, Switches
from gradscope.capture.core.context import Context
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.tracebacks import hide_own_frames


class _Running(threading.local):
    switch: Switch | None = None  # `train()` calls itself on each child


class ModuleModeHooks:
    def __init__(self, context: Context, switches: Switches) -> None:
        self._context = context
        self._switches = switches

    def install(self, patches: Patches) -> None:
        patches.wrap(Module, "train", self._switcher, "train mode and eval mode are not followed")

    def _switcher(self, original: Callable[[Module, Any], Any]) -> Callable[[Module, Any], Any]:
        context, switches, running = self._context, self._switches, _Running()

        @functools.wraps(original)
        def train(self: Module, mode: Any = True) -> Any:
            if is_compiling() or not context.is_observing():
                return original(self, mode)
            outer = running.switch
            running.switch = outer or context.guarded(switches.begin, self, mode is True, sys._getframe(1))
            try:
                if running.switch is not None:
                    switches.reach(self, running.switch)
                return original(self, mode)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                running.switch = outer

        return train
