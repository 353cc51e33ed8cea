"""Steps that are rounded away, and steps that a later write undoes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.gradient_path import JOIN, Factor, gradient_path
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.rules.spent_rates import TOPIC
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding
from gradscope.quantities import counted
from gradscope.record.graph import ParameterId
from gradscope.record.rates import rate_of
from gradscope.record.updates import Changes, WriteAfterStep
from gradscope.source.files import called_name

LEAST_STEPS = 8
LEAST_SAMPLED = 16
HALF_TYPES = {"bfloat16": 256, "float16": 2048}  # a step below about this fraction of a weight is lost
# Elements near zero have finer spacing, and move when no other does.
MOVING_SHARE_IN_HALF, MOVING_SHARE = 0.25, 0.1
DECADES_OF_VANISHING = 4  # with less, the path is not named as the cause

_WARM_UP = Excuse("dismissed", "the learning rate is still warming up")
_REDUNDANT = Excuse("dismissed", "only biases are affected, whose gradient can be mere rounding error")
_MAY_COMPENSATE = Excuse("note", "the update may keep what is rounded away, as Kahan summation and master weights do")
_NO_CAUSE = Excuse("note", "nothing on the way from the loss makes the gradient vanish")
_USED_FIRST = Excuse("dismissed", "the model is run with the stepped weights before they are put back")
_PHASE = Excuse("dismissed", "the writes stop before the run ends")


@dataclass(frozen=True)
class Vanishing:
    factor: Factor | None  # the operations that shrink the gradient most
    decades: float  # of the whole path


def _latest_changes(evidence: Evidence) -> dict[ParameterId, tuple[int, Changes]]:
    """Each parameter's latest measured step in which it had a gradient."""
    latest = {}
    for effect in evidence.record.step_effects:
        latest.update({at: (effect.step, changes) for at, changes in effect.changes.items() if changes.with_gradient})
    return latest


def _stuck(evidence: Evidence, in_half: bool) -> dict[ParameterId, int]:
    """The weights that get gradients and have not moved, or hardly any of whose elements have; with their steps."""
    record, stuck = evidence.record, {}
    share = MOVING_SHARE_IN_HALF if in_half else MOVING_SHARE
    for index, (step, changes) in _latest_changes(evidence).items():
        facts, rate = record.parameters[index], rate_of(record.rates, index)
        if (facts.dtype in HALF_TYPES) != in_half or (rate is not None and not rate.highest.rate):
            continue
        few_moved = changes.with_gradient >= LEAST_SAMPLED and changes.since_start <= share * changes.with_gradient
        if facts.unmoved or few_moved:
            stuck[index] = min(step, facts.gradients - facts.zero_gradients or facts.gradients)
    for index, facts in enumerate(record.parameters):
        is_by_hand = not facts.optimizers and facts.had_nonzero_grad and facts.instances == 1
        if is_by_hand and facts.unmoved and (facts.dtype in HALF_TYPES) == in_half and _steps_directly(evidence, index):
            stuck[index] = facts.unmoved_until
    return stuck


def _steps_directly(evidence: Evidence, parameter: ParameterId) -> bool:
    """Whether the statement that writes to a weight reads its gradient, so that nothing is accumulated in between."""
    for history in evidence.histories[parameter]:
        statements: dict[str, set[object]] = {"read": set(), "update": set()}
        for event in history.events:
            if event.kind in statements:
                statements[event.kind].add(evidence.source.statement_at(evidence.span(event.stack)))
        if (statements["read"] & statements["update"]) - {None}:
            return True
    return False


def _common_excuses(evidence: Evidence, parameters: set[ParameterId]) -> list[Excuse]:
    record = evidence.record
    rates = [rate for at in parameters if (rate := rate_of(record.rates, at))]
    return excuses_that_hold(
        (_WARM_UP, rates and all(_is_warming_up(rate.highest.step, rate.last.step) for rate in rates)),
        (_REDUNDANT, all(record.parameters[at].name.endswith("bias") for at in parameters)),
    )


def _is_warming_up(peak_step: int, steps: int) -> bool:
    """Whether the rate peaked so late that the latest measured step, past the run's middle, may have come before."""
    return peak_step > 1 << (steps.bit_length() - 1) or peak_step == steps


def _detect_rounding(evidence: Evidence) -> Iterator[Suspicion[None]]:
    record, stuck = evidence.record, _stuck(evidence, in_half=True)
    by_model: dict[object, set[ParameterId]] = {}
    for index in stuck:
        facts = record.parameters[index]
        by_model.setdefault((facts.dtype, facts.optimizers), set()).add(index)
    for parameters in by_model.values():
        excuses = _common_excuses(evidence, parameters)
        excuses += excuses_that_hold((_MAY_COMPENSATE, any(_may_compensate(evidence, at) for at in parameters)))
        first = record.parameters[min(parameters)]
        span = evidence.span(first.born if first.cast is None else first.cast)
        yield Suspicion(None, span, parameters, max(stuck[at] for at in parameters), excuses=excuses)


def _may_compensate(evidence: Evidence, parameter: ParameterId) -> bool:
    """Compensation needs state outside the weight, which torch's optimizers do not keep."""
    record = evidence.record
    facts = record.parameters[parameter]
    if facts.optimizers and any(parameter in write.parameters for write in record.writes_after_steps):
        return True
    return any(record.optimizers[index].keeps_own_state for index in facts.optimizers)


def _describe_rounding(evidence: Evidence, verdict: Verdict[None]) -> Finding:
    record, owners = evidence.record, evidence.owners(verdict.parameters)
    first = record.parameters[min(verdict.parameters)]
    unmoved = {at for at in verdict.parameters if record.parameters[at].unmoved}
    notes = [f"in {first.dtype}, a step below about 1/{HALF_TYPES[first.dtype]} of a weight leaves it as it was"]
    if unmoved:
        steps = counted(verdict.suspicion.seen, "step")
        notes.append(f"no element of {listed(evidence.owners(unmoved))} had changed after {steps}")
    if partly := [
        changes for at, (_, changes) in _latest_changes(evidence).items() if at in verdict.parameters - unmoved
    ]:
        moved, sampled = sum(one.since_start for one in partly), sum(one.with_gradient for one in partly)
        others = listed(evidence.owners(verdict.parameters - unmoved))
        notes.append(f"in {others}, only {moved:,} of {sampled:,} sampled elements with a gradient had changed")
    stack = first.born if first.cast is None else first.cast
    stepped = record.optimizers[first.optimizers[0]].stepped if first.optimizers else first.updated
    return Finding(
        verdict.code,
        verdict.severity,
        f"the updates of {listed(owners)} are rounded away: the weights are {first.dtype}",
        evidence.site(stack, f"the weights become {first.dtype} here", "made"),
        some(evidence.site(stepped, "these steps are too small for that type", "stepped")),
        gather(owners[:4], first.dtype, evidence.names_at(stack)),
        f"keep the trained weights in float32, and compute under torch.autocast(..., dtype=torch.{first.dtype})",
        tuple(notes),
    )


def _detect_vanishing(evidence: Evidence) -> Iterator[Suspicion[Vanishing]]:
    record, stuck = evidence.record, _stuck(evidence, in_half=False)
    by_model: dict[str, set[ParameterId]] = {}
    for index in stuck:
        by_model.setdefault(record.parameters[index].model, set()).add(index)
    for parameters in by_model.values():
        weights = [at for at in parameters if not record.parameters[at].name.endswith("bias")]
        path = gradient_path(evidence, weights)
        factors = path.factors() if path else []
        shrinking = [factor for factor in factors if factor.decades < 0 and factor.operation != JOIN]
        details = Vanishing(next(iter(shrinking), None), sum(factor.decades for factor in factors))
        has_cause = details.factor is not None and details.decades <= -DECADES_OF_VANISHING
        excuses = _common_excuses(evidence, parameters) + excuses_that_hold((_NO_CAUSE, not has_cause))
        span = evidence.span(details.factor.stacks[0]) if details.factor else None
        yield Suspicion(details, span, parameters, max(stuck[at] for at in parameters), excuses=excuses)


def _describe_vanishing(evidence: Evidence, verdict: Verdict[Vanishing]) -> Finding:
    record, owners, factor = evidence.record, evidence.owners(verdict.parameters), verdict.details.factor
    first = record.parameters[min(verdict.parameters)]
    stepped = record.optimizers[first.optimizers[0]].stepped if first.optimizers else first.updated
    step = evidence.site(stepped, "these steps are too small to change the weights", "stepped")
    harm = f"{listed(owners)} {verb(owners, 'does', 'do')} not change"
    if factor is None or verdict.excuse is _NO_CAUSE:
        remedy = "check the learning rate and the scale of the loss; `gradscope why` shows both"
        return Finding(
            verdict.code, verdict.severity, f"{harm}: the steps are rounded away", step, (), gather(owners), remedy
        )
    name, size = factor.operation, f"1e{round(factor.decades)}"
    who = f"`{name}` shrinks it" if factor.count == 1 else f"{factor.count} `{name}` operations shrink it"
    remedy = f"check the scale of the values that enter `{name}`, and the initialisation of the weights there"
    if name in ("sigmoid", "tanh", "softmax") and factor.count > 2:
        remedy = f"replace `{name}` with ReLU or GELU, or add residual connections and normalisation"
    elif name in ("sigmoid", "tanh", "softmax"):
        remedy = f"`{name}` is saturated: normalise its input, or scale it down"
    return Finding(
        verdict.code,
        verdict.severity,
        f"{harm}: the gradient vanishes on its way, where {who} by {size}",
        evidence.site(factor.stacks[0], f"`{name}` runs here", "cut"),
        some(step),
        gather(owners[:3], name, evidence.stack(factor.stacks[0]).module, evidence.names_at(factor.stacks[0])),
        remedy,
        (f"from the loss to the weights, the gradient's norm shrinks by 1e{round(verdict.details.decades)} in all",),
    )


def _detect_undoing(evidence: Evidence) -> Iterator[Suspicion[WriteAfterStep]]:
    for write in evidence.record.writes_after_steps:
        shares = [share for share in write.kept if share is not None]
        if not shares or len(shares) < len(write.kept) or not -0.01 < max(shares) < 0.5:
            continue
        steps = evidence.record.optimizers[write.optimizer].steps
        period = (write.last_step - write.first_step) / max(write.writes - 1, 1)
        excuses = excuses_that_hold(
            (_USED_FIRST, write.used_before),
            (_PHASE, steps - write.last_step > 2 * period),
        )
        span = evidence.span(write.stack)
        yield Suspicion(write, span, write.parameters, write.writes, iteration=write.iteration, excuses=excuses)


def _describe_undoing(evidence: Evidence, verdict: Verdict[WriteAfterStep]) -> Finding:
    write, owners = verdict.details, evidence.owners(verdict.parameters)
    kept = max(share for share in write.kept if share is not None)
    label = "this puts the same values back each time"
    if kept > 0:
        label = f"this keeps {100 * kept:.2g}% of the weights, and takes the rest from values that never change"
    frames = evidence.stack(write.stack).frames
    caller = frames[-2] if len(frames) > 1 and frames[-2].function == _stepping_function(evidence, write) else None
    stepped = evidence.record.optimizers[write.optimizer].stepped
    remedy = (
        "write to the average or the copy, and only read the trained weights: source and destination may be swapped"
    )
    if write.perturbed is not None and not kept:
        remedy = f"if this takes back the change at {evidence.place(write.perturbed)}, move it before the step"
    return Finding(
        verdict.code,
        verdict.severity,
        f"the updates of {listed(owners)} are undone by a write after the step",
        evidence.site(write.stack, label, "written"),
        some(
            evidence.site(stepped, "the weights are updated here", "stepped"),
            evidence.site(write.stack, "the write is called from here", "used", span=caller) if caller else None,
        ),
        gather(owners[:2], evidence.names_at(write.stack)[:4], called_name(evidence.source.node_at(caller))),
        remedy,
    )


def _stepping_function(evidence: Evidence, write: WriteAfterStep) -> str:
    span = evidence.span(evidence.record.optimizers[write.optimizer].stepped)
    return span.function if span else ""


def _has_steps(evidence: Evidence) -> bool:
    return any(status.trained for status in evidence.statuses)


RULES = (
    Rule(
        "update-lost",
        "undone-step",
        "a write that undoes the step",
        TOPIC,
        _detect_undoing,
        _describe_undoing,
        unit="write",
        least_seen=3,
        applies=_has_steps,
    ),
    Rule(
        "update-lost",
        "rounded-step",
        "steps that half precision rounds away",
        TOPIC,
        _detect_rounding,
        _describe_rounding,
        unit="step",
        least_seen=LEAST_STEPS,
        rests_on_absence=True,
        follows_from=("nonfinite", "spent-rate", "undone-step", "not-optimized", "grad-lifecycle"),
        applies=_has_steps,
    ),
    Rule(
        "update-lost",
        "vanished-gradient",
        "a gradient that vanishes before it can move its weights",
        TOPIC,
        _detect_vanishing,
        _describe_vanishing,
        unit="step",
        least_seen=LEAST_STEPS,
        rests_on_absence=True,
        follows_from=("nonfinite", "spent-rate", "undone-step", "not-optimized", "grad-lifecycle", "zero-gradient"),
        applies=_has_steps,
    ),
)
