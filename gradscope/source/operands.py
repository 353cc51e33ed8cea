"""Finds the expressions that a call into torch was given."""

from __future__ import annotations

import ast

from gradscope.record.places import Stack
from gradscope.source.files import Source, called_name
from gradscope.source.syntax import NAMESPACES, receiver, text

_LOSS_MODULES = "torch.nn.modules.loss"
_LONGEST = 48


def operands_at(source: Source, stack: Stack) -> list[ast.expr]:
    """The arguments in torch's order; none where a library made the call with arguments of its own."""
    node = source.node_at(stack.span)
    if stack.library not in ("", _LOSS_MODULES):
        return []
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.AugAssign):
        return [node.target, node.value]
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if not isinstance(node, ast.Call) or any(isinstance(argument, ast.Starred) for argument in node.args):
        return []
    arguments = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg)]
    if stack.library:
        is_loss_call = len(node.args) >= 2 or (len(node.args) == 1 and len(arguments) > 1)
        return arguments if is_loss_call and called_name(node) not in ("fit", "train") else []
    owner = receiver(node)
    if owner is not None and not _is_namespace(source, owner):
        return [owner, *arguments]
    return arguments


def operand_at(source: Source, stack: Stack, position: int) -> ast.expr | None:
    operands = operands_at(source, stack)
    return operands[position] if position < len(operands) else None


def spelled(node: ast.expr | None) -> str:
    """An expression for a message, or nothing when it is too long to quote."""
    code = "" if node is None else text(node)
    return code if len(code) <= _LONGEST else ""


def as_receiver(node: ast.expr | None) -> str:
    """The same, written so that a method call can follow it."""
    code = spelled(node)
    if code and not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call)):
        return f"({code})"
    return code


def _is_namespace(source: Source, owner: ast.expr) -> bool:
    first = text(owner).partition(".")[0]
    if text(owner) in NAMESPACES:
        return True
    imports = (node for node in ast.walk(source.module_of(owner)) if isinstance(node, (ast.Import, ast.ImportFrom)))
    is_imported = any((alias.asname or alias.name) == first for node in imports for alias in node.names)
    return is_imported and isinstance(owner, (ast.Name, ast.Attribute))
