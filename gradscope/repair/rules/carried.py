"""State that one iteration hands to the next with its history."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from gradscope.diagnose import graphs
from gradscope.diagnose.phrases import listed
from gradscope.record.facts import Crossing
from gradscope.remedies.old_graphs import DetachStored
from gradscope.repair.edits import Candidate, Edit, SetKeyword, UnchangedUntil, inserted_after, moved_before, suffixed
from gradscope.repair.scene import Loop, RepairContext
from gradscope.source.files import targets_of
from gradscope.source.flow import last_word
from gradscope.source.syntax import (
    REFERENCES,
    assigned,
    brief,
    calls_in,
    contains,
    is_true,
    keyword,
    reads,
    receiver,
    text,
)

_SHORTENERS = ("clear", "pop", "popleft")
_INDICES = re.compile(r"(\[[^]]*\])+$")


def detach_between_iterations(scene: RepairContext) -> Iterator[Candidate]:
    if _collecting_call(scene) is not None:
        return
    for statement in scene.statements(scene.frames("needed", "backward"))[::-1]:
        names = _carried_names(scene, statement)
        if not names:
            continue
        anchor = scene.end_of_update(statement)
        rebinding = [one for one in scene.following(statement) if set(assigned(one)) & set(names)]
        anchor = max([anchor, *rebinding], key=lambda one: one.lineno)
        summary = f"detach {listed(names)} between iterations"
        if isinstance(anchor, ast.Assign) and isinstance(anchor.value, ast.Name) and assigned(anchor) == names:
            yield from without_retaining(scene, summary, [suffixed(anchor.value, ".detach()")])
        forms = [_detached_forms(scene, name) for name in names]
        for choice in range(max(map(len, forms))):
            values = [options[min(choice, len(options) - 1)] for options in forms]
            lines = [f"{name} = {value}" for name, value in zip(names, values, strict=True)]
            if len(joined := f"{', '.join(names)} = {', '.join(values)}") <= 72:
                lines = [joined]
            yield from without_retaining(scene, summary, [inserted_after(anchor, "\n".join(lines))])


def detach_on_entry(scene: RepairContext) -> Iterator[Candidate]:
    """For state inside an object that cannot be rebuilt. The trial shows whether it cuts more than the old graph."""
    entered = scene.site("entered")
    for statement in scene.statements(entered.frames)[::-1] if entered else ():
        places = reads(statement, scene.name) if scene.name else []
        if places and not hasattr(statement, "body") and not isinstance(statement, ast.AugAssign):
            edits = [suffixed(place, ".detach()") for place in places]
            yield from without_retaining(scene, f"detach {brief(places[0])} where it is used", edits)
            return


def empty_container(scene: RepairContext) -> Iterator[Candidate]:
    """A list that gathers the terms of one loss, and is never emptied."""
    collecting = _collecting_call(scene)
    if collecting is None or scene.statement is None or scene.finding.code != "stale-graph":
        return
    word = last_word(text(receiver(collecting) or collecting))
    if _is_ever_shortened(scene, word):
        return  # old entries are meant to stay
    for statement in scene.statements(scene.frames("needed"))[::-1]:
        name = next((one for one in _names_in_scope(scene, statement) if last_word(one) == word), None)
        loops = scene.loops_around(statement)
        if name is None or not loops:
            continue
        filled = [call for root in (loops[0], *scene.block_of(scene.statement)) for call in calls_in(root, "append")]
        beside = {
            last_word(text(receiver(call) or call))
            for call in filled
            if call.lineno < statement.lineno or not contains(loops[0], call)
        }
        # A list that grows in step with this one would no longer line up with it.
        if all(_is_ever_shortened(scene, other) for other in beside - {word}):
            edit = inserted_after(scene.end_of_update(statement), f"{name}.clear()")
            yield from without_retaining(scene, f"empty `{name}` after each update", [edit], UnchangedUntil(1, 1))
        return


def reset_sum(scene: RepairContext) -> Iterator[Candidate]:
    total = scene.statement
    target = next(iter(targets_of(total)), None)
    if total is None or not isinstance(target, ast.Name):
        return
    name, scope = target.id, scene.scope_of(total)
    backward = next((one for one in scene.statements(scene.frames("needed")) if scene.scope_of(one) is scope), None)
    starts = [
        one
        for one in ast.walk(scope)
        if isinstance(one, ast.Assign)
        and assigned(one) == [name]
        and one.lineno < total.lineno
        and scene.scope_of(one) is scope
    ]
    loops = scene.loops_around(backward) if backward else []
    if backward is None or not loops or len(starts) != 1 or contains(loops[0], starts[0]):
        return
    summary = f"start `{name}` afresh for each backward call"
    if backward not in loops[0].body:
        edit = inserted_after(scene.block_of(backward)[-1], text(starts[0]))
        yield from without_retaining(scene, summary, [edit], UnchangedUntil(1, 1))
    elif holder := next((one for one in loops[0].body if contains(one, total) and one is not total), None):
        yield from without_retaining(scene, summary, moved_before(starts, holder), UnchangedUntil(1, 1))


def without_retaining(
    scene: RepairContext, summary: str, edits: Sequence[Edit], promise: UnchangedUntil | None = None
) -> Iterator[Candidate]:
    """The patch, and with it the removal of a `retain_graph=True` that served only to hide the fault."""
    promise = promise or scene.until_fault()
    call = scene.call("needed", "backward")
    retains = call is not None and is_true(keyword(call, "retain_graph"))
    if call is not None and retains:
        yield Candidate(f"{summary}, and drop retain_graph", [*edits, SetKeyword(call, "retain_graph", None)], promise)
    if not retains or len(scene.record.calls) > 1:
        yield Candidate(summary, edits, promise)


def _crossings(scene: RepairContext) -> list[Crossing]:
    """Those by which the old graph enters the new one, and not, say, a sum for the log."""
    nodes = scene.graph.nodes
    pairs = {(nodes[old].stack, nodes[new].stack) for new, old in graphs.border(scene.graph, scene.survivors)}
    return [one for one in scene.record.crossings if (one.made, one.entered) in pairs]


def _names_in_scope(scene: RepairContext, statement: ast.stmt) -> list[str]:
    """What the function of this statement calls the carriers."""
    scope, found = scene.scope_of(statement), []
    for crossing in _crossings(scene):
        frames = scene.evidence.stack(crossing.entered).frames
        for name in crossing.names:
            node = scene.source.node_at(frames[name.frame]) if name.frame < len(frames) else None
            if node is not None and scene.scope_of(node) is scope:
                found.append(_INDICES.sub("", name.text))
    if scene.name and reads(scope, scene.name):
        found.append(scene.name)
    return [name for name in dict.fromkeys(found) if re.fullmatch(r"[\w.]+", name)]


def _carried_names(scene: RepairContext, statement: ast.stmt) -> list[str]:
    names, loops = _names_in_scope(scene, statement), scene.loops_around(statement)
    variables = [name for name in names if loops and _is_carried(scene, name, loops[0])]
    if not variables:
        rebound = {
            last_word(name)
            for file in scene.source.files()
            for name in assigned(scene.source.tree(file))
            if "." in name
        }
        attributes = {last_word(name): name for name in names[::-1] if "." in name and last_word(name) in rebound}
        return list(attributes.values())[::-1]
    # One operation may take several parts of the state, of which the record names only one.
    assignments = sorted((one for one in ast.walk(loops[0]) if isinstance(one, ast.Assign)), key=lambda one: one.lineno)
    state = [
        name
        for one in assignments
        if set(assigned(one)) & set(variables)
        for name in assigned(one)
        if name in variables or reads(one.value, name)
    ]
    return [name for name in dict.fromkeys([*state, *variables]) if _is_carried(scene, name, loops[0])]


def _is_carried(scene: RepairContext, name: str, loop: Loop) -> bool:
    """Whether a pass of the loop can read what the pass before it assigned."""
    places = [place for one in loop.body for place in reads(one, name)]
    stores = [
        one
        for one in ast.walk(loop)
        if isinstance(one, ast.stmt) and any(name in assigned(target) for target in targets_of(one))
    ]
    if not places or not stores:
        return False
    first_read = scene.around(places[0])[0]
    return not any(one.lineno < first_read.lineno and one in loop.body for one in stores)


def _detached_forms(scene: RepairContext, name: str) -> list[str]:
    """By how the record spells its parts. Where it shows none, a tensor comes first and a tuple second."""
    spellings = [one.text for crossing in _crossings(scene) for one in crossing.names]
    indices = [re.findall(r"\[([^]]*)\]", one.removeprefix(name)) for one in spellings if _INDICES.sub("", one) == name]
    deepest = max(indices, key=len, default=[])
    parts = f"part.detach() for part in {name}"
    if not deepest:
        return [f"{name}.detach()"] if indices else [f"{name}.detach()", f"tuple({parts})"]
    if not deepest[0].lstrip("-").isdigit():
        return [f"{{key: part.detach() for key, part in {name}.items()}}"]
    if len(deepest) > 1:
        return [f"[tuple(part.detach() for part in layer) for layer in {name}]"]
    return [f"tuple({parts})", f"[{parts}]"]


def _collecting_call(scene: RepairContext) -> ast.Call | None:
    calls = calls_in(scene.statement, "append", "extend") if isinstance(scene.statement, ast.Expr) else []
    return calls[0] if calls and isinstance(scene.finding.remedy, DetachStored) else None


def _is_ever_shortened(scene: RepairContext, word: str) -> bool:
    """Whether any code empties, trims or bounds a container of this name."""
    nodes = (node for file in scene.source.files() for node in ast.walk(scene.source.tree(file)))
    for node in (one for one in nodes if isinstance(one, REFERENCES) and last_word(text(one)) == word):
        if isinstance(node.ctx, ast.Del) or getattr(scene.source.parent(node), "attr", "") in _SHORTENERS:
            return True
        if isinstance(node.ctx, ast.Store):
            in_method = "." in text(node) and getattr(scene.scope_of(node), "name", "__init__") != "__init__"
            if in_method or scene.loops_around(node) or "maxlen" in text(scene.around(node)[0]):
                return True
    return False
