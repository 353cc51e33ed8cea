"""Gives an optimizer the tensors that get the gradients."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.ops import Trait, of_call
from gradscope.remedies.gradients import RegisterModules
from gradscope.remedies.optimizers import (
    AssignToParameters,
    MakeOptimizerLater,
    OptimizeRunningModel,
    ReplaceResizedParameter,
    WrapParameterLast,
)
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import SAME_FIRST_LOSS, Candidate, Replace, moved_after
from gradscope.source.files import called_name, is_dotted, targets_of
from gradscope.source.syntax import assigned, binds_globally, brief, calls_in, receiver, text, uses_any

_LISTS = (ast.List, ast.Tuple, ast.ListComp)


def register_modules(context: RepairContext) -> Iterator[Candidate]:
    statement = context.statement
    assert statement is not None
    target = next(iter(targets_of(statement)), None) or receiver(getattr(statement, "value", None))
    if isinstance(target, ast.Subscript):
        target = target.value
    if target is None:
        return
    nodes = ast.walk(context.source.scope_of(statement))
    making = [node for node in nodes if isinstance(node, ast.Assign) and text(node.targets[0]) == text(target)]
    if len(making) != 1 or not isinstance(value := making[0].value, (*_LISTS, ast.Dict, ast.DictComp)):
        return
    members = "Parameter" if calls_in(statement, "Parameter") else "Module"
    kind = f"{members}List" if isinstance(value, _LISTS) else f"{members}Dict"
    arguments = "" if text(value) in ("[]", "{}") else "$0"
    edit = Replace(value, f"{_nn(context, statement)}.{kind}({arguments})", (value,))
    yield Candidate(f"hold `{text(target)}` in nn.{kind}", [edit], SAME_FIRST_LOSS)


def make_optimizer_later(context: RepairContext) -> Iterator[Candidate]:
    """Moves the optimizer down, with what is built on it, such as a scheduler."""
    remedy = context.finding.remedy
    assert isinstance(remedy, MakeOptimizerLater)
    pair = context.siblings(remedy.optimizer_frames, remedy.parameter_frames)
    if pair is None or not pair.in_order or not isinstance(pair.first, ast.Assign):
        return
    # The optimizer may have taken steps by then, whose state a move would lose.
    if any(context.holds(statement, context.step_statements) for statement in (*pair.between, pair.second)):
        return
    moving: list[ast.stmt] = [pair.first]
    for statement in (*pair.between, pair.second):
        if uses_any([statement], [name for moved in moving for name in assigned(moved)]):
            if statement is pair.second or not isinstance(statement, ast.Assign):
                return
            moving.append(statement)
    summary = f"make {remedy.subject('the optimizer')} after {brief(pair.second)}"
    yield Candidate(summary, moved_after(moving, pair.second), SAME_FIRST_LOSS)


def optimize_running_model(context: RepairContext) -> Iterator[Candidate]:
    assert context.statement is not None
    models = [receiver(call) for call in calls_in(context.statement, "parameters", "named_parameters")]
    if context.name and len(models) == 1 and models[0] is not None and is_dotted(models[0]):
        summary = f"give the optimizer the parameters of `{context.name}`"
        yield Candidate(summary, [Replace(models[0], context.name)], SAME_FIRST_LOSS)


def wrap_parameter_last(context: RepairContext) -> Iterator[Candidate]:
    statement = context.statement
    if not isinstance(statement, ast.Assign):
        return
    wrappers = calls_in(statement.value, "Parameter")
    if len(wrappers) != 1 or wrappers[0] is statement.value or not wrappers[0].args:
        return
    wrapper, value = wrappers[0], statement.value
    keywords = "".join(f", {text(passed)}" for passed in (*wrapper.args[1:], *wrapper.keywords))
    edits = [
        Replace(wrapper, "$0", (wrapper.args[0],)),
        Replace(value, f"{text(wrapper.func)}($0{keywords})", (value,)),
    ]
    yield Candidate(f"wrap {brief(statement.targets[0])} in nn.Parameter last", edits, SAME_FIRST_LOSS)


def assign_to_parameters(context: RepairContext) -> Iterator[Candidate]:
    statement = context.statement
    assert statement is not None
    summary = "assign the gradients to the parameters themselves"
    for target in targets_of(statement):
        twin = getattr(target, "value", None)
        if isinstance(twin, (ast.Attribute, ast.Call)) and of_call(called_name(twin)).has(Trait.DETACHES):
            tensor = twin.value if isinstance(twin, ast.Attribute) else receiver(twin)
            if tensor is not None:
                yield Candidate(summary, [Replace(twin, "$0", (tensor,))], SAME_FIRST_LOSS)
    methods = {"values": "parameters", "items": "named_parameters"}
    for loop in context.source.loops_around(statement)[:1]:
        for call in calls_in(getattr(loop, "iter", loop), *methods):
            state = receiver(call)
            model = receiver(state)
            if called_name(state) == "state_dict" and model is not None:
                edit = Replace(call, f"$0.{methods[called_name(call)]}()", (model,))
                yield Candidate(summary, [edit], SAME_FIRST_LOSS)


def replace_resized_parameters(context: RepairContext) -> Iterator[Candidate]:
    """With the neighbours that are resized along with it."""
    statement = context.statement
    assert statement is not None
    edits = []
    for neighbour in context.source.block_of(statement):
        target = neighbour.targets[0] if isinstance(neighbour, ast.Assign) else None
        # Rebinding a plain name would leave the module with the old parameter.
        if isinstance(target, ast.Attribute) and target.attr == "data" and isinstance(target.value, ast.Attribute):
            assert isinstance(neighbour, ast.Assign)
            template = f"$0 = {_nn(context, statement)}.Parameter($1)"
            edits.append(Replace(neighbour, template, (target.value, neighbour.value)))
    if edits:
        yield Candidate("replace the resized parameters with new ones", edits, context.until_fault())


def _nn(context: RepairContext, node: ast.AST) -> str:
    return "nn" if binds_globally(context.source.module_of(node), "nn") else "torch.nn"


RULES = {
    RegisterModules: (register_modules,),
    MakeOptimizerLater: (make_optimizer_later,),
    OptimizeRunningModel: (optimize_running_model,),
    WrapParameterLast: (wrap_parameter_last,),
    AssignToParameters: (assign_to_parameters,),
    ReplaceResizedParameter: (replace_resized_parameters,),
}
