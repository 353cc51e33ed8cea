"""Recognises the KL divergence from a fixed prior, which a variational model adds to its loss."""

from __future__ import annotations

import math

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.layers import Layers
from gradscope.diagnose.reach import TermReach
from gradscope.ops import Trait, node_name, of_node
from gradscope.record.graph import Node

_KL_MODULE = "torch.distributions.kl"
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "sum", "mean", "pow", "exp", "log", "softplus", "clamp")


def is_prior_term(evidence: Evidence, reach: TermReach) -> bool:
    """Whether a term is `kl_divergence` from a constant that no weights made, or such a term written by hand."""
    graph = reach.graph
    layers = Layers(graph)
    region = layers.arithmetic_before(reach.term.nodes)
    nodes = [graph.nodes[index] for index in region if graph.nodes[index].parameter is None]
    cuts = [evidence.record.cuts[cut] for node in nodes for cut in node.cuts]
    if any(evidence.stack(cut.stack).library != _KL_MODULE for cut in cuts):
        return False
    by_torch = {index for index in region if evidence.stack(graph.nodes[index].stack).library == _KL_MODULE}
    if any(map(layers.compares_with_data, region - by_torch)):
        return False
    if by_torch:
        return True
    names = {node_name(node.op) for node in nodes}
    if names & {"softmax", "sigmoid"} and names & {"log", "log_softmax"}:
        return all(map(_fits_entropy, nodes))
    if "pow" not in names or names.isdisjoint(("exp", "log")):
        return False
    return all(of_node(node.op).name in _ARITHMETIC or of_node(node.op).has(Trait.VIEW) for node in nodes)


def _fits_entropy(node: Node) -> bool:
    """Whether a node can be a part of `sum(p * log(p / prior))`, with no constant that could be a label."""
    name = of_node(node.op).name
    if name == "mul" and len(node.inputs) == 1:
        return any(math.prod(saved.shape) == 1 for saved in node.saved)
    return name in (*_ARITHMETIC, "softmax", "log_softmax", "sigmoid") or of_node(node.op).has(Trait.VIEW)
