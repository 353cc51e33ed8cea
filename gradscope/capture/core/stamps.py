"""The stamp: what anomaly mode keeps on each node in place of a formatted stack."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.fx.traceback
from msgspec import Struct

from gradscope.capture.core.clock import ForwardPhase
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import STAMP_KEY, AutogradNode
from gradscope.process.tracebacks import is_own

if TYPE_CHECKING:
    from gradscope.capture.session import Session

_set_anomaly = torch.set_anomaly_enabled


class Stamp(Struct, gc=False, eq=False):
    """Dies with its node. To torch, and to scripts that look, it is a list of strings.

    The garbage collector does not track it, or a large graph would set off full collections.
    """

    shown: ClassVar[list[Stamp]] = []  # torch iterates over the stamp of a node that fails

    site: CallSite
    token: object
    order: int
    phase: ForwardPhase
    visits: int = 0
    cuts: int = 0
    freed: tuple[CallSite, int] | None = None
    lines: Sequence[str] = ()

    def __iter__(self) -> Iterator[str]:
        Stamp.shown.append(self)
        return iter(self.lines)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: Any) -> Any:
        return self.lines[index]

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> list[str]:
        return list(self.lines)


def stamp_of(node: AutogradNode | None) -> Stamp | None:
    stamp = None if node is None else node.metadata.get(STAMP_KEY)
    return stamp if type(stamp) is Stamp else None


class Anomaly:
    """Keeps anomaly mode on, while the script sees and gets the setting that it asked for."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.wanted = torch.is_anomaly_enabled()
        self.wanted_nan_check = torch.is_anomaly_check_nan_enabled()
        self.paused = 0
        self.late_site = session.sites.unknown  # of the latest backward call that made nodes while paused

    def install(self) -> None:
        wrap = self._session.patches.wrap
        if not wrap(torch.fx.traceback, "format_stack", self._stamper, "nodes have no source lines"):
            return
        loss = "a script can switch the stamps off"
        wrap(torch, "set_anomaly_enabled", self._setter, loss)
        wrap(torch, "is_anomaly_enabled", self._getter, loss)
        wrap(torch, "is_anomaly_check_nan_enabled", lambda _: lambda: self.wanted_nan_check, loss)
        self._session.patches.on_undo(lambda: _set_anomaly(self.wanted, self.wanted_nan_check))
        self.apply()

    def apply(self) -> None:
        _set_anomaly(self.wanted or not self.paused, self.wanted and self.wanted_nan_check)

    def stamp_late(self, node: AutogradNode) -> Stamp:
        """For a node that was made while the stamps were off."""
        site, clock = self.late_site, self._session.clock
        site.made += 1
        stamp = Stamp(site, site.with_saved, clock.order, clock.phase)
        node.metadata.setdefault(STAMP_KEY, stamp)
        self._session.growth.watch(site)
        return stamp

    def own(self, stamp: Stamp) -> Stamp:
        """A node from an earlier trace refers to that trace's tables. Here it counts as made before the first pass."""
        session = self._session
        if stamp.site.sources is not session.user.sources:
            site = stamp.site = session.sites.adopt(stamp.site)
            site.made += 1
            stamp.freed = stamp.freed and (session.sites.adopt(stamp.freed[0]), 0)
            stamp.token, stamp.cuts, stamp.phase = site.freed if stamp.freed else site.with_saved, 0, ForwardPhase(0)
        return stamp

    def _setter(self, _original: object) -> Callable[..., None]:
        def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
            _set_anomaly(enabled, check_nan)  # it checks the arguments
            self.wanted, self.wanted_nan_check = enabled, check_nan
            self.apply()

        return set_anomaly_enabled

    def _getter(self, _original: object) -> Callable[[], bool]:
        def is_anomaly_enabled() -> bool:
            return self.wanted

        return is_anomaly_enabled

    def _stamper(self, original: Callable[[], list[str]]) -> Callable[[], object]:
        session, thread, clock = self._session, self._session.thread, self._session.clock

        def format_stack() -> object:
            try:
                site = thread.site
                if site is None:
                    if torch.fx.traceback.has_preserved_node_meta():
                        return original()
                    if internals.is_compiling():
                        return []
                    site = session.unobserved_site(sys._getframe().f_back)
                session.nodes += 1
                site.made += 1
                stamp = Stamp(site, site.with_saved, clock.order, clock.phase)
                if self.wanted:
                    stamp.lines = _formatted_stack()
                return stamp
            except Exception as error:
                session.fault(error)
                return []

        return format_stack


def _formatted_stack() -> list[str]:
    entries = [entry for entry in traceback.walk_stack(sys._getframe()) if not is_own(entry[0].f_code)]
    return traceback.StackSummary.extract(reversed(entries)).format()
