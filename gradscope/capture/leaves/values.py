"""What is known about each tensor that has no history of its own. Tensors are held weakly and never touched."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals

if TYPE_CHECKING:
    from gradscope.capture.leaves.registry import Leaf


def bits(marks: int) -> Iterator[int]:
    """The ids in a set of marks."""
    while marks:
        lowest = marks & -marks
        yield lowest.bit_length() - 1
        marks ^= lowest


class Value:
    # No callback on the reference: a Ctrl-C that arrives inside one is lost.
    ref: Callable[[], Tensor | None]
    site: CallSite | None = None  # where it was made, or became a leaf
    order = 0
    cuts = 0  # one bit for each of `Record.cuts` that it derives from
    leaf: Leaf | None = None  # that it is
    used = False  # a graph has been built on it
    base: Value | None = None  # that it shares memory with
    weight_of: Leaf | None = None  # the leaf that it shares memory with
    unversioned = False  # writes through it escape the version check, as with `.data`
    gradient_of: Leaf | None = None
    grad_tensor_serial = 0  # which of that leaf's successive `.grad` tensors it is, or is an alias of
    overwrite_count: int | None = None  # of an alias: how often that tensor had been overwritten when it was taken

    def tensor(self) -> Tensor | None:
        tensor = self.ref()
        return None if tensor is None else internals.own(tensor)


class Values:
    def __init__(self, seen_tensor_ids: set[int]) -> None:
        self._seen_tensor_ids = seen_tensor_ids
        self.by_id: dict[int, Value] = {}
        self._sweep_at = 4096

    def get(self, tensor: Tensor) -> Value | None:
        value = self.by_id.get(id(tensor))
        return value if value is not None and value.ref() is tensor else None

    def of(self, tensor: Tensor) -> Value:
        self._seen_tensor_ids.discard(id(tensor))
        value = self.by_id.get(id(tensor))
        if value is None or value.ref() is not tensor:
            if len(self.by_id) > self._sweep_at:
                self.by_id = {key: old for key, old in list(self.by_id.items()) if old.ref() is not None}
                self._sweep_at = max(4096, 2 * len(self.by_id))
            value = self.by_id[id(tensor)] = Value()
            value.ref = weakref.ref(tensor)
        return value

    def swapper(self, original: Callable[[Tensor, Tensor], Any]) -> Callable[[Tensor, Tensor], Any]:
        """`torch.utils.swap_tensors` refuses tensors that have weak references."""

        def swap_tensors(t1: Tensor, t2: Tensor) -> Any:
            known = [(value, tensor) for tensor in (t1, t2) if (value := self.get(tensor))]
            for value, _ in known:
                value.ref = lambda: None
            try:
                return original(t1, t2)
            finally:
                for value, tensor in known:
                    value.ref = weakref.ref(tensor)

        return swap_tensors
