"""Gives one of two users of a tensor a copy of its own."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose.flow import last_word
from gradscope.diagnose.source import called_name, is_dotted
from gradscope.record.facts import Overwrite
from gradscope.repair.edits import SAME_FIRST_LOSS, SAME_TRAINING, Candidate, Promise, inserted_before, suffixed
from gradscope.repair.rules.writes import may_rebind
from gradscope.repair.scene import Scene
from gradscope.repair.syntax import (
    REFERENCES,
    assigned,
    brief,
    elements,
    reads,
    receiver,
    text,
    uses_any,
    viewed,
    written_by,
)

_NOT_THE_VALUES = ("shape", "size", "device", "dtype", "clone")


def clone_reads(scene: Scene) -> Iterator[Candidate]:
    """A table whose rows are computed from its earlier rows."""
    statement, table = scene.statement, _written(scene)
    if statement is None or table is None:
        return
    scope = scene.scope_of(statement)
    saving = next((one for one in scene.statements(scene.frames("saved")) if scene.scope_of(one) is scope), None)
    if saving is None:
        return
    rows: list[ast.expr] = []
    for place in reads(scope, text(table)):
        row, holder = _with_subscripts(scene, place), scene.around(place)[0]
        if row is place or not isinstance(getattr(row, "ctx", None), ast.Load) or holder.lineno > statement.lineno:
            continue
        is_named = isinstance(holder, ast.Assign) and row in elements(holder.value)
        if holder is saving or (is_named and uses_any([saving, *scene.following(holder)], assigned(holder))):
            rows.append(row)
    if rows:
        edits = [suffixed(row, ".clone()") for row in rows]
        yield Candidate(f"clone what is read from {brief(table)}", edits, _promise(scene))


def write_to_copy(scene: Scene) -> Iterator[Candidate]:
    statement, target = scene.statement, _written(scene)
    if statement is not None and isinstance(target, ast.Name) and may_rebind(scene, target, statement):
        edit = inserted_before(statement, f"{target.id} = {target.id}.clone()")
        yield Candidate(f"write into a copy of `{target.id}`", [edit], _promise(scene))


def clone_saved(scene: Scene) -> Iterator[Candidate]:
    """Every value stays as it was, so this is right wherever it works."""
    overwrite = _overwrite(scene)
    words = {last_word(name) for name in scene.finding.names[:1]}
    words |= {last_word(name.text) for name in overwrite.tensor.names} if overwrite else set()
    for span in scene.frames("saved")[::-1]:
        node = scene.source.node_at(span)
        if not isinstance(node, ast.expr):
            continue
        if overwrite and overwrite.slot.startswith("result"):
            places = [node]
        else:
            references = (one for one in ast.walk(node) if isinstance(one, REFERENCES) and is_dotted(one))
            places = [
                _with_subscripts(scene, one)
                for one in references
                if last_word(text(one)) in words and _is_operand(scene, one)
            ]
        if places:
            edits = [suffixed(place, ".clone()") for place in places]
            yield Candidate(f"let backward keep a copy of {brief(places[0])}", edits, _promise(scene))
            return


def clone_view(scene: Scene) -> Iterator[Candidate]:
    """One of the views that `chunk` or `unbind` returns may not be written to, and a copy of it may."""
    if scene.finding.code == "illegal-inplace" and scene.site("made"):
        yield from write_to_copy(scene)


def clone_gradient(scene: Scene) -> Iterator[Candidate]:
    node = scene.node
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        node = getattr(scene.statement, "value", None)
    if not isinstance(node, ast.expr):
        return
    while (outer := _view_of(scene, node)) is not None:
        node = outer
    yield Candidate(f"keep a copy of {brief(node)}", [suffixed(node, ".clone()")], SAME_FIRST_LOSS)


def _view_of(scene: Scene, node: ast.expr) -> ast.expr | None:
    parent = scene.source.parent(node)
    if isinstance(parent, ast.Attribute) and parent.attr == "data":
        return parent
    call = scene.source.parent(parent) if parent else None
    return call if isinstance(call, ast.Call) and called_name(call) == "detach" and receiver(call) is node else None


def _promise(scene: Scene) -> Promise:
    """A write that torch let through made wrong gradients, which the patch must change."""
    return SAME_TRAINING if scene.finding.fatal else Promise(scene.finding.iteration or 1, 0)


def _written(scene: Scene) -> ast.expr | None:
    target = written_by(scene.statement) if scene.statement else None
    return viewed(target) if target is not None and is_dotted(viewed(target)) else None


def _overwrite(scene: Scene) -> Overwrite | None:
    overwrites = [failure.overwrite for failure in scene.record.failures]
    overwrites += [hidden.overwrite for hidden in scene.record.hidden_writes]
    frames = scene.frames("written")
    return next(
        (one for one in overwrites if one and one.write and scene.evidence.stack(one.write.stack).frames == frames),
        None,
    )


def _with_subscripts(scene: Scene, node: ast.expr) -> ast.expr:
    while isinstance(parent := scene.source.parent(node), ast.Subscript) and parent.value is node:
        node = parent
    return node


def _is_operand(scene: Scene, node: ast.expr) -> bool:
    parent = scene.source.parent(node)
    return getattr(parent, "func", None) is not node and getattr(parent, "attr", "") not in _NOT_THE_VALUES
