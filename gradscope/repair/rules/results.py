"""Repairs of what a call or a function returns."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.results import AssignResult, FuseLogarithm, ReturnNone
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import NEW_LOSSES, SAME_TRAINING, Candidate, Replace, UnchangedUntil, renamed
from gradscope.source.files import called_name
from gradscope.source.syntax import brief, elements, first_operand


def assign_result(context: RepairContext) -> Iterator[Candidate]:
    statement = context.statement
    if isinstance(statement, ast.Expr):
        edit = Replace(statement, f"{context.name} = $0", (statement.value,))
        yield Candidate(f"assign the result of {brief(statement.value)} to `{context.name}`", [edit], NEW_LOSSES)


def return_none(context: RepairContext) -> Iterator[Candidate]:
    statement, remedy = context.statement, context.finding.remedy
    assert isinstance(remedy, ReturnNone)
    if isinstance(statement, ast.Return) and statement.value is not None:
        values = tuple(elements(statement.value))
        items = [f"${index}" for index in range(len(values))] + ["None"] * remedy.missing
        edit = Replace(statement, f"return {', '.join(items)}", values)
        yield Candidate("return None for the arguments that are not tensors", [edit], SAME_TRAINING)


def fuse_logarithm(context: RepairContext) -> Iterator[Candidate]:
    """Only where one expression makes both calls, so that nothing else needs the probabilities."""
    log, remedy = context.node, context.finding.remedy
    assert isinstance(remedy, FuseLogarithm)
    if not isinstance(log, ast.Call) or called_name(log) != "log":
        return
    inner = first_operand(log)
    if not isinstance(inner, ast.Call) or called_name(inner) != remedy.name or context.calls.callees(inner):
        return
    summary, unchanged = f"use {remedy.fused}", UnchangedUntil((context.finding.iteration or 1) - 1, 0)
    if remedy.fused == "logsigmoid" and (logits := first_operand(inner)) is not None:
        yield Candidate(summary, [Replace(log, "torch.nn.functional.logsigmoid($0)", (logits,))], unchanged)
    elif isinstance(inner.func, ast.Attribute):
        yield Candidate(summary, [renamed(inner.func, remedy.fused), Replace(log, "$0", (inner,))], unchanged)


RULES = {AssignResult: (assign_result,), ReturnNone: (return_none,), FuseLogarithm: (fuse_logarithm,)}
