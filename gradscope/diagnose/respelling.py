"""Works out how a write in place can be spelled so that it makes a new tensor, and the program still sees it."""

from __future__ import annotations

import ast

from gradscope import ops
from gradscope.diagnose.evidence import Evidence
from gradscope.record.places import StackId
from gradscope.remedies import Remedy
from gradscope.remedies.writes import CloneSaved, DropInplace, OutOfPlace
from gradscope.source.files import FUNCTIONS, LOOPS, Source, called_name, is_dotted
from gradscope.source.syntax import (
    NAMESPACES,
    chain_of,
    is_in_place_call,
    is_true,
    keyword,
    reads,
    text,
    viewed,
    written_by,
)

LONGEST_QUOTE = 70


def out_of_place(evidence: Evidence, stack: StackId, name: str) -> Remedy:
    """The remedy for the write at a stack. `name` is that of the written tensor."""
    source, facts = evidence.source, evidence.stack(stack)
    node, statement = source.node_at(facts.span), source.statement_at(facts.span)
    if facts.library.startswith("torch.nn.modules") and facts.module:
        return DropInplace(facts.module)
    if isinstance(node, ast.Call):
        if keyword(node, "out") is not None:
            return DropInplace("", "out=")
        if keyword(node, "inplace") is not None or (node.args and is_true(node.args[-1])):
            return DropInplace("")
        if is_in_place_call(node) and not isinstance(statement, ast.Expr):
            method = called_name(node)
            return OutOfPlace(name, f"call `{method[:-1]}` in place of `{method}`")
    target = written_by(statement) if statement else None
    if statement is None or target is None:
        return OutOfPlace(name, "use the out-of-place form of this operation, and use its result")
    if not is_dotted(target) or isinstance(statement, ast.Assign):
        return write_to_part(evidence, stack, name)
    return _rebinding(source, statement, target, name)


def write_to_part(evidence: Evidence, stack: StackId, name: str) -> CloneSaved:
    """The remedy for a write to some elements, such as `x[mask] = 0`, which no operator spells out of place."""
    statement = evidence.source.statement_at(evidence.span(stack))
    target = written_by(statement) if statement else None
    whole = viewed(target) if target is not None else None
    if statement and isinstance(whole, ast.Name) and is_read_later(evidence.source, statement, whole.id):
        return CloneSaved(whole.id, "element")
    return CloneSaved(name, "refill")


def is_read_later(source: Source, statement: ast.stmt, name: str) -> bool:
    """Whether the function of a statement reads a name after it, or in a later pass of a loop that keeps the name."""
    scope = next(node for node in source.ancestors(statement) if isinstance(node, (*FUNCTIONS, ast.Module)))
    end = statement.end_lineno or 0, statement.end_col_offset or 0
    if any((place.lineno, place.col_offset) >= end for place in reads(scope, name)):
        return True
    loop = next((node for node in source.within_function(statement) if isinstance(node, LOOPS)), None)
    if loop is None:
        return False
    variables = [text(node) for node in ast.walk(loop.target)] if isinstance(loop, ast.For) else []
    return name not in variables


def _rebinding(source: Source, statement: ast.stmt, target: ast.expr, name: str) -> Remedy:
    """For `x += y` and `x.mul_(y)` as a statement."""
    spelling = _assignment(statement, target)
    if spelling is None:
        return CloneSaved(name, "refill")
    if not isinstance(target, ast.Name) or is_read_later(source, statement, target.id):
        return OutOfPlace(name, spelling)
    function = source.enclosing(statement, ast.FunctionDef)
    if function and any(argument.arg == target.id for argument in function.args.args):
        return OutOfPlace(name, f"{spelling}, and return it, since the caller no longer sees the write")
    return CloneSaved(name, "refill")  # the write is for the sake of another name


def _assignment(statement: ast.stmt, target: ast.expr) -> str | None:
    """The statement as an assignment, in words, or None where one of its operations has no out-of-place form."""
    if isinstance(statement, ast.AugAssign):
        code = f"{text(target)} = {text(ast.BinOp(target, statement.op, statement.value))}"
        if len(code) > LONGEST_QUOTE:
            code = f"{text(target)} = {text(ast.BinOp(target, statement.op, ast.Name('(...)')))}"
        return f"`{code}`"
    assert isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    calls = chain_of(statement.value)[1]
    if not calls or text(target) in NAMESPACES or "data" in text(target).split("."):
        return None
    if any(ops.of_call(called_name(call)).has(ops.Trait.REFILLS) for call in calls):
        return None
    value = target
    for call in calls:
        value = ast.Call(ast.Attribute(value, called_name(call)[:-1]), call.args, call.keywords)
    code = f"{text(target)} = {text(value)}"
    if len(code) > LONGEST_QUOTE:
        code = f"{text(target)} = {text(target)}" + "".join(f".{called_name(call)[:-1]}(...)" for call in calls)
    return f"`{code}`"
