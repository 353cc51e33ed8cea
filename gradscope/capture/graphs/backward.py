"""One backward call, from the walk before it to the accounting after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.stamps import Stamp, Stamps, stamp_of
from gradscope.capture.gaps import GapLog
from gradscope.capture.graphs.archive import Archive
from gradscope.capture.graphs.snapshots import Snapshots
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.state import Leaf, Value
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.internals import PARENT_KEY, STAMP_KEY, AccumulateGrad, AutogradNode
from gradscope.capture.torchapi.walk import MOST_NODES, leading_to, walk
from gradscope.record.graph import Backward, Graph

_site_of, _is_in_scaler, _name_of = attrgetter("site"), attrgetter("site.in_scaler"), attrgetter("__name__")
_NODES_OF_SCALING = 4  # from the root


class ReadGradients(Struct):
    """The gradients that can be read, with their leaves and their norms."""

    leaves: list[Leaf | None]
    gradients: list[Tensor]
    norms: list[float]


class BackwardCall:
    """What collectors know of one call. It holds nodes and tensors, and so lives only as long as the call itself."""

    def __init__(
        self,
        snapshots: Snapshots,
        archive: Archive,
        site: CallSite,
        facts: Backward,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
    ) -> None:
        self._snapshots = snapshots
        self._archive = archive
        self.site = site
        self.facts = facts
        self.outputs = outputs
        self.inputs = inputs
        self.seeds: Any = None  # the `gradient` or `grad_outputs` argument
        self.nested = internals.running_node() is not None  # within another call, as in a reentrant checkpoint
        self.is_on_cpu = True
        self.roots: list[AutogradNode] = []
        for output in outputs:
            if isinstance(output, Tensor) and not output.is_cpu:
                self.is_on_cpu = False
            if (node := _node_of(output)) is not None:
                self.roots.append(node)
        self.nodes = walk(self.roots)
        self.kinds = list(map(type, self.nodes))
        self.compiled = internals.COMPILED_NODE in map(_name_of, set(self.kinds))
        self.running = self._running_nodes() if inputs else None  # None when all of them run
        self.stamps: list[Stamp] = []  # of the nodes that will run
        self.reached: list[tuple[Leaf, Tensor]] = []  # the leaves of the graph
        self.receivers: list[tuple[Leaf, Tensor]] = []  # those that get a gradient
        # Those of the calls within it. Held weakly: a checkpoint's copies of its inputs must die with their gradients.
        self.nested_receivers: list[tuple[Leaf, Value]] = []
        self.cut_bits = 0  # of the graph's constants and leaves
        self.revisited = 0  # nodes that an earlier call ran through
        self.survivors = 0  # nodes that an earlier iteration made
        self.form = 0  # equal for calls whose graphs have the same operations from the same lines
        self.number = 0  # among the calls of its line
        self.is_routine = False  # it fills the leaves of its line's previous call, and its number is no power of two
        self.gradients: list[tuple[Leaf | None, Tensor]] = []  # once it has run: the filled `.grad`s, or its results
        self.cleanups: list[Callable[[], object]] = []  # run when the call is over, however it ends
        self.is_under_compiled_autograd = internals.is_compiled_autograd_on()
        self._graph: Graph | None = None
        self._losses: list[complex] | None = None
        self._loss_scale = 1.0
        self._norms: ReadGradients | None = None

    def hook(self, node: AutogradNode, after_node: Callable[[Any, Any], None]) -> None:
        """Call a function with a node's results and with the gradients that it received, in this call only."""
        if not self.is_under_compiled_autograd:  # it would compile the hooks into its graph
            self.cleanups.append(node.register_hook(after_node).remove)

    def graph(self) -> Graph:
        if self._graph is None:
            self._graph = self._snapshots.graph_of(self.nodes, self.roots)
        return self._graph

    def keep(self) -> Backward:
        """Put the call's own graph into the record, for a fact to refer to."""
        self._archive.keep_recent()
        return replace(self.facts, graph=self._archive.keep(self.graph()))

    def losses(self) -> list[complex]:
        """The sum of each output that can be read. All collectors share one read."""
        if self._losses is None:
            self._losses = []  # if the read fails, it is not tried again
            if not internals.is_transformed():
                self._read_losses()
        return self._losses

    def loss_scale(self) -> float:
        """The factor by which a GradScaler multiplied the loss, or 1. `losses` and `gradient_norms` include it."""
        if self._losses is None:
            self.losses()
        return self._loss_scale

    def gradient_norms(self) -> ReadGradients:
        """All collectors share one read."""
        if self._norms is None:
            leaves, gradients = self._readable_gradients()
            self._norms = ReadGradients(leaves, gradients, readback.norms(gradients))
        return self._norms

    def is_scaled(self) -> bool:
        """Whether a GradScaler multiplied the loss."""
        return any(map(_is_in_scaler, self.stamps[:_NODES_OF_SCALING]))

    def note_ran(self, after: int | None = None) -> None:
        """Count the visit to each node. The newest run first, so a failed call has run those made `after` the fault."""
        freed = None if self.facts.retain_graph else (self.site, self.facts.iteration)
        stamps = self.stamps
        if after is not None:
            stamps = [stamp for stamp in stamps if stamp.order > after]
        for stamp in stamps:
            site = stamp.site
            if stamp.visits:
                site.rewalked += 1
                stamp.visits += 1
            else:
                site.walked += 1
                stamp.visits = 1
            if freed:
                stamp.freed = freed
                stamp.token = site.freed

    def adopt_nested_receivers(self) -> list[Leaf]:
        """Once the call is over, add those that are still alive to its own receivers. Returns the others."""
        dead = []
        for leaf, value in self.nested_receivers:
            tensor = value.tensor()
            if tensor is None:
                dead.append(leaf)
            else:
                self.receivers.append((leaf, tensor))
        return dead

    def _read_losses(self) -> None:
        factor = self._scale_factor() if self.is_scaled() else []
        if not factor and (loss := readback.single_loss_on_cpu(self.outputs)) is not None:
            self._losses = [loss]
            return
        totals = readback.sums_on_device(self.outputs)
        numbers = readback.read(totals + factor)
        self._losses, scales = numbers[: len(totals)], numbers[len(totals) :]
        if scales and 0 < scales[0] < math.inf:
            self._loss_scale = scales[0]

    def _scale_factor(self) -> list[Tensor]:
        """The scale that a GradScaler's multiplication has saved, if there is one."""
        for node in self.nodes[:_NODES_OF_SCALING]:
            stamp = stamp_of(node)
            if stamp and stamp.site.in_scaler:
                for slot, tensor in self._snapshots.saved_tensors(node):
                    if slot == "other":
                        return readback.sums_on_device([tensor])
        return []

    def _running_nodes(self) -> set[AutogradNode]:
        """With `inputs`, find the nodes that lead to them: only those run, and only those are freed."""
        wanted = set(map(id, self.inputs))
        edges = {(node, 0) for node in self.nodes if type(node) is AccumulateGrad and id(node.variable) in wanted}
        edges |= {(node, target.output_nr) for target in self.inputs if (node := _node_of(target)) is not None}
        return leading_to(self.nodes, edges)

    def _readable_gradients(self) -> tuple[list[Leaf | None], list[Tensor]]:
        leaves: list[Leaf | None] = []
        gradients: list[Tensor] = []
        if internals.is_transformed():
            return leaves, gradients
        is_stored = self.facts.kind == "backward"  # what `autograd.grad` returns may be batched
        for leaf, gradient in self.gradients:
            was_plain = is_stored and leaf is not None and leaf.has_plain_gradients
            if not was_plain or not gradient.is_cpu or gradient.requires_grad or gradient.is_sparse:
                values = readback.readable(gradient)
                if values is None or not values.numel():
                    continue
                if is_stored and leaf is not None:
                    leaf.has_plain_gradients = values is gradient and leaf.facts.instances == 1
                gradient = values
            leaves.append(leaf)
            gradients.append(gradient)
        return leaves, gradients


class GraphWalker:
    """Walks the graph of a backward call before it runs."""

    def __init__(
        self, gaps: GapLog, clock: Clock, stamps: Stamps, leaves: Leaves, snapshots: Snapshots, archive: Archive
    ) -> None:
        self._gaps = gaps
        self._clock = clock
        self._stamps = stamps
        self._leaves = leaves
        self._snapshots = snapshots
        self._archive = archive

    def walk(self, site: CallSite, facts: Backward, outputs: Sequence[Any], inputs: Sequence[Any]) -> BackwardCall:
        call = BackwardCall(self._snapshots, self._archive, site, facts, outputs, inputs)
        if len(call.nodes) >= MOST_NODES:
            message = f"a graph has more than {MOST_NODES:,} nodes: those farthest from the loss were left out"
            self._gaps.note("graph-nodes", message)
        self._read_nodes(call)
        for output in outputs:
            if isinstance(output, Tensor) and output.is_leaf and output.requires_grad:
                leaf = self._leaves.of(output)
                call.reached.append((leaf, output))
                call.cut_bits |= leaf.value.cut_bits
        if inputs:
            wanted = set(map(id, inputs))
            call.receivers = [(leaf, tensor) for leaf, tensor in call.reached if id(tensor) in wanted]
        else:
            call.receivers = call.reached.copy()
        call.form = hash((tuple(call.kinds), tuple(map(_site_of, call.stamps))))
        return call

    def _read_nodes(self, call: BackwardCall) -> None:
        stamps, phase = call.stamps, self._clock.phase
        if call.nested:
            for node in call.nodes:
                node.metadata.pop(PARENT_KEY, None)  # it would keep the outer graph's activations alive
        for node in call.nodes:
            stamp = node.metadata.get(STAMP_KEY)
            if type(node) is AccumulateGrad:
                self._read_leaf(call, node.variable, stamp)
            elif type(stamp) is Stamp and stamp.phase is phase and not (stamp.visits or stamp.cut_bits):
                stamps.append(stamp)
            else:
                stamps.append(self._read_unusual_node(call, node, stamp))
        if call.running is not None:
            computing = [node for node in call.nodes if type(node) is not AccumulateGrad]
            call.stamps = list(compress(stamps, map(call.running.__contains__, computing)))

    def _read_leaf(self, call: BackwardCall, tensor: Tensor, stamp: object) -> None:
        leaf = self._leaves.of(tensor)
        if leaf.is_sharded:
            call.reached += _shards_of(leaf)
        else:
            call.reached.append((leaf, tensor))
        call.cut_bits |= leaf.value.cut_bits
        if type(stamp) is Stamp and not stamp.visits:
            stamp.visits, stamp.token = 1, stamp.site.accumulating  # it saves nothing
            stamp.site.accumulators += 1

    def _read_unusual_node(self, call: BackwardCall, node: AutogradNode, stamp: Any) -> Stamp:
        phase = self._clock.phase
        if type(stamp) is not Stamp:
            return self._stamps.stamp_late(node)
        if stamp.phase is not phase:
            self._stamps.adopt(stamp)
            call.survivors += stamp.phase.iteration != phase.iteration
        call.cut_bits |= stamp.cut_bits
        if stamp.visits and (call.running is None or node in call.running):
            call.revisited += 1
        return stamp


def _shards_of(leaf: Leaf) -> list[tuple[Leaf, Tensor]]:
    """The local shards that get the gradient of a parameter which FSDP has gathered."""
    return [(shard, tensor) for shard in leaf.parts or [leaf] if (tensor := shard.value.tensor()) is not None]


def _node_of(value: object) -> AutogradNode | None:
    if isinstance(value, GradientEdge):
        return value.node
    return value.grad_fn if isinstance(value, Tensor) else None
