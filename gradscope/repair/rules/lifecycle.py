"""The order of clearing, backpropagating and stepping."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.gradients import (
    AddStep,
    AddZeroGrad,
    CallBackward,
    ClearInClosure,
    MoveZeroGrad,
    StepAfterBackward,
    StepOwnOptimizer,
)
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import (
    NEW_LOSSES,
    SAME_FIRST_LOSS,
    Candidate,
    Replace,
    inserted_after,
    inserted_before,
    moved_after,
    suffixed,
)
from gradscope.source.files import called_name, is_dotted
from gradscope.source.flow import last_word
from gradscope.source.syntax import brief, calls_in, reads, receiver, text, viewed, written_by

CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grad_norm", "clip_grads_with_norm_")


def add_zero_grad(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("stepped")
    optimizer = receiver(call)
    if call is None or optimizer is None or called_name(call) != "step":
        return
    if call.args and last_word(text(call.args[0])) == last_word(context.name):  # a GradScaler's step
        optimizer = call.args[0]
    step, clear = context.source.around(call)[0], f"{text(optimizer)}.zero_grad()"
    block = context.source.block_of(step)
    first = None
    for statement in block[: block.index(step)][::-1]:
        if context.holds(statement, context.step_statements) and (
            first or context.holds(statement, context.backward_statements)
        ):
            break  # the update before this one
        if context.holds(statement, context.backward_statements):
            first = statement
    if first is not None:
        yield Candidate(f"call `{clear}` before the backward call", [inserted_before(first, clear)], SAME_FIRST_LOSS)
    yield Candidate(f"call `{clear}` after the step", [inserted_after(step, clear)], SAME_FIRST_LOSS)


def clear_in_closure(context: RepairContext) -> Iterator[Candidate]:
    optimizer = receiver(context.call("stepped"))
    within_step = context.statements(context.frames("backward")[len(context.frames("stepped")) :])
    closure = context.source.scope_of(within_step[0]) if within_step else None
    if optimizer is None or not isinstance(closure, ast.FunctionDef):
        return
    first = next(statement for statement in closure.body if context.holds(statement, context.backward_statements))
    clear = f"{text(optimizer)}.zero_grad()"
    # The first step already takes another path.
    yield Candidate(f"call `{clear}` in the closure", [inserted_before(first, clear)], NEW_LOSSES)


def clear_by_hand(context: RepairContext) -> Iterator[Candidate]:
    """For weights that are updated with no optimizer."""
    update = next(iter(context.statements(context.frames("stepped")[-1:])), None)
    if update is None:
        return
    updates = {
        statement: weight for statement in context.source.block_of(update) if (weight := _updated_weight(statement))
    }
    if update in updates:
        lines = "\n".join(f"{weight}.grad = None" for weight in dict.fromkeys(updates.values()))
        yield Candidate(
            "clear the gradients after the update", [inserted_after(list(updates)[-1], lines)], SAME_FIRST_LOSS
        )


def move_zero_grad(context: RepairContext) -> Iterator[Candidate]:
    clear, step = context.statement, next(iter(context.statements(context.frames("stepped")[-1:])), None)
    if (
        isinstance(clear, ast.Expr)
        and step is not None
        and context.source.scope_of(clear) is context.source.scope_of(step)
    ):
        yield Candidate(f"call {brief(clear)} after the step", moved_after([clear], step), SAME_FIRST_LOSS)


def step_after_backward(context: RepairContext) -> Iterator[Candidate]:
    pair = context.siblings(context.frames("stepped"), context.frames("backward"))
    if pair is None or not pair.in_order:
        return
    anchor = _after_clipping(context, pair.second)
    yield Candidate(
        f"call {brief(pair.first)} after the backward call", moved_after([pair.first], anchor), SAME_FIRST_LOSS
    )


def add_step(context: RepairContext) -> Iterator[Candidate]:
    """Only where each backward call has its own zero_grad. With accumulation or a GradScaler, the place is a choice."""
    remedy = context.finding.remedy
    assert isinstance(remedy, AddStep)
    for backward in context.statements(remedy.backward_frames[-1:]):
        optimizer = _cleared_beside(context, backward)
        if optimizer and not calls_in(backward, "scale"):
            edit = inserted_after(_after_clipping(context, backward), f"{optimizer}.step()")
            yield Candidate(f"call `{optimizer}.step()` after the backward call", [edit], SAME_FIRST_LOSS)


def step_own_optimizer(context: RepairContext) -> Iterator[Candidate]:
    remedy, call = context.finding.remedy, context.call("stepped")
    assert isinstance(remedy, StepOwnOptimizer)
    if call is None or context.statement is None:
        return
    own = _cleared_beside(context, context.statement) or context.name
    for other in (receiver(call), *call.args[:1]):  # the argument is a GradScaler's
        if other is not None and last_word(text(other)) == last_word(remedy.other):
            yield Candidate(f"step `{own}` instead of {brief(other)}", [Replace(other, own)], SAME_FIRST_LOSS)


def call_backward(context: RepairContext) -> Iterator[Candidate]:
    if isinstance(context.statement, ast.Expr):
        yield Candidate(f"call `{context.name}()`", [suffixed(context.statement.value, "()")], SAME_FIRST_LOSS)


def _cleared_beside(context: RepairContext, statement: ast.stmt) -> str:
    """How a zero_grad call in the same block spells the remedy's optimizer."""
    for other in context.source.block_of(statement):
        if isinstance(other, ast.Expr) and called_name(other.value) == "zero_grad":
            optimizer = receiver(other.value)
            if optimizer is not None and last_word(text(optimizer)) == last_word(context.name):
                return text(optimizer)
    return ""


def _after_clipping(context: RepairContext, backward: ast.stmt) -> ast.stmt:
    """The last of the statements that clip right after a backward call, or else that call."""
    anchor = backward
    for statement in context.source.following(backward):
        if not calls_in(statement, *CLIPS):
            break
        anchor = statement
    return anchor


def _updated_weight(statement: ast.stmt) -> str:
    target = written_by(statement)
    weight = text(viewed(target)) if target is not None and is_dotted(viewed(target)) else ""
    return weight if weight and reads(statement, f"{weight}.grad") else ""


RULES = {
    AddZeroGrad: (add_zero_grad, clear_by_hand),
    ClearInClosure: (clear_in_closure,),
    AddStep: (add_step,),
    StepOwnOptimizer: (step_own_optimizer,),
    CallBackward: (call_backward,),
    MoveZeroGrad: (move_zero_grad,),
    StepAfterBackward: (step_after_backward,),
}
