"""Finds where an optimizer that never steps should do so, from the order of the first backward calls and steps."""

from __future__ import annotations

from gradscope.diagnose.evidence import Evidence
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span
from gradscope.record.training import Event


def mistaken_step(evidence: Evidence, idle: int) -> Event | None:
    """The step of another optimizer that stands where the idle one's belongs, as after copy and paste."""
    reached = _reached_before_steps(evidence)
    candidates = []
    for step, parameters in reached.items():
        lines = {evidence.span(other.stack) for other in reached if other.optimizer == step.optimizer}
        if len(lines) > 1 and parameters & evidence.held_by(idle):
            candidates.append(step)
    if len(candidates) > 1:
        candidates = [step for step in candidates if not reached[step] & evidence.held_by(step.optimizer or 0)]
    return candidates[0] if len(candidates) == 1 else None


def only_backward_for(evidence: Evidence, optimizer: int) -> tuple[Span, ...]:
    """The call stack of the backward call that gives an optimizer its gradients, if there is just one."""
    calls = [call.first for call in evidence.record.calls if call.parameters & evidence.held_by(optimizer)]
    return evidence.stack(calls[0].stack).frames if len(calls) == 1 else ()


def _reached_before_steps(evidence: Evidence) -> dict[Event, set[ParameterId]]:
    """For each line that steps, the parameters that backward calls reached since the step before it."""
    filled = {call.first.stack: call.parameters for call in evidence.record.calls}
    reached: dict[Event, set[ParameterId]] = {}
    pending: set[ParameterId] = set()
    for _, event in evidence.record.timeline:
        if event.kind == "backward":
            pending.update(filled.get(event.stack, ()))
        elif event.kind == "step":
            reached.setdefault(event, set()).update(pending)
            pending = set()
    return reached
