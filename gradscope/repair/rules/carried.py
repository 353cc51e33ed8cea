"""State that one iteration hands to the next with its graph."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from gradscope.diagnose import graphs
from gradscope.diagnose.phrases import listed
from gradscope.record.facts import Crossing
from gradscope.remedies.old_graphs import DetachCarried, DetachStored, EmptyRollout, ResetSum
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import Candidate, Edit, SetKeyword, UnchangedUntil, inserted_after, moved_before, suffixed
from gradscope.source.files import Loop, targets_of
from gradscope.source.flow import last_word
from gradscope.source.syntax import (
    COLLECTORS,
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
    uses_any,
)

_SHORTENERS = ("clear", "pop", "popleft")
_INDICES = re.compile(r"(\[[^]]*\])+$")


def detach_between_iterations(context: RepairContext) -> Iterator[Candidate]:
    if _collecting_call(context) is not None:
        return
    for statement in context.statements(context.frames("needed", "backward"))[::-1]:
        names = _carried_names(context, statement)
        if not names:
            continue
        anchor = context.end_of_update(statement)
        rebinding = [other for other in context.source.following(statement) if set(assigned(other)) & set(names)]
        anchor = max([anchor, *rebinding], key=lambda node: node.lineno)
        summary = f"detach {listed(names)} between iterations"
        if isinstance(anchor, ast.Assign) and isinstance(anchor.value, ast.Name) and assigned(anchor) == names:
            yield from without_retaining(context, summary, [suffixed(anchor.value, ".detach()")])
        forms = [_detached_forms(context, name) for name in names]
        for choice in range(max(map(len, forms))):
            values = [options[min(choice, len(options) - 1)] for options in forms]
            lines = [f"{name} = {value}" for name, value in zip(names, values, strict=True)]
            if len(joined := f"{', '.join(names)} = {', '.join(values)}") <= 72:
                lines = [joined]
            yield from without_retaining(context, summary, [inserted_after(anchor, "\n".join(lines))])


def detach_on_entry(context: RepairContext) -> Iterator[Candidate]:
    """For state inside an object that cannot be rebuilt. The trial shows whether it cuts more than the old graph."""
    entered = context.site("entered")
    if entered is None or not context.name:
        return
    for statement in context.statements(entered.frames)[::-1]:
        places = reads(statement, context.name)
        if places and not hasattr(statement, "body") and not isinstance(statement, ast.AugAssign):
            edits = [suffixed(place, ".detach()") for place in places]
            yield from without_retaining(context, f"detach {brief(places[0])} where it is used", edits)
            return


def empty_container(context: RepairContext) -> Iterator[Candidate]:
    """A list that gathers the terms of one loss, and is never emptied."""
    collecting = _collecting_call(context)
    if collecting is None or context.statement is None or context.finding.code != "stale-graph":
        return
    word = last_word(text(receiver(collecting) or collecting))
    if _is_ever_shortened(context, word):
        return  # old entries are meant to stay
    for statement in context.statements(context.frames("needed"))[::-1]:
        name = next((spelling for spelling in _names_in_scope(context, statement) if last_word(spelling) == word), None)
        loops = context.source.loops_around(statement)
        if name is None and loops:
            name = _shared_spelling(context, statement)
        if name is None or not loops:
            continue
        if uses_any([later for loop in loops for later in context.source.following(loop)], [name]):
            return  # the code after the loop wants every entry
        filled = [
            call
            for root in (loops[0], *context.source.block_of(context.statement))
            for call in calls_in(root, "append")
        ]
        beside = {
            last_word(text(receiver(call) or call))
            for call in filled
            if call.lineno < statement.lineno or not contains(loops[0], call)
        }
        # A list that grows in step with this one would no longer line up with it.
        if all(_is_ever_shortened(context, other) for other in beside - {word}):
            edit = inserted_after(context.end_of_update(statement), f"{name}.clear()")
            yield from without_retaining(context, f"empty `{name}` after each update", [edit], UnchangedUntil(1, 1))
        return


def _shared_spelling(context: RepairContext, statement: ast.stmt) -> str | None:
    """The container's name, if it begins with a global that the statement's function does not shadow."""
    root, scope = context.name.partition(".")[0], context.source.scope_of(statement)
    module = context.source.module_of(statement)
    is_global = any(root in assigned(top) for top in module.body if isinstance(top, ast.Assign))
    return context.name if is_global and (scope is module or root not in assigned(scope)) else None


def reset_sum(context: RepairContext) -> Iterator[Candidate]:
    total = context.statement
    target = next(iter(targets_of(total)), None)
    if total is None or not isinstance(target, ast.Name):
        return
    name, scope = target.id, context.source.scope_of(total)
    backward = next(
        (
            statement
            for statement in context.statements(context.frames("needed"))
            if context.source.scope_of(statement) is scope
        ),
        None,
    )
    starts = [
        node
        for node in ast.walk(scope)
        if isinstance(node, ast.Assign)
        and assigned(node) == [name]
        and node.lineno < total.lineno
        and context.source.scope_of(node) is scope
    ]
    loops = context.source.loops_around(backward) if backward else []
    if backward is None or not loops or len(starts) != 1 or contains(loops[0], starts[0]):
        return
    summary = f"start `{name}` afresh for each backward call"
    if backward not in loops[0].body:
        edit = inserted_after(context.source.block_of(backward)[-1], text(starts[0]))
        yield from without_retaining(context, summary, [edit], UnchangedUntil(1, 1))
    elif holder := next(
        (statement for statement in loops[0].body if contains(statement, total) and statement is not total), None
    ):
        yield from without_retaining(context, summary, moved_before(starts, holder), UnchangedUntil(1, 1))


def without_retaining(
    context: RepairContext, summary: str, edits: Sequence[Edit], unchanged: UnchangedUntil | None = None
) -> Iterator[Candidate]:
    """The patch, and with it the removal of a `retain_graph=True` that served only to hide the fault."""
    unchanged = unchanged or context.until_fault()
    call = context.call("needed", "backward")
    retains = call is not None and is_true(keyword(call, "retain_graph"))
    if call is not None and retains:
        yield Candidate(
            f"{summary}, and drop retain_graph", [*edits, SetKeyword(call, "retain_graph", None)], unchanged
        )
    if not retains or len(context.record.calls) > 1:
        yield Candidate(summary, edits, unchanged)


def _crossings(context: RepairContext) -> list[Crossing]:
    """Those by which the old graph enters the new one, and not, say, a sum for the log."""
    nodes = context.graph.nodes
    pairs = {(nodes[old].stack, nodes[new].stack) for new, old in graphs.border(context.graph, context.survivors)}
    return [crossing for crossing in context.record.crossings if (crossing.made, crossing.entered) in pairs]


def _names_in_scope(context: RepairContext, statement: ast.stmt) -> list[str]:
    """What the function of this statement calls the carriers."""
    scope, found = context.source.scope_of(statement), []
    for crossing in _crossings(context):
        frames = context.evidence.stack(crossing.entered).frames
        for name in crossing.names:
            node = context.source.node_at(frames[name.frame]) if name.frame < len(frames) else None
            if node is not None and context.source.scope_of(node) is scope:
                found.append(_INDICES.sub("", name.text))
    if context.name and reads(scope, context.name):
        found.append(context.name)
    return [name for name in dict.fromkeys(found) if re.fullmatch(r"[\w.]+", name)]


def _carried_names(context: RepairContext, statement: ast.stmt) -> list[str]:
    names, loops = _names_in_scope(context, statement), context.source.loops_around(statement)
    variables = [name for name in names if loops and _is_carried(context, name, loops[0])]
    if not variables:
        rebound = {
            last_word(name)
            for file in context.source.files()
            for name in assigned(context.source.tree(file))
            if "." in name
        }
        attributes = {last_word(name): name for name in names[::-1] if "." in name and last_word(name) in rebound}
        return list(attributes.values())[::-1]
    # One operation may take several parts of the state, of which the record names only one.
    assignments = sorted(
        (inner for inner in ast.walk(loops[0]) if isinstance(inner, ast.Assign)), key=lambda node: node.lineno
    )
    state = [
        name
        for assignment in assignments
        if set(assigned(assignment)) & set(variables)
        for name in assigned(assignment)
        if name in variables or reads(assignment.value, name)
    ]
    return [name for name in dict.fromkeys([*state, *variables]) if _is_carried(context, name, loops[0])]


def _is_carried(context: RepairContext, name: str, loop: Loop) -> bool:
    """Whether a pass of the loop can read what the pass before it assigned."""
    places = [place for statement in loop.body for place in reads(statement, name)]
    stores = [
        node
        for node in ast.walk(loop)
        if isinstance(node, ast.stmt) and any(name in assigned(target) for target in targets_of(node))
    ]
    if not places or not stores:
        return False
    first_read = context.source.around(places[0])[0]
    return not any(store.lineno < first_read.lineno and store in loop.body for store in stores)


def _detached_forms(context: RepairContext, name: str) -> list[str]:
    """By how the record spells its parts. Where it shows none, a tensor comes first and a tuple second."""
    spellings = [spelling.text for crossing in _crossings(context) for spelling in crossing.names]
    indices = [
        re.findall(r"\[([^]]*)\]", spelling.removeprefix(name))
        for spelling in spellings
        if _INDICES.sub("", spelling) == name
    ]
    deepest = max(indices, key=len, default=[])
    parts = f"part.detach() for part in {name}"
    if not deepest:
        return [f"{name}.detach()"] if indices else [f"{name}.detach()", f"tuple({parts})"]
    if not deepest[0].lstrip("-").isdigit():
        return [f"{{key: part.detach() for key, part in {name}.items()}}"]
    if len(deepest) > 1:
        return [f"[tuple(part.detach() for part in layer) for layer in {name}]"]
    if _is_list(context, name):
        return [f"[{parts}]", f"tuple({parts})"]
    return [f"tuple({parts})", f"[{parts}]"]


def _collecting_call(context: RepairContext) -> ast.Call | None:
    calls = calls_in(context.statement, "append", "extend") if isinstance(context.statement, ast.Expr) else []
    return calls[0] if calls and isinstance(context.finding.remedy, (DetachStored, EmptyRollout)) else None


def _is_bounded(making: ast.stmt) -> bool:
    return any(keyword(call, "maxlen") or len(call.args) == 2 for call in calls_in(making, "deque"))


def _is_list(context: RepairContext, name: str) -> bool:
    """Whether the source makes it a list, or changes it as only a list allows."""
    for node in context.calls.nodes:
        if isinstance(node, (ast.Name, ast.Attribute)) and text(node) == name:
            user = context.source.parent(node)
            if isinstance(user, ast.Assign) and isinstance(user.value, (ast.List, ast.ListComp)):
                return True
            if isinstance(user, ast.Subscript) and isinstance(user.ctx, ast.Store):
                return True
            if isinstance(user, ast.Attribute) and user.attr in (*COLLECTORS, *_SHORTENERS):
                return True
    return False


def _is_ever_shortened(context: RepairContext, word: str) -> bool:
    """Whether any code empties, trims or bounds a container of this name."""
    nodes = (node for file in context.source.files() for node in ast.walk(context.source.tree(file)))
    for node in (node for node in nodes if isinstance(node, REFERENCES) and last_word(text(node)) == word):
        if isinstance(node.ctx, ast.Del) or getattr(context.source.parent(node), "attr", "") in _SHORTENERS:
            return True
        if isinstance(node.ctx, ast.Store):
            in_method = "." in text(node) and getattr(context.source.scope_of(node), "name", "__init__") != "__init__"
            if in_method or context.source.loops_around(node) or _is_bounded(context.source.around(node)[0]):
                return True
    return False


RULES = {
    DetachCarried: (detach_between_iterations, detach_on_entry),
    ResetSum: (reset_sum,),
    EmptyRollout: (empty_container,),
}
