"""Puts a model into train mode for training, and into eval mode for evaluation."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.modes import EvaluateInEvalMode, PassTrainingFlag, RestoreTrainMode
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import Candidate, Replace, SetKeyword, UnchangedUntil
from gradscope.source.files import FUNCTIONS
from gradscope.source.syntax import keyword


def restore_train_mode(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    assert isinstance(remedy, RestoreTrainMode)
    restore, before = f"{remedy.name}.train()", (context.finding.iteration or 1) - 1
    evaluation = context.source.statement_at(remedy.after)
    if evaluation is not None:
        edit = _followed_by(context, _last_use(context, evaluation, remedy.name), restore)
        yield Candidate(f"call `{restore}` after the evaluation", [edit], UnchangedUntil(before, before))


def evaluate_in_eval_mode(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    assert isinstance(remedy, EvaluateInEvalMode)
    evaluation = context.source.statement_at(remedy.around)
    if evaluation is not None:
        edit = _followed_by(context, evaluation, f"{remedy.name}.train()")
        edit = Replace(edit.node, f"{remedy.name}.eval()\n{edit.template}", edit.parts)
        yield Candidate(f"put `{remedy.name}` in eval mode for the evaluation", [edit], _before_evaluation(context))


def pass_training_flag(context: RepairContext) -> Iterator[Candidate]:
    remedy, call = context.finding.remedy, context.node
    assert isinstance(remedy, PassTrainingFlag)
    if not remedy.name or not isinstance(call, ast.Call):
        return
    summary, unchanged = "apply the dropout only in train mode", _before_evaluation(context)
    if remedy.keyword == "training":
        yield Candidate(summary, [SetKeyword(call, "training", remedy.name)], unchanged)
    elif (rate := keyword(call, remedy.keyword)) is not None:
        yield Candidate(summary, [Replace(rate, f"$0 if {remedy.name} else 0.0", (rate,))], unchanged)


def _before_evaluation(context: RepairContext) -> UnchangedUntil:
    """An evaluation without dropout draws fewer random numbers, which changes the training after it."""
    before = (context.finding.iteration or 1) - 1
    return UnchangedUntil(before, before)


def _last_use(context: RepairContext, evaluation: ast.stmt, model: str) -> ast.stmt:
    """The last statement of the block that may still evaluate the model, such as on a second data set."""
    last = evaluation
    for statement in context.source.following(evaluation):
        if context.holds(statement, context.live_statements | context.backward_statements):
            break
        if any(isinstance(node, ast.Call) and _takes_model(node, model) for node in ast.walk(statement)):
            last = statement
    return last


def _takes_model(call: ast.Call, model: str) -> bool:
    return model in map(ast.unparse, [call.func, *call.args])


def _followed_by(context: RepairContext, statement: ast.stmt, code: str) -> Replace:
    """Run the code after the statement, however that ends."""
    returns = (node for node in ast.walk(statement) if isinstance(node, ast.Return))
    scope = context.source.scope_of(statement)
    if isinstance(scope, FUNCTIONS) and any(context.source.scope_of(node) is scope for node in returns):
        return Replace(statement, f"try:\n    $0\nfinally:\n    {code}", (statement,))
    return Replace(statement, f"$0\n{code}", (statement,))


RULES = {
    RestoreTrainMode: (restore_train_mode,),
    EvaluateInEvalMode: (evaluate_in_eval_mode,),
    PassTrainingFlag: (pass_training_flag,),
}
