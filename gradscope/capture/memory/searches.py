"""Searches the user's variables at the times when the peak may be near, which is known only afterwards."""

from __future__ import annotations

import sys

from torch import Tensor

from gradscope.capture.memory.moments import Activity, Moments
from gradscope.capture.memory.peak import Search
from gradscope.capture.memory.storages import Storage, Storages
from gradscope.capture.stacks.sites import CallSites
from gradscope.capture.stacks.usercode import UserCode
from gradscope.capture.stacks.variables import Variables
from gradscope.record.memory import Variable

GROWTH_BETWEEN_SEARCHES = 1.1
NEAR_THE_HIGHEST = 0.7
MOST_NAMES = 4


class Searches:
    def __init__(
        self, user: UserCode, variables: Variables, sites: CallSites, moments: Moments, storages: Storages
    ) -> None:
        self._user = user
        self._variables = variables
        self._sites = sites
        self._moments = moments
        self._storages = storages
        self._start = 0
        self._highest = 0
        self._due_at = 0.0
        self.all: list[Search] = []

    def begin_stretch(self) -> None:
        """A forward pass, a backward call or a step begins, for which earlier searches do not speak."""
        self._start, self._due_at = self._moments.now, 0.0

    def is_due(self) -> bool:
        return self._storages.live_bytes > self._due_at

    def search(self) -> None:
        """Call this under `suspended()`."""
        self._moments.resume(self._moments.activity)
        frames = self._user.frames(sys._getframe())
        spans = self._sites.stacks[self._sites.of_positions([(frame, frame.f_lasti) for frame in frames])].frames
        activity = Activity(self._moments.activity.phase)
        found: dict[Storage, list[Variable]] = {}
        for name, value in self._variables.reachable(frames):
            if issubclass(type(value), Tensor) and (storage := self._storages.of(value, activity)):
                names = found.setdefault(storage, [])
                if len(names) < MOST_NAMES:
                    names.append(Variable(name.text, spans[name.frame]))
        self.all.append(Search(self._moments.now, self._start, found))
        live = self._storages.live_bytes
        self._highest = max(self._highest, live)
        self._due_at = max(GROWTH_BETWEEN_SEARCHES * live, NEAR_THE_HIGHEST * self._highest)
