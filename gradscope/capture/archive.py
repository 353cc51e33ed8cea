"""Decides which graphs the record keeps: the first and last iterations', and those behind a fact."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from gradscope.record.graph import Backward, Graph
from gradscope.record.model import Record

FIRST_ITERATIONS = 3
CALLS_PER_ITERATION = 16
REMEMBERED_SHAPES = 8
FREE_NODES = 30_000
WALKED_PER_DESCRIBED = 50  # beyond the free nodes, this keeps the cost of describing graphs small


class Archive:
    def __init__(self, record: Record, wanted: tuple[int, ...]) -> None:
        self._record = record
        self._wanted = {*range(1, FIRST_ITERATIONS + 1), *wanted}
        self._by_signature: dict[int, Graph] = {}
        self._kept: dict[int, int] = {}
        self._recent: dict[int, list[tuple[Backward, Graph]]] = {}
        self._walked = self._described = 0

    def note(self, call: Backward, signature: int, size: int, describe: Callable[[], Graph], first: bool) -> None:
        """`first` says that no call of this line has been seen, so that its graph is worth keeping."""
        self._walked += size
        calls = self._recent.get(call.iteration, [])
        if len(calls) >= CALLS_PER_ITERATION and not first:
            return
        wanted = first or call.iteration in self._wanted
        graph = self._by_signature.pop(signature, None)
        if graph is None:
            if not (wanted or calls) and self._described > FREE_NODES + self._walked // WALKED_PER_DESCRIBED:
                return
            graph = describe()
            self._described += size
        self._by_signature[signature] = graph
        if len(self._by_signature) > REMEMBERED_SHAPES:
            del self._by_signature[next(iter(self._by_signature))]
        if wanted:
            call.graph = self.keep(graph)
        if call.iteration in self._wanted:
            self._record.backwards.append(call)
        self._recent[call.iteration] = [*calls, (call, graph)]
        if len(self._recent) > 2:
            del self._recent[next(iter(self._recent))]

    def keep(self, graph: Graph) -> int:
        graphs = self._record.graphs
        index = self._kept.setdefault(id(graph), len(graphs))
        if index == len(graphs):
            graphs.append(graph)
        return index

    def merge_iterations(self) -> None:
        """What was taken for several iterations was all the first."""
        for call in self._record.backwards:
            call.iteration = 1
        self._recent.clear()

    def keep_recent(self) -> None:
        """Something happened in these iterations, so they stay."""
        for iteration, calls in self._recent.items():
            if iteration not in self._wanted:
                self._wanted.add(iteration)
                self._record.backwards += [replace(call, graph=self.keep(graph)) for call, graph in calls]

    def so_far(self) -> tuple[list[Graph], list[Backward]]:
        graphs, calls, indices = list(self._record.graphs), list(self._record.backwards), dict(self._kept)
        for iteration, recent in self._recent.items():
            for call, graph in () if iteration in self._wanted else recent:
                if indices.setdefault(id(graph), len(graphs)) == len(graphs):
                    graphs.append(graph)
                calls.append(replace(call, graph=indices[id(graph)]))
        return graphs, sorted(calls, key=lambda call: call.iteration)
