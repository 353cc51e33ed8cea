"""The order of clearing, backpropagating and stepping."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.repair.edits import SAME_FIRST_LOSS, Candidate, inserted_after, inserted_before, moved_after
from gradscope.repair.scene import RepairContext
from gradscope.source.files import called_name, is_dotted
from gradscope.source.flow import last_word
from gradscope.source.syntax import brief, receiver, text, viewed, written_by


def add_zero_grad(scene: RepairContext) -> Iterator[Candidate]:
    call = scene.call("stepped")
    optimizer = receiver(call)
    if call is None or optimizer is None or called_name(call) != "step":
        return
    if call.args and last_word(text(call.args[0])) == last_word(scene.name):  # a GradScaler's step
        optimizer = call.args[0]
    step, clear = scene.around(call)[0], f"{text(optimizer)}.zero_grad()"
    block = scene.block_of(step)
    first = None
    for one in block[: block.index(step)][::-1]:
        if scene.holds(one, scene.step_statements) and (first or scene.holds(one, scene.backward_statements)):
            break  # the update before this one
        if scene.holds(one, scene.backward_statements):
            first = one
    if first is not None:
        yield Candidate(f"call `{clear}` before the backward call", [inserted_before(first, clear)], SAME_FIRST_LOSS)
    yield Candidate(f"call `{clear}` after the step", [inserted_after(step, clear)], SAME_FIRST_LOSS)


def clear_by_hand(scene: RepairContext) -> Iterator[Candidate]:
    """For weights that are updated with no optimizer."""
    update = next(iter(scene.statements(scene.frames("stepped")[-1:])), None)
    if update is None:
        return
    updates = {one: weight for one in scene.block_of(update) if (weight := _updated_weight(one))}
    if update in updates:
        lines = "\n".join(f"{weight}.grad = None" for weight in dict.fromkeys(updates.values()))
        yield Candidate(
            "clear the gradients after the update", [inserted_after(list(updates)[-1], lines)], SAME_FIRST_LOSS
        )


def move_zero_grad(scene: RepairContext) -> Iterator[Candidate]:
    clear, step = scene.statement, next(iter(scene.statements(scene.frames("stepped")[-1:])), None)
    if isinstance(clear, ast.Expr) and step is not None and scene.scope_of(clear) is scene.scope_of(step):
        yield Candidate(f"call {brief(clear)} after the step", moved_after([clear], step), SAME_FIRST_LOSS)


def step_after_backward(scene: RepairContext) -> Iterator[Candidate]:
    pair = scene.siblings(scene.frames("stepped"), scene.frames("backward"))
    if pair is None or not pair.in_order:
        return
    anchor = pair.second
    for one in scene.following(pair.second):
        if not called_name(getattr(one, "value", None)).startswith("clip_grad"):
            break
        anchor = one
    yield Candidate(
        f"call {brief(pair.first)} after the backward call", moved_after([pair.first], anchor), SAME_FIRST_LOSS
    )


def _updated_weight(statement: ast.stmt) -> str:
    target = written_by(statement)
    weight = text(viewed(target)) if target is not None and is_dotted(viewed(target)) else ""
    return weight if weight and f"{weight}.grad" in text(statement) else ""
