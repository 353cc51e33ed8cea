"""A loss that was made into a new leaf, so that backward runs and reaches no weight."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.repair.context import RepairContext
from gradscope.repair.edits import SAME_FIRST_LOSS, Candidate, Edit, Replace, removed
from gradscope.source.files import called_name
from gradscope.source.syntax import assigned, brief, calls_in, contains, is_true, keyword, receiver, text

_CONSTRUCTORS = ("tensor", "as_tensor", "Tensor", "FloatTensor", "Variable", "float")
_CUTS = ("item", "detach", "numpy")
_COMPANIONS = ("requires_grad_", "clone", "cpu")  # which have no purpose without the cut


def unwrap_loss(context: RepairContext) -> Iterator[Candidate]:
    """Only the loss itself, or a copied term: a new leaf within a model is how a gradient is taken in stages."""
    cut = context.source.node_at(next(iter(context.frames("cut")[-1:]), None))
    calls = (call for statement in context.backward_statements for call in calls_in(statement, "backward"))
    losses = [loss for call in sorted(calls, key=lambda node: node.lineno) for loss in (receiver(call), *call.args[:1])]
    values = [value for loss in losses if loss is not None for value in context.origins(loss)]
    copies = (
        outer for outer in context.source.ancestors(cut) if isinstance(outer, ast.Call) and _is_constructor(outer)
    )
    values += [
        _outermost(context, call) for call in copies if text(call.func) != "float" and not _is_meant_as_constant(call)
    ]
    for value in dict.fromkeys(values):
        if _core(value) is value or not _is_cut(value) or is_gradient_read(context, value):
            continue
        edits = _unwrapped(context, value)
        if isinstance(cut, ast.Call) and called_name(cut) in ("item", "float") and not contains(value, cut):
            edits += _unwrapped(context, cut)  # the number was taken in an earlier statement
        yield Candidate(f"keep the graph that {brief(value)} drops", edits, SAME_FIRST_LOSS)


def _unwrapped(context: RepairContext, value: ast.expr) -> list[Edit]:
    core, statement = _core(value), context.source.parent(value)
    edits: list[Edit] = [Replace(term, "$0", (_core(term),)) for term in _terms(core) if _is_cut(term)]
    if not isinstance(statement, ast.Assign):
        return [*edits, Replace(value, "$0", (core,))]
    names = assigned(statement)
    edits += [removed(other) for other in context.source.following(statement) if _sets_flag(other, names)]
    return [*edits, removed(statement) if names == [text(core)] else Replace(value, "$0", (core,))]


def _inner(node: ast.expr) -> ast.expr | None:
    """What one layer of wrapping holds."""
    if isinstance(node, ast.Attribute):
        return node.value if node.attr == "data" else None
    if not isinstance(node, ast.Call):
        return None
    if not _is_constructor(node):
        return receiver(node) if called_name(node) in (*_CUTS, *_COMPANIONS) else None
    held = node.args[0]
    if isinstance(held, ast.List) and len(held.elts) == 1 and not isinstance(held.elts[0], (ast.List, ast.Starred)):
        held = held.elts[0]
    return None if isinstance(held, (ast.List, ast.Tuple, ast.ListComp, ast.Constant, ast.Starred)) else held


def _layers(node: ast.expr) -> list[ast.expr]:
    inner = _inner(node)
    return [node] if inner is None else [node, *_layers(inner)]


def _core(node: ast.expr) -> ast.expr:
    return _layers(node)[-1]


def _is_cut(node: ast.expr) -> bool:
    return any(called_name(layer) not in _COMPANIONS for layer in _layers(node)[:-1])


def _outermost(context: RepairContext, node: ast.expr) -> ast.expr:
    outer = [
        outer for outer in context.source.ancestors(node) if isinstance(outer, ast.expr) and node in _layers(outer)
    ]
    return outer[-1]


def _terms(node: ast.expr) -> Iterator[ast.expr]:
    if not isinstance(node, ast.BinOp):
        return
    for operand in (node.left, node.right):
        if isinstance(operand, ast.BinOp):
            yield from _terms(operand)
        else:
            yield operand


def _is_constructor(call: ast.Call) -> bool:
    owner = receiver(call)
    is_torch = owner is None or text(owner) in ("torch", "autograd", "torch.autograd")
    return is_torch and called_name(call) in _CONSTRUCTORS and len(call.args) == 1


def _is_meant_as_constant(copy: ast.Call) -> bool:
    detaches = any(called_name(layer) in ("detach", "data") for layer in _layers(copy)[:-1])
    return detaches and not is_true(keyword(copy, "requires_grad"))


def is_gradient_read(context: RepairContext, value: ast.expr) -> bool:
    """Then the script wants a leaf."""
    names = assigned(context.source.around(value)[0])
    nodes = ast.walk(context.source.scope_of(value))
    return any(isinstance(node, ast.Attribute) and node.attr == "grad" and text(node.value) in names for node in nodes)


def _sets_flag(statement: ast.stmt, names: list[str]) -> bool:
    if isinstance(statement, ast.Assign):
        return is_true(statement.value) and assigned(statement) in ([f"{name}.requires_grad"] for name in names)
    return text(statement) in (f"{name}.requires_grad_({flag})" for name in names for flag in ("", "True"))
