"""Code that should run with grad mode off."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.record.training import Parameter
from gradscope.remedies.old_graphs import EvaluateWithoutGrad
from gradscope.remedies.values import NoGradForInference
from gradscope.remedies.writes import WriteWithoutGrad
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import SAME_TRAINING, Candidate, Decorate, Replace, renamed, without_grad
from gradscope.repair.rules.stored import detach_stored
from gradscope.source.files import called_name
from gradscope.source.syntax import brief, mentions_attribute, written_by


def write_without_grad(context: RepairContext) -> Iterator[Candidate]:
    """An initialisation, an update by hand or a constraint."""
    statement = context.statement
    if context.finding.code != "illegal-inplace" or statement is None:
        return
    if _is_arithmetic(context) and _is_looped(context) and context.record.optimizers and not context.record.calls:
        return  # before any gradient exists, this is part of a forward pass, such as a step of a simulation
    statements = _run_of_writes(context, statement)
    while isinstance(loop := context.source.parent(statements[0]), ast.For) and loop.body == statements:
        statements = _run_of_writes(context, loop)
    if all(map(_only_writes, statements)):
        yield Candidate(f"run {brief(statement)} under torch.no_grad()", without_grad(statements), SAME_TRAINING)


def constrain_leaf(context: RepairContext) -> Iterator[Candidate]:
    """A plain tensor that an optimizer holds. Rebinding its name would take it out of the optimizer's sight."""
    leaf = _leaf_set_to_constant(context)
    if leaf is not None and leaf.optimizers and not _is_arithmetic(context):
        yield from write_without_grad(context)


def initialise_leaf(context: RepairContext) -> Iterator[Candidate]:
    if _leaf_set_to_constant(context) is not None and not _is_looped(context):
        yield from write_without_grad(context)


def evaluate_without_grad(context: RepairContext) -> Iterator[Candidate]:
    """The widest code around the growth that no backward call needs: a function, a loop or a statement."""
    if context.finding.code != "graph-growth":
        return
    births = context.statements_on(parameter.born for parameter in context.record.parameters)
    for statement in context.statements(context.frames("stored")):
        function = context.source.scope_of(statement)
        choices = [function, *context.source.loops_around(statement)[::-1], statement]
        for choice in choices:
            if not context.is_exclusive(choice) or context.holds(choice, births | context.step_statements):
                continue
            if isinstance(choice, ast.FunctionDef):
                yield Candidate(
                    f"run `{choice.name}` under torch.no_grad()", [Decorate(choice, "torch.no_grad()")], SAME_TRAINING
                )
            elif isinstance(choice, ast.stmt) and not _calls_own_function(context, choice):
                yield Candidate(f"run {brief(choice)} under torch.no_grad()", without_grad([choice]), SAME_TRAINING)
            else:
                continue
            return


def replace_inference_mode(context: RepairContext) -> Iterator[Candidate]:
    site = context.site("switched")
    node = context.source.node_at(site.span if site else None)
    function = node.func if isinstance(node, ast.Call) and not (node.args or node.keywords) else node
    if isinstance(function, (ast.Name, ast.Attribute)) and called_name(function) == "inference_mode":
        edit = (
            renamed(function, "no_grad") if isinstance(function, ast.Attribute) else Replace(function, "torch.no_grad")
        )
        yield Candidate("use torch.no_grad() in place of inference mode", [edit], SAME_TRAINING)


def _calls_own_function(context: RepairContext, statement: ast.stmt) -> bool:
    """Whether the store lies in a function that this statement calls, and that can take a decorator instead."""
    assert context.statement is not None
    function = context.source.scope_of(context.statement)
    return function is not context.source.scope_of(statement) and context.is_exclusive(function)


def _leaf_set_to_constant(context: RepairContext) -> Parameter | None:
    operands = next((failure.operands for failure in context.record.failures if failure.fatal), ())
    if not operands or operands[0].parameter is None or any(operand.requires_grad for operand in operands[1:]):
        return None
    return context.record.parameters[operands[0].parameter]


def _is_arithmetic(context: RepairContext) -> bool:
    return isinstance(context.statement, ast.AugAssign) or called_name(context.node) in ("add_", "sub_", "mul_", "div_")


def _is_looped(context: RepairContext) -> bool:
    return bool(context.source.loops(context.frames("written")))


def _run_of_writes(context: RepairContext, statement: ast.stmt) -> list[ast.stmt]:
    run = [statement]
    for other in context.source.following(statement):
        if not _only_writes(other) or not _is_alike(other, statement):
            break
        run.append(other)
    return run


def _is_alike(statement: ast.stmt, first: ast.stmt) -> bool:
    """A running sum that follows an update is a write too, but not to a weight."""
    if not isinstance(statement, ast.AugAssign):
        return True
    return mentions_attribute(statement, "grad") == mentions_attribute(first, "grad")


def _only_writes(statement: ast.stmt) -> bool:
    if isinstance(statement, (ast.For, ast.If)):
        return all(map(_only_writes, [*statement.body, *statement.orelse]))
    clears = isinstance(statement, ast.Assign) and getattr(statement.targets[0], "attr", "") == "grad"
    return clears or written_by(statement) is not None


RULES = {
    WriteWithoutGrad: (write_without_grad,),
    EvaluateWithoutGrad: (evaluate_without_grad, detach_stored),
    NoGradForInference: (replace_inference_mode,),
}
