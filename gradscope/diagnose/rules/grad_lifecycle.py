"""A step applies gradients that do not belong to it: those of earlier updates, or those of another backward call."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import HOOKED
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.starvation import gradient_is_used
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.diagnose.uses import any_use
from gradscope.findings import Finding, Site
from gradscope.quantities import counted
from gradscope.record.facts import CallSummary
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId
from gradscope.record.training import Event, History
from gradscope.remedies.gradients import AddZeroGrad

UPDATES_IN_A_HISTORY = 3  # a history with more stands for any larger number

_RESCALED = Excuse("note", "the script modifies the gradients between updates, which may be a momentum of its own")
_SHARED_TRUNK = Excuse("note", "a shared trunk may be meant to collect the gradients of several heads")
_SERVES_BOTH = Excuse("note", "the call stands beside the training loss, and may be meant to train the weights too")


@dataclass(frozen=True)
class Uncleared:
    history: History
    backward: Event  # that adds to the gradient of the previous update
    update: Event
    rescaled: bool


def _detect_uncleared(evidence: Evidence) -> Iterator[Suspicion[Uncleared]]:
    by_backward: dict[StackId, list[Uncleared]] = {}
    for history in evidence.record.histories:
        if uncleared := _uncleared_in(evidence, history):
            by_backward.setdefault(uncleared.backward.stack, []).append(uncleared)
    for stack, found in by_backward.items():
        first = found[0]
        parameters = {index for uncleared in found for index in uncleared.history.counts}
        seen, chances = _count_uncleared(evidence, min(parameters), first.update)
        yield Suspicion(
            first,
            evidence.span(stack),
            parameters,
            seen,
            chances,
            excuses=excuses_that_hold((_RESCALED, first.rescaled)),
        )


def _updates_in(evidence: Evidence, history: History) -> list[int]:
    """The positions of a history's updates. Under an optimizer, a write by hand is only a perturbation."""
    by_hand = not any(evidence.record.parameters[index].optimizers for index in history.counts)
    return [
        position
        for position, event in enumerate(history.events)
        if event.kind == "step" or (by_hand and event.kind == "update" and any_use(evidence, history.events[:position]))
    ]


def _uncleared_in(evidence: Evidence, history: History) -> Uncleared | None:
    events = history.events
    if events[0].kind != "backward":
        return None
    for first, second in pairwise(_updates_in(evidence, history)):
        between = events[first + 1 : second]
        backward = next((event for event in between if event.kind == "backward"), None)
        if backward is not None and events[first].optimizer == events[second].optimizer:
            rescaled = any(event.kind == "modify" and not evidence.stack(event.stack).library for event in between)
            return Uncleared(history, backward, events[second], rescaled)
    return None


def _count_uncleared(evidence: Evidence, parameter: ParameterId, update: Event) -> tuple[int, int]:
    """How many updates of a parameter also applied an earlier gradient, and how many updates it had."""
    record = evidence.record
    fresh = stale = 0
    abridged = False
    for history in evidence.histories[parameter]:
        updates = [at for at in _updates_in(evidence, history) if history.events[at].optimizer == update.optimizer]
        if not updates:
            continue
        events = history.events
        repeats = sum(
            any(event.kind == "backward" for event in events[first:second]) for first, second in pairwise(updates)
        )
        fresh += history.counts[parameter]
        stale += history.counts[parameter] * repeats
        abridged |= len(updates) > UPDATES_IN_A_HISTORY
    if not abridged:
        return stale, fresh + stale
    total = record.observed_iterations
    if update.optimizer is not None:
        optimizer = record.optimizers[update.optimizer]
        total = min(optimizer.steps - optimizer.empty_steps, record.parameters[parameter].gradients)
    total = max(total, fresh + stale)
    return total - fresh, total


def _describe_uncleared(evidence: Evidence, verdict: Verdict[Uncleared]) -> Finding:
    uncleared, suspicion = verdict.details, verdict.suspicion
    owners, update, last = evidence.owners(verdict.parameters), uncleared.update, uncleared.history.events[-1]
    optimizer = "" if update.optimizer is None else evidence.optimizer_name(update.optimizer)
    sometimes = suspicion.seen * 2 < suspicion.chances
    adding = evidence.site(uncleared.backward.stack, "this adds to the gradients of the previous update", "backward")
    applied = evidence.site(update.stack, "and this applies the sum", "stepped")
    cleared = misdirected = None
    if sometimes:
        title = (
            f"the gradients of {listed(owners)} are not cleared before {suspicion.seen:,} of"
            f" {counted(suspicion.chances, 'step')}, so the previous gradients are applied again"
        )
    else:
        title = f"the gradients of {listed(owners)} are not cleared between updates, so they accumulate"
    if last.kind == "clear":
        label = "they are usually cleared here" if sometimes else "they are cleared only here"
        cleared = evidence.site(last.stack, label, "cleared")
    elif not sometimes:
        misdirected = _misdirected_clearing(evidence, uncleared, owners)
    sites = some(applied, cleared)
    if misdirected:
        sites = some(adding, applied)
    return Finding(
        verdict.code,
        verdict.severity,
        title,
        misdirected or adding,
        sites,
        gather(
            optimizer, owners[:3], evidence.names_at(update.stack), evidence.parameter_name(min(verdict.parameters))
        ),
        AddZeroGrad(optimizer),
    )


def _misdirected_clearing(evidence: Evidence, uncleared: Uncleared, owners: list[str]) -> Site | None:
    """A line that clears other gradients where these should be cleared."""
    label = f"this clears other gradients, but not those of {listed(owners)}"
    for history in evidence.record.histories:
        is_other = history.counts.keys().isdisjoint(uncleared.history.counts)
        if is_other and history.events.count(uncleared.update) == 1 and history.events[-1].kind == "clear":
            return evidence.site(history.events[-1].stack, label, "cleared")
    return evidence.site(_repeated_clearing(evidence, uncleared.backward), label, "cleared")


def _repeated_clearing(evidence: Evidence, backward: Event) -> StackId | None:
    """The clearing just before a backward call, if another line makes the very same call.

    A clearing that finds no gradients is not recorded, so the other line is looked for in the source.
    """
    for (_, previous), (_, event) in pairwise(evidence.record.timeline):
        if event != backward or previous.kind != "clear":
            continue
        call = evidence.source.node_at(evidence.span(previous.stack))
        if not isinstance(call, ast.Call):
            return None
        others = (node for node in ast.walk(evidence.source.scope_of(call)) if isinstance(node, ast.Call))
        if any(other is not call and ast.dump(other) == ast.dump(call) for other in others):
            return previous.stack
    return None


@dataclass(frozen=True)
class Leak:
    """A backward call that another optimizer stepped on is still in the gradient when this one steps."""

    other_backward: StackId
    other_optimizer: int
    own_backward: StackId
    own_step: StackId
    own_optimizer: int


def _detect_leaks(evidence: Evidence) -> Iterator[Suspicion[Leak]]:
    counts: dict[Leak, Counter[ParameterId]] = {}
    first_seen: dict[Leak, tuple[int, bool]] = {}
    for history in evidence.record.histories:
        if found := _leak_in(evidence, history):
            leak, is_trunk = found
            counts.setdefault(leak, Counter()).update(history.counts)
            first_seen.setdefault(leak, (history.iteration, is_trunk))
    for leak, counter in counts.items():
        iteration, is_trunk = first_seen[leak]
        yield Suspicion(
            leak,
            evidence.span(leak.own_backward),
            set(counter),
            max(counter.values()),
            evidence.record.optimizers[leak.own_optimizer].steps,
            iteration,
            excuses_that_hold((_SHARED_TRUNK, is_trunk)),
        )


def _leak_in(evidence: Evidence, history: History) -> tuple[Leak, bool] | None:
    """The leak in a history, and whether its parameters are a trunk under the other optimizer's head."""
    events = history.events
    steps = [position for position, event in enumerate(events) if event.kind in ("step", "other-step")]
    for other_at, own_at in pairwise(steps):
        other, own = events[other_at], events[own_at]
        if own.kind != "step" or own.optimizer is None or other.optimizer is None or own.optimizer == other.optimizer:
            continue
        before = [event.stack for event in events[:other_at] if event.kind == "backward"]
        after = [event.stack for event in events[other_at:own_at] if event.kind == "backward"]
        if before and after and before[-1] not in after:
            is_trunk = other.kind != "step" and _is_trunk(evidence, set(history.counts), other.optimizer, after[-1])
            return Leak(before[-1], other.optimizer, after[0], own.stack, own.optimizer), is_trunk
    return None


def _is_trunk(evidence: Evidence, parameters: set[ParameterId], other_optimizer: int, own_backward: StackId) -> bool:
    """Whether the parameters come before the other optimizer's in its loss. A critic comes after them."""
    calls = evidence.record.calls
    heads = evidence.held_by(other_optimizer)
    if any(call.first.stack == own_backward and call.parameters & heads for call in calls):
        return False
    return all(_feeds(evidence, call, parameters, heads) for call in calls if call.parameters & heads)


def _feeds(evidence: Evidence, call: CallSummary, trunk: set[ParameterId], heads: set[ParameterId]) -> bool:
    graph = evidence.graph(call.first)
    if graph is None:
        return True

    def first_use(parameters: set[ParameterId]) -> int:
        users = (
            node for node in graph.nodes if any(graph.nodes[child].parameter in parameters for child in node.inputs)
        )
        return min((node.order for node in users), default=0)

    return first_use(trunk) <= first_use(heads)


def _describe_leak(evidence: Evidence, verdict: Verdict[Leak]) -> Finding:
    leak, owners = verdict.details, evidence.owners(verdict.parameters)
    own, other = evidence.optimizer_name(leak.own_optimizer), evidence.optimizer_name(leak.other_optimizer)
    return Finding(
        verdict.code,
        verdict.severity,
        f"gradients from the loss that `{other}` steps on leak into the step of `{own}`",
        evidence.site(leak.own_backward, "this adds to them, with no zero_grad in between", "backward"),
        some(
            evidence.site(leak.other_backward, f"this call also fills the gradients of {listed(owners)}", "backward"),
            evidence.site(leak.own_step, "this step applies both", "stepped"),
        ),
        gather(own, owners[:3], other),
        AddZeroGrad(own, after_other_loss=True),
    )


@dataclass(frozen=True)
class SideEffect:
    """A backward call that is made for an input's gradient also fills the weights', and a step applies that."""

    backward: StackId
    input: ParameterId
    step: StackId
    optimizer: int


def _detect_side_effects(evidence: Evidence) -> Iterator[Suspicion[SideEffect]]:
    filled = {call.first.stack: call.parameters for call in evidence.record.calls}
    for history in evidence.record.histories:
        step = next((event for event in history.events if event.kind == "step"), None)
        if step is None or step.optimizer is None:
            continue
        before = history.events[: history.events.index(step)]
        calls = [event.stack for event in before if event.kind == "backward" and event.stack in filled]
        for stack in calls[:-1]:
            inputs = [index for index in sorted(filled[stack] - filled[calls[-1]]) if _is_read_input(evidence, index)]
            if inputs:
                beside_the_loss = len(evidence.stack(stack).frames) <= len(evidence.stack(calls[-1]).frames)
                yield Suspicion(
                    SideEffect(stack, inputs[0], step.stack, step.optimizer),
                    evidence.span(stack),
                    set(history.counts),
                    max(history.counts.values()),
                    evidence.record.optimizers[step.optimizer].steps,
                    history.iteration,
                    excuses_that_hold((_SERVES_BOTH, beside_the_loss)),
                )
                break


def _is_read_input(evidence: Evidence, index: ParameterId) -> bool:
    parameter = evidence.record.parameters[index]
    return not (parameter.declared or parameter.optimizers) and gradient_is_used(evidence, index)


def _describe_side_effect(evidence: Evidence, verdict: Verdict[SideEffect]) -> Finding:
    effect, owners = verdict.details, evidence.owners(verdict.parameters)
    name, optimizer = evidence.parameter_name(effect.input), evidence.optimizer_name(effect.optimizer)
    return Finding(
        verdict.code,
        verdict.severity,
        f"the backward call for the gradient of `{name}` also fills those of {listed(owners)},"
        " and the step applies them",
        evidence.site(effect.backward, "this also adds to the gradients of the weights", "backward"),
        some(evidence.site(effect.step, "they are applied here, with those of the training loss", "stepped")),
        gather(owners[:3], name, optimizer),
        f"take this gradient with torch.autograd.grad(loss, {name}), which leaves every .grad as it is",
    )


def has_updates(evidence: Evidence) -> bool:
    return any(status.stepped or status.trained for status in evidence.statuses)


TOPIC = "zero_grad and step order"
RULES = (
    Rule(
        "grad-lifecycle",
        "uncleared",
        "gradients that are not cleared between updates",
        TOPIC,
        _detect_uncleared,
        _describe_uncleared,
        unit="step",
        excuses=(HOOKED,),
        follows_from=("shared-gradient", "misplaced", "uncleared-closure"),
        applies=has_updates,
    ),
    Rule(
        "grad-lifecycle",
        "leaked",
        "gradients of one loss in the step for another",
        TOPIC,
        _detect_leaks,
        _describe_leak,
        unit="step",
        excuses=(HOOKED,),
        blinded_by=("gradient-events",),
        follows_from=("uncleared", "shared-gradient"),
        applies=has_updates,
    ),
    Rule(
        "grad-lifecycle",
        "side-effect",
        "a backward call for an input that also fills the weights' gradients",
        TOPIC,
        _detect_side_effects,
        _describe_side_effect,
        unit="step",
        least_seen=2,
        excuses=(HOOKED,),
        blinded_by=("gradient-events",),
        follows_from=("uncleared", "leaked"),
        applies=has_updates,
    ),
)
