"""The calls that may take the observer's short path."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

from gradscope.capture.stacks.calltree import Call, CallTree
from gradscope.capture.stacks.relays import running_debugger
from gradscope.capture.stacks.sites import CallSite

MOST_ADMISSIONS = 100_000  # beyond this, most are of modules that are gone


class Admissions:
    def __init__(self, calls: CallTree) -> None:
        self._calls = calls
        # By torch's function and the caller's `f_trace` and `f_lasti`, so that one lookup answers all.
        self.sites: dict[tuple[Callable[..., Any], object, int], CallSite] = {}

    def admit(self, function: Callable[..., Any], caller: FrameType, site: CallSite) -> None:
        if running_debugger() is not None:  # the short path does not ask
            self.sites.clear()
            return
        if len(self.sites) >= MOST_ADMISSIONS:
            self.sites.clear()
        call = caller.f_trace if type(caller.f_trace) is Call else self._calls.enter(caller)
        self.sites[function, call, caller.f_lasti] = site

    def revoke(self, sites: set[CallSite]) -> None:
        for key, site in list(self.sites.items()):
            if site in sites:
                self.sites.pop(key, None)
