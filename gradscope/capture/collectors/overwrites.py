"""Finds the write that spoiled a saved tensor."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from gradscope.capture.collectors.describe import describe
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.record.facts import HiddenWrite, Overwrite, TensorFacts

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_HIDDEN_WRITES = 16


def overwrite_behind(session: Session, node: AutogradNode, message: str) -> Overwrite | None:
    """For a node that failed in backward."""
    stamp = stamp_of(node)
    order = stamp.order if stamp else 0
    refused = internals.refused_slots(node, session.saved_hooks_used)
    held = [pair for pair in internals.saved_tensors(node, session.saved_hooks_used) if pair[0] in refused]
    for since in (order, order - 1):  # a composite may spoil what it saved itself
        for slot, tensor in held:
            if writes := [write for write in session.writes.since(tensor, since) if not write.unversioned]:
                return Overwrite(slot, describe(session, [tensor])[0], writes[0].facts())
    # Some nodes hide what they saved. Then the version in torch's message is the only lead.
    version = re.search(r"is at version (\d+)", message)
    if version is None:
        return None
    own = any(slot.startswith("result") for slot in refused) or not refused
    inputs = {one.order for child, _ in node.next_functions if (one := stamp_of(child))} - {order}
    write = session.writes.with_version(int(version[1]), order, (inputs | {order}) if own else inputs)
    facts = describe(session, [held[0][1]])[0] if held else TensorFacts()
    return Overwrite(refused[0] if refused else "", facts, write.facts() if write else None, inferred=True)


class HiddenWrites:
    """Looks, before a backward call, for writes that the version check will let through."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._found: dict[int, tuple[HiddenWrite, int]] = {}

    def check(self, current: BackwardCall) -> None:
        session = self._session
        latest = session.writes.last_unversioned
        if not latest or all(stamp.order >= latest for stamp in current.stamps):
            return
        for index, node in enumerate(current.nodes):
            stamp = stamp_of(node)
            if stamp is None or stamp.order >= latest or (current.running is not None and node not in current.running):
                continue
            for slot, tensor in internals.saved_tensors(node, session.saved_hooks_used):
                write = next((one for one in session.writes.since(tensor, stamp.order) if one.unversioned), None)
                if write is None:
                    continue
                fact, order = self._found.get(write.site.id, (None, 0))
                if fact is None and len(self._found) < MOST_HIDDEN_WRITES:
                    overwrite = Overwrite(slot, describe(session, [tensor])[0], write.facts())
                    fact = HiddenWrite(current.kept(), index, overwrite, count=0)
                    session.record.hidden_writes.append(fact)
                if fact is not None and order != session.clock.order:
                    fact.count += 1
                    self._found[write.site.id] = fact, session.clock.order
