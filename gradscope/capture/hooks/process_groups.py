"""Sees each process group, so that the observer cannot make its destruction deadlock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradscope.capture.core.context import Context
from gradscope.capture.torchapi import gloo, internals
from gradscope.capture.torchapi.patches import Patches


class ProcessGroups:
    def __init__(self, context: Context) -> None:
        self._context = context

    def install(self, patches: Patches) -> None:
        if torch.distributed.is_available():
            owner = torch.distributed.distributed_c10d
            patches.wrap(
                owner, internals.GROUP_REGISTRATION, self._registrar, "a gloo process group can hang as it ends"
            )
            gloo.protect_existing_groups()

    def _registrar(self, original: Callable[[str, Any], None]) -> Callable[[str, Any], None]:
        def register(name: str, group: Any) -> None:
            original(name, group)
            self._context.guarded(gloo.protect_group, group)

        return register
