"""Follows a value forward through the source, where no tensor link was left to observe. This is inference."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from gradscope.record.places import Span
from gradscope.source.files import FUNCTIONS, Source, called_name, span_of, targets_of
from gradscope.source.syntax import COLLECTORS, asks_for_form

Barrier = Callable[[ast.AST], bool]
_DETACHING = {"detach", "item", "tolist", "numpy", "float", "int", "argmax"}


def drops_value(node: ast.AST) -> bool:
    return asks_for_form(node) or (isinstance(node, ast.Call) and called_name(node) in ("print", "range"))


def drops_history(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and called_name(node) in _DETACHING:
        return not (isinstance(node.func, ast.Attribute) and node.func.attr == "float")
    return drops_value(node) or (isinstance(node, ast.Attribute) and node.attr == "data")


@dataclass(frozen=True)
class Step:
    """`bind` gives the value a local name; the others put it where it can outlive the function."""

    kind: Literal["bind", "accumulate", "store", "collect"]
    target: str
    span: Span
    depth: int  # of the frame in which it happens
    statement: ast.stmt


@dataclass
class Flow:
    steps: list[Step] = field(default_factory=list)
    carriers: set[ast.AST] = field(default_factory=set)  # every expression that holds or derives from the value
    attributes: set[str] = field(default_factory=set)
    returned: bool = False  # out of the user's outermost function, to a framework

    def names(self) -> list[str]:
        return list(dict.fromkeys(step.target for step in self.steps))


def follow(source: Source, frames: tuple[Span, ...], barrier: Barrier = drops_history) -> Flow:
    """From the expression at the innermost frame, through assignments and returns, out to the outermost."""
    flow = Flow()
    live, position = True, None
    for depth in range(len(frames) - 1, -1, -1):
        span = frames[depth]
        origin = source.node_at(span)
        if origin is None:
            break
        if span.function.startswith("<") and span.function != "<module>":
            flow.carriers.add(origin)  # a comprehension or a lambda: the next frame is in the same function
            continue
        scope = _Scope(flow, barrier, origin if live else None, position, span, depth)
        for statement in _statements_from(source, origin):
            scope.read(statement)
        live, position = scope.returns, scope.position
        flow.returned |= live and depth == 1
        if not (live or flow.attributes):
            break
    return flow


def last_word(name: str) -> str:
    """`tables` for `self.tables[9]`."""
    return re.sub(r"\[.*?\]", "", name).rpartition(".")[2]


def stores_into(source: Source, attribute: str) -> Iterator[Step]:
    """Every statement in the sources that puts a computed value into an attribute or container of this name."""
    for file in source.files():
        for node in ast.walk(source.tree(file)):
            if isinstance(node, ast.Lambda) and isinstance(node.body, ast.Call):  # such as a hook that collects
                node = ast.copy_location(ast.Expr(node.body), node.body)
            if isinstance(node, ast.stmt) and not hasattr(node, "body"):
                function = source.enclosing(node, ast.FunctionDef)
                scope = _Scope(
                    Flow(), drops_history, None, None, Span(file, 1, 1, function=getattr(function, "name", "")), 0
                )
                scope.everything = True
                scope.read(node)
                if not (function and function.name == "__init__"):
                    yield from (s for s in scope.flow.steps if s.kind != "bind" and last_word(s.target) == attribute)


def _statements_from(source: Source, origin: ast.AST) -> list[ast.stmt]:
    first = source.enclosing(origin, ast.stmt)
    body = next(one for one in source.ancestors(origin) if isinstance(one, (*FUNCTIONS, ast.Module)))
    found: list[ast.stmt] = []
    pending = list(ast.iter_child_nodes(body))
    while pending:
        node = pending.pop()
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.expr)):
            found += [node] if isinstance(node, ast.stmt) else []
            pending += ast.iter_child_nodes(node)
    start = (first.lineno, first.col_offset) if first else (0, 0)
    return sorted(
        (one for one in found if (one.lineno, one.col_offset) >= start), key=lambda s: (s.lineno, s.col_offset)
    )


class _Scope:
    def __init__(
        self, flow: Flow, barrier: Barrier, origin: ast.AST | None, position: int | None, span: Span, depth: int
    ) -> None:
        self.flow = flow
        self._barrier = barrier
        self._origin = origin
        self._origin_position = position  # in the tuple that the call at `origin` returned
        self._span = span
        self._depth = depth
        self._held: set[str] = set()
        self.everything = False
        self.returns = False
        self.position: int | None = None

    def read(self, statement: ast.stmt) -> None:
        value = getattr(statement, "value", None)
        if isinstance(statement, (ast.For, ast.AsyncFor)):
            if self._carries(statement.iter):
                self._held.update(ast.unparse(one) for one in ast.walk(statement.target) if isinstance(one, ast.Name))
        elif not isinstance(value, ast.expr):
            return
        elif isinstance(statement, ast.Return) or isinstance(value, ast.Yield):
            self._read_return(value)
        elif isinstance(statement, ast.AugAssign):
            if self._carries(value) or self._carries(statement.target) or statement is self._origin:
                self.flow.carriers.add(statement)
                self._hold("accumulate", statement.target, statement)
        elif targets := targets_of(statement):
            for target in targets:
                self._assign(target, value, self._carries(value) or target is self._origin, statement)
        elif self._carries(value) and isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
            method, receiver = value.func.attr, value.func.value
            while isinstance(receiver, ast.Call) and isinstance(receiver.func, ast.Attribute):
                receiver = receiver.func.value
            if method in COLLECTORS and any(map(self._carries, value.args)):
                self._hold("collect", receiver, statement)
            elif method.endswith("_") and (value is self._origin or any(map(self._carries, value.args))):
                self._hold("store", receiver, statement)

    def _read_return(self, value: ast.expr) -> None:
        if self._carries(value):
            self.returns = True
            places = [at for at, one in enumerate(getattr(value, "elts", ())) if self._carries(one)]
            self.position = self._origin_position if value is self._origin else places[0] if len(places) == 1 else None

    def _assign(self, target: ast.expr, value: ast.expr, carried: bool, statement: ast.stmt) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            pairwise = isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(target.elts)
            for at, part in enumerate(target.elts):
                item = value.elts[at] if pairwise and isinstance(value, (ast.Tuple, ast.List)) else value
                chosen = value is not self._origin or self._origin_position in (None, at)
                self._assign(part, item, self._carries(item) if pairwise else carried and chosen, statement)
        elif carried:
            self._hold("bind" if isinstance(target, ast.Name) else "store", target, statement)
        elif isinstance(target, ast.Name):
            self._held.discard(target.id)

    def _hold(
        self, kind: Literal["bind", "accumulate", "store", "collect"], target: ast.expr, statement: ast.stmt
    ) -> None:
        while isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Constant):
            target = target.value
        text = ast.unparse(target)
        self._held.add(text)
        if isinstance(target, ast.Attribute):
            self.flow.attributes.add(target.attr)
        self.flow.steps.append(Step(kind, text, span_of(statement, self._span), self._depth, statement))

    def _carries(self, node: ast.AST) -> bool:
        if node is self._origin:
            carried = True
        elif self._barrier(node):
            carried = False
        elif isinstance(node, ast.Name):
            carried = node.id in self._held or self.everything
        else:
            parts = [self._carries(child) for child in ast.iter_child_nodes(node)]
            carried = any(parts) or (isinstance(node, ast.Attribute) and node.attr in self.flow.attributes)
            if not carried and isinstance(node, (ast.Subscript, ast.Attribute)):
                text = ast.unparse(node)
                carried = text in self._held
        if isinstance(node, ast.Name) and not carried:
            carried = any(held.startswith(f"{node.id}[") for held in self._held)
        if carried:
            self.flow.carriers.add(node)
        return carried
