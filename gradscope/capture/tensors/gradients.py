"""Follows each leaf's `.grad`: who fills it, reads it, shares it and clears it."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from torch import Tensor

from gradscope.capture.leaves.registry import Leaf
from gradscope.capture.leaves.values import Value
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.record.facts import KeptGradient

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_KEPT = 200
_ZEROING = ("zero_", "_foreach_zero_")
_REPLACING = ("copy_", "_foreach_copy_")
_MAY_ZERO = ("fill_", "mul_", "__setitem__", "__imul__")


class Gradients:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._histories = session.histories
        self._kept: dict[object, KeptGradient] = {}
        self._last_use: dict[object, tuple[int, int]] = {}
        self.pending: set[Leaf] = set()  # filled by backward since the last step
        self.last_update = 0  # when any weight was last written to
        self.have_history = False  # some `.grad` is itself part of a graph
        self.mark = 0  # of the latest backward call that built no graph of its own

    def forget(self, leaf: Leaf) -> None:
        """The `.grad` tensor is gone, by a way that was not seen."""
        self._histories.end([leaf], None, self._session.sites.unknown)
        self._release([leaf])

    def note_absence(self, leaf: Leaf) -> None:
        if leaf.history.filled or leaf.zeroed:
            self.forget(leaf)

    def after_backward(self, leaves: Collection[Leaf], site: CallSite) -> None:
        for leaf in leaves:
            if leaf.history.filled or leaf.zeroed:
                self._overwrite(leaf, site)
                leaf.zeroed = False
            leaf.facts.gradients += 1
        self._histories.note_all(leaves, "backward", site)
        self.pending.update(leaves)

    def note_fetch(self, tensor: Tensor, gradient: Tensor, site: CallSite | None) -> None:
        owner = self._session.values.get(tensor)
        if owner is None or (leaf := owner.leaf) is None:
            return
        value = self._session.values.of(gradient)
        value.gradient_of, value.grad_tensor_serial, value.overwrite_count = leaf, leaf.grad_tensor_serial, None
        if site is not None:
            value.cuts = self.mark
            self.have_history |= gradient.requires_grad
            leaf.takes[site.id] = leaf.takes.get(site.id, 0) + 1
            leaf.retaken.add(site.id)
            if leaf.history.filled:
                self._histories.note(leaf, "fetch", site)

    def note_alias(self, alias: Value, source: Value) -> None:
        leaf = alias.gradient_of = source.gradient_of
        assert leaf is not None
        alias.grad_tensor_serial = source.grad_tensor_serial
        alias.overwrite_count = leaf.overwrite_count if source.overwrite_count is None else source.overwrite_count

    def note_possible_use(self, tensor: Tensor, site: CallSite, operands: list[Tensor]) -> None:
        if (value := self._session.values.get(tensor)) and value.gradient_of:
            self.note_use(value, site, tensor, operands)

    def note_use(self, value: Value, site: CallSite, tensor: Tensor, operands: list[Tensor]) -> None:
        leaf = value.gradient_of
        if leaf is None or value.grad_tensor_serial != leaf.grad_tensor_serial:
            return
        if leaf.history.filled:
            self._histories.note(leaf, "read", site)
        if leaf.overwritten is not None and site.direct and value.overwrite_count != leaf.overwrite_count:
            self._note_kept(leaf, value, site, sum(operand is tensor for operand in operands))

    def note_write(self, value: Value, site: CallSite, op: str, tensor: Tensor) -> None:
        leaf = value.gradient_of
        if leaf is None or value.grad_tensor_serial != leaf.grad_tensor_serial:
            return
        whole = tensor.numel() == math.prod(leaf.facts.shape)
        if whole and (op in _ZEROING or (op in _MAY_ZERO and site.direct and _is_zero(tensor))):
            if value.overwrite_count is None:
                references = sys.getrefcount(tensor)
                leaf.references = leaf.references[0] or references, references
            self._clear([leaf], site)
            self._overwrite(leaf, site)
            leaf.zeroed = True
        elif whole and op in _REPLACING:
            self._overwrite(leaf, site)
            self._assign(leaf, site)
        else:
            for sharer in leaf.sharers or (leaf,):
                if sharer.zeroed:
                    self._assign(sharer, site)
                self._histories.note(sharer, "modify", site)

    def note_assignment(self, tensor: Tensor, gradient: Tensor | None, site: CallSite, unchanged: bool) -> None:
        session = self._session
        owner = session.values.of(tensor)
        if gradient is None:
            if owner.leaf:
                self.note_dropped([owner.leaf], site)
            return
        leaf = session.leaves.of(tensor)
        if unchanged and (not leaf.sharers or any(event.kind == "modify" for event in leaf.history.events[-1:])):
            return  # the second half of `p.grad += x`
        if owner.weight_of and not tensor.requires_grad:
            leaf.facts.alias_of = owner.weight_of.id
        value = session.values.of(gradient)
        donor = (
            value.gradient_of
            if value.gradient_of and value.grad_tensor_serial == value.gradient_of.grad_tensor_serial
            else None
        )
        if not unchanged:
            self._release([leaf])
        for giver in {donor, *leaf.sharers} - {None, leaf}:
            assert giver is not None
            self._histories.note(giver, "read", site)
            leaf.sharers = giver.sharers = giver.sharers | {giver, leaf}
            for sharer in leaf.sharers:
                sharer.sharers = leaf.sharers
        if donor is None:
            value.gradient_of, value.grad_tensor_serial, value.overwrite_count = leaf, leaf.grad_tensor_serial, None
            leaf.facts.exposed |= internals.base_of(gradient) is not None
        self.have_history |= gradient.requires_grad
        self._assign(leaf, site)
        session.leaves.name_new()
        session.leaves.watch_movement(leaf, tensor)

    def note_dropped(self, leaves: list[Leaf], site: CallSite) -> None:
        self._clear(leaves, site)
        self._release(leaves)

    def note_update(self, leaf: Leaf, site: CallSite) -> None:
        leaf.updated = self.last_update = self._session.clock.order
        if "loading" in site.stack.within:
            leaf.facts.loaded = True
        if leaf.facts.used is not None or leaf.facts.gradients or self._session.record.calls:
            leaf.facts.updated = site.id
            if leaf.history.filled:
                self._histories.note(leaf, "update", site)
            self._session.finiteness.note_updates([leaf])

    def _assign(self, leaf: Leaf, site: CallSite) -> None:
        self._histories.end([leaf], None, site)
        self._histories.note(leaf, "assign", site)
        leaf.facts.gradients += 1
        leaf.zeroed = False

    def _clear(self, leaves: list[Leaf], site: CallSite) -> None:
        if any(leaf.history.filled for leaf in leaves):
            self._histories.note_in_timeline("clear", site)
        self._histories.end(leaves, "clear", site)
        self.pending.difference_update(leaves)

    def _overwrite(self, leaf: Leaf, site: CallSite) -> None:
        leaf.overwrite_count += 1
        leaf.overwritten = site if leaf.takes else None
        leaf.retaken = set()
        for sharer in leaf.sharers - {leaf}:
            self._histories.note(sharer, "overwritten", site)

    def _release(self, leaves: list[Leaf]) -> None:
        for leaf in leaves:
            leaf.grad_tensor_serial += 1
            leaf.zeroed = False
            if leaf.takes or leaf.sharers:
                leaf.sharers.discard(leaf)
                leaf.sharers, leaf.takes, leaf.retaken = set(), {}, set()
                leaf.overwritten, leaf.references = None, (0, 0)

    def _note_kept(self, leaf: Leaf, value: Value, site: CallSite, times: int) -> None:
        assert leaf.overwritten is not None
        alias = value.site if value.overwrite_count is not None else None
        retaken = () if alias else tuple(sorted(leaf.retaken))
        key = site.id, alias, retaken
        kept = self._kept.get(key)
        if kept is None:
            if len(self._kept) >= MOST_KEPT:
                return
            iteration = self._session.clock.iteration
            kept = self._kept[key] = KeptGradient(leaf.id, leaf.overwritten.id, site.id, iteration, retaken, times)
            kept.alias = alias.id if alias else None
            self._session.record.kept_gradients.append(kept)
        if kept.parameter == leaf.id:
            kept.count += 1
            kept.takes = dict(leaf.takes)
            grad_tensor_serial, overwrite_count = self._last_use.get(key, (-1, -1))
            kept.generations = (
                1
                if grad_tensor_serial != leaf.grad_tensor_serial
                else kept.generations + (overwrite_count != leaf.overwrite_count)
            )
            self._last_use[key] = leaf.grad_tensor_serial, leaf.overwrite_count
            kept.references_grew |= leaf.references[1] >= leaf.references[0] + 2


def _is_zero(tensor: Tensor) -> bool:
    with internals.unobserved():
        values = internals.readable(tensor)
        return values is not None and not values.any()
