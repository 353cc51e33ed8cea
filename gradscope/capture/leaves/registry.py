"""The leaf tensors of a run, each with its entry in the record."""

from __future__ import annotations

from collections import deque

import torch
from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.core.context import Context
from gradscope.capture.leaves.histories import Histories
from gradscope.capture.leaves.state import Leaf, Value, cut_ids
from gradscope.capture.leaves.values import Values
from gradscope.capture.torchapi import internals
from gradscope.record import training

PLAIN_LEAVES_PER_SITE = 64  # further ones that are alive at once share an entry
SEARCHED_SIBLINGS = 64


class Leaves:
    def __init__(self, context: Context, values: Values, histories: Histories) -> None:
        self._parameters = context.record.parameters
        self._gaps = context.gaps
        self._values = values
        self._histories = histories
        self._by_origin: dict[object, deque[Leaf]] = {}
        self.all: list[Leaf] = []
        self.unnamed: list[Leaf] = []  # until `Naming` takes them

    def of(self, tensor: Tensor) -> Leaf:
        value = self._values.by_id.get(id(tensor))
        if value is None or value.ref() is not tensor:
            value = self._values.ensure(tensor)
        return value.shard or value.leaf or self._enrol(tensor, value)

    def held_as(self, tensor: Tensor) -> Leaf:
        """The leaf that an optimizer holds. Unlike a graph, it gains nothing from a gathered copy of a shard."""
        leaf = self.of(tensor)
        if not leaf.is_sharded or (value := self._values.get(tensor)) is None or value.shard is None:
            return leaf
        copy = value.leaf or self._enrol(tensor, value)
        copy.facts.gathered_from = leaf.id
        return copy

    def note_gathered(self, gathered: Tensor, sharded: Tensor) -> None:
        """Let a parameter that FSDP2 has gathered count as its shard, which gets the gradient and the update."""
        value = self._values.get(gathered) or self._values.ensure(gathered)
        value.shard = self.of(sharded)
        value.shard.is_sharded = True

    def _enrol(self, tensor: Tensor, value: Value) -> Leaf:
        """Give a tensor its entry. Short-lived leaves that one line makes again and again share one."""
        declared = isinstance(tensor, Parameter)
        shape: tuple[int, ...] = ()
        if not (tensor.is_nested or torch.nn.parameter.is_lazy(tensor)):
            shape = tuple(map(int, tensor.shape))
        siblings = self._by_origin.setdefault((value.site, shape if declared else None), deque())
        leaf = _vacant(siblings)
        if leaf is None and not declared and len(siblings) >= PLAIN_LEAVES_PER_SITE:
            self._gaps.note("leaves")
            leaf = siblings[-1]
        if leaf is not None:
            leaf.value = value
            leaf.facts.instances += 1
            self._histories.forget(leaf)
        else:
            facts = training.Parameter("", shape, born_order=value.order, declared=declared)
            facts.trainable, facts.cuts = tensor.requires_grad, tuple(cut_ids(value.cut_bits))
            if value.site:
                facts.born = value.site.id
            leaf = Leaf(len(self.all), facts, value, self._histories.start)
            self._parameters.append(facts)
            self.all.append(leaf)
            self.unnamed.append(leaf)
            siblings.append(leaf)
        value.leaf = leaf
        leaf.parts = list(map(self.of, internals.original_parameters(tensor)))
        leaf.is_sharded = bool(leaf.parts)
        return leaf


def _vacant(siblings: deque[Leaf]) -> Leaf | None:
    """Find one whose tensor is gone. Each search goes on where the last one ended, so that all get their turn."""
    for _ in range(min(len(siblings), SEARCHED_SIBLINGS)):
        siblings.rotate(-1)
        if siblings[-1].value.ref() is None:
            return siblings[-1]
    return None
