"""Which variables of a function are computed from which. It ignores the order of statements, so it may find more."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from gradscope.source.files import called_name, targets_of, variables_in
from gradscope.source.flow import last_word
from gradscope.source.syntax import COLLECTORS, assigned, receiver

_ITERATORS = ("filter", "map", "chain", "from_iterable", "iter", "parameters", "named_parameters")


def statements_after(scope: ast.AST, sources: Iterable[ast.stmt]) -> list[ast.stmt]:
    """The sources, and the simple statements of a scope that use what those computed, however indirectly."""
    found = list(sources)
    others = [node for node in ast.walk(scope) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    for statement in found:
        names = set(results_of(statement))
        found += [other for other in others if other not in found and names.intersection(variables_in(other))]
    return found


def results_of(statement: ast.stmt) -> list[str]:
    """The variables that a statement assigns, or the container that it adds to."""
    if isinstance(statement, ast.Expr) and called_name(statement.value) in COLLECTORS:
        container = receiver(statement.value)
        return [] if container is None else variables_in(container)
    return [name for target in targets_of(statement) for name in assigned(target)]


def is_iterator(node: ast.AST | None) -> bool:
    """Whether an expression gives something that can be iterated only once."""
    return isinstance(node, ast.GeneratorExp) or (isinstance(node, ast.Call) and called_name(node) in _ITERATORS)


def iterator_in(root: ast.AST, name: str) -> ast.expr | None:
    """The iterator that a variable or an attribute is assigned, if it is never assigned anything else."""
    values = [
        node.value
        for node in ast.walk(root)
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and last_word(name) in map(last_word, results_of(node))
    ]
    return values[0] if values and all(map(is_iterator, values)) else None


def is_zero(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value == 0 and node.value is not False
