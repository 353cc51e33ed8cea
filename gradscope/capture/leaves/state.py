"""What is remembered of each tensor that has no `grad_fn`. Tensors are held weakly and never touched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec import Struct
from torch import Tensor

from gradscope.capture.leaves.lineage import Lineage
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.record import training
from gradscope.record.training import Event


def cut_ids(cut_bits: int) -> Iterator[int]:
    """The ids in a set of cuts, which is an int with one bit for each entry of `Record.cuts`."""
    while cut_bits:
        lowest = cut_bits & -cut_bits
        yield lowest.bit_length() - 1
        cut_bits ^= lowest


class Value(Struct, eq=False):
    """Where a tensor came from, and what it shares memory with."""

    ref: Callable[[], Tensor | None]  # with no callback: a Ctrl-C that arrives inside one is lost
    site: CallSite | None = None  # where it was made, or became a leaf
    order: int = 0
    cut_bits: int = 0  # the cuts that it derives from
    leaf: Leaf | None = None  # that it is
    shard: Leaf | None = None  # the sharded parameter that FSDP2 gathered it from
    copy_of: Leaf | None = None  # the weight whose values it was given unchanged
    used: bool = False  # a graph has been built on it
    base: Value | None = None  # that it shares memory with
    weight_of: Leaf | None = None  # the leaf that it shares memory with
    unversioned: bool = False  # writes through it escape the version check, as with `.data`
    gradient_of: Leaf | None = None
    grad_tensor_serial: int = 0  # which of that leaf's successive `.grad` tensors it is, or is an alias of
    overwrite_count: int | None = None  # of an alias: how often that tensor had been overwritten when it was taken
    lineage: Lineage | None = None

    def tensor(self) -> Tensor | None:
        tensor = self.ref()
        return None if tensor is None else internals.revive(tensor)

    def holds_gradient_of(self) -> Leaf | None:
        """The leaf whose present `.grad` this is, or is an alias of."""
        leaf = self.gradient_of
        if leaf is not None and leaf.grad_tensor_serial == self.grad_tensor_serial:
            return leaf
        return None


class HistoryNode:
    """The events in the life of a gradient since it was last cleared. Gradients that fare alike share a node."""

    def __init__(self, events: tuple[Event, ...], iteration: int) -> None:
        self.events = events
        self.iteration = iteration
        self.filled = any(event.kind in ("backward", "assign", "overwritten") for event in events)
        self.onward: dict[tuple[str, int, int | None], HistoryNode] = {}
        self.ended: defaultdict[int, int] = defaultdict(int)  # how often each leaf's history ended here


class Leaf:
    """A tensor that can be trained, with the state of its `.grad`."""

    def __init__(self, index: int, facts: training.Parameter, value: Value, history: HistoryNode) -> None:
        self.id = index
        self.facts = facts
        self.value = value
        self.updated = 0  # when the weight was last written to
        self.history = history
        self.ended_histories = 0
        self.parts: list[Leaf] = []  # of a flat parameter of FSDP1: the original ones, which the optimizer holds
        self.is_sharded = False  # the tensor in the graph is not the one that gets the gradient
        self.has_plain_gradients = False  # their values can be read as they are
        self.zeroed = False  # `.grad` was cleared in place and not filled since
        self.grad_tensor_serial = 0
        self.overwrite_count = 0
        self.overwritten_at: CallSite | None = None  # only once the script has fetched this `.grad` tensor
        self.sharers: set[Leaf] = set()  # all the leaves with the same `.grad` tensor, when there are several
        self.fetches: dict[int, int] = {}  # how often each stack fetched the present `.grad` tensor
        self.refetched: set[int] = set()  # the stacks that did since it was last overwritten
        self.references = (0, 0)  # to that tensor, at its first and at its latest clearing in place

    def release_gradient(self) -> None:
        """Forget the present `.grad` tensor, which the leaf no longer holds."""
        self.grad_tensor_serial += 1
        self.zeroed = False
        if self.fetches or self.sharers:
            self.sharers.discard(self)
            self.sharers, self.fetches, self.refetched = set(), {}, set()
            self.overwritten_at, self.references = None, (0, 0)
