"""Operations that keep a grad_fn, and pass no gradient on."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose import graphs, terms
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import GOT_GRADIENT
from gradscope.diagnose.layers import Layers
from gradscope.diagnose.phrases import listed, shape_text, verb
from gradscope.diagnose.reach import loss_terms
from gradscope.diagnose.rules.graph_cut import TOPIC, has_backward_calls
from gradscope.diagnose.starvation import without_gradient
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Highlight
from gradscope.ops import Trait, node_name, of_node
from gradscope.record.graph import Backward, Graph, Node, ParameterId
from gradscope.record.places import Span
from gradscope.remedies import Remedy
from gradscope.remedies.paths import StraightThrough
from gradscope.remedies.values import RsampleNormal

MOST_FLAT_NODES = 8  # that are followed in one graph
GRADIENTS_AFTER_WARM_UP = 3  # a warm-up may begin with a loss weight of zero

_REMEDIES: dict[str, Remedy | str] = {
    "normal": RsampleNormal(""),
    "bernoulli": "use a straight-through estimator, `p + (p.bernoulli() - p).detach()`, or train through log_prob()",
    "poisson": "train through log_prob(), or use a smooth approximation",
    "div": "divide first, and round with a straight-through estimator: `q = a / b; q + (q.floor() - q).detach()`",
}
_ROUNDINGS = ("round", "sign", "floor", "ceil", "trunc")
_OTHER_PATH = Excuse("dismissed", "the weights before it get a gradient through another path")


@dataclass(frozen=True)
class FlatNode:
    call: Backward
    index: int
    node: Node
    definition: Span | None = None  # of a custom Function's backward


def _detect_steps(evidence: Evidence) -> Iterator[Suspicion[FlatNode]]:
    """Step functions and random draws, whose derivative is zero everywhere. Each graph gives at most one warning."""
    for call, graph in evidence.kept_graphs:
        flat = {index for index, node in enumerate(graph.nodes) if of_node(node.op).has(Trait.FLAT)}
        if not flat:
            continue
        fed, dead = graphs.parameters_in(graph, _avoiding(graph, flat)), _in_dead_terms(graph, flat)
        for index in sorted(flat, key=lambda index: -graph.nodes[index].order)[:MOST_FLAT_NODES]:
            behind = set(filter(evidence.is_trained, graphs.parameters_in(graph, graphs.upstream(graph, [index]))))
            if not behind:
                continue
            cut_off = {at for at in behind - fed if not evidence.record.parameters[at].had_nonzero_grad}
            harmless = not cut_off and index not in dead and not _blocks_a_term(evidence, call, index, flat)
            yield _suspicion(evidence, FlatNode(call, index, graph.nodes[index]), cut_off, harmless)
            if not harmless:
                break


def _blocks_a_term(evidence: Evidence, call: Backward, index: int, flat: set[int]) -> bool:
    """Whether a rounded value is all that a layer gets, in a term that reaches its weights in no other way."""
    for reach in loss_terms(evidence):
        graph = reach.graph
        if reach.call is not call or index not in reach.nodes or node_name(graph.nodes[index].op) not in _ROUNDINGS:
            continue
        layers = Layers(graph)
        if not layers.is_input_of_layer(index):
            continue
        open_paths = graphs.upstream(graph, reach.term.nodes, lambda at: at not in flat)
        heads = layers.heads([index]) & reach.trains
        if heads and heads.isdisjoint(graphs.parameters_in(graph, open_paths)):
            return True
    return False


def _suspicion(
    evidence: Evidence, flat: FlatNode, parameters: set[ParameterId], harmless: bool = False
) -> Suspicion[FlatNode]:
    excuses = excuses_that_hold((_OTHER_PATH, harmless))
    return Suspicion(flat, evidence.span(flat.node.stack), parameters, iteration=flat.call.iteration, excuses=excuses)


def _avoiding(graph: Graph, barriers: set[int]) -> set[int]:
    """The nodes that the loss reaches without passing any of the barriers."""
    return graphs.upstream(graph, set(graph.roots) - barriers, lambda index: index not in barriers)


def _in_dead_terms(graph: Graph, flat: set[int]) -> set[int]:
    """The nodes of the loss's terms that every leaf reaches only through a flat node."""
    leaves = [index for index, node in enumerate(graph.nodes) if node.parameter is not None]
    differentiable = graphs.downstream(graph, leaves, lambda index: index not in flat)
    addends = {child for index in terms.sums_in(graph) for child in graph.nodes[index].inputs}
    return graphs.upstream(graph, {index for index in addends - differentiable if graphs.is_scalar(graph.nodes[index])})


def _describe_step(evidence: Evidence, verdict: Verdict[FlatNode]) -> Finding:
    op = node_name(verdict.details.node.op)
    remedy = _REMEDIES.get(op) or StraightThrough("", op)
    label = "the result has a grad_fn, but passes on only zeros"
    return _finding(evidence, verdict, f"the derivative of `{op}` is zero everywhere", label, remedy)


def _finding(evidence: Evidence, verdict: Verdict[FlatNode], why: str, label: str, remedy: Remedy | str) -> Finding:
    flat, owners = verdict.details, evidence.owners(verdict.parameters)
    harm = "a term of the loss does not train the weights before this operation"
    if owners:
        harm = f"{listed(owners)} {verb(owners, 'gets', 'get')} a gradient of zero"
    return Finding(
        verdict.code,
        verdict.severity,
        f"{harm}: {why}",
        evidence.site(flat.node.stack, label, "cut"),
        names=gather(evidence.names_at(flat.node.stack)[:5], owners),
        remedy=remedy,
        excerpt=evidence.excerpt(flat.call, Highlight(flat.index, "flat", "derivative is zero")),
    )


def _detect_softmax(evidence: Evidence) -> Iterator[Suspicion[FlatNode]]:
    """A softmax over a single value is constant. Attention to one key is common, so all training must have stopped."""
    parameters = evidence.record.parameters
    for call, graph in evidence.kept_graphs:
        index = next((index for index, node in enumerate(graph.nodes) if _may_normalise_one_value(node)), None)
        trained = set(filter(evidence.is_trained, graphs.parameters_in(graph, range(len(graph.nodes)))))
        if index is None or not trained:
            continue
        if all(parameters[at].last_norm is not None and not parameters[at].had_nonzero_grad for at in trained):
            node, seen = graph.nodes[index], max(parameters[at].gradients for at in trained)
            yield Suspicion(FlatNode(call, index, node), evidence.span(node.stack), trained, seen)


def _may_normalise_one_value(node: Node) -> bool:
    return node_name(node.op) in ("softmax", "log_softmax") and 1 in (node.shape or ())


def _describe_softmax(evidence: Evidence, verdict: Verdict[FlatNode]) -> Finding:
    label = f"this takes a softmax of shape {shape_text(verdict.details.node.shape or ())}"
    remedy = "take it along the dimension of the classes; for a single output use a sigmoid, or BCEWithLogitsLoss"
    return _finding(evidence, verdict, "a softmax over one value is constant", label, remedy)


def _detect_functions(evidence: Evidence) -> Iterator[Suspicion[FlatNode]]:
    """Weights in the graph that get no gradient at all, where each path to them runs through one custom Function."""
    for call, graph in evidence.kept_graphs:
        unfed = without_gradient(evidence) & graphs.parameters_in(graph, range(len(graph.nodes)))
        if not unfed or call.kind != "backward":
            continue
        for op, definition in _backward_methods(evidence).items():
            nodes = {index for index, node in enumerate(graph.nodes) if node.op == op}
            if nodes and (cut_off := unfed - graphs.parameters_in(graph, _avoiding(graph, nodes))):
                yield _suspicion(evidence, FlatNode(call, min(nodes), graph.nodes[min(nodes)], definition), cut_off)


def _backward_methods(evidence: Evidence) -> dict[str, Span]:
    """The `backward` of each class in the script, by the name that its autograd nodes would have."""
    methods = {}
    for file in evidence.source.files():
        for node in ast.walk(evidence.source.tree(file)):
            if isinstance(node, ast.FunctionDef) and node.name == "backward":
                owner = evidence.source.parent(node)
                if isinstance(owner, ast.ClassDef):
                    methods[f"{owner.name}Backward"] = Span(file, node.lineno, node.lineno, function=node.name)
    return methods


def _describe_function(evidence: Evidence, verdict: Verdict[FlatNode]) -> Finding:
    flat, owners = verdict.details, evidence.owners(verdict.parameters)
    name = flat.node.op.removesuffix("Backward")
    return Finding(
        verdict.code,
        verdict.severity,
        f"{listed(owners)} {verb(owners, 'gets', 'get')} no gradient: `{name}.backward` returns None",
        evidence.site(flat.node.stack, "this passes no gradient on", "cut", None, flat.definition),
        some(evidence.site(flat.node.stack, f"`{name}` is applied here", "used")),
        gather(name, owners[:3]),
        "return a gradient for each argument of forward that should learn",
        excerpt=evidence.excerpt(flat.call, Highlight(flat.index, "flat", "returns None")),
    )


RULES = (
    Rule(
        "graph-cut",
        "flat-operation",
        "an operation whose derivative is zero everywhere",
        TOPIC,
        _detect_steps,
        _describe_step,
        rests_on_absence=True,
        applies=has_backward_calls,
    ),
    Rule(
        "graph-cut",
        "constant-softmax",
        "a softmax over one value",
        TOPIC,
        _detect_softmax,
        _describe_softmax,
        unit="backward call",
        least_seen=GRADIENTS_AFTER_WARM_UP,
        rests_on_absence=True,
        follows_from=("flat-operation",),
        applies=has_backward_calls,
    ),
    Rule(
        "graph-cut",
        "function-returns-none",
        "a custom Function that passes no gradient on",
        TOPIC,
        _detect_functions,
        _describe_function,
        excuses=(GOT_GRADIENT,),
        rests_on_absence=True,
        follows_from=("function-returns-none",),
        applies=has_backward_calls,
    ),
)
