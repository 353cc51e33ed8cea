"""A value that depends on the weights is computed once, and must be computed for every backward call."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose import graphs
from gradscope.diagnose.phrases import listed
from gradscope.repair.edits import (
    SAME_FIRST_LOSS,
    Candidate,
    Decorate,
    Edit,
    Replace,
    UnchangedUntil,
    in_sequence,
    moved_before,
    removed,
)
from gradscope.repair.rules.carried import without_retaining
from gradscope.repair.scene import RepairContext
from gradscope.source.files import called_name
from gradscope.source.flow import last_word
from gradscope.source.syntax import assigned, binds_globally, contains, reads, text, uses_any

_SAME_FIRST_ITERATION = UnchangedUntil(1, 1)
_SUMS = {"Add", "Sub", "Sum", "Mean", "Neg"}
_SCALINGS = {"Mul", "Div"}
_COMPARISONS = ("Sub", "Loss", "KlDiv", "CrossEntropy", "Dist")


def drop_cache(scene: RepairContext) -> Iterator[Candidate]:
    statement = scene.statement
    assert statement is not None
    function = scene.scope_of(statement)
    if not isinstance(function, ast.FunctionDef):
        return
    summary = f"compute `{scene.name or function.name}` each time instead of caching it"
    for decorator in function.decorator_list:
        if called_name(decorator) in ("cached_property", "cache", "lru_cache"):
            edit = Decorate(function, "property" if "property" in called_name(decorator) else None, decorator)
            edits = [edit, *_unused_import(scene, decorator)]
            yield from without_retaining(scene, summary, edits, _SAME_FIRST_ITERATION)
    guard = scene.source.parent(statement)
    if not isinstance(statement, ast.Assign) or not isinstance(guard, ast.If) or guard.orelse:
        return
    target = text(statement.targets[0])
    if last_word(target) not in text(guard.test) or _draws_or_creates(scene, guard.body):
        return
    after = next(iter(scene.following(guard)), None)
    if isinstance(after, ast.Return) and after.value and text(after.value) == target and guard.body[-1] is statement:
        kept = [in_sequence(guard, guard.body[:-1]), Replace(after, "return $0", (statement.value,))]
        edits = [*kept, *_unused_attribute(scene, last_word(target), [guard, after])]
    else:
        edits = [in_sequence(guard, guard.body)]
    yield from without_retaining(scene, summary, edits, _SAME_FIRST_ITERATION)


def move_into_loop(scene: RepairContext) -> Iterator[Candidate]:
    old = scene.statements_on(scene.graph.nodes[at].stack for at in scene.survivors)
    for home in _repeated_code(scene):
        # The blocks that lead down to the loop, as far as the loop.
        earlier = [
            one
            for outer in scene.around(home)[::-1] or [home]
            for one in scene.block_of(outer)
            if one.lineno < outer.lineno
        ]
        moving: list[ast.stmt] = []
        names: list[str] = []
        for one in earlier:
            is_old = scene.holds(one, old) and not isinstance(one, (ast.FunctionDef, ast.ClassDef))
            if is_old or (isinstance(one, ast.Assign) and uses_any([one], names)):
                moving.append(one)
                names += [name for name in assigned(one) if name not in _comprehension_variables(one)]
        anchor = next((one for one in home.body if uses_any([one], names)), None)
        if anchor is None or not _can_repeat(scene, moving, home):
            continue
        if uses_any([one for one in earlier if one not in moving and not isinstance(one, ast.FunctionDef)], names):
            continue
        where = f"`{home.name}`" if isinstance(home, ast.FunctionDef) else "the loop"
        summary = f"compute {listed(names)} inside {where}"
        yield from without_retaining(scene, summary, moved_before(moving, anchor), SAME_FIRST_LOSS)


def move_constant_term(scene: RepairContext) -> Iterator[Candidate]:
    """Detached, a term that is only added to the loss would have no effect at all."""
    if _is_only_added(scene):
        yield from move_into_loop(scene)


def make_property(scene: RepairContext) -> Iterator[Candidate]:
    statement = scene.statement
    assert statement is not None
    method = scene.source.parent(statement)
    if not isinstance(statement, ast.Assign) or not isinstance(method, ast.FunctionDef) or method.name != "__init__":
        return
    target = statement.targets[0]
    local = {one.arg for one in ast.walk(method.args) if isinstance(one, ast.arg)}.union(assigned(method))
    if not isinstance(target, ast.Attribute) or text(target.value) != "self" or _draws_or_creates(scene, [statement]):
        return
    if not uses_any([statement.value], [name for name in local - {"self"} if "." not in name]):
        added = Replace(method, f"$0\n\n@property\ndef {target.attr}(self):\n    return $1", (method, statement.value))
        summary = f"make `{text(target)}` a property, so that it is computed each time"
        yield from without_retaining(scene, summary, [removed(statement), added], SAME_FIRST_LOSS)


def is_meant_as_constant(scene: RepairContext) -> bool:
    """With weights behind it that are trained, a value made before the loop may also be meant to follow them."""
    graph, old = scene.graph, scene.survivors
    if not any(map(scene.evidence.is_trained, graphs.parameters_in(graph, graphs.upstream(graph, old)))):
        return True
    if _is_only_added(scene):
        return False
    around_backward = [loop for _, loop in scene.source.loops(scene.frames("needed"))]
    if any(loop in around_backward for _, loop in scene.source.loops(scene.frames("stored", "made"))):
        return True  # it is made afresh for each round of updates, as a rollout is
    pairs = [
        (graphs.operation(graph.nodes[new].op), graphs.operation(graph.nodes[at].op))
        for new, at in graphs.border(graph, old)
    ]
    return all(producer == "Clone" or any(word in user for word in _COMPARISONS) for user, producer in pairs)


def _is_only_added(scene: RepairContext) -> bool:
    graph, old = scene.graph, scene.survivors
    onward = [graph.nodes[at] for at in graphs.downstream(graph, old) - old]
    return all(
        graphs.operation(node.op) in _SUMS or (graphs.operation(node.op) in _SCALINGS and len(node.inputs) == 1)
        for node in onward
    )


def _repeated_code(scene: RepairContext) -> Iterator[ast.For | ast.While | ast.FunctionDef]:
    """A closure through which the old value reaches the training loop, and then that loop."""
    for statement in scene.statements(scene.frames("entered")):
        function = scene.scope_of(statement)
        if isinstance(function, ast.FunctionDef) and isinstance(scene.source.parent(function), ast.FunctionDef):
            yield function
    statements = scene.statements(scene.frames("needed"))
    if loops := [loop for statement in statements[::-1] for loop in scene.loops_around(statement)]:
        yield loops[0]


def _can_repeat(scene: RepairContext, statements: list[ast.stmt], home: ast.stmt) -> bool:
    """Whether they give the same value in each iteration, but for the weights."""
    if not all(isinstance(one, ast.Assign) for one in statements) or _draws_or_creates(scene, statements):
        return False
    in_loop, defined = set(assigned(home)), set[str]()
    for one in statements:
        private = _comprehension_variables(one)
        bound = set(assigned(one)) - private
        if bound & in_loop or uses_any([one], (in_loop | bound) - defined - private):
            return False
        defined |= bound
    return True


def _comprehension_variables(root: ast.AST) -> set[str]:
    return {name for one in ast.walk(root) if isinstance(one, ast.comprehension) for name in assigned(one.target)}


def _draws_or_creates(scene: RepairContext, statements: list[ast.stmt]) -> bool:
    births = scene.statements_on(parameter.born for parameter in scene.record.parameters)
    made = scene.statements(scene.frames("stored", "made"))
    entered = next((at for at, one in enumerate(made) if one in statements), len(made))
    code = [*statements, *map(scene.scope_of, made[entered + 1 :])]  # with the functions that they call
    names = [called_name(node) for one in code for node in ast.walk(one) if isinstance(node, ast.Call)]
    return any(scene.holds(one, births) for one in statements) or any(name.startswith("rand") for name in names)


def _unused_attribute(scene: RepairContext, attribute: str, dropped: list[ast.stmt]) -> list[Edit]:
    """Removes the line that makes the cache, if nothing else knows of it."""
    mentions = [
        node
        for file in scene.source.files()
        for node in ast.walk(scene.source.tree(file))
        if isinstance(node, ast.Attribute)
        and node.attr == attribute
        and not any(contains(one, node) for one in dropped)
    ]
    making = scene.source.parent(mentions[0]) if len(mentions) == 1 else None
    return [removed(making)] if isinstance(making, ast.Assign) and making.targets == mentions else []


def _unused_import(scene: RepairContext, decorator: ast.expr) -> list[Edit]:
    module = scene.module_of(decorator)
    name = text(decorator).partition("(")[0].partition(".")[0]
    imports = [one for one in module.body if binds_globally(ast.Module([one], []), name)]
    alone = [one for one in imports if isinstance(one, (ast.Import, ast.ImportFrom)) and len(one.names) == 1]
    return [removed(one) for one in alone] if len(reads(module, name)) == 1 else []
