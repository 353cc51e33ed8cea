"""Finds uses of a module in branches that a longer run or another setting could take, from the source."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose.evidence import Evidence, attribute_of
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span
from gradscope.source.files import FUNCTIONS, Source, called_name, is_dotted, span_of, variables_in

_STRUCTURAL_CALLS = ("isinstance", "hasattr", "getattr", "callable")


def unreached_use(evidence: Evidence, owner: str, parameter: ParameterId) -> Span | None:
    """A line that uses the module or parameter called `owner`, under a condition that is not fixed in the code."""
    source, creation = evidence.source, evidence.creation_of(parameter, owner)
    if creation is None:
        return None
    statement = source.statement_at(creation)
    scope = source.enclosing(statement, ast.ClassDef) or source.tree(creation.file)
    name = attribute_of(owner)
    ran = {(span.file, span.function) for stack in evidence.record.stacks for span in stack.frames}
    for node in ast.walk(scope):
        if not isinstance(node, (ast.Name, ast.Attribute)) or not isinstance(node.ctx, ast.Load):
            continue
        function = getattr(source.enclosing(node, *FUNCTIONS), "name", "<module>")
        if called_name(node) != name or function == "__init__" or (creation.file, function) not in ran:
            continue
        if not _is_computed_with(source, node):
            continue
        if any(_can_change(source, test, scope) or _is_option(test, scope) for test in _tests(source, node)):
            return span_of(node, creation)
    return None


def _is_computed_with(source: Source, node: ast.AST) -> bool:
    """Whether a mention calls or computes with the object, and does not only print, save or configure it."""
    parent = source.parent(node)
    if isinstance(parent, ast.Subscript):
        return _is_computed_with(source, parent)
    if isinstance(parent, ast.Call):
        return parent.func is node or ast.unparse(parent.func).startswith(("torch.", "F."))
    return isinstance(parent, (ast.BinOp, ast.AugAssign))


def _tests(source: Source, node: ast.AST) -> Iterator[ast.expr]:
    for ancestor in source.within_function(node):
        if isinstance(ancestor, (ast.If, ast.IfExp)):
            yield ancestor.test


def _can_change(source: Source, test: ast.expr, scope: ast.AST) -> bool:
    """Whether a condition compares or inspects values that vary. A plain flag or `is None` does not."""
    for node in ast.walk(test):
        compares = isinstance(node, ast.Compare) and not isinstance(node.ops[0], (ast.Is, ast.IsNot))
        inspects = isinstance(node, ast.Call) and called_name(node) not in _STRUCTURAL_CALLS
        if not (compares or inspects):
            continue
        names = variables_in(node)
        if inspects or any(_is_reassigned(source, name, test, scope) for name in names):
            return True
    return False


def _is_option(test: ast.expr, scope: ast.AST) -> bool:
    """Whether a condition is a flag that the constructor takes, as `self.use_norm` after `self.use_norm = use_norm`."""
    if isinstance(test, ast.UnaryOp):
        test = test.operand
    for function in ast.walk(scope):
        if not isinstance(function, ast.FunctionDef) or function.name != "__init__":
            continue
        options = {argument.arg for argument in [*function.args.args[1:], *function.args.kwonlyargs]}
        for statement in function.body:
            if isinstance(statement, ast.Assign) and ast.unparse(test) in map(ast.unparse, statement.targets):
                return is_dotted(statement.value) and ast.unparse(statement.value).partition(".")[0] in options
    return False


def _is_reassigned(source: Source, name: str, test: ast.expr, scope: ast.AST) -> bool:
    """Whether a variable gets new values while the program runs, unlike a setting that is assigned once."""
    function = source.enclosing(test, *FUNCTIONS)
    if isinstance(function, FUNCTIONS) and "." not in name:
        arguments = [argument.arg for argument in ast.walk(function.args) if isinstance(argument, ast.arg)]
        if name in arguments:
            return True
    for node in ast.walk(scope):
        if not isinstance(getattr(node, "ctx", None), ast.Store) or ast.unparse(node) != name:
            continue
        in_loop = any(isinstance(around, (ast.For, ast.While)) for around in source.within_function(node))
        if in_loop or getattr(source.enclosing(node, *FUNCTIONS), "name", "__init__") != "__init__":
            return True
    return False
