"""Values that are kept with their history, where the numbers alone are wanted."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose import graphs
from gradscope.repair.edits import SAME_FIRST_LOSS, SAME_TRAINING, Candidate, Edit, suffixed, without_grad
from gradscope.repair.rules.carried import without_retaining
from gradscope.repair.rules.recompute import is_meant_as_constant
from gradscope.repair.scene import RepairContext
from gradscope.source.files import called_name, targets_of
from gradscope.source.flow import drops_history, follow, last_word
from gradscope.source.syntax import REFERENCES, brief, elements, is_in_place_call, reads, receiver, text, written_by

_COLLECTORS = ("append", "appendleft", "extend", "insert", "add", "put", "setdefault")


def detach_stored(scene: RepairContext) -> Iterator[Candidate]:
    if scene.statement is None or scene.finding.code == "illegal-inplace":
        return
    statements = [scene.statement, *_stores_alike(scene, scene.statement)]
    for summary, edits in _ways_to_store(scene, statements):
        if scene.finding.code == "stale-graph":
            yield from without_retaining(scene, summary, edits)
        else:
            yield Candidate(summary, edits, SAME_TRAINING)


def make_constant(scene: RepairContext) -> Iterator[Candidate]:
    """A target or a rollout that was computed before the loop."""
    if scene.statement is None or not is_meant_as_constant(scene):
        return
    statement, name = scene.statement, scene.name or "the value"
    callees = [scene.scope_of(one) for one in scene.statements(scene.frames("stored", "made"))]
    # What a function of the user's returns need not be a tensor.
    is_opaque = any(getattr(one, "name", None) == called_name(getattr(statement, "value", None)) for one in callees)
    if isinstance(statement, ast.Assign) and scene.is_exclusive(statement) and not is_opaque:
        values = list(elements(statement.value))
        if not isinstance(statement.targets[0], ast.Tuple) or len(values) > 1:
            edits = [suffixed(value, ".detach()") for value in values if not isinstance(value, ast.Constant)]
            yield from without_retaining(scene, f"detach `{name}`", edits, SAME_FIRST_LOSS)
    # A helper that the loop calls as well must keep building graphs, so this goes around the call.
    outermost = next((one for one in scene.statements(scene.frames("stored", "made")) if scene.is_exclusive(one)), None)
    if outermost is not None and not hasattr(outermost, "body"):
        summary = f"run {brief(outermost)} under torch.no_grad()"
        yield from without_retaining(scene, summary, without_grad([outermost]), SAME_FIRST_LOSS)


def _ways_to_store(scene: RepairContext, statements: list[ast.stmt]) -> Iterator[tuple[str, list[Edit]]]:
    first = statements[0]
    call = first.value if isinstance(first, ast.Expr) else None
    if is_in_place_call(call):
        yield f"run {brief(first)} under torch.no_grad()", without_grad(statements)
        return
    if scene.finding.code == "stale-graph" and _is_used_at_once(scene, first):
        return
    values = [value for statement in statements for value in _stored_values(scene, statement)]
    if not values:
        return
    operands = [operand for value in values for operand in _incoming(scene, value)]
    if _wants_number(scene, first):
        yield f"keep only the number of {brief(operands[0])}", [suffixed(one, ".item()") for one in operands]
    for nodes in (operands, values):
        yield f"store {brief(nodes[0])} without its history", [suffixed(one, ".detach()") for one in nodes]


def _stores_alike(scene: RepairContext, statement: ast.stmt) -> Iterator[ast.stmt]:
    """The next statements, as long as they store in the same way into other holders that the finding names."""
    words = {last_word(name) for name in scene.aliases if "." in name} - {"grad"}
    for other in scene.following(statement):
        target = written_by(other) or next(iter(targets_of(other)), None)
        if type(other) is not type(statement) or target is None or last_word(text(target)) not in words:
            return
        yield other


def _stored_values(scene: RepairContext, statement: ast.stmt) -> list[ast.expr]:
    value = getattr(statement, "value", None)
    if isinstance(statement, ast.Expr):
        value = (
            value.args[-1] if isinstance(value, ast.Call) and called_name(value) in _COLLECTORS and value.args else None
        )
    if value is None:
        return []
    items = [item for item in elements(value) if not isinstance(item, (ast.Constant, ast.Starred))]
    if len(items) == 1 and any(isinstance(target, ast.Tuple) for target in targets_of(statement)):
        return []  # a call that returns several values
    return [item for item in items if _carries(scene, item)] or (items if len(items) == 1 else [])


def _carries(scene: RepairContext, node: ast.expr) -> bool:
    carriers = follow(scene.source, scene.frames("made", "stored"), drops_history).carriers
    named = {name.text for crossing in scene.record.crossings for name in crossing.names} | set(scene.aliases)
    return node in carriers or text(node) in named


def _incoming(scene: RepairContext, value: ast.expr) -> list[ast.expr]:
    """In `decay * average + (1 - decay) * sample`, the sample."""
    statement = scene.around(value)[0]
    own = {text(target) for target in targets_of(statement)}
    operands = [one for one in _operands(value) if text(one) not in own and not isinstance(one, ast.Constant)]
    plain = [one for one in operands if not text(one).startswith("self.") and called_name(one) not in ("len", "size")]
    known: list[ast.expr] = [one for one in plain if isinstance(one, REFERENCES) and _carries(scene, one)]
    return plain if len(plain) == 1 else known or [value]


def _operands(node: ast.expr) -> list[ast.expr]:
    return [*_operands(node.left), *_operands(node.right)] if isinstance(node, ast.BinOp) else [node]


def _wants_number(scene: RepairContext, statement: ast.stmt) -> bool:
    """A number changes the type, so the trial must be able to reach all the code that reads it."""
    if scene.finding.code == "needs-detach":
        refused = next(failure for failure in scene.record.failures if failure.fatal)
        scalars = all(not operand.shape for operand in refused.operands)
        return scalars and refused.op in ("numpy", "__array__") and isinstance(statement, ast.Expr)
    roots = [scene.graph.nodes[root] for root in scene.graph.roots]
    if scene.finding.code != "graph-growth" or not scene.is_whole or not roots or not all(map(graphs.is_scalar, roots)):
        return False
    if isinstance(statement, ast.AugAssign):
        name = text(statement.target)
        users = (scene.source.parent(place) for place in reads(scene.module_of(statement), name))
        return not any(isinstance(user, ast.Attribute) for user in users)
    return isinstance(statement, ast.Expr) and receiver(statement.value) is not None


def _is_used_at_once(scene: RepairContext, statement: ast.stmt) -> bool:
    """Whether this iteration's own loss is computed from what is stored, which must then keep its history for now."""
    names = [text(target) for target in targets_of(statement)]
    later = [one for one in scene.following(statement) if scene.holds(one, scene.live_statements)]
    return any(reads(one, name) for one in later for name in names)
