"""Fills the `$0`, `$1`... of a template with pieces of the user's code."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import libcst as cst

_HOLE = re.compile(r"__hole(\d+)__")
_PRIMARIES = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.List, cst.Dict, cst.BaseString, cst.ListComp)
_LOOSEST_FIRST: tuple[tuple[type, ...], ...] = (
    (cst.BitOr,), (cst.BitXor,), (cst.BitAnd,), (cst.LeftShift, cst.RightShift), (cst.Add, cst.Subtract),
    (cst.Multiply, cst.MatrixMultiply, cst.Divide, cst.FloorDivide, cst.Modulo), (cst.Power,),
)  # fmt: skip
_POWER, _NUMBER, _PRIMARY = range(len(_LOOSEST_FIRST) - 1, len(_LOOSEST_FIRST) + 2)


def expression_from(template: str, parts: Sequence[cst.CSTNode]) -> cst.BaseExpression:
    filled = cst.parse_expression(_as_python(template)).visit(_Filler(parts))
    assert isinstance(filled, cst.BaseExpression)
    return filled


def statements_from(template: str, parts: Sequence[cst.CSTNode]) -> list[cst.BaseStatement]:
    module = cst.parse_module(_as_python(template) + "\n")
    return list(module.visit(_Filler(parts)).body)


def _as_python(template: str) -> str:
    return re.sub(r"\$(\d+)", r"__hole\1__", template)


class _Filler(cst.CSTTransformer):
    """Visits only the template's own nodes, and adds the parentheses that a part needs in its new place."""

    def __init__(self, parts: Sequence[cst.CSTNode]) -> None:
        self._parts = parts

    def _part(self, node: cst.CSTNode) -> cst.CSTNode | None:
        hole = _HOLE.fullmatch(node.value) if isinstance(node, cst.Name) else None
        return self._parts[int(hole[1])] if hole else None

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
        part = self._part(original_node)
        return part if isinstance(part, cst.BaseExpression) else updated_node

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement:
        only = original_node.body[0]
        part = self._part(only.value) if isinstance(only, cst.Expr) else None
        return part if isinstance(part, cst.BaseStatement) else updated_node

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> Any:
        return with_needed_parentheses(super().on_leave(original_node, updated_node), original_node)


def with_needed_parentheses(node: Any, original: Any) -> Any:
    """Puts parentheses around each operand that has changed, and that binds less tightly than its place needs."""
    if type(node) is not type(original):
        return node
    for field, least in _least_strengths(node).items():
        operand, old = getattr(node, field), getattr(original, field)
        if _strength(operand) < least and not operand.deep_equals(old):
            node = node.with_changes(**{field: parenthesised(operand)})
    return node


def _least_strengths(node: Any) -> dict[str, int]:
    if isinstance(node, (cst.Attribute, cst.Subscript)):
        return {"value": _PRIMARY}
    if isinstance(node, cst.UnaryOperation):
        return {"expression": _POWER}
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Power):
        return {"left": _NUMBER, "right": _POWER}
    if isinstance(node, cst.BinaryOperation):
        return {"left": _strength(node), "right": _strength(node) + 1}
    return {}


def _strength(node: cst.BaseExpression) -> int:
    if isinstance(node, cst.BinaryOperation):
        return next(rank for rank, kinds in enumerate(_LOOSEST_FIRST) if isinstance(node.operator, kinds))
    if isinstance(node, cst.UnaryOperation) and not isinstance(node.operator, cst.Not):
        return _POWER
    if isinstance(node, cst.BaseNumber):
        return _NUMBER
    return _PRIMARY if isinstance(node, _PRIMARIES) else -1


def parenthesised(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
