"""A random draw feeds the loss with no gradient, while another term trains the distribution that it came from."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradscope.diagnose import cuts, graphs
from gradscope.diagnose.blame import CutInLoss, describe_cut
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.draws import Draw, draws_in, is_weighted
from gradscope.diagnose.evidence import Evidence, gather
from gradscope.diagnose.layers import Layers, is_layer
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.reach import distinct_graphs, loss_terms, meant_to_train
from gradscope.diagnose.rules.graph_cut import TOPIC, has_backward_calls
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Highlight
from gradscope.ops import of_node
from gradscope.record.graph import Backward
from gradscope.remedies.values import RsampleNormal
from gradscope.source.files import called_name

_SCORED = Excuse("dismissed", "the loss weights the draw's own log_prob, which gives the gradient")
_SPELLED_OUT = Excuse("dismissed", "the script detaches the draw, or makes it with grad mode off")
_ALSO_RSAMPLE = Excuse("dismissed", "the script also draws from this distribution with rsample()")
_FITTED = Excuse("dismissed", "the distribution is fitted to data, so its draws may be meant as inputs")


@dataclass(frozen=True)
class UsedDraw:
    draw: Draw
    call: Backward
    node: int  # the first that takes it


def _detect(evidence: Evidence) -> Iterator[Suspicion[UsedDraw]]:
    found = []
    for call, graph in distinct_graphs(evidence):
        layers = Layers(graph)
        found += [(call, layers, draw) for draw in draws_in(evidence, layers)]
    scored = {draw.stack for _, layers, draw in found if is_weighted(evidence, layers, draw)}
    for call, layers, draw in found:
        if not (draw.can_reparameterize and draw.uses and draw.predictions):
            continue
        if draw.heads.isdisjoint(meant_to_train(evidence, call)):
            continue
        excuses = excuses_that_hold(
            (_SCORED, draw.stack in scored),
            (_SPELLED_OUT, _is_cut_on_purpose(evidence, draw)),
            (_ALSO_RSAMPLE, _is_also_reparameterized(evidence, layers, draw)),
            (_FITTED, _is_fitted_to_data(evidence, layers, draw)),
        )
        node = min(draw.uses, key=lambda index: layers.graph.nodes[index].order)
        seen = draw.cut.count if draw.cut else 1
        yield Suspicion(UsedDraw(draw, call, node), evidence.span(draw.stack), (), seen, 0, call.iteration, excuses)


def _is_cut_on_purpose(evidence: Evidence, draw: Draw) -> bool:
    drawn = evidence.source.node_at(evidence.span(draw.stack))
    method = evidence.source.parent(drawn) if drawn else None
    if isinstance(method, ast.Attribute) and called_name(method) in ("detach", "data"):
        return True
    return cuts.switch_around(evidence, draw.stack) is not None


def _is_also_reparameterized(evidence: Evidence, layers: Layers, draw: Draw) -> bool:
    stacks = {layers.graph.nodes[index].stack for index in layers.arithmetic_after(draw.predictions)}
    return any(called_name(evidence.source.node_at(evidence.span(stack))) == "rsample" for stack in stacks)


def _is_fitted_to_data(evidence: Evidence, layers: Layers, draw: Draw) -> bool:
    """Whether the prediction itself is compared with data, as in a forecaster that is fed its own draws."""
    graph = layers.graph
    direct = layers.arithmetic_after(draw.predictions) - layers.arithmetic_after(draw.uses | draw.scores)
    later_layers = (index for index in graphs.downstream(graph, draw.uses) if is_layer(graph.nodes[index]))
    is_fed_back = any(layers.weights_of(index) & draw.heads for index in later_layers)
    for index in filter(layers.compares_with_data, direct):
        # A distance that is written by hand may as well be one from the mean of a prior.
        is_by_hand = of_node(graph.nodes[index].op).name == "sub"
        if is_fed_back or not is_by_hand or "scoring" in evidence.stack(graph.nodes[index].stack).within:
            return True
    return False


def _describe(evidence: Evidence, verdict: Verdict[UsedDraw]) -> Finding:
    draw, call, node = verdict.details.draw, verdict.details.call, verdict.details.node
    terms = [reach for reach in loss_terms(evidence) if reach.call is call]
    cut_off = [reach.name for reach in terms if draw.uses & {*reach.nodes, *reach.term.sums}]
    owners = listed(evidence.owners(filter(evidence.is_trained, draw.sources)))
    harm = f"no gradient from {listed(cut_off) or 'the loss'} passes through the draw to {owners}"
    others = [reach.name for reach in terms if reach.trains & draw.heads and reach.name not in cut_off]
    notes = (f"the distribution learns only from {listed(others)}",) if others else ()
    if draw.cut is not None:
        finding = describe_cut(evidence, CutInLoss(CutPath(draw.cut, draw.sources), call, node), harm, verdict.severity)
        return replace(finding, notes=notes)
    return Finding(
        verdict.code,
        verdict.severity,
        f"{harm}: the derivative of `normal` is zero everywhere",
        evidence.site(draw.stack, "the result has a grad_fn, but passes on only zeros", "cut"),
        names=gather(evidence.names_at(draw.stack)[:5], cut_off),
        remedy=RsampleNormal(""),
        notes=notes,
        excerpt=evidence.excerpt(call, Highlight(node, "carrier", "takes the draw")),
    )


RULES = (
    Rule(
        "graph-cut",
        "cut-draw",
        "a draw that is used as if it were differentiable",
        TOPIC,
        _detect,
        _describe,
        rests_on_absence=True,
        applies=has_backward_calls,
    ),
)
