"""Weights that change between a forward pass and its backward call."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.record.places import Span, StackId
from gradscope.repair.edits import Candidate, UnchangedUntil, in_sequence, moved_after, removed
from gradscope.repair.scene import RepairContext, Siblings
from gradscope.source.files import called_name
from gradscope.source.syntax import assigned, brief, calls_in, receiver, text, uses_any

_RESTORING = ("copy_", "add_", "sub_", "load_state_dict")


def delay_step(scene: RepairContext) -> Iterator[Candidate]:
    pair = _write_and_backward(scene)
    if pair is not None and _step_can_wait(scene, pair):
        summary = f"call {brief(pair.first)} after the last backward call"
        yield Candidate(summary, moved_after([pair.first], pair.second), _promise(scene))


def forward_after_step(scene: RepairContext) -> Iterator[Candidate]:
    """The second loss is computed too early, and the first does not depend on it."""
    pair = scene.siblings(scene.frames("saved"), scene.frames("written"))
    if pair is None or not pair.in_order or not isinstance(pair.first, ast.Assign):
        return
    moving: list[ast.stmt] = [pair.first]
    for one in (*pair.between, pair.second):
        names = [name for each in moving for name in assigned(each)]
        if uses_any([one], names):
            if not isinstance(one, ast.Assign) or one is pair.second:
                return
            moving.append(one)
        elif uses_any(moving, assigned(one)) or set(names) & set(assigned(one)):
            return
    promise = UnchangedUntil((scene.finding.iteration or 1) - 1, 0)
    yield Candidate(f"compute {brief(pair.first)} after the step", moved_after(moving, pair.second), promise)


def delay_write(scene: RepairContext) -> Iterator[Candidate]:
    pair = _write_and_backward(scene)
    if pair is None:
        return
    if isinstance(pair.first, ast.With) and not scene.is_exclusive(pair.first):  # the write comes as it is left
        last, taken = pair.first.body[-1], [*pair.between, pair.second]
        edits = [*map(removed, taken), in_sequence(last, [last, *taken])]
        yield Candidate("call backward inside the `with` block", edits, _promise(scene))
        return
    if not scene.is_exclusive(pair.first):
        return
    # Undoing a perturbation belongs before the step, whose update it would erase. A constraint belongs after it.
    statement = scene.statement
    restores = isinstance(statement, ast.Assign) or called_name(scene.node) in _RESTORING
    restores |= isinstance(statement, ast.AugAssign) and isinstance(statement.op, (ast.Add, ast.Sub))
    anchor = pair.second if restores else scene.end_of_update(pair.second)
    summary = f"move {brief(pair.first)} after the {'backward call' if anchor is pair.second else 'step'}"
    yield Candidate(summary, moved_after([pair.first], anchor), _promise(scene))


def _write_and_backward(scene: RepairContext) -> Siblings | None:
    pair = scene.siblings(scene.frames("written"), scene.frames("needed"))
    return pair if pair and pair.in_order and not scene.holds(pair.first, scene.backward_statements) else None


def _step_can_wait(scene: RepairContext, pair: Siblings) -> bool:
    """Whether it would still apply the gradients of just one loss."""
    record, written = scene.record, scene.frames("written")
    optimizers = {at for at, one in enumerate(record.optimizers) if _frames(scene, one.stepped) == written}
    held = {at for at, one in enumerate(record.parameters) if optimizers.intersection(one.optimizers)}
    filling = [call.first for call in record.calls if call.parameters & held and call.first.kind == "backward"]
    if any(_frames(scene, call.stack) == scene.frames("needed") for call in filling):
        return len(filling) == 1
    stepping = {text(receiver(call) or call) for call in calls_in(pair.first, "step")}
    cleared = {text(receiver(call) or call) for one in pair.between for call in calls_in(one, "zero_grad")}
    return bool(held) and stepping.isdisjoint(cleared)


def _promise(scene: RepairContext) -> UnchangedUntil:
    return UnchangedUntil(scene.finding.iteration or 1, 0)


def _frames(scene: RepairContext, stack: StackId | None) -> tuple[Span, ...]:
    return scene.evidence.stack(stack).frames
