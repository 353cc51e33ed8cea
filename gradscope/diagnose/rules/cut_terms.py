"""A cut keeps one term of the loss from the weights that it came from, while another term hides that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradscope.diagnose import cuts
from gradscope.diagnose.blame import CutInLoss, describe_cut
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.excuses import CLOSURE_BY_HAND, KEPT_FIXED
from gradscope.diagnose.layers import Layers, is_layer
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.reach import TermReach, distinct_graphs, loss_terms, meant_to_train
from gradscope.diagnose.rules.graph_cut import REENTRANT, SAME_CUT, TOPIC, has_backward_calls
from gradscope.diagnose.starvation import without_gradient
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.diagnose.uses import runs_closure_by_hand
from gradscope.findings import Finding
from gradscope.ops import Trait, node_name, of_node
from gradscope.record.graph import ParameterId
from gradscope.source.files import called_name
from gradscope.source.flow import drops_value, follow

_TRAINS_ELSEWHERE = Excuse("dismissed", "the same term trains other weights in another backward call")
_BASELINE = Excuse("dismissed", "it is a baseline, subtracted from the same network's value for the live output")
_DETACHED = Excuse("dismissed", "the script also detaches the derivative, so it is meant as a target")
_NOT_OPTIMIZED = Excuse("dismissed", "the term may be meant for the weights that it reaches, which nothing updates")
_WEIGHTINGS = ("mul", "div", "dot", "reciprocal")
_NOT_A_VALUE = ("frozen", "nonfinite")


def _detect_idle_terms(evidence: Evidence) -> Iterator[Suspicion[CutInLoss]]:
    """Terms whose gradients are all thrown away, and that a cut keeps from the weights in training."""
    terms = loss_terms(evidence, finest=True)
    working = {reach.term.stack for reach in terms if set(reach.fates.values()) - {"discarded"}}
    for reach in terms:
        if set(reach.fates.values()) != {"discarded"} or reach.graph.truncated:
            continue
        aims = meant_to_train(evidence, reach.call)
        found = [(path, node) for path, node in _cuts_into(evidence, reach) if path.sources & aims]
        path = cuts.likeliest(evidence, [path for path, _ in found])
        if path is None:
            continue
        node = next(node for other, node in found if other is path)
        excuses = excuses_that_hold(
            (SAME_CUT, path.sources & without_gradient(evidence)),
            (_TRAINS_ELSEWHERE, reach.term.stack in working),
            (CLOSURE_BY_HAND, runs_closure_by_hand(evidence, reach.call.stack)),
            (_BASELINE, _is_baseline(reach, terms)),
            (_NOT_OPTIMIZED, _reaches_forgotten_weights(evidence, reach)),
            (REENTRANT, cuts.is_reentrant(evidence, path)),
        )
        details = CutInLoss(path, reach.call, node, reach.name)
        yield Suspicion(details, evidence.span(path.cut.stack), (), path.cut.count, 0, reach.call.iteration, excuses)


def _cuts_into(evidence: Evidence, reach: TermReach) -> Iterator[tuple[CutPath, int]]:
    """The cuts whose values enter a term, each with the node at which it does."""
    for cut_id, node in reach.cuts.items():
        cut = evidence.record.cuts[cut_id]
        if cut.kind not in _NOT_A_VALUE and not cut.straight_through:
            yield from ((path, node) for path in cuts.observed(evidence, [cut_id]))
    places = {}
    for index in sorted(reach.nodes, key=lambda index: -reach.graph.nodes[index].order):
        frames = evidence.stack(reach.graph.nodes[index].stack).frames
        places.update({evidence.source.node_at(span): index for span in frames[-1:]})
    for path, flow in cuts.escapes(evidence):
        entries = [index for place, index in places.items() if place in flow.carriers]
        if entries:
            yield path, min(entries, key=lambda index: reach.graph.nodes[index].order)


def _is_baseline(reach: TermReach, terms: list[TermReach]) -> bool:
    if not any(node_name(reach.graph.nodes[index].op) == "sub" for index in reach.term.sums):
        return False
    siblings = (other for other in terms if other.call is reach.call and other.term.sums == reach.term.sums)
    return any(other.trains and other.fates.keys() >= reach.fates.keys() for other in siblings)


def _reaches_forgotten_weights(evidence: Evidence, reach: TermReach) -> bool:
    for index in reach.fates:
        status = evidence.statuses[index]
        is_kept_fixed = any(excuse.holds(status) for excuse in KEPT_FIXED)
        if status.facts.declared and not (status.stepped or status.facts.moved) and not is_kept_fixed:
            return True
    return False


def _describe_idle_term(evidence: Evidence, verdict: Verdict[CutInLoss]) -> Finding:
    found = verdict.details
    reach = next(r for r in loss_terms(evidence, finest=True) if r.call is found.call and r.name == found.term)
    finding = describe_cut(evidence, found, f"the term `{found.term}` trains nothing", verdict.severity)
    reached = listed(evidence.owners(reach.fates))
    sources = listed(evidence.owners(found.path.sources & meant_to_train(evidence, found.call)))
    note = f"its gradient stops short of {sources}; it reaches only {reached}, where no update uses it"
    return replace(finding, notes=(note, *finding.notes))


def _detect_gathers(evidence: Evidence) -> Iterator[Suspicion[CutInLoss]]:
    """Gathered tensors in terms that do not also get the local tensor, which alone has a graph."""
    if not any(cut.kind == "gather" for cut in evidence.record.cuts):
        return
    for call, _ in distinct_graphs(evidence):
        terms = [reach for reach in loss_terms(evidence) if reach.call is call and _gathers_in(evidence, reach)]
        reached = {parameter for reach in terms for parameter in reach.fates}
        for reach in terms:
            for cut_id in _gathers_in(evidence, reach):
                cut = evidence.record.cuts[cut_id]
                # An encoder that is shared with the queries is reached, and still gets no gradient as that of the keys.
                unreached = cut.sources if cut.local_in_loss is False else cut.sources - reached
                missed = unreached & meant_to_train(evidence, call)
                if missed and reach.term.nodes:  # a term with no graph is reported as a constant
                    details = CutInLoss(CutPath(cut, missed), call, reach.cuts[cut_id], reach.name)
                    excuses = excuses_that_hold((SAME_CUT, cut.sources & without_gradient(evidence)))
                    yield Suspicion(details, evidence.span(cut.stack), (), cut.count, 0, call.iteration, excuses)


def _gathers_in(evidence: Evidence, reach: TermReach) -> list[int]:
    return [cut for cut in reach.cuts if evidence.record.cuts[cut].kind == "gather"]


def _describe_gather(evidence: Evidence, verdict: Verdict[CutInLoss]) -> Finding:
    found = verdict.details
    owners = listed(evidence.owners(found.path.sources))
    harm = f"the term `{found.term}` does not train {owners} through the gathered tensor"
    finding = describe_cut(evidence, found, harm, verdict.severity)
    return replace(finding, notes=("no result of all_gather has a grad_fn, not even this rank's own", *finding.notes))


def _describe_missed_weights(evidence: Evidence, verdict: Verdict[CutInLoss]) -> Finding:
    found = verdict.details
    harm = f"the term `{found.term}` does not train {listed(evidence.owners(found.path.sources))}"
    return describe_cut(evidence, found, harm, verdict.severity)


def _detect_copied_losses(evidence: Evidence) -> Iterator[Suspicion[CutInLoss]]:
    """Values that `torch.tensor` copied, in a term that trains no layer: learned loss weights and nothing else."""
    for reach in loss_terms(evidence, finest=True):
        if not reach.trains or any(is_layer(reach.graph.nodes[index]) for index in reach.nodes):
            continue
        for cut_id, node in reach.cuts.items():
            cut = evidence.record.cuts[cut_id]
            if cut.kind != "copy" or not cut.from_history or node_name(reach.graph.nodes[node].op) not in _WEIGHTINGS:
                continue
            if missed := (cut.sources - reach.trains) & meant_to_train(evidence, reach.call):
                details = CutInLoss(CutPath(cut, missed), reach.call, node, reach.name)
                excuses = excuses_that_hold((SAME_CUT, cut.sources & without_gradient(evidence)))
                yield Suspicion(details, evidence.span(cut.stack), (), cut.count, 0, reach.call.iteration, excuses)


def _detect_constant_derivatives(evidence: Evidence) -> Iterator[Suspicion[CutInLoss]]:
    """A network's derivative by its input, taken without create_graph, in a residual as of a differential equation."""
    for reach in loss_terms(evidence):
        for cut_id in reach.cuts:
            cut = evidence.record.cuts[cut_id]
            if cut.kind != "gradient" or cut.op != "grad":
                continue
            leaves = [evidence.statuses[index] for index in cut.sources]
            by_input = any(leaf.facts.differentiated and not (leaf.facts.declared or leaf.trained) for leaf in leaves)
            network = cut.sources & meant_to_train(evidence, reach.call)
            if by_input and network and (node := _residual_with(reach, cut_id, network)) is not None:
                details = CutInLoss(CutPath(cut, network), reach.call, node, reach.name)
                flow = follow(evidence.source, evidence.stack(cut.stack).frames, drops_value)
                excuses = excuses_that_hold((_DETACHED, "detach" in map(called_name, flow.carriers)))
                yield Suspicion(details, evidence.span(cut.stack), (), cut.count, 0, reach.call.iteration, excuses)


def _residual_with(reach: TermReach, cut: int, network: set[ParameterId]) -> int | None:
    """The node that adds a constant to the network's own output or to plain coefficients, to be driven to zero."""
    layers = Layers(reach.graph)
    last_arithmetic = layers.arithmetic_before(reach.term.nodes)
    entries = {index for index in reach.nodes if cut in reach.graph.nodes[index].cuts}
    if not entries <= last_arithmetic:
        return None  # it is fed to a layer, as an adversarial perturbation is
    for index in sorted(entries):
        is_sum = of_node(reach.graph.nodes[index].op).has(Trait.ADDITIVE)
        is_own = all(layers.weights_of(layer) & network for layer in layers.last_layers([index]))
        if is_sum and is_own and index not in reach.term.sums:
            return index
    return None


def _describe_constant_derivative(evidence: Evidence, verdict: Verdict[CutInLoss]) -> Finding:
    harm = f"the derivative in `{verdict.details.term}` is a constant, so its gradient is incomplete"
    return describe_cut(evidence, verdict.details, harm, verdict.severity)


RULES = (
    Rule(
        "graph-cut",
        "gathered-constant",
        "results of all_gather that enter the loss without the local tensor",
        TOPIC,
        _detect_gathers,
        _describe_gather,
        rests_on_absence=True,
        applies=has_backward_calls,
    ),
    Rule(
        "graph-cut",
        "idle-term",
        "a term of the loss whose gradients are all thrown away",
        TOPIC,
        _detect_idle_terms,
        _describe_idle_term,
        rests_on_absence=True,
        blinded_by=("backward-calls", "gradient-events"),
        applies=has_backward_calls,
    ),
    Rule(
        "graph-cut",
        "copied-losses",
        "losses that are copied into a new tensor and then weighted",
        TOPIC,
        _detect_copied_losses,
        _describe_missed_weights,
        rests_on_absence=True,
        applies=has_backward_calls,
    ),
    Rule(
        "graph-cut",
        "constant-derivative",
        "a derivative without a graph in a residual",
        TOPIC,
        _detect_constant_derivatives,
        _describe_constant_derivative,
        applies=has_backward_calls,
    ),
)
