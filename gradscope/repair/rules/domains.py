"""Keeps an argument away from the values at which a function or its derivative is not finite."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.paths import ClampInside, KeepPositive
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import Candidate, Replace, UnchangedUntil, suffixed
from gradscope.source.files import called_name
from gradscope.source.syntax import brief, first_operand, receiver, text

_OF_POSITIVES = ("sqrt", "rsqrt", "pow", "log", "log2", "log10")
_OF_COSINES = ("acos", "asin", "atanh", "arccos", "arcsin", "arctanh")
_INSIDE = ".clamp(-1 + 1e-6, 1 - 1e-6)"
_LARGEST_EPSILON = 1e-3


def move_epsilon_inside(context: RepairContext) -> Iterator[Candidate]:
    """`sqrt(x) + eps` guards the value, and not the derivative."""
    call, argument = context.node, _argument(context, _OF_POSITIVES)
    if call is None or argument is None or not isinstance(call, ast.expr):
        return
    total = context.source.parent(call)
    if not (isinstance(total, ast.BinOp) and isinstance(total.op, ast.Add) and total.left is call):
        return
    if _is_epsilon(context, total.right):
        edits = [Replace(argument, f"$0 + {text(total.right)}", (argument,)), Replace(total, "$0", (call,))]
        yield Candidate(f"add {brief(total.right)} inside the call", edits, _before_fault(context))


def clamp_above_zero(context: RepairContext) -> Iterator[Candidate]:
    if (argument := _argument(context, _OF_POSITIVES)) is not None:
        edit = suffixed(argument, ".clamp(min=1e-8)")
        yield Candidate(f"keep {brief(argument)} above zero", [edit], _before_fault(context))


def clamp_inside(context: RepairContext) -> Iterator[Candidate]:
    argument = _argument(context, _OF_COSINES)
    if argument is None:
        return
    summary = f"keep {brief(argument)} strictly between -1 and 1"
    for value in context.origins(argument):
        tensor = receiver(value)
        if isinstance(value, ast.Call) and called_name(value) in ("clamp", "clip") and tensor is not None:
            bounds = [text(bound).removesuffix(".0") for bound in value.args]
            if bounds == ["-1", "1"]:
                yield Candidate(summary, [Replace(value, f"$0{_INSIDE}", (tensor,))], _before_fault(context))
    yield Candidate(summary, [suffixed(argument, _INSIDE)], _before_fault(context))


def _argument(context: RepairContext, functions: tuple[str, ...]) -> ast.expr | None:
    """Only where the user's own code makes the call, and not a library that it calls."""
    node = context.node
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and "pow" in functions:
        return node.left
    if isinstance(node, ast.Call) and called_name(node) in functions and not context.calls.callees(node):
        return first_operand(node)
    return None


def _is_epsilon(context: RepairContext, node: ast.expr) -> bool:
    numbers = [value.value for value in context.origins(node) if isinstance(value, ast.Constant)]
    return bool(numbers) and all(isinstance(number, float) and 0 < number <= _LARGEST_EPSILON for number in numbers)


def _before_fault(context: RepairContext) -> UnchangedUntil:
    return UnchangedUntil((context.finding.iteration or 1) - 1, 0)


RULES = {KeepPositive: (move_epsilon_inside, clamp_above_zero), ClampInside: (clamp_inside,)}
