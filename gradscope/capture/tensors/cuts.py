"""Notes the places where a value loses its `grad_fn`. A set of cuts is an int with one bit for each."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.archive import Archive
from gradscope.capture.graphs.snapshots import Snapshots
from gradscope.capture.leaves.naming import is_evaluating
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Leaf, cut_ids
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AccumulateGrad, AutogradNode
from gradscope.capture.torchapi.walk import walk
from gradscope.record.facts import Cut, CutKind

MOST_CUTS = 4096
SOURCE_SEARCHES = (1, 2, 16, 256)  # the occurrences at which the graph behind a cut is walked
SOURCE_SEARCH_NODES = 20_000
MOST_PICTURES, PICTURE_NODES = 12, 200


class Cuts:
    def __init__(self, context: Context, clock: Clock, leaves: Leaves, snapshots: Snapshots, archive: Archive) -> None:
        self._cuts = context.record.cuts
        self._gaps = context.gaps
        self._thread = context.thread
        self._clock = clock
        self._leaves = leaves
        self._snapshots = snapshots
        self._archive = archive
        self._ids: dict[tuple[str, int], int] = {}
        self._pictures = 0
        self._detached_orders: dict[int, set[int]] = {}  # by cut: when the values that it last took were made
        self.computed = 0  # the cuts that took a computed value, and not a leaf's or a gradient's

    def cut(self, kind: CutKind, op: str, site: CallSite, tensors: list[Tensor]) -> int:
        """Note that values were taken from these tensors without their `grad_fn`, and give the cut's bit."""
        index = self._occur(kind, op, site)
        if index is None:
            return 0
        cut = self._cuts[index]
        if cut.count == 1:
            cut.evaluating = is_evaluating()
        for tensor in tensors:
            self._add_source(index, site, tensor)
        if kind in ("grad-mode", "sample"):
            switch = self._thread.grad_mode_switch
            cut.switch = switch.id if switch else None
        return 1 << index

    def extend(self, head: int, op: str, site: CallSite, weights: list[Tensor]) -> int:
        """Note that, with grad mode off, a further layer joins a value that the cut `head` has made."""
        index: int | None = head  # a deep model must not use up the cuts
        if len(self._cuts) < MOST_CUTS // 2 or ("grad-mode", site.id) in self._ids:
            index = self._occur("grad-mode", op, site)
        assert index is not None
        if index != head:
            self._cuts[index].head = head
        for weight in weights:
            self._add_source(index, site, weight)
        return 1 << index

    def escape(self, op: str, site: CallSite, tensor: Tensor, carried: int) -> None:
        """Note that a value left torch, as a Python number or a NumPy array."""
        if tensor.requires_grad:
            self.cut("escape", op, site, [tensor])
            return
        index = self._occur("escape", op, site)
        if index is not None and self._cuts[index].count in SOURCE_SEARCHES:
            self._cuts[index].after.update(cut_ids(carried))

    def gather(self, op: str, site: CallSite, tensor: Tensor, carried: int) -> int:
        """Note that a tensor was copied to every process, and give the bits of the copies."""
        if internals.grad_fn_of(tensor) is not None:
            return self.cut("gather", op, site, [tensor])
        earlier = [self._cuts[index] for index in cut_ids(carried & self.computed)]
        detaches = [cut for cut in earlier if cut.kind in ("detach", "data")]
        index = self._occur("gather", op, site) if detaches else None
        if index is None:
            return carried
        cut, latest = self._cuts[index], max(detaches, key=lambda detach: detach.order)
        cut.from_history, cut.graph = True, latest.graph
        cut.sources.update(latest.sources)
        return carried | 1 << index

    def nonfinite_constant(self, op: str, site: CallSite, is_confirmed: bool) -> int:
        """Note that an operation made NaN or inf out of finite constants, or may have. Gives its bit."""
        index = self._occur("nonfinite", op, site)
        if index is None:
            return 0
        cut = self._cuts[index]
        if is_confirmed or cut.count == 1:
            cut.unconfirmed = not is_confirmed
        return 1 << index

    def confirm(self, cut_bits: int) -> None:
        for index in cut_ids(cut_bits):
            self._cuts[index].unconfirmed = False

    def gradient(self, op: str, site: CallSite, reached: list[tuple[Leaf, Tensor]]) -> int:
        """Note that a backward call made gradients with no graph of their own, and give the cut's bit."""
        index = self._occur("gradient", op, site)
        if index is None:
            return 0
        cut = self._cuts[index]
        cut.from_history = True
        if cut.count <= 2:
            cut.sources.update(leaf.id for leaf, _ in reached)
        return 1 << index

    def note_sum(self, cut_bits: int, orders: set[int]) -> None:
        """Note that constants from these cuts were added to the values made at `orders`."""
        for index in cut_ids(cut_bits):
            if not orders.isdisjoint(self._detached_orders.get(index, ())):
                self._cuts[index].straight_through = True

    def note_fed_back(self, site: CallSite, cut_bits: int) -> None:
        """Note that a line was given only constants, which derive from these cuts of its own."""
        for index in cut_ids(cut_bits):
            self._cuts[index].fed_back = True
        site.cut_bits &= ~cut_bits  # once is enough

    def note_unfrozen(self, cut_bits: int, leaf: Leaf) -> None:
        for index in cut_ids(cut_bits):
            self._cuts[index].sources.discard(leaf.id)

    def leaves_behind(self, node: AutogradNode) -> list[int]:
        """The ids of the leaves that a node's result was computed from."""
        nodes = walk([node], SOURCE_SEARCH_NODES)
        if len(nodes) >= SOURCE_SEARCH_NODES:
            self._gaps.note("cut-sources")
        return [self._leaves.of(node.variable).id for node in nodes if type(node) is AccumulateGrad]

    def _occur(self, kind: CutKind, op: str, site: CallSite) -> int | None:
        """Count a cut that has just happened, and give its id; None when there is no room for it."""
        index = self._ids.get((kind, site.id))
        if index is None:
            if len(self._cuts) >= MOST_CUTS:
                message = f"the graph was cut at more than {MOST_CUTS:,} lines: later ones are not followed"
                self._gaps.note("cuts", message)
                return None
            index = self._ids[kind, site.id] = len(self._cuts)
            self._cuts.append(Cut(kind, op, site.id))
            site.cut_bits |= 1 << index
        cut = self._cuts[index]
        cut.order, cut.iteration = self._clock.order, self._clock.iteration
        cut.count += 1
        return index

    def _add_source(self, index: int, site: CallSite, tensor: Tensor) -> None:
        cut = self._cuts[index]
        if type(tensor) is Parameter and tensor.is_leaf:
            cut.sources.add(self._leaves.of(tensor).id)
            return
        node = internals.grad_fn_of(tensor)
        if node is None:
            base = internals.base_of(tensor)
            cut.sources.add(self._leaves.of(tensor if base is None else base).id)
            return
        cut.from_history = True
        self.computed |= 1 << index
        if cut.kind in ("detach", "data"):
            detached = [node]
            if node.name().startswith("Sub"):  # as in `x + (q - x).detach()`
                detached += [child for child, _ in node.next_functions]
            self._detached_orders[index] = {stamp.order for stamp in map(stamp_of, detached) if stamp}
        if cut.graph is None and site.stack.frames:
            self._draw(cut, node)
        if cut.count in SOURCE_SEARCHES:
            cut.sources.update(self.leaves_behind(node))

    def _draw(self, cut: Cut, node: AutogradNode) -> None:
        most = MOST_PICTURES
        if cut.kind in ("sample", "gather"):  # their rules need the graph, so other cuts must not use up the room
            most *= 2
        if self._pictures < most:
            self._pictures += 1
            graph = self._snapshots.graph_of(walk([node], PICTURE_NODES), [node], PICTURE_NODES)
            cut.graph = self._archive.keep(graph)
        elif cut.count == 1:
            self._gaps.note("graphs")
