"""Sees the user's own code that backward runs: custom Functions, and saved-tensor hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from gradscope.capture.collectors.functions import Functions
from gradscope.capture.core.context import Context
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.patches import Patches


class UserBackwardHooks:
    def __init__(self, context: Context, functions: Functions) -> None:
        self._context = context
        self._functions = functions

    def install(self, patches: Patches) -> None:
        patches.wrap(BackwardCFunction, "apply", self._applier, "custom Functions are only partly seen")
        if not internals.SAVED_DATA_IS_VISIBLE:
            owner, name = internals.autograd_bindings, internals.SAVED_HOOKS_PUSH
            if not patches.wrap(owner, name, self._hook_pusher, "saved tensors are not read"):
                self._context.saved_hooks_used = True

    def _applier(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def apply(node: Any, *args: Any) -> Any:
            if torch.compiler.is_compiling() or not self._context.is_observing():
                return original(node, *args)
            self._functions.note_entry()
            result = original(node, *args)
            self._context.guarded(self._functions.note_result, node, result)
            return result

        return apply

    def _hook_pusher(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Note the first saved-tensor hook. Older torch does not tell which tensors have one, so none is then read."""

        def push_hooks(*args: Any) -> Any:
            self._context.saved_hooks_used = True
            return original(*args)

        return push_hooks
