"""The record's list of exceptions: each one once, however often it is raised or passed on."""

from __future__ import annotations

from typing import NamedTuple

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.graphs.archive import Archive
from gradscope.process.tracebacks import exception_chain
from gradscope.record.facts import Failure
from gradscope.record.graph import Graph

MOST_FAILURES = 32
LONGEST_MESSAGE = 4000


class _Latest(NamedTuple):
    failure: Failure
    error_id: int
    nodes_made: int


class FailureLog:
    def __init__(self, context: Context, clock: Clock, archive: Archive) -> None:
        self._failures = context.record.failures
        self._graphs = context.record.graphs
        self._gaps = context.gaps
        self._clock = clock
        self._archive = archive
        self._latest: _Latest | None = None
        self._last_graph: int | None = None

    def open(self, error: BaseException, stack: int, op: str) -> Failure | None:
        """Add a failure for the caller to fill in; None when this exception, or one like it, is already known."""
        latest = self._latest
        if latest and latest.error_id == id(error) and _matches(latest.failure, error):
            is_passing_through = latest.failure.stack != stack or latest.nodes_made == self._clock.nodes
            if is_passing_through:
                return None
        for failure in self._failures:
            if failure.stack == stack and _matches(failure, error):
                failure.count += 1
                self._latest = _Latest(failure, id(error), self._clock.nodes)
                return None
        if self.is_full():
            self._gaps.note("failures")
            self._failures.pop()
        failure = Failure(type(error).__name__, _message(error), stack, self._clock.iteration, op)
        self._failures.append(failure)
        self._latest = _Latest(failure, id(error), self._clock.nodes)
        return failure

    def is_full(self) -> bool:
        """Whether each new failure takes the place of the one before."""
        return len(self._failures) == MOST_FAILURES

    def keep_graph(self, graph: Graph) -> int:
        """Keep the latest failure's graph. Once the list is full, it too takes the place of the one before."""
        if not self.is_full():
            return self._archive.keep(graph)
        if self._last_graph is None:
            self._last_graph = len(self._graphs)
            self._graphs.append(graph)
        self._graphs[self._last_graph] = graph
        return self._last_graph

    def cause_of(self, error: BaseException) -> Failure | None:
        """The known failure behind the exception that ended the script."""
        if isinstance(error, SystemExit):
            if error.code in (0, None):
                return None
            if self._latest and self._latest.nodes_made == self._clock.nodes:
                return self._latest.failure  # a worker may catch the error, hand it on and exit
        chain = exception_chain(error)
        for failure in reversed(self._failures):
            if any(_matches(failure, link) for link in chain):
                return failure
        return None


def _message(error: BaseException) -> str:
    return str(error)[:LONGEST_MESSAGE].encode(errors="replace").decode()


def _matches(failure: Failure, error: BaseException) -> bool:
    return failure.error == type(error).__name__ and failure.message == _message(error)
