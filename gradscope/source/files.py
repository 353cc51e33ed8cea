"""The user's source as syntax trees, for names and for the shape of the code around a place."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Iterator
from typing import TypeVar

from gradscope.record.places import Span

Kind = TypeVar("Kind", bound=ast.AST)
Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While
LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NAMESPACES = {"torch", "nn", "F", "np", "math", "self", "ctx"}


class Source:
    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts
        self._trees: dict[str, ast.Module] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._by_line: dict[tuple[str, int], list[ast.expr | ast.stmt]] = {}

    def tree(self, file: str) -> ast.Module:
        if file not in self._trees:
            tree = ast.Module([], [])
            with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(self._texts.get(file, "").removeprefix("\ufeff"))
            self._trees[file] = tree
            for node in ast.walk(tree):
                self._parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
                if isinstance(node, (ast.expr, ast.stmt)):
                    self._by_line.setdefault((file, node.lineno), []).append(node)
        return self._trees[file]

    def files(self) -> list[str]:
        return list(self._texts)

    def node_at(self, span: Span | None) -> ast.expr | ast.stmt | None:
        if span is None:
            return None
        self.tree(span.file)
        # Python places a method call that is chained over several lines at the method's name.
        for line in range(span.line, max(span.line - 30, 0), -1):
            nodes = [one for one in self._by_line.get((span.file, line), ()) if (one.end_lineno or 0) >= span.end_line]
            if span.column is not None:
                ending = [
                    one for one in nodes if (one.end_lineno, one.end_col_offset) == (span.end_line, span.end_column)
                ]
                exact = [one for one in ending if line < span.line or one.col_offset == span.column]
                if exact:
                    return exact[-1]
            elif simple := [one for one in nodes if isinstance(one, ast.stmt)]:
                return getattr(simple[-1], "value", None) or simple[-1]
        return next(iter(self._by_line.get((span.file, span.line), ())), None)

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def ancestors(self, node: ast.AST | None) -> Iterator[ast.AST]:
        """The node itself first."""
        while node is not None:
            yield node
            node = self._parents.get(node)

    def enclosing(self, node: ast.AST | None, *kinds: type[Kind]) -> Kind | None:
        return next((one for one in self.ancestors(node) if isinstance(one, kinds)), None)

    def statement_at(self, span: Span | None) -> ast.stmt | None:
        return self.enclosing(self.node_at(span), ast.stmt)

    def function_at(self, span: Span | None) -> Function | None:
        return next((one for one in self.ancestors(self.node_at(span)) if isinstance(one, FUNCTIONS)), None)

    def within_function(self, node: ast.AST | None) -> Iterator[ast.AST]:
        for ancestor in self.ancestors(node):
            if isinstance(ancestor, (*FUNCTIONS, ast.Lambda)):
                return
            yield ancestor

    def file_of(self, node: ast.AST) -> str:
        module = list(self.ancestors(node))[-1]
        return next(file for file in self.files() if self.tree(file) is module)

    def module_of(self, node: ast.AST) -> ast.Module:
        return self.tree(self.file_of(node))

    def scope_of(self, node: ast.AST) -> ast.AST:
        """The function in which a node runs, or its module."""
        outer = self.ancestors(self.parent(node))
        return next(scope for scope in outer if isinstance(scope, (*FUNCTIONS, ast.Module)))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        parent = self.parent(statement)
        blocks = (getattr(parent, field, []) for field in ("body", "orelse", "finalbody"))
        return next(block for block in blocks if statement in block)

    def following(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self.block_of(statement)
        return block[block.index(statement) + 1 :]

    def around(self, node: ast.AST) -> list[ast.stmt]:
        """A node's statement and those that hold it within its function, innermost first."""
        outer = self.within_function(self.enclosing(node, ast.stmt))
        return [found for found in outer if isinstance(found, ast.stmt) and not isinstance(found, ast.ClassDef)]

    def loops_around(self, node: ast.AST) -> list[Loop]:
        return [outer for outer in self.around(node) if isinstance(outer, Loop) and outer is not node]

    def loops(self, frames: tuple[Span, ...]) -> list[tuple[tuple[Span, ...], ast.AST]]:
        """The loops that a call runs in, outermost first, each with the frames that led to it."""
        found: list[tuple[tuple[Span, ...], ast.AST]] = []
        for depth, span in enumerate(frames):
            around = [one for one in self.within_function(self.node_at(span)) if isinstance(one, LOOPS)]
            found += [(frames[:depth], loop) for loop in around[::-1] if all(loop is not old for _, old in found)]
        return found

    def text(self, span: Span | None, longest: int = 48) -> str:
        """The code at a place, or nothing when it is too long to quote."""
        node = self.node_at(span)
        text = ast.unparse(node) if node is not None else ""
        return text if len(text) <= longest else ""

    def names_in(self, span: Span | None) -> list[str]:
        """The variables that an expression reads, then those that its statement assigns."""
        node = self.node_at(span)
        if node is None:
            return []
        statement = self.statement_at(span)
        targets = [name for target in targets_of(statement) for name in variables_in(target)]
        return list(dict.fromkeys([*(variables_in(node) if not hasattr(node, "body") else ()), *targets]))

    def narrow(self, span: Span, text: str) -> Span:
        """The part of the statement at `span` that spells `text`, if there is one."""
        for scope in (self.node_at(span), self.statement_at(span)):
            for node in ast.walk(scope) if scope is not None and not hasattr(scope, "body") else ():
                if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and ast.unparse(node) == text:
                    return span_of(node, span)
        return span

    def mentions(self, span: Span, text: str) -> bool:
        return self.narrow(span, text) is not span


def span_of(node: ast.expr | ast.stmt, near: Span) -> Span:
    if hasattr(node, "body") and isinstance(node, ast.stmt):
        return Span(near.file, node.lineno, node.lineno, function=near.function)
    end = node.end_lineno or node.lineno
    return Span(near.file, node.lineno, end, node.col_offset, node.end_col_offset, near.function)


def targets_of(statement: ast.AST | None) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    return [statement.target] if isinstance(statement, (ast.AugAssign, ast.AnnAssign)) else []


def is_dotted(node: ast.AST) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name)


def called_name(node: ast.AST | None) -> str:
    """`detach` for `x.detach()`, `float` for `float(x)`, and for a decorator with or without a call."""
    function = node.func if isinstance(node, ast.Call) else node
    return (
        function.attr if isinstance(function, ast.Attribute) else function.id if isinstance(function, ast.Name) else ""
    )


def variables_in(root: ast.AST) -> list[str]:
    found, pending = [], [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call):
            function = node.func
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            if (isinstance(function, ast.Attribute) and ast.unparse(function.value) == "self") or not isinstance(
                function, (ast.Attribute, ast.Name)
            ):
                receiver = [function]
            pending += [*receiver, *node.args, *(keyword.value for keyword in node.keywords)][::-1]
        elif is_dotted(node):
            text = ast.unparse(node)
            if text not in _NAMESPACES and not text.startswith(("torch.", "nn.", "np.", "math.", "F.")):
                found.append(text)
        else:
            pending += list(ast.iter_child_nodes(node))[::-1]
    return found
