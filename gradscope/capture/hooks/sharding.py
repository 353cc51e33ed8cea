"""Tells which sharded parameter each of FSDP2's gathered parameters stands for."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from gradscope.capture.core.context import Context
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.imports import when_imported


class Sharding:
    def __init__(self, context: Context, leaves: Leaves) -> None:
        self._context = context
        self._leaves = leaves

    def install(self, patches: Patches) -> None:
        def attach() -> None:
            owner = getattr(sys.modules[internals.FSDP2_MODULE], "FSDPParam", None)
            patches.wrap(owner, "to_unsharded", self._gatherer, "gradients are not read under FSDP2")

        patches.on_undo(when_imported(internals.FSDP2_MODULE, attach))

    def _gatherer(self, original: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(original)
        def to_unsharded(parameter: Any) -> None:
            original(parameter)
            if not torch.compiler.is_compiling() and self._context.is_observing():
                self._context.guarded(self._note_gathered, parameter)

        return to_unsharded

    def _note_gathered(self, parameter: Any) -> None:
        with suspended():
            self._leaves.note_gathered(parameter.unsharded_param, parameter.sharded_param)
