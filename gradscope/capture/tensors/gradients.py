"""Follows each leaf's `.grad`: who fills it, reads it, shares it and clears it."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from itertools import filterfalse
from operator import attrgetter

from torch import Tensor

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.leaves.histories import Histories
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Leaf, Value
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.guard import suspended
from gradscope.record.facts import KeptGradient

MOST_KEPT = 200
_ZEROING = ("zero_", "_foreach_zero_")
_REPLACING = ("copy_", "_foreach_copy_")
_SCALING = ("mul_", "__imul__")
_MAY_ZERO = ("fill_", "__setitem__", *_SCALING)
_is_filled = attrgetter("history.filled")


class Gradients:
    def __init__(self, context: Context, clock: Clock, values: Values, leaves: Leaves, histories: Histories) -> None:
        self._record = context.record
        self._gaps = context.gaps
        self._guarded = context.guarded
        self._clock = clock
        self._values = values
        self._leaves = leaves
        self._histories = histories
        self._kept: dict[object, KeptGradient] = {}
        self._last_use: dict[object, tuple[int, int]] = {}
        self._cut_bit = 0  # of the latest backward call, if that built no graph of its own
        self.pending: set[Leaf] = set()  # filled by backward since the last step
        self.last_update = 0  # when any weight was last written to
        self.have_grad_fn = False  # some `.grad` is itself part of a graph

    def note_absence(self, leaf: Leaf) -> None:
        """Note that a leaf has no `.grad`, which may have been removed unseen."""
        if leaf.history.filled or leaf.zeroed:
            self._histories.forget(leaf)

    def forget_all(self) -> None:
        """End every history, since what happens to the gradients next will not be seen."""
        for leaf in self._leaves.all:
            self._histories.forget(leaf)
        self.pending.clear()

    def after_backward(self, filled: Collection[Leaf], site: CallSite, cut_bit: int) -> None:
        self._cut_bit, order = cut_bit, self._clock.order
        for leaf in filled:
            if leaf.history.filled or leaf.zeroed:
                self._overwrite(leaf, site)
                leaf.zeroed = False
            leaf.facts.gradients += 1
            leaf.facts.last_filled = order
        self._histories.note_all(filled, "backward", site)
        self._histories.note_in_timeline("backward", site)
        self.pending.update(filled)

    def note_step(self, optimizer: int, site: CallSite, members: list[Leaf], with_gradient: list[Leaf]) -> bool:
        """Note a step that is about to run. Returns whether it has a gradient that was filled since its clearing."""
        for leaf in filterfalse(_is_filled, with_gradient):
            if not leaf.zeroed:  # filled where we do not see, as FSDP does
                leaf.facts.gradients += 1
                self._histories.note_unplaced(leaf, "assign")
        fresh = list(filter(_is_filled, with_gradient))
        self._histories.note_all(fresh, "step", site, optimizer)
        if fresh and (others := self.pending.difference(members)):
            self._histories.note_all([leaf for leaf in others if leaf.facts.optimizers], "other-step", site, optimizer)
        self.pending.clear()
        self._histories.note_in_timeline("step", site, optimizer)
        return bool(fresh)

    def note_closure_returned(self, optimizer: int, site: CallSite) -> None:
        """Note that a step reads what its closure computed. It may call that many times, as LBFGS does."""
        filled = [leaf for leaf in list(self.pending) if optimizer in leaf.facts.optimizers]
        self._histories.note_all(filled, "read", site)

    def note_stepped(self, leaves: list[Leaf]) -> None:
        order = self.last_update = self._clock.order
        for leaf in leaves:
            leaf.updated = order

    def note_update(self, leaf: Leaf, site: CallSite) -> None:
        """Note a write to a weight outside any optimizer."""
        leaf.updated = self.last_update = self._clock.order
        if "loading" in site.stack.within:
            leaf.facts.loaded = True
        if leaf.facts.used is not None or leaf.facts.gradients or self._record.calls:
            leaf.facts.updated = site.id
            if leaf.history.filled:
                self._histories.note(leaf, "update", site)

    def note_fetch(self, tensor: Tensor, gradient: Tensor, site: CallSite | None) -> None:
        """Note that `tensor.grad` was evaluated. With no site, it was by one of torch's own loops."""
        owner = self._values.get(tensor)
        if owner is None or (leaf := owner.leaf) is None:
            return
        value = self._values.ensure(gradient)
        value.gradient_of, value.grad_tensor_serial, value.overwrite_count = leaf, leaf.grad_tensor_serial, None
        if site is not None:
            value.cut_bits = self._cut_bit
            self.have_grad_fn |= gradient.requires_grad
            leaf.fetches[site.id] = leaf.fetches.get(site.id, 0) + 1
            leaf.refetched.add(site.id)
            if leaf.history.filled:
                self._histories.note(leaf, "fetch", site)

    def note_alias(self, alias: Value, source: Value) -> None:
        leaf = alias.gradient_of = source.gradient_of
        assert leaf is not None
        alias.grad_tensor_serial = source.grad_tensor_serial
        alias.overwrite_count = leaf.overwrite_count if source.overwrite_count is None else source.overwrite_count

    def note_use(self, value: Value, site: CallSite, tensor: Tensor, operands: list[Tensor]) -> None:
        """Note that an operation computes with a gradient."""
        leaf = value.holds_gradient_of()
        if leaf is None:
            return
        if leaf.history.filled:
            self._histories.note(leaf, "read", site)
        if leaf.overwritten_at is not None and site.direct and value.overwrite_count != leaf.overwrite_count:
            self._note_kept(leaf, value, site, sum(operand is tensor for operand in operands))

    def note_write(self, value: Value, site: CallSite, op: str, tensor: Tensor, args: tuple[object, ...]) -> None:
        """Note that an operation has written to a gradient."""
        leaf = value.holds_gradient_of()
        if leaf is None:
            return
        is_whole = tensor.numel() == math.prod(leaf.facts.shape)
        if is_whole and (op in _ZEROING or (op in _MAY_ZERO and site.direct and self._was_zeroed(tensor, op, args))):
            if value.overwrite_count is None:
                references = sys.getrefcount(tensor)
                leaf.references = leaf.references[0] or references, references
            self._clear([leaf], site)
            self._overwrite(leaf, site)
            leaf.zeroed = True
        elif is_whole and op in _REPLACING:
            self._overwrite(leaf, site)
            self._assign(leaf, site)
        else:
            for sharer in leaf.sharers or (leaf,):
                if sharer.zeroed:
                    self._assign(sharer, site)
                self._histories.note(sharer, "modify", site)

    def note_assignment(self, tensor: Tensor, gradient: Tensor, site: CallSite, unchanged: bool) -> None:
        """Note `tensor.grad = gradient`. `unchanged` says that this was its `.grad` already."""
        owner = self._values.ensure(tensor)
        leaf = self._leaves.of(tensor)
        was_modified = bool(leaf.history.events) and leaf.history.events[-1].kind == "modify"
        if unchanged and (was_modified or not leaf.sharers):
            return  # the second half of `p.grad += x`
        if owner.weight_of and not tensor.requires_grad:
            leaf.facts.alias_of = owner.weight_of.id
        value = self._values.ensure(gradient)
        donor = value.holds_gradient_of()
        if not unchanged:
            leaf.release_gradient()
        for other in {donor, *leaf.sharers}:
            if other is not None and other is not leaf:
                self._share(leaf, other, site)
        if donor is None:
            value.gradient_of, value.grad_tensor_serial, value.overwrite_count = leaf, leaf.grad_tensor_serial, None
            leaf.facts.exposed |= internals.base_of(gradient) is not None
        self.have_grad_fn |= gradient.requires_grad
        self._assign(leaf, site)

    def note_set_to_none(self, tensors: list[Tensor], site: CallSite) -> None:
        leaves = [value.leaf for value in map(self._values.get, tensors) if value and value.leaf]
        self._clear(leaves, site)
        for leaf in leaves:
            leaf.release_gradient()

    def _share(self, leaf: Leaf, donor: Leaf, site: CallSite) -> None:
        self._histories.note(donor, "read", site)
        sharers = donor.sharers | {donor, leaf}
        for sharer in sharers:
            sharer.sharers = sharers

    def _assign(self, leaf: Leaf, site: CallSite) -> None:
        self._histories.end([leaf])
        self._histories.note(leaf, "assign", site)
        leaf.facts.gradients += 1
        leaf.zeroed = False

    def _clear(self, leaves: list[Leaf], site: CallSite) -> None:
        if any(map(_is_filled, leaves)):
            self._histories.note_in_timeline("clear", site)
        self._histories.end(leaves, cleared_at=site)
        self.pending.difference_update(leaves)

    def _overwrite(self, leaf: Leaf, site: CallSite) -> None:
        leaf.overwrite_count += 1
        leaf.overwritten_at = site if leaf.fetches else None
        leaf.refetched = set()
        for sharer in leaf.sharers - {leaf}:
            self._histories.note(sharer, "overwritten", site)

    def _note_kept(self, leaf: Leaf, value: Value, site: CallSite, times: int) -> None:
        """Note the use of a `.grad` tensor that was overwritten after the script had fetched it."""
        assert leaf.overwritten_at is not None
        alias = None if value.overwrite_count is None else value.site
        refetched = () if alias else tuple(sorted(leaf.refetched))
        key = site.id, alias, refetched
        kept = self._kept.get(key)
        if kept is None:
            if len(self._kept) >= MOST_KEPT:
                self._gaps.note("kept-gradients")
                return
            kept = KeptGradient(leaf.id, leaf.overwritten_at.id, site.id, self._clock.iteration, refetched, times)
            kept.alias = alias.id if alias else None
            self._kept[key] = kept
            self._record.kept_gradients.append(kept)
        if kept.parameter != leaf.id:
            return
        kept.count += 1
        kept.takes = dict(leaf.fetches)
        serial, overwrite_count = self._last_use.get(key, (-1, -1))
        if serial != leaf.grad_tensor_serial:
            kept.generations = 1
        elif overwrite_count != leaf.overwrite_count:
            kept.generations += 1
        self._last_use[key] = leaf.grad_tensor_serial, leaf.overwrite_count
        kept.references_grew |= leaf.references[1] >= leaf.references[0] + 2

    def _was_zeroed(self, gradient: Tensor, op: str, args: tuple[object, ...]) -> bool:
        """Whether a write has cleared a gradient. Scaling by hand must not wait for a device once for each weight."""
        if args and isinstance(args[-1], (int, float)):
            return args[-1] == 0
        if not gradient.is_cpu and op in _SCALING:
            return False
        with suspended():
            return self._guarded(readback.are_zero, [gradient]) == [True]
