"""Random draws from what a network predicts, and where each enters a loss."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.layers import Layers, is_layer
from gradscope.ops import Trait, node_name, of_node
from gradscope.record.facts import Cut
from gradscope.record.graph import Node, ParameterId
from gradscope.record.places import StackId

MOST_DRAW_LINES = 16
# The modules of torch.distributions that have no rsample().
_WITHOUT_RSAMPLE = (
    "bernoulli", "binomial", "categorical", "geometric", "lkj_cholesky", "mixture_same_family", "multinomial",
    "negative_binomial", "one_hot_categorical", "poisson", "von_mises",
)  # fmt: skip
_DRAW_NODES = ("normal", "bernoulli", "poisson")


@dataclass(frozen=True)
class Draw:
    """The draws of one line, as one graph uses them."""

    stack: StackId
    cut: Cut | None  # None for a function such as torch.normal, whose node passes on only zeros
    can_reparameterize: bool
    heads: set[ParameterId]  # of the layers that predict the distribution
    sources: set[ParameterId]
    predictions: set[int]  # the nodes of the graph that made the very prediction that was drawn from
    scores: set[int]  # the nodes at which the draw enters its own log-probability
    uses: set[int]  # the other nodes that it enters


def is_draw(cut: Cut) -> bool:
    return cut.kind == "sample" or cut.op == "multinomial"


def draws_in(evidence: Evidence, layers: Layers) -> Iterator[Draw]:
    entries: dict[int, set[int]] = {}
    drawn: dict[StackId, set[int]] = {}
    for index, node in enumerate(layers.graph.nodes):
        for cut in node.cuts:
            if is_draw(evidence.record.cuts[cut]):
                entries.setdefault(cut, set()).add(index)
        if node_name(node.op) in _DRAW_NODES:
            drawn.setdefault(node.stack, set()).add(index)
    for cut, nodes in list(entries.items())[:MOST_DRAW_LINES]:
        yield _draw_of_cut(evidence, layers, evidence.record.cuts[cut], nodes)
    for stack, nodes in list(drawn.items())[:MOST_DRAW_LINES]:
        yield _draw_of_nodes(evidence, layers, stack, nodes)


def heads_of_cut(evidence: Evidence, cut: Cut) -> tuple[set[ParameterId], set[StackId]]:
    """The parameters of the last layers before a cut, and where those layers were called."""
    if cut.graph is None:
        return set(cut.sources), set()
    before = evidence.record.graphs[cut.graph]
    layers = Layers(before)
    stacks = {before.nodes[index].stack for index in layers.last_layers(before.roots)}
    heads = layers.heads(before.roots)
    if not before.truncated:  # the graph is that of one argument, so this adds the head of the other
        heads |= cut.sources - graphs.parameters_in(before, range(len(before.nodes)))
    return heads, stacks


def _draw_of_cut(evidence: Evidence, layers: Layers, cut: Cut, entries: set[int]) -> Draw:
    graph = layers.graph
    heads, stacks = heads_of_cut(evidence, cut)
    if stacks:
        predictions = {index for index, node in enumerate(graph.nodes) if node.stack in stacks and is_layer(node)}
    else:
        predictions = {index for index, node in enumerate(graph.nodes) if node.parameter in heads}
    scores = _scores_among(evidence, layers, entries & _outputs_of(layers, heads))
    frames = evidence.stack(cut.stack).frames
    together = [other for other in evidence.record.cuts if evidence.stack(other.stack).frames == frames]
    can_reparameterize = not any(_is_discrete(evidence, other) for other in together)
    return Draw(cut.stack, cut, can_reparameterize, heads, cut.sources, predictions, scores, entries - scores)


def _draw_of_nodes(evidence: Evidence, layers: Layers, stack: StackId, nodes: set[int]) -> Draw:
    graph = layers.graph
    arguments = {child for index in nodes for child in graph.nodes[index].inputs}
    heads, entries, copies = layers.heads(arguments), set(), set(nodes)
    pending = list(nodes)
    while pending:
        for user in layers.users[pending.pop()]:
            if len(graph.nodes[user].inputs) > 1 or is_layer(graph.nodes[user]):
                entries.add(user)
            elif user not in copies:
                copies.add(user)
                pending.append(user)
    predicted = _outputs_of(layers, heads) - copies
    joins = {index for index in entries if predicted.intersection(graph.nodes[index].inputs)}
    scores = _scores_among(evidence, layers, joins)
    sources = graphs.parameters_in(graph, graphs.upstream(graph, arguments))
    predictions = layers.last_layers(arguments) or layers.arithmetic_before(arguments)
    is_normal = node_name(graph.nodes[min(nodes)].op) == "normal"
    return Draw(stack, None, is_normal, heads, sources, predictions, scores, entries - scores)


def _outputs_of(layers: Layers, heads: set[ParameterId]) -> set[int]:
    """The outputs of these heads, and what is computed from them before any further layer."""
    starts = []
    for index, node in enumerate(layers.graph.nodes):
        if node.parameter in heads or (is_layer(node) and layers.weights_of(index) & heads):
            starts.append(index)
    return layers.arithmetic_after(starts)


def _scores_among(evidence: Evidence, layers: Layers, joins: set[int]) -> set[int]:
    """Of the nodes that join a draw with its own distribution, those that can be a part of a log-probability."""
    nodes = layers.graph.nodes
    by_torch = {index for index in joins if "scoring" in evidence.stack(nodes[index].stack).within}
    return by_torch or {index for index in joins if _may_score_by_hand(layers, index)}


def _may_score_by_hand(layers: Layers, index: int) -> bool:
    op = of_node(layers.graph.nodes[index].op)
    if op.has(Trait.REARRANGES) or is_layer(layers.graph.nodes[index]):
        return False
    return not op.has(Trait.ADDITIVE) or not _feeds_layer(layers, index)


def _feeds_layer(layers: Layers, index: int) -> bool:
    after = layers.arithmetic_after([index])
    return any(user not in after for node in after for user in layers.users[node])


def is_weighted(evidence: Evidence, layers: Layers, draw: Draw) -> bool:
    """Whether the loss weights a draw's log-probability, as REINFORCE and PPO do.

    In a sampled KL or entropy term it is only subtracted from something else that the draw gives, and perhaps scaled.
    """
    graph = layers.graph
    densities = _densities(evidence, layers, draw.scores)
    if not densities:
        return bool(draw.scores)  # one that is written by hand cannot be told from its weight
    onward = layers.arithmetic_after(densities) - densities
    if any(_weights_each(graph.nodes[index]) for index in onward):
        return True
    with_draw = graphs.downstream(graph, draw.uses)
    differences = {index for index in onward & with_draw if of_node(graph.nodes[index].op).name == "sub"}
    if draw.uses <= differences and any(_is_mul(graph.nodes[at]) for at in graphs.downstream(graph, differences)):
        return True  # the difference may only correct the density for a squashing function
    before_difference = graphs.downstream(graph, densities, lambda index: index not in differences) - densities
    scalings = [index for index in before_difference if _is_mul(graph.nodes[index])]
    per_sample = {index for index in differences if not graphs.is_scalar(graph.nodes[index])}
    return not graphs.downstream(graph, scalings, lambda index: index not in per_sample).isdisjoint(graph.roots)


def _densities(evidence: Evidence, layers: Layers, scores: set[int]) -> set[int]:
    """The nodes of the calls of `log_prob` that these nodes are a part of."""
    nodes = layers.graph.nodes

    def is_inside(index: int) -> bool:
        return "scoring" in evidence.stack(nodes[index].stack).within

    return graphs.downstream(layers.graph, filter(is_inside, scores), is_inside)


def _is_mul(node: Node) -> bool:
    return node_name(node.op) == "mul"


def _weights_each(node: Node) -> bool:
    """Whether a node does more to a log-probability than to add it up, or to scale all of it by one number."""
    if not _is_mul(node):
        return not graphs.is_linear(node)
    return not graphs.is_scalar(node) and not any(math.prod(saved.shape) == 1 for saved in node.saved)


def _is_discrete(evidence: Evidence, cut: Cut) -> bool:
    library = evidence.stack(cut.stack).library
    return cut.op == "multinomial" or (is_draw(cut) and library.rpartition(".")[2] in _WITHOUT_RSAMPLE)
