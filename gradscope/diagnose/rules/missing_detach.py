"""The log-probability of a sampled action is weighted by a value that has a graph, which that loss then trains."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose import graphs
from gradscope.diagnose.draws import draws_in, is_draw
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.layers import Layers, is_layer
from gradscope.diagnose.phrases import listed, named
from gradscope.diagnose.reach import distinct_graphs, fates_after, loss_terms
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Highlight
from gradscope.ops import Trait, node_name, of_node
from gradscope.record.graph import Backward, ParameterId
from gradscope.record.places import StackId
from gradscope.remedies.terms import DetachWeight
from gradscope.source.syntax import calls_in, factor_at

MOST_PRODUCTS = 32  # lines in one graph
LONGEST_FACTOR = 40
_PRODUCTS = ("mul", "dot")
_LOGARITHMS = ("log_softmax", "log")
_SELECTIONS = ("gather", "index", "select", "nll_loss")
_DRAWING_CALLS = ("multinomial", "choice", "choices", "bernoulli")

_DISCARDED = Excuse("dismissed", "the gradient that reaches the weight's network is cleared before any update")
_VALUE_OF_ONE = Excuse("dismissed", "the factor is exp(log_prob - log_prob.detach()), which keeps the cost's gradient")


@dataclass(frozen=True)
class Product:
    call: Backward
    node: int
    side: int  # of the weight among the node's inputs
    critic: set[ParameterId]
    others: tuple[tuple[int, int], ...] = ()  # further products with the same critic, and their weights' sides


def _detect(evidence: Evidence) -> Iterator[Suspicion[Product]]:
    for call, graph in distinct_graphs(evidence):
        policy = _Policy(evidence, Layers(graph))
        by_critic: dict[frozenset[ParameterId], list[tuple[int, int]]] = {}
        for product in policy.products():
            by_critic.setdefault(frozenset(policy.critic_of(*product)), []).append(product)
        by_critic.pop(frozenset(), None)
        for critic, ((index, side), *others) in by_critic.items():
            fates = fates_after(evidence, call)
            behind = graphs.parameters_in(graph, graphs.upstream(graph, [graph.nodes[index].inputs[side]]))
            trained = {parameter for parameter in behind if fates.get(parameter) == "applied"}
            excuses = excuses_that_hold((_DISCARDED, not trained), (_VALUE_OF_ONE, policy.has_value_one(index, side)))
            beyond_policy = trained - policy.behind(index, side)
            details = Product(call, index, side, beyond_policy or trained & critic or trained, tuple(others))
            count = next(summary.count for summary in evidence.record.calls if summary.first.stack == call.stack)
            yield Suspicion(details, evidence.span(graph.nodes[index].stack), (), count, 0, call.iteration, excuses)


class _Policy:
    """The log-probabilities of actions in one graph."""

    def __init__(self, evidence: Evidence, layers: Layers) -> None:
        self._evidence = evidence
        self._layers = layers
        self._nodes = layers.graph.nodes
        draws = list(draws_in(evidence, layers))
        scores = {index for draw in draws for index in draw.scores}
        self._sources = {parameter for draw in draws for parameter in draw.sources}
        self._of_draws = layers.arithmetic_after(scores, without=("exp",))
        self._scored = layers.arithmetic_after(scores | self._of_stored_actions())

    def products(self) -> list[tuple[int, int]]:
        """For each line, a product of a log-probability and a weight with a graph, and the weight's side."""
        found: dict[StackId, tuple[int, int]] = {}
        for index in sorted(self._scored, key=lambda index: self._nodes[index].order):
            node = self._nodes[index]
            weights = [side for side, child in enumerate(node.inputs) if child not in self._scored]
            is_product = node_name(node.op) in _PRODUCTS and len(node.inputs) == 2 and len(weights) == 1
            if is_product and not self._evidence.stack(node.stack).library.startswith("torch."):
                found.setdefault(node.stack, (index, weights[0]))
        return list(found.values())[:MOST_PRODUCTS]

    def critic_of(self, index: int, side: int) -> set[ParameterId]:
        """The parameters that give the weight, if it estimates a return. A gate or a temperature gives none."""
        weight, log_prob = self._nodes[index].inputs[side], self._nodes[index].inputs[1 - side]
        heads = self._layers.heads([weight])
        others = heads - self._layers.heads([log_prob])
        form = self._form_of(weight)
        if not self._layers.last_layers([weight]):  # a learned baseline, or else a coefficient such as `1 - alpha`
            is_per_sample = not graphs.is_scalar(self._nodes[weight])
            return others if form == "difference" and is_per_sample else set()
        if form == "difference" and (others or self._is_raw(weight)):
            return others or heads
        if log_prob in self._of_draws:
            return others - self._sources
        return others if form == "output" else set()

    def behind(self, index: int, side: int) -> set[ParameterId]:
        """The parameters that the log-probability in a product comes from."""
        graph = self._layers.graph
        return graphs.parameters_in(graph, graphs.upstream(graph, [self._nodes[index].inputs[1 - side]]))

    def has_value_one(self, index: int, side: int) -> bool:
        region = self._layers.arithmetic_before([self._nodes[index].inputs[1 - side]])
        cuts = self._evidence.record.cuts
        return any(cuts[cut].straight_through for node in region for cut in self._nodes[node].cuts)

    def _of_stored_actions(self) -> set[int]:
        """Log-probabilities of chosen actions, in a run that draws some. A buffer or NumPy hides the link."""
        scoring, logarithms = set(), set()
        for index, node in enumerate(self._nodes):
            if "scoring" in self._evidence.stack(node.stack).within:
                scoring.add(index)
            elif node_name(node.op) in _LOGARITHMS and self._is_of_probabilities(index):
                logarithms.add(index)
        scoring.update(filter(self._chooses, self._layers.arithmetic_after(logarithms)))
        for index in logarithms:
            if any(map(self._chooses, self._layers.arithmetic_before([index]))):
                scoring.add(index)
        return scoring if scoring and _draws_anything(self._evidence) else set()

    def _is_of_probabilities(self, index: int) -> bool:
        if node_name(self._nodes[index].op) != "log":
            return True
        before = self._layers.arithmetic_before([index])
        return any(node_name(self._nodes[node].op) in ("softmax", "sigmoid") for node in before)

    def _chooses(self, index: int) -> bool:
        """Whether a node picks one action's entry: by an index, or by a sum over a product with a one-hot constant."""
        node = self._nodes[index]
        if node_name(node.op) != "sum":
            return node_name(node.op) in _SELECTIONS
        return any(node_name(self._nodes[at].op) == "mul" and len(self._nodes[at].inputs) == 1 for at in node.inputs)

    def _form_of(self, weight: int) -> str:
        """`difference` for a return minus an estimate, `output` for an estimate, either scaled or clipped."""
        region = graphs.upstream(self._layers.graph, filter(self._keeps_form, [weight]), self._keeps_form)
        ends = {child for index in region for child in self._nodes[index].inputs} - region or {weight}
        operations = {node_name(self._nodes[index].op) for index in region}
        is_plain = all(is_layer(self._nodes[at]) or self._nodes[at].parameter is not None for at in ends)
        # `1 - gate` subtracts an activation from a number.
        if "sub" in operations or ("rsub" in operations and is_plain):
            return "difference"
        return "output" if is_plain else ""

    def _keeps_form(self, index: int) -> bool:
        node = self._nodes[index]
        op = of_node(node.op)
        is_copy = op.name in ("copy_slices", "copy", "index_put", "gather", "index", "flip", "cumsum")
        return graphs.is_linear(node) or is_copy or op.name in ("div", "clamp", "std") or op.has(Trait.MASKS)

    def _is_raw(self, weight: int) -> bool:
        """Whether a weight is made of a layer's plain outputs, as when one layer gives the logits and the value."""
        return all(map(self._keeps_form, self._layers.arithmetic_before([weight])))


def _draws_anything(evidence: Evidence) -> bool:
    if any(map(is_draw, evidence.record.cuts)) or any("sampling" in stack.within for stack in evidence.record.stacks):
        return True
    return any(calls_in(evidence.source.tree(file), *_DRAWING_CALLS) for file in evidence.source.files())


def _spelled(factor: ast.expr | None) -> str:
    if factor is None or len(ast.unparse(factor)) > LONGEST_FACTOR:
        return ""
    if isinstance(factor, (ast.BinOp, ast.UnaryOp, ast.IfExp)):
        return f"({ast.unparse(factor)})"
    return ast.unparse(factor)


def _describe(evidence: Evidence, verdict: Verdict[Product]) -> Finding:
    product = verdict.details
    graph = evidence.graph(product.call)
    assert graph is not None
    node, layers = graph.nodes[product.node], Layers(graph)
    weight = node.inputs[product.side]
    name = _spelled(factor_at(evidence.source.node_at(evidence.span(node.stack)), product.side))
    terms = loss_terms(evidence, finest=True)
    term = next((reach.name for reach in terms if reach.graph is graph and product.node in reach.nodes), "")
    heads = layers.heads([weight])
    has_own_loss = any(reach.trains & heads and reach.name != term for reach in terms)
    owners = evidence.owners(product.critic)
    estimate = max(layers.last_layers([weight]), key=lambda index: graph.nodes[index].order, default=None)
    others = [(graph.nodes[index].stack, side) for index, side in product.others]
    places = ((evidence.span(stack), side) for stack, side in [(node.stack, product.side), *others])
    products = tuple(dict.fromkeys((span, side) for span, side in places if span))
    made = None
    if estimate is not None:
        made = evidence.site(graph.nodes[estimate].stack, "the weight's graph comes from here", "made")
    return Finding(
        verdict.code,
        verdict.severity,
        f"{named(term, 'the policy loss')} also trains {listed(owners)}:"
        f" {named(name, 'the weight')} multiplies a log-probability and is not detached",
        evidence.site(node.stack, f"{named(name, 'the weight')} still has a grad_fn here", "used"),
        some(made, *(evidence.site(stack, "and so does the weight here", "used") for stack, _ in others)),
        gather(evidence.names_at(node.stack)[:4], owners[:2], evidence.names_at(graph.nodes[weight].stack)),
        DetachWeight(name, products, has_own_loss),
        ("a policy gradient treats the weight as a constant; this loss can also fall by changing the estimate",),
        excerpt=evidence.excerpt(
            product.call,
            Highlight(product.node, "failing", "weights the log-probability"),
            Highlight(weight, "carrier", "not detached"),
        ),
    )


RULES = (
    Rule(
        "missing-detach",
        "attached-weight",
        "a log-probability that is weighted by a value with a graph",
        "policy gradients",
        _detect,
        _describe,
        unit="backward call",
        applies=lambda evidence: bool(evidence.record.calls) and _draws_anything(evidence),
    ),
)
