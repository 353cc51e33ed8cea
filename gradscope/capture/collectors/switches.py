"""Remembers, for each module, the latest call of `train()` or `eval()` that reached it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.nn import Module

from gradscope.capture.core.clock import Clock
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.torchapi import internals

ANNOUNCED_CALLS = 16  # of one line; after these, only each call whose number is a power of two


@dataclass(eq=False)
class Switch:
    """One call of `train()` or `eval()` by the script, and what has run under it."""

    site: CallSite
    root: weakref.ref[Module]
    to_train: bool
    was_training: bool
    order: int
    train_call: CallSite | None  # the latest train() on the same module
    is_heard: bool  # collectors hear of the passes that follow
    already_in_eval: set[int] = field(default_factory=set)  # the ids of parts of a model that was in train mode
    passes: list[Any] = field(default_factory=list)


class ByModule(dict[int, tuple["weakref.ref[Module]", Any]]):
    """Keeps a value for each module, without holding the module or running its `__hash__`."""

    def of(self, module: Module) -> Any:
        entry = self.get(id(module))
        return entry[1] if entry and entry[0]() is module else None

    def put(self, module: Module, value: Any) -> None:
        self[id(module)] = weakref.ref(module), value


class Switches:
    def __init__(self, clock: Clock, sites: CallSites) -> None:
        self._clock = clock
        self._sites = sites
        self._latest = ByModule()
        self._calls: Counter[CallSite] = Counter()
        self.listeners: list[Callable[[], None]] = []

    def begin(self, module: Module, to_train: bool, caller: FrameType) -> Switch:
        """The script, and not an enclosing module, is about to switch this module."""
        site = self._sites.locate(caller)
        self._calls[site] += 1
        is_heard = self._calls[site] <= ANNOUNCED_CALLS or self._calls[site].bit_count() == 1
        train_call = None
        if earlier := self.latest(module):
            train_call = earlier.site if earlier.to_train else earlier.train_call
        if is_heard:
            for listener in self.listeners:
                listener()
        was_training = internals.is_training(module)
        return Switch(site, weakref.ref(module), to_train, was_training, self._clock.tick(), train_call, is_heard)

    def reach(self, module: Module, switch: Switch) -> None:
        if switch.was_training and not internals.is_training(module):
            switch.already_in_eval.add(id(module))
        self._latest.put(module, switch)

    def latest(self, module: Module) -> Switch | None:
        switch: Switch | None = self._latest.of(module)
        return switch
