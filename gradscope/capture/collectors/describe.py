"""The facts about tensors that took part in a fault."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING

from torch import Tensor

from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.leaves.values import bits
from gradscope.capture.stacks.variables import reachable
from gradscope.capture.tensors.cuts import SOURCE_SEARCH_NODES
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.walk import leaves_under
from gradscope.record.facts import Name, TensorFacts

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_NAMES = 12


def describe(session: Session, values: Sequence[object], frames: list[FrameType] | None = None) -> list[TensorFacts]:
    """A tensor's own names come first, then those of other tensors on the same memory."""
    own: dict[int, list[Name]] = {id(value): [] for value in values}
    aliases: dict[int, list[Name]] = {internals.storage_of(one): [] for one in values if isinstance(one, Tensor)}
    aliases.pop(0, None)
    for name, found in reachable(session.user.frames(sys._getframe()) if frames is None else frames):
        if id(found) in own:
            own[id(found)].append(name)
        if issubclass(type(found), Tensor) and (storage := internals.storage_of(found)) in aliases:
            aliases[storage].append(name)
    described = []
    for value in values:
        if isinstance(value, Tensor):
            facts = _facts(session, value)
            names = [*own[id(value)], *aliases.get(internals.storage_of(value), ())]
        else:
            facts, names = TensorFacts(type=type(value).__name__), own[id(value)]
        facts.names = tuple(dict.fromkeys(names))[:MOST_NAMES]
        described.append(facts)
    session.leaves.name_new()
    return described


def _facts(session: Session, tensor: Tensor) -> TensorFacts:
    base = internals.base_of(tensor)
    facts = TensorFacts(
        shape=() if tensor.is_nested else tuple(map(int, tensor.shape)),
        dtype=str(tensor.dtype).removeprefix("torch."),
        requires_grad=tensor.requires_grad,
        leaf=tensor.is_leaf,
        view=base is not None,
        inference=tensor.is_inference(),
        made=_made(session, tensor),
    )
    if (node := internals.history_of(tensor)) is not None:
        facts.op = type(node).__name__
        facts.sources = tuple(session.leaves.of(leaf).id for leaf in leaves_under(node, SOURCE_SEARCH_NODES))
    value = session.values.get(tensor)
    root = tensor if base is None else base
    if root.is_leaf and root.requires_grad:
        facts.parameter = session.leaves.of(root).id
    elif value and (leaf := value.leaf or value.weight_of):
        facts.parameter = leaf.id
    if base is not None:
        facts.base_made = _made(session, base)
    if value is not None:
        facts.cuts = tuple(bits(value.cuts)) if tensor.is_leaf else ()
        if value.base and value.base.site:
            facts.base_made = value.base.site.id
    if writes := session.writes.since(tensor, value.order if value else 0):
        facts.written = writes[-1].facts() if internals.version_of(tensor) else None
    return facts


def _made(session: Session, tensor: Tensor) -> int | None:
    if stamp := stamp_of(internals.history_of(tensor)):
        return session.anomaly.own(stamp).site.id
    value = session.values.get(tensor)
    return value.site.id if value and value.site else None
