"""Two backward calls over one graph."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.backward import AddLosses, CreateGraph, DetachShared, RetainFirst
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import (
    SAME_FIRST_LOSS,
    SAME_TRAINING,
    Candidate,
    Replace,
    SetKeyword,
    UnchangedUntil,
    removed,
    suffixed,
)
from gradscope.repair.rules.lifecycle import CLIPS
from gradscope.source.files import called_name
from gradscope.source.syntax import (
    REFERENCES,
    asks_for_form,
    assigned,
    brief,
    calls_in,
    mentions_attribute,
    reads,
    receiver,
    text,
    uses_any,
)


def detach_shared(context: RepairContext) -> Iterator[Candidate]:
    node, statement = context.node, context.statement
    assert statement is not None
    if isinstance(node, REFERENCES):
        edits = [suffixed(place, ".detach()") for place in _whole_reads(context, statement, text(node))]
        yield Candidate(f"detach {brief(node)} in this loss", edits, context.until_fault(gradients=False))


def add_losses(context: RepairContext) -> Iterator[Candidate]:
    pair = context.siblings(context.frames("freed"), context.frames("needed"))
    if pair is None or not pair.in_order:
        return
    statements = [pair.first, pair.second]
    for other in context.source.following(pair.second):
        if _loss_of(other) is None:
            break
        statements.append(other)
    losses = [loss for statement in statements if (loss := _loss_of(statement)) is not None]
    if len(losses) < len(statements):
        return
    # The first loss is now read later, so it must be a plain name that nothing rebinds, with no `.grad` read between.
    disturbed = any(
        text(losses[0]) in assigned(statement) or _touches_gradients(statement) for statement in pair.between
    )
    if pair.between and (disturbed or not isinstance(losses[0], ast.Name)):
        return
    total = " + ".join(f"${index}" for index in range(len(losses)))
    edits = [*map(removed, statements[:-1]), Replace(statements[-1], f"({total}).backward()", tuple(losses))]
    yield Candidate("add the losses and call backward once", edits, UnchangedUntil(0, context.until_fault().gradients))


def retain_first(context: RepairContext) -> Iterator[Candidate]:
    if call := context.call("freed"):
        edit = SetKeyword(call, "retain_graph", "True")
        yield Candidate(
            f"keep the graph for the second call: retain_graph=True on line {call.lineno}", [edit], SAME_TRAINING
        )


def create_graph(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("freed", "cut")
    if call is None or called_name(call) != "grad":
        return
    statement = context.source.around(call)[0]
    cuts = [
        receiver(call)
        for other in (statement, *context.source.following(statement))
        for call in calls_in(other, "detach")
    ]
    if not any(cut and (calls_in(cut, "grad") or uses_any([cut], assigned(statement))) for cut in cuts):
        edits = [SetKeyword(call, "retain_graph", None), SetKeyword(call, "create_graph", "True")]
        yield Candidate("give the gradient a graph of its own: create_graph=True", edits, SAME_FIRST_LOSS)
    elif context.finding.code == "double-backward":  # the script says that the gradient is a constant
        yield from retain_first(context)


def _loss_of(statement: ast.stmt) -> ast.expr | None:
    call = statement.value if isinstance(statement, ast.Expr) else None
    is_plain = isinstance(call, ast.Call) and called_name(call) == "backward" and not (call.args or call.keywords)
    return receiver(call) if is_plain else None


def _whole_reads(context: RepairContext, statement: ast.stmt, name: str) -> list[ast.expr]:
    """Not those that only ask for a shape or a device."""
    return [
        place
        for place in reads(statement, name)
        if not asks_for_form(user := context.source.parent(place)) and called_name(user) != "detach"
    ]


def _touches_gradients(statement: ast.stmt) -> bool:
    return mentions_attribute(statement, "grad") or bool(calls_in(statement, "zero_grad", "step", *CLIPS))


RULES = {
    DetachShared: (detach_shared,),
    AddLosses: (add_losses, retain_first),
    RetainFirst: (retain_first,),
    CreateGraph: (create_graph,),
}
