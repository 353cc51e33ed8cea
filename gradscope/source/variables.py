"""The user's names for the values in a graph, read from the statements that made them."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradscope.record.graph import Graph
from gradscope.record.places import Span, Stack
from gradscope.source.files import Source, called_name, targets_of

Frames = tuple[Span, ...]


class VariableNames:
    def __init__(self, source: Source, stacks: Sequence[Stack]) -> None:
        self._source = source
        self._stacks = stacks
        self._known: dict[Frames, tuple[str, ...]] = {}

    def in_graph(self, graph: Graph) -> dict[int, tuple[str, ...]]:
        """The names of each node that has any. Of the nodes that one expression makes, only its result has them."""
        inner: set[int] = set()
        for node in graph.nodes:
            frames = self._stacks[node.stack].frames
            inner.update(child for child in node.inputs if self._stacks[graph.nodes[child].stack].frames == frames)
        named = {}
        for index, node in enumerate(graph.nodes):
            if node.parameter is None and index not in inner and (names := self.at(self._stacks[node.stack].frames)):
                named[index] = names
        return named

    def at(self, frames: Frames) -> tuple[str, ...]:
        """The variables that get the result of a call, from the function that makes it out to its callers."""
        if frames not in self._known:
            self._known[frames] = tuple(dict.fromkeys(self._names_outwards(frames)))
        return self._known[frames]

    def _names_outwards(self, frames: Frames) -> list[str]:
        names: list[str] = []
        position = None  # in the tuple that holds the value
        for span in reversed(frames):
            node = self._source.node_at(span)
            if node is None:
                break
            holder, position = self._holder_of(node, position)
            if name := self._name_given(holder, position):
                names.append(name)
                returned = self._returned_later(holder, name)
                if returned is None:
                    break
                holder, position = self._holder_of(returned, None)
                if key := self._name_given(holder, position):
                    names.append(key)
            if not isinstance(self._source.parent(holder), (ast.Return, ast.Lambda)):
                break
        return names

    def _holder_of(self, node: ast.AST, position: int | None) -> tuple[ast.AST, int | None]:
        """The expression that hands a value on: the value itself, a conditional around it, or a tuple."""
        parent = self._source.parent(node)
        if isinstance(parent, ast.IfExp) and node is not parent.test:
            return self._holder_of(parent, position)
        if isinstance(parent, ast.Tuple) and isinstance(node, ast.expr) and position is None:
            return parent, parent.elts.index(node)
        return node, position

    def _name_given(self, value: ast.AST, position: int | None) -> str:
        """The variable that a value is assigned to, or its key in a dict."""
        parent = self._source.parent(value)
        if isinstance(value, ast.AugAssign):
            return _name_of_target(value.target)
        if isinstance(parent, ast.Dict) and isinstance(value, ast.expr) and value in parent.values:
            return _text_key(parent.keys[parent.values.index(value)])
        if isinstance(parent, ast.keyword) and _builds_record(self._source.parent(parent)):
            return parent.arg or ""
        if isinstance(parent, ast.NamedExpr):
            return parent.target.id
        if not isinstance(parent, (ast.Assign, ast.AnnAssign)) or parent.value is not value:
            return ""
        target = targets_of(parent)[0]
        if not isinstance(target, (ast.Tuple, ast.List)):
            return _name_of_target(target) if position is None else ""
        if position is None or position >= len(target.elts):
            return ""
        if any(isinstance(part, ast.Starred) for part in target.elts[: position + 1]):
            return ""
        return _name_of_target(target.elts[position])

    def _returned_later(self, value: ast.AST, name: str) -> ast.AST | None:
        """Where the function returns the variable, if it does not assign to it again first."""
        statement = self._source.enclosing(value, ast.stmt)
        if statement is None:
            return None
        for outer in self._source.around(statement):
            for later in self._source.following(outer):
                if isinstance(later, ast.Return) and later.value is not None:
                    return _spelled_in(later.value, name)
                if _assigns(later, name):
                    return None
        return None


def _spelled_in(returned: ast.expr, name: str) -> ast.expr | None:
    parts = [returned]
    if isinstance(returned, ast.Tuple):
        parts = returned.elts
    return next((part for part in parts if ast.unparse(part) == name), None)


def _assigns(statement: ast.stmt, name: str) -> bool:
    stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return any(node.id == name for node in stored)


def _builds_record(call: ast.AST | None) -> bool:
    """Whether the keywords of a call name its values, as in `dict(kl=...)` and `Output(loss=...)`."""
    name = called_name(call)
    return name == "dict" or name.endswith(("Output", "Outputs", "Namespace"))


def _text_key(key: ast.AST | None) -> str:
    if isinstance(key, ast.Constant) and isinstance(key.value, str):
        return key.value
    return ""


def _name_of_target(target: ast.expr) -> str:
    if isinstance(target, ast.Subscript):
        return _text_key(target.slice) or ast.unparse(target)
    name = ast.unparse(target)
    return name if name.strip("_") else ""
