"""Where a variable got its value, and whether that value is read again, within one function."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from gradscope.source.files import FUNCTIONS, Loop, Source, targets_of
from gradscope.source.syntax import asks_for_form, assigned, contains, reads, shared_with


@dataclass
class Past:
    bindings: list[ast.stmt] = field(default_factory=list)  # that may have given the value
    statements: list[ast.stmt] = field(default_factory=list)  # that may have run since
    from_outside: bool = False  # it may be older than this call of the function


class Lifetimes:
    def __init__(self, source: Source) -> None:
        self._source = source

    def is_read_after(self, name: str, node: ast.AST) -> bool:
        """Whether the value that the name has while `node` runs may be read under that name later."""
        source = self._source
        own = source.around(node)[0]
        if any(self._is_pending(place, node) for place in self._reads(own, name) if not contains(node, place)):
            return True
        if own is not node and isinstance(own, ast.Assign) and _binds(own, name):
            return False
        if self._is_seen_outside(name, source.scope_of(node)):
            return True
        for statement in source.around(node):
            if statement is not own and isinstance(statement, Loop) and self._is_read_in_next_pass(name, statement):
                return True
            if isinstance(statement, ast.Return):
                return False
            if (is_read := self._first_use(name, source.following(statement))) is not None:
                return is_read
        return False

    def past(self, name: str, node: ast.AST) -> Past:
        source, past = self._source, Past()

        def pass_over(root: ast.stmt) -> None:
            inner = [part for part in ast.walk(root) if isinstance(part, ast.stmt)]
            inner = [statement for statement in inner if source.scope_of(statement) is source.scope_of(node)]
            past.statements += inner
            past.bindings += [statement for statement in inner if _binds(statement, name)]

        for depth, statement in enumerate(source.around(node)):
            if depth and _binds(statement, name):
                past.bindings.append(statement)
                return past
            if depth and isinstance(statement, Loop):
                pass_over(statement)
            block = source.block_of(statement)
            for earlier in block[: block.index(statement)][::-1]:
                if _binds(earlier, name) and not isinstance(earlier, ast.For):
                    past.bindings.append(earlier)
                    return past
                pass_over(earlier)
        past.from_outside = True
        return past

    def between(self, first: ast.AST, last: ast.AST) -> list[ast.stmt]:
        """By their lines."""
        source = self._source
        start, end = source.around(first)[0].lineno, source.around(last)[0].lineno
        statements = (node for node in ast.walk(source.scope_of(last)) if isinstance(node, ast.stmt))
        return [statement for statement in statements if start < statement.lineno < end]

    def _reads(self, root: ast.AST, name: str) -> list[ast.expr]:
        return [place for place in reads(root, name) if not asks_for_form(self._source.parent(place))]

    def _is_pending(self, place: ast.expr, node: ast.AST) -> bool:
        """Of two parts of one statement: in `x + f(x)` the first `x` is added only after the call."""
        if (place.lineno, place.col_offset) > (getattr(node, "lineno", 0), getattr(node, "col_offset", 0)):
            return True
        for outer in self._source.ancestors(place):
            if contains(outer, node):
                return True
            if isinstance(outer, (ast.Call, ast.BinOp)) and place not in shared_with(outer):
                return False
        return False

    def _is_read_in_next_pass(self, name: str, loop: Loop) -> bool:
        if isinstance(loop, ast.While) and self._reads(loop.test, name):
            return True
        return not _binds(loop, name) and bool(self._first_use(name, loop.body))

    def _first_use(self, name: str, statements: list[ast.stmt]) -> bool | None:
        """True for a read, False if the name is surely bound again first, and None for neither."""
        for statement in statements:
            if isinstance(statement, (ast.For, ast.With)):
                heads = [statement.iter] if isinstance(statement, ast.For) else statement.items
                if any(self._reads(head, name) for head in heads):
                    return True
                if not _binds(statement, name) and self._first_use(name, statement.body):
                    return True
            elif isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
                continue
            elif self._reads(statement, name):
                return True
            elif _binds(statement, name) or isinstance(statement, ast.Return):
                return False
        return None

    def _is_seen_outside(self, name: str, scope: ast.AST) -> bool:
        """An attribute, a global, or a variable that a closure reads."""
        if "." in name or (isinstance(scope, FUNCTIONS) and not is_local(name, scope)):
            return True
        closures = (
            node for node in ast.walk(scope) if isinstance(node, (*FUNCTIONS, ast.Lambda)) and node is not scope
        )
        return any(self._reads(closure, name) and not is_local(name, closure) for closure in closures)


def _binds(statement: ast.stmt, name: str) -> bool:
    """Whether it gives the name another object, which `+=` does not."""
    if isinstance(statement, ast.For):
        return name in assigned(statement.target)
    if isinstance(statement, ast.With):
        return any(name in assigned(item) for item in statement.items)
    return not isinstance(statement, ast.AugAssign) and any(
        name in assigned(target) for target in targets_of(statement)
    )


def is_local(name: str, function: ast.AST) -> bool:
    nodes = list(ast.walk(function))
    if any(isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names for node in nodes):
        return False
    return name in assigned(function) or any(isinstance(node, ast.arg) and node.arg == name for node in nodes)
