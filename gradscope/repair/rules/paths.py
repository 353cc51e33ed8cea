"""Restores the gradient's path through the expression that cuts it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.ops import Trait, of_call
from gradscope.remedies.paths import (
    ClearCache,
    ConnectedZero,
    EnableGrad,
    RebindInsteadOfData,
    StraightThrough,
    UnwrapParameter,
)
from gradscope.remedies.values import KeepTensor, RemoveDetach, Rsample, RsampleNormal, StackTensors
from gradscope.repair.aliases import risk_of_rebinding
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import (
    NEW_LOSSES,
    SAME_FIRST_LOSS,
    AliasRisk,
    Candidate,
    Decorate,
    Edit,
    Replace,
    SetKeyword,
    in_sequence,
    moved_after,
    renamed,
)
from gradscope.repair.rules.rewrapped import is_gradient_read, unwrap_loss
from gradscope.source.files import called_name, is_dotted
from gradscope.source.syntax import assigned, brief, contains, first_operand, receiver, text, uses_any

_LISTS = (ast.List, ast.Tuple, ast.ListComp)


def remove_cut(context: RepairContext) -> Iterator[Candidate]:
    node = _cut(context)
    tensor = None
    if isinstance(node, ast.Attribute) and node.attr == "data":
        tensor = node.value
    elif isinstance(node, ast.Call) and called_name(node) in ("item", "detach"):
        tensor = first_operand(node)
    elif isinstance(node, ast.Call) and text(node.func) == "float":
        tensor = node.args[0]
    if node is None or tensor is None or is_gradient_read(context, node):
        return
    for outer in context.source.ancestors(node):
        if isinstance(outer, ast.Call) and receiver(outer) is node and called_name(outer) == "requires_grad_":
            node = outer  # it has no purpose without the cut
    edit = Replace(node, "$0", (tensor,))
    yield Candidate(f"use {brief(tensor)} with its graph on line {node.lineno}", [edit], SAME_FIRST_LOSS)


def stack_tensors(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("cut")
    if call is None or len(call.args) != 1:
        return
    if not isinstance(call.func, ast.Attribute) or text(call.func.value) != "torch":
        return
    argument = call.args[0]
    rows = [node for node in ast.walk(argument) if isinstance(node, _LISTS) and _is_row(context, node, argument)]
    edits: list[Edit] = [Replace(row, "torch.stack($0)", (row,)) for row in rows]
    edits += [SetKeyword(call, passed.arg, None) for passed in call.keywords if passed.arg]
    yield Candidate("combine the tensors with torch.stack", [*edits, renamed(call.func, "stack")], SAME_FIRST_LOSS)


def reparameterize(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("cut")
    if call is not None and isinstance(call.func, ast.Attribute) and call.func.attr == "sample":
        yield Candidate("draw with rsample()", [renamed(call.func, "rsample")], SAME_FIRST_LOSS)


def reparameterize_normal(context: RepairContext) -> Iterator[Candidate]:
    call = context.node
    if not isinstance(call, ast.Call) or text(call.func) != "torch.normal":
        return
    arguments = dict(zip(("mean", "std", "size"), call.args, strict=False))
    arguments.update({keyword.arg or "": keyword.value for keyword in call.keywords})
    if arguments.keys() == {"mean", "std"}:  # rsample() takes no generator
        edit = Replace(call, "torch.distributions.Normal($0, $1).rsample()", (arguments["mean"], arguments["std"]))
        yield Candidate("draw with rsample()", [edit], NEW_LOSSES)


def rebind_instead_of_data(context: RepairContext) -> Iterator[Candidate]:
    statement = context.statement
    if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Attribute):
        return
    tensor = target.value
    if target.attr != "data" or risk_of_rebinding(context, tensor, statement) is not AliasRisk.NOBODY:
        return
    spellings = [node for node in ast.walk(statement) if isinstance(node, ast.Attribute) and text(node) == text(target)]
    edits = [Replace(node, "$0", (node.value,)) for node in spellings]
    yield Candidate(f"bind {brief(tensor)} to the new tensor", edits, SAME_FIRST_LOSS)


def unwrap_parameter(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("cut")
    if call is not None and called_name(call) == "Parameter" and call.args:
        edit = Replace(call, "$0", (call.args[0],))
        yield Candidate(f"use {brief(call.args[0])} without nn.Parameter", [edit], SAME_FIRST_LOSS)


def enable_grad(context: RepairContext) -> Iterator[Candidate]:
    """Takes the computation out of its `with` block, or the decorator off its function."""
    site = context.site("switched")
    switch = context.source.node_at(site.span if site else None)
    owner = context.source.enclosing(switch, ast.stmt)
    if isinstance(owner, ast.FunctionDef) and isinstance(switch, ast.expr) and switch in owner.decorator_list:
        yield Candidate(f"run `{owner.name}` with grad mode on", [Decorate(owner, remove=switch)], SAME_FIRST_LOSS)
    if not isinstance(owner, ast.With) or len(owner.items) > 1:
        return
    running = context.statements(context.frames("cut"))
    first = next((statement for statement in owner.body if any(contains(statement, other) for other in running)), None)
    if first is None:
        return
    moving = [first]
    for statement in context.source.following(first):
        if uses_any([statement], [name for moved in moving for name in assigned(moved)]):
            moving.append(statement)
    summary = f"compute {brief(first)} with grad mode on"
    if moving == owner.body:
        yield Candidate(summary, [in_sequence(owner, moving)], SAME_FIRST_LOSS)
    elif moving == owner.body[-len(moving) :] or all(isinstance(statement, ast.Assign) for statement in moving):
        yield Candidate(summary, moved_after(moving, owner), SAME_FIRST_LOSS)


def cache_only_with_grad(context: RepairContext) -> Iterator[Candidate]:
    """For a function that fills its cache if that is empty, and then returns it."""
    store = context.statement
    guard = context.source.parent(store) if store else None
    if not isinstance(store, ast.Assign) or not isinstance(guard, ast.If) or guard.body[-1] is not store:
        return
    cache, after = store.targets[0], next(iter(context.source.following(guard)), None)
    if isinstance(after, ast.Return) and after.value is not None and text(after.value) == text(cache):
        name = context.unused_name("value", store)
        template = f"{name} = $1\nif not torch.is_grad_enabled():\n    return {name}\n$0 = {name}"
        edit = Replace(store, template, (cache, store.value))
        yield Candidate(f"fill {brief(cache)} only while grad mode is on", [edit], SAME_FIRST_LOSS)


def straight_through(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("cut")
    operand = first_operand(call) if call else None
    if call is None or operand is None or not of_call(called_name(call)).has(Trait.FLAT):
        return
    summary = f"pass the gradient straight through {brief(call)}"
    if is_dotted(operand):
        yield Candidate(summary, [Replace(call, "$0 + ($1 - $0).detach()", (operand, call))], SAME_FIRST_LOSS)
        return
    statement = context.source.around(call)[0]
    between = (node for node in context.source.ancestors(call) if contains(statement, node))
    if any(isinstance(node, (ast.comprehension, ast.ListComp, ast.Lambda, ast.IfExp)) for node in between):
        return  # the operand cannot be computed ahead of the statement
    name = context.unused_name("smooth", call)
    edits = [
        Replace(operand, name),
        Replace(call, f"{name} + ($0 - {name}).detach()", (call,)),
        Replace(statement, f"{name} = {text(operand)}\n$0", (statement,)),
    ]
    yield Candidate(summary, edits, SAME_FIRST_LOSS)


def connect_zero(context: RepairContext) -> Iterator[Candidate]:
    constant = context.node
    name = context.name or text(receiver(constant) or ast.Name("torch"))
    if isinstance(constant, ast.expr) and name != "torch":
        edit = Replace(constant, f"{name}.sum() * 0.0")
        yield Candidate(f"take the zero from `{name}`, so that it has a graph", [edit], context.until_fault())


def _cut(context: RepairContext) -> ast.expr | None:
    frames = context.frames("cut")
    node = context.source.node_at(frames[-1]) if frames else None
    return node if isinstance(node, ast.expr) else None


def _is_row(context: RepairContext, node: ast.AST, table: ast.expr) -> bool:
    """Whether a list is an item of the table, or of one of its rows."""
    parent = context.source.parent(node)
    return node is not table and isinstance(parent, _LISTS) and (parent is table or _is_row(context, parent, table))


RULES = {
    KeepTensor: (unwrap_loss, remove_cut),
    RemoveDetach: (unwrap_loss, remove_cut),
    StackTensors: (unwrap_loss, stack_tensors),
    Rsample: (reparameterize,),
    RsampleNormal: (reparameterize_normal,),
    RebindInsteadOfData: (rebind_instead_of_data,),
    UnwrapParameter: (unwrap_parameter,),
    EnableGrad: (enable_grad,),
    ClearCache: (cache_only_with_grad,),
    StraightThrough: (straight_through,),
    ConnectedZero: (connect_zero,),
}
