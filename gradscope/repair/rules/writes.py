"""Turns a write in place into an operation that makes a new tensor."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.record.places import Stack
from gradscope.repair.aliases import audience_of_rebinding, audience_of_result
from gradscope.repair.edits import SAME_TRAINING, AliasRisk, Candidate, Edit, Replace, SetKeyword, renamed
from gradscope.repair.scene import RepairContext
from gradscope.source.files import called_name, targets_of
from gradscope.source.flow import last_word
from gradscope.source.syntax import NAMESPACES, brief, chain_of, is_in_place_call, is_true, keyword, text

_ACTIVATIONS_WITH_FLAG_FIRST = ("ReLU", "ReLU6", "SiLU", "SELU", "Mish", "Hardswish", "Hardsigmoid")
_NO_NEW_TENSOR_FORM = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "fill_diagonal_", "bernoulli_"}
_MOST_SUSPECTS = 3


def out_of_place(scene: RepairContext) -> Iterator[Candidate]:
    node, statement = scene.node, scene.statement
    assert statement is not None
    summary = f"make a new tensor in {brief(statement)}"
    if isinstance(node, ast.Call) and is_in_place_call(node):
        yield from _without_underscores(scene, summary, node)
    elif isinstance(statement, ast.AugAssign):
        operation = text(ast.BinOp(ast.Name("$0"), statement.op, ast.Name("$1")))
        edit = Replace(statement, f"$0 = {operation}", (statement.target, statement.value))
        yield Candidate(summary, [edit], SAME_TRAINING, audience_of_rebinding(scene, statement.target, statement))


def drop_inplace(scene: RepairContext) -> Iterator[Candidate]:
    call = scene.call("written")
    if call is None:
        return
    for name in ("inplace", "out"):
        if (value := keyword(call, name)) is not None:
            target = value if name == "out" else next(iter(call.args), value)
            summary = f"remove {name}= from {brief(call)}"
            yield _using_result(scene, summary, [SetKeyword(call, name, None)], target, call)
            return
    suspects = _inplace_modules(scene)
    groups = [[one] for one in suspects[:_MOST_SUSPECTS]] + [suspects] * (len(suspects) > 1)
    for group in groups:
        lines = ", ".join(str(one.lineno) for one in group)
        edits, audience = list(map(_not_in_place, group)), _audience_of_modules(scene, group, call)
        yield Candidate(f"remove inplace=True on line {lines}", edits, SAME_TRAINING, audience)


def _without_underscores(scene: RepairContext, summary: str, call: ast.Call) -> Iterator[Candidate]:
    chains = (chain_of(one) for one in scene.source.ancestors(call) if isinstance(one, ast.Call))
    target, calls = [(call, []), *(chain for chain in chains if call in chain[1])][-1]
    if not calls or any(called_name(one) in _NO_NEW_TENSOR_FORM for one in calls):
        return
    if text(target) in NAMESPACES:
        target = next(iter(calls[0].args), target)
    edits: list[Edit] = [renamed(one.func, one.func.attr[:-1]) for one in calls if isinstance(one.func, ast.Attribute)]
    yield _using_result(scene, summary, edits, target, calls[-1])


def _using_result(scene: RepairContext, summary: str, edits: list[Edit], target: ast.expr, call: ast.Call) -> Candidate:
    """For edits after which the call returns a new tensor, and leaves `target` alone."""
    statement = scene.source.parent(call)
    if not isinstance(statement, ast.Expr):
        return Candidate(summary, edits, SAME_TRAINING, audience_of_result(scene, target, call))
    edits = [*edits, Replace(statement, "$0 = $1", (target, call))]
    return Candidate(summary, edits, SAME_TRAINING, audience_of_rebinding(scene, target, statement))


def _audience_of_modules(scene: RepairContext, makers: list[ast.Call], faulty: ast.Call) -> AliasRisk:
    """The flag holds for every call of a module, and not only for the faulty one."""
    stores = (scene.around(one)[0] for one in makers)
    names = {
        last_word(text(one)) for store in stores if getattr(store, "value", None) in makers for one in targets_of(store)
    }
    calls = [one for one in scene.nodes if isinstance(one, ast.Call) and called_name(one) in names]
    if _writes_to_argument(scene):
        calls.append(faulty)
    found = (
        AliasRisk.OTHERS
        if isinstance(scene.source.parent(call), ast.Expr)
        else audience_of_result(scene, call.args[0], call)
        for call in calls
        if call.args
    )
    return max(found, default=AliasRisk.NOBODY)


def _writes_to_argument(scene: RepairContext) -> bool:
    """A later layer of a sequence gets the result of the layer before it."""
    stack = _writing_stack(scene)
    position = stack.module.rpartition(".")[2] if stack else ""
    return not (position.isdigit() and int(position)) and not scene.is_made_under(len(scene.frames("written")) - 1)


def _writing_stack(scene: RepairContext) -> Stack | None:
    frames = scene.frames("written")
    return next((one for one in scene.record.stacks if one.frames == frames and one.library and one.module), None)


def _inplace_modules(scene: RepairContext) -> list[ast.Call]:
    """Where the module that wrote may have been made. Those stored under a name on its path come first."""
    stack = _writing_stack(scene)
    if stack is None:
        return []
    path = [word for word in stack.module.split(".") if not word.isdigit()]
    flagged = [
        node
        for node in scene.nodes
        if isinstance(node, ast.Call) and called_name(node)[:1].isupper() and _has_flag(node)
    ]
    for word in path[::-1]:
        if named := [one for one in flagged if word in map(last_word, map(text, targets_of(scene.around(one)[0])))]:
            return sorted(named, key=lambda one: _index_in_parent(scene, one) != stack.module.rpartition(".")[2])
    return flagged


def _index_in_parent(scene: RepairContext, call: ast.Call) -> str:
    arguments = getattr(scene.source.parent(call), "args", [])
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
