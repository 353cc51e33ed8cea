"""A step calls its closure several times, and each call adds to the gradients of the one before."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import HOOKED
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.rules.grad_lifecycle import TOPIC, has_updates
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding
from gradscope.record.places import StackId
from gradscope.record.training import Event
from gradscope.record.updates import CarriedGradients
from gradscope.remedies.gradients import ClearInClosure
from gradscope.source.files import called_name
from gradscope.source.syntax import receiver, text

_MAY_ACCUMULATE = Excuse("note", "the optimizer is not torch's L-BFGS, and may be meant to add up the calls")
_MODIFIED = Excuse("note", "the script modifies the gradients, which may take the earlier ones out again")


def _detect(evidence: Evidence) -> Iterator[Suspicion[CarriedGradients]]:
    by_backward: dict[StackId, list[CarriedGradients]] = {}
    for carried in evidence.record.carried_gradients:
        by_backward.setdefault(carried.backward, []).append(carried)
    for backward, found in by_backward.items():
        # A wrapper that passes the closure on sees the same calls as the optimizer inside it.
        found = [carried for carried in found if carried.is_lbfgs] or found
        first = found[0]
        yield Suspicion(
            first,
            evidence.span(backward),
            {index for carried in found for index in carried.parameters},
            sum(carried.calls for carried in found),
            iteration=first.iteration,
            excuses=excuses_that_hold(
                (_MAY_ACCUMULATE, not first.is_lbfgs), (_MODIFIED, _is_modified(evidence, first))
            ),
        )


def _is_modified(evidence: Evidence, carried: CarriedGradients) -> bool:
    """Whether the script's own code writes to the gradients during the step."""
    for history in evidence.histories[min(carried.parameters)]:
        stacks = [evidence.stack(event.stack) for event in history.events if event.kind == "modify"]
        if any("optimizer" in stack.within and not stack.library for stack in stacks):
            return True
    return False


def _name_at_step(evidence: Evidence, carried: CarriedGradients) -> str:
    """The optimizer's name where it is given the closure, which is usually where that is defined."""
    call = evidence.source.node_at(evidence.span(carried.step))
    owner = receiver(call)
    if isinstance(call, ast.Call) and called_name(call) == "step" and owner is not None:
        return text(owner)
    return evidence.optimizer_name(carried.optimizer)


def _clearing_in_closure(evidence: Evidence, carried: CarriedGradients) -> StackId | None:
    """A line that runs within the step, and clears other gradients that the same backward call fills."""
    step, backward = evidence.stack(carried.step).frames, Event("backward", carried.backward)
    for history in evidence.record.histories:
        last = history.events[-1]
        if last.kind == "clear" and backward in history.events and carried.parameters.isdisjoint(history.counts):
            frames = evidence.stack(last.stack).frames
            if len(frames) > len(step) and frames[: len(step)] == step:
                return last.stack
    return None


def _describe(evidence: Evidence, verdict: Verdict[CarriedGradients]) -> Finding:
    carried, owners = verdict.details, evidence.owners(verdict.parameters)
    optimizer = _name_at_step(evidence, carried)
    adding = evidence.site(carried.backward, "this adds to the gradients of the closure's previous call", "backward")
    label = f"this clears other gradients, but not those of {listed(owners)}"
    misdirected = evidence.site(_clearing_in_closure(evidence, carried), label, "cleared")
    calling = evidence.site(carried.step, "this calls the closure several times", "stepped")
    return Finding(
        verdict.code,
        verdict.severity,
        f"the closure does not clear the gradients of {listed(owners)}, so they accumulate within each step",
        misdirected or adding,
        some(adding if misdirected else None, calling),
        gather(optimizer, owners[:3], evidence.names_at(carried.step)),
        ClearInClosure(optimizer),
    )


RULES = (
    Rule(
        "grad-lifecycle",
        "uncleared-closure",
        "gradients that are not cleared between the calls of a closure",
        TOPIC,
        _detect,
        _describe,
        unit="closure call",
        excuses=(HOOKED,),
        follows_from=("shared-gradient",),
        applies=has_updates,
    ),
)
