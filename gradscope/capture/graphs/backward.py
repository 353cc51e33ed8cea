"""One backward call, from the walk before it to the accounting after it."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradscope.capture.core.stamps import Stamp, stamp_of
from gradscope.capture.graphs.snapshots import graph_of
from gradscope.capture.leaves.registry import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import PARENT_KEY, STAMP_KEY, AccumulateGrad, AutogradNode
from gradscope.capture.torchapi.walk import MOST_NODES, leading_to, walk
from gradscope.record.graph import Backward, Graph

if TYPE_CHECKING:
    from gradscope.capture.collectors.finiteness import Watch
    from gradscope.capture.session import Session

_site_of = attrgetter("site")


class BackwardCall:
    """Holds nodes and tensors, and so lives only as long as the call itself."""

    def __init__(
        self, session: Session, site: CallSite, call: Backward, outputs: Sequence[Any], inputs: Sequence[Any]
    ) -> None:
        self._session = session
        self.site = site
        self.call = call
        self.outputs = outputs
        self.inputs = inputs
        self.nested = internals.running_node() is not None  # in another call, and not merely beside it
        self.roots = [node for output in outputs if (node := _node_of(output)) is not None]
        self.nodes = walk(self.roots)
        self.kinds = list(map(type, self.nodes))
        if len(self.nodes) >= MOST_NODES:
            session.limit(
                "graph-nodes", f"a graph has more than {MOST_NODES:,} nodes: those farthest from the loss were left out"
            )
        self.stamps: list[Stamp] = []  # of the nodes that will run
        self.reached: list[tuple[Leaf, Tensor]] = []
        self.cuts = self.revisited = 0
        self.running = self._running_nodes()
        self._read_nodes()
        wanted = {id(one) for one in inputs}
        self.receivers = [pair for pair in self.reached if not inputs or id(pair[1]) in wanted]
        self.form = hash((tuple(self.kinds), tuple(map(_site_of, self.stamps))))
        self.compiled = any(kind.__name__ == internals.COMPILED_NODE for kind in set(self.kinds))
        self.watch: Watch | None = None
        self._graph: Graph | None = None

    def graph(self) -> Graph:
        if self._graph is None:
            self._graph = graph_of(self._session, self.nodes, self.roots)
        return self._graph

    def kept(self) -> Backward:
        """The call with its own graph, for a fact to refer to."""
        self._session.archive.keep_recent()
        return replace(self.call, graph=self._session.archive.keep(self.graph()))

    def note_ran(self, after: int = -1) -> None:
        """The engine runs the newest nodes first, so a call that failed has run those made `after` the culprit."""
        freed = None if self.call.retain_graph else (self.site, self.call.iteration)
        for stamp in self.stamps if after < 0 else [one for one in self.stamps if one.order > after]:
            site = stamp.site
            if stamp.visits:
                site.rewalked += 1
            else:
                site.walked += 1
            stamp.visits += 1
            if freed:
                stamp.freed, stamp.token = freed, site.freed

    def _running_nodes(self) -> set[AutogradNode] | None:
        """With `inputs`, only the nodes that lead to them run, and only those are freed."""
        if not self.inputs:
            return None
        wanted = {id(one) for one in self.inputs}
        edges = {(node, 0) for node in self.nodes if type(node) is AccumulateGrad and id(node.variable) in wanted}
        edges |= {(node, one.output_nr) for one in self.inputs if (node := _node_of(one)) is not None}
        return leading_to(self.nodes, edges)

    def _read_nodes(self) -> None:
        session, running, stamps = self._session, self.running, self.stamps
        nested, phase = self.nested, session.clock.phase
        marks = 0
        for node in self.nodes:
            metadata = node.metadata
            if nested:
                metadata.pop(PARENT_KEY, None)  # it would keep the outer graph's activations alive
            stamp = metadata.get(STAMP_KEY)
            if type(node) is AccumulateGrad:
                tensor = node.variable
                leaf = session.leaves.of(tensor)
                self.reached.append((leaf, tensor))
                marks |= leaf.value.cuts
                if type(stamp) is Stamp and not stamp.visits:
                    stamp.visits = 1
                    stamp.site.accumulators += 1
                continue
            if type(stamp) is not Stamp:
                stamp = session.anomaly.stamp_late(node)
            elif stamp.phase is not phase:
                session.anomaly.own(stamp)
            marks |= stamp.cuts
            if running is None or node in running:
                stamps.append(stamp)
                if stamp.visits:
                    self.revisited += 1
        for output in self.outputs:
            if isinstance(output, Tensor) and output.is_leaf and output.requires_grad:
                self.reached.append((session.leaves.of(output), output))
                marks |= self.reached[-1][0].value.cuts
        self.cuts = marks

    def is_scaled(self) -> bool:
        """Whether a GradScaler multiplied the loss."""
        return any(stamp and "scaler" in stamp.site.stack.within for stamp in map(stamp_of, self.nodes[:4]))


def _node_of(value: object) -> AutogradNode | None:
    if isinstance(value, GradientEdge):
        return value.node
    return value.grad_fn if isinstance(value, Tensor) else None
