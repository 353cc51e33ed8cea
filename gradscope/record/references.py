"""Checks that every index in a record points at something, which the types alone cannot say."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from msgspec import Struct

from gradscope.record import facts
from gradscope.record.graph import Graph
from gradscope.record.model import Record

_References = Callable[[Any], Iterator[tuple[str, int]]]

# Each names the list of `Record` that it indexes.
_ALIASES = {"StackId": "stacks", "ParameterId": "parameters", "CutId": "cuts"}
_PLAIN_FIELDS = {"graph": "graphs", "optimizer": "optimizers", "optimizers": "optimizers"}


def check_references(record: Record) -> None:
    """Raises ValueError at the first index that is out of range."""
    for table, index in _references_in(Record)(record):
        _check(table, index, len(getattr(record, table)))
    for graph in record.graphs:
        _check_nodes(graph, *graph.roots, *(source for node in graph.nodes for source in node.inputs))
    incidents: list[facts.Failure | facts.Nonfinite | facts.HiddenWrite]
    incidents = [*record.failures, *record.nonfinite, *record.hidden_writes]
    for incident in incidents:
        if incident.backward and incident.backward.graph is not None:
            searched = incident.operands if isinstance(incident, facts.Nonfinite) else {}
            _check_nodes(record.graphs[incident.backward.graph], incident.node, *searched)
    for flow in record.flows:
        nodes = [] if flow.backward.graph is None else record.graphs[flow.backward.graph].nodes
        if not len(nodes) == len(flow.received) == len(flow.passed):
            raise ValueError("the gradients that it holds do not match their graph")
    for operation in record.compiled:
        for source in filter(None, operation.inputs):
            _check("compiled", source, len(record.compiled))


def _check_nodes(graph: Graph, *indices: int | None) -> None:
    for index in indices:
        if index is not None:
            _check("a graph's nodes", index, len(graph.nodes))


def _check(table: str, index: int, length: int) -> None:
    if not 0 <= index < length:
        raise ValueError(f"it refers to entry {index} of {table}, which has {length}")


@cache
def _references_in(struct: type[Struct]) -> _References:
    marked = {alias: Annotated[int, table] for alias, table in _ALIASES.items()}
    hints = get_type_hints(struct, {**vars(sys.modules[struct.__module__]), **marked}, {}, include_extras=True)
    fields = {name: found for name, hint in hints.items() if (found := _finder(hint, _PLAIN_FIELDS.get(name)))}
    return lambda value: (pair for name, found in fields.items() for pair in found(getattr(value, name)))


def _finder(hint: Any, table: str | None) -> _References | None:
    """What lists the references in a value of this type, or None if it cannot hold any."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _finder(int, arguments[1])
    if hint is int and table:
        return lambda index: iter([(table, index)])
    if origin is None:
        return _references_in(hint) if isinstance(hint, type) and issubclass(hint, Struct) else None
    parts = [_finder(argument, table) for argument in arguments]
    first = next(filter(None, parts), None)
    if first is None:
        return None
    if origin is dict:
        return lambda mapping: (pair for item in mapping.items() for pair in _in_positions(parts, item))
    if origin is tuple and ... not in arguments:
        return lambda values: _in_positions(parts, values)
    if origin in (list, set, tuple):
        return lambda values: (pair for value in values for pair in first(value))
    return lambda value: iter(()) if value is None else first(value)


def _in_positions(finders: list[_References | None], values: tuple[Any, ...]) -> Iterator[tuple[str, int]]:
    for found, value in zip(finders, values, strict=True):
        if found:
            yield from found(value)
