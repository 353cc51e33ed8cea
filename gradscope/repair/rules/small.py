"""Repairs that respell one expression."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.values import RemoveDetach
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import (
    SAME_FIRST_LOSS,
    SAME_TRAINING,
    BindDefaults,
    Candidate,
    Edit,
    Replace,
    SetKeyword,
    inserted_before,
    renamed,
    suffixed,
)
from gradscope.repair.rules.carried import without_retaining
from gradscope.source.files import called_name, targets_of
from gradscope.source.syntax import (
    assigned,
    binds_globally,
    brief,
    calls_in,
    chain_of,
    has_docstring,
    reads,
    receiver,
    text,
)

_LISTS = (ast.List, ast.Tuple, ast.ListComp)


def fresh_default(context: RepairContext) -> Iterator[Candidate]:
    default = context.node
    function = context.source.enclosing(default, ast.FunctionDef)
    if function is None or not isinstance(default, ast.expr) or default not in function.args.defaults:
        return
    name = function.args.args[function.args.defaults.index(default) - len(function.args.defaults)].arg
    made = inserted_before(function.body[has_docstring(function)], f"if {name} is None:\n    {name} = {text(default)}")
    yield from without_retaining(
        context, f"make `{name}` anew in each call", [Replace(default, "None"), made], SAME_FIRST_LOSS
    )


def detach_overwritten_weight(context: RepairContext) -> Iterator[Candidate]:
    """Overwriting a weight replaces its values and keeps its history, unless that is dropped first."""
    call = getattr(context.statement, "value", None)
    weight, calls = chain_of(call) if isinstance(call, ast.Call) else (None, [])
    if weight is not None and calls and called_name(calls[0]) in ("zero_", "copy_", "fill_"):
        summary = f"drop the history of {brief(weight)} before it is overwritten"
        yield from without_retaining(context, summary, [suffixed(weight, ".detach_()")])


def detach_used(context: RepairContext) -> Iterator[Candidate]:
    call = context.node
    if not isinstance(call, ast.Call):
        return
    if called_name(call) == "numpy" and (tensor := receiver(call)) is not None:
        if called_name(tensor) == "cpu":
            tensor = receiver(tensor) or tensor
        places = [tensor]
    else:
        places = [argument for argument in call.args if text(argument) == context.name]
    if places:
        yield Candidate(f"detach {brief(places[0])}", [suffixed(place, ".detach()") for place in places], SAME_TRAINING)


def register_modules(context: RepairContext) -> Iterator[Candidate]:
    statement = context.statement
    assert statement is not None
    target = next(iter(targets_of(statement)), None) or receiver(getattr(statement, "value", None))
    name = text(target.value if isinstance(target, ast.Subscript) else target) if target else ""
    making = [
        node
        for node in ast.walk(context.source.scope_of(statement))
        if isinstance(node, ast.Assign) and text(node.targets[0]) == name
    ]
    if len(making) != 1 or not isinstance(value := making[0].value, (*_LISTS, ast.Dict, ast.DictComp)):
        return
    kind = ("Parameter" if calls_in(statement, "Parameter") else "Module") + (
        "List" if isinstance(value, _LISTS) else "Dict"
    )
    container = f"{'nn' if binds_globally(context.source.module_of(statement), 'nn') else 'torch.nn'}.{kind}"
    edit = Replace(value, f"{container}()" if text(value) in ("[]", "{}") else f"{container}($0)", (value,))
    yield Candidate(f"hold `{name}` in nn.{kind}", [edit], SAME_FIRST_LOSS)


def stack_tensors(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("cut")
    if (
        call is None
        or len(call.args) != 1
        or not isinstance(call.func, ast.Attribute)
        or text(call.func.value) != "torch"
    ):
        return
    argument = call.args[0]
    rows = [node for node in ast.walk(argument) if isinstance(node, _LISTS) and _is_row(context, node, argument)]
    edits: list[Edit] = [Replace(row, "torch.stack($0)", (row,)) for row in rows]
    edits += [SetKeyword(call, argument.arg, None) for argument in call.keywords if argument.arg]
    yield Candidate("combine the tensors with torch.stack", [*edits, renamed(call.func, "stack")], SAME_FIRST_LOSS)


def keep_history(context: RepairContext) -> Iterator[Candidate]:
    """A `detach` may be deliberate, so one is removed only where it leaves the loss with no gradient at all."""
    node = context.source.node_at(next(iter(context.frames("cut")[-1:]), None))
    if not isinstance(node, ast.expr) or (
        isinstance(context.finding.remedy, RemoveDetach) and not context.finding.fatal
    ):
        return
    tensor = None
    if isinstance(node, ast.Attribute) and node.attr == "data":
        tensor = node.value
    elif isinstance(node, ast.Call) and called_name(node) in ("item", "detach"):
        tensor = receiver(node)
    elif isinstance(node, ast.Call) and text(node.func) == "float":
        tensor = node.args[0]
    if tensor is not None:
        edit = Replace(node, "$0", (tensor,))
        yield Candidate(f"keep {brief(tensor)} as a tensor with its history", [edit], SAME_FIRST_LOSS)


def reparameterise(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("cut")
    if call is not None and isinstance(call.func, ast.Attribute) and call.func.attr == "sample":
        yield Candidate("draw with rsample()", [renamed(call.func, "rsample")], SAME_FIRST_LOSS)


def non_reentrant(context: RepairContext) -> Iterator[Candidate]:
    if isinstance(context.node, ast.Call) and called_name(context.node).startswith("checkpoint"):
        yield Candidate(
            "pass use_reentrant=False", [SetKeyword(context.node, "use_reentrant", "False")], SAME_FIRST_LOSS
        )


def bind_loop_variables(context: RepairContext) -> Iterator[Candidate]:
    function = next(iter(getattr(context.node, "args", [])), None)
    if not isinstance(function, ast.Lambda) or function.args.vararg:
        return
    own = {argument.arg for argument in function.args.args}
    changing = dict.fromkeys(name for loop in context.source.loops_around(function) for name in assigned(loop))
    names = tuple(name for name in changing if name.isidentifier() and name not in own and reads(function.body, name))
    if names:
        yield Candidate(
            f"bind {', '.join(names)} when the lambda is made", [BindDefaults(function, names)], SAME_FIRST_LOSS
        )


def _is_row(context: RepairContext, node: ast.AST, table: ast.expr) -> bool:
    """Whether a list is an item of the table, or of one of its rows."""
    parent = context.source.parent(node)
    return node is not table and isinstance(parent, _LISTS) and (parent is table or _is_row(context, parent, table))
