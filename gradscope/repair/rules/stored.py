"""Values that are kept with their graph, where the numbers alone are wanted."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose import graphs
from gradscope.remedies.old_graphs import CollectWithoutGrad, DetachStored, MakeConstant
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import SAME_FIRST_LOSS, SAME_TRAINING, Candidate, Edit, suffixed, without_grad
from gradscope.repair.rules.carried import detach_between_iterations, empty_container, without_retaining
from gradscope.source.files import called_name, targets_of
from gradscope.source.flow import drops_history, follow, last_word
from gradscope.source.syntax import (
    COLLECTORS,
    REFERENCES,
    asks_for_form,
    assigned,
    brief,
    elements,
    is_in_place_call,
    reads,
    text,
    written_by,
)


def detach_stored(context: RepairContext) -> Iterator[Candidate]:
    if context.statement is None or context.finding.code == "illegal-inplace":
        return
    statements = [context.statement, *_stores_alike(context, context.statement)]
    for summary, edits in _ways_to_store(context, statements):
        if context.finding.code == "stale-graph":
            yield from without_retaining(context, summary, edits)
        else:
            yield Candidate(summary, edits, SAME_TRAINING)


def detach_where_passed(context: RepairContext) -> Iterator[Candidate]:
    """For a value that a call keeps among others that need not be tensors, as a logger does."""
    if context.finding.code != "graph-growth":
        return
    for statement in context.statements(context.frames("stored", "made")):
        if isinstance(statement, ast.Assign):
            yield from _detach_arguments(context, statement)


def _detach_arguments(context: RepairContext, statement: ast.Assign) -> Iterator[Candidate]:
    names = assigned(statement)
    for later in context.source.following(statement):
        for node in ast.walk(later):
            if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
                continue
            arguments = (*call.args, *(passed.value for passed in call.keywords))
            places = [part for argument in arguments for part in elements(argument) if text(part) in names]
            if places and context.is_exclusive(node):
                summary = f"pass {brief(places[0])} to {brief(call.func)} without its graph"
                yield Candidate(summary, [suffixed(place, ".detach()") for place in places], SAME_TRAINING)


def collect_without_grad(context: RepairContext) -> Iterator[Candidate]:
    """Puts each statement that runs the model for a rollout under `torch.no_grad()`."""
    remedy = context.finding.remedy
    assert isinstance(remedy, CollectWithoutGrad) and context.statement is not None
    statements = [context.statement, *context.statements(remedy.others)]
    if all(context.is_exclusive(statement) and not hasattr(statement, "body") for statement in statements):
        runs = [[statements[0]]]
        for statement in statements[1:]:
            if context.source.following(runs[-1][-1])[:1] == [statement]:
                runs[-1].append(statement)
            else:
                runs.append([statement])
        edits = [edit for run in runs for edit in without_grad(run)]
        summary = f"run {brief(statements[0])} under torch.no_grad()"
        yield from without_retaining(context, summary, edits, SAME_FIRST_LOSS)


def make_constant(context: RepairContext) -> Iterator[Candidate]:
    """A target or a rollout that was computed before the loop."""
    if context.statement is None:
        return
    statement, name = context.statement, context.name or "the value"
    callees = [context.source.scope_of(statement) for statement in context.statements(context.frames("stored", "made"))]
    # What a function of the user's returns need not be a tensor.
    is_opaque = any(
        getattr(callee, "name", None) == called_name(getattr(statement, "value", None)) for callee in callees
    )
    if isinstance(statement, ast.Assign) and context.is_exclusive(statement) and not is_opaque:
        values = list(elements(statement.value))
        if not isinstance(statement.targets[0], ast.Tuple) or len(values) > 1:
            edits = [suffixed(value, ".detach()") for value in values if not isinstance(value, ast.Constant)]
            yield from without_retaining(context, f"detach `{name}`", edits, SAME_FIRST_LOSS)
    # A helper that the loop calls as well must keep building graphs, so this goes around the call.
    outermost = next(
        (
            statement
            for statement in context.statements(context.frames("stored", "made"))
            if context.is_exclusive(statement)
        ),
        None,
    )
    if outermost is not None and not hasattr(outermost, "body"):
        summary = f"run {brief(outermost)} under torch.no_grad()"
        yield from without_retaining(context, summary, without_grad([outermost]), SAME_FIRST_LOSS)


def _ways_to_store(context: RepairContext, statements: list[ast.stmt]) -> Iterator[tuple[str, list[Edit]]]:
    first = statements[0]
    call = first.value if isinstance(first, ast.Expr) else None
    if is_in_place_call(call):
        yield f"run {brief(first)} under torch.no_grad()", without_grad(statements)
        return
    if context.finding.code == "stale-graph" and _is_used_at_once(context, first):
        return
    values = [value for statement in statements for value in _stored_values(context, statement)]
    if not values:
        return
    operands = [operand for value in values for operand in _incoming(context, value)]
    if _wants_number(context, first):
        yield f"keep only the number of {brief(operands[0])}", [suffixed(operand, ".item()") for operand in operands]
    for nodes in (operands, values):
        yield f"store {brief(nodes[0])} without its graph", [suffixed(node, ".detach()") for node in nodes]


def _stores_alike(context: RepairContext, statement: ast.stmt) -> Iterator[ast.stmt]:
    """The next statements, as long as they store in the same way into other holders that the finding names."""
    words = {last_word(name) for name in context.aliases if "." in name} - {"grad"}
    for other in context.source.following(statement):
        target = written_by(other) or next(iter(targets_of(other)), None)
        if type(other) is not type(statement) or target is None or last_word(text(target)) not in words:
            return
        yield other


def _stored_values(context: RepairContext, statement: ast.stmt) -> list[ast.expr]:
    value = getattr(statement, "value", None)
    if isinstance(statement, ast.Expr):
        value = (
            value.args[-1] if isinstance(value, ast.Call) and called_name(value) in COLLECTORS and value.args else None
        )
    if value is None:
        return []
    items = [item for item in elements(value) if not isinstance(item, (ast.Constant, ast.Starred))]
    if len(items) == 1 and any(isinstance(target, ast.Tuple) for target in targets_of(statement)):
        return []  # a call that returns several values
    return [item for item in items if _carries(context, item)] or (items if len(items) == 1 else [])


def _carries(context: RepairContext, node: ast.expr) -> bool:
    carriers = follow(context.source, context.frames("made", "stored"), drops_history).carriers
    named = {name.text for crossing in context.record.crossings for name in crossing.names} | set(context.aliases)
    return node in carriers or text(node) in named


def _incoming(context: RepairContext, value: ast.expr) -> list[ast.expr]:
    """In `decay * average + (1 - decay) * sample`, the sample."""
    statement = context.source.around(value)[0]
    own = {text(target) for target in targets_of(statement)}
    operands = [
        operand for operand in _operands(value) if text(operand) not in own and not isinstance(operand, ast.Constant)
    ]
    plain = [operand for operand in operands if not text(operand).startswith("self.") and not asks_for_form(operand)]
    known: list[ast.expr] = [
        operand for operand in plain if isinstance(operand, REFERENCES) and _carries(context, operand)
    ]
    return plain if len(plain) == 1 else known or [value]


def _operands(node: ast.expr) -> list[ast.expr]:
    return [*_operands(node.left), *_operands(node.right)] if isinstance(node, ast.BinOp) else [node]


def _wants_number(context: RepairContext, statement: ast.stmt) -> bool:
    """A number is another type, so the source must show that every reader takes one."""
    if not isinstance(statement, (ast.Expr, ast.AugAssign)) or not context.readers.accept_numbers(statement):
        return False
    if context.finding.code == "needs-detach":
        refused = next(failure for failure in context.record.failures if failure.fatal)
        return all(not operand.shape for operand in refused.operands)
    roots = [context.graph.nodes[root] for root in context.graph.roots]
    return context.finding.code == "graph-growth" and bool(roots) and all(map(graphs.is_scalar, roots))


def _is_used_at_once(context: RepairContext, statement: ast.stmt) -> bool:
    """Whether this iteration's own loss is computed from what is stored, which must then keep its graph for now."""
    names = [text(target) for target in targets_of(statement)]
    later = [other for other in context.source.following(statement) if context.holds(other, context.live_statements)]
    return any(reads(other, name) for other in later for name in names)


RULES = {
    DetachStored: (detach_stored, detach_where_passed, detach_between_iterations, empty_container),
    MakeConstant: (make_constant,),
    CollectWithoutGrad: (collect_without_grad, make_constant),
}
