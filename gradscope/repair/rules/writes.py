"""Turns a write in place into an operation that makes a new tensor."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.ops import Trait, of_call
from gradscope.record.places import Stack
from gradscope.remedies.writes import DropInplace, OutOfPlace
from gradscope.repair.aliases import risk_of_rebinding, risk_of_result
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import SAME_TRAINING, AliasRisk, Candidate, Edit, Replace, SetKeyword, renamed
from gradscope.repair.rules.copies import clone_saved, clone_view
from gradscope.repair.rules.modes import constrain_leaf, initialise_leaf
from gradscope.source.files import called_name, targets_of
from gradscope.source.flow import last_word
from gradscope.source.syntax import NAMESPACES, brief, chain_of, is_in_place_call, is_true, keyword, text

_ACTIVATIONS_WITH_FLAG_FIRST = ("ReLU", "ReLU6", "SiLU", "SELU", "Mish", "Hardswish", "Hardsigmoid")
_MOST_SUSPECTS = 3


def out_of_place(context: RepairContext) -> Iterator[Candidate]:
    node, statement = context.node, context.statement
    assert statement is not None
    summary = f"make a new tensor in {brief(statement)}"
    if isinstance(node, ast.Call) and is_in_place_call(node):
        yield from _without_underscores(context, summary, node)
    elif isinstance(statement, ast.AugAssign):
        operation = text(ast.BinOp(ast.Name("$0"), statement.op, ast.Name("$1")))
        edit = Replace(statement, f"$0 = {operation}", (statement.target, statement.value))
        yield Candidate(summary, [edit], SAME_TRAINING, risk_of_rebinding(context, statement.target, statement))


def drop_inplace(context: RepairContext) -> Iterator[Candidate]:
    call = context.call("written")
    if call is None:
        return
    for name in ("inplace", "out"):
        if (value := keyword(call, name)) is not None:
            target = value if name == "out" else next(iter(call.args), value)
            summary = f"remove {name}= from {brief(call)}"
            yield _using_result(context, summary, [SetKeyword(call, name, None)], target, call)
            return
    suspects = _inplace_modules(context)
    groups = [[call] for call in suspects[:_MOST_SUSPECTS]]
    if len(suspects) > 1:
        groups.append(suspects)
    for group in groups:
        lines = ", ".join(str(call.lineno) for call in group)
        edits, alias_risk = list(map(_not_in_place, group)), _risk_of_modules(context, group, call)
        yield Candidate(f"remove inplace=True on line {lines}", edits, SAME_TRAINING, alias_risk)


def _without_underscores(context: RepairContext, summary: str, call: ast.Call) -> Iterator[Candidate]:
    chains = (chain_of(outer) for outer in context.source.ancestors(call) if isinstance(outer, ast.Call))
    target, calls = [(call, []), *(chain for chain in chains if call in chain[1])][-1]
    if not calls or any(of_call(called_name(link)).has(Trait.REFILLS) for link in calls):
        return
    if text(target) in NAMESPACES:
        target = next(iter(calls[0].args), target)
    edits: list[Edit] = [
        renamed(link.func, link.func.attr[:-1]) for link in calls if isinstance(link.func, ast.Attribute)
    ]
    yield _using_result(context, summary, edits, target, calls[-1])


def _using_result(
    context: RepairContext, summary: str, edits: list[Edit], target: ast.expr, call: ast.Call
) -> Candidate:
    """For edits after which the call returns a new tensor, and leaves `target` alone."""
    statement = context.source.parent(call)
    if not isinstance(statement, ast.Expr):
        return Candidate(summary, edits, SAME_TRAINING, risk_of_result(context, target, call))
    edits = [*edits, Replace(statement, "$0 = $1", (target, call))]
    return Candidate(summary, edits, SAME_TRAINING, risk_of_rebinding(context, target, statement))


def _risk_of_modules(context: RepairContext, makers: list[ast.Call], faulty: ast.Call) -> AliasRisk:
    """The flag holds for every call of a module, and not only for the faulty one."""
    stores = (context.source.around(maker)[0] for maker in makers)
    names = {
        last_word(text(target))
        for store in stores
        if getattr(store, "value", None) in makers
        for target in targets_of(store)
    }
    calls = [node for node in context.calls.nodes if isinstance(node, ast.Call) and called_name(node) in names]
    if _writes_to_argument(context):
        calls.append(faulty)
    found = (
        AliasRisk.OTHERS
        if isinstance(context.source.parent(call), ast.Expr)
        else risk_of_result(context, call.args[0], call)
        for call in calls
        if call.args
    )
    return max(found, default=AliasRisk.NOBODY)


def _writes_to_argument(context: RepairContext) -> bool:
    """A later layer of a sequence gets the result of the layer before it."""
    stack = _writing_stack(context)
    position = stack.module.rpartition(".")[2] if stack else ""
    return not (position.isdigit() and int(position)) and not context.is_made_under(len(context.frames("written")) - 1)


def _writing_stack(context: RepairContext) -> Stack | None:
    frames = context.frames("written")
    return next(
        (stack for stack in context.record.stacks if stack.frames == frames and stack.library and stack.module), None
    )


def _inplace_modules(context: RepairContext) -> list[ast.Call]:
    """Where the module that wrote may have been made. Those stored under a name on its path come first."""
    stack = _writing_stack(context)
    if stack is None:
        return []
    path = [word for word in stack.module.split(".") if not word.isdigit()]
    flagged = [
        node
        for node in context.calls.nodes
        if isinstance(node, ast.Call) and _has_flag(node) and not _is_functional(context, node)
    ]
    for word in path[::-1]:
        if named := [
            call for call in flagged if word in map(last_word, map(text, targets_of(context.source.around(call)[0])))
        ]:
            return sorted(named, key=lambda node: _index_in_parent(context, node) != stack.module.rpartition(".")[2])
    return flagged


def _index_in_parent(context: RepairContext, call: ast.Call) -> str:
    arguments = getattr(context.source.parent(call), "args", [])
    return str(arguments.index(call)) if isinstance(arguments, list) and call in arguments else ""


def _has_flag(call: ast.Call) -> bool:
    position = 0 if called_name(call) in _ACTIVATIONS_WITH_FLAG_FIRST else 1
    takes_flag = position == 0 or called_name(call).startswith(("LeakyReLU", "Dropout", "ELU"))
    return is_true(keyword(call, "inplace")) or (
        takes_flag and len(call.args) == position + 1 and is_true(call.args[-1])
    )


def _not_in_place(call: ast.Call) -> Edit:
    if keyword(call, "inplace") is not None:
        return SetKeyword(call, "inplace", None)
    return Replace(call, "$0($1)" if len(call.args) > 1 else "$0()", (call.func, *call.args[:-1]))


def _is_functional(context: RepairContext, call: ast.Call) -> bool:
    return context.calls.imported_name(call.func).startswith("torch.nn.functional.")


RULES = {
    OutOfPlace: (constrain_leaf, out_of_place, drop_inplace, clone_saved, clone_view, initialise_leaf),
    DropInplace: (drop_inplace, clone_saved),
}
