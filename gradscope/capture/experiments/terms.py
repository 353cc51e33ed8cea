"""Backpropagates each term of a loss alone, to measure the size and the direction of its gradient."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradscope.capture.experiments.isolation import Inconclusive, Noise
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.torchapi import internals, readback
from gradscope.record.experiments import TermGradient, TermTest
from gradscope.record.graph import ParameterId
from gradscope.source.terms import Term

MOST_TERMS = 6
_SKETCH = 16_384  # numbers kept of a larger gradient, which gives a cosine to within about 0.01


def measure_terms(call: BackwardCall, terms: Sequence[Term], repeatable: Collection[Any]) -> TermTest:
    """Call this before the program's own backward frees the graph."""
    _require_repeatable(call, repeatable)
    weights = {leaf.id: tensor for leaf, tensor in call.receivers if leaf.facts.declared or leaf.facts.optimizers}
    if not weights or not all(map(internals.is_plain, weights.values())):
        raise Inconclusive("the loss reaches no parameter that this process holds whole")
    test = TermTest(call.site.id, call.facts.iteration, [], untested_terms=max(len(terms) - MOST_TERMS, 0))
    scale = call.loss_scale()
    sketches = []
    for term in terms[:MOST_TERMS]:
        gradients = _gradients_of(call, term, weights)
        norms = readback.read([gradient.norm() / scale for gradient in gradients.values()])
        test.terms.append(TermGradient(term.stack, term.name, dict(zip(gradients, norms, strict=True))))
        sketches.append({index: _sketch(gradient) for index, gradient in gradients.items()})
        del gradients
    for first, second in combinations(range(len(sketches)), 2):
        cosine = _cosine(sketches[first], sketches[second])
        if math.isfinite(cosine):
            test.cosines.append((first, second, cosine))
    return test


def _require_repeatable(call: BackwardCall, repeatable: Collection[Any]) -> None:
    for kind in filter(None, map(internals.custom_function, call.nodes)):
        if kind.__name__ == "CheckpointFunction":
            raise Inconclusive("a checkpoint with use_reentrant=True allows only one backward pass")
        if kind not in repeatable:
            raise Inconclusive(f"the backward of `{kind.__name__}` is not known to be safe to run twice")


def _gradients_of(call: BackwardCall, term: Term, weights: dict[ParameterId, Tensor]) -> dict[ParameterId, Tensor]:
    nodes = {call.nodes[index] for index in term.nodes}
    adders = (call.nodes[index] for index in term.sums)
    found = dict.fromkeys(edge for adder in adders for edge in adder.next_functions if edge[0] in nodes)
    edges: Any = [GradientEdge(*edge) for edge in found]
    outputs, seeds = list(call.outputs), call.seeds
    if edges:  # what reaches the term from the loss is its weight
        outputs, seeds = edges, torch.autograd.grad(outputs, edges, seeds, retain_graph=True)
    gradients = torch.autograd.grad(outputs, list(weights.values()), seeds, retain_graph=True, allow_unused=True)
    return {
        index: _real_vector(gradient)
        for index, gradient in zip(weights, gradients, strict=True)
        if gradient is not None
    }


def _real_vector(gradient: Tensor) -> Tensor:
    gradient = gradient.to_dense()
    if gradient.is_complex():
        gradient = torch.view_as_real(gradient.resolve_conj())
    return gradient.reshape(-1).float()


def _sketch(gradient: Tensor) -> Tensor:
    """Fold a gradient under random signs, which keeps inner products. Holding every term's would cost too much."""
    if len(gradient) <= _SKETCH:
        return gradient
    rows = torch.nn.functional.pad(gradient, (0, -len(gradient) % _SKETCH)).view(-1, _SKETCH)
    return Noise().normal(rows[:, 0]).sign() @ rows


def _cosine(first: dict[ParameterId, Tensor], second: dict[ParameterId, Tensor]) -> float:
    """On the parameters that both terms reach; NaN if there are none."""
    shared = first.keys() & second.keys()
    if not shared:
        return math.nan
    device = first[min(shared)].device
    one, other = (torch.cat([sketch[index].to(device) for index in sorted(shared)]) for sketch in (first, second))
    return float(one @ other / (one.norm() * other.norm()))
