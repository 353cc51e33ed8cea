"""No step applies the gradients: they are erased first, the step comes too early, or backward is never called."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from gradscope.diagnose import cuts
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import CLOSURE_BY_HAND, GRADIENT_ELSEWHERE
from gradscope.diagnose.rules.grad_lifecycle import TOPIC, has_updates
from gradscope.diagnose.starvation import without_gradient
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.diagnose.uses import any_use, runs_closure_by_hand
from gradscope.findings import Finding
from gradscope.quantities import counted
from gradscope.record.facts import CallSummary
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId
from gradscope.record.training import Event
from gradscope.remedies import Remedy
from gradscope.remedies.gradients import AddStep, CallBackward, MoveZeroGrad, StepAfterBackward
from gradscope.source.files import span_of

LEAST_ERASED_SHARE = 0.3

_HOOKED = Excuse("dismissed", "a hook or a shared buffer sees the gradients of this call")
_MOSTLY_USED = Excuse("dismissed", "most gradients of this call are used, so the others may be skipped on purpose")
_SELECTIVE = Excuse("dismissed", "some gradients are dropped just before a step that applies others, as for freezing")
_FOR_CUT_WEIGHTS = Excuse("dismissed", "the call is meant for weights that are cut off from it, which is graph-cut")
_FOR_IDLE_OPTIMIZER = Excuse("dismissed", "the call is meant for the next step, whose weights it does not reach")
_MOVED = Excuse("dismissed", "the parameters are updated without the optimizer")
_WATCHED = Excuse("note", "a hook or retain_grad() looks at the gradients on their way")
_OUTSIDE_TRAINING = Excuse("note", "the call is outside the training loop, like a warm-up or a saliency map")
_OTHER_LOOP = Excuse("dismissed", "the step is not in the loop that runs the model")


@dataclass
class _Fates:
    """How often the gradients of one backward call were used, and how often erased, by parameter."""

    used: Counter[ParameterId] = field(default_factory=Counter)
    erased: Counter[ParameterId] = field(default_factory=Counter)
    clearings: Counter[StackId] = field(default_factory=Counter)


@dataclass(frozen=True)
class Erased:
    way: Literal["no-step", "early-step", "early-clearing"]
    backward: StackId
    clearing: StackId
    optimizer: int


def _detect_erased(evidence: Evidence) -> Iterator[Suspicion[Erased]]:
    record = evidence.record
    for call in record.calls:
        fates = _fates_of(evidence, call)
        held = {index for index in fates.erased if record.parameters[index].optimizers}
        if call.first.kind != "backward" or not held:
            continue
        optimizer = record.parameters[min(held)].optimizers[0]
        clearing = fates.clearings.most_common(1)[0][0]
        erased = Erased(_way_of_erasing(evidence, call, optimizer), call.first.stack, clearing, optimizer)
        yield Suspicion(
            erased,
            evidence.span(call.first.stack),
            held,
            max(fates.erased.values()),
            call.count,
            excuses=_excuses_for_erasing(evidence, call, erased, fates),
        )


def _fates_of(evidence: Evidence, call: CallSummary) -> _Fates:
    backward, fates = Event("backward", call.first.stack), _Fates()
    histories = [history for history in evidence.record.histories if backward in history.events]
    ever_stepped = any(event.kind == "step" for history in histories for event in history.events)
    for history in histories:
        for position, event in enumerate(history.events):
            later = history.events[position + 1 :]
            if event != backward or not later:
                continue
            kinds = {event.kind for event in later}
            # A script that measures the gradient and then skips the step has used it.
            if any_use(evidence, later) or "other-step" in kinds or (ever_stepped and "read" in kinds):
                fates.used.update(history.counts)
            elif later[-1].kind == "clear":
                fates.erased.update(history.counts)
                fates.clearings[later[-1].stack] += sum(history.counts.values())
    return fates


def _way_of_erasing(
    evidence: Evidence, call: CallSummary, optimizer: int
) -> Literal["no-step", "early-step", "early-clearing"]:
    facts = evidence.record.optimizers[optimizer]
    if not facts.steps:
        return "no-step"
    if facts.empty_steps * 2 > facts.steps and _steps_first(evidence, Event("backward", call.first.stack), optimizer):
        return "early-step"
    return "early-clearing"


def _steps_first(evidence: Evidence, backward: Event, optimizer: int) -> bool:
    timeline = evidence.record.timeline
    first = next((iteration for iteration, event in timeline if event == backward), None)
    if first is None:
        return False
    events = [event for iteration, event in timeline if iteration == first]
    return any(event.optimizer == optimizer for event in events[: events.index(backward)])


def _excuses_for_erasing(evidence: Evidence, call: CallSummary, erased: Erased, fates: _Fates) -> list[Excuse]:
    record = evidence.record
    optimizer, held = record.optimizers[erased.optimizer], evidence.held_by(erased.optimizer)
    mostly_used = any(
        fates.erased[index] < LEAST_ERASED_SHARE * (fates.erased[index] + used) for index, used in fates.used.items()
    )
    unfed = without_gradient(evidence) - held
    excuses = excuses_that_hold(
        (_HOOKED, any(record.parameters[index].exposed for index in call.parameters)),
        (_MOSTLY_USED, mostly_used),
        (CLOSURE_BY_HAND, runs_closure_by_hand(evidence, erased.backward)),
        (_SELECTIVE, _drops_only_some(evidence, erased)),
        (_FOR_CUT_WEIGHTS, any(path.sources & unfed for path in cuts.observed(evidence, call.cuts))),
        (_FOR_IDLE_OPTIMIZER, _precedes_idle_step(evidence, erased, unfed)),
    )
    if erased.way == "no-step":
        moved = any(record.parameters[index].moved for index in held.intersection(fates.erased))
        excuses += excuses_that_hold((_MOVED, moved), (_WATCHED, record.watched))
    elif not fates.used and optimizer.empty_steps * 2 <= optimizer.steps:
        in_training = _in_loop_of(evidence, erased.backward, optimizer.stepped)
        excuses += excuses_that_hold((_WATCHED, record.watched), (_OUTSIDE_TRAINING, not in_training))
    return excuses


def _drops_only_some(evidence: Evidence, erased: Erased) -> bool:
    """Whether the clearing stands between the backward call and a step that still has gradients to apply."""
    optimizer = evidence.record.optimizers[erased.optimizer]
    if optimizer.stepped is None or optimizer.empty_steps:
        return False
    events = [event for _, event in evidence.record.timeline]
    step = Event("step", optimizer.stepped, erased.optimizer)
    wanted = Event("backward", erased.backward), Event("clear", erased.clearing), step
    return wanted in zip(events, events[1:], events[2:], strict=False)


def _precedes_idle_step(evidence: Evidence, erased: Erased, unfed: set[ParameterId]) -> bool:
    """Whether the step right after a backward call is that of another optimizer, whose weights get no gradient.

    An actor's loss fills the critic's gradients on its way, and it is right to erase those.
    """
    for (_, event), (_, following) in pairwise(evidence.record.timeline):
        if event == Event("backward", erased.backward) and following.optimizer is not None:
            held = evidence.held_by(following.optimizer)
            return following.kind == "step" and bool(held) and held <= unfed
    return False


def _in_loop_of(evidence: Evidence, stack: StackId | None, step: StackId | None) -> bool:
    """Whether a call runs inside the innermost loop around a step. With no such loop, any call does."""
    around_step = evidence.loops(step)
    return not around_step or around_step[-1] in evidence.loops(stack)


def _describe_erased(evidence: Evidence, verdict: Verdict[Erased]) -> Finding:
    erased, suspicion = verdict.details, verdict.suspicion
    name, step = evidence.optimizer_name(erased.optimizer), evidence.record.optimizers[erased.optimizer].stepped
    computed = evidence.site(erased.backward, "the gradients are computed here", "backward")
    cleared = evidence.site(erased.clearing, "and erased here, unused", "cleared")
    remedy: Remedy | str
    if erased.way == "no-step":
        title = f"`{name}` never steps, so nothing learns"
        cause, sites, remedy = computed, some(cleared), AddStep(name, evidence.stack(erased.backward).frames)
    elif erased.way == "early-step":
        title = f"`{name}` steps before the backward call, so nothing learns"
        cause = evidence.site(step, "this step has no gradient to apply", "stepped")
        sites, remedy = some(computed, cleared), StepAfterBackward(name)
    else:
        title = (
            f"gradients are erased before any step uses them, in {suspicion.seen:,} of"
            f" {counted(suspicion.chances, 'backward call')}"
        )
        cause = evidence.site(erased.clearing, "this erases gradients that no step has used", "cleared")
        sites, remedy = some(computed, evidence.site(step, "the step comes only here", "stepped")), MoveZeroGrad(name)
    names = gather(name, evidence.owners(verdict.parameters)[:4], evidence.names_at(erased.clearing))
    return Finding(verdict.code, verdict.severity, title, cause, sites, names, remedy)


def _detect_no_backward(evidence: Evidence) -> Iterator[Suspicion[int]]:
    """Optimizers that step on parameters which the model uses, in a run that computes no gradient at all."""
    record = evidence.record
    if record.calls:
        return
    used = evidence.parameters_where(lambda status: status.expects_gradient and status.facts.used is not None)
    running = [loop for index in used for loop in evidence.loops(record.parameters[index].used)]
    for index, optimizer in enumerate(record.optimizers):
        held, span = used & evidence.held_by(index), evidence.span(optimizer.stepped)
        if held and span and optimizer.empty_steps == optimizer.steps:
            loops = evidence.loops(optimizer.stepped)
            excuses = excuses_that_hold((_OTHER_LOOP, not loops or loops[-1] not in running))
            yield Suspicion(index, span, held, optimizer.steps, optimizer.steps, excuses=excuses)


def _describe_no_backward(evidence: Evidence, verdict: Verdict[int]) -> Finding:
    name, step = evidence.optimizer_name(verdict.details), evidence.record.optimizers[verdict.details].stepped
    cause = evidence.site(step, "this step has no gradient to apply", "stepped")
    assert cause is not None
    sites = some()
    remedy: Remedy | str = f"call .backward() on the loss before {name}.step()"
    if uncalled := _uncalled_backward(evidence.source.function_at(cause.span) or evidence.loops(step)[-1]):
        sites, remedy = some(cause), CallBackward(ast.unparse(uncalled))
        cause = evidence.site(None, "without () this does nothing", "backward", None, span_of(uncalled, cause.span))
    return Finding(
        verdict.code,
        verdict.severity,
        f"`{name}` steps, but backward is never called, so nothing learns",
        cause,
        sites,
        gather(name, evidence.owners(verdict.parameters)[:4]),
        remedy,
    )


def _uncalled_backward(body: ast.AST) -> ast.Attribute | None:
    for node in ast.walk(body):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Attribute) and node.value.attr == "backward":
            return node.value
    return None


RULES = (
    Rule(
        "grad-lifecycle",
        "erased",
        "gradients that are erased before a step uses them",
        TOPIC,
        _detect_erased,
        _describe_erased,
        unit="backward call",
        least_seen=2,
        rests_on_absence=True,
        blinded_by=("gradient-events", "gradient-reads"),
        follows_from=("not-optimized", "nonfinite", "shared-gradient", "kept-gradient"),
        applies=has_updates,
    ),
    Rule(
        "grad-lifecycle",
        "no-backward",
        "steps with no backward call",
        TOPIC,
        _detect_no_backward,
        _describe_no_backward,
        unit="step",
        least_seen=2,
        excuses=GRADIENT_ELSEWHERE,
        rests_on_absence=True,
        blinded_by=("backward-calls", "compiled-region"),
        applies=has_updates,
    ),
)
