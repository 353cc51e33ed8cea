"""What the experiments need beyond single operations: custom Functions, batches, and compiled code run eagerly."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import Function
from torch.utils.data import dataloader

from gradscope.capture.core.context import Context
from gradscope.capture.experiments.scheduler import ExperimentScheduler
from gradscope.capture.stacks.sites import CallSites
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.imports import when_imported
from gradscope.process.tracebacks import hide_own_frames


class ExperimentHooks:
    def __init__(self, context: Context, sites: CallSites, scheduler: ExperimentScheduler) -> None:
        self._context = context
        self._sites = sites
        self._scheduler = scheduler

    def install(self, patches: Patches) -> None:
        patches.wrap(Function, "apply", self._applier, "custom Functions are not tested")
        iterator = getattr(dataloader, internals.LOADER_ITERATOR, None)
        patches.wrap(iterator, "__next__", self._batch_giver, "the batches of a DataLoader are not recognized")
        stance = ExitStack()
        patches.on_undo(stance.close)

        def run_eagerly() -> None:
            stance.enter_context(torch.compiler.set_stance("force_eager"))

        patches.on_undo(when_imported(internals.COMPILER_MODULE, lambda: self._context.guarded(run_eagerly)))

    def _applier(self, bound: Any) -> Any:
        # A class method: in Python up to torch 2.13, and in C++ since.
        original, context, scheduler = vars(Function)["apply"], self._context, self._scheduler

        @functools.wraps(bound)
        def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = original.__get__(None, kind)
            try:
                if not context.is_observing() or kind.__module__.startswith("torch."):
                    return run(*args, **kwargs)
                site = self._sites.locate(sys._getframe(1))
                with suspended():
                    kept = context.guarded(scheduler.functions.keep, kind, run, site, args, kwargs)
                result = run(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise
            with suspended():
                if kept is not None:
                    context.guarded(scheduler.functions.await_backward, kept, result)
                context.guarded(scheduler.after_function, run, kind.__name__, site, args, result)
            return result

        return classmethod(apply)

    def _batch_giver(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def note(iterator: Any, batch: Any) -> None:
            self._scheduler.batch_sizes.note_batch(batch, *internals.batching_of(iterator))

        @functools.wraps(original)
        def __next__(iterator: Any) -> Any:
            batch = original(iterator)
            with suspended():
                self._context.guarded(note, iterator, batch)
            return batch

        return __next__
