"""Decides which graphs the record keeps: the first and last iterations', and those behind a fact."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from gradscope.capture.core.context import Context
from gradscope.record.graph import Backward, Graph

FIRST_ITERATIONS = 3
LAST_ITERATIONS = 2
CALLS_PER_ITERATION = 16
REMEMBERED_GRAPHS = 8
NODES_PER_CALL = 20  # what describing a graph costs beside its nodes
FREE_NODES = 30_000
WALKED_PER_DESCRIBED = 50  # beyond the free nodes, this keeps the cost of describing graphs small


class Archive:
    def __init__(self, context: Context, wanted: tuple[int, ...]) -> None:
        self._record = context.record
        self._gaps = context.gaps
        self._wanted = {*range(1, FIRST_ITERATIONS + 1), *wanted}
        self._remembered: dict[tuple[int, int | None], Graph] = {}
        self._kept: dict[int, int] = {}
        self._recent: dict[int, list[tuple[Backward, Graph]]] = {}
        self._walked = self._described = 0
        self.input_sizes = 0  # of the constants since the last backward call; tells graphs of one form apart

    def note(self, call: Backward, form: int, nodes: int, describe: Callable[[], Graph], is_first: bool) -> None:
        """Remember a call's graph for now. That of a line's first call, or of a wanted iteration, is kept for good."""
        sizes, self.input_sizes = self.input_sizes, 0
        self._walked += nodes + NODES_PER_CALL
        calls = self._recent.get(call.iteration, [])
        if len(calls) >= CALLS_PER_ITERATION and not is_first:
            self._gaps.note("graphs")
            return
        wanted = is_first or call.iteration in self._wanted
        graph = self._recall(form, sizes)
        if graph is None and (wanted or self._described <= FREE_NODES + self._walked // WALKED_PER_DESCRIBED):
            graph = self._remember(form, sizes, describe())
            self._described += nodes + NODES_PER_CALL
        elif graph is None:
            self._gaps.note("graphs")
            graph = self._recall(form, None) or self._without_sizes(form)
            if graph is None:
                return
        if wanted:
            call.graph = self.keep(graph)
        if call.iteration in self._wanted:
            self._record.backwards.append(call)
        self._recent[call.iteration] = [*calls, (call, graph)]
        if len(self._recent) > LAST_ITERATIONS:
            del self._recent[next(iter(self._recent))]

    def _recall(self, form: int, sizes: int | None) -> Graph | None:
        graph = self._remembered.pop((form, sizes), None)
        return graph and self._remember(form, sizes, graph)

    def _remember(self, form: int, sizes: int | None, graph: Graph) -> Graph:
        self._remembered[form, sizes] = graph
        if len(self._remembered) > REMEMBERED_GRAPHS:
            del self._remembered[next(iter(self._remembered))]
        return graph

    def _without_sizes(self, form: int) -> Graph | None:
        """Make a graph with no shapes that stands for all of one form, for when every batch has another size."""
        like = next((graph for (known, _), graph in self._remembered.items() if known == form), None)
        if like is None:
            return None
        nodes = [replace(node, shape=None, saved=()) if node.parameter is None else node for node in like.nodes]
        return self._remember(form, None, replace(like, nodes=nodes))

    def keep(self, graph: Graph) -> int:
        graphs = self._record.graphs
        index = self._kept.setdefault(id(graph), len(graphs))
        if index == len(graphs):
            graphs.append(graph)
        return index

    def merge_iterations(self) -> None:
        """Count all that was taken for several iterations as the first."""
        for call in self._record.backwards:
            call.iteration = 1
        self._recent.clear()

    def keep_recent(self) -> None:
        """Keep the latest iterations for good, since a fact refers to them."""
        for iteration, calls in self._recent.items():
            if iteration not in self._wanted:
                self._wanted.add(iteration)
                self._record.backwards += [replace(call, graph=self.keep(graph)) for call, graph in calls]

    def so_far(self) -> tuple[list[Graph], list[Backward]]:
        graphs, calls, indices = list(self._record.graphs), list(self._record.backwards), dict(self._kept)
        for iteration, recent in self._recent.items():
            if iteration in self._wanted:
                continue
            for call, graph in recent:
                if indices.setdefault(id(graph), len(graphs)) == len(graphs):
                    graphs.append(graph)
                calls.append(replace(call, graph=indices[id(graph)]))
        return graphs, sorted(calls, key=lambda call: call.iteration)
