"""Finds where an operation is given probabilities, log-probabilities or logits, and expects another of the three."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from gradscope import op_families as families
from gradscope.capture.collectors.lineages import HeardCall, Inspector, Trail
from gradscope.capture.collectors.scales import axis_of, scale_of_result
from gradscope.capture.core.clock import Clock
from gradscope.capture.leaves.lineage import Scaled
from gradscope.capture.stacks.sites import CallSite
from gradscope.record.loss_inputs import Activation, Scale
from gradscope.record.model import Record

MOST_OTHER_USES = 8
_TAKE_LOGITS = frozenset(
    {"cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss", "soft_margin_loss"}
    | {"log_softmax", "log_sigmoid", "gumbel_softmax", "softmax", "sigmoid"}
)
_TAKE_LOG_PROBABILITIES = frozenset({"nll_loss", "ctc_loss", "kl_div"})
_CATEGORICAL = "torch.distributions.categorical"
_LAYERS = families.LAYERS | families.MATRIX_PRODUCTS
_ORDERINGS = frozenset({"argmax", "argmin", "argsort"})  # an activation does not change their result


@dataclass(frozen=True)
class _Expectation:
    consumer: str
    position: int
    keyword: str
    scale: Scale


class ResultTrail(Trail):
    """Follows a consumer's result until it is a single number, or enters a layer."""

    def __init__(self, facts: Activation, site: CallSite, producer: CallSite) -> None:
        self.facts = facts
        self.site = site
        self.producer = producer
        self.later_ops: dict[str, None] = {}
        self.totals: set[CallSite] = set()

    def passes_through(self, heard: HeardCall) -> bool:
        if not heard.outputs or heard.op in _LAYERS:
            return False
        self.later_ops[heard.op] = None
        if heard.outputs[0][0].dim() == 0:
            self.totals.add(heard.site)
            return False
        return True


class Activations(Inspector):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._trails: dict[tuple[CallSite, int], ResultTrail] = {}
        self._uses: dict[object, dict[tuple[str, int], None]] = {}  # by the producer's place

    def inspect(self, heard: HeardCall) -> bool:
        passed_on = scale_of_result(heard)
        is_mismatch = False
        for expectation in _expectations(heard):
            lineage = heard.lineage_of(heard.call.argument(expectation.position, expectation.keyword))
            if lineage and lineage.scaled and _is_mismatch(heard, expectation, lineage.scaled):
                self._note(heard, expectation, lineage.scaled)
                is_mismatch = True
        if not is_mismatch:
            self._note_uses(heard, passed_on)
        for tensor, lineage in heard.outputs:
            if tensor.is_floating_point():
                lineage.scaled = passed_on
        return False

    def snapshot(self, record: Record) -> None:
        record.activations = [
            replace(
                trail.facts,
                later_ops=tuple(trail.later_ops),
                other_uses=tuple(self._uses.get(_place_of(trail.producer), ())),
                backpropagated=trail.site.walked > 0,
                is_in_loss_formula=any(total.walked for total in list(trail.totals)),
            )
            for trail in list(self._trails.values())
        ]

    def _note(self, heard: HeardCall, expectation: _Expectation, given: Scaled) -> None:
        key = heard.site, expectation.position
        if key not in self._trails:
            facts = Activation(
                expectation.consumer,
                heard.site.id,
                expectation.position,
                expectation.scale,
                given.scale,
                given.op,
                given.site.id,
                self._clock.iteration,
                _class_axis(heard),
                given.is_changed,
                is_reduced=heard.call.kwargs.get("reduction") != "none",
            )
            self._trails[key] = ResultTrail(facts, heard.site, given.site)
        if heard.outputs and heard.outputs[0][0].dim() == 0:
            self._trails[key].totals.add(heard.site)
        else:
            heard.start(self._trails[key])

    def _note_uses(self, heard: HeardCall, passed_on: Scaled | None) -> None:
        """Note what else depends on an activation, which a fix must then leave in place."""
        if heard.op in _ORDERINGS or heard.site.stack.library == _CATEGORICAL:
            return
        for _, lineage in heard.inputs:
            scaled = lineage.scaled
            if scaled is None or (passed_on and passed_on.site is scaled.site):
                continue
            if scaled.scale != "logits" or heard.op in ("logsumexp", "exp"):
                uses = self._uses.setdefault(_place_of(scaled.site), {})
                if len(uses) < MOST_OTHER_USES:
                    uses[heard.op, heard.site.id] = None


def _place_of(site: CallSite) -> object:
    """What the calls of one activation share, in training and in evaluation."""
    if site.direct:
        return site.stack.span
    return site.stack.module if "." in site.stack.module else site


def _expectations(heard: HeardCall) -> list[_Expectation]:
    op, call = heard.op, heard.call
    if heard.site.stack.library == _CATEGORICAL:  # its constructor normalises whichever argument it is given
        if op == "logsumexp":
            return [_Expectation("Categorical", 0, "input", "logits")]
        if op == "div":
            return [_Expectation("Categorical", 0, "input", "probabilities")]
    if op in _TAKE_LOGITS:
        return [_Expectation(op, 0, "logits" if op == "gumbel_softmax" else "input", "logits")]
    if op == "kl_div":
        target: Scale = "log-probabilities" if call.kwargs.get("log_target") else "probabilities"
        return [_Expectation(op, 0, "input", "log-probabilities"), _Expectation(op, 1, "target", target)]
    if op in _TAKE_LOG_PROBABILITIES:
        return [_Expectation(op, 0, "log_probs" if op == "ctc_loss" else "input", "log-probabilities")]
    return []


def _is_mismatch(heard: HeardCall, expectation: _Expectation, given: Scaled) -> bool:
    if expectation.consumer == "Categorical" and given.scale == "logits":  # any positive weights serve as `probs`
        return False
    if expectation.scale != "logits":
        return given.scale != expectation.scale
    if given.scale != "probabilities":  # log-probabilities are logits too
        return False
    if heard.op == "softmax":  # softmaxes over two axes, or one over gates, are designs of their own
        axis = axis_of(heard)
        return given.op != "sigmoid" and (None in (given.axis, axis) or given.axis == axis)
    return True


def _class_axis(heard: HeardCall) -> int | None:
    if heard.op == "nll_loss" and heard.inputs[0][0].dim() > 2:
        return 1 - heard.inputs[0][0].dim()
    return -1
