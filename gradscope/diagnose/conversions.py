"""Finds an `nn.Parameter` that is scaled, cast or moved before its module gets it. This is inferred from the source."""

from __future__ import annotations

import ast

from gradscope.diagnose.evidence import Evidence
from gradscope.record.training import Parameter
from gradscope.source.files import called_name
from gradscope.source.syntax import receiver


def converted_attribute(evidence: Evidence, parameter: Parameter) -> str:
    """`self.scale` for the parameter of `self.scale = nn.Parameter(...) * 0.1`; empty for any other."""
    call = evidence.source.node_at(evidence.span(parameter.born))
    statement = evidence.source.enclosing(call, ast.Assign)
    if statement is None or called_name(call) != "Parameter" or not isinstance(statement.targets[0], ast.Attribute):
        return ""
    if statement.value is not call and _is_computed_from(statement.value, call):
        return ast.unparse(statement.targets[0])
    return ""


def _is_computed_from(value: ast.AST | None, call: ast.AST | None) -> bool:
    if isinstance(value, ast.BinOp):
        return _is_computed_from(value.left, call) or _is_computed_from(value.right, call)
    return value is not None and (value is call or _is_computed_from(receiver(value), call))
