"""Turns a write in place into an operation that makes a new tensor."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose.flow import last_word
from gradscope.diagnose.source import called_name, is_dotted, targets_of
from gradscope.repair.edits import SAME_TRAINING, Candidate, Edit, Replace, SetKeyword, renamed
from gradscope.repair.scene import Scene
from gradscope.repair.syntax import assigned, brief, chain_of, is_in_place_call, is_true, keyword, reads, text, viewed

_ACTIVATIONS_WITH_FLAG_FIRST = ("ReLU", "ReLU6", "SiLU", "SELU", "Mish", "Hardswish", "Hardsigmoid")
_NO_NEW_TENSOR_FORM = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "fill_diagonal_", "bernoulli_"}
_MOST_SUSPECTS = 3


def out_of_place(scene: Scene) -> Iterator[Candidate]:
    node, statement = scene.node, scene.statement
    assert statement is not None
    summary = f"make a new tensor in {brief(statement)}"
    if isinstance(node, ast.Call) and is_in_place_call(node):
        if edits := _without_underscores(scene, node, statement):
            yield Candidate(summary, edits, SAME_TRAINING)
    elif isinstance(statement, ast.AugAssign) and may_rebind(scene, statement.target, statement):
        operation = text(ast.BinOp(ast.Name("$0"), statement.op, ast.Name("$1")))
        edit = Replace(statement, f"$0 = {operation}", (statement.target, statement.value))
        yield Candidate(summary, [edit], SAME_TRAINING)


def drop_inplace(scene: Scene) -> Iterator[Candidate]:
    call, statement = scene.call("written"), scene.statement
    if call is None or statement is None:
        return
    for name in ("inplace", "out"):
        if (value := keyword(call, name)) is not None:
            edits: list[Edit] = [SetKeyword(call, name, None)]
            target = value if name == "out" else next(iter(call.args), value)
            if isinstance(statement, ast.Expr) and statement.value is call:
                if not may_rebind(scene, target, statement):
                    return
                edits.append(Replace(statement, "$0 = $1", (target, call)))
            yield Candidate(f"remove {name}= from {brief(call)}", edits, SAME_TRAINING)
            return
    suspects = _inplace_modules(scene)
    groups = [[one] for one in suspects[:_MOST_SUSPECTS]] + [suspects] * (len(suspects) > 1)
    for group in groups:
        lines = ", ".join(str(one.lineno) for one in group)
        yield Candidate(f"remove inplace=True on line {lines}", list(map(_not_in_place, group)), SAME_TRAINING)


def may_rebind(scene: Scene, target: ast.expr, statement: ast.stmt) -> bool:
    """Whether all who should see the write would see a new tensor under this name."""
    if not is_dotted(target):
        return False
    if isinstance(target, ast.Attribute):
        return target.attr != "data"
    if not _is_read_after(scene, text(target), statement):
        return False  # the write is for the sake of another name
    name = text(target)
    if any(isinstance(loop, ast.For) and name in assigned(loop.target) for loop in scene.loops_around(statement)):
        return False  # it is an item of a container
    assignments = (one for one in ast.walk(scene.scope_of(statement)) if isinstance(one, ast.Assign))
    bases = [viewed(one.value) for one in assignments if one.lineno < statement.lineno and name in assigned(one)]
    return not any(is_dotted(base) and text(base) != name and _outlives(scene, base, statement) for base in bases)


def _outlives(scene: Scene, tensor: ast.expr, statement: ast.stmt) -> bool:
    return isinstance(tensor, ast.Attribute) or _is_read_after(scene, text(tensor), statement, loops=False)


def _is_read_after(scene: Scene, name: str, statement: ast.stmt, loops: bool = True) -> bool:
    places = reads(scene.scope_of(statement), name)
    repeated = [place for loop in scene.loops_around(statement) if loops for place in reads(loop, name)]
    return any(place.lineno > (statement.end_lineno or 0) for place in places) or any(
        place.lineno < statement.lineno for place in repeated
    )


def _without_underscores(scene: Scene, call: ast.Call, statement: ast.stmt) -> list[Edit]:
    chains = (chain_of(one) for one in scene.source.ancestors(call) if isinstance(one, ast.Call))
    target, calls = [(call, []), *(chain for chain in chains if call in chain[1])][-1]
    call = calls[-1] if calls else call
    if text(target) in ("torch", "F"):
        target = next(iter(call.args), target)
    if not calls or any(called_name(one) in _NO_NEW_TENSOR_FORM for one in calls):
        return []
    edits: list[Edit] = [renamed(one.func, one.func.attr[:-1]) for one in calls if isinstance(one.func, ast.Attribute)]
    if isinstance(statement, ast.Expr) and statement.value is call:
        return [*edits, Replace(statement, "$0 = $1", (target, call))] if may_rebind(scene, target, statement) else []
    base = viewed(target)
    return [] if _outlives(scene, base, statement) and text(base) not in assigned(statement) else edits


def _inplace_modules(scene: Scene) -> list[ast.Call]:
    """Where the module that wrote may have been made. Those stored under a name on its path come first."""
    frames = scene.frames("written")
    stack = next((one for one in scene.record.stacks if one.frames == frames and one.library and one.module), None)
    if stack is None:
        return []
    path = [word for word in stack.module.split(".") if not word.isdigit()]
    flagged = [
        node
        for file in scene.source.files()
        for node in ast.walk(scene.source.tree(file))
        if isinstance(node, ast.Call) and called_name(node)[:1].isupper() and _has_flag(node)
    ]
    for word in path[::-1]:
        if named := [one for one in flagged if word in map(last_word, map(text, targets_of(scene.around(one)[0])))]:
            return sorted(named, key=lambda one: _index_in_parent(scene, one) != stack.module.rpartition(".")[2])
    return flagged


def _index_in_parent(scene: Scene, call: ast.Call) -> str:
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
