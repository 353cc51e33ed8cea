"""Parameters that an optimizer holds and that never get a gradient, and the cuts that explain it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gradscope.diagnose import cuts
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.uses import any_use
from gradscope.record.facts import CallSummary
from gradscope.record.graph import Backward, ParameterId
from gradscope.record.training import Event
from gradscope.source.flow import drops_value, follow


def lacking_gradient(evidence: Evidence) -> set[ParameterId]:
    """The parameters that are stepped and never get a gradient, before any excuse."""
    return evidence.parameters_where(lambda status: status.expects_gradient and not status.got_gradient)


def without_gradient(evidence: Evidence) -> set[ParameterId]:
    """The parameters that lack a gradient, and that neither a hook nor a moving average updates."""
    return evidence.parameters_where(lambda status: status.without_gradient)


def gradient_is_used(evidence: Evidence, parameter: ParameterId) -> bool:
    return any(any_use(evidence, history.events) for history in evidence.histories[parameter])


def cuts_before(
    evidence: Evidence, parameters: set[ParameterId], counts: Callable[[CutPath], bool] = lambda _: True
) -> Iterator[tuple[CutPath, Backward, set[ParameterId]]]:
    """The cuts through which these parameters' values reach a loss, each with the parameters that it explains."""
    if not parameters:
        return
    left = set(parameters)
    for call in sorted(evidence.record.calls, key=lambda call: _serves_others(evidence, call, parameters)):
        paths = cuts.observed(evidence, call.cuts) + cuts.inferred(evidence, call.first.stack)
        paths = [path for path in paths if path.cut.kind != "frozen" and counts(path)]
        seen = {id(path) for path in paths if _certainly_arrives(evidence, path, call)}
        while paths:
            # Of cuts that explain as much, a written-out detach is the likeliest to be meant.
            best = max(
                paths,
                key=lambda path: (
                    len(path.sources & left),
                    id(path) in seen,
                    path.cut.kind != "detach",
                    path.cut.order,
                ),
            )
            explained = best.sources & left
            if not explained:
                break
            left -= explained
            yield best, call.first, explained


def _certainly_arrives(evidence: Evidence, path: CutPath, call: CallSummary) -> bool:
    """Whether a cut's value was seen in the loss, or the source leads it to the backward call itself.

    A number that only goes into the function that trains, as an action in a replay buffer does, may be mere data.
    """
    if path.escape is None:
        return True
    flow = follow(evidence.source, evidence.stack(path.escape.stack).frames, drops_value)
    return evidence.source.node_at(evidence.span(call.first.stack)) in flow.carriers


def _serves_others(evidence: Evidence, call: CallSummary, parameters: set[ParameterId]) -> tuple[bool, bool]:
    """Two signs that a backward call is not meant for these parameters, so that its cuts are probably right.

    Another optimizer applies its gradients, and the next step after it is not theirs.
    """
    record, backward = evidence.record, Event("backward", call.first.stack)
    theirs = {optimizer for index in parameters for optimizer in record.parameters[index].optimizers}
    applied_by = {
        event.optimizer
        for history in record.histories
        if backward in history.events
        for event in history.events[history.events.index(backward) :]
        if event.kind == "step"
    }
    events = [event for _, event in record.timeline]
    later = events[events.index(backward) :] if backward in events else []
    next_step = next((event.optimizer for event in later if event.kind == "step"), None)
    return bool(applied_by) and not applied_by & theirs, next_step not in theirs
