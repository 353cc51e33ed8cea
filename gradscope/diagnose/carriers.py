"""Finds the variable, attribute or container through which an old graph gets into a new one."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import cached_property

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence, readable
from gradscope.record.facts import Crossing, Name
from gradscope.record.graph import Backward, Graph
from gradscope.record.places import Span, StackId
from gradscope.source.flow import Step
from gradscope.source.syntax import assigned, contains, reads

MOST_EDGES = 64


@dataclass(frozen=True)
class MixedGraph:
    """The graph of a backward call that holds nodes from before its iteration."""

    call: Backward
    graph: Graph
    culprit: int  # the old node that is at fault

    @cached_property
    def old(self) -> set[int]:
        return {index for index, node in enumerate(self.graph.nodes) if node.age or node.freed_by is not None}

    @cached_property
    def fresh(self) -> list[int]:
        """The operations of this iteration."""
        return [
            index for index, node in enumerate(self.graph.nodes) if index not in self.old and node.parameter is None
        ]

    @cached_property
    def edges(self) -> list[tuple[int, int]]:
        """Every edge from a new consumer to an old producer."""
        edges = graphs.border(self.graph, self.old)
        return [(new, old) for new, old in edges if self.graph.nodes[old].parameter is None]

    @cached_property
    def entry(self) -> tuple[int | None, int]:
        """The edge that leads to the culprit. It has no consumer where the loss itself is old."""
        return graphs.entry_towards(self.graph, self.edges, self.culprit)


@dataclass(frozen=True)
class Carrier:
    made: StackId
    entered: StackId
    name: str
    names: list[str]  # every known spelling, with indices
    entry: Span | None  # where the new graph's code spells it
    store: Step | None  # the statement that makes it outlive its iteration
    crossings: list[Crossing]
    from_outside: bool  # it was not made by the loop that needs it


def runs_in_loop_of(evidence: Evidence, stack: StackId, call: StackId) -> bool:
    """Whether code runs in the innermost loop around a backward call."""
    frames, call_frames = evidence.stack(stack).frames, evidence.stack(call).frames
    loops = evidence.source.loops(call_frames)
    if loops:
        return any(loop is loops[-1][1] for _, loop in evidence.source.loops(frames))
    return frames[:1] == call_frames[:1]  # the loop is a framework's


def share_a_loop(evidence: Evidence, first: StackId | None, second: StackId) -> bool:
    """Whether two calls run in the same run of some loop, so that they alternate."""
    loops = evidence.source.loops(evidence.stack(first).frames)
    return any(loop in loops for loop in evidence.source.loops(evidence.stack(second).frames))


def carrier_of(evidence: Evidence, mixed: MixedGraph) -> Carrier:
    consumer, producer = mixed.entry
    made = mixed.graph.nodes[producer].stack
    entered = mixed.call.stack if consumer is None else mixed.graph.nodes[consumer].stack
    crossings = _crossings(evidence, mixed, made, entered)
    found = _read_names(evidence, crossings[0]) if crossings else []
    name, entry = evidence.spoken_name(found, entered, outermost=True)
    spellings = [readable(known.text) for known in found]
    outside = not runs_in_loop_of(evidence, made, mixed.call.stack)
    store = evidence.store(made, spellings or evidence.names_at(entered))
    if store is not None and _is_local(evidence, store, mixed.call, entry is not None, outside):
        store = None

    binding = evidence.binding(made)
    if store is not None:
        name = store.target
    elif binding is not None:
        is_spelled = any(binding.target in re.split(r"\W", spelling) for spelling in spellings)
        if not name or (entry is None and is_spelled):
            name = binding.target
    others = [
        evidence.spoken_name(_read_names(evidence, crossing), crossing.entered, outermost=True)[0]
        for crossing in crossings
    ]
    return Carrier(made, entered, name, [*others, *spellings], entry, store, crossings, outside)


def _read_names(evidence: Evidence, crossing: Crossing) -> list[Name]:
    """A crossing's names, but for those that the running statement only assigns: they still hold an earlier result."""
    frames = evidence.stack(crossing.entered).frames

    def is_only_assigned(name: Name) -> bool:
        statement = evidence.source.statement_at(frames[name.frame]) if name.frame < len(frames) else None
        variable = name.text.partition("[")[0]
        return isinstance(statement, ast.Assign) and variable in assigned(statement) and not reads(statement, variable)

    return [name for name in crossing.names if not is_only_assigned(name)] or list(crossing.names)


def _crossings(evidence: Evidence, mixed: MixedGraph, made: StackId, entered: StackId) -> list[Crossing]:
    """The recorded crossings along this graph's edges, with the culprit's first."""
    nodes = mixed.graph.nodes
    pairs = [(made, entered), *((nodes[old].stack, nodes[new].stack) for new, old in mixed.edges[:MOST_EDGES])]
    known = {(crossing.made, crossing.entered): crossing for crossing in evidence.record.crossings}
    along_edges = [known[pair] for pair in dict.fromkeys(pairs) if pair in known]
    return along_edges or [crossing for crossing in evidence.record.crossings if crossing.entered == entered]


def _is_local(evidence: Evidence, store: Step, call: Backward, has_name: bool, outside: bool) -> bool:
    """Whether a store only builds up a value, which some other name then keeps."""
    if store.kind == "accumulate" and has_name and "." not in store.target:
        return True
    if not store.target.isidentifier():
        return False
    if outside:
        return True
    function = evidence.source.function_at(store.span)
    if function is None or not has_name or store.target not in assigned(function):
        return False
    return not any(contains(function, loop) for _, loop in evidence.source.loops(evidence.stack(call.stack).frames))
