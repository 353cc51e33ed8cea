"""A graph regrouped by calls into torch, which is how its author thinks of it: one `linear` is up to four nodes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

from gradscope.ops import Trait, of_node
from gradscope.record.graph import Graph, Node, ParameterId, Saved, Shape
from gradscope.record.model import Record
from gradscope.record.places import StackId
from gradscope.source.files import Source
from gradscope.source.variables import VariableNames

_LEAF = "AccumulateGrad"
# Which node of a call stands for it: the one that matches the latest of these, or else one that does not just reshape.
_TELLING = (re.compile("^(Addmm|Baddbmm|Bmm|Convolution|Mm|Mv)"), re.compile("Attention|Rnn"))
_MOST_STEPS_OF_ONE_OPERATION = 2  # such as a product and its bias


@dataclass(slots=True)
class Call:
    nodes: list[int]
    face: Node  # the node that stands for it
    shape: Shape | None = None
    inputs: list[int] = field(default_factory=list)  # earlier calls
    parameters: list[ParameterId] = field(default_factory=list)
    computations: int = 0  # its nodes that do more than reshape
    singled_out: bool = False  # a finding points at `face`
    variable: str = ""  # the user's name for its result

    @property
    def is_composite(self) -> bool:
        """No node can stand for it, as in attention."""
        return self.computations > _MOST_STEPS_OF_ONE_OPERATION and not self.singled_out


def group_calls(
    graph: Graph, variant: Callable[[int], Hashable] = lambda _: None, shown_leaves: Iterable[int] = ()
) -> list[Call]:
    """
    The calls in order of time. Nodes whose `variant` differs are kept apart.

    A leaf is named inside the calls that use it, since long edges from shared weights make layout several times slower.
    """
    nodes = graph.nodes
    shown = {*shown_leaves, *graph.roots}
    calls: list[Call] = []
    by_key: dict[Hashable, int] = {}
    owner = [-1] * len(nodes)
    for index in _in_order_of_time(nodes):
        node = nodes[index]
        is_leaf = node.op == _LEAF
        if is_leaf and index not in shown:
            continue
        # A node that was made outside a trace has no order, and so belongs to no known call.
        key = index if is_leaf or not node.order else (node.order, node.stack, node.age, variant(index))
        own = owner[index] = by_key.setdefault(key, len(calls))
        if own == len(calls):
            calls.append(Call([], node))
        call = calls[own]
        if call.nodes and _telling(node.op) >= _telling(call.face.op):
            call.face = node
        call.nodes.append(index)
        call.computations += _telling(node.op) > 0
        if node.shape is not None:
            call.shape = node.shape
        if node.parameter is not None:
            call.parameters.append(node.parameter)
        for source in node.inputs:
            if 0 <= owner[source] < own:
                call.inputs.append(owner[source])
            elif (parameter := nodes[source].parameter) is not None:
                call.parameters.append(parameter)
    return calls


def name_results(calls: Iterable[Call], graph: Graph, record: Record) -> None:
    """Give each call the name of the variable that its result goes to, in the outermost function that names it."""
    names = VariableNames(Source(record.sources), record.stacks).in_graph(graph)
    for call in calls:
        named = [names[index][-1] for index in call.nodes if index in names]
        call.variable = ", ".join(dict.fromkeys(named))


@cache
def _telling(op: str) -> int:
    ranks = [rank for rank, pattern in enumerate(_TELLING, 2) if pattern.search(op)]
    return max(ranks, default=0 if of_node(op).has(Trait.VIEW | Trait.REARRANGES) else 1)


def _in_order_of_time(nodes: Sequence[Node]) -> list[int]:
    """Every node after its inputs, and otherwise by `order`."""
    ordered: list[int] = []
    entered = bytearray(len(nodes))
    for start in sorted(range(len(nodes)), key=lambda index: nodes[index].order):
        pending = [start]
        while pending:
            index = pending.pop()
            if index < 0:
                ordered.append(~index)
            elif not entered[index]:
                entered[index] = True
                pending.append(~index)
                pending += nodes[index].inputs[::-1]
    return ordered


@dataclass
class Tally:
    """What the calls of one box add up to."""

    first: Call
    last: Call
    calls: int = 0
    nodes: int = 0
    operations: Counter[tuple[StackId, str]] = field(default_factory=Counter)
    parameters: dict[ParameterId, None] = field(default_factory=dict)  # an ordered set
    saved: Counter[Saved] = field(default_factory=Counter)

    @classmethod
    def of(cls, calls: Sequence[Call], graph: Graph) -> Tally:
        return cls(
            calls[0],
            calls[-1],
            len(calls),
            sum(len(call.nodes) for call in calls),
            Counter((call.face.stack, call.face.op) for call in calls),
            dict.fromkeys(parameter for call in calls for parameter in call.parameters),
            Counter(saved for call in calls for index in call.nodes for saved in graph.nodes[index].saved),
        )

    @classmethod
    def merged(cls, tallies: Sequence[Tally]) -> Tally:
        total = cls(tallies[0].first, tallies[-1].last)
        for tally in tallies:
            total.calls += tally.calls
            total.nodes += tally.nodes
            total.operations.update(tally.operations)
            total.parameters.update(tally.parameters)
            total.saved.update(tally.saved)
        return total

    @property
    def stacks(self) -> list[StackId]:
        return list(dict.fromkeys(stack for stack, _ in self.operations))

    @property
    def saved_bytes(self) -> int:
        return sum(saved.size * count for saved, count in self.saved.items())
