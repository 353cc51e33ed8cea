"""A value that depends on the weights is computed once, and must be computed for every backward call."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose.phrases import listed
from gradscope.remedies.old_graphs import Recompute
from gradscope.repair.context import RepairContext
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
from gradscope.source.files import called_name
from gradscope.source.flow import last_word
from gradscope.source.syntax import assigned, contains, text, uses_any

_SAME_FIRST_ITERATION = UnchangedUntil(1, 1)
_DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
_RANDOM_MODULES = ("random.", "numpy.random.")


def drop_cache(context: RepairContext) -> Iterator[Candidate]:
    statement = context.statement
    assert statement is not None
    function = context.source.scope_of(statement)
    if not isinstance(function, ast.FunctionDef):
        return
    summary = f"compute `{context.name or function.name}` each time instead of caching it"
    for decorator in function.decorator_list:
        if called_name(decorator) in ("cached_property", "cache", "lru_cache"):
            edit = Decorate(function, "property" if "property" in called_name(decorator) else None, decorator)
            edits = [edit, *context.without_import(decorator)]
            yield from without_retaining(context, summary, edits, _SAME_FIRST_ITERATION)
    guard = context.source.parent(statement)
    if not isinstance(statement, ast.Assign) or not isinstance(guard, ast.If) or guard.orelse:
        return
    target = text(statement.targets[0])
    if not _tests(guard, target) or _draws_or_creates(context, guard.body):
        return
    after = next(iter(context.source.following(guard)), None)
    if isinstance(after, ast.Return) and after.value and text(after.value) == target and guard.body[-1] is statement:
        kept = [in_sequence(guard, guard.body[:-1]), Replace(after, "return $0", (statement.value,))]
        edits = [*kept, *_unused_attribute(context, last_word(target), [guard, after])]
    else:
        edits = [in_sequence(guard, guard.body)]
    yield from without_retaining(context, summary, edits, _SAME_FIRST_ITERATION)


def move_into_loop(context: RepairContext) -> Iterator[Candidate]:
    old = context.statements_on(context.graph.nodes[at].stack for at in context.survivors)
    for home in _repeated_code(context):
        # The blocks that lead down to the loop, as far as the loop.
        earlier = [
            statement
            for outer in context.source.around(home)[::-1] or [home]
            for statement in context.source.block_of(outer)
            if statement.lineno < outer.lineno
        ]
        moving: list[ast.stmt] = []
        names: list[str] = []
        for other in earlier:
            is_old = context.holds(other, old) and not isinstance(other, (ast.FunctionDef, ast.ClassDef))
            if is_old or (isinstance(other, ast.Assign) and uses_any([other], names)):
                moving.append(other)
                names += [name for name in assigned(other) if name not in _comprehension_variables(other)]
        anchor = next((statement for statement in home.body if uses_any([statement], names)), None)
        if anchor is None or not _can_repeat(context, moving, home):
            continue
        if uses_any(
            [
                statement
                for statement in earlier
                if statement not in moving and not isinstance(statement, ast.FunctionDef)
            ],
            names,
        ):
            continue
        where = f"`{home.name}`" if isinstance(home, ast.FunctionDef) else "the loop"
        summary = f"compute {listed(names)} inside {where}"
        yield from without_retaining(context, summary, moved_before(moving, anchor), SAME_FIRST_LOSS)


def make_property(context: RepairContext) -> Iterator[Candidate]:
    statement = context.statement
    assert statement is not None
    method = context.source.parent(statement)
    if not isinstance(statement, ast.Assign) or not isinstance(method, ast.FunctionDef) or method.name != "__init__":
        return
    target = statement.targets[0]
    local = {argument.arg for argument in ast.walk(method.args) if isinstance(argument, ast.arg)}.union(
        assigned(method)
    )
    if not isinstance(target, ast.Attribute) or text(target.value) != "self" or _draws_or_creates(context, [statement]):
        return
    if not uses_any([statement.value], [name for name in local - {"self"} if "." not in name]):
        added = Replace(method, f"$0\n\n@property\ndef {target.attr}(self):\n    return $1", (method, statement.value))
        summary = f"make `{text(target)}` a property, so that it is computed each time"
        yield from without_retaining(context, summary, [removed(statement), added], SAME_FIRST_LOSS)


def _repeated_code(context: RepairContext) -> Iterator[ast.For | ast.While | ast.FunctionDef]:
    """A closure through which the old value reaches the training loop, and then that loop."""
    for statement in context.statements(context.frames("entered")):
        function = context.source.scope_of(statement)
        if isinstance(function, ast.FunctionDef) and isinstance(context.source.parent(function), ast.FunctionDef):
            yield function
    statements = context.statements(context.frames("needed"))
    if loops := [loop for statement in statements[::-1] for loop in context.source.loops_around(statement)]:
        yield loops[0]


def _can_repeat(context: RepairContext, statements: list[ast.stmt], home: ast.stmt) -> bool:
    """Whether they give the same value in each iteration, but for the weights."""
    if not all(isinstance(statement, ast.Assign) for statement in statements) or _draws_or_creates(context, statements):
        return False
    in_loop, defined = set(assigned(home)), set[str]()
    for other in statements:
        private = _comprehension_variables(other)
        bound = set(assigned(other)) - private
        if bound & in_loop or uses_any([other], (in_loop | bound) - defined - private):
            return False
        defined |= bound
    return True


def _comprehension_variables(root: ast.AST) -> set[str]:
    return {name for node in ast.walk(root) if isinstance(node, ast.comprehension) for name in assigned(node.target)}


def _draws_or_creates(context: RepairContext, statements: list[ast.stmt]) -> bool:
    births = context.statements_on(parameter.born for parameter in context.record.parameters)
    made = context.statements(context.frames("stored", "made"))
    entered = next((at for at, statement in enumerate(made) if statement in statements), len(made))
    code = [*statements, *map(context.source.scope_of, made[entered + 1 :])]  # with the functions that they call
    calls = [node for root in code for node in ast.walk(root) if isinstance(node, ast.Call)]
    if any(context.holds(statement, births) for statement in statements):
        return True
    return any(_is_draw(context, call) for call in calls)


def _is_draw(context: RepairContext, call: ast.Call) -> bool:
    return called_name(call) in _DRAWS or context.calls.imported_name(call.func).startswith(_RANDOM_MODULES)


def _tests(guard: ast.If, cache: str) -> bool:
    """Whether the condition asks about the cache, directly or as in `hasattr(self, "table")`."""
    parts = ast.walk(guard.test)
    words = {called_name(part) or getattr(part, "value", None) for part in parts}
    return last_word(cache) in words


def _unused_attribute(context: RepairContext, attribute: str, dropped: list[ast.stmt]) -> list[Edit]:
    """Removes the line that makes the cache, if nothing else knows of it."""
    mentions = [
        node
        for file in context.source.files()
        for node in ast.walk(context.source.tree(file))
        if isinstance(node, ast.Attribute)
        and node.attr == attribute
        and not any(contains(statement, node) for statement in dropped)
    ]
    making = context.source.parent(mentions[0]) if len(mentions) == 1 else None
    return [removed(making)] if isinstance(making, ast.Assign) and making.targets == mentions else []


RULES = {Recompute: (drop_cache, move_into_loop, make_property)}
