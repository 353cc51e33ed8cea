"""Weights that change between a forward pass and its backward call."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.record.places import Span, StackId
from gradscope.remedies.writes import MoveStep, MoveWrite
from gradscope.repair.context import RepairContext, Siblings
from gradscope.repair.edits import Candidate, UnchangedUntil, in_sequence, moved_after, removed
from gradscope.source.files import called_name
from gradscope.source.syntax import assigned, brief, calls_in, receiver, text, uses_any

_RESTORING = ("copy_", "add_", "sub_", "load_state_dict")


def delay_step(context: RepairContext) -> Iterator[Candidate]:
    pair = _write_and_backward(context)
    if pair is not None and _step_can_wait(context, pair):
        summary = f"call {brief(pair.first)} after the last backward call"
        yield Candidate(summary, moved_after([pair.first], pair.second), _unchanged_until(context))


def forward_after_step(context: RepairContext) -> Iterator[Candidate]:
    """The second loss is computed too early, and the first does not depend on it."""
    pair = context.siblings(context.frames("saved"), context.frames("written"))
    if pair is None or not pair.in_order or not isinstance(pair.first, ast.Assign):
        return
    moving: list[ast.stmt] = [pair.first]
    for statement in (*pair.between, pair.second):
        names = [name for each in moving for name in assigned(each)]
        if uses_any([statement], names):
            if not isinstance(statement, ast.Assign) or statement is pair.second:
                return
            moving.append(statement)
        elif uses_any(moving, assigned(statement)) or set(names) & set(assigned(statement)):
            return
    unchanged = UnchangedUntil((context.finding.iteration or 1) - 1, 0)
    yield Candidate(f"compute {brief(pair.first)} after the step", moved_after(moving, pair.second), unchanged)


def delay_write(context: RepairContext) -> Iterator[Candidate]:
    pair = _write_and_backward(context)
    if pair is None:
        return
    if isinstance(pair.first, ast.With) and not context.is_exclusive(pair.first):  # the write comes as it is left
        last, taken = pair.first.body[-1], [*pair.between, pair.second]
        edits = [*map(removed, taken), in_sequence(last, [last, *taken])]
        yield Candidate("call backward inside the `with` block", edits, _unchanged_until(context))
        return
    if not context.is_exclusive(pair.first):
        return
    # Undoing a perturbation belongs before the step, whose update it would erase. A constraint belongs after it.
    statement = context.statement
    restores = isinstance(statement, ast.Assign) or called_name(context.node) in _RESTORING
    restores |= isinstance(statement, ast.AugAssign) and isinstance(statement.op, (ast.Add, ast.Sub))
    anchor = pair.second if restores else context.end_of_update(pair.second)
    summary = f"move {brief(pair.first)} after the {'backward call' if anchor is pair.second else 'step'}"
    yield Candidate(summary, moved_after([pair.first], anchor), _unchanged_until(context))


def _write_and_backward(context: RepairContext) -> Siblings | None:
    pair = context.siblings(context.frames("written"), context.frames("needed"))
    return pair if pair and pair.in_order and not context.holds(pair.first, context.backward_statements) else None


def _step_can_wait(context: RepairContext, pair: Siblings) -> bool:
    """Whether it would still apply the gradients of just one loss."""
    record, written = context.record, context.frames("written")
    optimizers = {
        at for at, optimizer in enumerate(record.optimizers) if _frames(context, optimizer.stepped) == written
    }
    held = {at for at, parameter in enumerate(record.parameters) if optimizers.intersection(parameter.optimizers)}
    filling = [call.first for call in record.calls if call.parameters & held and call.first.kind == "backward"]
    if any(_frames(context, call.stack) == context.frames("needed") for call in filling):
        return len(filling) == 1
    stepping = {text(receiver(call) or call) for call in calls_in(pair.first, "step")}
    cleared = {text(receiver(call) or call) for statement in pair.between for call in calls_in(statement, "zero_grad")}
    return bool(held) and stepping.isdisjoint(cleared)


def _unchanged_until(context: RepairContext) -> UnchangedUntil:
    return UnchangedUntil(context.finding.iteration or 1, 0)


def _frames(context: RepairContext, stack: StackId | None) -> tuple[Span, ...]:
    return context.evidence.stack(stack).frames


RULES = {MoveStep: (delay_step, forward_after_step), MoveWrite: (delay_write,)}
