"""A `.grad` tensor is overwritten while another name or another parameter relies on it."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, named, verb
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.diagnose.uses import keeps_reference
from gradscope.findings import Finding, Inference
from gradscope.record.facts import KeptGradient
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span, StackId
from gradscope.record.training import Event, History
from gradscope.remedies.gradients import CloneGrad
from gradscope.source.files import called_name
from gradscope.source.flow import drops_value, follow

LIVE_VIEW_USES = 3

_FETCHED_AGAIN = Excuse("dismissed", "the script fetches .grad again after the overwrite, and may use only that")
_LIVE_VIEW = Excuse("dismissed", "it is taken once and read after every backward call, as a view of the current value")


@dataclass(frozen=True)
class Kept:
    """A reference to a `.grad` tensor is taken, the tensor is overwritten, and the reference is then used."""

    taken: StackId
    overwritten: StackId
    used: Span | None
    restored: bool = False  # the use assigns it back to `.grad`


def _detect_kept(evidence: Evidence) -> Iterator[Suspicion[Kept]]:
    for fact in evidence.record.kept_gradients:
        taken = _where_taken(evidence, fact)
        if taken is None:
            continue
        live_view = fact.takes.get(taken, 1) == 1 and fact.generations >= LIVE_VIEW_USES and fact.times == 1
        calls = [call for call in evidence.record.calls if fact.parameter in call.parameters]
        yield Suspicion(
            Kept(taken, fact.overwritten, evidence.span(fact.used)),
            evidence.span(taken),
            {fact.parameter},
            fact.count,
            iteration=fact.iteration,
            excuses=excuses_that_hold((_FETCHED_AGAIN, _is_fetched_again(evidence, fact)), (_LIVE_VIEW, live_view)),
            explains={index for call in calls for index in call.parameters},  # capture follows only one of them
        )
    yield from _restored(evidence)


def _where_taken(evidence: Evidence, fact: KeptGradient) -> StackId | None:
    takes = [stack for stack in fact.takes if keeps_reference(evidence, stack) and not evidence.stack(stack).library]
    if fact.alias is None:
        return next(iter(takes), None)
    return next((stack for stack in takes if evidence.place(stack) == evidence.place(fact.alias)), fact.alias)


def _is_fetched_again(evidence: Evidence, fact: KeptGradient) -> bool:
    """Whether the use may have gone through a reference from after the overwrite."""
    if fact.alias is not None:
        return False
    use = evidence.source.node_at(evidence.span(fact.used))
    direct = [stack for stack in fact.retaken if _consumer(evidence, stack) is use]
    renewed = any(keeps_reference(evidence, stack) for stack in fact.retaken if stack not in direct)
    return len(direct) >= fact.times or (renewed and not fact.references_grew)


def _consumer(evidence: Evidence, take: StackId) -> ast.AST | None:
    """The operation that a fetched `.grad` goes straight into."""
    around = list(evidence.source.ancestors(evidence.source.node_at(evidence.span(take))))[1:]
    operations = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.FormattedValue, ast.stmt)
    return next((node for node in around if isinstance(node, operations)), None)


def _restored(evidence: Evidence) -> Iterator[Suspicion[Kept]]:
    """Gradients that are saved by reference and assigned back after a backward call has added to them."""
    counts: dict[Kept, Counter[ParameterId]] = {}
    for history in evidence.record.histories:
        for take, backward in _overwritten_takes(evidence, history):
            if assignment := _assignment_after(evidence, take, backward):
                counts.setdefault(Kept(take, backward, assignment, restored=True), Counter()).update(history.counts)
    for kept, counter in counts.items():
        yield Suspicion(kept, evidence.span(kept.taken), set(counter), max(counter.values()))


def _assignment_after(evidence: Evidence, take: StackId, backward: StackId) -> Span | None:
    """The statement below a backward call that gives a kept reference back to the `.grad` that it was taken from."""
    taken, frames = evidence.source.text(evidence.span(take)), evidence.stack(backward).frames
    for step in follow(evidence.source, evidence.stack(take).frames, _drops_reference).steps:
        if step.target == taken and step.depth < len(frames):
            call = frames[step.depth]
            if (call.file, call.function) == (step.span.file, step.span.function) and call.line < step.span.line:
                return step.span
    return None


def _overwritten_takes(evidence: Evidence, history: History) -> Iterator[tuple[StackId, StackId]]:
    """Each line that keeps a reference to the gradient, with the next backward call, which adds to it in place."""
    in_place = {call.first.stack for call in evidence.record.calls if not call.first.create_graph}
    for position, event in enumerate(history.events):
        if event.kind == "fetch" and not evidence.stack(event.stack).library and keeps_reference(evidence, event.stack):
            for later in history.events[position:]:
                if later.kind == "backward" and later.stack in in_place:
                    yield event.stack, later.stack
                    break


def _drops_reference(node: ast.AST) -> bool:
    """Whether an expression makes a new tensor, and so no longer stands for the `.grad` itself."""
    if isinstance(node, ast.Call):
        return called_name(node) not in ("zip", "enumerate", "list", "tuple", "items", "append", "detach")
    return isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)) or drops_value(node)


def _describe_kept(evidence: Evidence, verdict: Verdict[Kept]) -> Finding:
    kept = verdict.details
    holders = follow(evidence.source, evidence.stack(kept.taken).frames, drops_value).names()
    name = next(iter(holders), "")
    use, notes = "and read here, with the new values", [".detach() and .data share the memory too"]
    if kept.restored:
        use = "and assigned back here, which changes nothing"
        notes.append(Inference("that this assigns the same tensor is inferred from the source"))
    return Finding(
        verdict.code,
        verdict.severity,
        f"{named(name, 'a kept gradient')} is the .grad tensor itself, and is overwritten before it is used",
        evidence.site(kept.taken, "this keeps a reference, not a copy", "taken"),
        some(
            evidence.site(kept.overwritten, "the tensor is overwritten here", "written"),
            evidence.site(None, use, "used", None, kept.used),
        ),
        gather(holders[:3], evidence.source.names_in(kept.used)[:3], evidence.names_at(kept.taken)),
        CloneGrad(name),
        tuple(notes),
    )


@dataclass(frozen=True)
class Shared:
    """Two parameters have one `.grad` tensor, and a write through one spoils the other's step."""

    assigned: StackId
    overwritten: StackId
    step: StackId


def _detect_shared(evidence: Evidence) -> Iterator[Suspicion[Shared]]:
    histories = evidence.record.histories
    harmed: dict[tuple[Event, Event], Counter[ParameterId]] = {}
    for history in histories:
        for overwrite_and_step in _spoiled_steps(history):
            harmed.setdefault(overwrite_and_step, Counter()).update(history.counts)
    assignments = {event.stack for history in histories for event in history.events if event.kind == "assign"}
    for (overwrite, step), counts in harmed.items():
        # The giver's history shows the assignment as a read.
        stacks = [event.stack for history in evidence.histories[min(counts)] for event in history.events]
        assigned = next((stack for stack in stacks if stack in assignments), None)
        if assigned is not None:
            yield Suspicion(
                Shared(assigned, overwrite.stack, step.stack),
                evidence.span(assigned),
                set(counts),
                max(counts.values()),
                explains=_parameters_at(evidence, assigned),
            )


def _spoiled_steps(history: History) -> Iterator[tuple[Event, Event]]:
    """Each step that follows an overwrite of its gradient, with the first such overwrite."""
    filled, overwrite = False, None
    for event in history.events:
        if event.kind in ("assign", "backward"):
            filled = True
        elif event.kind == "overwritten" and filled:
            overwrite = overwrite or event
        elif event.kind == "step":
            if overwrite:
                yield overwrite, event
            filled, overwrite = False, None


def _parameters_at(evidence: Evidence, assignment: StackId) -> set[ParameterId]:
    """The parameters on both sides of an assignment of gradients."""
    place = evidence.place(assignment)
    parameters: set[ParameterId] = set()
    for history in evidence.record.histories:
        if any(evidence.place(event.stack) == place for event in history.events):
            parameters.update(history.counts)
    return parameters


def _describe_shared(evidence: Evidence, verdict: Verdict[Shared]) -> Finding:
    shared, owners = verdict.details, evidence.owners(verdict.parameters)
    return Finding(
        verdict.code,
        verdict.severity,
        f"{listed(owners)} {verb(owners, 'shares its', 'share their')} .grad tensors with other parameters,"
        " which overwrite them before the step",
        evidence.site(shared.assigned, "both parameters have the same tensor from here on", "taken"),
        some(
            evidence.site(shared.overwritten, "it is overwritten here, through the other parameter", "written"),
            evidence.site(shared.step, "this step applies what is left", "stepped"),
        ),
        gather(evidence.names_at(shared.assigned), owners),
        CloneGrad("", assigned=True),
    )


def _has_gradients(evidence: Evidence) -> bool:
    return bool(evidence.record.histories)


_TOPIC = ".grad aliasing"
RULES = (
    Rule(
        "grad-aliasing",
        "kept-gradient",
        "a kept .grad that is overwritten before it is used",
        _TOPIC,
        _detect_kept,
        _describe_kept,
        applies=_has_gradients,
    ),
    Rule(
        "grad-aliasing",
        "shared-gradient",
        "a .grad that is overwritten through another parameter",
        _TOPIC,
        _detect_shared,
        _describe_shared,
        unit="step",
        least_seen=2,
        applies=_has_gradients,
    ),
)
