"""Operations that keep a grad_fn, and pass no gradient on."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import chain, islice

from gradscope.diagnose import graphs, terms
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, shape_text, verb
from gradscope.diagnose.starvation import without_gradient
from gradscope.findings import Finding, Highlight
from gradscope.record.graph import Backward, Graph
from gradscope.record.places import Span

_FLAT = {"RoundBackward", "SignBackward", "FloorBackward", "CeilBackward", "TruncBackward", "HeavisideBackward"}
_FLAT_DIVISIONS = {"DivBackward2", "DivBackward3"}  # with a rounding mode
_DRAWS = {
    "NormalBackward": "draw with `mean + std * torch.randn_like(mean)`, or with Normal(mean, std).rsample()",
    "BernoulliBackward": "use a straight-through estimator, `p + (p.bernoulli() - p).detach()`, or train by log_prob()",
    "PoissonBackward": "train through log_prob(), or use a smooth stand-in",
}
_NORMALISING = ("SoftmaxBackward", "LogSoftmaxBackward")


def find(evidence: Evidence, call: Backward, graph: Graph) -> Iterator[Finding]:
    rules = _through_steps, _through_softmax, _through_functions
    return islice(chain.from_iterable(rule(evidence, call, graph) for rule in rules), 1)


def _through_steps(evidence: Evidence, call: Backward, graph: Graph) -> Iterator[Finding]:
    kinds = {*_FLAT, *_DRAWS}
    flat = {at for at, node in enumerate(graph.nodes) if node.op.rstrip("0123") in kinds or node.op in _FLAT_DIVISIONS}
    if not flat:
        return
    leaves = [index for index, node in enumerate(graph.nodes) if node.parameter is not None]
    fed = graphs.parameters_in(graph, _around(graph, flat))
    sloped = graphs.downstream(graph, leaves, lambda one: one not in flat)
    addends = {child for index in terms.sums_in(graph) for child in graph.nodes[index].inputs}
    in_dead_terms = graphs.upstream(graph, {one for one in addends - sloped if graphs.is_scalar(graph.nodes[one])})
    for index in sorted(flat, key=lambda one: -graph.nodes[one].order)[:8]:
        behind = {
            one for one in graphs.parameters_in(graph, graphs.upstream(graph, [index])) if evidence.is_trained(one)
        }
        cut_off = {one for one in behind - fed if not evidence.record.parameters[one].had_nonzero_grad}
        if not (cut_off or (behind and index in in_dead_terms)):
            continue
        node, owners = graph.nodes[index], evidence.owners(cut_off)
        op = graphs.spoken(node.op)
        victim = (
            f"{listed(owners)} {verb(owners, 'gets', 'get')} a gradient of zero"
            if cut_off
            else "a term of the loss trains nothing"
        )
        yield Finding(
            "graph-cut",
            "warning",
            f"{victim}: the derivative of `{op}` is zero everywhere",
            evidence.site(node.stack, "the result keeps a grad_fn, and passes on only zeros", "cut"),
            names=gather(evidence.names_at(node.stack)[:5], owners),
            remedy=_DRAWS.get(node.op.rstrip("0123"))
            or f"use a straight-through estimator, `x + (x.{op}() - x).detach()`, or a smooth stand-in",
            iteration=call.iteration,
            parameters=tuple(sorted(cut_off)),
            excerpt=evidence.excerpt(call, Highlight(index, "flat", "derivative is zero")),
        )


def _through_softmax(evidence: Evidence, call: Backward, graph: Graph) -> Iterator[Finding]:
    """Over a single value a softmax is constant. Attention to one key is common, so all training must have stopped."""
    single = (at for at, node in enumerate(graph.nodes) if node.op.startswith(_NORMALISING) and 1 in (node.shape or ()))
    if (index := next(single, None)) is None:
        return
    parameters, node = evidence.record.parameters, graph.nodes[index]
    trained = set(filter(evidence.is_trained, graphs.parameters_in(graph, range(len(graph.nodes)))))
    if not trained or any(parameters[one].had_nonzero_grad or parameters[one].last_norm is None for one in trained):
        return
    if max(parameters[one].gradients for one in trained) < 3:  # a warm-up may begin with a weight of zero
        return
    owners = evidence.owners(trained)
    yield Finding(
        "graph-cut",
        "warning",
        f"{listed(owners)} {verb(owners, 'gets', 'get')} a gradient of zero: a softmax over one value is constant",
        evidence.site(node.stack, f"this takes a softmax of shape {shape_text(node.shape or ())}", "cut"),
        names=gather(evidence.names_at(node.stack)[:5], owners),
        remedy="take it along the dimension of the classes; for a single output use a sigmoid, or BCEWithLogitsLoss",
        iteration=call.iteration,
        parameters=tuple(sorted(trained)),
        excerpt=evidence.excerpt(call, Highlight(index, "flat", "derivative is zero")),
    )


def _through_functions(evidence: Evidence, call: Backward, graph: Graph) -> Iterator[Finding]:
    """Weights that are in the graph get no gradient at all, and each way to them runs through the user's Function."""
    in_graph = graphs.parameters_in(graph, range(len(graph.nodes)))
    if not (unfed := without_gradient(evidence) & in_graph) or call.kind != "backward":
        return
    trees = {file: evidence.source.tree(file) for file in evidence.source.files()}
    methods = {
        f"{owner.name}Backward": Span(file, method.lineno, method.lineno, function=method.name)
        for file, tree in trees.items()
        for owner in ast.walk(tree)
        if isinstance(owner, ast.ClassDef)
        for method in owner.body
        if isinstance(method, ast.FunctionDef) and method.name == "backward"
    }
    for op in dict.fromkeys(node.op for node in graph.nodes if node.op in methods):
        nodes = {at for at, node in enumerate(graph.nodes) if node.op == op}
        around = _around(graph, nodes)
        if cut_off := unfed - graphs.parameters_in(graph, around):
            owners, name, node = evidence.owners(cut_off), op.removesuffix("Backward"), graph.nodes[min(nodes)]
            yield Finding(
                "graph-cut",
                "warning",
                f"{listed(owners)} {verb(owners, 'gets', 'get')} no gradient: `{name}.backward` returns None",
                evidence.site(node.stack, "this passes no gradient on", "cut", None, methods[op]),
                some(evidence.site(node.stack, f"`{name}` is applied here", "used")),
                gather(name, owners[:3]),
                "return a gradient for each argument of forward that should learn",
                iteration=call.iteration,
                parameters=tuple(sorted(cut_off)),
                excerpt=evidence.excerpt(call, Highlight(min(nodes), "flat", "returns None")),
            )


def _around(graph: Graph, barriers: set[int]) -> set[int]:
    return graphs.upstream(graph, set(graph.roots) - barriers, lambda one: one not in barriers)
