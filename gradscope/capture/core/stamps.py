"""The stamp: what anomaly mode keeps on each node in place of a formatted stack."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from msgspec import Struct

from gradscope.capture.core.clock import Clock, ForwardPhase
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.torchapi.internals import STAMP_KEY, AutogradNode


class Stamp(Struct, gc=False, eq=False):
    """Says where and when a node was made, and dies with it. To torch and to scripts it is a list of strings.

    The garbage collector does not track it, or a large graph would set off full collections.
    """

    shown: ClassVar[list[Stamp]] = []  # torch iterates over the stamp of a node that fails

    site: CallSite
    token: object  # one of the site's three, whose reference counts give its live nodes
    order: int
    phase: ForwardPhase
    visits: int = 0  # by backward calls
    cut_bits: int = 0  # of the constants that entered the node
    freed: tuple[CallSite, int] | None = None  # by which backward call, and in which iteration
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
    if node is None:
        return None
    stamp = node.metadata.get(STAMP_KEY)
    return stamp if type(stamp) is Stamp else None


class Stamps:
    """Makes up for nodes that have no stamp, or one from an earlier trace."""

    def __init__(self, clock: Clock, sites: CallSites) -> None:
        self._clock = clock
        self._sites = sites
        self.late_site = sites.unknown  # of the latest backward call that made nodes while the stamps were off

    def stamp_late(self, node: AutogradNode) -> Stamp:
        """Stamp a node that was made while the stamps were off."""
        site = self.late_site
        site.made += 1
        stamp = Stamp(site, site.with_saved, self._clock.order, self._clock.phase)
        node.metadata.setdefault(STAMP_KEY, stamp)
        self._sites.active[site] = None
        return stamp

    def adopt(self, stamp: Stamp) -> Stamp:
        """Make a stamp refer to this trace's tables. One of an earlier trace counts as made before iteration 1."""
        if self._sites.owns(stamp.site):
            return stamp
        site = stamp.site = self._sites.adopt(stamp.site)
        site.made += 1
        stamp.token, stamp.cut_bits, stamp.phase = site.with_saved, 0, ForwardPhase(0)
        if stamp.freed:
            stamp.freed, stamp.token = (self._sites.adopt(stamp.freed[0]), 0), site.freed
        return stamp
