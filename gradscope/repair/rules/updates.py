"""Clips that come at the wrong moment or get nothing, and calls that bypass DistributedDataParallel."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.updates import CallWrapper, ClipInPlace, ListIterator, MoveClip, UnscaleBeforeClip
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import SAME_FIRST_LOSS, Candidate, Replace, inserted_before, moved_before, renamed
from gradscope.source.syntax import assigned, brief, calls_in, receiver, text, uses_any


def move_clip(context: RepairContext) -> Iterator[Candidate]:
    pair = context.siblings(context.frames("written"), context.frames("stepped"))
    if pair is None or not context.is_exclusive(pair.first) or context.holds(pair.second, context.backward_statements):
        return
    first, second = sorted([pair.block.index(pair.first), pair.block.index(pair.second)])
    if uses_any(pair.block[first + 1 : second], assigned(pair.first)) and pair.in_order:
        return  # the norm that it returns is read before its new place
    summary = f"move {brief(pair.first)} to just before the step"
    step = receiver(next(iter(calls_in(pair.second, "step")), None))
    call = context.call("stepped")
    is_scaled = any("scaler" in stack.within for stack in context.record.stacks)
    if (
        is_scaled
        and step is not None
        and call is not None
        and call.args
        and not calls_in(context.source.scope_of(call), "unscale_")
    ):
        unscale = f"{text(step)}.unscale_({text(call.args[0])})"
        edits = [Replace(pair.first, ""), Replace(pair.second, f"{unscale}\n$0\n$1", (pair.first, pair.second))]
        yield Candidate(f"{summary}, after `{unscale}`", edits, SAME_FIRST_LOSS)
    else:
        yield Candidate(summary, moved_before([pair.first], pair.second), SAME_FIRST_LOSS)


def unscale_first(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    assert isinstance(remedy, UnscaleBeforeClip)
    pair = context.siblings(context.frames("written"), context.frames("stepped"))
    # A second call of unscale_ before the step raises, so the clip must run once for each step.
    if pair is None or not pair.in_order or not isinstance(pair.second, (ast.Expr, ast.Assign)):
        return
    first = pair.first
    for earlier in reversed(pair.block[: pair.block.index(first)]):
        if context.holds(earlier, context.backward_statements):
            break
        if uses_any([first], assigned(earlier)):  # it takes the norm that the clip uses
            first = earlier
    unscale = f"{remedy.scaler}.unscale_({remedy.name})"
    yield Candidate(f"call `{unscale}` before the clip", [inserted_before(first, unscale)], SAME_FIRST_LOSS)


def list_iterator(context: RepairContext) -> Iterator[Candidate]:
    site = context.site("made")
    made = context.source.node_at(site.span) if site else None
    if isinstance(made, ast.expr):
        yield Candidate(f"make `{context.name}` a list", [Replace(made, "list($0)", (made,))], SAME_FIRST_LOSS)


def clip_in_place(context: RepairContext) -> Iterator[Candidate]:
    call = context.node
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        name = f"{context.name}_"
        yield Candidate(f"clip in place, with `{name}`", [renamed(call.func, name)], SAME_FIRST_LOSS)


def call_wrapper(context: RepairContext) -> Iterator[Candidate]:
    call = context.node
    if not isinstance(call, ast.Call):
        return
    callee = call.func
    if isinstance(callee, ast.Attribute) and callee.attr == "forward":
        callee = callee.value
    if isinstance(callee, ast.Attribute) and callee.attr == "module":
        edit = Replace(call.func, "$0", (callee.value,))
        yield Candidate(f"call `{text(callee.value)}` itself", [edit], SAME_FIRST_LOSS)
    elif context.name and _is_wrapped_in_scope(context, call, text(callee)):
        yield Candidate(f"call `{context.name}` instead", [Replace(call.func, context.name)], SAME_FIRST_LOSS)


def _is_wrapped_in_scope(context: RepairContext, call: ast.Call, model: str) -> bool:
    """Whether the function of this call assigns `wrapper = DistributedDataParallel(model)`."""
    for node in ast.walk(context.source.scope_of(call)):
        if isinstance(node, ast.Assign) and assigned(node) == [context.name] and isinstance(node.value, ast.Call):
            return [text(argument) for argument in node.value.args[:1]] == [model]
    return False


RULES = {
    MoveClip: (move_clip,),
    UnscaleBeforeClip: (unscale_first,),
    ListIterator: (list_iterator,),
    ClipInPlace: (clip_in_place,),
    CallWrapper: (call_wrapper,),
}
