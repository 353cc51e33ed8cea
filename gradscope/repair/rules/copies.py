"""Gives one of two users of a tensor a copy of its own."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.ops import Trait, of_call
from gradscope.remedies.gradients import CloneGrad
from gradscope.remedies.writes import CloneSaved, CloneView
from gradscope.repair.aliases import risk_of_rebinding, risk_of_result
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import (
    SAME_FIRST_LOSS,
    SAME_TRAINING,
    AliasRisk,
    Candidate,
    UnchangedUntil,
    inserted_before,
    suffixed,
)
from gradscope.source.files import called_name, is_dotted
from gradscope.source.flow import last_word
from gradscope.source.syntax import (
    NAMESPACES,
    REFERENCES,
    asks_for_form,
    assigned,
    brief,
    chain_of,
    elements,
    is_in_place_call,
    is_true,
    keyword,
    reads,
    receiver,
    text,
    uses_any,
    viewed,
    written_by,
)

_MOST_OPERANDS = 3


def clone_reads(context: RepairContext) -> Iterator[Candidate]:
    """A table whose rows are computed from its earlier rows."""
    statement, table = context.statement, _written(context)
    if statement is None or table is None:
        return
    scope = context.source.scope_of(statement)
    saving = next(
        (
            statement
            for statement in context.statements(context.frames("saved"))
            if context.source.scope_of(statement) is scope
        ),
        None,
    )
    if saving is None:
        return
    rows: list[ast.expr] = []
    for place in reads(scope, text(table)):
        row, holder = _with_subscripts(context, place), context.source.around(place)[0]
        if row is place or not isinstance(getattr(row, "ctx", None), ast.Load) or holder.lineno > statement.lineno:
            continue
        is_named = isinstance(holder, ast.Assign) and row in elements(holder.value)
        if holder is saving or (is_named and uses_any([saving, *context.source.following(holder)], assigned(holder))):
            rows.append(row)
    if rows:
        edits = [suffixed(row, ".clone()") for row in rows]
        yield Candidate(f"clone what is read from {brief(table)}", edits, _unchanged_until(context), AliasRisk.NOBODY)


def write_to_copy(context: RepairContext) -> Iterator[Candidate]:
    statement, target = context.statement, _written(context)
    if context.finding.code == "modified-inplace" and of_call(called_name(context.node)).has(Trait.REFILLS):
        return  # the copy's values would never be read
    if statement is not None and isinstance(target, ast.Name):
        edit = inserted_before(statement, f"{target.id} = {target.id}.clone()")
        alias_risk = risk_of_rebinding(context, target, statement)
        yield Candidate(f"write into a copy of `{target.id}`", [edit], _unchanged_until(context), alias_risk)


def clone_saved(context: RepairContext) -> Iterator[Candidate]:
    """The write still reaches its tensor, and backward gets a copy."""
    saved, written = context.frames("saved"), context.frames("written")
    for depth, span in reversed(list(enumerate(saved))):
        node = context.source.node_at(span)
        if node is None:
            continue
        choices = list(_saved_places(context, node, is_innermost=depth == len(saved) - 1))
        for places in choices:
            alias_risk = None
            if saved[: depth + 1] == written[: depth + 1] and places != [node]:  # the copy would take the write too
                alias_risk = max(risk_of_result(context, place, node) for place in places)
            elif places == [node] and isinstance(node, ast.Call) and is_in_place_call(node):
                alias_risk = risk_of_result(context, chain_of(node)[0], node)
            edits = [suffixed(place, ".clone()") for place in places]
            yield Candidate(
                f"let backward keep a copy of {brief(places[0])}", edits, _unchanged_until(context), alias_risk
            )
        if choices:
            return


def _saved_places(context: RepairContext, node: ast.expr | ast.stmt, is_innermost: bool) -> Iterator[list[ast.expr]]:
    """The ways in which the code may spell the tensor that it saves, likeliest first."""
    overwrite = context.overwrite
    if overwrite and overwrite.slot.startswith("result"):
        if isinstance(node, ast.expr) and not isinstance(context.source.parent(node), ast.Expr):
            yield [node]
        return
    words = {last_word(context.name)}
    words |= {last_word(name.text) for name in overwrite.tensor.names} if overwrite else set()
    roots = _operands(node)
    references = [
        inner
        for root in roots
        for inner in ast.walk(root)
        if isinstance(inner, REFERENCES) and is_dotted(inner) and _is_operand(context, inner)
    ]
    if named := [_with_subscripts(context, place) for place in references if last_word(text(place)) in words]:
        yield named
    if is_innermost:  # it may go by another name here
        others = [operand for operand in roots if is_dotted(viewed(operand)) and operand not in named]
        yield from ([operand] for operand in others[:_MOST_OPERANDS])


def _operands(node: ast.expr | ast.stmt) -> list[ast.expr]:
    """Those that the code only reads."""
    if isinstance(node, ast.AugAssign):
        return [node.value]
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if not isinstance(node, ast.Call):
        return [node] if isinstance(node, ast.expr) else []
    inner = receiver(node)
    is_tensor = inner is not None and text(inner) not in (*NAMESPACES, "self")
    operands = [*([inner] if inner is not None and is_tensor else []), *node.args]
    writes = is_in_place_call(node) or is_true(keyword(node, "inplace"))
    return [*operands[writes:], *(argument.value for argument in node.keywords if argument.arg != "out")]


def clone_view(context: RepairContext) -> Iterator[Candidate]:
    """One of the views that `chunk` or `unbind` returns may not be written to, and a copy of it may."""
    if context.finding.code == "illegal-inplace" and context.site("made"):
        yield from write_to_copy(context)


def clone_gradient(context: RepairContext) -> Iterator[Candidate]:
    node = context.node
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        node = getattr(context.statement, "value", None)
    if not isinstance(node, ast.expr):
        return
    while (outer := _view_of(context, node)) is not None:
        node = outer
    yield Candidate(f"keep a copy of {brief(node)}", [suffixed(node, ".clone()")], SAME_FIRST_LOSS)


def _view_of(context: RepairContext, node: ast.expr) -> ast.expr | None:
    parent = context.source.parent(node)
    if isinstance(parent, ast.Attribute) and parent.attr == "data":
        return parent
    call = context.source.parent(parent) if parent else None
    return call if isinstance(call, ast.Call) and called_name(call) == "detach" and receiver(call) is node else None


def _unchanged_until(context: RepairContext) -> UnchangedUntil:
    """A write that torch let through made wrong gradients, which the patch must change."""
    return SAME_TRAINING if context.finding.fatal else UnchangedUntil(context.finding.iteration or 1, 0)


def _written(context: RepairContext) -> ast.expr | None:
    target = written_by(context.statement) if context.statement else None
    return viewed(target) if target is not None and is_dotted(viewed(target)) else None


def _with_subscripts(context: RepairContext, node: ast.expr) -> ast.expr:
    while isinstance(parent := context.source.parent(node), ast.Subscript) and parent.value is node:
        node = parent
    return node


def _is_operand(context: RepairContext, node: ast.expr) -> bool:
    parent = context.source.parent(node)
    return getattr(parent, "func", None) is not node and not asks_for_form(parent) and called_name(parent) != "clone"


RULES = {CloneSaved: (clone_reads, write_to_copy, clone_saved), CloneView: (clone_view,), CloneGrad: (clone_gradient,)}
