"""Sees gradient clipping, learning-rate schedulers and DistributedDataParallel at work.

It wraps their private helpers and not the public functions, so that it works however those were imported, and no
warning of theirs gets another frame.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim import Optimizer, lr_scheduler

from gradscope.capture.collectors.replicas import Replicas
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.torchapi import gloo, internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.tracebacks import hide_own_frames
from gradscope.record.rates import Scheduler
from gradscope.record.updates import Clip

_NO_SCHEDULERS = "learning-rate schedulers have no source lines"
_NO_WRAPPERS = "DistributedDataParallel is not checked"


class TrainingTools:
    def __init__(
        self,
        context: Context,
        clock: Clock,
        sites: CallSites,
        values: Values,
        replicas: Replicas,
        id_of_optimizer: Callable[[Optimizer], int],
    ) -> None:
        self._context = context
        self._clock = clock
        self._sites = sites
        self._values = values
        self._replicas = replicas
        self._id_of_optimizer = id_of_optimizer
        self._clips: dict[int, Clip] = {}
        self._schedulers: dict[tuple[int, str], Scheduler] = {}

    def install(self, patches: Patches) -> None:
        before = self._noting_before
        patches.wrap(clip_grad, internals.CLIP_SCALING, before(self._note_clip), "empty clips are not seen")
        patches.wrap(internals.SchedulerUpdate, "__init__", before(self._note_scheduler_update), _NO_SCHEDULERS)
        plateau = lr_scheduler.ReduceLROnPlateau
        patches.wrap(plateau, internals.PLATEAU_REDUCTION, before(self._note_scheduler), _NO_SCHEDULERS)
        patches.wrap(DistributedDataParallel, internals.DDP_SETUP, before(self._note_wrapper), _NO_WRAPPERS)
        patches.wrap(DistributedDataParallel, internals.DDP_BEFORE_FORWARD, before(self._note_forward), _NO_WRAPPERS)
        patches.wrap(DistributedDataParallel, "no_sync", before(self._note_no_sync), _NO_WRAPPERS)

    def _noting_before(self, note: Callable[[CallSite, tuple[Any, ...]], None]) -> Callable[[Any], Any]:
        """A wrapper that first tells `note` the place and the positional arguments of each call."""
        context = self._context

        def note_call(args: tuple[Any, ...]) -> None:
            with suspended():
                note(self._sites.locate(sys._getframe(3)), args)

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def noted(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling() or not context.is_observing():
                    return original(*args, **kwargs)
                context.guarded(note_call, args)
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    hide_own_frames(error)
                    raise

            return noted

        return wrap

    def _note_clip(self, site: CallSite, args: tuple[Any, ...]) -> None:
        parameters, limit = args[:2]
        clip = self._clips.get(site.id)
        if clip is None:
            clip = self._clips[site.id] = Clip(site.id, self._clock.iteration, None)
            self._context.record.clips.append(clip)
        clip.calls += 1
        if not isinstance(limit, Tensor) and math.isfinite(float(limit)):
            clip.limit = float(limit) if clip.limit is None else min(clip.limit, float(limit))
        clip.empty = 0 if parameters else clip.empty + 1
        if parameters and all(not tensor.is_leaf or tensor.grad is None for tensor in parameters):
            clip.without_gradient += 1
        if clip.calls.bit_count() == 1:
            values = filter(None, map(self._values.get, parameters))
            clip.parameters.update(value.leaf.id for value in values if value.leaf)

    def _note_scheduler_update(self, site: CallSite, args: tuple[Any, ...]) -> None:
        self._note_scheduler(site, args[1:])

    def _note_scheduler(self, site: CallSite, args: tuple[Any, ...]) -> None:
        """A scheduler is about to set the rates. The first time, most do so as they are made."""
        optimizer = getattr(args[0], "optimizer", None)
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):  # a framework's wrapper
            optimizer = inner
        if not isinstance(optimizer, Optimizer):
            return
        key = self._id_of_optimizer(optimizer), type(args[0]).__name__
        scheduler = self._schedulers.get(key)
        if scheduler is None:
            scheduler = self._schedulers[key] = Scheduler(key[1], key[0], site.id)
            self._context.record.schedulers.append(scheduler)
        if site.id != scheduler.born or isinstance(args[0], lr_scheduler.ReduceLROnPlateau):
            scheduler.stepped = site.id
            scheduler.steps += 1
            scheduler.last_epoch = int(getattr(args[0], "last_epoch", 0))
            scheduler.optimizer_steps = self._context.record.optimizers[scheduler.optimizer].steps

    def _note_wrapper(self, site: CallSite, args: tuple[Any, ...]) -> None:
        self._replicas.note_wrapper(args[0], site)

    def _note_forward(self, _site: CallSite, args: tuple[Any, ...]) -> None:
        gloo.protect_wrapper(args[0])
        if torch.is_grad_enabled():
            self._replicas.note_forward(args[0], args[0].require_backward_grad_sync)

    def _note_no_sync(self, site: CallSite, args: tuple[Any, ...]) -> None:
        self._replicas.note_no_sync(args[0], site)
