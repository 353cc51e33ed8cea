"""Gives a loss its arguments in the shape and on the scale that it expects. Each patch changes the first loss."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.loss_inputs import (
    ConvertArgument,
    MatchShapes,
    PassAs,
    RemoveActivation,
    RemoveSecondActivation,
    UseLogSoftmax,
)
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import NEW_LOSSES, Candidate, Edit, Replace, removed, renamed, suffixed
from gradscope.source.files import called_name, targets_of
from gradscope.source.syntax import brief, first_operand, receiver, text

_LAYERS = ("Softmax", "Softmax2d", "Sigmoid")
_FUNCTIONS = ("softmax", "sigmoid")


def match_shapes(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    assert isinstance(remedy, MatchShapes)
    edits = []
    for change in remedy.changes:
        operand = context.source.node_at(change.operand)
        if not isinstance(operand, ast.expr) or isinstance(getattr(operand, "ctx", None), ast.Store):
            return
        edits.append(_reshaped(operand, change.suffix))
    yield Candidate(f"give the per-sample values the shape {remedy.shape}", edits, NEW_LOSSES)


def remove_activation(context: RepairContext) -> Iterator[Candidate]:
    if edit := _without_activation(context, context.node):
        yield Candidate("give the loss the logits; other callers now get logits too", [edit], NEW_LOSSES)


def remove_second_activation(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    assert isinstance(remedy, RemoveSecondActivation)
    if edit := _without_activation(context, context.source.node_at(remedy.consumer)):
        yield Candidate(f"apply the {remedy.activation} only once", [edit], NEW_LOSSES)


def use_log_softmax(context: RepairContext) -> Iterator[Candidate]:
    call = context.node
    if not isinstance(call, ast.Call):
        return
    summary = "use log_softmax; other callers now get log-probabilities too"
    for definition in _definitions(context, call) or [call]:
        new_name = {"softmax": "log_softmax", "Softmax": "LogSoftmax"}.get(called_name(definition))
        if new_name and isinstance(definition.func, ast.Attribute):
            yield Candidate(summary, [renamed(definition.func, new_name)], NEW_LOSSES)


def convert_argument(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    assert isinstance(remedy, ConvertArgument)
    argument = context.source.node_at(remedy.argument)
    if isinstance(argument, ast.expr):
        yield Candidate(f"turn {brief(argument)} into {remedy.wanted}", [suffixed(argument, remedy.suffix)], NEW_LOSSES)


def pass_under_other_keyword(context: RepairContext) -> Iterator[Candidate]:
    remedy = context.finding.remedy
    assert isinstance(remedy, PassAs)
    call = context.source.node_at(remedy.call)
    if not isinstance(call, ast.Call) or len(call.args) + len(call.keywords) != 1:
        return
    (values,) = [*call.args, *(keyword.value for keyword in call.keywords)]
    edit = Replace(call, f"$0({remedy.keyword}=$1)", (call.func, values))
    yield Candidate(f"pass {brief(values)} as `{remedy.keyword}=`", [edit], NEW_LOSSES)


def _reshaped(operand: ast.expr, suffix: str) -> Edit:
    """Append the call, or drop a call that it would only undo."""
    undone = {".squeeze(1)": "unsqueeze", ".unsqueeze(1)": "squeeze"}.get(suffix)
    inner = receiver(operand)
    if inner is not None and text(operand).endswith(f".{undone}(1)"):
        return Replace(operand, "$0", (inner,))
    return suffixed(operand, suffix)


def _without_activation(context: RepairContext, call: ast.AST | None) -> Edit | None:
    if not isinstance(call, ast.Call):
        return None
    if called_name(call) in _LAYERS:  # a layer in a container, whose later layers keep their indices
        if not isinstance(call.func, ast.Attribute):
            return Replace(call, "torch.nn.Identity()")
        return Replace(call, "$0.Identity()", (call.func.value,))
    logits = None
    if _definitions(context, call) or called_name(call.func) in _LAYERS:
        logits = next(iter(call.args), None)
    elif called_name(call) in _FUNCTIONS and not context.calls.callees(call):
        logits = first_operand(call)
    if logits is None:
        return None
    statement = context.source.parent(call)
    if isinstance(statement, ast.Assign) and list(map(text, targets_of(statement))) == [text(logits)]:
        return removed(statement)
    return Replace(call, "$0", (logits,))


def _definitions(context: RepairContext, call: ast.Call) -> list[ast.Call]:
    """`nn.Softmax(1)` for a call of `self.out`, where the source has `self.out = nn.Softmax(1)`."""
    return [
        node.value
        for node in context.calls.nodes
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Call)
        and called_name(node.value) in _LAYERS
        and text(call.func) in map(text, node.targets)
    ]


RULES = {
    MatchShapes: (match_shapes,),
    RemoveActivation: (remove_activation,),
    RemoveSecondActivation: (remove_second_activation,),
    UseLogSoftmax: (use_log_softmax,),
    ConvertArgument: (convert_argument,),
    PassAs: (pass_under_other_keyword,),
}
