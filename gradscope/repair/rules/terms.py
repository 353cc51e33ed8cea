"""Makes a term of the loss train what it was meant to train, and nothing else."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.terms import DetachWeight, KeepLocalShard, UseAttached
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import SAME_FIRST_LOSS, Candidate, Replace, inserted_after, suffixed
from gradscope.source.syntax import brief, factor_at, keyword, receiver, text


def keep_local_shard(context: RepairContext) -> Iterator[Candidate]:
    remedy, call, statement = context.finding.remedy, context.node, context.statement
    if not isinstance(remedy, KeepLocalShard) or not remedy.name or not isinstance(statement, ast.Expr):
        return
    package = receiver(call)
    if not isinstance(call, ast.Call) or package is None or keyword(call, "async_op") or call.args[3:]:
        return
    group = keyword(call, "group") or next(iter(call.args[2:]), None)
    rank = f"{text(package)}.get_rank({text(group) if group else ''})"
    edit = inserted_after(statement, f"{remedy.name}[{rank}] = {remedy.local}")
    yield Candidate(f"put `{remedy.local}` back into `{remedy.name}`", [edit], SAME_FIRST_LOSS)


def use_attached(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    if isinstance(remedy, UseAttached) and remedy.original and isinstance(context.node, ast.expr):
        edit = Replace(context.node, remedy.original)
        yield Candidate(f"use `{remedy.original}` in place of `{remedy.name}`", [edit], SAME_FIRST_LOSS)


def detach_weight(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    if not isinstance(remedy, DetachWeight) or not remedy.has_own_loss:
        return
    factors = (factor_at(context.source.node_at(span), side) for span, side in remedy.products)
    weights = [factor for factor in factors if factor is not None]
    if weights:
        edits = [suffixed(weight, ".detach()") for weight in weights]
        yield Candidate(f"detach {brief(weights[0])} in the policy loss", edits, SAME_FIRST_LOSS)


RULES = {
    KeepLocalShard: (keep_local_shard,),
    UseAttached: (use_attached,),
    DetachWeight: (detach_weight,),
}
