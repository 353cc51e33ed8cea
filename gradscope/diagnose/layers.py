"""Tells a graph's layers from the arithmetic between them, to say which network's output a value is."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from gradscope.diagnose import graphs
from gradscope.ops import Trait, node_name, of_node
from gradscope.record.graph import Graph, Node, ParameterId

_PRODUCTS = ("addmm", "mm", "bmm", "baddbmm", "mv", "addmv")
_LAYER_FAMILIES = ("conv", "embedding", "linear", "rnn", "lstm", "gru", "attention", "compiled", "checkpoint")
_DISTANCES = ("pow", "abs", "norm", "linalg_vector_norm")
_ARITHMETIC_OF_PENALTIES = (*_DISTANCES, "sqrt", "mul", "div", "sum", "mean", "add")


def is_layer(node: Node) -> bool:
    name = node_name(node.op)
    return name in _PRODUCTS or any(family in name for family in _LAYER_FAMILIES)


def is_penalty(graph: Graph, nodes: Iterable[int]) -> bool:
    """Whether these nodes only take norms of weights, as an L1 or L2 penalty does."""
    computed = [graph.nodes[index] for index in nodes if graph.nodes[index].parameter is None]
    if not any(node_name(node.op) in _DISTANCES for node in computed):
        return False
    return not any(node.cuts or not _fits_penalty(node) for node in computed)


def _fits_penalty(node: Node) -> bool:
    op = of_node(node.op)
    if op.name in ("mul", "div", "add") and len(node.inputs) == 1:
        return graphs.is_scalar(node)  # a larger constant may be data
    return op.name in _ARITHMETIC_OF_PENALTIES or op.has(Trait.VIEW | Trait.REARRANGES)


class Layers:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._layers = {index for index, node in enumerate(graph.nodes) if is_layer(node)}

    @cached_property
    def users(self) -> list[list[int]]:
        return graphs.consumers(self.graph)

    def arithmetic_before(self, starts: Iterable[int]) -> set[int]:
        """The starts and what they were computed from, back to the nearest layers, which are left out."""
        return graphs.upstream(self.graph, set(starts) - self._layers, lambda index: index not in self._layers)

    def arithmetic_after(self, starts: Iterable[int], without: Iterable[str] = ()) -> set[int]:
        """The starts and what is computed from them, up to the next layers and the operations named in `without`."""
        found = set(starts)
        pending = list(found)
        while pending:
            for user in self.users[pending.pop()]:
                is_barrier = user in self._layers or node_name(self.graph.nodes[user].op) in without
                if user not in found and not is_barrier:
                    found.add(user)
                    pending.append(user)
        return found

    def last_layers(self, starts: Iterable[int]) -> set[int]:
        """The layers whose outputs these values are computed from directly."""
        starts = set(starts)
        below = {child for index in self.arithmetic_before(starts) for child in self.graph.nodes[index].inputs}
        return (starts | below) & self._layers

    def heads(self, starts: Iterable[int]) -> set[ParameterId]:
        """The parameters of the last layers before these values, and those that the values use directly."""
        starts = set(starts)
        found = graphs.parameters_in(self.graph, self.arithmetic_before(starts))
        for layer in self.last_layers(starts):
            found |= self.weights_of(layer)
        return found

    def is_input_of_layer(self, index: int) -> bool:
        """Whether a value goes into a layer with nothing else mixed in."""
        alone = {at for at, node in enumerate(self.graph.nodes) if len(node.inputs) == 1} - self._layers
        copies = graphs.downstream(self.graph, [index], alone.__contains__)
        return any(user in self._layers for copy in copies for user in self.users[copy])

    def weights_of(self, layer: int) -> set[ParameterId]:
        nodes, found = self.graph.nodes, set()
        for index in nodes[layer].inputs:
            while len(nodes[index].inputs) == 1 and graphs.is_linear(nodes[index]):
                index = nodes[index].inputs[0]
            if (parameter := nodes[index].parameter) is not None:
                found.add(parameter)
        return found

    def compares_with_data(self, index: int) -> bool:
        """Whether a node is a loss function, or takes a distance from a constant."""
        node = self.graph.nodes[index]
        name = node_name(node.op)
        if "loss" in name or "entropy" in name or name == "gather":
            return True
        if of_node(node.op).name != "sub" or len(node.inputs) != 1:
            return False
        users = self.users[index]
        users = users + [later for user in users for later in self.users[user] if self._divides(user)]
        return any(node_name(self.graph.nodes[user].op) in _DISTANCES for user in users)

    def _divides(self, index: int) -> bool:
        return node_name(self.graph.nodes[index].op) == "div"
