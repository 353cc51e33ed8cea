"""Gradients are never cleared, cleared before use, or leak into the step of another loss."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from gradscope.diagnose import cuts
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.starvation import without_gradient
from gradscope.diagnose.uses import any_use
from gradscope.findings import Finding, Severity
from gradscope.record.facts import CallSummary
from gradscope.record.graph import ParameterId
from gradscope.record.training import Event, History
from gradscope.remedies import Remedy
from gradscope.remedies.gradients import AddZeroGrad, MoveZeroGrad, StepAfterBackward
from gradscope.source.files import span_of

WASTED_SHARE = 0.3


def find(evidence: Evidence) -> Iterator[Finding]:
    told: set[ParameterId] = set()
    for history in evidence.record.histories:
        parameters = {one for one in history.counts if not evidence.record.parameters[one].exposed} - told
        for rule in (_never_cleared, _leak, _side_effect) if parameters else ():
            if finding := rule(evidence, history, parameters):
                told |= parameters
                yield finding
                break
    for call in evidence.record.calls:
        if call.first.kind == "backward" and (finding := _wasted(evidence, call)):
            yield finding
    if not (evidence.record.calls or evidence.record.has_gap("backward-calls", "compiled-region")) and (
        finding := _no_backward(evidence)
    ):
        yield finding


def _no_backward(evidence: Evidence) -> Finding | None:
    """A loop builds graphs and steps, and nothing in the whole run computes a gradient."""
    record, source = evidence.record, evidence.source
    idle = {one for one in without_gradient(evidence) if record.parameters[one].used is not None}
    uses = {record.parameters[one].used for one in idle}
    running = [loop for use in uses for _, loop in source.loops(evidence.stack(use).frames)]
    for index, optimizer in enumerate(record.optimizers):
        held = {one for one in idle if index in record.parameters[one].optimizers}
        loops, step = source.loops(evidence.stack(optimizer.stepped).frames), evidence.span(optimizer.stepped)
        if not (held and step and loops and loops[-1][1] in running and optimizer.empty_steps == optimizer.steps > 1):
            continue
        name, body = evidence.optimizer_name(index), source.function_at(step) or loops[-1][1]
        statements = (node.value for node in ast.walk(body) if isinstance(node, ast.Expr))
        named = next((one for one in statements if isinstance(one, ast.Attribute) and one.attr == "backward"), None)
        stepped = evidence.site(optimizer.stepped, "this step has no gradient to apply", "stepped")
        uncalled = evidence.site(
            None, "without () this does nothing", "backward", None, span_of(named, step) if named else None
        )
        return Finding(
            "grad-lifecycle",
            "warning",
            f"`{name}` steps, but backward is never called, so nothing learns",
            uncalled or stepped,
            some(uncalled and stepped),
            gather(name, evidence.owners(held)[:4]),
            f"call {ast.unparse(named) if named else 'loss.backward'}() before {name}.step()",
            count=optimizer.steps,
            parameters=tuple(sorted(held)),
        )
    return None


def _never_cleared(evidence: Evidence, history: History, parameters: set[ParameterId]) -> Finding | None:
    events = history.events
    by_hand = not any(evidence.record.parameters[one].optimizers for one in parameters)  # else it is a perturbation
    updates = [
        at for at, event in enumerate(events)
        if event.kind == "step" or (by_hand and event.kind == "update" and any_use(evidence, events[:at]))
    ]  # fmt: skip
    for first, second in pairwise(updates):
        between = events[first + 1 : second]
        added = next((event for event in between if event.kind == "backward"), None)
        if added is None or events[first].optimizer != events[second].optimizer or events[0].kind != "backward":
            continue
        step, owners = events[second], evidence.owners(parameters)
        optimizer = "" if step.optimizer is None else evidence.optimizer_name(step.optimizer)
        decayed = any(one.kind == "modify" and not evidence.stack(one.stack).library for one in between)
        late = events[-1].stack if events[-1].kind == "clear" else None
        adding = evidence.site(added.stack, "this adds to the gradients of earlier iterations", "backward")
        partial = None if late is not None else _clearing_of_the_others(evidence, step)
        missing = evidence.site(
            partial, f"this clears the other gradients, and not those of {listed(owners)}", "cleared"
        )
        return Finding(
            "grad-lifecycle",
            "note" if decayed else "warning",
            f"the gradients of {listed(owners)} are not cleared between updates,"
            " so each one also applies the earlier ones",
            missing or adding,
            some(
                adding if missing else None,
                evidence.site(step.stack, "and this applies the sum", "stepped"),
                evidence.site(late, "they are cleared only here", "cleared"),
            ),
            gather(optimizer, owners[:3], evidence.names_at(step.stack), evidence.parameter_name(min(parameters))),
            AddZeroGrad(optimizer),
            iteration=history.iteration,
            parameters=tuple(sorted(parameters)),
        )
    return None


def _clearing_of_the_others(evidence: Evidence, step: Event) -> int | None:
    """Where other gradients that this step applies are cleared after each update."""
    lives = (history.events for history in evidence.record.histories if history.events.count(step) == 1)
    return next((events[-1].stack for events in lives if events[-1].kind == "clear"), None)


def _leak(evidence: Evidence, history: History, parameters: set[ParameterId]) -> Finding | None:
    """A backward call that another optimizer stepped on is still in the gradient when this one steps on its own."""
    kinds = [event.kind for event in history.events]
    steps = [at for at, kind in enumerate(kinds) if kind in ("step", "other-step")]
    for foreign_at, own_at in pairwise(steps):
        foreign, own = history.events[foreign_at], history.events[own_at]
        before = [event for event in history.events[:foreign_at] if event.kind == "backward"]
        after = [event for event in history.events[foreign_at:own_at] if event.kind == "backward"]
        if own.kind != "step" or own.optimizer == foreign.optimizer or not before or not after:
            continue
        if own.optimizer is None or foreign.optimizer is None or before[-1] in after:
            continue
        owners, optimizer = evidence.owners(parameters), evidence.optimizer_name(own.optimizer)
        other = evidence.optimizer_name(foreign.optimizer)
        return Finding(
            "grad-lifecycle",
            "warning" if foreign.kind == "step" else _leak_severity(evidence, parameters, foreign.optimizer, after[-1]),
            f"gradients from the loss that `{other}` steps on leak into the step of `{optimizer}`",
            evidence.site(after[0].stack, "this adds to them, with no zero_grad in between", "backward"),
            some(
                evidence.site(before[-1].stack, f"this call also fills the gradients of {listed(owners)}", "backward"),
                evidence.site(own.stack, "this step applies both", "stepped"),
            ),
            gather(optimizer, owners[:3], other),
            AddZeroGrad(optimizer, after_other_loss=True),
            count=max(history.counts.values()),
            iteration=history.iteration,
            parameters=tuple(sorted(parameters)),
        )
    return None


def _side_effect(evidence: Evidence, history: History, parameters: set[ParameterId]) -> Finding | None:
    """A backward call that is made for an input's gradient also fills the weights', and a step applies that."""
    record, kinds = evidence.record, [event.kind for event in history.events]
    if "step" not in kinds or max(history.counts.values()) < 2:
        return None
    step = history.events[kinds.index("step")]
    calls = [event.stack for event in history.events[: kinds.index("step")] if event.kind == "backward"]
    filled = {call.first.stack: call.parameters for call in record.calls}
    for stack in calls[:-1]:
        inputs = [
            one
            for one in filled[stack] - filled[calls[-1]]
            if not (record.parameters[one].declared or record.parameters[one].optimizers)
            if any(any_use(evidence, past.events) for past in evidence.histories[one])
        ]
        if inputs and step.optimizer is not None:
            name, owners = evidence.parameter_name(inputs[0]), evidence.owners(parameters)
            optimizer = evidence.optimizer_name(step.optimizer)
            # Beside the training loss, one call may be meant to serve both ends.
            apart = len(evidence.stack(stack).frames) > len(evidence.stack(calls[-1]).frames)
            return Finding(
                "grad-lifecycle",
                "warning" if apart else "note",
                f"the backward call for the gradient of `{name}` also fills those of {listed(owners)},"
                " and the step applies them",
                evidence.site(stack, "this adds to the weights' gradients too", "backward"),
                some(evidence.site(step.stack, "applied here, with those of the training loss", "stepped")),
                gather(owners[:3], name, optimizer),
                f"take this gradient with torch.autograd.grad(loss, {name}), or call {optimizer}.zero_grad() after it",
                count=max(history.counts.values()),
                iteration=history.iteration,
                parameters=tuple(sorted(parameters)),
            )
    return None


def _leak_severity(evidence: Evidence, parameters: set[ParameterId], foreign: int, own_call: Event) -> Severity:
    """A trunk may gather several heads' gradients on purpose. A critic that the other loss ran through does not."""
    record = evidence.record
    theirs = {index for index, one in enumerate(record.parameters) if foreign in one.optimizers}
    own = next(call for call in record.calls if call.first.stack == own_call.stack)
    foreign_calls = [call for call in record.calls if call is not own and call.parameters & theirs]
    is_trunk = all(_feeds(evidence, call, parameters, theirs) for call in foreign_calls) and not own.parameters & theirs
    return "note" if is_trunk else "warning"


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


def _wasted(evidence: Evidence, call: CallSummary) -> Finding | None:
    """A backward call whose gradients are all cleared before anything uses them."""
    record, filled = evidence.record, Event("backward", call.first.stack)
    wasted: Counter[ParameterId] = Counter()
    used: Counter[ParameterId] = Counter()
    clearings: Counter[int] = Counter()
    histories = [history for history in record.histories if filled in history.events]
    stepped = any(event.kind == "step" for history in histories for event in history.events)
    fills = [(history, at) for history in histories for at, event in enumerate(history.events) if event == filled]
    for history, at in fills:
        later = history.events[at + 1 :]
        # A script that measures the gradient and then skips the step has used it.
        kinds = {event.kind for event in later}
        if any_use(evidence, later) or "other-step" in kinds or (stepped and "read" in kinds):
            used.update(history.counts)
        elif later and later[-1].kind == "clear":
            wasted.update(history.counts)
            clearings[later[-1].stack] += sum(history.counts.values())
    held = {one for one in wasted if record.parameters[one].optimizers}
    if not held or max(wasted.values()) < 2 or any(record.parameters[one].exposed for one in call.parameters):
        return None
    if any(wasted[one] < WASTED_SHARE * (wasted[one] + count) for one, count in used.items()):
        return None
    index = record.parameters[min(held)].optimizers[0]
    unfed = {one for one in without_gradient(evidence) if index not in record.parameters[one].optimizers}
    if any(cut.sources & unfed for cut in cuts.observed(evidence, call.cuts)):
        return None  # the call is meant for weights that are cut off from it, which has its own finding
    optimizer, name, clear = record.optimizers[index], evidence.optimizer_name(index), clearings.most_common(1)[0][0]
    lost = max(wasted.values())
    backward = evidence.site(filled.stack, "the gradients are computed here", "backward")
    cleared = evidence.site(clear, "and erased here, unused", "cleared")
    step = evidence.site(optimizer.stepped, "this step has no gradient to apply", "stepped")
    severity = "warning"
    advice: Remedy | str
    if not optimizer.steps:
        if any(record.parameters[one].moved for one in held):
            return None
        title, advice = (
            f"`{name}` never steps, so nothing learns",
            f"call {name}.step() after the backward call",
        )
        cause, sites = backward, some(cleared)
    elif optimizer.empty_steps * 2 > optimizer.steps and _steps_first(evidence, filled, index):
        title = f"`{name}` steps before the backward call, so nothing learns"
        cause, sites, advice = step, some(backward, cleared), StepAfterBackward(name)
    else:
        title = f"gradients are erased before any step uses them, {lost} times in {call.count} backward calls"
        cause = evidence.site(clear, "this erases gradients that no step has used", "cleared")
        sites = some(backward, evidence.site(optimizer.stepped, "the step comes only here", "stepped"))
        advice = MoveZeroGrad(name)
        if (
            not used
            and optimizer.empty_steps * 2 <= optimizer.steps
            and (record.watched or not _in_training_loop(evidence, filled, optimizer.stepped))
        ):
            severity = "note"  # a probe, a saliency map or a warm-up
    return Finding(
        "grad-lifecycle",
        "note" if severity == "note" or (record.watched and not optimizer.steps) else "warning",
        title,
        cause,
        sites,
        gather(name, evidence.owners(held)[:4], evidence.names_at(clear)),
        advice,
        count=lost,
        parameters=tuple(sorted(held)),
    )


def _steps_first(evidence: Evidence, filled: Event, optimizer: int) -> bool:
    timeline = evidence.record.timeline
    iteration = next((at for at, event in timeline if event == filled), None)
    events = [event for at, event in timeline if at == iteration]
    return any(event.optimizer == optimizer for event in events[: events.index(filled)]) if events else False


def _in_training_loop(evidence: Evidence, filled: Event, step: int | None) -> bool:
    loops = [evidence.source.loops(evidence.stack(stack).frames)[-1:] for stack in (filled.stack, step)]
    return not loops[1] or any(
        loop is loops[1][0][1] for _, loop in evidence.source.loops(evidence.stack(filled.stack).frames)
    )
