"""Notes nodes that receive a gradient and pass on only zeros."""

from __future__ import annotations

from itertools import compress

from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.record.facts import Blockage

MOST_BLOCKAGES = 32


class Blockages:
    def __init__(self, context: Context, cuts: Cuts) -> None:
        self._blockages = context.record.blockages
        self._gaps = context.gaps
        self._cuts = cuts

    def has_room(self) -> bool:
        return len(self._blockages) < MOST_BLOCKAGES

    def note(self, call: BackwardCall, node: AutogradNode, is_zero: list[bool], has_received: bool) -> None:
        """Look at a node that has run. `is_zero` is about its results, and `has_received` about a nonzero gradient."""
        stamp = stamp_of(node)
        if stamp is None or any(known.stack == stamp.site.id for known in self._blockages):
            return
        if not self.has_room():
            self._gaps.note("zero-gradients")
            return
        children = [child for child, _ in node.next_functions if child is not None]
        if len(children) != len(is_zero):
            return
        blocked = list(compress(children, is_zero))
        if blocked and has_received:
            behind = {leaf for child in blocked for leaf in self._cuts.leaves_behind(child)}
            blockage = Blockage(type(node).__name__, stamp.site.id, call.facts.iteration, tuple(sorted(behind)))
            self._blockages.append(blockage)
