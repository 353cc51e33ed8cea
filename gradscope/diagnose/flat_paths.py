"""Operations that keep a grad_fn, and whose derivative is zero everywhere."""

from __future__ import annotations

from collections.abc import Iterator

from gradscope.diagnose import graphs, terms
from gradscope.diagnose.evidence import Evidence, gather
from gradscope.diagnose.phrases import listed, shape_text, verb
from gradscope.findings import Finding, Highlight
from gradscope.record.graph import Backward, Graph

_FLAT = {"RoundBackward", "SignBackward", "FloorBackward", "CeilBackward", "TruncBackward", "HeavisideBackward"}
_FLAT_DIVISIONS = {"DivBackward2", "DivBackward3"}  # with a rounding mode
_NORMALISING = ("SoftmaxBackward", "LogSoftmaxBackward")


def through_steps(evidence: Evidence, call: Backward, graph: Graph) -> Iterator[Finding]:
    flat = {at for at, node in enumerate(graph.nodes) if node.op.rstrip("01") in _FLAT or node.op in _FLAT_DIVISIONS}
    if not flat:
        return
    leaves = [index for index, node in enumerate(graph.nodes) if node.parameter is not None]
    fed = graphs.parameters_in(graph, graphs.upstream(graph, set(graph.roots) - flat, lambda one: one not in flat))
    sloped = graphs.downstream(graph, leaves, lambda one: one not in flat)
    addends = {child for index in terms.sums_in(graph) for child in graph.nodes[index].inputs}
    in_dead_terms = graphs.upstream(graph, {one for one in addends - sloped if graphs.is_scalar(graph.nodes[one])})
    for index in sorted(flat, key=lambda one: -graph.nodes[one].order)[:8]:
        behind = {
            one for one in graphs.parameters_in(graph, graphs.upstream(graph, [index])) if evidence.is_trained(one)
        }
        cut_off = {one for one in behind - fed if not evidence.record.parameters[one].had_slope}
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
            help=f"use a straight-through estimator, `x + (x.{op}() - x).detach()`, or a smooth stand-in",
            iteration=call.iteration,
            parameters=tuple(sorted(cut_off)),
            story=evidence.story(call, Highlight(index, "flat", "derivative is zero")),
        )
        return


def through_softmax(evidence: Evidence, call: Backward, graph: Graph) -> Iterator[Finding]:
    """Over a single value a softmax is constant. Attention to one key is common, so all training must have stopped."""
    single = (at for at, node in enumerate(graph.nodes) if node.op.startswith(_NORMALISING) and 1 in (node.shape or ()))
    if (index := next(single, None)) is None:
        return
    parameters, node = evidence.record.parameters, graph.nodes[index]
    trained = set(filter(evidence.is_trained, graphs.parameters_in(graph, range(len(graph.nodes)))))
    if not trained or any(parameters[one].had_slope or parameters[one].last_norm is None for one in trained):
        return
    owners = evidence.owners(trained)
    yield Finding(
        "graph-cut",
        "warning",
        f"{listed(owners)} {verb(owners, 'gets', 'get')} a gradient of zero: a softmax over one value is constant",
        evidence.site(node.stack, f"this takes a softmax of shape {shape_text(node.shape or ())}", "cut"),
        names=gather(evidence.names_at(node.stack)[:5], owners),
        help="take it along the dimension of the classes; for a single output use a sigmoid, or BCEWithLogitsLoss",
        iteration=call.iteration,
        parameters=tuple(sorted(trained)),
        story=evidence.story(call, Highlight(index, "flat", "derivative is zero")),
    )
