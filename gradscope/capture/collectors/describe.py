"""The facts about tensors that took part in a fault."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType

from torch import Tensor

from gradscope.capture.core.stamps import Stamps, stamp_of
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import cut_ids
from gradscope.capture.leaves.values import Values
from gradscope.capture.stacks.variables import Variables
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.tensors.writes import Writes
from gradscope.capture.torchapi import internals
from gradscope.record.facts import Name, TensorFacts

MOST_NAMES = 12


class TensorDescriber:
    def __init__(
        self,
        variables: Variables,
        stamps: Stamps,
        values: Values,
        leaves: Leaves,
        naming: Naming,
        cuts: Cuts,
        writes: Writes,
    ) -> None:
        self._variables = variables
        self._stamps = stamps
        self._values = values
        self._leaves = leaves
        self._naming = naming
        self._cuts = cuts
        self._writes = writes

    def describe(self, objects: Sequence[object], frames: list[FrameType] | None = None) -> list[TensorFacts]:
        """Describe each object. A tensor's own names come first, then those of other tensors on the same memory."""
        own_names: dict[int, list[Name]] = {id(item): [] for item in objects}
        storages = {internals.storage_of(item) for item in objects if isinstance(item, Tensor)}
        aliases: dict[int, list[Name]] = {storage: [] for storage in storages - {0}}
        for name, found in self._variables.reachable(frames):
            if id(found) in own_names:
                own_names[id(found)].append(name)
            if issubclass(type(found), Tensor) and (storage := internals.storage_of(found)) in aliases:
                aliases[storage].append(name)
        described = []
        for item in objects:
            if isinstance(item, Tensor):
                facts = self._facts(item)
                names = [*own_names[id(item)], *aliases.get(internals.storage_of(item), ())]
            else:
                facts, names = TensorFacts(type=type(item).__name__), own_names[id(item)]
            facts.names = tuple(dict.fromkeys(names))[:MOST_NAMES]
            described.append(facts)
        self._naming.name_new_leaves()
        return described

    def _facts(self, tensor: Tensor) -> TensorFacts:
        base, node = internals.base_of(tensor), internals.grad_fn_of(tensor)
        facts = TensorFacts(
            shape=() if tensor.is_nested else tuple(map(int, tensor.shape)),
            dtype=str(tensor.dtype).removeprefix("torch."),
            requires_grad=tensor.requires_grad,
            leaf=_is_leaf(tensor),
            view=base is not None,
            inference=tensor.is_inference(),
            made=self._made(tensor),
            parameter=self._parameter(tensor),
        )
        if node is not None:
            facts.op = type(node).__name__
            facts.sources = tuple(self._cuts.leaves_behind(node))
        if base is not None:
            facts.base_made = self._made(base)
        value = self._values.get(tensor)
        if value is not None:
            if facts.leaf:
                facts.cuts = tuple(cut_ids(value.cut_bits))
            if value.base and value.base.site:
                facts.base_made = value.base.site.id
        writes = self._writes.since(tensor, value.order if value else 0)
        if writes and internals.version_of(tensor):
            facts.written = writes[-1].facts()
        return facts

    def _parameter(self, tensor: Tensor) -> int | None:
        """The leaf that a tensor is, or shares its memory with."""
        base = internals.base_of(tensor)
        root = tensor if base is None else base
        if root.is_leaf and root.requires_grad:
            return self._leaves.of(root).id
        value = self._values.get(tensor)
        if value and (leaf := value.leaf or value.weight_of):
            return leaf.id
        return None

    def _made(self, tensor: Tensor) -> int | None:
        if stamp := stamp_of(internals.grad_fn_of(tensor)):
            return self._stamps.adopt(stamp).site.id
        value = self._values.get(tensor)
        return value.site.id if value and value.site else None


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # torch refuses to say of some views, such as `unbind`'s, once their base has changed
        return False
