"""Fills the `$0`, `$1`... of a template with pieces of the user's code."""

from __future__ import annotations

import re
from collections.abc import Sequence

import libcst as cst

_HOLE = re.compile(r"__hole(\d+)__")
_PRIMARIES = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.List, cst.Dict, cst.BaseString, cst.ListComp)
_LOOSEST_FIRST: tuple[tuple[type, ...], ...] = (
    (cst.BitOr,), (cst.BitXor,), (cst.BitAnd,), (cst.LeftShift, cst.RightShift), (cst.Add, cst.Subtract),
    (cst.Multiply, cst.MatrixMultiply, cst.Divide, cst.FloorDivide, cst.Modulo), (cst.Power,),
)  # fmt: skip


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

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.BaseExpression:
        value = updated_node.value
        return updated_node.with_changes(value=value if isinstance(value, _PRIMARIES) else parenthesised(value))

    def leave_BinaryOperation(
        self, original_node: cst.BinaryOperation, updated_node: cst.BinaryOperation
    ) -> cst.BaseExpression:
        strength, left, right = _strength(updated_node), updated_node.left, updated_node.right
        return updated_node.with_changes(
            left=parenthesised(left) if _strength(left) < strength else left,
            right=parenthesised(right) if _strength(right) <= strength else right,
        )


def _strength(node: cst.BaseExpression) -> int:
    if isinstance(node, cst.BinaryOperation):
        return next(rank for rank, kinds in enumerate(_LOOSEST_FIRST) if isinstance(node.operator, kinds))
    is_signed = isinstance(node, cst.UnaryOperation) and not isinstance(node.operator, cst.Not)
    return len(_LOOSEST_FIRST) if is_signed or isinstance(node, (*_PRIMARIES, cst.BaseNumber)) else -1


def parenthesised(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
